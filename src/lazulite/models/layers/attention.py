"""Causal self-attention with rotary positions."""

from collections.abc import Callable

import lazulite.core as mx
from lazulite import nn
from lazulite.models.layers.rope import Rope
from lazulite.models.spelling import Interleaved
from lazulite.models.state import KVCache, RingCache


def split_heads(x: mx.array, head_dim: int) -> mx.array:
    """From (batch, length, heads * head_dim) to (batch, heads, length, head_dim)."""
    return x.reshape(*x.shape[:2], -1, head_dim).swapaxes(1, 2)


def join_heads(x: mx.array) -> mx.array:
    """The inverse of `split_heads`."""
    batch, _, length, _ = x.shape
    return x.swapaxes(1, 2).reshape(batch, length, -1)


class Attention(nn.Module):
    """Causal self-attention, in which a group of query heads shares each head of keys.

    Args:
        rope: With None, the layer is told nothing of positions.
        scale: Multiplies the scores, beside RoPE's own gain. By default, `head_dim**-0.5`.
        window: How many of the last positions a query sees; 0 is all of them.
        softcap: The bound that a tanh puts on the scores.
        sinks: Whether each head has a learned score that takes weight but has no value.
        head_norm: Makes a norm of the size it is given, for each head's queries and for its keys.
    """

    # Whether loading left the rows of its queries and keys as a GGUF file has them.
    _in_file_order = False

    def __init__(
        self,
        dims: int,
        heads: int,
        kv_heads: int,
        head_dim: int,
        rope: Rope | None,
        *,
        scale: float | None = None,
        window: int = 0,
        softcap: float | None = None,
        sinks: bool = False,
        qkv_bias: bool = False,
        output_bias: bool = False,
        head_norm: Callable[[int], nn.Module] | None = None,
    ) -> None:
        super().__init__()
        self.head_dim, self.rope, self.window, self.softcap = head_dim, rope, window, softcap
        self.scale = (rope.score_scale if rope else 1) * (scale or head_dim**-0.5)
        self.q_proj = nn.Linear(dims, heads * head_dim, bias=qkv_bias)
        self.k_proj = nn.Linear(dims, kv_heads * head_dim, bias=qkv_bias)
        self.v_proj = nn.Linear(dims, kv_heads * head_dim, bias=qkv_bias)
        self.o_proj = nn.Linear(heads * head_dim, dims, bias=output_bias)
        if sinks:
            self.sinks = mx.zeros((heads,))
        if head_norm is not None:
            self.q_norm, self.k_norm = head_norm(head_dim), head_norm(head_dim)

    def make_cache(self) -> KVCache:
        """An empty cache of the kind that this layer needs."""
        return RingCache(self.window) if self.window else KVCache()

    def __call__(self, x: mx.array, cache: KVCache) -> mx.array:
        return self.o_proj(join_heads(self.attended(x, cache)))

    def attended(self, x: mx.array, cache: KVCache) -> mx.array:
        """The results of the heads, (batch, heads, length, head_dim)."""
        queries = split_heads(self.q_proj(x), self.head_dim)
        keys = split_heads(self.k_proj(x), self.head_dim)
        values = split_heads(self.v_proj(x), self.head_dim)
        if "q_norm" in self:
            queries, keys = self.q_norm(queries), self.k_norm(keys)
        if self.rope:
            queries, keys = self.rope(queries, cache.offset), self.rope(keys, cache.offset)
        scale, window, sinks, softcap = self.scale, self.window, self.get("sinks"), self.softcap
        return cache.attend(
            queries, keys, values, scale=scale, window=window, sinks=sinks, softcap=softcap
        )


def interleaved(model: nn.Module) -> Interleaved:
    """The rule for a file in which every `Attention` of `model` pairs neighbouring features."""
    return Interleaved(
        {
            f"{path}.{name}": layer.head_dim
            for path, layer in model.named_modules()
            if isinstance(layer, Attention)
            for name in ("q_proj", "k_proj", "q_norm", "k_norm")
        }
    )
