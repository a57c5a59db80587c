"""Resizing of signals, images and volumes."""

import math
from collections.abc import Iterable, Sequence
from typing import Literal

import lazulite.core as mx
from lazulite.core.kit.precision import narrow, widen
from lazulite.nn.layers.base import Module

_MODES = ("nearest", "linear", "cubic")


class Upsample(Module):
    """Resizes (batch, *space, channels) to `int(size * scale_factor)` along each spatial axis.

    `scale_factor` is one number, or one for each axis. For "linear" and "cubic", `align_corners`
    puts the first and last outputs on the first and last inputs, and `antialias` widens the
    filter when shrinking, as Pillow does.
    """

    def __init__(
        self,
        scale_factor: float | Sequence[float],
        mode: Literal["nearest", "linear", "cubic"] = "nearest",
        align_corners: bool = False,
        antialias: bool = False,
    ) -> None:
        super().__init__()
        if mode not in _MODES:
            raise ValueError(f"[Upsample] The mode must be one of {_MODES}, not {mode!r}.")
        if antialias and (mode == "nearest" or align_corners):
            raise ValueError(
                "[Upsample] antialias=True needs mode 'linear' or 'cubic', and align_corners=False."
            )
        self.scale_factor: float | tuple[float, ...]
        if isinstance(scale_factor, Iterable):
            self.scale_factor = scales = tuple(map(float, scale_factor))
        else:
            self.scale_factor = float(scale_factor)
            scales = (self.scale_factor,)
        if not all(0 < scale < math.inf for scale in scales):
            raise ValueError(f"[Upsample] 'scale_factor' must be positive, not {scale_factor}.")
        self.mode = mode
        self.align_corners = align_corners
        self.antialias = antialias

    def _extra_repr(self) -> str:
        return (
            f"scale_factor={self.scale_factor}, mode={self.mode!r}, "
            f"align_corners={self.align_corners}{', antialias=True' if self.antialias else ''}"
        )

    def __call__(self, x: mx.array) -> mx.array:
        axes = x.ndim - 2
        if axes < 1:
            raise ValueError(
                "[Upsample] The input needs at least 3 dimensions, (batch, ..., channels), "
                f"but has shape {x.shape}."
            )
        scales = self.scale_factor
        if not isinstance(scales, tuple):
            scales = (scales,) * axes
        if len(scales) != axes:
            raise ValueError(
                f"[Upsample] {len(scales)} scale factors were given, but an input of shape "
                f"{x.shape} needs {axes}."
            )

        if self.mode == "nearest":
            for axis, scale in enumerate(scales, start=1):
                x = _nearest(x, axis, scale)
            return x
        y = widen(x)
        for axis, scale in enumerate(scales, start=1):
            y = self._interpolate(y, axis, scale)
        return narrow(y, x.dtype)

    def _interpolate(self, x: mx.array, axis: int, scale: float) -> mx.array:
        size = x.shape[axis]
        count = int(size * scale)
        # float32 would misplace the samples of a long signal.
        outputs = mx.arange(count, dtype=mx.float64)[:, None]
        if self.align_corners:
            centers = outputs * ((size - 1) / max(count - 1, 1))
        else:
            centers = (outputs - (count - 1) / 2) / scale + (size - 1) / 2

        stretch = max(1, 1 / scale) if self.antialias else 1
        reach = math.ceil(stretch * (1 if self.mode == "linear" else 2))
        taps = mx.floor(centers) + mx.arange(1 - reach, reach + 1)  # (count, 2 * reach)
        distances = mx.abs(taps - centers) / stretch
        if self.mode == "linear":
            weights = mx.maximum(1 - distances, 0)
        else:
            weights = _cubic(distances, -0.5 if self.antialias else -0.75)
        inside = mx.clip(taps, 0, size - 1)
        if self.antialias:  # Taps past the edge are dropped here, and otherwise repeat it.
            weights = weights * (taps == inside)
            weights = weights / mx.sum(weights, -1, keepdims=True)

        weights = weights.astype(mx.float64 if x.dtype == mx.float64 else mx.float32)
        weights = weights.reshape(count, 2 * reach, *(1,) * (x.ndim - axis - 1))
        return mx.sum(mx.take(x, inside.astype(mx.int64), axis) * weights, axis + 1)


def upsample_nearest(x: mx.array, scale_factor: Sequence[float]) -> mx.array:
    """`Upsample` in the mode "nearest", as a function."""
    return Upsample(scale_factor)(x)


def upsample_linear(
    x: mx.array, scale_factor: Sequence[float], align_corners: bool = False, antialias: bool = False
) -> mx.array:
    """`Upsample` in the mode "linear", as a function."""
    return Upsample(scale_factor, "linear", align_corners, antialias)(x)


def upsample_cubic(
    x: mx.array, scale_factor: Sequence[float], align_corners: bool = False, antialias: bool = False
) -> mx.array:
    """`Upsample` in the mode "cubic", as a function."""
    return Upsample(scale_factor, "cubic", align_corners, antialias)(x)


def _nearest(x: mx.array, axis: int, scale: float) -> mx.array:
    if scale.is_integer():
        return mx.repeat(x, int(scale), axis)
    size = x.shape[axis]
    count = int(size * scale)
    outputs = mx.arange(count, dtype=mx.float64)
    if scale > 1:
        sources = mx.round((outputs + 0.5) * size / count - 0.5)
    else:
        sources = mx.floor(outputs * size / count)
    return mx.take(x, sources.astype(mx.int64), axis)


def _cubic(t: mx.array, a: float) -> mx.array:
    """Keys' cubic convolution kernel at distance `t`; its slope at 1 is `a`."""
    near = ((a + 2) * t - (a + 3)) * t * t + 1
    far = a * (t - 1) * mx.square(t - 2)
    return mx.where(t <= 1, near, mx.where(t < 2, far, 0))
