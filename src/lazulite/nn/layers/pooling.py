"""Pooling of (batch, *space, channels). `stride` is `kernel_size` unless it is given."""

import math
from typing import ClassVar

import lazulite.core as mx
from lazulite.nn._checks import Sizes, per_axis
from lazulite.nn._precision import narrow, widen
from lazulite.nn.layers.base import Module


class _Pool(Module):
    _axes: ClassVar[int]

    def __init__(self, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0) -> None:
        super().__init__()
        if stride is None:
            stride = kernel_size
        self.kernel_size = per_axis(self, "kernel_size", kernel_size, self._axes, 1)
        self.stride = per_axis(self, "stride", stride, self._axes, 1)
        self.padding = per_axis(self, "padding", padding, self._axes, 0)

    def _extra_repr(self) -> str:
        return f"kernel_size={self.kernel_size}, stride={self.stride}, padding={self.padding}"

    def _pad(self, x: mx.array, fill: float) -> mx.array:
        name = type(self).__name__
        if x.ndim != self._axes + 2:
            raise ValueError(
                f"[{name}] The input must have {self._axes + 2} dimensions, "
                f"(batch, ..., channels), but has shape {x.shape}."
            )
        if any(self.padding):
            x = mx.pad(x, [(0, 0), *((p, p) for p in self.padding), (0, 0)], constant_values=fill)
        space = x.shape[1:-1]
        if any(kernel > size for kernel, size in zip(self.kernel_size, space, strict=True)):
            raise ValueError(
                f"[{name}] The window {self.kernel_size} is larger than the padded input, {space}."
            )
        return x

    def _windows(self, x: mx.array, axis: int) -> mx.array:
        """Puts two axes, (windows, kernel), in the place of one."""
        kernel, stride = self.kernel_size[axis - 1], self.stride[axis - 1]
        count = (x.shape[axis] - kernel) // stride + 1
        if stride == kernel:  # Windows that tile the input need no copy.
            covered = x[(*(slice(None),) * axis, slice(count * kernel))]
            return mx.unflatten(covered, axis, (count, kernel))
        return mx.take(x, stride * mx.arange(count)[:, None] + mx.arange(kernel), axis)


class _MaxPool(_Pool):
    def __call__(self, x: mx.array) -> mx.array:
        if mx.issubdtype(x.dtype, mx.integer):
            lowest: float = mx.iinfo(x.dtype).min
        else:
            lowest = False if x.dtype == mx.bool_ else -math.inf
        x = self._pad(x, lowest)
        for axis in range(self._axes, 0, -1):
            x = self._windows(x, axis)
        # One reduction, so that ties anywhere in a window share the gradient equally.
        return mx.max(x, tuple(range(2, x.ndim - 1, 2)))


class _AvgPool(_Pool):
    def __call__(self, x: mx.array) -> mx.array:
        y = self._pad(widen(x), 0)
        for axis in range(1, self._axes + 1):
            y = mx.mean(self._windows(y, axis), axis + 1)
        return narrow(y, x.dtype)


class MaxPool1d(_MaxPool):
    """The largest value in each window of (batch, length, channels)."""

    _axes = 1


class MaxPool2d(_MaxPool):
    """The largest value in each window of (batch, height, width, channels)."""

    _axes = 2


class MaxPool3d(_MaxPool):
    """The largest value in each window of (batch, depth, height, width, channels)."""

    _axes = 3


class AvgPool1d(_AvgPool):
    """The mean in each window of (batch, length, channels). Padding is zeros."""

    _axes = 1


class AvgPool2d(_AvgPool):
    """The mean in each window of (batch, height, width, channels). Padding is zeros."""

    _axes = 2


class AvgPool3d(_AvgPool):
    """The mean in each window of (batch, depth, height, width, channels). Padding is zeros."""

    _axes = 3
