"""Mixtral: Mistral with a mixture of experts in place of each feed-forward network."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import lazulite.core as mx
from lazulite.formats import Settings, Tensor, TokenizerData
from lazulite.models.base import LanguageModel
from lazulite.models.decoder import Block, Decoder, DecoderConfig
from lazulite.models.layers.attention import interleaved
from lazulite.models.layers.feed_forward import require_activation
from lazulite.models.layers.mixture import Mixture
from lazulite.models.layers.rope import Rope
from lazulite.models.layers.sizes import window_within
from lazulite.models.llama import Llama
from lazulite.models.spelling import Renamed, Rule
from lazulite.models.spelling.experts import (
    EXPERT_KEYS,
    each_expert,
    expert_counts,
    fused_experts,
    gguf_expert_names,
    other_gguf_experts,
)
from lazulite.models.spelling.gguf import DECODER_NAMES, GGUFSpelling
from lazulite.models.spelling.gguf_rope import rope_factors
from lazulite.models.spelling.gguf_windows import (
    read_window,
    refuse_windows,
)


@dataclass(frozen=True)
class MixtralConfig(DecoderConfig):
    """A model's sizes and options, named as in config.json. A window of 0 is none."""

    num_local_experts: int
    num_experts_per_tok: int
    sliding_window: int
    rope: Rope

    @classmethod
    def from_settings(cls, config: Settings) -> Self:
        """Read config.json."""
        common = DecoderConfig.read(config)
        common.require_no_biases(config, "attention_bias", "mlp_bias")
        rope = Rope.from_settings(config, common.head_dim, long=True)
        return cls(
            **vars(common),
            **expert_counts(config, experts=8, per_token=2),
            sliding_window=window_within(config, rope.context_length),
            rope=rope,
        )


def _block(config: MixtralConfig) -> Block:
    dims, counts = config.hidden_size, (config.num_local_experts, config.num_experts_per_tok)
    attention = config.attention(config.rope, window=config.sliding_window)
    mixture = Mixture(*counts, dims, config.intermediate_size, activation=config.activation)
    names = ("self_attn", "block_sparse_moe")
    return Block(dims, config.rms_norm_eps, attention, mixture, names=names)


class MixtralInGGUF(GGUFSpelling):
    """To llama.cpp it is a LLaMA with experts, whose queries and keys are reordered likewise."""

    architectures: ClassVar = {"llama": "mixtral"}
    keys: ClassVar = EXPERT_KEYS
    names: ClassVar = DECODER_NAMES | gguf_expert_names("block_sparse_moe")
    float32 = (".gate.weight",)

    def read_settings(self, keys: Settings, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        return super().read_settings(keys, tensors) | read_window(keys)

    def write_settings(self, model: LanguageModel) -> dict[str, Any]:
        require_activation(model.settings, "silu")
        refuse_windows(model, [model.config.sliding_window])
        return super().write_settings(model)

    def rules(self, model: LanguageModel) -> Sequence[Rule]:
        return [interleaved(model)]

    def other_spellings(self, model: LanguageModel) -> Sequence[Rule]:
        return other_gguf_experts()

    def rope_factors(self, model: LanguageModel) -> mx.array | None:
        return rope_factors(model.settings, model.config.head_dim)


class Mixtral(Decoder):
    """A language model of Mixtral's architecture."""

    model_types = ("mixtral",)
    architecture = "MixtralForCausalLM"
    defaults: ClassVar = {
        "vocab_size": 32_000,
        "hidden_size": 4096,
        "intermediate_size": 14_336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
    }
    # Many were merged from models of that family, and have what those left over.
    harmless_settings = Llama.harmless_settings
    neutral_settings = Llama.neutral_settings
    stated_settings = (*EXPERT_KEYS,)
    gguf = MixtralInGGUF()

    config: MixtralConfig

    def __init__(self, settings: Settings) -> None:
        config = MixtralConfig.from_settings(settings)
        super().__init__(config, (_block(config) for _ in range(config.num_hidden_layers)))

    def spelling(self) -> Sequence[Rule]:
        return each_expert(("w1", "w3", "w2"))

    def other_spellings(self) -> Sequence[Rule]:
        """The names that transformers 5 has in memory, and that some quantizers save."""
        return [Renamed("mlp", "block_sparse_moe"), *fused_experts(), *each_expert()]

    @classmethod
    def overrule_tokenizer(cls, data: TokenizerData) -> TokenizerData:
        return Llama.overrule_tokenizer(replace(data, model_type="mistral"))
