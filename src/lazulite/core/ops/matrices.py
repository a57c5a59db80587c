"""Diagonals and triangles."""

from operator import index
from typing import SupportsIndex

from lazulite import _native
from lazulite._native import Dtype, array, as_array, float32
from lazulite.core.kit.arguments import normalize_axis
from lazulite.core.kit.op import StreamOrDevice, op
from lazulite.core.kit.sizes import positions_along
from lazulite.core.ops.creation import arange, zeros

__all__ = ["diag", "diagonal", "eye", "identity", "trace", "tri", "tril", "triu"]

_where = _native.elementwise_ops["where"]


def _diagonal_numbers(name: str, n: SupportsIndex, m: SupportsIndex | None) -> array:
    """Column minus row, for each element of an n by m matrix."""
    rows, columns = index(n), index(n if m is None else m)
    if rows < 0 or columns < 0:
        raise ValueError(f"[{name}] Sizes cannot be negative, but received {rows} and {columns}.")
    return arange(columns) - arange(rows)[:, None]


@op
def eye(
    n: SupportsIndex,
    m: SupportsIndex | None = None,
    k: SupportsIndex = 0,
    dtype: Dtype | None = float32,
    *,
    stream: StreamOrDevice = None,
) -> array:
    """An n by m matrix of zeros, with ones on the diagonal `k` places above the main one."""
    return _native.cast(_diagonal_numbers("eye", n, m) == array(index(k)), dtype or float32)


@op
def identity(
    n: SupportsIndex, dtype: Dtype | None = float32, *, stream: StreamOrDevice = None
) -> array:
    """The n by n identity matrix."""
    return eye(n, dtype=dtype)


@op
def tri(
    n: SupportsIndex,
    m: SupportsIndex | None = None,
    k: SupportsIndex = 0,
    dtype: Dtype | None = None,
    *,
    stream: StreamOrDevice = None,
) -> array:
    """An n by m matrix with ones on and below diagonal `k`, and zeros above."""
    return _native.cast(_diagonal_numbers("tri", n, m) <= array(index(k)), dtype or float32)


def _diagonal_numbers_of(name: str, x: array) -> array:
    if x.ndim < 2:
        raise ValueError(f"[{name}] Expected two axes or more, but received the shape {x.shape}.")
    return positions_along(x, x.ndim - 1) - positions_along(x, x.ndim - 2)


@op
def tril(x: array, k: SupportsIndex = 0, *, stream: StreamOrDevice = None) -> array:
    """`x` with zeros above diagonal `k` of its last two axes."""
    x = as_array(x)
    return _where(_diagonal_numbers_of("tril", x) <= array(index(k)), x, array(0, x.dtype))


@op
def triu(x: array, k: SupportsIndex = 0, *, stream: StreamOrDevice = None) -> array:
    """`x` with zeros below diagonal `k` of its last two axes."""
    x = as_array(x)
    return _where(_diagonal_numbers_of("triu", x) >= array(index(k)), x, array(0, x.dtype))


def _diagonal_indices(offset: int, length: int) -> list[array]:
    return [arange(start, start + length) for start in (max(-offset, 0), max(offset, 0))]


def _diagonal(name: str, a: array, offset: int, axis1: int, axis2: int) -> array:
    if a.ndim < 2:
        raise ValueError(f"[{name}] Expected two axes or more, but received the shape {a.shape}.")
    axes = [normalize_axis(name, axis, a.ndim) for axis in (axis1, axis2)]
    if axes[0] == axes[1]:
        raise ValueError(f"[{name}] Expected two different axes, but got {axis1} and {axis2}.")
    rows, columns = (a.shape[axis] for axis in axes)
    length = max(min(rows + min(offset, 0), columns - max(offset, 0)), 0)
    return _native.gather(a, _diagonal_indices(offset, length), axes, a.ndim - 2)


@op
def diagonal(
    a: array, offset: int = 0, axis1: int = 0, axis2: int = 1, stream: StreamOrDevice = None
) -> array:
    """The diagonal of two axes, `offset` places above the main one, as the last axis."""
    return _diagonal("diagonal", as_array(a), index(offset), axis1, axis2)


@op
def diag(a: array, /, k: int = 0, *, stream: StreamOrDevice = None) -> array:
    """Diagonal `k` of a matrix; or, of a vector, the square matrix that has it there."""
    a, k = as_array(a), index(k)
    if a.ndim == 2:
        return _diagonal("diag", a, k, 0, 1)
    if a.ndim != 1:
        raise ValueError(f"[diag] Expected a vector or a matrix, but received the shape {a.shape}.")
    (length,) = a.shape
    matrix = zeros((length + abs(k),) * 2, a.dtype)
    return _native.scatter("scatter", matrix, a, _diagonal_indices(k, length), (0, 1), 0)


@op
def trace(
    a: array,
    /,
    offset: int = 0,
    axis1: int = 0,
    axis2: int = 1,
    dtype: Dtype | None = None,
    *,
    stream: StreamOrDevice = None,
) -> array:
    """The sum of a diagonal, whose elements are first converted to `dtype`."""
    elements = _diagonal("trace", as_array(a), index(offset), axis1, axis2)
    return _native.reduce("sum", _native.cast(elements, dtype or elements.dtype), -1, False)
