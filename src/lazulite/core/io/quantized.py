"""A quantized matrix as one value."""

import math
from dataclasses import dataclass

from lazulite import _native
from lazulite._native import Dtype, array
from lazulite.core.ops.packing import expand

__all__ = ["Quantized"]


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

    def __getitem__(self, rows: slice | array) -> "Quantized":
        weight, scales, biases = (part[rows] for part in self.parts)
        return Quantized(weight, scales, biases, self.group_size, self.bits)

    def dense(self, dtype: Dtype = _native.float32) -> array:
        """The values, computed in float32 and then rounded to `dtype`."""
        return expand(*self.parts, self.group_size, self.bits).astype(dtype)
