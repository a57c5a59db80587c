"""The four kinds of state that a layer keeps about a sequence.

A block names its kind in `make_cache`, and then only calls `attend` or `scan` on what it is given.
These classes hold one rectangular batch. The engine passes its own subclasses, over ragged batches.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import lazulite.core as mx
from lazulite.core.ops.filled import filled_to

_BLOCK = 256


class KVCache:
    """Keys and values of shape (batch, heads, capacity, head_dim), written in place.

    The first `offset` positions count. Lowering `offset` forgets the later ones. It may be an
    array, of shape () or (batch,), as a compiled step needs; only `reserve` then makes room.
    """

    window = 0

    def __init__(self, state: tuple[mx.array, ...] = (), offset: int | mx.array = 0) -> None:
        self.offset = offset
        self.state = state
        self._reserved = 0

    @property
    def nbytes(self) -> int:
        """The bytes that it holds."""
        return sum(buffer.nbytes for buffer in self.state)

    @property
    def capacity(self) -> int:
        """How many positions there is room for."""
        return self.state[0].shape[2] if self.state else 0

    def reserve(self, length: int) -> None:
        """Make room for `length` positions, so that no `append` up to there needs to."""
        if not self.state:
            self._reserved = length
        elif length > self.capacity:
            # Growing in proportion keeps the cost of moving constant for each position.
            capacity = max(length, self.capacity + self.capacity // 4)
            self.state = tuple(_resized(buffer, capacity) for buffer in self.state)

    def attend(
        self,
        queries: mx.array,
        keys: mx.array,
        values: mx.array,
        *,
        scale: float,
        window: int = 0,
        sinks: mx.array | None = None,
    ) -> mx.array:
        """Store the next positions, and give each query's causal attention over the sequence.

        All are (batch, heads, length, head_dim). A query sees the last `window` positions: by
        default, all that this kind of cache keeps.
        """
        reach = self._reach(window)
        keys, values = self.append(keys, values)
        return mx.fast.scaled_dot_product_attention(
            queries, keys, values, scale=scale, mask="causal", window_size=reach, sinks=sinks
        )

    def append(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        """Store the next positions, and return the keys and values of all positions so far.

        If `offset` is an array, their shape cannot follow it, so they keep their unused ends.
        `mx.fast.scaled_dot_product_attention` skips those if it is given the keys unchanged, or
        else `length=cache.offset`.
        """
        start, end = self.offset, self.offset + keys.shape[2]
        if not isinstance(end, mx.array):
            if not self.state and not start and not self._reserved:
                # Most caches never get a second call, as in training, so this one copies nothing.
                self.state, self.offset = (keys[...], values[...]), end
                return keys, values
            self.state = self.state or (keys[:, :, :0], values[:, :, :0])
            self.reserve(max(end, self._reserved))
        self.state = _written(self.state[0], keys, start), _written(self.state[1], values, start)
        self.offset = end
        keys, values = self.state
        if isinstance(end, mx.array):
            return filled_to(keys, end), values
        return keys[:, :, :end], values[:, :, :end]

    def _reach(self, window: int) -> int:
        """The `window_size` of the attention ops."""
        if 0 < self.window < window:
            raise ValueError(
                f"A ring of {self.window} positions cannot serve a window of {window}."
            )
        return window or self.window or -1


class RingCache(KVCache):
    """The keys and values that a sliding window of `window` positions can still see."""

    def __init__(self, window: int) -> None:
        if window < 1:
            raise ValueError(f"A sliding window must hold 1 position or more, not {window}.")
        super().__init__()
        self.window = window
        self._first = 0

    def reserve(self, length: int) -> None:
        """A ring needs no room ahead."""

    def append(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        """Store the next positions, and return the keys and values that any of them sees."""
        start, length = int(self.offset), keys.shape[2]
        first = max(start + 1 - self.window, 0)
        if start and first < self._first:
            raise ValueError(f"A sliding window's cache cannot go back to position {start}.")
        if start:
            seen = slice(first - self._first, start - self._first)
            keys = mx.concatenate([self.state[0][:, :, seen], keys], axis=2)
            values = mx.concatenate([self.state[1][:, :, seen], values], axis=2)
        self.state = keys[:, :, -self.window :], values[:, :, -self.window :]
        self.offset = start + length
        self._first = self.offset - self.capacity
        return keys, values


class RecurrentState:
    """One array of a fixed `shape` for each sequence, which starts as zeros."""

    def __init__(self, shape: Sequence[int], dtype: mx.Dtype = mx.float32) -> None:
        self.shape, self.dtype = tuple(shape), dtype
        self.state: mx.array | None = None

    @property
    def nbytes(self) -> int:
        """The bytes that it holds."""
        return 0 if self.state is None else self.state.nbytes

    def scan(self, step: Callable[..., tuple[mx.array, mx.array]], *inputs: mx.array) -> mx.array:
        """Call `step(state, *inputs)`, keep the new state that it returns, and give its output.

        `step` returns `(output, state)`. The inputs and the output are (batch, length, ...), and
        the state is (batch, *shape). Only inside `step` may one position depend on another.
        """
        state = self.state
        if state is None:
            state = mx.zeros((inputs[0].shape[0], *self.shape), self.dtype)
        output, state = step(state, *inputs)
        self.state = state.astype(self.dtype)
        return output


class FixedCache:
    """The keys and values of cross-attention, made once from an encoder's output.

    `project` takes that output (batch, length, dims) to keys and values, each of shape
    (batch, heads, length, head_dim).
    """

    def __init__(self, project: Callable[[mx.array], tuple[mx.array, mx.array]]) -> None:
        self.project = project
        self.state: tuple[mx.array, ...] = ()

    @property
    def nbytes(self) -> int:
        """The bytes that it holds."""
        return sum(buffer.nbytes for buffer in self.state)

    def fill(self, encoded: mx.array) -> None:
        """Keep the keys and values of `encoded`."""
        self.state = self.project(encoded)

    def attend(self, queries: mx.array, *, scale: float) -> mx.array:
        """The attention of queries (batch, heads, length, head_dim) over all that was kept."""
        if not self.state:
            raise ValueError("Cross-attention needs an encoder's output. Give it to `fill` first.")
        return mx.fast.scaled_dot_product_attention(queries, *self.state, scale=scale)


State: TypeAlias = KVCache | RecurrentState | FixedCache
# What one block keeps.
BlockState: TypeAlias = State | tuple[State, ...]


def _resized(buffer: mx.array, capacity: int) -> mx.array:
    batch, heads, length, head_dim = buffer.shape
    resized = mx.zeros((batch, heads, capacity + -capacity % _BLOCK, head_dim), buffer.dtype)
    if length:
        resized[:, :, :length] = buffer
    return resized


def _written(buffer: mx.array, new: mx.array, start: int | mx.array) -> mx.array:
    batch, _, length, _ = new.shape
    if not isinstance(start, mx.array):
        buffer[:, :, start : start + length] = new
    elif start.ndim == 0:
        return mx.slice_update(buffer, new, start[None], (2,))
    else:
        places = start[:, None] + mx.arange(length)
        buffer[mx.arange(batch)[:, None], :, places] = new.swapaxes(1, 2)
    return buffer
