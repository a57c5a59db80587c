"""What Gemma 2, 3 and 4 have in common. Many of their layers see only a sliding window."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Self

import lazulite.core as mx
from lazulite import nn
from lazulite.formats import Settings, Tensor
from lazulite.models.base import LanguageModel
from lazulite.models.decoder import Decoder
from lazulite.models.layers.attention import Attention
from lazulite.models.layers.feed_forward import (
    Activation,
    FeedForward,
    read_activation,
    require_activation,
)
from lazulite.models.layers.norms import OffsetNorm, widened
from lazulite.models.layers.rope import Rope
from lazulite.models.layers.sizes import FULL, SLIDING, Sizes, layer_types, periodic
from lazulite.models.spelling import Changed, Rule
from lazulite.models.spelling.gguf import DECODER_NAMES, GGUFSpelling, refuse_biases
from lazulite.models.spelling.gguf_windows import (
    WINDOW_KEY,
    read_kinds,
    read_window,
    sliding_pattern,
)
from lazulite.models.state import KVCache

_GELU = "gelu_pytorch_tanh"


@dataclass(frozen=True)
class GemmaConfig(Sizes):
    """A model's sizes and options, named as in config.json. A cap of 0 is none."""

    layer_types: tuple[str, ...]
    ropes: Mapping[str, Rope]
    sliding_window: int
    activation: Activation
    final_logit_softcapping: float
    rms_norm_eps: float
    attention_bias: bool
    tie_word_embeddings: bool
    query_pre_attn_scalar: float
    attn_logit_softcapping: float

    @classmethod
    def read_with(cls, config: Settings, period: int, **own: Any) -> Self:
        """Read config.json, but for the fields that a family gives as its `own`."""
        sizes = Sizes.read(config)
        usual = periodic(period, sizes.num_hidden_layers)
        common: dict[str, Any] = {
            "layer_types": layer_types(config, usual, FULL, SLIDING),
            "sliding_window": config.integer("sliding_window"),
            "activation": read_activation(config, "hidden_activation", _GELU),
            "final_logit_softcapping": config.number("final_logit_softcapping", 0, zero=True),
            "rms_norm_eps": config.number("rms_norm_eps", 1e-6),
            "attention_bias": config.flag("attention_bias", False),
            "tie_word_embeddings": config.flag("tie_word_embeddings", True),
            "attn_logit_softcapping": 0.0,
        }
        return cls(**vars(sizes) | common | own)

    def window_of(self, kind: str) -> int:
        """How many positions a layer of this kind sees; 0 is all of them."""
        return self.sliding_window if kind == SLIDING else 0


class Block(nn.Module):
    """Of Gemma 2 and 3: attention and then the feed-forward network, each between two norms."""

    def __init__(self, config: GemmaConfig, kind: str, *, normalizes_heads: bool) -> None:
        super().__init__()
        dims, norm = config.hidden_size, partial(OffsetNorm, eps=config.rms_norm_eps)
        self.input_layernorm = norm(dims)
        self.self_attn = Attention(
            dims,
            config.num_attention_heads,
            config.num_key_value_heads,
            config.head_dim,
            config.ropes[kind],
            scale=config.query_pre_attn_scalar**-0.5,
            window=config.window_of(kind),
            softcap=config.attn_logit_softcapping,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            head_norm=norm if normalizes_heads else None,
        )
        self.post_attention_layernorm = norm(dims, wide=True)
        self.pre_feedforward_layernorm = norm(dims)
        self.mlp = FeedForward(dims, config.intermediate_size, activation=config.activation)
        self.post_feedforward_layernorm = norm(dims, wide=True)

    def make_cache(self) -> KVCache:
        return self.self_attn.make_cache()

    def __call__(self, x: mx.array, cache: KVCache) -> mx.array:
        x = x + self.post_attention_layernorm(self.self_attn(self.input_layernorm(x), cache))
        return x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))


