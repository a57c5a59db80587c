"""Constants, and the elementwise ops that are composites of the native ones."""

import math
from math import e, inf, nan, pi
from operator import index

from lazulite import _native
from lazulite._native import array, as_array, bool_, float64, int64, uint64
from lazulite.core._dtypes import finfo
from lazulite.core.kit.arguments import as_arrays, as_dtype, new_handle
from lazulite.core.kit.op import ScalarOrArray, StreamOrDevice, op
from lazulite.core.kit.precision import accumulation_dtype, inexact_dtype
from lazulite.core.ops.elementwise import abs, isfinite, isnan, maximum, minimum, rint

__all__ = [
    "allclose",
    "array_equal",
    "clip",
    "degrees",
    "divmod",
    "e",
    "euler_gamma",
    "inf",
    "isclose",
    "isneginf",
    "isposinf",
    "logical_xor",
    "nan",
    "nan_to_num",
    "newaxis",
    "pi",
    "positive",
    "radians",
    "reciprocal",
    "round",
]

euler_gamma = 0.5772156649015329
newaxis = None

_where = _native.elementwise_ops["where"]


@op
def positive(a: array, /, *, stream: StreamOrDevice = None) -> array:
    """`+a`: the same elements."""
    return new_handle(as_array(a))


@op
def reciprocal(a: array, /, *, stream: StreamOrDevice = None) -> array:
    """`1 / a`, elementwise."""
    return 1 / as_array(a)


def _scaled(a: array, factor: float) -> array:
    # In a half type the factor itself would lose digits.
    product = _native.cast(a, accumulation_dtype(a.dtype)) * factor
    return _native.cast(product, inexact_dtype(a.dtype))


@op
def degrees(a: ScalarOrArray, /, *, stream: StreamOrDevice = None) -> array:
    """Angles in radians converted to degrees."""
    return _scaled(as_array(a), 180 / pi)


@op
def radians(a: ScalarOrArray, /, *, stream: StreamOrDevice = None) -> array:
    """Angles in degrees converted to radians."""
    return _scaled(as_array(a), pi / 180)


@op
def divmod(a: ScalarOrArray, b: ScalarOrArray, *, stream: StreamOrDevice = None) -> list[array]:
    """`a // b` and `a % b`, elementwise."""
    a, b = as_arrays(a, b)
    if "c" in (a.dtype.kind, b.dtype.kind):
        raise ValueError("[divmod] Expected real numbers, but received complex64.")
    return [a // b, a % b]


@op
def logical_xor(a: ScalarOrArray, b: ScalarOrArray, /, *, stream: StreamOrDevice = None) -> array:
    """Whether exactly one of `a` and `b` is nonzero, elementwise."""
    return as_dtype(a, bool_) != as_dtype(b, bool_)


@op
def clip(
    a: array,
    /,
    a_min: ScalarOrArray | None,
    a_max: ScalarOrArray | None,
    *,
    stream: StreamOrDevice = None,
) -> array:
    """`a` limited to the range from `a_min` to `a_max`, of which one may be None."""
    if a_min is None and a_max is None:
        raise ValueError("[clip] Expected at least one limit, but both are None.")
    if a_min is not None:
        a = maximum(a, a_min)
    return a if a_max is None else minimum(a, a_max)


def _round_integers(a: array, unit: int) -> array:
    wide = _native.cast(a, uint64 if a.dtype is uint64 else int64)
    if unit >= 2**63:
        return wide * 0
    quotient, rest = wide // unit, wide % unit
    goes_up = (rest > unit // 2) | ((rest == unit // 2) & (quotient % 2 == 1))
    return (quotient + goes_up) * unit


def _round_fractions(a: array, decimals: int) -> array:
    a = _native.cast(a, accumulation_dtype(a.dtype))
    if decimals < -math.log10(finfo(a).max):
        return _where(isfinite(a), a * 0, a)
    if decimals < 0:
        return rint(a / 10.0**-decimals) * 10.0**-decimals
    scale = 10.0**decimals if decimals <= 308 else inf
    scaled = a * scale
    # A number that overflows when scaled has no digits that far down.
    return _where(isfinite(scaled), rint(scaled) / scale, a)


@op
def round(a: array, /, decimals: int = 0, *, stream: StreamOrDevice = None) -> array:
    """`a` rounded to `decimals` places, which may be negative. Ties go to the even neighbour."""
    a, decimals = as_array(a), index(decimals)
    if a.dtype.kind in "fc":
        rounded = _round_fractions(a, decimals) if decimals else rint(a)
    else:
        rounded = _round_integers(a, 10 ** min(-decimals, 20)) if decimals < 0 else a
    return _native.cast(rounded, a.dtype)


@op
def isposinf(a: array, *, stream: StreamOrDevice = None) -> array:
    """Whether each element is positive infinity."""
    return as_array(a) == inf


@op
def isneginf(a: array, *, stream: StreamOrDevice = None) -> array:
    """Whether each element is negative infinity."""
    return as_array(a) == -inf


@op
def nan_to_num(
    a: ScalarOrArray,
    nan: float = 0,
    posinf: float | None = None,
    neginf: float | None = None,
    *,
    stream: StreamOrDevice = None,
) -> array:
    """`a` with NaN and the infinities replaced, the latter by default with the dtype's limits."""
    a = as_array(a)
    if a.dtype.kind == "c":
        raise ValueError("[nan_to_num] Expected real numbers, but received complex64.")
    if a.dtype.kind != "f":
        return new_handle(a)
    largest = finfo(a).max
    result = _where(isnan(a), float(nan), a)
    result = _where(a == inf, largest if posinf is None else float(posinf), result)
    return _where(a == -inf, -largest if neginf is None else float(neginf), result)


@op
def isclose(
    a: array,
    b: array,
    /,
    rtol: float = 1e-5,
    atol: float = 1e-8,
    *,
    equal_nan: bool = False,
    stream: StreamOrDevice = None,
) -> array:
    """Whether `|a - b| <= atol + rtol * |b|`, elementwise. Infinities are close if equal."""
    a, b = as_arrays(a, b)
    dtype = _native.promote_types(a.dtype, b.dtype)
    dtype = accumulation_dtype(dtype) if dtype.kind in "fc" else float64
    a, b = _native.cast(a, dtype), _native.cast(b, dtype)
    close = (a == b) | ((abs(a - b) <= atol + rtol * abs(b)) & isfinite(a) & isfinite(b))
    return close | (isnan(a) & isnan(b)) if equal_nan else close


@op
def allclose(
    a: array,
    b: array,
    /,
    rtol: float = 1e-5,
    atol: float = 1e-8,
    *,
    equal_nan: bool = False,
    stream: StreamOrDevice = None,
) -> array:
    """Whether `isclose` holds everywhere."""
    return _native.reduce("all", isclose(a, b, rtol, atol, equal_nan=equal_nan), None, False)


@op
def array_equal(
    a: ScalarOrArray, b: ScalarOrArray, *, equal_nan: bool = False, stream: StreamOrDevice = None
) -> array:
    """Whether the shapes and all the elements are equal; the dtypes may differ."""
    a, b = as_arrays(a, b)
    if a.shape != b.shape:
        return array(False)
    equal = (a == b) | (isnan(a) & isnan(b)) if equal_nan else a == b
    return _native.reduce("all", equal, None, False)
