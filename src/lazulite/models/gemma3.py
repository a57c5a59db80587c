"""Gemma 3's text models. Most layers see a sliding window, and keep only a ring of keys."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Self

import lazulite.core as mx
from lazulite import nn
from lazulite.formats import Settings, Tensor
from lazulite.models.base import LanguageModel
from lazulite.models.gguf_spelling import GGUFSpelling
from lazulite.models.layers.attention import Attention
from lazulite.models.layers.feed_forward import FeedForward
from lazulite.models.layers.norms import widened
from lazulite.models.layers.rope import Rope, with_plain_rope
from lazulite.models.layers.sizes import Sizes, layer_types
from lazulite.models.spelling import Changed, Rule
from lazulite.models.state import KVCache

_FULL, _SLIDING = "full_attention", "sliding_attention"
_USUAL_PERIOD = 6
# Those of transformers. Published files leave some of them out.
_DEFAULTS = {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
}


@dataclass(frozen=True)
class Gemma3Config(Sizes):
    """A model's sizes and options, named as in config.json. A cap of 0 is none."""

    layer_types: tuple[str, ...]
    ropes: Mapping[str, Rope]
    sliding_window: int
    query_pre_attn_scalar: float
    final_logit_softcapping: float
    rms_norm_eps: float
    attention_bias: bool
    tie_word_embeddings: bool

    @classmethod
    def from_settings(cls, config: Settings) -> Self:
        """Read config.json."""
        sizes = Sizes.read(config.with_defaults(_DEFAULTS))
        if config.text("hidden_activation", "gelu_pytorch_tanh") != "gelu_pytorch_tanh":
            raise config.error("hidden_activation", "only gelu_pytorch_tanh is supported")
        period = config.integer("sliding_window_pattern", _USUAL_PERIOD)
        return cls(
            **vars(sizes),
            layer_types=layer_types(
                config, _periodic(period, sizes.num_hidden_layers), _FULL, _SLIDING
            ),
            ropes={
                kind: Rope.from_settings(_rope_settings(config, kind), sizes.head_dim)
                for kind in (_FULL, _SLIDING)
            },
            sliding_window=config.integer("sliding_window", 4096),
            query_pre_attn_scalar=config.number("query_pre_attn_scalar", 256),
            final_logit_softcapping=config.number("final_logit_softcapping", 0, zero=True),
            rms_norm_eps=config.number("rms_norm_eps", 1e-6),
            attention_bias=config.flag("attention_bias", False),
            tie_word_embeddings=config.flag("tie_word_embeddings", True),
        )


def _periodic(period: int, layers: int) -> list[str]:
    """The last of every `period` layers sees the whole context."""
    return [_SLIDING if (layer + 1) % period else _FULL for layer in range(layers)]


def _rope_settings(config: Settings, kind: str) -> Settings:
    """The RoPE of one kind of layer, as a model with only that kind would state it."""
    by_kind = config.section("rope_parameters")
    by_kind.refuse_unknown((_FULL, _SLIDING), {}, f"it must be under {_FULL} or {_SLIDING}")
    parameters = dict(by_kind.section(kind).values)
    if kind == _FULL:
        theta = config.number("rope_theta", 1_000_000)
        parameters |= config.section("rope_scaling").values
    else:
        theta = config.number("rope_local_base_freq", 10_000)
    context = config.integer("max_position_embeddings", 131_072)
    return Settings(
        config.origin,
        {"max_position_embeddings": context, "rope_theta": theta, "rope_parameters": parameters},
    )


class Norm(nn.Module):
    """RMSNorm with a gain of `1 + weight`, which a half type would round.

    It computes in float32. Its result stays so if it is `wide`, or takes the type of the weights.
    """

    def __init__(self, dims: int, eps: float, wide: bool = False) -> None:
        super().__init__()
        self.weight, self.eps, self.wide = mx.zeros((dims,)), eps, wide

    def __call__(self, x: mx.array) -> mx.array:
        y = mx.fast.rms_norm(widened(x), 1 + widened(self.weight), self.eps)
        return y if self.wide else y.astype(self.weight.dtype)


class Block(nn.Module):
    """Attention and then the feed-forward network, each between two norms."""

    def __init__(self, config: Gemma3Config, kind: str) -> None:
        super().__init__()
        dims, norm = config.hidden_size, partial(Norm, eps=config.rms_norm_eps)
        self.input_layernorm = norm(dims)
        self.self_attn = Attention(
            dims,
            config.num_attention_heads,
            config.num_key_value_heads,
            config.head_dim,
            config.ropes[kind],
            scale=config.query_pre_attn_scalar**-0.5,
            window=config.sliding_window if kind == _SLIDING else 0,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            head_norm=norm,
        )
        self.post_attention_layernorm = norm(dims, wide=True)
        self.pre_feedforward_layernorm = norm(dims)
        self.mlp = FeedForward(dims, config.intermediate_size, activation=nn.gelu_approx)
        self.post_feedforward_layernorm = norm(dims, wide=True)

    def make_cache(self) -> KVCache:
        return self.self_attn.make_cache()

    def __call__(self, x: mx.array, cache: KVCache) -> mx.array:
        x = x + self.post_attention_layernorm(self.self_attn(self.input_layernorm(x), cache))
        return x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))


class Decoder(nn.Module):
    """All but the output matrix, under the names that checkpoints give them."""

    def __init__(self, config: Gemma3Config) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = [Block(config, kind) for kind in config.layer_types]
        self.norm = Norm(config.hidden_size, config.rms_norm_eps, wide=True)


