"""LLaMA 1, 2 and 3, the models that share their architecture, and Mistral, Qwen 2 and Qwen 3."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import lazulite.core as mx
from lazulite import nn
from lazulite.formats import Settings
from lazulite.models.base import LanguageModel
from lazulite.models.known_settings import refuse_unknown_settings
from lazulite.models.layers.attention import Attention
from lazulite.models.layers.feed_forward import FeedForward
from lazulite.models.layers.norms import LayerInputNorm, widened
from lazulite.models.layers.rope import Rope
from lazulite.models.state import KVCache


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


class Block(nn.Module):
    """Attention and then the feed-forward network, each added to what it was given."""

    def __init__(self, config: LlamaConfig, window: int) -> None:
        super().__init__()
        dims, eps = config.hidden_size, config.rms_norm_eps
        self.input_layernorm = LayerInputNorm(dims, eps=eps)
        self.self_attn = Attention(
            dims,
            config.num_attention_heads,
            config.num_key_value_heads,
            config.head_dim,
            config.rope,
            window=window,
            qkv_bias=config.attention_bias or config.qkv_bias,
            output_bias=config.attention_bias,
            head_norm=partial(nn.RMSNorm, eps=eps) if config.qk_norm else None,
        )
        self.post_attention_layernorm = LayerInputNorm(dims, eps=eps)
        self.mlp = FeedForward(dims, config.intermediate_size, bias=config.mlp_bias)

    def make_cache(self) -> KVCache:
        return self.self_attn.make_cache()

    def __call__(self, x: mx.array, cache: KVCache) -> mx.array:
        x = x + self.self_attn(self.input_layernorm(x), cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Decoder(nn.Module):
    """All but the output matrix, under the names that checkpoints give them."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        windows = config.sliding_windows or (0,) * config.num_hidden_layers
        self.layers = [Block(config, window) for window in windows]
        self.norm = nn.RMSNorm(config.hidden_size, eps=config.rms_norm_eps)


class Llama(LanguageModel):
    """A language model of LLaMA's architecture."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.config = config
        self.model = Decoder(config)
        if not config.tie_word_embeddings:
            self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)

    def embed(self, tokens: mx.array) -> mx.array:
        return widened(self.model.embed_tokens(tokens))

    @property
    def blocks(self) -> list[Block]:
        return self.model.layers

    def head(self, x: mx.array) -> mx.array:
        output = self.lm_head if "lm_head" in self else self.model.embed_tokens.as_linear
        return output(self.model.norm(x))

    @property
    def context_length(self) -> int:
        """The most tokens that a sequence may have."""
        return self.config.rope.context_length
