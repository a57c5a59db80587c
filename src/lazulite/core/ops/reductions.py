"""Reductions and statistics. `axis` is one axis, several, or None for all of them."""

import builtins
import math
from collections.abc import Sequence

from lazulite import _native
from lazulite._native import array, as_array, bool_, int64, peek_shape
from lazulite.core.kit.arguments import flatten_all, normalize_axes, slice_axis
from lazulite.core.kit.op import Axes, StreamOrDevice, op
from lazulite.core.kit.precision import accumulation_dtype, inexact_dtype
from lazulite.core.kit.sizes import count_elements
from lazulite.core.ops.elementwise import (
    exp,
    imag,
    isfinite,
    isnan,
    log,
    maximum,
    real,
    sqrt,
    square,
)
from lazulite.core.ops.shapes import merge_axes

__all__ = [
    "all",
    "any",
    "argmax",
    "argmin",
    "count_nonzero",
    "logsumexp",
    "max",
    "mean",
    "median",
    "min",
    "minmax",
    "prod",
    "softmax",
    "std",
    "sum",
    "var",
]

_where = _native.elementwise_ops["where"]


def _count(a: array, axes: Sequence[int], keepdims: bool) -> array:
    """The kernel counts in int32. What may not fit is halved, since a wide copy is too large."""
    sizes = peek_shape(a)
    if math.prod([sizes[axis] for axis in axes]) < 2**31:
        return _native.reduce("sum", _native.cast(a, bool_), axes, keepdims)
    axis = next(axis for axis in sorted(axes) if sizes[axis] > 1)
    half = a.shape[axis] // 2
    first, second = (
        _native.cast(_count(slice_axis(a, axis, part), axes, keepdims), int64)
        for part in (slice(half), slice(half, None))
    )
    return first + second


@op
def sum(
    a: array, /, axis: Axes = None, keepdims: bool = False, *, stream: StreamOrDevice = None
) -> array:
    """The sum over `axis`. Narrow integers give 32 bits, and booleans are counted."""
    a = as_array(a)
    if a.dtype is bool_:
        return _count(a, normalize_axes("sum", axis, a.ndim), keepdims)
    return _native.reduce("sum", a, axis, keepdims)


@op
def prod(
    a: array, /, axis: Axes = None, keepdims: bool = False, *, stream: StreamOrDevice = None
) -> array:
    """The product over `axis`. Booleans and narrow integers give 32 bits."""
    return _native.reduce("prod", as_array(a), axis, keepdims)


@op
def max(
    a: array, /, axis: Axes = None, keepdims: bool = False, *, stream: StreamOrDevice = None
) -> array:
    """The largest element over `axis`, or NaN if there is one."""
    return _native.reduce("max", as_array(a), axis, keepdims)


@op
def min(
    a: array, /, axis: Axes = None, keepdims: bool = False, *, stream: StreamOrDevice = None
) -> array:
    """The smallest element over `axis`, or NaN if there is one."""
    return _native.reduce("min", as_array(a), axis, keepdims)


@op
def all(
    a: array, /, axis: Axes = None, keepdims: bool = False, *, stream: StreamOrDevice = None
) -> array:
    """Whether every element over `axis` is nonzero."""
    return _native.reduce("all", as_array(a), axis, keepdims)


@op
def any(
    a: array, /, axis: Axes = None, keepdims: bool = False, *, stream: StreamOrDevice = None
) -> array:
    """Whether some element over `axis` is nonzero."""
    return _native.reduce("any", as_array(a), axis, keepdims)


@op
def minmax(
    a: array, /, axis: Axes = None, keepdims: bool = False, *, stream: StreamOrDevice = None
) -> tuple[array, array]:
    """The smallest and the largest element over `axis`."""
    return min(a, axis, keepdims), max(a, axis, keepdims)


@op
def count_nonzero(
    a: array, /, axis: Axes = None, *, keepdims: bool = False, stream: StreamOrDevice = None
) -> array:
    """How many elements over `axis` are nonzero: int32, or int64 among 2^31 or more."""
    a = as_array(a)
    return _count(a, normalize_axes("count_nonzero", axis, a.ndim), keepdims)


def _arg_reduce(name: str, a: array, axis: int | None, keepdims: bool) -> array:
    if axis is not None:
        return _native.arg_reduce(name, a, axis, keepdims)
    place = _native.arg_reduce(name, flatten_all(a), 0, False)
    return _native.reshape(place, (1,) * a.ndim) if keepdims else place


@op
def argmax(
    a: array, /, axis: int | None = None, keepdims: bool = False, *, stream: StreamOrDevice = None
) -> array:
    """The index of the first largest element or NaN, along `axis` or in the flattened array."""
    return _arg_reduce("argmax", as_array(a), axis, keepdims)


@op
def argmin(
    a: array, /, axis: int | None = None, keepdims: bool = False, *, stream: StreamOrDevice = None
) -> array:
    """The index of the first smallest element or NaN, along `axis` or in the flattened array."""
    return _arg_reduce("argmin", as_array(a), axis, keepdims)


def _widened(a: array) -> array:
    return _native.cast(a, accumulation_dtype(a.dtype))


@op
def mean(
    a: array, /, axis: Axes = None, keepdims: bool = False, *, stream: StreamOrDevice = None
) -> array:
    """The average over `axis`, accumulated in float32 or better."""
    a = as_array(a)
    axes = normalize_axes("mean", axis, a.ndim)
    average = _native.reduce("sum", _widened(a), axes, keepdims) / count_elements(a, axes)
    return _native.cast(average, inexact_dtype(a.dtype))


