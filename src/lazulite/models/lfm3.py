"""Liquid AI's LFM3: LFM2's convolutions, with gated attention that is mostly in a window."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

import lazulite.core as mx
from lazulite import nn
from lazulite.formats import Settings, Tensor
from lazulite.models.base import LanguageModel
from lazulite.models.decoder import Decoder
from lazulite.models.layers.attention import Attention, join_heads
from lazulite.models.layers.norms import widened
from lazulite.models.layers.rope import Rope, ropes_of, settings_by_kind
from lazulite.models.layers.sizes import FULL, SLIDING, Sizes, layer_types
from lazulite.models.lfm2 import CONVOLUTION, Block, LiquidConfig, LiquidInGGUF
from lazulite.models.spelling import Renamed, Rule
from lazulite.models.spelling.gguf import DECODER_NAMES, refuse_biases
from lazulite.models.spelling.gguf_rope import slowdowns
from lazulite.models.spelling.gguf_windows import (
    PATTERN_KEY,
    WINDOW_KEY,
    sliding_pattern,
)
from lazulite.models.spelling.multimodal import Wrapper
from lazulite.models.spelling.recurrences import taps_in_mlx
from lazulite.models.state import BlockState, KVCache

_PARTIAL = "partial_rotary_factor"

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Lfm3Config(LiquidConfig):
    """A model's sizes and options, named as in config.json."""

    ropes: Mapping[str, Rope]
    sliding_window: int
    attention_bias: bool
    use_attention_gate: bool
    use_sandwich_norm: bool

    @classmethod
    def from_settings(cls, config: Settings) -> Self:
        """Read config.json."""
        sizes, cycle = Sizes.read(config), (SLIDING, CONVOLUTION, FULL, CONVOLUTION)
        kinds = [cycle[i % 4] if i else CONVOLUTION for i in range(sizes.num_hidden_layers)]
        return cls(
            **vars(sizes),
            layer_types=layer_types(config, kinds, CONVOLUTION, FULL, SLIDING),
            conv_L_cache=config.integer("conv_L_cache", 7, most=256),
            conv_bias=config.flag("conv_bias", False),
            rms_norm_eps=config.number("rms_norm_eps", config.number("norm_eps", 1e-5)),
            tie_word_embeddings=config.flag("tie_word_embeddings", True),
            ropes=ropes_of(_rope_settings(config), sizes.head_dim),
            sliding_window=config.integer("sliding_window", 256),
            attention_bias=config.flag("attention_bias", False),
            use_attention_gate=config.flag("use_attention_gate", True),
            use_sandwich_norm=config.flag("use_sandwich_norm", True),
        )


def _rope_settings(config: Settings) -> dict[str, Settings]:
    usual = {"rope_theta": config.number("rope_theta", 1_000_000)}
    return settings_by_kind(config, {FULL: usual, SLIDING: usual})


def _without_own_code(config: Settings) -> Settings:
    """The first release has code of its own, in which the default RoPE is the proportional one.

    Without that code, transformers turns whole heads whatever their `partial_rotary_factor` is.
    """
    classes = config.section("auto_map").values.values()
    has_code = bool(classes) and all("_lfm3" in str(name) for name in classes)
    ropes = config.section("rope_parameters")
    parameters = dict(ropes.values)
    for kind in (FULL, SLIDING):
        rope = ropes.section(kind)
        if rope.get("rope_type", rope.get("type", "default")) != "default":
            continue
        if rope.number(_PARTIAL, 1, most=1) != 1:
            change = {"rope_type": "proportional"} if has_code else {_PARTIAL: 1.0}
            parameters[kind] = {**rope.values, **change}
            if not has_code:
                _log.warning(
                    "%s has a %s, which transformers ignores in this RoPE, and so does Lazulite. "
                    'For Liquid AI\'s weights, set its rope_type to "proportional".',
                    *(rope.origin, _PARTIAL),
                )
    values = {k: v for k, v in config.values.items() if k != "auto_map" or not has_code}
    return replace(config, values=values | {"rope_parameters": parameters or None})


class GatedAttention(Attention):
    """Each head's output is scaled by one gate, if the model has gates."""

    def __init__(self, config: Lfm3Config, kind: str) -> None:
        super().__init__(
            config.hidden_size,
            config.num_attention_heads,
            config.num_key_value_heads,
            config.head_dim,
            config.ropes[kind],
            window=config.sliding_window if kind == SLIDING else 0,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            head_norm=partial(nn.RMSNorm, eps=config.rms_norm_eps),
        )
        if config.use_attention_gate:
            self.gate_proj = nn.Linear(config.hidden_size, config.num_attention_heads, bias=False)

    def __call__(self, x: mx.array, cache: KVCache) -> mx.array:
        attended = self.attended(x, cache)  # (batch, heads, length, head_dim)
        if "gate_proj" in self:
            attended = attended * mx.sigmoid(self.gate_proj(x)).swapaxes(1, 2)[..., None]
        return self.o_proj(join_heads(attended))


