"""Gemma 3's text models. Most layers see a sliding window, with a RoPE of their own."""

import logging
from collections.abc import Mapping
from typing import Any, ClassVar

from lazulite.formats import Settings, Tensor
from lazulite.models.base import LanguageModel
from lazulite.models.gemma import Block, EarlyGemmaInGGUF, Gemma, GemmaConfig
from lazulite.models.layers.rope import Rope, ropes_of, settings_by_kind, with_plain_rope
from lazulite.models.layers.sizes import FULL, SLIDING, Sizes, periodic
from lazulite.models.spelling.gguf_windows import (
    PATTERN_KEY,
    WINDOW_KEY,
)
from lazulite.models.spelling.multimodal import Wrapper

_USUAL_PERIOD = 6

_log = logging.getLogger(__name__)


def _rope_settings(config: Settings) -> dict[str, Settings]:
    thetas = {
        FULL: config.number("rope_theta", 1_000_000),
        SLIDING: config.number("rope_local_base_freq", 10_000),
    }
    return settings_by_kind(config, {kind: {"rope_theta": theta} for kind, theta in thetas.items()})


class Gemma3InGGUF(EarlyGemmaInGGUF):
    """A file with no window has no sliding layers."""

    architectures: ClassVar = {"gemma3": "gemma3_text"}
    period, layers_of_27b = _USUAL_PERIOD, 62

    def read_settings(self, keys: Settings, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        config = super().read_settings(keys, tensors)
        if "sliding_window" not in config:
            config["layer_types"] = [FULL] * config["num_hidden_layers"]
        return config | {"rope_local_base_freq": keys.number("rope.freq_base_swa", 10_000)}

    def write_settings(self, model: LanguageModel) -> dict[str, Any]:
        keys = super().write_settings(model)
        if SLIDING not in model.config.layer_types:
            unused = (WINDOW_KEY, PATTERN_KEY)
            return {key: value for key, value in keys.items() if key not in unused}
        _, local_scaling, local_theta = Rope.parameters(_rope_settings(model.settings)[SLIDING])
        # llama.cpp would give the sliding layers YaRN's gain too.
        if local_scaling != "default" or keys.get("rope.scaling.type") == "yarn":
            raise ValueError(
                f"llama.cpp cannot scale RoPE as {model.settings.origin} does in a model with "
                "sliding windows. Convert to a folder instead."
            )
        return keys | {"rope.freq_base_swa": local_theta}

    def rope_settings(self, model: LanguageModel) -> Settings:
        return _rope_settings(model.settings)[FULL]


class Gemma3(Gemma):
    """A language model of Gemma 3's architecture."""

    model_types = ("gemma3_text",)
    architecture = "Gemma3ForCausalLM"
    defaults: ClassVar = {
        **Gemma.defaults,
        "vocab_size": 262_208,
        "max_position_embeddings": 131_072,
        "query_pre_attn_scalar": 256,
    }
    harmless_settings = ("hidden_act",)  # Gemma 1's name for hidden_activation; nothing reads it.
    wrappers = (Wrapper("gemma3", "gemma3_text"),)
    gguf = Gemma3InGGUF()

    def __init__(self, settings: Settings) -> None:
        if settings.number("attn_logit_softcapping", 0, zero=True):
            _log.warning(
                "%s has an attn_logit_softcapping, which transformers ignores in Gemma 3, and so "
                "does Lazulite.",
                settings.origin,
            )
        config = GemmaConfig.read_with(
            settings,
            settings.integer("sliding_window_pattern", _USUAL_PERIOD),
            ropes=ropes_of(_rope_settings(settings), Sizes.read(settings).head_dim),
            query_pre_attn_scalar=settings.number("query_pre_attn_scalar"),
        )
        blocks = (Block(config, kind, normalizes_heads=True) for kind in config.layer_types)
        super().__init__(config, blocks)

    def stored_settings(self) -> dict[str, Any]:
        """In the spelling of transformers 4 where it suffices, since mlx-lm knows no other."""
        stored, kinds = super().stored_settings(), list(self.config.layer_types)
        period = [*kinds, FULL].index(FULL) + 1
        if kinds == periodic(period, len(kinds)):
            stored["sliding_window_pattern"] = period
        ropes = _rope_settings(self.settings)
        _, local_scaling, local_theta = Rope.parameters(ropes[SLIDING])
        if local_scaling == "default":
            stored.pop("rope_parameters", None)
            stored |= with_plain_rope(ropes[FULL]) | {"rope_local_base_freq": local_theta}
            if scaling := stored.get("rope_scaling"):
                # In this family, transformers 5 overlooks a kind that is stated only as `type`.
                stored["rope_scaling"] = scaling | {"rope_type": Rope.parameters(ropes[FULL])[1]}
        return stored
