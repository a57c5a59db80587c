"""Quantized matrices in layouts that are neither MLX's nor GGUF's, and stacks of any layout."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import lazulite.core as mx
from lazulite.core.io.quantized import Minifloats, Packed
from lazulite.core.ops.packing import FP8, Layout

MXFP4, MXFP8, NVFP4 = (Layout.read("", None, None, mode) for mode in ("mxfp4", "mxfp8", "nvfp4"))
_MANTISSA_BITS = 23
_EXPONENT_OF_ONE = 127


@dataclass(frozen=True, eq=False)
class Float8(Packed):
    """E4M3 `codes` times float32 `scales`, of which each serves `width` columns of one row.

    The rows of scales are known to be the same in runs of `height`.
    """

    codes: mx.array
    scales: mx.array
    width: int
    height: int = 1

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def type_name(self) -> str:
        return "fp8"

    @property
    def layout(self) -> int:
        """The width."""
        return self.width

    @property
    def parts(self) -> tuple[mx.array, mx.array]:
        """The codes and the scales."""
        return self.codes, self.scales

    def with_parts(self, parts: Iterable[mx.array]) -> Self:
        codes, scales = parts
        return type(self)(codes, scales, self.width)

    def dense(self, dtype: mx.Dtype = mx.float32) -> mx.array:
        if self.shape[-1] % self.width:
            scales = self._by_column(self.scales)
            return (mx.from_fp8(self.codes, mx.float32) * scales).astype(dtype)
        # In this shape all steps fuse, and no float32 matrix is ever held.
        groups = mx.from_fp8(mx.unflatten(self.codes, -1, (-1, self.width)), mx.float32)
        return (groups * self.scales[..., None]).astype(dtype).flatten(-2)

    def transposed(self) -> "Float8":
        """The matrix with its rows as columns."""
        parts = self.codes, self._by_column(self.scales[..., :: self.height, :])
        codes, scales = (mx.contiguous(part.swapaxes(-1, -2)) for part in parts)
        return Float8(codes, scales, self.height, self.width)

    def multipliable(self) -> "Minifloats | Float8 | None":
        """mxfp8 holds scales that are powers of two. A row's only scale can follow the product."""
        groups, spare = divmod(self.shape[-1], MXFP8.group_size)
        is_by_row = self.scales.shape[-1] == 1
        if spare or not (is_by_row or self.width % MXFP8.group_size == 0):
            return None
        words = mx.view(mx.contiguous(self.codes), mx.uint32)
        exponents = mx.view(self.scales, mx.uint32) >> _MANTISSA_BITS
        if ((from_exponents(exponents) == self.scales) & (exponents > 0)).all():
            repeats = self.width // MXFP8.group_size
            scales = mx.repeat(exponents.astype(mx.uint8), repeats, -1)[..., :groups]
            return Minifloats(words, mx.contiguous(scales), MXFP8)
        if not is_by_row:
            return (
                self if self.width == FP8.group_size and not self.shape[-1] % self.width else None
            )
        ones = mx.full((*self.shape[:-1], groups), _EXPONENT_OF_ONE, mx.uint8)
        return Minifloats(words, mx.contiguous(ones), MXFP8, self.scales)

    def _by_column(self, scales: mx.array) -> mx.array:
        return mx.repeat(scales, self.width, -1)[..., : self.shape[-1]]


@dataclass(frozen=True, eq=False)
class Reordered(Packed):
    """A matrix whose groups are scattered along its rows, as GPTQ's act-order leaves them.

    Column i of `matrix` is its column `order[i]`. In a stack, each matrix may have an order.
    """

    matrix: Packed
    order: mx.array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrix.shape

    @property
    def type_name(self) -> str:
        return self.matrix.type_name

    @property
    def layout(self) -> Hashable:
        """That of the `matrix`."""
        return self.matrix.layout

    @property
    def parts(self) -> tuple[mx.array, ...]:
        """Those of the `matrix`. All rows share the `order`."""
        return self.matrix.parts

    def with_parts(self, parts: Iterable[mx.array]) -> Self:
        return replace(self, matrix=self.matrix.with_parts(parts))

    def __getitem__(self, rows: slice | mx.array) -> Self:
        order = self.order[rows] if self.order.ndim > 1 else self.order
        return replace(self, matrix=self.matrix[rows], order=order)

    def dense(self, dtype: mx.Dtype = mx.float32) -> mx.array:
        values, places = self.matrix.dense(dtype), mx.argsort(self.order, -1)
        if places.ndim == 1:
            return values[..., places]
        return mx.take_along_axis(values, places[:, None], -1)

    def multipliable(self) -> Self | None:
        return self if self.matrix.multipliable() else None


def from_exponents(codes: mx.array) -> mx.array:
    """The powers of two that E8M0 `codes` stand for, in float32. The least is taken as zero."""
    return mx.view(codes.astype(mx.uint32) % 256 << _MANTISSA_BITS, mx.float32)


def transposed(tensor: mx.array | Packed) -> mx.array | Packed:
    """A matrix or a stack that is stored as (inputs, outputs), with a row for each output.

    Codes that are packed in groups are read so already, whatever the layer that they came from.
    """
    if isinstance(tensor, Float8):
        return tensor.transposed()
    if isinstance(tensor, Packed) or tensor.ndim < 2:
        return tensor
    return mx.contiguous(tensor.swapaxes(-1, -2))


def stacked(tensors: Sequence[mx.array | Packed]) -> mx.array | Packed | None:
    """The tensors along a new first axis, lazily, if they are alike in shape and in layout."""
    if len({_storage(tensor) for tensor in tensors}) > 1:
        return None
    matrices = [tensor for tensor in tensors if isinstance(tensor, Packed)]
    if not matrices:
        return mx.stack([tensor for tensor in tensors if isinstance(tensor, mx.array)])
    parts = (mx.stack(part) for part in zip(*(m.parts for m in matrices), strict=True))
    first = next((matrix for matrix in matrices if isinstance(matrix, Reordered)), matrices[0])
    stack = first.with_parts(parts)
    if not isinstance(stack, Reordered):
        return stack
    # An expert that calibration never reached keeps its columns in place.
    in_place = mx.arange(stack.shape[-1])
    orders = [matrix.order if isinstance(matrix, Reordered) else in_place for matrix in matrices]
    return replace(stack, order=mx.stack(orders))


def _storage(tensor: mx.array | Packed) -> tuple[Hashable, ...]:
    if isinstance(tensor, mx.array):
        return (tensor.shape,)
    return tensor.shape, tensor.layout, len(tensor.parts)
