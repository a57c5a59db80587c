"""Runs the model over the spans of a step, and owns the buffers of keys and values."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Any, TypeAlias

import lazulite.core as mx
from lazulite.engine import memory as memories
from lazulite.engine.budget import Footprint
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

if TYPE_CHECKING:
    from lazulite.models.adapter_switch import AdapterSwitch

_Buffers: TypeAlias = list[tuple[mx.array, ...]]
_MOST_PLANS = 64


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
    """Computes steps. One that has only replies is compiled, once for each shape.

    The weights are constants of the plans, so that a call costs nothing for them. A runner must
    therefore be dropped when they change. With a `switch`, `model` is that switch's.

    Attributes:
        traces: How many plans it has made.
    """

    def __init__(
        self,
        model: LanguageModel,
        layout: Layout,
        memory: Memory,
        switch: "AdapterSwitch | None" = None,
    ) -> None:
        self._model, self._layout, self._switch = model, layout, switch
        self.memory, self._pools = memory, memory.pools
        self._buffers: _Buffers = [() for _ in layout.paged]
        self._capacities: tuple[int, ...] = ()
        self._has_grown = self._has_run = False
        self._eager = partial(_forward, model, layout, switch)
        self._plans: dict[Hashable, Callable[..., Any]] = {}  # The least recently used first.
        self.traces = 0
        # Logits for only some rows need `head` by itself.
        self._takes_ragged = type(model).__call__ is LanguageModel.__call__

    def nbytes(self, running: Iterable[memories.Sequence]) -> int:
        """The size of the buffers, and of the arrays that these sequences and the prefixes own."""
        held = [*self.memory.prefixes, *running]
        owned = {id(a): a.nbytes for sequence in held for arrays in sequence.owned for a in arrays}
        return sum(owned.values()) + sum(a.nbytes for arrays in self._buffers for a in arrays)

    def run(self, spans: Sequence[Span]) -> tuple[mx.array | None, list[Owned]]:
        """The logits of each token of the spans that want them, and what each row then owns."""
        self._prepare_buffers()
        if self._takes_ragged:
            try:
                return self._pass(spans)
            except NeedsRectangle:
                self._takes_ragged = False
        # The rows that have one token go together, and each longer span goes alone.
        groups = groupby(spans, lambda s: (s.wants_logits and len(s.tokens) == 1) or s.row)
        passes = [self._pass(list(group)) for _, group in groups]
        logits = [of_pass for of_pass, _ in passes if of_pass is not None]
        owned = [of_row for _, of_rows in passes for of_row in of_rows]
        return mx.concatenate(logits) if logits else None, owned

    def _pass(self, spans: Sequence[Span]) -> tuple[mx.array | None, list[Owned]]:
        tokens = [token for span in spans for token in span.tokens]
        lengths = tuple(len(span.tokens) for span in spans)
        is_ragged = 1 < len(spans) < len(tokens)
        is_steady = self._has_run and all(span.is_reply for span in spans)
        if is_steady and is_ragged:
            # Guesses can be spread over the rows in too many ways for each to have a plan. One
            # plan serves them all, unless some state has to be cut into rows.
            is_steady, lengths = (False, lengths) if self._layout.owned else (True, ())
        if is_steady and self._has_grown:
            # Memory is at a new height, and decoding has no use for a prompt's activations.
            mx.clear_cache()
            self._has_grown = False
        adapters, indices = _adapters(spans)
        placements = [self._placement(spans, index) for index in range(len(self._pools))]
        owned = [span.row.sequence.owned or self._first_arrays(span.row) for span in spans]
        shifts = _shifts(spans)
        forward = self._eager
        if is_steady:
            widths = tuple(table.shape for table, _ in placements)
            states = tuple(all(of_row) for of_row in owned)
            forward = self._plan((len(tokens), lengths, adapters, widths, states, shifts is None))
        logits, self._buffers, owned = forward(
            mx.array(tokens),
            mx.array([row for row, span in enumerate(spans) for _ in span.tokens]),
            mx.array([at for span in spans for at in range(span.start, span.end)]),
            placements,
            self._buffers,
            owned,
            indices,
            shifts,
            lengths=lengths,
            start=None if is_steady or len(spans) > 1 else spans[0].start,
            wanted=sum(len(span.tokens) for span in spans if span.wants_logits),
            capacities=self._capacities,
            adapters=adapters,
        )
        self._has_run = True
        # With the old buffers let go before the evaluation, the step writes over them.
        mx.eval(logits if is_steady else (logits, self._buffers, owned))
        return logits, owned

    def _plan(self, shape: Hashable) -> Any:
        """The compiled pass for steps of this shape. Only the latest are kept."""
        if (plan := self._plans.pop(shape, None)) is None:
            # A model that is in training may have dropout.
            random = mx.random.state if getattr(self._model, "training", False) else None
            plan = mx.compile(self._eager, random, random)
            self.traces += 1
            if len(self._plans) == _MOST_PLANS:
                del self._plans[next(iter(self._plans))]
        self._plans[shape] = plan
        return plan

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
        self._plans.clear()


def footprint(model: LanguageModel, layout: Layout) -> Footprint:
    """Only the model knows the shape of its keys, so this builds a pass and does not compute it."""
    if layout.has_cross_attention:
        raise ValueError("A memory limit cannot count cross-attention. Leave out --max-memory.")
    zero = mx.array([0])
    _, buffers, [owned] = _forward(
        model,
        layout,
        None,
        *(zero, zero, zero),
        [(zero[None], zero) for _ in layout.windows],
        [() for _ in layout.paged],
        [tuple(() for _ in layout.owned)],
        None,
        lengths=(1,),
        start=0,
        wanted=0,
        capacities=(1,) * len(layout.windows),
        adapters=(None,),
    )
    page_bytes = dict.fromkeys(layout.windows, 0)
    for state, held in zip(layout.paged, buffers, strict=True):
        page_bytes[state.window] += sum(buffer.nbytes for buffer in held)
    return Footprint(page_bytes, sum(array.nbytes for arrays in owned for array in arrays))


def _adapters(spans: Sequence[Span]) -> tuple[tuple[str | None, ...], mx.array | None]:
    """The adapters in use, and if there are several, which of them each token has."""
    names = tuple(sorted({span.row.sequence.adapter for span in spans}, key=repr))
    if len(names) == 1:
        return names, None
    return names, mx.array([names.index(s.row.sequence.adapter) for s in spans for _ in s.tokens])


def _shifts(spans: Sequence[Span]) -> mx.array | None:
    """What RoPE adds to each token's position, unless that is nothing."""
    if not any(span.row.sequence.shift for span in spans):
        return None
    return mx.array([span.row.sequence.shift for span in spans for _ in span.tokens])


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
    switch: "AdapterSwitch | None",
    tokens: mx.array,
    rows: mx.array,
    positions: mx.array,
    placements: list[tuple[mx.array, mx.array]],
    buffers: _Buffers,
    owned: list[Owned],
    adapter_indices: mx.array | None,
    shifts: mx.array | None = None,
    *,
    lengths: tuple[int, ...],
    start: int | None,
    wanted: int,
    capacities: tuple[int, ...],
    adapters: tuple[str | None, ...],
) -> tuple[mx.array | None, _Buffers, list[Owned]]:
    """One pass: the logits of its first `wanted` tokens, and the new `buffers` and `owned`.

    `start` is given if the pass is one row's, and is not compiled.
    """
    if switch is not None:
        switch.selection.names, switch.selection.indices = adapters, adapter_indices
    offset: int | mx.array
    if len(lengths) == 1:
        tokens, offset = tokens[None], positions[0] if start is None else start
    else:
        tokens, offset = tokens[:, None], positions
    end = offset + tokens.shape[1]
    if shifts is not None:
        offset = offset + (shifts[0] if len(lengths) == 1 else shifts)
    batch = Batch(lengths, rows, positions, offset, end)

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

    if 0 < wanted < tokens.size:
        logits = model.head(model.run_blocks(model.embed(tokens), cache)[:wanted])
    else:
        # Logits that nothing asks for are never computed.
        logits = model(tokens, cache)
    owned = [tuple(state.owned[row] for state in by_row) for row in range(len(owned))]
    return logits.flatten(0, 1) if wanted else None, [state.state for state in paged], owned
