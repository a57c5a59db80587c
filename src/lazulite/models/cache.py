"""The keys and values that an attention layer keeps from one step to the next."""

from collections.abc import Sequence
from typing import Self

import lazulite.core as mx
from lazulite.core._filled import filled_to

_BLOCK = 256


class KVCache:
    """Keys and values of shape (batch, heads, capacity, head_dim), written in place.

    The first `offset` positions count. Lowering `offset` forgets the later ones. It may be an
    array, of shape () or (batch,), as a compiled step needs; only `reserve` then makes room.
    """

    def __init__(self, state: tuple[mx.array, ...] = (), offset: int | mx.array = 0) -> None:
        self.offset = offset
        self.state = state
        self._reserved = 0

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

    def append(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        """Store the next positions, and return the keys and values of all positions so far.

        If `offset` is an array, their shape cannot follow it, so they keep their unused ends.
        `mx.fast.scaled_dot_product_attention` skips those if it is given the keys unchanged, or
        else `length=cache.offset`.
        """
        start, end = self.offset, self.offset + keys.shape[2]
        if not isinstance(end, mx.array):
            self.state = self.state or (keys[:, :, :0], values[:, :, :0])
            self.reserve(max(end, self._reserved))
        self.state = _written(self.state[0], keys, start), _written(self.state[1], values, start)
        self.offset = end
        keys, values = self.state
        if isinstance(end, mx.array):
            return filled_to(keys, end), values
        return keys[:, :, :end], values[:, :, :end]

    @classmethod
    def joined(cls, rows: Sequence[tuple[Self, int]], length: int) -> Self:
        """A batch of the first `length` positions of these rows, each a cache and a place in it."""
        parts = [
            [_resized(buffer[row : row + 1, :, :length], length + 1) for buffer in cache.state]
            for cache, row in rows
        ]
        return cls(tuple(mx.concatenate(buffers) for buffers in zip(*parts, strict=True)), length)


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
        buffer[mx.arange(batch)[:, None], :, start[:, None] + mx.arange(length)] = new.swapaxes(
            1, 2
        )
    return buffer
