"""A quantized matrix as one value."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from lazulite import _native
from lazulite._native import Dtype, array
from lazulite.core.ops.block_types import BlockType
from lazulite.core.ops.packing import expand

__all__ = ["Blocks", "Quantized"]


@dataclass(frozen=True, eq=False)
class Quantized:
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
        """The shape of the matrix that it stands for."""
        return (*self.scales.shape[:-1], self.scales.shape[-1] * self.group_size)

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes of the codes, the scales and the biases."""
        return sum(part.nbytes for part in self.parts)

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
        """What matrices must share for their parts to be joined."""
        return self.group_size, self.bits

    def with_parts(self, parts: Iterable[array]) -> "Quantized":
        """Another matrix in the same layout."""
        weight, scales, biases = parts
        return Quantized(weight, scales, biases, self.group_size, self.bits)

    def __getitem__(self, rows: slice | array) -> "Quantized":
        return self.with_parts(part[rows] for part in self.parts)

    def dense(self, dtype: Dtype = _native.float32) -> array:
        """The values, computed in float32 and then rounded to `dtype`."""
        return expand(*self.parts, self.group_size, self.bits).astype(dtype)


@dataclass(frozen=True, eq=False)
class Blocks:
    """A matrix in one of GGUF's types. `data` is uint8, with the blocks of each row as stored.

    If its rows were reordered for RoPE, `in_file` is the matrix before that, which costs no copy.
    """

    data: array
    layout: BlockType
    in_file: "Blocks | None" = field(default=None, repr=False)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the matrix that it stands for."""
        return (*self.data.shape[:-1], self.layout.columns(self.data.shape[-1]))

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes of the blocks."""
        return self.data.nbytes

    @property
    def parts(self) -> tuple[array]:
        """The blocks alone."""
        return (self.data,)

    def with_parts(self, parts: Iterable[array]) -> "Blocks":
        """Another matrix of the same type."""
        (data,) = parts
        return Blocks(data, self.layout)

    def __getitem__(self, rows: slice | array) -> "Blocks":
        return Blocks(self.data[rows], self.layout)

    def dense(self, dtype: Dtype = _native.float32) -> array:
        """The values, computed in float32 and then rounded to `dtype`."""
        return self.layout.decode(self.parts).astype(dtype)
