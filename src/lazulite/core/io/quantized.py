"""A quantized matrix as one value."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

from lazulite import _native
from lazulite._native import Dtype, array
from lazulite.core.ops.block_types import BlockType
from lazulite.core.ops.packing import BITS, GROUP_SIZES, Layout, expand

__all__ = ["Blocks", "Minifloats", "Packed", "Quantized", "expanded"]


class Packed(ABC):
    """A quantized matrix, or a stack of them. Each of its `parts` has a row for each of its own."""

    if TYPE_CHECKING:

        @property
        def layout(self) -> Hashable:
            """What matrices must share for their parts to be joined."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The shape of the matrix that it stands for."""

    @property
    @abstractmethod
    def type_name(self) -> str:
        """A short name for its layout, such as "q4/64" for 4 bits in groups of 64."""

    @property
    @abstractmethod
    def parts(self) -> tuple[array, ...]:
        """The arrays that hold it."""

    @abstractmethod
    def with_parts(self, parts: Iterable[array]) -> Self:
        """Another matrix in the same layout."""

    @abstractmethod
    def dense(self, dtype: Dtype = _native.float32) -> array:
        """The values, computed in float32 and then rounded to `dtype`."""

    def multipliable(self) -> "Packed | None":
        """The same values in a layout that the kernels multiply by, if one holds them."""
        return self

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes of its parts."""
        return sum(part.nbytes for part in self.parts)

    def __getitem__(self, rows: slice | array) -> Self:
        return self.with_parts(part[rows] for part in self.parts)


def expanded(tensor: array | Packed, dtype: Dtype = _native.float32) -> array:
    """The values of a tensor, quantized or not, as `dtype`."""
    return tensor.astype(dtype) if isinstance(tensor, array) else tensor.dense(dtype)


@dataclass(frozen=True, eq=False)
class Quantized(Packed):
    """A matrix in MLX's affine layout: `code * scale + bias`, by groups along each row.

    `weight` holds the codes, of `bits` bits each, packed into uint32.
    """

    weight: array
    scales: array
    biases: array
    group_size: int
    bits: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.scales.shape[:-1], self.scales.shape[-1] * self.group_size)

    @property
    def type_name(self) -> str:
        return f"q{self.bits}/{self.group_size}"

    @property
    def parts(self) -> tuple[array, array, array]:
        """The weight, the scales and the biases."""
        return self.weight, self.scales, self.biases

    def named_parts(self, name: str) -> dict[str, array]:
        """The parts under the names that MLX gives them, for a matrix called `name`."""
        layer = name.removesuffix(".weight")
        return {name: self.weight, f"{layer}.scales": self.scales, f"{layer}.biases": self.biases}

    @property
    def layout(self) -> tuple[int, int]:
        """The group size and the bits."""
        return self.group_size, self.bits

    def with_parts(self, parts: Iterable[array]) -> Self:
        weight, scales, biases = parts
        return type(self)(weight, scales, biases, self.group_size, self.bits)

    def dense(self, dtype: Dtype = _native.float32) -> array:
        return expand(*self.parts, self.group_size, self.bits).astype(dtype)

    def multipliable(self) -> Self | None:
        return self if self.group_size in GROUP_SIZES and self.bits in BITS else None


@dataclass(frozen=True, eq=False)
class Minifloats(Packed):
    """A matrix in one of MLX's modes mxfp4, mxfp8 and nvfp4: `code * scale`, both small floats.

    If it has float32 `factors` (..., rows, 1), each row is multiplied by its own as well.
    """

    weight: array
    scales: array
    layout: Layout
    factors: array | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.weight.shape[:-1], self.layout.columns(self.weight.shape[-1]))

    @property
    def type_name(self) -> str:
        return self.layout.mode

    @property
    def parts(self) -> tuple[array, ...]:
        """The weight, the scales and any factors."""
        return self.weight, self.scales, *(() if self.factors is None else (self.factors,))

    def named_parts(self, name: str) -> dict[str, array]:
        """The parts of a matrix with no `factors`, under the names that MLX gives them."""
        assert self.factors is None
        return {name: self.weight, f"{name.removesuffix('.weight')}.scales": self.scales}

    def with_parts(self, parts: Iterable[array]) -> Self:
        weight, scales, *factors = parts
        return type(self)(weight, scales, self.layout, *factors)

    def dense(self, dtype: Dtype = _native.float32) -> array:
        values = self.layout.decode(self.parts)
        return (values if self.factors is None else values * self.factors).astype(dtype)


@dataclass(frozen=True, eq=False)
class Blocks(Packed):
    """A matrix in one of GGUF's types. `data` is uint8, with the blocks of each row as stored.

    If its rows were reordered for RoPE, `in_file` is the matrix before that, which costs no copy.
    """

    data: array
    layout: BlockType
    in_file: "Blocks | None" = field(default=None, repr=False)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.data.shape[:-1], self.layout.columns(self.data.shape[-1]))

    @property
    def type_name(self) -> str:
        return self.layout.mode

    @property
    def parts(self) -> tuple[array]:
        """The blocks alone."""
        return (self.data,)

    def with_parts(self, parts: Iterable[array]) -> Self:
        (data,) = parts
        return type(self)(data, self.layout)

    def dense(self, dtype: Dtype = _native.float32) -> array:
        return self.layout.decode(self.parts).astype(dtype)
