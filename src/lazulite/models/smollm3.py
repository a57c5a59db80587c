"""SmolLM3: LLaMA, but some of its layers have no RoPE."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from lazulite.formats import Settings, Tensor
from lazulite.models.base import LanguageModel
from lazulite.models.decoder import Block, Decoder, DecoderConfig
from lazulite.models.layers.attention import interleaved
from lazulite.models.layers.feed_forward import require_activation
from lazulite.models.layers.rope import Rope
from lazulite.models.layers.sizes import FULL, SLIDING, layer_types
from lazulite.models.spelling import Rule
from lazulite.models.spelling.gguf import (
    DECODER_NAMES,
    GGUFSpelling,
    refuse_biases,
)
from lazulite.models.spelling.gguf_windows import (
    refuse_windows,
)

_USUAL_INTERVAL = 4


@dataclass(frozen=True)
class SmolLM3Config(DecoderConfig):
    """A model's sizes and options. For each layer: whether it has RoPE, and its window or 0."""

    rope: Rope
    has_rope: tuple[bool, ...]
    sliding_windows: tuple[int, ...]

    @classmethod
    def from_settings(cls, config: Settings) -> Self:
        """Read config.json."""
        usual = DecoderConfig.read(config)
        has_rope = _has_rope(config, usual.num_hidden_layers)
        slides = config.flag("use_sliding_window", False) & ("sliding_window" in config)
        implied = [SLIDING if slides and not turns else FULL for turns in has_rope]
        kinds = layer_types(config, implied, FULL, SLIDING)
        return cls(
            **vars(usual),
            rope=Rope.from_settings(config, usual.head_dim, long=True),
            has_rope=has_rope,
            sliding_windows=tuple(
                config.integer("sliding_window") if kind == SLIDING else 0 for kind in kinds
            ),
        )


def _has_rope(config: Settings, layers: int) -> tuple[bool, ...]:
    """Despite its name, `no_rope_layers` has a 1 for each layer that does."""
    interval = config.integer("no_rope_layer_interval", _USUAL_INTERVAL)
    marks = config.get("no_rope_layers", list(_all_but_each(interval, layers)))
    if not isinstance(marks, list) or len(marks) < layers or any(m not in (0, 1) for m in marks):
        raise config.error("no_rope_layers", f"it must have a 0 or 1 for each of {layers} layers")
    return tuple(map(bool, marks[:layers]))


def _all_but_each(interval: int, layers: int) -> tuple[bool, ...]:
    return tuple((layer + 1) % interval != 0 for layer in range(layers))


def _block(config: SmolLM3Config, has_rope: bool, window: int) -> Block:
    attention = config.attention(config.rope if has_rope else None, window=window)
    return Block(config.hidden_size, config.rms_norm_eps, attention, config.feed_forward())


class SmolLM3InGGUF(GGUFSpelling):
    """Queries and keys are reordered, as LLaMA's are."""

    architectures: ClassVar = {"smollm3": "smollm3"}
    names: ClassVar = DECODER_NAMES

    def read_settings(self, keys: Settings, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        config = super().read_settings(keys, tensors)
        # llama.cpp ignores this key, but its converter means it.
        if isinstance(pattern := keys.get("attention.rope_pattern"), list):
            config["no_rope_layers"] = [int(bool(turns)) for turns in pattern]
        return config

    def write_settings(self, model: LanguageModel) -> dict[str, Any]:
        config, settings = model.config, model.settings
        require_activation(settings, "silu")
        refuse_biases(model, "attention_bias", "mlp_bias")
        refuse_windows(model, [w for w in config.sliding_windows if w < model.context_length])
        if config.has_rope != _all_but_each(_USUAL_INTERVAL, config.num_hidden_layers):
            name = "no_rope_layers" if "no_rope_layers" in settings else "no_rope_layer_interval"
            raise settings.error(name, "llama.cpp leaves RoPE out of every fourth layer")
        return super().write_settings(model)

    def rules(self, model: LanguageModel) -> Sequence[Rule]:
        return [interleaved(model)]


class SmolLM3(Decoder):
    """A language model of SmolLM3's architecture."""

    model_types = ("smollm3",)
    architecture = "SmolLM3ForCausalLM"
    defaults: ClassVar = {
        "vocab_size": 128_256,
        "hidden_size": 2048,
        "intermediate_size": 11_008,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32_768,
        "rope_theta": 2e6,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": True,
        "pad_token_id": None,  # transformers would assume that of the first release.
    }
    harmless_settings = ("max_window_layers",)  # Left over from Qwen 2's settings.
    gguf = SmolLM3InGGUF()

    config: SmolLM3Config

    def __init__(self, settings: Settings) -> None:
        config = SmolLM3Config.from_settings(settings)
        layers = zip(config.has_rope, config.sliding_windows, strict=True)
        super().__init__(config, (_block(config, *layer) for layer in layers))
