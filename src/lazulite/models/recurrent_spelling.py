"""Rules for the tensors of convolutions and recurrences, which each format has its own way."""

import lazulite.core as mx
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
