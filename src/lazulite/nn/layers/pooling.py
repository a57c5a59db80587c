"""Pooling of (batch, *space, channels). `stride` is `kernel_size` unless it is given."""

import math
import operator
from typing import ClassVar

import lazulite.core as mx
from lazulite import _native
from lazulite.core.kit.precision import narrow, widen
from lazulite.nn._checks import Sizes, per_axis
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
        if x.ndim != self._axes + 2:
            raise ValueError(
                f"[{type(self).__name__}] The input must have {self._axes + 2} dimensions, "
                f"(batch, ..., channels), but has shape {x.shape}."
            )
        if any(self.padding):
            x = mx.pad(x, [(0, 0), *((p, p) for p in self.padding), (0, 0)], constant_values=fill)
        space = x.shape[1:-1]
        if any(map(operator.gt, self.kernel_size, space)):
            raise ValueError(
                f"[{type(self).__name__}] The window {self.kernel_size} is larger than the padded "
                f"input, {space}."
            )
        return x

    def _windows(self, x: mx.array, axis: int) -> mx.array:
        """Puts two axes, (windows, kernel), in the place of one."""
        kernel, stride = self.kernel_size[axis - 1], self.stride[axis - 1]
        size = x.shape[axis]
        count = (size - kernel) // stride + 1
        if stride == kernel:  # Windows that tile the input need no copy.
            if count * kernel < size:
                x = x[(*(slice(None),) * axis, slice(count * kernel))]
            return _native.unflatten(x, axis, (count, kernel))
        return mx.take(x, stride * mx.arange(count)[:, None] + mx.arange(kernel), axis)


class _MaxPool(_Pool):
    def __call__(self, x: mx.array) -> mx.array:
        lowest: float = False if x.dtype is mx.bool_ else -math.inf
        if x.dtype.kind in "iu":
            lowest = mx.iinfo(x.dtype).min
        x = self._pad(x, lowest)
        for axis in range(self._axes, 0, -1):
            x = self._windows(x, axis)
        # One reduction, so that ties anywhere in a window share the gradient equally.
        return mx.max(x, tuple(range(2, x.ndim - 1, 2)))


class _AvgPool(_Pool):
    def __call__(self, x: mx.array) -> mx.array:
        y = self._pad(widen(x) if x.dtype.kind in "fc" else x.astype(mx.float32), 0)
        for axis in range(1, self._axes + 1):
            y = mx.sum(self._windows(y, axis), axis + 1)
        return narrow(y / math.prod(self.kernel_size), x.dtype)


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
