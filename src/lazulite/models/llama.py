"""LLaMA 1, 2 and 3, the models that share their architecture, and Mistral, Qwen 2 and Qwen 3."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import lazulite.core as mx
from lazulite import nn
from lazulite.formats import Settings
from lazulite.models.cache import KVCache
from lazulite.models.known_settings import refuse_unknown_settings
from lazulite.models.rope import Rope


@dataclass(frozen=True)
class LlamaConfig:
    """A model's sizes and options, named as in config.json.

    LLaMA's relatives add biases to queries, keys and values (Qwen 2), normalize each head's queries
    and keys (Qwen 3), or have a layer see only the last `sliding_windows[layer]` positions.

    `stored_traditional` says that the model's file has queries and keys in the order of MLX's
    `rope_traditional`. They were reordered as they loaded.
    """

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
    qkv_bias: bool = False
    qk_norm: bool = False
    sliding_windows: tuple[int, ...] = ()
    stored_traditional: bool = False

    @classmethod
    def from_settings(cls, config: Settings) -> Self:
        """Read config.json, refusing any setting that would make this the wrong model for it."""
        refuse_unknown_settings(config)
        family = config.text("model_type", "llama")
        hidden_size = config.integer("hidden_size", most=2**16)
        heads = config.integer("num_attention_heads", most=hidden_size)
        kv_heads = config.integer("num_key_value_heads", heads)
        usual_head_dim = 128 if family == "qwen3" else hidden_size // heads
        head_dim = config.integer("head_dim", usual_head_dim, most=2**12)
        if heads % kv_heads:
            raise config.error("num_key_value_heads", f"it must divide the {heads} query heads")
        if head_dim % 2:
            raise ValueError(f"{config.origin} implies an odd head_dim, {head_dim}.")
        if config.text("hidden_act", "silu") not in ("silu", "swish"):
            raise config.error("hidden_act", "only silu is supported")
        rope = Rope.from_settings(config, head_dim)
        layers = config.integer("num_hidden_layers", most=1024)
        return cls(
            vocab_size=config.integer("vocab_size", most=2**22),
            hidden_size=hidden_size,
            intermediate_size=config.integer("intermediate_size", most=2**20),
            num_hidden_layers=layers,
            num_attention_heads=heads,
            num_key_value_heads=kv_heads,
            head_dim=head_dim,
            rope=rope,
            rms_norm_eps=config.number("rms_norm_eps", 1e-6),
            attention_bias=config.flag("attention_bias", False),
            mlp_bias=config.flag("mlp_bias", False),
            tie_word_embeddings=config.flag("tie_word_embeddings", False),
            qkv_bias=family == "qwen2",
            qk_norm=family == "qwen3",
            sliding_windows=_sliding_windows(config, family, layers, rope.context_length),
        )


def _sliding_windows(config: Settings, family: str, layers: int, context: int) -> tuple[int, ...]:
    """Each layer's window, with 0 for none; or nothing, if no layer has one."""
    is_qwen, first = family.startswith("qwen"), 0
    if is_qwen and config.get("max_window_layers") != 0:
        first = config.integer("max_window_layers", 28)
    full, sliding = "full_attention", "sliding_attention"
    kinds = config.get("layer_types", [full if n < first else sliding for n in range(layers)])
    if not isinstance(kinds, list) or any(kind not in (full, sliding) for kind in kinds):
        raise config.error("layer_types", f"only {full} and {sliding} are supported")

    if is_qwen and not config.flag("use_sliding_window", False):
        if sliding in config.get("layer_types", ()):
            raise config.error("layer_types", "use_sliding_window is not true")
        return ()
    # Mistral's window is turned off by a null, and not by leaving it out.
    unstated = 4096 if family != "llama" and "sliding_window" not in config.values else context
    window = config.integer("sliding_window", unstated)
    if window >= context:
        return ()
    if family == "llama":
        raise config.error("sliding_window", "LLaMA attends to its whole context")
    if len(kinds) != layers:
        raise config.error("layer_types", f"the model has {layers} layers")
    return tuple(window if kind == sliding else 0 for kind in kinds)