class Gemma3InGGUF(GGUFSpelling):
    """Norms are stored with their 1 added. No key says how queries are scaled."""

    architectures: ClassVar = {"gemma3": "gemma3_text"}
    # In other families, the norm of this name comes before the feed-forward network.
    names: ClassVar = {"model.layers.{}.post_attention_layernorm": "blk.{}.post_attention_norm"}

    def read_settings(self, keys: Settings, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        config = super().read_settings(keys, tensors)
        config["query_pre_attn_scalar"] = _implied_query_scalar(config)
        config["rope_local_base_freq"] = keys.number("rope.freq_base_swa", 10_000)
        if keys.get("final_logit_softcapping"):
            config["final_logit_softcapping"] = keys.number("final_logit_softcapping")
        pattern = "attention.sliding_window_pattern"
        if isinstance(slides := keys.get(pattern), list):
            slides = {"layer_types": [_SLIDING if layer else _FULL for layer in slides]}
        else:
            slides = {"sliding_window_pattern": keys.integer(pattern, _USUAL_PERIOD)}
        if not keys.get("attention.sliding_window"):
            return config | {"sliding_window_pattern": 1}
        return config | slides | {"sliding_window": keys.integer("attention.sliding_window")}

    def write_settings(self, model: LanguageModel) -> dict[str, Any]:
        config, settings = model.config, model.settings
        if config.query_pre_attn_scalar != (scalar := _implied_query_scalar(vars(config))):
            raise settings.error("query_pre_attn_scalar", f"llama.cpp would take it to be {scalar}")
        if config.attention_bias:
            raise settings.error("attention_bias", "llama.cpp's Gemma 3 has no such biases")
        keys = super().write_settings(model)
        if config.final_logit_softcapping:
            keys["final_logit_softcapping"] = config.final_logit_softcapping
        if _SLIDING not in config.layer_types:
            return keys

        _, local_scaling, local_theta = Rope.parameters(_rope_settings(settings, _SLIDING))
        # llama.cpp would give the sliding layers YaRN's gain too.
        if local_scaling != "default" or keys.get("rope.scaling.type") == "yarn":
            raise ValueError(
                f"llama.cpp cannot scale RoPE as {settings.origin} does in a model with sliding "
                "windows. Convert to a folder instead."
            )
        if list(config.layer_types) != _periodic(_USUAL_PERIOD, config.num_hidden_layers):
            keys["attention.sliding_window_pattern"] = [k == _SLIDING for k in config.layer_types]
        return keys | {
            "attention.sliding_window": config.sliding_window,
            "rope.freq_base_swa": local_theta,
        }

    def rope_settings(self, model: LanguageModel) -> Settings:
        return _rope_settings(model.settings, _FULL)

    def rules(self, model: LanguageModel) -> Sequence[Rule]:
        return [Changed("norm.weight", lambda gain: widened(gain) - 1, lambda w: widened(w) + 1)]


def _implied_query_scalar(sizes: Mapping[str, int]) -> int:
    """llama.cpp knows the 27B model, which differs in this, by its number of layers."""
    is_27b = sizes["num_hidden_layers"] == 62
    return sizes["hidden_size"] // sizes["num_attention_heads"] if is_27b else sizes["head_dim"]


class Gemma3(LanguageModel):
    """A language model of Gemma 3's architecture."""

    model_types = ("gemma3_text",)
    harmless_settings = ("hidden_act",)  # Gemma 1's name for hidden_activation; nothing reads it.
    neutral_settings: ClassVar = {"attn_logit_softcapping": None}
    tied_weights = ("lm_head", "model.embed_tokens")
    gguf = Gemma3InGGUF()

    config: Gemma3Config

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.config = config = Gemma3Config.from_settings(settings)
        self.model = Decoder(config)
        if not config.tie_word_embeddings:
            self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)

    def embed(self, tokens: mx.array) -> mx.array:
        # As in transformers, the scale is rounded to the model's type: 33.94 is 34 in bfloat16.
        scale = mx.array(self.config.hidden_size**0.5, self.model.norm.weight.dtype)
        return widened(self.model.embed_tokens(tokens)) * scale

    @property
    def blocks(self) -> list[Block]:
        return self.model.layers

    def head(self, x: mx.array) -> mx.array:
        output = self.lm_head if "lm_head" in self else self.model.embed_tokens.as_linear
        logits = output(self.model.norm(x))
        cap = self.config.final_logit_softcapping
        return cap * mx.tanh(logits / cap) if cap else logits

    @property
    def context_length(self) -> int:
        """The most tokens that a sequence may have."""
        return self.config.ropes[_FULL].context_length

    def stored_settings(self) -> dict[str, Any]:
        """In the spelling of transformers 4 where it suffices, since mlx-lm knows no other."""
        config, layers = self.config, self.config.num_hidden_layers
        stored = {"architectures": ["Gemma3ForCausalLM"], **super().stored_settings()}
        stored |= {name: getattr(config, name) for name in (*_DEFAULTS, "sliding_window")}
        period = (*config.layer_types, _FULL).index(_FULL) + 1
        if list(config.layer_types) == _periodic(period, layers):
            stored["sliding_window_pattern"] = period
        _, local_scaling, local_theta = Rope.parameters(_rope_settings(self.settings, _SLIDING))
        if local_scaling == "default":
            stored.pop("rope_parameters", None)
            stored |= with_plain_rope(_rope_settings(self.settings, _FULL))
            stored["rope_local_base_freq"] = local_theta
        return stored
