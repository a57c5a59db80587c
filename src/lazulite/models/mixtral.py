"""Mixtral: Mistral with a mixture of experts in place of each feed-forward network."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import lazulite.core as mx
from lazulite import nn
from lazulite.formats import Settings, Tensor, TokenizerData
from lazulite.models.base import LanguageModel
from lazulite.models.decoder import Decoder, DecoderConfig
from lazulite.models.expert_spelling import (
    EXPERT_KEYS,
    each_expert,
    expert_counts,
    fused_experts,
    gguf_expert_names,
    other_gguf_experts,
)
from lazulite.models.gguf_rope import rope_factors
from lazulite.models.gguf_spelling import DECODER_NAMES, GGUFSpelling, refuse_windows
from lazulite.models.layers.attention import interleaved
from lazulite.models.layers.feed_forward import require_activation
from lazulite.models.layers.mixture import Mixture
from lazulite.models.layers.norms import LayerInputNorm
from lazulite.models.layers.rope import Rope
from lazulite.models.llama import Llama
from lazulite.models.spelling import Renamed, Rule
from lazulite.models.state import KVCache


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
        for name in ("attention_bias", "mlp_bias"):
            if getattr(common, name):
                raise config.error(name, "Mixtral has no biases")
        rope = Rope.from_settings(config, common.head_dim)
        window = config.integer("sliding_window", rope.context_length)
        return cls(
            **vars(common),
            **expert_counts(config, experts=8, per_token=2),
            sliding_window=window if window < rope.context_length else 0,
            rope=rope,
        )


class Block(nn.Module):
    """Attention and then the experts, each added to what it was given."""

    def __init__(self, config: MixtralConfig) -> None:
        super().__init__()
        dims, eps = config.hidden_size, config.rms_norm_eps
        self.input_layernorm = LayerInputNorm(dims, eps=eps)
        self.self_attn = config.attention(config.rope, window=config.sliding_window)
        self.post_attention_layernorm = LayerInputNorm(dims, eps=eps)
        self.block_sparse_moe = Mixture(
            config.num_local_experts,
            config.num_experts_per_tok,
            dims,
            config.intermediate_size,
            activation=config.activation,
        )

    def make_cache(self) -> KVCache:
        return self.self_attn.make_cache()

    def __call__(self, x: mx.array, cache: KVCache) -> mx.array:
        x = x + self.self_attn(self.input_layernorm(x), cache)
        return x + self.block_sparse_moe(self.post_attention_layernorm(x))


class MixtralInGGUF(GGUFSpelling):
    """To llama.cpp it is a LLaMA with experts, whose queries and keys are reordered likewise."""

    architectures: ClassVar = {"llama": "mixtral"}
    keys: ClassVar = EXPERT_KEYS
    names: ClassVar = DECODER_NAMES | gguf_expert_names("block_sparse_moe")
    float32 = (".gate.weight",)

    def read_settings(self, keys: Settings, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        config = super().read_settings(keys, tensors)
        # llama.cpp ignores a window, but the program that wrote one means it.
        if keys.get("attention.sliding_window"):
            config["sliding_window"] = keys.integer("attention.sliding_window")
        return config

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
    gguf = MixtralInGGUF()

    config: MixtralConfig

    def __init__(self, settings: Settings) -> None:
        config = MixtralConfig.from_settings(settings)
        super().__init__(config, (Block(config) for _ in range(config.num_hidden_layers)))

    def spelling(self) -> Sequence[Rule]:
        return each_expert(("w1", "w3", "w2"))

    def other_spellings(self) -> Sequence[Rule]:
        """The names that transformers 5 has in memory, and that some quantizers save."""
        return [Renamed("mlp", "block_sparse_moe"), *fused_experts(), *each_expert()]

    def stored_settings(self) -> dict[str, Any]:
        return super().stored_settings() | {key: getattr(self.config, key) for key in EXPERT_KEYS}

    @classmethod
    def overrule_tokenizer(cls, data: TokenizerData) -> TokenizerData:
        return Llama.overrule_tokenizer(replace(data, model_type="mistral"))
