"""Qwen 3.5 with experts. Beside those chosen for a token, one more serves every token."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import lazulite.core as mx
from lazulite import nn
from lazulite.formats import Settings, Tensor
from lazulite.models.base import LanguageModel
from lazulite.models.layers.experts import Router
from lazulite.models.layers.feed_forward import FeedForward
from lazulite.models.layers.mixture import Mixture
from lazulite.models.qwen3_5 import Qwen35, Qwen35Config, Qwen35InGGUF
from lazulite.models.spelling import Changed, Rule
from lazulite.models.spelling.experts import (
    each_expert,
    fused_experts,
    gguf_expert_names,
    other_gguf_experts,
)
from lazulite.models.spelling.multimodal import Wrapper


@dataclass(frozen=True)
class Qwen35MoeConfig(Qwen35Config):
    """No layer has a dense network, so `intermediate_size` is not used."""

    num_experts: int
    num_experts_per_tok: int
    moe_intermediate_size: int
    shared_expert_intermediate_size: int


class MixtureWithShared(Mixture):
    """The usual mixture, and a shared expert behind a gate."""

    def __init__(self, config: Qwen35MoeConfig) -> None:
        dims, activation = config.hidden_size, config.activation
        sizes = config.num_experts, config.num_experts_per_tok, dims, config.moe_intermediate_size
        super().__init__(*sizes, activation=activation)
        width = config.shared_expert_intermediate_size
        self.shared_expert = FeedForward(dims, width, activation=activation)
        self.shared_expert_gate = Router(dims, 1)

    def __call__(self, x: mx.array) -> mx.array:
        return super().__call__(x) + mx.sigmoid(self.shared_expert_gate(x)) * self.shared_expert(x)


class Qwen35MoeInGGUF(Qwen35InGGUF):
    """The shared expert's gate is a vector."""

    architectures: ClassVar = {"qwen35moe": "qwen3_5_moe_text"}
    keys: ClassVar = {
        "num_experts": "expert_count",
        "num_experts_per_tok": "expert_used_count",
        "moe_intermediate_size": "expert_feed_forward_length",
        "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    }
    names: ClassVar = {
        **Qwen35InGGUF.names,
        **gguf_expert_names(),
        "model.layers.{}.mlp.shared_expert_gate": "blk.{}.ffn_gate_inp_shexp",
        **{
            f"model.layers.{{}}.mlp.shared_expert.{role}_proj": f"blk.{{}}.ffn_{role}_shexp"
            for role in ("gate", "up", "down")
        },
    }
    float32 = (*Qwen35InGGUF.float32, "mlp.gate.weight", "shared_expert_gate.weight")

    def read_settings(self, keys: Settings, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        unused = {"feed_forward_length": keys.integer("expert_feed_forward_length")}
        return super().read_settings(keys.with_defaults(unused), tensors)

    def rules(self, model: LanguageModel) -> Sequence[Rule]:
        row = Changed("shared_expert_gate.weight", lambda gate: gate.reshape(1, -1), mx.flatten)
        return [*super().rules(model), row]

    def other_spellings(self, model: LanguageModel) -> Sequence[Rule]:
        return [*super().other_spellings(model), *other_gguf_experts()]


class Qwen35Moe(Qwen35):
    """A language model of the architecture of Qwen 3.5's mixtures of experts."""

    model_types = ("qwen3_5_moe_text",)
    wrappers = (Wrapper("qwen3_5_moe", "qwen3_5_moe_text"),)
    architecture = "Qwen3_5MoeForCausalLM"
    defaults: ClassVar = {
        **Qwen35.defaults,
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
    }
    neutral_settings: ClassVar = {
        **Qwen35.neutral_settings,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
    }
    stated_settings = (*Qwen35.stated_settings, *Qwen35MoeInGGUF.keys)
    gguf = Qwen35MoeInGGUF()

    @staticmethod
    def read_config(settings: Settings) -> Qwen35MoeConfig:
        experts = settings.integer("num_experts", 256, most=2**12)
        widths = ("moe_intermediate_size", "shared_expert_intermediate_size")
        return Qwen35MoeConfig.from_settings(
            settings,
            num_experts=experts,
            num_experts_per_tok=settings.integer("num_experts_per_tok", 8, most=experts),
            **{name: settings.integer(name, 512, most=2**20) for name in widths},
        )

    @staticmethod
    def feed_forward(config: Qwen35MoeConfig) -> nn.Module:
        return MixtureWithShared(config)

    def spelling(self) -> Sequence[Rule]:
        """Dense experts bear the published names, and quantized ones keep those of mlx-lm."""
        return [*super().spelling(), *fused_experts()]

    def other_spellings(self) -> Sequence[Rule]:
        return [*super().other_spellings(), *each_expert()]