class SandwichBlock(Block):
    """LFM2's block, with a norm after each half too."""

    def __init__(self, config: LiquidConfig, attention: nn.Module | None) -> None:
        super().__init__(config, attention)
        self.post_operator_norm = nn.RMSNorm(config.hidden_size, eps=config.rms_norm_eps)
        self.post_ffn_norm = nn.RMSNorm(config.hidden_size, eps=config.rms_norm_eps)

    def __call__(self, x: mx.array, cache: BlockState) -> mx.array:
        x = x + self.post_operator_norm(widened(self.operator(self.operator_norm(x), cache)))
        return x + self.post_ffn_norm(widened(self.feed_forward(self.ffn_norm(x))))


class Lfm3InGGUF(LiquidInGGUF):
    """The tensor of RoPE's factors stills the pairs that do not turn in full attention."""

    architectures: ClassVar = {"lfm3": "lfm3"}
    names: ClassVar = {**DECODER_NAMES, "model.embedding_norm": "output_norm"} | {
        f"model.layers.{{}}.{own}": f"blk.{{}}.{theirs}"
        for own, theirs in [
            ("operator_norm", "attn_norm"),
            ("post_operator_norm", "post_attention_norm"),
            ("ffn_norm", "ffn_norm"),
            ("post_ffn_norm", "post_ffw_norm"),
            ("feed_forward.w1", "ffn_gate"),
            ("feed_forward.w3", "ffn_up"),
            ("feed_forward.w2", "ffn_down"),
            ("self_attn.gate_proj", "attn_gate"),
            *((f"conv.{name}", f"shortconv.{name}") for name in ("in_proj", "conv", "out_proj")),
        ]
    }

    def read_settings(self, keys: Settings, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        config = super().read_settings(keys, tensors)
        slides, kinds = keys.get(PATTERN_KEY), config.get("layer_types", [])
        if not isinstance(slides, list) or len(slides) != len(kinds):
            raise keys.error(PATTERN_KEY, "it and attention.head_count_kv must list every block")
        full = {"rope_theta": config.pop("rope_theta"), **config.pop("rope_scaling", {})}
        sliding = {"rope_theta": keys.number("rope.freq_base_swa")}
        return config | {
            "layer_types": [SLIDING if s else kind for s, kind in zip(slides, kinds, strict=True)],
            "rope_parameters": {FULL: full, SLIDING: sliding},
            "sliding_window": keys.integer(WINDOW_KEY),
            "use_sandwich_norm": "blk.0.post_attention_norm.weight" in tensors,
        }

    def write_settings(self, model: LanguageModel) -> dict[str, Any]:
        config, settings = model.config, model.settings
        refuse_biases(model, "attention_bias")
        if not config.use_attention_gate:
            raise settings.error("use_attention_gate", "llama.cpp's LFM3 needs the gates")
        if not {FULL, SLIDING} <= set(config.layer_types):
            raise settings.error("layer_types", "llama.cpp needs full and sliding attention")
        ropes = _rope_settings(settings)
        _, local_scaling, local_theta = Rope.parameters(ropes[SLIDING])
        scaling = Rope.parameters(ropes[FULL])[1]
        if local_scaling != "default" or scaling not in ("default", "proportional"):
            raise settings.error("rope_parameters", "llama.cpp's LFM3 cannot scale RoPE so")
        return super().write_settings(model) | {
            WINDOW_KEY: config.sliding_window,
            **sliding_pattern(model),
            "rope.freq_base_swa": local_theta,
        }

    def rope_settings(self, model: LanguageModel) -> Settings:
        return _rope_settings(model.settings)[FULL]

    def rope_factors(self, model: LanguageModel) -> mx.array:
        return slowdowns(self.rope_settings(model), model.config.head_dim)


class Lfm3(Decoder):
    """A language model of LFM3's architecture."""

    model_types = ("lfm3",)
    wrappers = (Wrapper("lfm3_vl", "lfm3"),)
    architecture = "Lfm3ForCausalLM"
    defaults: ClassVar = {
        "vocab_size": 128_000,
        "hidden_size": 2048,
        "intermediate_size": 7680,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "max_position_embeddings": 128_000,
        "rope_parameters": {
            FULL: {"rope_type": "proportional", "rope_theta": 1e6, _PARTIAL: 0.5},
            SLIDING: {"rope_type": "default", "rope_theta": 1e4},
        },
    }
    norm_name = "embedding_norm"
    gguf = Lfm3InGGUF()

    config: Lfm3Config

    def __init__(self, settings: Settings) -> None:
        config = Lfm3Config.from_settings(settings)
        block = SandwichBlock if config.use_sandwich_norm else Block
        layers = [
            block(config, None if kind == CONVOLUTION else GatedAttention(config, kind))
            for kind in config.layer_types
        ]
        super().__init__(config, layers)

    @classmethod
    def build(cls, settings: Settings) -> Self:
        return super().build(_without_own_code(settings))

    def other_spellings(self) -> Sequence[Rule]:
        """transformers has another name for the gates in memory, and in adapters."""
        return [taps_in_mlx(), Renamed("self_attn.g_proj", "self_attn.gate_proj")]

    def stored_settings(self) -> dict[str, Any]:
        """transformers' default padding token may lie outside another vocabulary."""
        return {"pad_token_id": None, **super().stored_settings()}
