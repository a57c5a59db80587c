"""Runs the model over the spans of a step, and owns the buffers of keys and values."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any, TypeAlias

import lazulite.core as mx
from lazulite.engine.memory import Memory, Owned
from lazulite.engine.pages import PAGE, Pool
from lazulite.engine.precision import usual_kv_bits
from lazulite.engine.scheduler import Row, Span
from lazulite.engine.views import (
    Batch,
    FixedRows,
    NeedsRectangle,
    PagedCache,
    Placement,
    RecurrentRows,
)
from lazulite.models.base import LanguageModel
from lazulite.models.state import FixedCache, KVCache, RecurrentState, SharedCache, State

_Buffers: TypeAlias = list[tuple[mx.array, ...]]


class Layout:
    """The kinds of state that a model keeps, from its `make_cache`, and their precision."""

    def __init__(self, model: LanguageModel, kv_bits: int | None) -> None:
        self._blocks = model.make_cache()
        states = [s for kept in self._blocks for s in (kept if isinstance(kept, tuple) else [kept])]
        for state in states:
            if not isinstance(state, State):
                raise TypeError(
                    f"The model's make_cache gives a {type(state).__name__}. Each block must keep "
                    "a KVCache, RingCache, RecurrentState or FixedCache, or a tuple of those."
                )
        states = [state for state in states if not isinstance(state, SharedCache)]
        self.paged = [state for state in states if isinstance(state, KVCache)]
        self.owned = [state for state in states if not isinstance(state, KVCache)]
        self.windows = sorted({state.window for state in self.paged})
        self.has_cross_attention = any(isinstance(state, FixedCache) for state in self.owned)
        if kv_bits is not None and not self.paged:
            raise ValueError(
                f"The model has no KV cache to keep in {kv_bits} bits. Leave out --kv-bits."
            )
        self.kv_bits = kv_bits or usual_kv_bits(model)

    def arranged(self, paged: Iterator[State], owned: Iterator[State]) -> list[Any]:
        """A cache like the model's own, with these in the places of its states."""
        stand_ins: dict[State, Any] = {}

        def replaced(state: State) -> State:
            if isinstance(state, SharedCache):
                return SharedCache(stand_ins[state.source])
            stand_ins[state] = stand_in = next(paged if isinstance(state, KVCache) else owned)
            return stand_in

        return [
            tuple(map(replaced, kept)) if isinstance(kept, tuple) else replaced(kept)
            for kept in self._blocks
        ]


class Runner:
    """Computes steps. One in which every row has one token is compiled, once for each shape.

    The weights are constants of the plans, so that a call costs nothing for them. A runner must
    therefore be dropped when they change.
    """

    def __init__(self, model: LanguageModel, layout: Layout, memory: Memory) -> None:
        self._model, self._layout, self._pools = model, layout, memory.pools
        self._buffers: _Buffers = [() for _ in layout.paged]
        self._capacities: tuple[int, ...] = ()
        self._has_grown = False
        self._eager = partial(_forward, model, layout)
        self._forget_plans()
        # Logits for only some rows need `head` by itself.
        self._takes_ragged = type(model).__call__ is LanguageModel.__call__

    @property
    def nbytes(self) -> int:
        """The size of the buffers."""
        return sum(buffer.nbytes for buffers in self._buffers for buffer in buffers)

    def run(self, spans: Sequence[Span]) -> tuple[mx.array | None, list[Owned]]:
        """The logits of the spans that want them, and the arrays that each row then owns."""
        self._prepare_buffers()
        if self._takes_ragged:
            try:
                return self._pass(spans)
            except NeedsRectangle:
                self._takes_ragged = False
        # The rows that reply go together, and each piece of a prompt goes alone.
        groups = groupby(spans, lambda span: span.wants_logits or span.row)
        passes = [self._pass(list(group)) for _, group in groups]
        return passes[0][0], [owned for _, of_rows in passes for owned in of_rows]

    def _pass(self, spans: Sequence[Span]) -> tuple[mx.array | None, list[Owned]]:
        wanted = sum(span.wants_logits for span in spans)
        is_steady = wanted == len(spans) and all(self._buffers)
        if is_steady and self._has_grown:
            # Memory is at a new height, and decoding has no use for a prompt's activations.
            mx.clear_cache()
            self._has_grown = False
        logits, self._buffers, owned = (self._compiled if is_steady else self._eager)(
            mx.array([t for span in spans for t in span.row.tokens[span.start : span.end]]),
            mx.array([at for span in spans for at in range(span.start, span.end)]),
            [self._placement(spans, index) for index in range(len(self._pools))],
            self._buffers,
            [span.row.sequence.owned or self._first_arrays(span.row) for span in spans],
            lengths=tuple(span.end - span.start for span in spans),
            start=None if wanted or len(spans) > 1 else spans[0].start,
            wanted=wanted,
            capacities=self._capacities,
        )
        # With the old buffers let go before the evaluation, the step writes over them.
        mx.eval(logits if is_steady else (logits, self._buffers, owned))
        return logits, owned

    def _placement(self, spans: Sequence[Span], index: int) -> tuple[mx.array, mx.array]:
        rows = [span.row.sequence.pages[index] for span in spans]
        width = _table_width(self._pools[index], max(len(pages.table) for pages in rows))
        table = [pages.table + pages.table[-1:] * (width - len(pages.table)) for pages in rows]
        slots = [
            slot
            for span, pages in zip(spans, rows, strict=True)
            for slot in pages.slots(span.start, span.end)
        ]
        return mx.array(table), mx.array(slots)

    def _first_arrays(self, row: Row) -> Owned:
        encoded = row.request.encoded
        return tuple(
            state.project(encoded[None])
            if isinstance(state, FixedCache) and encoded is not None
            else ()
            for state in self._layout.owned
        )

    def _prepare_buffers(self) -> None:
        """Do to the buffers what the pools have done to their pages since the last step."""
        capacities = tuple(pool.capacity for pool in self._pools)
        if capacities == self._capacities and not any(pool.copies for pool in self._pools):
            return
        pools = {pool.window: pool for pool in self._pools}
        self._buffers = [
            tuple(_updated(buffer[...], pools[state.window]) for buffer in buffers)
            for state, buffers in zip(self._layout.paged, self._buffers, strict=True)
        ]
        for pool in self._pools:
            pool.copies.clear()
        if capacities == self._capacities:
            return mx.eval(self._buffers)
        # Each layer's old buffers go back to the system before the next one's are made.
        for buffers in filter(None, self._buffers):
            mx.eval(buffers)
            mx.clear_cache()
        self._capacities, self._has_grown = capacities, True
        self._forget_plans()

    def _forget_plans(self) -> None:
        # A model that is in training may have dropout.
        random = mx.random.state if getattr(self._model, "training", False) else None
        self._compiled = mx.compile(self._eager, random, random)


