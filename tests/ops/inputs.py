"""Stand-ins for a case's arrays, the values that fill them, and their layouts in memory."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ops.dtypes import EXACT, FLOATS, FORMATS, INTEGERS, largest, rounded

# A fill is a function of (rng, shape, dtype). Its `whole_axes`, if it has any, are the trailing
# axes whose values belong together, as those of a triangular matrix do.


def between(low, high):
    def fill(rng, shape, dtype):
        if dtype == "bool_":
            return rng.random(shape) < 0.5 if low <= 0 else np.ones(shape, bool)
        if dtype in INTEGERS:
            least = max(int(np.ceil(low)), np.iinfo(dtype).min)
            return rng.integers(least, int(high), shape, endpoint=True)
        values = rng.uniform(low, high, shape)
        return values + 1j * rng.uniform(low, high, shape) if dtype == "complex64" else values

    return fill


ordinary = between(-4, 4)


def nonzero(rng, shape, dtype):
    signs = 1 if dtype[0] == "u" or dtype == "bool_" else rng.choice([-1, 1], shape)
    return between(0.5, 4)(rng, shape, dtype) * signs


def tied(rng, shape, dtype):
    return np.round(between(-2, 2)(rng, shape, dtype) * 1)


def special_values(dtype):
    if dtype == "bool_":
        return np.array([False, True])
    if dtype in INTEGERS:
        info = np.iinfo(dtype)
        values = {0, 1, 2, 3, 7, info.bits - 1, info.bits, info.max // 2 + 1, info.max}
        values |= {-1, -2, -7, info.min + 1, info.min} if info.min else {info.max - 1}
        return np.array(sorted(values), dtype)
    bits, bottom, _ = FORMATS[dtype]
    tiny = [2.0 ** (bottom - bits), 2.0 ** (bottom - 1), 2.0**bottom, 1e-20, 1e-5]
    near_one = [0.5, 1 - 2.0 ** -(bits + 1), 1, 1 + 2.0**-bits, 1.5, np.pi / 2, 2, 2.5, 3, np.pi]
    huge = [10, 20, 88.5, 89, 100, 709.5, 1e4, 2.0**bits + 1, 1e10, 1e22, largest(dtype), np.inf]
    sizes = np.unique(rounded([0, *tiny, *near_one, *huge], dtype).real)
    return np.concatenate([sizes, -sizes, [np.nan]])


def special(rng, shape, dtype):
    """Every special value in turn; 64 elements hold them all."""
    return np.resize(special_values(dtype), shape)


def sprinkled(*odd, fill=ordinary):
    """A few of the `odd` values among others; for exact types, the extremes."""

    def sprinkle(rng, shape, dtype):
        values = np.array(rounded(fill(rng, shape, dtype), dtype))
        choices = special_values(dtype)[[0, -1]] if dtype in EXACT else odd
        count = max(1, int(values.size**0.5 / 2))
        values.flat[rng.integers(0, values.size, count)] = np.resize(choices, count)
        return values

    return sprinkle


def whole_axes(count):
    def mark(fill):
        fill.whole_axes = count
        return fill

    return mark


# At a corner or a tie a derivative is a matter of convention, so the next two avoid them.


def off_corners(rng, shape, dtype):
    """No multiple of one half, which is where activations bend."""
    values = rounded(between(-8, 8)(rng, shape, dtype), dtype)
    return np.where(values % 0.5 == 0, values + 0.125, values)


_EIGHT_BITS = np.outer(2.0 ** np.arange(-11, -4), np.arange(129, 256)).ravel()
_GRID = np.array([sign * x for x in _EIGHT_BITS if x % 0.5 for sign in (1, -1)])


def distinct(part=0, of=1):
    """Floats that differ in every dtype, from each other and from those of another `part`."""

    @whole_axes(64)  # A broadcast layout would repeat them.
    def fill(rng, shape, dtype):
        if dtype not in FLOATS:
            return ordinary(rng, shape, dtype)
        return rng.choice(np.sort(_GRID)[part::of], shape, replace=False)

    return fill


@dataclass(frozen=True, eq=False, repr=False)
class Input:
    shape: tuple
    dtype: str | None  # None follows the dtype under test
    fill: Callable | None  # None follows the row
    operand: bool  # whether it takes part in promotion and has a derivative

    def __repr__(self):
        return f"{self.dtype or 'X'}{list(self.shape)}"


@dataclass(frozen=True)
class Scalar:
    """A Python scalar that takes part in promotion."""

    value: object


@dataclass(frozen=True)
class Type:
    """A dtype as an argument; None is the one under test."""

    name: str | None = None


def X(*shape, dtype=None, fill=None):
    return Input(shape, dtype, fill, operand=True)


def Index(size, *shape, dtype="int32"):
    """Indices into an axis of `size`, with repeats and, if the dtype has them, negative ones."""
    return Input(shape, dtype, between(-size, size - 1), operand=False)


def Place(size, *shape):
    """Indices from zero, with repeats."""
    return Index(size, *shape, dtype="uint32")


def Mask(*shape):
    return Input(shape, "bool_", ordinary, operand=False)


def Given(values, dtype="int32"):
    values = np.array(values)
    fill = whole_axes(values.ndim)(lambda rng, shape, dtype: np.broadcast_to(values, shape))
    return Input(values.shape, dtype, fill, operand=False)


LAYOUTS = ("contiguous", "strided", "reversed", "transposed", "padded", "broadcast")


def draw(spec, fill, dtype, layout, rng):
    """Values for `spec`, which repeat along an axis if they are to be broadcast."""
    values = rounded(fill(rng, spec.shape, dtype), dtype)
    free_axes = values.ndim - getattr(fill, "whole_axes", 0)
    if layout == "broadcast" and free_axes > 0 and values.size:
        return np.broadcast_to(values.take([0], rng.integers(free_axes)), values.shape)
    return values


def to_array(mx, values, dtype, layout="contiguous"):
    """An evaluated array of the library `mx` that holds `values` in that layout."""
    stored, view = _lay_out(mx, np.asarray(values), layout)
    stored = np.array(stored, "float32" if dtype == "bfloat16" else dtype, order="C")
    array = view(mx.array(stored, dtype=getattr(mx, dtype)))
    mx.eval(array)
    return array


def _lay_out(mx, values, layout):
    if layout == "contiguous" or values.ndim == 0:
        return values, lambda a: a
    if layout == "transposed":
        return values.T, lambda a: a.T
    if layout == "broadcast":
        stored = values[tuple(slice(None) if step else slice(1) for step in values.strides)]
        return stored, lambda a: mx.broadcast_to(a, values.shape)
    if layout == "reversed":
        return np.flip(values), lambda a: a[(slice(None, None, -1),) * values.ndim]
    *outer, size = values.shape
    step = 2 if layout == "strided" else 1
    where = (..., slice(1, 1 + size * step, step))
    # A kernel that reads between the elements finds something that shows.
    stored = np.full((*outer, size * step + 3), np.nan if values.dtype.kind in "fc" else 99)
    stored = stored.astype(values.dtype)
    stored[where] = values
    return stored, lambda a: a[where]


def to_numpy(mx, array, dtype):
    """The values of an array of `dtype`; inexact ones in double precision."""
    values = np.array(array.astype(mx.float32) if dtype == "bfloat16" else array)
    return values if dtype in EXACT else values.astype(np.result_type(values, np.float64))
