"""Attention whose cache holds one short vector for each position, which all heads share.

Each head's keys and values are linear maps of that latent vector. They are never made: the first
map is applied to the queries instead, and the second to the weighted sum of the latents.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import lazulite.core as mx
from lazulite import nn
from lazulite.formats import Blocks, Quantized, Tensor
from lazulite.formats.adapters import LowRank
from lazulite.formats.matrices import Float8, transposed
from lazulite.models.layers.attention import split_heads
from lazulite.models.layers.experts import ExpertLinear
from lazulite.models.layers.rope import Rope
from lazulite.models.spelling import Tensors
from lazulite.models.state import KVCache

# The norms of the latents have this one, whatever the model's others have.
_EPS = 1e-6
_GROUP_SIZE, _BITS = 32, 8


class LatentSizes(NamedTuple):
    """Named as in config.json. A `q_lora_rank` of 0 makes the queries with one matrix."""

    num_attention_heads: int
    q_lora_rank: int
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int

    @property
    def qk_head_dim(self) -> int:
        """A query's features: those that RoPE leaves alone, and then those that it turns."""
        return self.qk_nope_head_dim + self.qk_rope_head_dim


class LatentAttention(nn.Module):
    """Causal self-attention. RoPE turns only a second short key, which the heads share too.

    `gain` multiplies the scores, beside the usual scale.
    """

    def __init__(
        self, dims: int, sizes: LatentSizes, rope: Rope, *, gain: float = 1.0, bias: bool = False
    ) -> None:
        super().__init__()
        heads, query_rank, rank, self.plain_dims, rotary_dims, value_dims = sizes
        self.rope, self.scale = rope, gain * sizes.qk_head_dim**-0.5
        if query_rank:
            self.q_a_proj = nn.Linear(dims, query_rank, bias=bias)
            self.q_a_layernorm = nn.RMSNorm(query_rank, _EPS)
            self.q_b_proj = nn.Linear(query_rank, heads * sizes.qk_head_dim, bias=False)
        else:
            self.q_proj = nn.Linear(dims, heads * sizes.qk_head_dim, bias=False)
        self.kv_a_proj_with_mqa = nn.Linear(dims, rank + rotary_dims, bias=bias)
        self.kv_a_layernorm = nn.RMSNorm(rank, _EPS)
        # A matrix for each head, as if it were an expert that every token chooses.
        self.embed_q = ExpertLinear(heads, self.plain_dims, rank)
        self.unembed_out = ExpertLinear(heads, rank, value_dims)
        self.o_proj = nn.Linear(heads * value_dims, dims, bias=bias)

    def make_cache(self) -> KVCache:
        """An empty cache, which will hold one buffer."""
        return KVCache()

    def __call__(self, x: mx.array, cache: KVCache) -> mx.array:
        queries = split_heads(self._queries(x), self.plain_dims + self.rope.dims)
        plain, rotary = mx.split(queries, [self.plain_dims], axis=-1)
        rotary = self.rope(rotary, cache.offset)
        # YaRN's gain is for the features that turn.
        if self.rope.score_scale != 1:
            rotary = rotary * self.rope.score_scale
        queries = mx.concatenate([rotary, _by_head(self.embed_q, plain)], axis=-1)

        latent, key = mx.split(self.kv_a_proj_with_mqa(x)[:, None], [-self.rope.dims], axis=-1)
        attended = cache.attend_latent(
            queries, self.rope(key, cache.offset), self.kv_a_layernorm(latent), scale=self.scale
        )  # (batch, heads, length, rank)
        return self.o_proj(_by_head(self.unembed_out, attended).swapaxes(1, 2).flatten(2))

    def _queries(self, x: mx.array) -> mx.array:
        if "q_proj" in self:
            return self.q_proj(x)
        return self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x)))


def _by_head(layer: nn.Module, x: mx.array) -> mx.array:
    """Take each head of `x` (batch, heads, length, dims) through its own matrix."""
    x = x.swapaxes(1, 2)
    y: mx.array = layer(x, mx.broadcast_to(mx.arange(x.shape[2]), x.shape[:3]))
    return y.swapaxes(1, 2)


class SplitByHead:
    """The file has one matrix, `stored`, from a latent to each head's key and then its value.

    The model has two stacks: `keys`, which is transposed, and `values`. A quantized pair is
    written as it is.
    """

    def __init__(self, stored: str, keys: str, values: str, sizes: LatentSizes) -> None:
        self.stored, self.keys, self.values = (f".{end}.weight" for end in (stored, keys, values))
        self.sizes = sizes

    def read(self, tensors: Tensors) -> Tensors:
        heads, _, rank, key_dims, _, value_dims = self.sizes
        whole = heads * (key_dims + value_dims), rank
        for name, tensor in tensors:
            # One that cannot be split is refused, by name, when the tensors are checked.
            if not name.endswith(self.stored) or tensor.shape != whole:
                yield name, tensor
                continue
            rows = mx.arange(whole[0]).reshape(heads, -1)
            layer = name.removesuffix(self.stored)
            yield layer + self.keys, _transposed(tensor[rows[:, :key_dims]])
            yield layer + self.values, tensor[rows[:, key_dims:]]

    def write(self, tensors: Tensors) -> Tensors:
        waiting: dict[str, mx.array] = {}
        for name, tensor in tensors:
            if not isinstance(tensor, mx.array) or not name.endswith((self.keys, self.values)):
                yield name, tensor
                continue
            waiting[name] = tensor
            layer = name.removesuffix(self.keys).removesuffix(self.values)
            if {layer + self.keys, layer + self.values} <= waiting.keys():
                keys, values = waiting.pop(layer + self.keys), waiting.pop(layer + self.values)
                both = mx.concatenate([keys.swapaxes(1, 2), values], axis=1)
                yield layer + self.stored, both.flatten(0, 1)
        yield from waiting.items()

    def read_updates(self, updates: Mapping[str, LowRank]) -> dict[str, LowRank]:
        """An adapter's updates, with each one of the file's matrix as two of the stacks."""
        heads, _, rank, key_dims, _, value_dims = self.sizes
        split = dict(updates)
        for path, low in updates.items():
            layer = f"{path}.weight".removesuffix(self.stored)
            fits = (low.a.shape[0], low.b.shape[1]) == (rank, heads * (key_dims + value_dims))
            if layer == f"{path}.weight" or not fits:
                continue
            a = mx.repeat(low.a[None], heads, axis=0)
            b = low.b.reshape(low.rank, heads, -1).swapaxes(0, 1)
            keys, values = mx.split(b, [key_dims], axis=-1)
            of_keys = replace(low, a=keys.swapaxes(1, 2), b=a.swapaxes(1, 2))
            for ending, own in ((self.keys, of_keys), (self.values, replace(low, a=a, b=values))):
                split[layer + ending.removesuffix(".weight")] = own
            del split[path]
        return split


def _transposed(stack: Tensor) -> Tensor:
    """Codes that share a scale along their row cannot be moved, so they are expanded.

    That keeps the values of a GPTQ or AWQ model. GGUF's are rounded to 8 bits again, for speed.
    """
    if isinstance(stack, mx.array | Float8):
        return transposed(stack)
    dense = stack.dense(mx.float32).swapaxes(1, 2)
    if isinstance(stack, Quantized):
        dense = dense.astype(stack.scales.dtype)
    if not isinstance(stack, Blocks) or dense.shape[-1] % _GROUP_SIZE:
        return mx.contiguous(dense)
    weight, scales, biases = mx.quantize(dense, _GROUP_SIZE, _BITS)
    return Quantized(weight, scales, biases, _GROUP_SIZE, _BITS)
