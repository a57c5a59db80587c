"""The keys and values that an attention layer keeps from one step to the next."""

import lazulite.core as mx

_BLOCK = 256


class KVCache:
    """Keys and values of shape (batch, heads, capacity, head_dim), written in place.

    The first `offset` positions count. Lowering `offset` forgets the later ones.
    """

    def __init__(self) -> None:
        self.offset = 0
        self.state: tuple[mx.array, ...] = ()
        self._reserved = 0

    def reserve(self, length: int) -> None:
        """Have the next `append` make room for `length` positions, so that none later need to."""
        self._reserved = length

    def append(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        """Store the next positions, and return the whole buffers, with their unused ends."""
        start, end = self.offset, self.offset + keys.shape[2]
        capacity = self.state[0].shape[2] if self.state else 0
        needed = max(end, self._reserved)
        if needed > capacity:
            # Growing in proportion keeps the cost of moving constant for each position.
            self._grow((keys, values), max(needed, capacity + capacity // 4))
        all_keys, all_values = self.state
        all_keys[:, :, start:end] = keys
        all_values[:, :, start:end] = values
        self.offset = end
        return all_keys, all_values

    def _grow(self, like: tuple[mx.array, ...], capacity: int) -> None:
        capacity += -capacity % _BLOCK
        grown = tuple(mx.zeros((*x.shape[:2], capacity, x.shape[3]), x.dtype) for x in like)
        if self.offset:
            for new, old in zip(grown, self.state, strict=True):
                new[:, :, : self.offset] = old[:, :, : self.offset]
        self.state = grown
