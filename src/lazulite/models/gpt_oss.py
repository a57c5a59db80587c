"""gpt-oss: attention with sinks, a window in every other block, and experts with clamped gates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import lazulite.core as mx
from lazulite import nn
from lazulite.formats import Packed, Settings, Tensor
from lazulite.formats.matrices import transposed
from lazulite.models.base import LanguageModel
from lazulite.models.decoder import Block, Decoder, DecoderConfig
from lazulite.models.layers.experts import Experts, Router, top_experts
from lazulite.models.layers.rope import Rope
from lazulite.models.layers.sizes import FULL, SLIDING, layer_types, periodic
from lazulite.models.spelling import Rule, Tensors
from lazulite.models.spelling.experts import (
    EXPERT_KEYS,
    each_expert,
    expert_counts,
    gguf_expert_names,
)
from lazulite.models.spelling.gguf import DECODER_NAMES, GGUFSpelling
from lazulite.models.spelling.gguf_windows import (
    WINDOW_KEY,
    read_kinds,
    require_sliding_layers,
    sliding_pattern,
)

_USUAL_PERIOD = 2
_SWIGLU = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}
_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}
# In this family, a config.json that states no scaling has the YaRN above.
_UNSCALED: dict[str, Any] = {"rope_scaling": {"rope_type": "default"}}
_TRUNCATE = "rope.scaling.yarn_truncate"


@dataclass(frozen=True)
class GptOssConfig(DecoderConfig):
    """A model's sizes and options, named as in config.json. `intermediate_size` is an expert's."""

    num_local_experts: int
    num_experts_per_tok: int
    swiglu_alpha: float
    swiglu_limit: float
    layer_types: tuple[str, ...]
    sliding_window: int
    rope: Rope

    @classmethod
    def from_settings(cls, config: Settings) -> Self:
        """Read config.json."""
        common = DecoderConfig.read(config)
        if not config.flag("mlp_bias", True):
            raise config.error("mlp_bias", "gpt-oss's experts always have biases")
        return cls(
            **vars(common),
            **expert_counts(config, experts=128, per_token=4),
            swiglu_alpha=config.number("swiglu_alpha"),
            swiglu_limit=config.number("swiglu_limit"),
            layer_types=layer_types(
                config, periodic(_USUAL_PERIOD, common.num_hidden_layers), FULL, SLIDING
            ),
            sliding_window=config.integer("sliding_window"),
            rope=Rope.from_settings(config, common.head_dim, long=True),
        )


class ClampedExperts(Experts):
    """Both halves of the gate are clamped, and the linear one is centred on 1."""

    def __init__(self, config: GptOssConfig) -> None:
        sizes = config.num_local_experts, config.hidden_size, config.intermediate_size
        super().__init__(*sizes, bias=True)
        self.alpha, self.limit = config.swiglu_alpha, config.swiglu_limit

    def hidden(self, gate: mx.array, up: mx.array) -> mx.array:
        gate, up = mx.minimum(gate, self.limit), mx.clip(up, -self.limit, self.limit)
        return gate * mx.sigmoid(self.alpha * gate) * (up + 1)


class Mixture(nn.Module):
    """The experts that score highest, weighted by the softmax of their scores alone."""

    def __init__(self, config: GptOssConfig) -> None:
        super().__init__()
        self.per_token = config.num_experts_per_tok
        self.router = Router(config.hidden_size, config.num_local_experts, bias=True)
        self.experts = ClampedExperts(config)

    def __call__(self, x: mx.array) -> mx.array:
        chosen, scores = top_experts(self.router(x), self.per_token)  # (batch, length, per_token)
        return self.experts(x, chosen, mx.softmax(scores, axis=-1))


def _block(config: GptOssConfig, kind: str) -> Block:
    window = config.sliding_window if kind == SLIDING else 0
    attention = config.attention(config.rope, window=window, sinks=True)
    return Block(config.hidden_size, config.rms_norm_eps, attention, Mixture(config))


class AsPublished:
    """The outputs of `experts.gate_up_proj` alternate between gate and up.

    Dense experts are (inputs, outputs), and a bias is named like `down_proj_bias`. Quantized
    experts and their biases are written under the model's names, which are mlx-lm's.
    """

    _LAYERS: ClassVar = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}

    def read(self, tensors: Tensors) -> Tensors:
        for name, tensor in tensors:
            experts, _, last = name.rpartition(".")
            layers = self._LAYERS.get(last.removesuffix("_bias"))
            kind, axes = ("bias", 2) if last.endswith("_bias") else ("weight", 3)
            # One of another shape is refused, by name, when the tensors are checked.
            if layers is None or len(tensor.shape) != axes:
                yield name, tensor
                continue
            by_output = transposed(tensor) if kind == "weight" else tensor
            for first, layer in enumerate(layers):
                yield f"{experts}.{layer}.{kind}", _every(by_output, first, len(layers))

    def write(self, tensors: Tensors) -> Tensors:
        waiting: dict[str, mx.array] = {}
        for name, tensor in tensors:
            experts, found, _ = name.partition(".experts.")
            if not found or isinstance(tensor, Packed):
                yield name, tensor
                continue
            waiting[name] = tensor
            for stored, layers in self._LAYERS.items():
                own = [f"{experts}.experts.{layer}" for layer in layers]
                if all(f"{path}.{kind}" in waiting for path in own for kind in ("weight", "bias")):
                    weights = [waiting.pop(f"{path}.weight").swapaxes(1, 2) for path in own]
                    biases = [waiting.pop(f"{path}.bias") for path in own]
                    yield f"{experts}.experts.{stored}", mx.stack(weights, -1).flatten(-2)
                    yield f"{experts}.experts.{stored}_bias", mx.stack(biases, -1).flatten(-2)
        yield from waiting.items()


def _every(stack: Tensor, first: int, step: int) -> Tensor:
    """Every `step`th output of each expert, from the `first`."""
    if isinstance(stack, mx.array):
        return mx.contiguous(stack[:, first::step])
    return stack.with_parts(mx.contiguous(part[:, first::step]) for part in stack.parts)


class GptOssInGGUF(GGUFSpelling):
    """No key holds the gates' constants. One says if YaRN's ramp is cut to whole pairs."""

    architectures: ClassVar = {"gpt-oss": "gpt_oss"}
    keys: ClassVar = {
        **EXPERT_KEYS,
        "sliding_window": WINDOW_KEY,
        "intermediate_size": "expert_feed_forward_length",
    }
    names: ClassVar = {
        **DECODER_NAMES,
        **gguf_expert_names(router="router", experts="experts"),
        "model.layers.{}.post_attention_layernorm": "blk.{}.post_attention_norm",
        "model.layers.{}.self_attn.sinks": "blk.{}.attn_sinks.weight",
    }
    float32 = ("router.weight", "_proj.bias")

    def read_settings(self, keys: Settings, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        config = _UNSCALED | super().read_settings(keys, tensors)
        if (scaling := config["rope_scaling"])["rope_type"] == "yarn":
            # The published files are older than the key.
            is_published = scaling | {"truncate": False} == _YARN
            scaling["truncate"] = keys.flag(_TRUNCATE, not is_published)
        if keys.get("rope.freq_base_swa", config["rope_theta"]) != config["rope_theta"]:
            raise keys.error("rope.freq_base_swa", "all layers must have the same RoPE")
        return config | {"layer_types": read_kinds(keys, _USUAL_PERIOD)}

    def write_settings(self, model: LanguageModel) -> dict[str, Any]:
        config, settings = model.config, model.settings
        fixed = _SWIGLU | {"attention_bias": True, "tie_word_embeddings": False}
        for name, value in fixed.items():
            if getattr(config, name) != value:
                raise settings.error(name, f"llama.cpp would take it to be {str(value).lower()}")
        require_sliding_layers(model)
        keys = super().write_settings(model)
        scaling, kind, _ = Rope.parameters(settings)
        if kind == "yarn":
            keys[_TRUNCATE] = scaling.flag("truncate", True)
        return keys | sliding_pattern(model, _USUAL_PERIOD)

    def rope_settings(self, model: LanguageModel) -> Settings:
        """llama.cpp cuts the ramp whatever the key says, as it does for the published models."""
        scaling, kind, theta = Rope.parameters(model.settings)
        cut = {"truncate": True} if kind == "yarn" else {}
        stated = {"rope_theta": theta, "rope_scaling": {**scaling.values, **cut}}
        return Settings(model.settings.origin, {**model.settings.values, **stated})


class GptOss(Decoder):
    """A language model of gpt-oss's architecture."""

    model_types = ("gpt_oss",)
    architecture = "GptOssForCausalLM"
    defaults: ClassVar = {
        "vocab_size": 201_088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 36,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "max_position_embeddings": 131_072,
        "sliding_window": 128,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150_000.0,
        "attention_bias": True,
        **_SWIGLU,
    }
    # OpenAI's own names for two of the other settings.
    harmless_settings = ("experts_per_token", "initial_context_length")
    stated_settings = (*EXPERT_KEYS, "layer_types")
    gguf = GptOssInGGUF()

    config: GptOssConfig

    def __init__(self, settings: Settings) -> None:
        config = GptOssConfig.from_settings(settings)
        super().__init__(config, (_block(config, kind) for kind in config.layer_types))

    @classmethod
    def build(cls, settings: Settings) -> Self:
        is_stated = "rope_parameters" in settings
        return super().build(settings.with_defaults({} if is_stated else {"rope_scaling": _YARN}))

    def spelling(self) -> Sequence[Rule]:
        return [AsPublished()]

    def other_spellings(self) -> Sequence[Rule]:
        """Quantizers make linear layers of each expert."""
        return each_expert(own="experts")

    def stored_settings(self) -> dict[str, Any]:
        return _UNSCALED | super().stored_settings()
