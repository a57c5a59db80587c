"""Granite 3's mixtures of experts. Each token goes through a few of a block's small networks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import lazulite.core as mx
from lazulite import nn
from lazulite.formats import Settings
from lazulite.models.expert_spelling import (
    EXPERT_KEYS,
    expert_counts,
    fused_experts,
    gguf_expert_names,
)
from lazulite.models.granite import GraniteConfig, GraniteDecoder, GraniteInGGUF
from lazulite.models.layers.experts import Experts, Router, top_experts
from lazulite.models.layers.norms import LayerInputNorm, widened
from lazulite.models.spelling import Joined, Renamed, Rule
from lazulite.models.state import KVCache


@dataclass(frozen=True)
class GraniteMoeConfig(GraniteConfig):
    """`intermediate_size` is that of one expert."""

    num_local_experts: int
    num_experts_per_tok: int


class Mixture(nn.Module):
    """The experts that score highest, weighted by the softmax of their scores alone.

    They bear mlx-lm's names, so that it reads our folders.
    """

    def __init__(self, config: GraniteMoeConfig) -> None:
        super().__init__()
        sizes = config.num_local_experts, config.hidden_size, config.intermediate_size
        self.experts_per_token = config.num_experts_per_tok
        self.router = Router(config.hidden_size, config.num_local_experts)
        self.switch_mlp = Experts(*sizes, activation=config.activation)

    def __call__(self, x: mx.array) -> mx.array:
        chosen, scores = top_experts(self.router(x), self.experts_per_token)  # (batch, length, k)
        return self.switch_mlp(x, chosen, mx.softmax(scores, axis=-1))


class Block(nn.Module):
    """Attention and then the experts, each scaled and added to what it was given."""

    def __init__(self, config: GraniteMoeConfig) -> None:
        super().__init__()
        dims, eps = config.hidden_size, config.rms_norm_eps
        self.scale = config.residual_multiplier
        self.input_layernorm = LayerInputNorm(dims, eps=eps)
        self.self_attn = config.attention(config.rope, scale=config.attention_multiplier)
        self.post_attention_layernorm = LayerInputNorm(dims, eps=eps)
        self.block_sparse_moe = Mixture(config)

    def make_cache(self) -> KVCache:
        return self.self_attn.make_cache()

    def __call__(self, x: mx.array, cache: KVCache) -> mx.array:
        x = x + self.scale * widened(self.self_attn(self.input_layernorm(x), cache))
        return x + self.scale * widened(self.block_sparse_moe(self.post_attention_layernorm(x)))


class GraniteMoeInGGUF(GraniteInGGUF):
    """As dense Granite, with a router and three stacks in each block."""

    architectures: ClassVar = {"granitemoe": "granitemoe"}
    keys: ClassVar = {**GraniteInGGUF.keys, **EXPERT_KEYS}
    names: ClassVar = {**GraniteInGGUF.names, **gguf_expert_names("block_sparse_moe", "router")}
    float32 = ("router.weight",)


class GraniteMoe(GraniteDecoder):
    """A language model of Granite MoE's architecture."""

    model_types = ("granitemoe",)
    architecture = "GraniteMoeForCausalLM"
    harmless_settings = ("router_aux_loss_coef",)
    gguf = GraniteMoeInGGUF()

    config: GraniteMoeConfig

    def __init__(self, settings: Settings) -> None:
        counts = expert_counts(settings, experts=8, per_token=2)
        config = GraniteMoeConfig.from_settings(settings, **counts)
        if config.mlp_bias:
            raise settings.error("mlp_bias", "this family has no such biases")
        super().__init__(config, (Block(config) for _ in range(config.num_hidden_layers)))

    def spelling(self) -> Sequence[Rule]:
        return [
            Renamed("router.layer", "router"),
            Joined("input_linear", ("switch_mlp.gate_proj", "switch_mlp.up_proj")),
            # Unlike Renamed, this leaves a quantized matrix under the name that mlx-lm wants.
            Joined("output_linear", ("switch_mlp.down_proj",)),
        ]

    def other_spellings(self) -> Sequence[Rule]:
        """The names that transformers 5 has in memory, and saves if it is told to."""
        return fused_experts()

    def stored_settings(self) -> dict[str, Any]:
        return super().stored_settings() | {key: getattr(self.config, key) for key in EXPERT_KEYS}
