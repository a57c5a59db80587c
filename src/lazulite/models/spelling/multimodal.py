"""The text model inside a multimodal checkpoint: its settings, and its tensors by its own names."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from lazulite.formats import Settings, generation_config

_Value = TypeVar("_Value")

# As in transformers 5, in mlx-lm and transformers 4, and in Idefics.
_TEXT_PREFIX = re.compile(
    r"(model\.)?(language_model|text_model)\.(?:model\.|(?P<outside>(?=lm_head\b)))?"
)
_OTHER_PART = re.compile(
    r"(?:model\.|language_model\.)*(vision_(?:tower|model|embedder)|visual|audio_tower|connector"
    r"|embed_(?:vision|audio)|multi_modal_projector|image_newline|mtp)(?![^.])"
)
# The whole model's values overrule those of its text part.
_INHERITED = generation_config.INHERITED | {"bos_token_id", "eos_token_id", "auto_map"}
_GENERATING = ("ForConditionalGeneration", "ForCausalLM", "ForImageTextToText")


@dataclass(frozen=True)
class Wrapper:
    """A multimodal `model_type`, whose `text_config` is of `text_type` unless it names another.

    `defaults` are those that differ from the text family's, and `ignored` are settings in
    `text_config` that concern the other parts. `rewrite` has the last word. Its tokenizer is read
    as one of `tokenizer_type` is, or else as one of `text_type`.
    """

    model_type: str
    text_type: str
    defaults: Mapping[str, Any] = field(default_factory=dict)
    ignored: Collection[str] = ()
    rewrite: Callable[[dict[str, Any]], dict[str, Any]] = dict
    tokenizer_type: str = ""

    def text_settings(self, whole: Settings) -> Settings:
        """The config.json that the text model would have by itself."""
        classes = str(whole.get("architectures") or _GENERATING)
        if not any(ending in classes for ending in _GENERATING):
            raise whole.error("architectures", "only causal language models generate text")
        # The first Qwen-VL models have their text settings at the top.
        text = whole.section("text_config") if "text_config" in whole else _unnested(whole)
        kind = text.text("model_type", self.text_type)
        if kind.removesuffix("_text") == self.model_type:
            kind = self.text_type
        dropped = {"architectures", "tie_word_embeddings", *self.ignored}
        values = {
            **_SIZES_LEFT_OUT.get(kind, {}),
            **self.defaults,
            **{name: value for name, value in text.values.items() if name not in dropped},
            **{name: whole.get(name) for name in sorted(_INHERITED) if name in whole},
            **_tying(whole, text),
            "model_type": kind,
        }
        return Settings(text.origin, self.rewrite(values))


def text_name(name: str) -> str | None:
    """What the text model by itself calls a tensor or a layer, if that belongs to it."""
    if _OTHER_PART.match(name):
        return None
    if prefix := _TEXT_PREFIX.match(name):
        return ("model." if prefix["outside"] is None else "") + name[prefix.end() :]
    return name


def text_part(named: Mapping[str, _Value], origin: object) -> dict[str, _Value]:
    """Those of the tensors or layers from `origin` that have a `text_name`, under that name."""
    part: dict[str, _Value] = {}
    for name, value in named.items():
        if (own := text_name(name)) in part:
            raise ValueError(f"{origin} holds {own} twice, in two spellings.")
        if own is not None:
            part[own] = value
    return part


def other_parts(names: Collection[str]) -> tuple[str, ...]:
    """The parts that `text_part` leaves out, such as "vision_tower"."""
    return tuple(sorted({part[1] for name in names if (part := _OTHER_PART.match(name))}))


def _unnested(whole: Settings) -> Settings:
    others = ("vision_", "image_", "video_", "audio_")
    values = {name: value for name, value in whole.values.items() if not name.startswith(others)}
    return Settings(whole.origin, values)


def _tying(whole: Settings, text: Settings) -> dict[str, bool]:
    """Versions of transformers look in either place. If in doubt, the tensors settle it."""
    name = "tie_word_embeddings"
    if whole.flag(name, False) or text.flag(name, False):
        return {name: True}
    return {name: False} if name in whole else {}


def _with_one_axis(values: dict[str, Any]) -> dict[str, Any]:
    """Qwen-VL rotates by time, height and width. For text, the three are the same position."""
    plain = dict(values)
    for name in ("rope_scaling", "rope_parameters"):
        if isinstance(rope := values.get(name), dict):
            plain[name] = {
                key: "default" if value == "mrope" else value
                for key, value in rope.items()
                if not key.startswith("mrope_")
            }
            if "rope_theta" in rope:
                plain["rope_theta"] = rope["rope_theta"]
    return plain


def _qwen_vl(model_type: str, text_type: str, **defaults: float) -> Wrapper:
    return Wrapper(model_type, text_type, defaults, rewrite=_with_one_axis)


# A nested config leaves out what transformers has as its defaults.
_SIZES_OF_7B = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
_QWEN_SIZES = {"vocab_size": 151_936, "intermediate_size": 22_016, "num_key_value_heads": 32}
_SIZES_LEFT_OUT: dict[str, dict[str, int]] = {
    "llama": _SIZES_OF_7B | {"vocab_size": 32_000, "intermediate_size": 11_008},
    "mistral": _SIZES_OF_7B
    | {"vocab_size": 32_000, "intermediate_size": 14_336, "num_key_value_heads": 8},
    "qwen2": _SIZES_OF_7B | _QWEN_SIZES,
    "qwen3": _SIZES_OF_7B | _QWEN_SIZES,
}
_IDEFICS = (
    *("perceiver_config", "pixel_shuffle_factor", "use_resampler"),
    *("qk_layer_norms", "rope_interleaved"),
)

# Those that take a text model of any family, or of one that has no other use for them.
SHARED_WRAPPERS = (
    Wrapper("llava", "llama", tokenizer_type="mistral"),
    Wrapper("llava_next", "llama", tokenizer_type="mistral"),
    Wrapper("llava_onevision", "qwen2"),
    Wrapper("internvl", "qwen2"),
    Wrapper("mistral3", "mistral"),
    Wrapper("idefics2", "mistral", ignored=_IDEFICS),
    Wrapper("idefics3", "llama", ignored=_IDEFICS),
    Wrapper("smolvlm", "llama", ignored=_IDEFICS, tokenizer_type="mistral"),
    _qwen_vl("qwen2_vl", "qwen2", rope_theta=1e6, rms_norm_eps=1e-5, num_key_value_heads=8),
    _qwen_vl("qwen2_5_vl", "qwen2", rope_theta=1e6, rms_norm_eps=1e-5, num_key_value_heads=8),
    _qwen_vl("qwen3_vl", "qwen3", rope_theta=5e5, max_position_embeddings=128_000),
    _qwen_vl(
        "qwen3_vl_moe",
        "qwen3_moe",
        rope_theta=5e5,
        max_position_embeddings=128_000,
        num_experts_per_tok=4,
        norm_topk_prob=True,
    ),
)
