"""Causal self-attention whose queries, keys and values come from one matrix."""

import lazulite.core as mx
from lazulite import nn
from lazulite.models.layers.attention import join_heads, split_heads
from lazulite.models.layers.rope import Rope
from lazulite.models.layers.sizes import Sizes
from lazulite.models.state import KVCache, RingCache


class FusedAttention(nn.Module):
    """Its first layer gives all queries, then all keys, then all values.

    The matrix stays whole, so that its file stays mapped and other programs' adapters fit it.

    Args:
        rope: With None, the layer is told nothing of positions.
        names: Of that layer, and of the one that joins the heads.
        scale: Multiplies the scores, beside RoPE's own gain. By default, `head_dim**-0.5`.
        window: How many of the last positions a query sees; 0 is all of them.
    """

    def __init__(
        self,
        sizes: Sizes,
        rope: Rope | None,
        names: tuple[str, str],
        *,
        scale: float | None = None,
        window: int = 0,
        bias: bool = False,
    ) -> None:
        super().__init__()
        heads, kv_heads = sizes.num_attention_heads, sizes.num_key_value_heads
        dims, head_dim = sizes.hidden_size, sizes.head_dim
        self.head_dim, self.rope, self.window = head_dim, rope, window
        self.scale = (rope.score_scale if rope else 1) * (scale or head_dim**-0.5)
        self._heads, self._kv_heads, (self._input, self._output) = heads, kv_heads, names
        setattr(self, self._input, nn.Linear(dims, (heads + 2 * kv_heads) * head_dim, bias))
        setattr(self, self._output, nn.Linear(heads * head_dim, dims, bias))

    def make_cache(self) -> KVCache:
        """An empty cache of the kind that this layer needs."""
        return RingCache(self.window) if self.window else KVCache()

    def __call__(self, x: mx.array, cache: KVCache) -> mx.array:
        queries, keys, values = self.split(split_heads(self[self._input](x), self.head_dim))
        if self.rope:
            queries, keys = self.rope(queries, cache.offset), self.rope(keys, cache.offset)
        attended = cache.attend(queries, keys, values, scale=self.scale, window=self.window)
        y: mx.array = self[self._output](join_heads(attended))
        return y

    def split(self, heads: mx.array) -> list[mx.array]:
        """The queries, keys and values among all `heads` (batch, heads, length, head_dim)."""
        return mx.split(heads, [self._heads, self._heads + self._kv_heads], axis=1)
