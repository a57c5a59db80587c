"""How formats spell convolutions and recurrences."""

import lazulite.core as mx
from lazulite.models.base import LanguageModel
from lazulite.models.layers.norms import widened
from lazulite.models.spelling import Changed, Rule

_TAPS = ("conv.conv.weight", "conv1d.weight")


def are_taps_of_mlx(taps: tuple[int, ...]) -> bool:
    """Whether the taps of this shape are (dims, width, 1), and not PyTorch's (dims, 1, width)."""
    return taps[2:] == (1,) and taps[1] > 1


def taps_in_mlx() -> Rule:
    """For reading a folder that may be mlx-lm's."""

    def upright(taps: mx.array) -> mx.array:
        return taps.swapaxes(1, 2) if are_taps_of_mlx(taps.shape) else taps

    return Changed(_TAPS, upright, upright)


def taps_in_gguf() -> Rule:
    """GGUF has a matrix (dims, width)."""
    return Changed(_TAPS, lambda taps: taps[..., None, :], lambda taps: taps[:, 0])


def decay_in_gguf() -> Rule:
    """GGUF has the negative rate of decay, where models have the logarithm of the rate."""
    return Changed(".A_log", lambda rate: mx.log(-widened(rate)), lambda log: -mx.exp(widened(log)))


def refuse_one_tap(model: LanguageModel, setting: str) -> None:
    """Raise if this `setting` leaves a convolution no state, which llama.cpp needs."""
    if model.settings.get(setting) == 1:
        raise model.settings.error(setting, "llama.cpp needs 2 or more")


def recurrent_layers(model: LanguageModel, kind: str) -> list[bool]:
    """Which layers are of this recurrent `kind`. llama.cpp aborts if all are, or if none is."""
    recurrent = [own == kind for own in model.config.layer_types]
    if len(set(recurrent)) == 1:
        raise ValueError(
            f"llama.cpp needs layers of both kinds, but {'all' if recurrent[0] else 'none'} of "
            f"those in {model.settings.origin} are {kind}. Convert to a folder instead."
        )
    return recurrent


def kv_heads_by_layer(model: LanguageModel, kind: str) -> list[int]:
    """GGUF marks a layer of this recurrent `kind` as one that has no heads of keys."""
    heads = model.config.num_key_value_heads
    return [0 if recurrent else heads for recurrent in recurrent_layers(model, kind)]
