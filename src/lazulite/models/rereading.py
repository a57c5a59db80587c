"""The cache of a model with LongRoPE, whose long sequences differ from their first token on."""

from collections.abc import Callable

import lazulite.core as mx
from lazulite.models.state import BlockState, KVCache


class RereadingCache(list[BlockState]):
    """The states that `make` gives, which are filled again when a sequence passes `short_context`.

    So each call gives what a whole pass over the sequence so far would. For that, it keeps the
    embeddings up to that length.
    """

    def __init__(self, make: Callable[[], list[BlockState]], short_context: int) -> None:
        super().__init__(make())
        self._make, self._short_context = make, short_context
        self._embeddings: mx.array | None = None
        self._is_long = False

    def run(
        self, blocks: Callable[[mx.array, list[BlockState]], mx.array], x: mx.array
    ) -> mx.array:
        """`blocks(x, states)`, for the embeddings `x` of the next tokens."""
        states = (
            part for state in self for part in (state if isinstance(state, tuple) else [state])
        )
        keys = next((state for state in states if isinstance(state, KVCache)), None)
        # A hybrid with no attention has no RoPE either.
        if keys is None or (start := int(keys.offset)) > self._short_context:
            return blocks(x, self)
        whole = x
        if self._embeddings is not None:
            whole = mx.concatenate([self._embeddings[:, :start], x], axis=1)
        self._embeddings = whole[:, : self._short_context]
        was_long, self._is_long = self._is_long, whole.shape[1] > self._short_context
        if self._is_long == was_long:
            return blocks(whole[:, start:], self)
        self[:] = self._make()
        return blocks(whole, self)[:, start:]
