"""Convolutions of (batch, *space, channels).

`weight` is (out_channels, *kernel_size, in_channels / groups). It starts uniform within
1 / sqrt(inputs to one output) of zero, and `bias` starts at zero.
"""

import math
from typing import Any

import lazulite.core as mx
from lazulite.nn._checks import Sizes, per_axis, require_positive
from lazulite.nn.layers.base import Module


class _Convolution(Module):
    weight: mx.array
    bias: mx.array

    def __init__(
        self,
        axes: int,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes,
        padding: Sizes,
        dilation: Sizes,
        groups: int,
        bias: bool,
    ) -> None:
        super().__init__()
        require_positive(self, in_channels=in_channels, groups=groups)
        if in_channels % groups or out_channels % groups:
            raise ValueError(
                f"[{type(self).__name__}] The {in_channels} input and {out_channels} output "
                f"channels must both be divisible by the number of groups, {groups}."
            )
        filter_shape = (*per_axis(self, "kernel_size", kernel_size, axes, 1), in_channels // groups)
        bound = math.sqrt(1 / math.prod(filter_shape))
        self.weight = mx.random.uniform(-bound, bound, (out_channels, *filter_shape))
        if bias:
            self.bias = mx.zeros((out_channels,))
        self.stride = self._sizes("stride", stride, 1)
        self.padding = self._sizes("padding", padding, 0)
        self.dilation: Any = dilation
        self._sizes("dilation", dilation, 1)
        self.groups = groups

    def _sizes(self, name: str, value: Sizes, least: int) -> Any:
        """An int for one spatial axis, and a tuple for more."""
        sizes = per_axis(self, name, value, self.weight.ndim - 2, least)
        return sizes[0] if len(sizes) == 1 else sizes

    def _describe(self, *extras: str) -> str:
        out_channels, *kernel_size, group_channels = self.weight.shape
        settings = (
            f"{group_channels * self.groups}, {out_channels}",
            f"kernel_size={self._sizes('kernel_size', kernel_size, 0)}",
            *(f"{key}={getattr(self, key)}" for key in ("stride", "padding", "dilation", *extras)),
            f"bias={'bias' in self}",
        )
        return ", ".join(settings)

    def _add_bias(self, y: mx.array) -> mx.array:
        return y + self.bias if "bias" in self else y


class Conv1d(_Convolution):
    """A convolution of (batch, length, channels), padded with zeros on both sides."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        stride: int = 1,
        padding: int = 0,
        dilation: int = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        super().__init__(
            1, in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias
        )

    def _extra_repr(self) -> str:
        return self._describe("groups")

    def __call__(self, x: mx.array) -> mx.array:
        y = mx.conv1d(x, self.weight, self.stride, self.padding, self.dilation, self.groups)
        return self._add_bias(y)


class Conv2d(_Convolution):
    """A convolution of (batch, height, width, channels), padded with zeros on both sides."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        super().__init__(
            2, in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias
        )

    def _extra_repr(self) -> str:
        return self._describe("groups")

    def __call__(self, x: mx.array) -> mx.array:
        y = mx.conv2d(x, self.weight, self.stride, self.padding, self.dilation, self.groups)
        return self._add_bias(y)


class Conv3d(_Convolution):
    """A convolution of (batch, depth, height, width, channels), padded with zeros on both sides."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        bias: bool = True,
    ) -> None:
        super().__init__(
            3, in_channels, out_channels, kernel_size, stride, padding, dilation, 1, bias
        )

    def _extra_repr(self) -> str:
        return self._describe()

    def __call__(self, x: mx.array) -> mx.array:
        y = mx.conv3d(x, self.weight, self.stride, self.padding, self.dilation, self.groups)
        return self._add_bias(y)
