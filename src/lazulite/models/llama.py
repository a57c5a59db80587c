"""LLaMA 1, 2 and 3, and the models that share their architecture, such as TinyLlama and SmolLM2."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import lazulite.core as mx
from lazulite import nn
from lazulite.formats import Settings
from lazulite.models.cache import KVCache
from lazulite.models.rope import Rope


@dataclass(frozen=True)
class LlamaConfig:
    """A model's sizes and options, named as in config.json."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rope: Rope
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False

    @classmethod
    def from_settings(cls, config: Settings) -> Self:
        """Read config.json, refusing any setting that would make this the wrong model for it."""
        hidden_size = config.integer("hidden_size", most=2**16)
        heads = config.integer("num_attention_heads", most=hidden_size)
        kv_heads = config.integer("num_key_value_heads", heads)
        head_dim = config.integer("head_dim", hidden_size // heads, most=2**12)
        if heads % kv_heads:
            raise config.error("num_key_value_heads", f"it must divide the {heads} query heads")
        if head_dim % 2:
            raise ValueError(f"{config.origin} implies an odd head_dim, {head_dim}.")
        if config.text("hidden_act", "silu") not in ("silu", "swish"):
            raise config.error("hidden_act", "only silu is supported")
        rope = Rope.from_settings(config, head_dim)
        if config.integer("sliding_window", rope.context_length) < rope.context_length:
            raise config.error("sliding_window", "LLaMA attends to its whole context")
        return cls(
            vocab_size=config.integer("vocab_size", most=2**22),
            hidden_size=hidden_size,
            intermediate_size=config.integer("intermediate_size", most=2**20),
            num_hidden_layers=config.integer("num_hidden_layers", most=1024),
            num_attention_heads=heads,
            num_key_value_heads=kv_heads,
            head_dim=head_dim,
            rope=rope,
            rms_norm_eps=config.number("rms_norm_eps", 1e-6),
            attention_bias=config.flag("attention_bias", False),
            mlp_bias=config.flag("mlp_bias", False),
            tie_word_embeddings=config.flag("tie_word_embeddings", False),
        )


class Attention(nn.Module):
    """Causal self-attention, in which a group of query heads shares each head of keys."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.head_dim = config.head_dim
        self.scale = config.rope.score_scale * config.head_dim**-0.5
        self.rope = config.rope
        query_size = config.num_attention_heads * config.head_dim
        kv_size = config.num_key_value_heads * config.head_dim
        self.q_proj = nn.Linear(config.hidden_size, query_size, bias=config.attention_bias)
        self.k_proj = nn.Linear(config.hidden_size, kv_size, bias=config.attention_bias)
        self.v_proj = nn.Linear(config.hidden_size, kv_size, bias=config.attention_bias)
        self.o_proj = nn.Linear(query_size, config.hidden_size, bias=config.attention_bias)

    def __call__(self, x: mx.array, cache: KVCache | None = None) -> mx.array:
        batch, length, _ = x.shape
        by_head = (batch, length, -1, self.head_dim)
        queries = self.q_proj(x).reshape(by_head).swapaxes(1, 2)  # (batch, heads, length, head_dim)
        keys = self.k_proj(x).reshape(by_head).swapaxes(1, 2)
        values = self.v_proj(x).reshape(by_head).swapaxes(1, 2)

        offset = 0 if cache is None else cache.offset
        queries, keys = self.rope(queries, offset), self.rope(keys, offset)
        if cache is not None:
            keys, values = cache.append(keys, values)

        attended = mx.fast.scaled_dot_product_attention(
            queries, keys, values, scale=self.scale, mask="causal", length=offset + length
        )
        return self.o_proj(attended.swapaxes(1, 2).reshape(batch, length, -1))


class FeedForward(nn.Module):
    """A gated two-layer network, applied to each position."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        outer, inner = config.hidden_size, config.intermediate_size
        self.gate_proj = nn.Linear(outer, inner, bias=config.mlp_bias)
        self.up_proj = nn.Linear(outer, inner, bias=config.mlp_bias)
        self.down_proj = nn.Linear(inner, outer, bias=config.mlp_bias)

    def __call__(self, x: mx.array) -> mx.array:
        gate, up = self.gate_proj(x), self.up_proj(x)
        return self.down_proj(nn.silu(gate) * up)


class Block(nn.Module):
    """Attention and then the feed-forward network, each added to what it was given."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.hidden_size, eps=config.rms_norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, eps=config.rms_norm_eps)
        self.mlp = FeedForward(config)

    def __call__(self, x: mx.array, cache: KVCache | None = None) -> mx.array:
        x = x + self.self_attn(self.input_layernorm(x), cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Decoder(nn.Module):
    """From tokens (batch, length) to hidden states (batch, length, hidden_size)."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = [Block(config) for _ in range(config.num_hidden_layers)]
        self.norm = nn.RMSNorm(config.hidden_size, eps=config.rms_norm_eps)

    def __call__(self, tokens: mx.array, cache: Sequence[KVCache] | None = None) -> mx.array:
        x = self.embed_tokens(tokens)
        for index, layer in enumerate(self.layers):
            x = layer(x, None if cache is None else cache[index])
        return self.norm(x)


class Llama(nn.Module):
    """From tokens (batch, length) to the logits of what follows each (batch, length, vocab_size).

    With a `cache` from `make_cache`, the tokens continue those of the earlier calls.
    """

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.config = config
        self.model = Decoder(config)
        if not config.tie_word_embeddings:
            self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)

    def __call__(self, tokens: mx.array, cache: Sequence[KVCache] | None = None) -> mx.array:
        hidden = self.model(tokens, cache)
        if self.config.tie_word_embeddings:
            return self.model.embed_tokens.as_linear(hidden)
        return self.lm_head(hidden)

    @property
    def context_length(self) -> int:
        """The most tokens that a sequence may have."""
        return self.config.rope.context_length

    def make_cache(self) -> list[KVCache]:
        """An empty cache for each layer."""
        return [KVCache() for _ in self.model.layers]
