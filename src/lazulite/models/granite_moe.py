"""Granite 3's mixtures of experts. Each token goes through a few of a block's small networks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from lazulite.formats import Settings
from lazulite.models.decoder import Block
from lazulite.models.granite import GraniteConfig, GraniteDecoder, GraniteInGGUF
from lazulite.models.layers.mixture import Mixture
from lazulite.models.spelling import Joined, Renamed, Rule
from lazulite.models.spelling.experts import (
    EXPERT_KEYS,
    expert_counts,
    fused_experts,
    gguf_expert_names,
)

MIXTURE = "block_sparse_moe"


@dataclass(frozen=True)
class GraniteMoeConfig(GraniteConfig):
    """`intermediate_size` is that of one expert."""

    num_local_experts: int
    num_experts_per_tok: int

    def mixture(self) -> Mixture:
        """One block's experts."""
        counts = self.num_local_experts, self.num_experts_per_tok
        sizes = self.hidden_size, self.intermediate_size
        return Mixture(*counts, *sizes, activation=self.activation)


def _block(config: GraniteMoeConfig) -> Block:
    attention = config.attention(config.rope, scale=config.attention_multiplier)
    dims, eps, names = config.hidden_size, config.rms_norm_eps, ("self_attn", MIXTURE)
    return Block(dims, eps, attention, config.mixture(), config.residual_multiplier, names)


def joined_inputs(stored: str, own: str) -> list[Rule]:
    """Under `stored`, Granite has the gated network `own` as two matrices."""
    return [
        Joined(f"{stored}.input_linear", (f"{own}.gate_proj", f"{own}.up_proj")),
        # Unlike Renamed, this leaves a quantized matrix under the name that mlx-lm wants.
        Joined(f"{stored}.output_linear", (f"{own}.down_proj",)),
    ]


PUBLISHED_EXPERTS = (
    Renamed("router.layer", "gate"),
    *joined_inputs(MIXTURE, f"{MIXTURE}.switch_mlp"),
)
# The names that transformers 5 has in memory, and saves if it is told to.
EXPERTS_IN_MEMORY = (Renamed("router.weight", "gate.weight"), *fused_experts())


class GraniteMoeInGGUF(GraniteInGGUF):
    """As dense Granite, with a router and three stacks in each block."""

    architectures: ClassVar = {"granitemoe": "granitemoe"}
    keys: ClassVar = {**GraniteInGGUF.keys, **EXPERT_KEYS}
    names: ClassVar = {**GraniteInGGUF.names, **gguf_expert_names(MIXTURE)}
    float32 = ("moe.gate.weight",)


class GraniteMoe(GraniteDecoder):
    """A language model of Granite MoE's architecture."""

    model_types = ("granitemoe",)
    architecture = "GraniteMoeForCausalLM"
    stated_settings = (*EXPERT_KEYS,)
    gguf = GraniteMoeInGGUF()

    config: GraniteMoeConfig

    def __init__(self, settings: Settings) -> None:
        counts = expert_counts(settings, experts=8, per_token=2)
        config = GraniteMoeConfig.from_settings(settings, **counts)
        config.require_no_biases(settings, "mlp_bias")
        super().__init__(config, (_block(config) for _ in range(config.num_hidden_layers)))

    def spelling(self) -> Sequence[Rule]:
        return PUBLISHED_EXPERTS

    def other_spellings(self) -> Sequence[Rule]:
        return EXPERTS_IN_MEMORY
