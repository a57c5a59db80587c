"""Dropout, of single values or of whole channels."""

from typing import ClassVar

import lazulite.core as mx
from lazulite.nn.layers.base import Module


class Dropout(Module):
    """In training, zeroes each value with probability `p`, and divides the rest by `1 - p`."""

    def __init__(self, p: float = 0.5) -> None:
        super().__init__()
        if not 0 <= p < 1:
            raise ValueError(f"[{type(self).__name__}] The probability must be in [0, 1), not {p}.")
        self.p = p

    def _extra_repr(self) -> str:
        return f"p={float(self.p)}"

    def _drop(self, x: mx.array, mask_shape: tuple[int, ...]) -> mx.array:
        if self.p == 0 or not self.training:
            return x
        kept = mx.random.bernoulli(1 - self.p, mask_shape)
        return mx.where(kept, x * (1 / (1 - self.p)), 0)

    def __call__(self, x: mx.array) -> mx.array:
        return self._drop(x, x.shape)


class _ChannelDropout(Dropout):
    _axes: ClassVar[int]

    def __call__(self, x: mx.array) -> mx.array:
        axes = self._axes
        if x.ndim - axes not in (1, 2):
            raise ValueError(
                f"[{type(self).__name__}] The input must have {axes + 1} or {axes + 2} dimensions, "
                f"channels last, but has shape {x.shape}."
            )
        return self._drop(x, (*x.shape[: -axes - 1], *(1,) * axes, x.shape[-1]))


class Dropout2d(_ChannelDropout):
    """Dropout of whole channels of ([batch], height, width, channels)."""

    _axes = 2


class Dropout3d(_ChannelDropout):
    """Dropout of whole channels of ([batch], depth, height, width, channels)."""

    _axes = 3
