"""Phi-3, Phi-3.5 and Phi-4: LLaMA with joined matrices, and often with LongRoPE."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import lazulite.core as mx
from lazulite import nn
from lazulite.formats import Checkpoint, Settings, Tensor
from lazulite.models.base import LanguageModel
from lazulite.models.decoder import Block, Decoder, DecoderConfig
from lazulite.models.layers.feed_forward import gated, require_activation
from lazulite.models.layers.fused_attention import FusedAttention
from lazulite.models.layers.rope import Rope, with_plain_rope
from lazulite.models.layers.sizes import window_within
from lazulite.models.spelling import Tensors
from lazulite.models.spelling.gguf import (
    DECODER_NAMES,
    GGUFSpelling,
    refuse_biases,
    require_full_width,
)
from lazulite.models.spelling.gguf_windows import (
    WINDOW_KEY,
    read_window,
    refuse_windows,
)

_ORIGINAL = "original_max_position_embeddings"
# The tensors in which GGUF has LongRoPE's two settings.
_FACTORS = {"short_factor": "rope_factors_short.weight", "long_factor": "rope_factors_long.weight"}


@dataclass(frozen=True)
class Phi3Config(DecoderConfig):
    """A model's sizes and options, named as in config.json. A window of 0 is none."""

    rope: Rope
    sliding_window: int

    @classmethod
    def from_settings(cls, config: Settings) -> Self:
        """Read config.json."""
        usual = DecoderConfig.read(config)
        rope = Rope.from_settings(config, usual.head_dim, partial=True, long=True)
        window = window_within(config, rope.context_length)
        return cls(**vars(usual), rope=rope, sliding_window=window)


class FeedForward(nn.Module):
    """The usual gated network, whose first matrix gives the gates and then the values."""

    def __init__(self, config: Phi3Config) -> None:
        super().__init__()
        dims, hidden_dims, bias = config.hidden_size, config.intermediate_size, config.mlp_bias
        self.activation = config.activation
        self.gate_up_proj = nn.Linear(dims, 2 * hidden_dims, bias)
        self.down_proj = nn.Linear(hidden_dims, dims, bias)

    def __call__(self, x: mx.array) -> mx.array:
        gate, up = mx.split(self.gate_up_proj(x), 2, axis=-1)
        return self.down_proj(gated(self.activation, gate, up, training=self.training))


def _block(config: Phi3Config) -> Block:
    names, window = ("qkv_proj", "o_proj"), config.sliding_window
    attention = FusedAttention(
        config, config.rope, names, window=window, bias=config.attention_bias
    )
    return Block(config.hidden_size, config.rms_norm_eps, attention, FeedForward(config))


class Phi3InGGUF(GGUFSpelling):
    """LongRoPE is two tensors of factors, a key for the original context, and one for the gain."""

    architectures: ClassVar = {"phi3": "phi3"}
    names: ClassVar = DECODER_NAMES | {
        "model.layers.{}.self_attn.qkv_proj": "blk.{}.attn_qkv",
        "model.layers.{}.mlp.gate_up_proj": "blk.{}.ffn_up",
    }
    partial_rope = True

    def read_settings(self, keys: Settings, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        config = super().read_settings(keys, tensors) | read_window(keys)
        context = config["max_position_embeddings"]
        config[_ORIGINAL] = keys.integer("rope.scaling.original_context_length", context)
        factors = {
            setting: tensor.reshape(-1).tolist()
            for setting, name in _FACTORS.items()
            if isinstance(tensor := tensors.get(name), mx.array)
        }
        if factors and keys.number("rope.scaling.factor", 1, zero=True) not in (0, 1):
            raise keys.error("rope.scaling.factor", "that is not supported beside LongRoPE")
        if factors:
            gain = keys.number("rope.scaling.attn_factor", 1)
            config["rope_scaling"] = {"type": "longrope", **factors, "attention_factor": gain}
        return config

    def write_settings(self, model: LanguageModel) -> dict[str, Any]:
        config = model.config
        require_activation(model.settings, "silu")
        require_full_width(model)
        refuse_biases(model, "attention_bias", "mlp_bias")
        refuse_windows(model, [config.sliding_window])
        # Older releases of llama.cpp guess a window if none is stated.
        return super().write_settings(model) | {WINDOW_KEY: 0}

    def metadata_of(self, model: LanguageModel) -> dict[str, Any]:
        metadata, rope = super().metadata_of(model), model.config.rope
        if rope.long_frequencies:
            metadata["phi3.rope.scaling.original_context_length"] = model.settings.integer(
                _ORIGINAL
            )
            metadata["phi3.rope.scaling.attn_factor"] = rope.gain * rope.score_scale**0.5
        return metadata

    def rope_settings(self, model: LanguageModel) -> Settings:
        values = with_plain_rope(model.settings)
        if model.config.rope.long_frequencies:
            del values["rope_scaling"]
        return Settings(model.settings.origin, values)

    def read_tensors(self, model: LanguageModel, file: Checkpoint) -> dict[str, Tensor]:
        weights = {name: t for name, t in file.tensors.items() if name not in _FACTORS.values()}
        return super().read_tensors(model, replace(file, tensors=weights))

    def write_tensors(self, model: LanguageModel, tensors: Tensors) -> Tensors:
        if model.config.rope.long_frequencies:
            scaling, _, _ = Rope.parameters(model.settings)
            for setting, name in _FACTORS.items():
                yield name, mx.array(scaling.get(setting), mx.float32)
        yield from super().write_tensors(model, tensors)


class Phi3(Decoder):
    """A language model of Phi-3's architecture."""

    model_types = ("phi3",)
    architecture = "Phi3ForCausalLM"
    published_code = ("modeling_phi3.Phi3ForCausalLM",)
    defaults: ClassVar = {
        "vocab_size": 32_064,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 4096,
        _ORIGINAL: 4096,
        "rms_norm_eps": 1e-5,
        "pad_token_id": None,  # transformers would assume that of the first release.
    }
    harmless_settings = (_ORIGINAL,)
    # Phi-4-mini states these, and no program reads them.
    neutral_settings: ClassVar = {
        "full_attn_mod": 1,
        "interpolate_factor": 1,
        "lm_head_bias": False,
    }
    gguf = Phi3InGGUF()

    config: Phi3Config

    def __init__(self, settings: Settings) -> None:
        config = Phi3Config.from_settings(settings)
        super().__init__(config, (_block(config) for _ in range(config.num_hidden_layers)))
