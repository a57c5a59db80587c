"""Gemma 2. Every other layer sees a sliding window, and a tanh bounds the scores and the logits."""

from collections.abc import Mapping
from typing import Any, ClassVar

from lazulite.formats import Settings, Tensor
from lazulite.models.base import LanguageModel
from lazulite.models.gemma import (
    Block,
    EarlyGemmaInGGUF,
    Gemma,
    GemmaConfig,
)
from lazulite.models.layers.rope import Rope, with_plain_rope
from lazulite.models.layers.sizes import FULL, SLIDING, Sizes
from lazulite.models.spelling.gguf_windows import (
    require_sliding_layers,
)

_PERIOD = 2
# For a config.json or a GGUF file that leaves them out. A null is no cap.
_CAPS = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}


class Gemma2InGGUF(EarlyGemmaInGGUF):
    """llama.cpp always applies both caps, and always ties the output to the embedding."""

    architectures: ClassVar = {"gemma2": "gemma2"}
    period, layers_of_27b = _PERIOD, 46

    def read_settings(self, keys: Settings, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        config = super().read_settings(keys, tensors)
        if keys.number("rope.freq_base_swa", config["rope_theta"]) != config["rope_theta"]:
            raise keys.error("rope.freq_base_swa", "all of Gemma 2's layers have one RoPE")
        return config | {name: keys.number(name, usual) for name, usual in _CAPS.items()}

    def write_settings(self, model: LanguageModel) -> dict[str, Any]:
        require_sliding_layers(model)
        caps = {name: getattr(model.config, name) for name in _CAPS}
        for name, cap in caps.items():
            if not cap:
                raise model.settings.error(name, "llama.cpp's Gemma 2 always has that cap")
        if not model.config.tie_word_embeddings:
            raise model.settings.error("tie_word_embeddings", "llama.cpp's Gemma 2 ties them")
        return super().write_settings(model) | caps


class Gemma2(Gemma):
    """A language model of Gemma 2's architecture."""

    model_types = ("gemma2",)
    architecture = "Gemma2ForCausalLM"
    defaults: ClassVar = {
        **Gemma.defaults,
        "vocab_size": 256_000,
        "max_position_embeddings": 8192,
        "query_pre_attn_scalar": 256,
        "rms_norm_eps": 1e-6,
    }
    # Published files repeat hidden_activation and sliding_window under these names.
    harmless_settings = ("hidden_act", "sliding_window_size")
    gguf = Gemma2InGGUF()

    def __init__(self, settings: Settings) -> None:
        rope = Rope.from_settings(settings, Sizes.read(settings).head_dim, long=True)
        config = GemmaConfig.read_with(
            settings,
            _PERIOD,
            ropes={FULL: rope, SLIDING: rope},
            query_pre_attn_scalar=settings.number("query_pre_attn_scalar"),
            **{
                name: settings.number(name, 0 if name in settings.values else usual, zero=True)
                for name, usual in _CAPS.items()
            },
        )
        blocks = (Block(config, kind, normalizes_heads=False) for kind in config.layer_types)
        super().__init__(config, blocks)

    def stored_settings(self) -> dict[str, Any]:
        return with_plain_rope(Settings(self.settings.origin, super().stored_settings()))
