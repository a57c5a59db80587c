"""How files spell the experts that a model keeps as three stacks, under mlx-lm's `switch_mlp`."""

from collections.abc import Sequence
from typing import Any

from lazulite.formats import Settings
from lazulite.models.spelling import Joined, Renamed, Rule, Stacked

_ROLES = ("gate", "up", "down")
_MATRICES = tuple(f"{role}_proj" for role in _ROLES)

# The keys of GGUF for the settings of `expert_counts`.
EXPERT_KEYS = {"num_local_experts": "expert_count", "num_experts_per_tok": "expert_used_count"}


def expert_counts(config: Settings, experts: int, per_token: int) -> dict[str, Any]:
    """`num_local_experts` and `num_experts_per_tok`, with these defaults.

    transformers takes `num_experts` for the first too.
    """
    count = config.integer("num_experts", experts, most=2**12)
    count = config.integer("num_local_experts", count, most=2**12)
    if config.get("num_experts", count) != count:
        raise config.error("num_experts", f"num_local_experts is {count}")
    config = config.with_defaults({"num_experts_per_tok": per_token})
    per_token = config.integer("num_experts_per_tok", most=count)
    return {"num_local_experts": count, "num_experts_per_tok": per_token}


def each_expert(stored: Sequence[str] = _MATRICES, own: str = "switch_mlp") -> list[Rule]:
    """A folder has the gate, up and down matrices of expert N as `experts.N.` and `stored`."""
    pairs = zip(stored, _MATRICES, strict=True)
    return [Stacked(f"experts.{{}}.{theirs}", f"{own}.{ours}") for theirs, ours in pairs]


def fused_experts(own: str = "switch_mlp") -> list[Rule]:
    """A folder has the stacks `experts.gate_up_proj` and `experts.down_proj`."""
    return [
        Renamed("experts.gate_up_proj", "expert_inputs.weight"),
        Renamed("experts.down_proj", "expert_outputs.weight"),
        Joined("expert_inputs", (f"{own}.gate_proj", f"{own}.up_proj")),
        # Unlike Renamed, this leaves a quantized matrix under the name that mlx-lm wants.
        Joined("expert_outputs", (f"{own}.down_proj",)),
    ]


def gguf_expert_names(
    mixture: str = "mlp", router: str = "gate", experts: str = "switch_mlp"
) -> dict[str, str]:
    """GGUF's names for the `router` and the `experts` of each block's `mixture`."""
    names = {f"{experts}.{role}_proj": f"ffn_{role}_exps" for role in _ROLES}
    return {
        f"model.layers.{{}}.{mixture}.{own}": f"blk.{{}}.{theirs}"
        for own, theirs in {router: "ffn_gate_inp", **names}.items()
    }


def other_gguf_experts() -> list[Rule]:
    """Early GGUF files have a tensor for each expert, and some later ones join gate and up."""
    stacks = (Stacked(f"ffn_{role}.{{}}", f"ffn_{role}_exps") for role in _ROLES)
    return [*stacks, Joined("ffn_gate_up_exps", ("ffn_gate_exps", "ffn_up_exps"))]
