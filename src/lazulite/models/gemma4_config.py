"""Gemma 4's settings. Its two kinds of layer differ in their heads and in their RoPE."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from lazulite.formats import Settings
from lazulite.models.gemma import GemmaConfig
from lazulite.models.layers.rope import Rope, settings_by_kind
from lazulite.models.layers.sizes import FULL, SLIDING, Sizes, layer_types, periodic

_USUAL_PERIOD = 6
_USUAL_ROPES: dict[str, dict[str, Any]] = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


class Heads(NamedTuple):
    """The keys of one kind of layer."""

    head_dim: int
    num_key_value_heads: int


@dataclass(frozen=True)
class Gemma4Config(GemmaConfig):
    """`sources` has, for each layer that makes no keys and values, the one whose it uses.

    A model with no experts, or with no inputs for each layer, has 0 for their sizes.
    """

    heads: Mapping[str, Heads]
    sources: Mapping[int, int]
    attention_k_eq_v: bool
    use_double_wide_mlp: bool
    hidden_size_per_layer_input: int
    vocab_size_per_layer_input: int
    num_experts: int
    top_k_experts: int
    moe_intermediate_size: int

    @classmethod
    def from_settings(cls, config: Settings) -> Self:
        """Read config.json."""
        layers = Sizes.read(config).num_hidden_layers
        # As in transformers, the last layer sees the whole context whatever the list says.
        kinds = (*layer_types(config, periodic(_USUAL_PERIOD, layers), FULL, SLIDING)[:-1], FULL)
        heads = _read_heads(config, kinds)
        if config.get("use_bidirectional_attention") not in (None, False, "vision"):
            raise config.error("use_bidirectional_attention", "text must be read causally")
        has_experts = config.flag("enable_moe_block", False)
        experts = config.integer("num_experts", most=2**12) if has_experts else 0
        has_inputs = bool(config.get("hidden_size_per_layer_input"))

        def size(name: str, is_used: bool, most: int) -> dict[str, int]:
            return {name: config.integer(name, most=most) if is_used else 0}

        return cls.read_with(
            config,
            _USUAL_PERIOD,
            layer_types=kinds,
            heads=heads,
            **heads[SLIDING]._asdict(),
            ropes={
                kind: Rope.from_settings(own, heads[kind].head_dim)
                for kind, own in rope_settings(config).items()
            },
            sources=_read_sources(config, kinds),
            query_pre_attn_scalar=1.0,
            attention_k_eq_v=config.flag("attention_k_eq_v", False),
            use_double_wide_mlp=config.flag("use_double_wide_mlp", False),
            **size("hidden_size_per_layer_input", has_inputs, 2**16),
            **size("vocab_size_per_layer_input", has_inputs, 2**22),
            num_experts=experts,
            **size("top_k_experts", has_experts, experts),
            **size("moe_intermediate_size", has_experts, 2**20),
        )

    def width_of(self, layer: int) -> int:
        """That of a layer's feed-forward network."""
        is_double = self.use_double_wide_mlp and layer in self.sources
        return self.intermediate_size * (2 if is_double else 1)


def rope_settings(config: Settings) -> dict[str, Settings]:
    """The RoPE of each kind of layer. What a kind states replaces all that is usual but theta."""
    stated = config.section("rope_parameters")
    defaults = {
        kind: {"rope_theta": usual["rope_theta"]} if kind in stated else usual
        for kind, usual in _USUAL_ROPES.items()
    }
    return settings_by_kind(config, defaults)


def _read_heads(config: Settings, kinds: Sequence[str]) -> dict[str, Heads]:
    """From `per_layer_config`, or else from the two settings that published files have for it."""

    def heads_with(changes: Settings) -> Heads:
        changes.refuse_unknown(Heads._fields, {}, "only the heads may differ between layers")
        sizes = Sizes.read(Settings(changes.origin, {**config.values, **changes.values}))
        return Heads(sizes.head_dim, sizes.num_key_value_heads)

    usual = heads_with(Settings(config.origin))
    wide = Heads(
        config.integer("global_head_dim", 512, most=2**12),
        config.integer("num_global_key_value_heads", usual.num_key_value_heads),
    )
    stated = config.section("per_layer_config")
    if "per_layer_config" not in config.values:
        if not config.flag("attention_k_eq_v", False):
            wide = wide._replace(num_key_value_heads=usual.num_key_value_heads)
        if wide.head_dim % 2:
            raise config.error("global_head_dim", "it must be even")
        if config.integer("num_attention_heads") % wide.num_key_value_heads:
            raise config.error("num_global_key_value_heads", "it must divide the query heads")
        return {SLIDING: usual, FULL: wide}

    if not all(key.isdecimal() and int(key) < len(kinds) for key in stated.values):
        raise config.error("per_layer_config", f"the layers are numbered up to {len(kinds) - 1}")
    changed = {int(key): heads_with(stated.section(key)) for key in stated.values}
    found = {(kind, changed.get(layer, usual)) for layer, kind in enumerate(kinds)}
    if len(found) > len(set(kinds)):
        raise config.error("per_layer_config", "layers of one kind must have the same heads")
    return {SLIDING: usual} | dict(found)


def _read_sources(config: Settings, kinds: Sequence[str]) -> dict[int, int]:
    """The last layers use the keys of the last one before them that is of their own kind."""
    name = "num_kv_shared_layers"
    first = len(kinds) - (config.integer(name, most=len(kinds)) if config.get(name) else 0)
    last = {kind: layer for layer, kind in enumerate(kinds[:first])}
    if lacking := set(kinds) - last.keys():
        raise config.error(name, f"that leaves no layer of {min(lacking)} to make the keys")
    return {layer: last[kinds[layer]] for layer in range(first, len(kinds))}
