"""Transposed convolutions, which undo the change of size that a convolution makes.

`weight` is (out_channels, *kernel_size, in_channels). `output_padding` lengthens one end of each
axis, to pick among the sizes that a strided convolution would shrink to the same one.
"""

import lazulite.core as mx
from lazulite.nn._checks import Sizes
from lazulite.nn.layers.convolution import _Convolution


class _TransposedConvolution(_Convolution):
    def _extra_repr(self) -> str:
        return self._describe("output_padding")


class ConvTranspose1d(_TransposedConvolution):
    """A transposed convolution of (batch, length, channels)."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        stride: int = 1,
        padding: int = 0,
        dilation: int = 1,
        output_padding: int = 0,
        bias: bool = True,
    ) -> None:
        super().__init__(
            1, in_channels, out_channels, kernel_size, stride, padding, dilation, 1, bias
        )
        self.output_padding = self._sizes("output_padding", output_padding, 0)

    def __call__(self, x: mx.array) -> mx.array:
        y = mx.conv_transpose1d(
            x, self.weight, self.stride, self.padding, self.dilation, self.output_padding
        )
        return self._add_bias(y)


class ConvTranspose2d(_TransposedConvolution):
    """A transposed convolution of (batch, height, width, channels)."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        output_padding: Sizes = 0,
        bias: bool = True,
    ) -> None:
        super().__init__(
            2, in_channels, out_channels, kernel_size, stride, padding, dilation, 1, bias
        )
        self.output_padding = self._sizes("output_padding", output_padding, 0)

    def __call__(self, x: mx.array) -> mx.array:
        y = mx.conv_transpose2d(
            x, self.weight, self.stride, self.padding, self.dilation, self.output_padding
        )
        return self._add_bias(y)


class ConvTranspose3d(_TransposedConvolution):
    """A transposed convolution of (batch, depth, height, width, channels)."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        output_padding: Sizes = 0,
        bias: bool = True,
    ) -> None:
        super().__init__(
            3, in_channels, out_channels, kernel_size, stride, padding, dilation, 1, bias
        )
        self.output_padding = self._sizes("output_padding", output_padding, 0)

    def __call__(self, x: mx.array) -> mx.array:
        y = mx.conv_transpose3d(
            x, self.weight, self.stride, self.padding, self.dilation, self.output_padding
        )
        return self._add_bias(y)
