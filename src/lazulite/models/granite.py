"""Granite 3 and 4 without experts: LLaMA with four multipliers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import lazulite.core as mx
from lazulite.formats import Settings, Tensor
from lazulite.models.base import LanguageModel
from lazulite.models.decoder import Block, Decoder, DecoderConfig
from lazulite.models.layers.attention import interleaved
from lazulite.models.layers.feed_forward import require_activation
from lazulite.models.layers.rope import Rope
from lazulite.models.spelling import Rule
from lazulite.models.spelling.gguf import DECODER_NAMES, GGUFSpelling
from lazulite.models.spelling.gguf_rope import rope_factors


@dataclass(frozen=True)
class GraniteConfig(DecoderConfig):
    """A model's sizes and options, named as in config.json."""

    rope: Rope
    embedding_multiplier: float
    attention_multiplier: float
    residual_multiplier: float
    logits_scaling: float

    @classmethod
    def from_settings(cls, config: Settings, **own: Any) -> Self:
        """Read config.json. A subclass passes its `own` fields."""
        usual = DecoderConfig.read(config)
        return cls(
            **vars(usual),
            rope=Rope.from_settings(config, usual.head_dim, long=True),
            embedding_multiplier=config.number("embedding_multiplier"),
            attention_multiplier=config.number("attention_multiplier"),
            residual_multiplier=config.number("residual_multiplier"),
            logits_scaling=config.number("logits_scaling"),
            **own,
        )


class GraniteInGGUF(GGUFSpelling):
    """Queries and keys are reordered, as LLaMA's are."""

    architectures: ClassVar[Mapping[str, str]] = {"granite": "granite"}
    keys: ClassVar[Mapping[str, str]] = {"logits_scaling": "logit_scale"}
    names: ClassVar[Mapping[str, str]] = DECODER_NAMES
    neutral_keys: ClassVar[Mapping[str, object]] = {"expert_shared_feed_forward_length": 0}

    def read_settings(self, keys: Settings, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        if not keys.flag("rope.scaling.finetuned", True):
            raise keys.error("rope.scaling.finetuned", "Granite without RoPE is not supported")
        config = super().read_settings(keys, tensors)
        # A scale of 0 is one that is not given.
        return config | {
            "embedding_multiplier": keys.number("embedding_scale", 0, zero=True) or 1.0,
            "residual_multiplier": keys.number("residual_scale", 0, zero=True) or 1.0,
            "attention_multiplier": keys.number("attention.scale", 0, zero=True)
            or config["head_dim"] ** -0.5,
            "attention_bias": "blk.0.attn_output.bias" in tensors,
            "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        }

    def write_settings(self, model: LanguageModel) -> dict[str, Any]:
        require_activation(model.settings, "silu")
        return super().write_settings(model) | {
            "embedding_scale": model.config.embedding_multiplier,
            "residual_scale": model.config.residual_multiplier,
            "attention.scale": model.config.attention_multiplier,
        }

    def rules(self, model: LanguageModel) -> Sequence[Rule]:
        return [interleaved(model)]

    def rope_factors(self, model: LanguageModel) -> mx.array | None:
        return rope_factors(model.settings, model.config.head_dim)


class DenseGraniteInGGUF(GraniteInGGUF):
    """The converter writes Granite 4 so too if it has no Mamba layer, with keys that are idle."""

    harmless_keys = ("ssm.*", "expert_shared_feed_forward_length")


class GraniteDecoder(Decoder):
    """The shell of all Granite's families, which scales the embeddings and the logits."""

    defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 32_000,
        "hidden_size": 4096,
        "intermediate_size": 11_008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "attention_bias": False,
        "mlp_bias": False,
        "embedding_multiplier": 1.0,
        "attention_multiplier": 1.0,
        "residual_multiplier": 1.0,
        "logits_scaling": 1.0,
    }

    def embed(self, tokens: mx.array) -> mx.array:
        return super().embed(tokens) * float(self.config.embedding_multiplier)

    def head(self, x: mx.array) -> mx.array:
        return super().head(x) / float(self.config.logits_scaling)


class Granite(GraniteDecoder):
    """A language model of Granite's dense architecture."""

    model_types = ("granite",)
    architecture = "GraniteForCausalLM"
    harmless_settings = ("init_method",)
    gguf = DenseGraniteInGGUF()

    config: GraniteConfig

    def __init__(self, settings: Settings) -> None:
        config = GraniteConfig.from_settings(settings)
        super().__init__(config, (_block(config) for _ in range(config.num_hidden_layers)))


def _block(config: GraniteConfig) -> Block:
    attention = config.attention(config.rope, scale=config.attention_multiplier)
    dims, eps = config.hidden_size, config.rms_norm_eps
    return Block(dims, eps, attention, config.feed_forward(), config.residual_multiplier)