class Attention(nn.Module):
    """Causal self-attention, in which a group of query heads shares each head of keys."""

    def __init__(self, config: LlamaConfig, window: int = 0) -> None:
        super().__init__()
        self.window_size = window or -1
        self.qk_norm = config.qk_norm
        self.head_dim = config.head_dim
        self.scale = config.rope.score_scale * config.head_dim**-0.5
        self.rope = config.rope
        query_size = config.num_attention_heads * config.head_dim
        kv_size = config.num_key_value_heads * config.head_dim
        bias = config.attention_bias or config.qkv_bias
        self.q_proj = nn.Linear(config.hidden_size, query_size, bias=bias)
        self.k_proj = nn.Linear(config.hidden_size, kv_size, bias=bias)
        self.v_proj = nn.Linear(config.hidden_size, kv_size, bias=bias)
        self.o_proj = nn.Linear(query_size, config.hidden_size, bias=config.attention_bias)
        if config.qk_norm:
            self.q_norm = nn.RMSNorm(config.head_dim, eps=config.rms_norm_eps)
            self.k_norm = nn.RMSNorm(config.head_dim, eps=config.rms_norm_eps)

    def __call__(self, x: mx.array, cache: KVCache | None = None) -> mx.array:
        batch, length, _ = x.shape
        by_head = (batch, length, -1, self.head_dim)
        queries = self.q_proj(x).reshape(by_head).swapaxes(1, 2)  # (batch, heads, length, head_dim)
        keys = self.k_proj(x).reshape(by_head).swapaxes(1, 2)
        values = self.v_proj(x).reshape(by_head).swapaxes(1, 2)
        if self.qk_norm:
            queries, keys = self.q_norm(queries), self.k_norm(keys)

        offset = 0 if cache is None else cache.offset
        queries, keys = self.rope(queries, offset), self.rope(keys, offset)
        if cache is not None:
            keys, values = cache.append(keys, values)

        attended = mx.fast.scaled_dot_product_attention(
            queries, keys, values, scale=self.scale, mask="causal", window_size=self.window_size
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
        # The backward pass computes the gating again, which costs less than keeping its steps.
        gated = _recomputed_gated if self.training else _gated
        return self.down_proj(gated(self.gate_proj(x), self.up_proj(x)))


def _gated(gate: mx.array, up: mx.array) -> mx.array:
    return nn.silu(gate) * up


_recomputed_gated = mx.checkpoint(_gated)


class LayerInputNorm(nn.RMSNorm):
    """Hands the float32 sum of the layers so far to the next, in the type of the weights."""

    def __call__(self, x: mx.array) -> mx.array:
        return super().__call__(x).astype(self.weight.dtype)


class Block(nn.Module):
    """Attention and then the feed-forward network, each added to what it was given."""

    def __init__(self, config: LlamaConfig, window: int = 0) -> None:
        super().__init__()
        self.input_layernorm = LayerInputNorm(config.hidden_size, eps=config.rms_norm_eps)
        self.self_attn = Attention(config, window)
        self.post_attention_layernorm = LayerInputNorm(config.hidden_size, eps=config.rms_norm_eps)
        self.mlp = FeedForward(config)

    def __call__(self, x: mx.array, cache: KVCache | None = None) -> mx.array:
        x = x + self.self_attn(self.input_layernorm(x), cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Decoder(nn.Module):
    """From tokens (batch, length) to hidden states (batch, length, hidden_size)."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        windows = config.sliding_windows or (0,) * config.num_hidden_layers
        self.layers = [Block(config, window) for window in windows]
        self.norm = nn.RMSNorm(config.hidden_size, eps=config.rms_norm_eps)

    def __call__(self, tokens: mx.array, cache: Sequence[KVCache] | None = None) -> mx.array:
        # The sum over the layers would lose too much in a half type.
        x = self.embed_tokens(tokens)
        x = x if x.dtype == mx.float64 else x.astype(mx.float32)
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