class Gemma(Decoder):
    """Embeddings are scaled up, and logits may be capped."""

    defaults: ClassVar[Mapping[str, Any]] = {
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "sliding_window": 4096,
    }

    config: GemmaConfig

    def __init__(
        self, config: GemmaConfig, layers: Iterable[nn.Module], norm: nn.Module | None = None
    ) -> None:
        if norm is None:
            norm = OffsetNorm(config.hidden_size, config.rms_norm_eps, wide=True)
        super().__init__(config, layers, norm)

    def embed(self, tokens: mx.array) -> Any:
        return self.scaled(self.model.embed_tokens(tokens), self.config.hidden_size)

    def scaled(self, embeddings: mx.array, dims: int) -> mx.array:
        """`embeddings` times the root of `dims`."""
        # As in transformers, the scale is rounded to the model's type: 33.94 is 34 in bfloat16.
        return widened(embeddings) * mx.array(dims**0.5, self.model.norm.weight.dtype)

    def head(self, x: mx.array) -> mx.array:
        logits, cap = super().head(x), self.config.final_logit_softcapping
        return cap * mx.tanh(logits / cap) if cap else logits


class GemmaInGGUF(GGUFSpelling):
    """Which layers slide is a list, or a period.

    Attributes:
        period: The one that llama.cpp assumes, or 0 if it wants the list.
    """

    period: ClassVar[int]
    names: ClassVar[Mapping[str, str]] = {
        **DECODER_NAMES,
        # In other families, the norm of this name comes before the feed-forward network.
        "model.layers.{}.post_attention_layernorm": "blk.{}.post_attention_norm",
        "model.layers.{}.pre_feedforward_layernorm": "blk.{}.ffn_norm",
        "model.layers.{}.post_feedforward_layernorm": "blk.{}.post_ffw_norm",
    }

    def read_settings(self, keys: Settings, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        config = super().read_settings(keys, tensors)
        if cap := keys.number("final_logit_softcapping", 0, zero=True):
            config["final_logit_softcapping"] = cap
        return config | read_window(keys) | {"layer_types": read_kinds(keys, self.period)}

    def write_settings(self, model: LanguageModel) -> dict[str, Any]:
        config = model.config
        require_activation(model.settings, _GELU, "hidden_activation")
        refuse_biases(model, "attention_bias")
        keys = super().write_settings(model) | {WINDOW_KEY: config.sliding_window}
        # Where this is left out, llama.cpp may assume a cap.
        keys["final_logit_softcapping"] = config.final_logit_softcapping
        return keys | sliding_pattern(model, self.period)


class EarlyGemmaInGGUF(GemmaInGGUF):
    """Gemma 2 and 3. Norms are stored with their 1 added, and no key says how queries are scaled.

    Attributes:
        layers_of_27b: By these llama.cpp knows the one model whose queries are scaled otherwise.
    """

    layers_of_27b: ClassVar[int]

    def read_settings(self, keys: Settings, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        config = super().read_settings(keys, tensors)
        return config | {"query_pre_attn_scalar": self._query_scalar(config)}

    def write_settings(self, model: LanguageModel) -> dict[str, Any]:
        if model.config.query_pre_attn_scalar != (scalar := self._query_scalar(vars(model.config))):
            reason = f"llama.cpp would take it to be {scalar}"
            raise model.settings.error("query_pre_attn_scalar", reason)
        return super().write_settings(model)

    def rules(self, model: LanguageModel) -> Sequence[Rule]:
        return [Changed("norm.weight", lambda gain: widened(gain) - 1, lambda w: widened(w) + 1)]

    def _query_scalar(self, sizes: Mapping[str, int]) -> int:
        is_27b = sizes["num_hidden_layers"] == self.layers_of_27b
        return sizes["hidden_size"] // sizes["num_attention_heads"] if is_27b else sizes["head_dim"]
