"""Pooling of (batch, *space, channels). `stride` is `kernel_size` unless it is given."""

import math
from typing import ClassVar

import lazulite.core as mx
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

    @property
    def _window_axes(self) -> tuple[int, ...]:
        return tuple(range(2, 2 * self._axes + 1, 2))

    def _windows(self, x: mx.array, fill: float) -> mx.array:
        """A view of shape (batch, windows, kernel, ..., windows, kernel, channels)."""
        name = type(self).__name__
        if x.ndim != self._axes + 2:
            raise ValueError(
                f"[{name}] The input must have {self._axes + 2} dimensions, "
                f"(batch, ..., channels), but has shape {x.shape}."
            )
        if any(self.padding):
            x = mx.pad(x, [(0, 0), *((p, p) for p in self.padding), (0, 0)], constant_values=fill)
        batch, *space, channels = x.shape

        shape, strides, covered = [batch], [math.prod(x.shape[1:])], [slice(None)]
        for axis, (size, kernel, stride) in enumerate(
            zip(space, self.kernel_size, self.stride, strict=True), start=1
        ):
            if kernel > size:
                raise ValueError(
                    f"[{name}] The window {self.kernel_size} is larger than the padded input, "
                    f"{tuple(space)}."
                )
            count = (size - kernel) // stride + 1
            step = math.prod(x.shape[axis + 1 :])
            shape += [count, kernel]
            strides += [step * stride, step]
            covered.append(slice(count * kernel))
        # Windows that tile the input are a reshape, whose gradient needs no scatter.
        if self.stride == self.kernel_size:
            return x[tuple(covered)].reshape(*shape, channels)
        return mx.as_strided(x, (*shape, channels), (*strides, 1))


class _MaxPool(_Pool):
    def __call__(self, x: mx.array) -> mx.array:
        if mx.issubdtype(x.dtype, mx.integer):
            lowest: float = mx.iinfo(x.dtype).min
        else:
            lowest = False if x.dtype == mx.bool_ else -math.inf
        return mx.max(self._windows(x, lowest), self._window_axes)


class _AvgPool(_Pool):
    def __call__(self, x: mx.array) -> mx.array:
        return mx.mean(self._windows(x, 0), self._window_axes)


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
