"""What every language model is to the rest of Lazulite: `embed`, a list of blocks, and `head`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import lazulite.core as mx
from lazulite import nn
from lazulite.models.state import BlockState


class LanguageModel(nn.Module):
    """From tokens (batch, length) to the logits of what follows each (batch, length, vocab_size).

    A subclass gives these, as attributes, properties or methods:

    Attributes:
        embed: From tokens to the first block's input (batch, length, dims).
        blocks: Modules that are called as `block(x, cache)`, with what their `make_cache()` made.
        head: From the last block's output to logits, for each position by itself.
        context_length: The most tokens that a sequence may have.
        config: Its settings, with `vocab_size` among them.
    """

    if TYPE_CHECKING:
        # Real members would hide submodules of these names.
        config: Any

        def embed(self, tokens: mx.array) -> mx.array: ...
        @property
        def blocks(self) -> Sequence[nn.Module]: ...
        def head(self, x: mx.array) -> mx.array: ...
        @property
        def context_length(self) -> int: ...

    def __call__(self, tokens: mx.array, cache: Sequence[BlockState] | None = None) -> mx.array:
        """With a `cache` from `make_cache`, the tokens continue those of the earlier calls."""
        return self.head(self.run_blocks(self.embed(tokens), cache))

    def run_blocks(self, x: mx.array, cache: Sequence[BlockState] | None = None) -> mx.array:
        """Take embeddings (batch, length, dims) through all the blocks."""
        for block, state in zip(self.blocks, cache or self.make_cache(), strict=True):
            x = block(x, state)
        return x

    def make_cache(self) -> list[BlockState]:
        """An empty state for each block."""
        return [block.make_cache() for block in self.blocks]
