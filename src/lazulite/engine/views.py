"""The four kinds of state as a model sees them in a step, whose rows have different lengths.

A step's tokens come as (1, tokens) if they are one row's, and otherwise as (tokens, 1). Either
way, a layer that treats each position by itself needs to know nothing about rows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import lazulite.core as mx
from lazulite.core.ops.filled import filled_to
from lazulite.engine.pages import PAGE
from lazulite.engine.precision import narrowed, widened
from lazulite.models.state import FixedCache, KVCache, RecurrentState

_MOST_BYTES_JOINED = 2**14


class NeedsRectangle(Exception):
    """The model reads its keys itself, so the rows of a pass must have one length."""


class Placement(NamedTuple):
    """Where a step's rows lie in one pool."""

    table: mx.array  # (rows, pages)
    slots: mx.array  # (tokens,)


@dataclass(frozen=True)
class Batch:
    """The rows of one pass over the model.

    Attributes:
        lengths: How many tokens each row has. It is empty in a plan that leaves that to `rows`.
        rows, positions: Of each token, (tokens,).
        offset, end: The position of each first token of the model's input, and that after the last.
    """

    lengths: tuple[int, ...]
    rows: mx.array
    positions: mx.array
    offset: int | mx.array
    end: int | mx.array

    @property
    def is_rectangle(self) -> bool:
        """Whether the input's first axis has one entry for each row."""
        return len(self.lengths) == 1 or set(self.lengths) == {1}

    def spans(self) -> list[slice]:
        """Each row's entries along the input's first axis."""
        sizes = (1,) if len(self.lengths) == 1 else self.lengths
        return [slice(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]


class PagedCache(KVCache):
    """Keys and values of any window, in buffers (heads, slots, head_dim) that all rows share."""

    def __init__(
        self,
        state: tuple[mx.array, ...],
        batch: Batch,
        where: Placement,
        *,
        window: int,
        slots: int,
        bits: int | None,
    ) -> None:
        super().__init__(state, batch.offset)
        self.window = window
        self._batch, self._where, self._slots, self._bits = batch, where, slots, bits

    def reserve(self, length: int) -> None:
        """The engine has made room already."""

    def append(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        if not self._batch.is_rectangle:
            raise NeedsRectangle
        keys, values = (
            widened(self._gathered(buffer), new.dtype)
            for buffer, new in zip(self._extended(keys, values), (keys, values), strict=True)
        )
        if isinstance(self.offset, mx.array):
            return filled_to(keys, self.offset), values
        return keys[:, :, : self.offset], values[:, :, : self.offset]

    def _narrowed(self, heads: mx.array) -> mx.array:
        return narrowed(heads, self._bits)

    def _store(self, *new: mx.array) -> None:
        # Only the model knows the shape of its keys, so the first pass makes the buffers.
        self.state = self.state or tuple(
            mx.zeros((heads.shape[1], self._slots, heads.shape[3]), heads.dtype) for heads in new
        )
        for buffer, heads in zip(self.state, new, strict=True):
            by_head = heads.squeeze(0) if heads.shape[0] == 1 else heads.squeeze(2).swapaxes(0, 1)
            buffer[:, self._where.slots] = by_head
        self.offset = self._batch.end

    def _kept(self) -> tuple[mx.array, ...]:
        return self.state

    def _extended(self, keys: mx.array, values: mx.array) -> tuple[mx.array, ...]:
        self._store(self._narrowed(keys), self._narrowed(values))
        return self.state

    def _attention(self, *operands: mx.array, **options: Any) -> mx.array:
        queries, keys, values = operands
        batch, heads, length, _ = queries.shape
        attended = mx.fast.paged_attention(
            queries.squeeze(2) if length == 1 else queries.squeeze(0).swapaxes(0, 1),
            keys,
            values,
            self._where.table,
            self._batch.rows,
            self._batch.positions,
            page_size=PAGE,
            **options,
        )
        return attended.reshape(batch, length, heads, -1).swapaxes(1, 2)

    def _attention_among(
        self, chosen: mx.array, is_seen: mx.array, *operands: mx.array, scale: float
    ) -> mx.array:
        """Each token is a row of its own, whose pages are the single slots that it chose."""
        queries, keys, values = operands
        batch, heads, length, _ = queries.shape
        attended = mx.fast.paged_attention(
            queries.swapaxes(1, 2).flatten(0, 1),
            keys,
            values,
            self._slots_of(self._batch.rows[:, None], chosen.flatten(0, 1)),
            mx.arange(batch * length),
            is_seen.sum(-1).flatten() - 1,
            scale=scale,
            page_size=1,
        )
        return attended.reshape(batch, length, heads, -1).swapaxes(1, 2)

    def _searched(
        self, choose: Callable[..., mx.array], queries: mx.array, positions: mx.array, stride: int
    ) -> mx.array:
        rows, pages = self._where.table.shape
        slots = self._slots_of(
            mx.arange(rows)[:, None], mx.arange(stride - 1, pages * PAGE, stride)
        )

        def kept(slots: mx.array) -> mx.array:
            return widened(self.state[0][0][slots], queries.dtype)

        if self._batch.is_rectangle:
            return choose(queries, kept(slots), positions)
        # As many queries of one sequence, since they see the same keys.
        results = [
            choose(queries[span].swapaxes(0, 2), kept(slots[row : row + 1]), positions[span].T)
            for row, span in enumerate(self._batch.spans())
        ]
        return mx.concatenate(results, axis=1).swapaxes(0, 1)

    def _slots_of(self, rows: mx.array, positions: mx.array) -> mx.array:
        return self._where.table[rows, positions // PAGE] * PAGE + positions % PAGE

    def _gathered(self, buffer: mx.array) -> mx.array:
        """A copy of each row's pages, (rows, heads, positions, head_dim)."""
        heads, _, width = buffer.shape
        pages = buffer.reshape(heads, -1, PAGE, width)[:, self._where.table]
        return pages.flatten(2, 3).swapaxes(0, 1)


class RecurrentRows(RecurrentState):
    """A recurrent state with an array (1, *shape) for each row, or none for a new row."""

    def __init__(self, like: RecurrentState, batch: Batch, owned: list[tuple[mx.array, ...]]):
        super().__init__(like.shape, like.dtype)
        self.owned, self._batch = owned, batch

    def scan(self, step: Callable[..., tuple[mx.array, mx.array]], *inputs: mx.array) -> mx.array:
        lengths, spans = self._batch.lengths, self._batch.spans()
        states = [
            held[0] if held else mx.zeros((1, *self.shape), self.dtype) for held in self.owned
        ]
        # The leading rows of one token make one rectangle, unless joining their states costs more
        # than a call for each. Every other row is a rectangle by itself.
        singles = next((row for row, length in enumerate(lengths) if length > 1), len(lengths))
        joined = singles if singles > 1 and states[0].nbytes <= _MOST_BYTES_JOINED else 0
        outputs, results = [], []
        if joined:
            output, state = step(mx.concatenate(states[:joined]), *(x[:joined] for x in inputs))
            outputs.append(output)
            results += [_copied(state, row) for row in range(joined)]
        turn = (0, 0) if self._batch.is_rectangle else (0, 1)
        for span, state in zip(spans[joined:], states[joined:], strict=True):
            own = [x[span].swapaxes(*turn) for x in inputs]
            output, state = step(state, *own)
            outputs.append(output.swapaxes(*turn))
            # A state that is a view of the inputs can keep no more memory alive than they have.
            is_dwarfed = own[0].shape[1] > 1 and sum(x.nbytes for x in own) > state.nbytes
            results.append(_copied(state, 0) if is_dwarfed else state)
        self.owned = [(state.astype(self.dtype),) for state in results]
        return _joined(outputs)


class FixedRows(FixedCache):
    """Cross-attention, with keys and values (1, heads, length, head_dim) for each row."""

    def __init__(self, like: FixedCache, batch: Batch, owned: list[tuple[mx.array, ...]]) -> None:
        super().__init__(like.project)
        self.owned, self._batch = owned, batch

    def attend(self, queries: mx.array, *, scale: float) -> mx.array:
        outputs = []
        for span, (keys, values) in zip(self._batch.spans(), self.owned, strict=True):
            # As many queries of one sequence, since they see the same keys.
            turn = (0, 0) if self._batch.is_rectangle else (0, 2)
            own = queries[span].swapaxes(*turn)
            attended = mx.fast.scaled_dot_product_attention(own, keys, values, scale=scale)
            outputs.append(attended.swapaxes(*turn))
        return _joined(outputs)


def _joined(parts: list[mx.array]) -> mx.array:
    return parts[0] if len(parts) == 1 else mx.concatenate(parts)


def _copied(states: mx.array, row: int) -> mx.array:
    """One row's state. A view would keep alive the larger array that it was cut from."""
    return states[mx.array([row])]