def _table_width(pool: Pool, pages: int) -> int:
    """One of few widths, since each needs its own plan."""
    width = max(2 ** pages.bit_length(), 64)
    return width if pool.window else min(width, pool.capacity)


def _updated(buffer: mx.array, pool: Pool) -> mx.array:
    if added := pool.capacity * PAGE - buffer.shape[1]:
        buffer = mx.pad(buffer, [(0, 0), (0, added), (0, 0)])
    for source, target in pool.copies:
        page = buffer[:, mx.arange(source * PAGE, (source + 1) * PAGE)]
        buffer[:, target * PAGE : (target + 1) * PAGE] = page
    return buffer


def _forward(
    model: LanguageModel,
    layout: Layout,
    tokens: mx.array,
    positions: mx.array,
    placements: list[tuple[mx.array, mx.array]],
    buffers: _Buffers,
    owned: list[Owned],
    *,
    lengths: tuple[int, ...],
    start: int | None,
    wanted: int,
    capacities: tuple[int, ...],
) -> tuple[mx.array | None, _Buffers, list[Owned]]:
    """One pass: the logits of its first `wanted` tokens, and the new `buffers` and `owned`.

    `start` is given if the pass is a piece of one prompt.
    """
    rows = mx.array([row for row, length in enumerate(lengths) for _ in range(length)])
    offset: int | mx.array
    if start is not None:
        tokens, offset = tokens[None], start
    else:
        tokens, offset = tokens[:, None], positions[0] if len(lengths) == 1 else positions
    batch = Batch(lengths, rows, positions, offset, offset + tokens.shape[1])

    paged = []
    for state, held in zip(layout.paged, buffers, strict=True):
        pool = layout.windows.index(state.window)
        where, slots = Placement(*placements[pool]), capacities[pool] * PAGE
        paged.append(
            PagedCache(held, batch, where, window=state.window, slots=slots, bits=layout.kv_bits)
        )
    by_row = [
        RecurrentRows(state, batch, [of_row[index] for of_row in owned])
        if isinstance(state, RecurrentState)
        else FixedRows(state, batch, [of_row[index] for of_row in owned])
        for index, state in enumerate(layout.owned)
    ]
    cache = layout.arranged(iter(paged), iter(by_row))

    if 0 < wanted < len(lengths):
        logits = model.head(model.run_blocks(model.embed(tokens), cache)[:wanted])
    else:
        # Logits that nothing asks for are never computed.
        logits = model(tokens, cache)
    owned = [tuple(state.owned[row] for state in by_row) for row in range(len(lengths))]
    return logits[:, 0] if wanted else None, [state.state for state in paged], owned