def _variance(name: str, a: array, axis: Axes, keepdims: bool, ddof: float) -> array:
    axes = normalize_axes(name, axis, a.ndim)
    a, count = _widened(a), count_elements(a, axes)
    centered = a - _native.reduce("sum", a, axes, True) / count
    if a.dtype.kind == "c":
        squares = square(real(centered)) + square(imag(centered))
    else:
        squares = square(centered)
    freedom = count - ddof
    divisor = maximum(freedom, 0) if isinstance(freedom, array) else builtins.max(freedom, 0)
    return _native.reduce("sum", squares, axes, keepdims) / divisor


def _narrowed(spread: array, a: array) -> array:
    return _native.cast(spread, a.dtype) if a.dtype.kind == "f" else spread


@op
def var(
    a: array,
    /,
    axis: Axes = None,
    keepdims: bool = False,
    ddof: int = 0,
    *,
    correction: int | None = None,
    stream: StreamOrDevice = None,
) -> array:
    """The variance over `axis`, with the divisor `n - ddof`. `correction` replaces `ddof`."""
    a, ddof = as_array(a), ddof if correction is None else correction
    return _narrowed(_variance("var", a, axis, keepdims, ddof), a)


@op
def std(
    a: array,
    /,
    axis: Axes = None,
    keepdims: bool = False,
    ddof: int = 0,
    *,
    correction: int | None = None,
    stream: StreamOrDevice = None,
) -> array:
    """The standard deviation over `axis`: the square root of `var`."""
    a, ddof = as_array(a), ddof if correction is None else correction
    axes = normalize_axes("std", axis, a.ndim)
    # Measured from its first element, constant data is exactly zero, however its mean rounds.
    first = a[tuple(slice(1 if each in axes else None) for each in range(a.ndim))]
    variance = _variance("std", _widened(a) - _native.stop_gradient(first), axes, keepdims, ddof)
    # The root's slope is infinite at zero, which would make the gradient of constant data NaN.
    is_constant = variance == 0
    return _narrowed(_where(is_constant, 0, sqrt(_where(is_constant, 1, variance))), a)


def _refuse_empty(name: str, a: array, axes: Sequence[int]) -> None:
    if 0 in [peek_shape(a)[axis] for axis in axes]:
        raise ValueError(f"[{name}] Cannot reduce an empty axis of the shape {a.shape}.")


@op
def median(
    a: array, /, axis: Axes = None, keepdims: bool = False, *, stream: StreamOrDevice = None
) -> array:
    """The middle element over `axis`, or the average of the middle two; NaN if there is one."""
    a = as_array(a)
    axes = normalize_axes("median", axis, a.ndim)
    _refuse_empty("median", a, axes)
    kept = [each for each in range(a.ndim) if each not in axes]
    rows = merge_axes(_native.transpose(a, [*kept, *axes]), len(kept), len(axes))
    ordered = _widened(_native.sort("sort", rows, -1))
    half, is_odd = divmod(ordered.shape[-1], 2)
    middle = ordered[..., half]
    if not is_odd:
        middle = 0.5 * ordered[..., half - 1] + 0.5 * middle
    if a.dtype.kind in "fc":
        last = ordered[..., -1]
        middle = _native.cast(_where(isnan(last), last, middle), a.dtype)
    return _native.expand_dims(middle, axes) if keepdims else middle


def _has_row_kernel(a: array, axes: Sequence[int]) -> bool:
    return axes == (a.ndim - 1,) and a.dtype.kind != "c"


def _peak(a: array, axes: Sequence[int]) -> array:
    """What to subtract so that no exponential overflows; the results do not depend on it."""
    return _native.stop_gradient(_native.reduce("max", real(a), axes, True))


@op
def logsumexp(
    a: array, /, axis: Axes = None, keepdims: bool = False, *, stream: StreamOrDevice = None
) -> array:
    """`log(sum(exp(a)))` over `axis`, without overflow."""
    a = as_array(a)
    axes, dtype = normalize_axes("logsumexp", axis, a.ndim), inexact_dtype(a.dtype)
    _refuse_empty("logsumexp", a, axes)
    if _has_row_kernel(a, axes):
        result = _native.logsumexp(_native.cast(a, dtype))
    else:
        a = _widened(a)
        peak = _peak(a, axes)
        peak = _where(isfinite(peak), peak, 0)
        result = _native.cast(log(_native.reduce("sum", exp(a - peak), axes, True)) + peak, dtype)
    return result if keepdims else _native.squeeze(result, axes)


@op
def softmax(
    a: array, /, axis: Axes = None, *, precise: bool = False, stream: StreamOrDevice = None
) -> array:
    """`exp(a)` scaled to sum to one over `axis`. It is always `precise`: float32 or better."""
    a = as_array(a)
    axes, dtype = normalize_axes("softmax", axis, a.ndim), inexact_dtype(a.dtype)
    if _has_row_kernel(a, axes):
        return _native.softmax(_native.cast(a, dtype))
    if 0 in peek_shape(a) and 0 in [a.shape[each] for each in axes]:
        return _native.cast(a, dtype)
    a = _widened(a)
    weights = exp(a - _peak(a, axes))
    return _native.cast(weights / _native.reduce("sum", weights, axes, True), dtype)
