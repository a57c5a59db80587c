"""The sizes that every transformer's config.json states in the same words."""

from dataclasses import dataclass

from lazulite.formats import Settings

FULL, SLIDING = "full_attention", "sliding_attention"


@dataclass(frozen=True)
class Sizes:
    """A family's config adds its own settings to these."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int

    @staticmethod
    def read(config: Settings) -> "Sizes":
        """By default, each query head has its own keys, and the heads add up to `hidden_size`."""
        hidden_size = config.integer("hidden_size", most=2**16)
        heads = config.integer("num_attention_heads", most=hidden_size)
        kv_heads = config.integer("num_key_value_heads", heads)
        head_dim = config.integer("head_dim", hidden_size // heads, most=2**12)
        if heads % kv_heads:
            raise config.error("num_key_value_heads", f"it must divide the {heads} query heads")
        if head_dim % 2:
            raise ValueError(f"{config.origin} implies an odd head_dim, {head_dim}.")
        return Sizes(
            vocab_size=config.integer("vocab_size", most=2**22),
            hidden_size=hidden_size,
            intermediate_size=config.integer("intermediate_size", most=2**20),
            num_hidden_layers=config.integer("num_hidden_layers", most=1024),
            num_attention_heads=heads,
            num_key_value_heads=kv_heads,
            head_dim=head_dim,
        )


def window_within(config: Settings, context: int) -> int:
    """`sliding_window`, or 0 if there is none that is shorter than the `context`."""
    window = config.integer("sliding_window", context)
    return window if window < context else 0


def periodic(period: int, layers: int) -> list[str]:
    """Kinds of layer, of which the last of every `period` sees the whole context."""
    return [SLIDING if (layer + 1) % period else FULL for layer in range(layers)]


def layer_types(config: Settings, default: list[str], *supported: str) -> tuple[str, ...]:
    """The kind of each layer, from the setting of that name. `default` has one for each too."""
    kinds = config.get("layer_types", default)
    if not isinstance(kinds, list) or any(kind not in supported for kind in kinds):
        raise config.error("layer_types", f"only {' and '.join(supported)} are supported")
    if len(kinds) != len(default):
        raise config.error("layer_types", f"the model has {len(default)} layers")
    return tuple(kinds)
