"""The Walsh-Hadamard transform, as products with a few small matrices."""

import functools

from lazulite import _native
from lazulite._native import array, as_array, float32
from lazulite.core.kit.op import StreamOrDevice, op
from lazulite.core.kit.precision import accumulation_dtype

__all__ = ["hadamard_transform"]

_Matrix = list[list[int]]

# The first rows of the four circulant blocks of Williamson's construction.
_WILLIAMSON = {20: "+---- +---- ++--+ +-++-", 28: "+------ ++----+ +-+--+- +--++--"}
_LARGEST_FACTOR = 64


def _circulant(first_row: str) -> _Matrix:
    row = ["-0+".index(sign) - 1 for sign in first_row]
    return [row[-shift:] + row[:-shift] for shift in range(len(row))]


def _joined(blocks: list[list[_Matrix]]) -> _Matrix:
    return [
        [entry for line in lines for entry in line]
        for row in blocks
        for lines in zip(*row, strict=True)
    ]


def _negated(block: _Matrix) -> _Matrix:
    return [[-entry for entry in row] for row in block]


def _entries(size: int) -> _Matrix:
    if size == 12:  # Paley's second construction, from a conference matrix of order 6
        conference = [[0, 1, 1, 1, 1, 1], *([1, *row] for row in _circulant("0+--+"))]
        blocks = {0: [[1, -1], [-1, -1]], 1: [[1, 1], [1, -1]], -1: [[-1, -1], [-1, 1]]}
        return _joined([[blocks[entry] for entry in row] for row in conference])
    if size in _WILLIAMSON:
        a, b, c, d = map(_circulant, _WILLIAMSON[size].split())
        nb, nc, nd = map(_negated, (b, c, d))
        return _joined([[a, b, c, d], [nb, a, nd, c], [nc, d, a, nb], [nd, nc, b, a]])
    return [[(-1) ** (i & j).bit_count() for j in range(size)] for i in range(size)]


@functools.cache
def _matrix(size: int) -> array:
    return array(_entries(size), float32)


def _factors(size: int) -> list[int]:
    """The sizes of the matrices whose Kronecker product is the transform's, innermost first."""
    odd = size // (size & -size) if size else 0
    last = 1 if odd == 1 else 4 * odd
    if last not in (1, 12, 20, 28) or size % last:
        raise ValueError(
            "[hadamard_transform] The last size must be 1, 12, 20 or 28 times a power of two, "
            f"not {size}."
        )
    factors, size = [], size // last
    while size > 1:
        factors.append(min(size, _LARGEST_FACTOR))
        size //= factors[-1]
    return factors if last == 1 else [*factors, last]


@op
def hadamard_transform(
    a: array, scale: float | None = None, *, stream: StreamOrDevice = None
) -> array:
    """`scale * H @ x` for each `x` along the last axis, whose size n is m * 2**k.

    m is 1, 12, 20 or 28. The default scale, `n ** -0.5`, makes the transform orthonormal.
    """
    a = as_array(a)
    dtype = a.dtype if a.dtype.kind in "fc" else float32
    shape = a.shape
    size = shape[-1] if shape else 1
    y, stride = _native.cast(a, accumulation_dtype(dtype)), 1
    for factor in _factors(size):
        count, matrix = a.size // (factor * stride), _matrix(factor)
        if stride == 1:
            y = _native.reshape(y, (count, factor)) @ matrix.T
        else:
            y = matrix @ _native.reshape(y, (count, factor, stride))
        stride *= factor
    y = _native.reshape(y, shape) * (size**-0.5 if scale is None else float(scale))
    return _native.cast(y, dtype)
