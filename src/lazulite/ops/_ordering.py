"""Sorting with indices, quantiles, and sets. NaN is the largest value; indices are uint32."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

import lazulite.core as mx
from lazulite._native import as_array
from lazulite.core.kit.arguments import (
    as_arrays,
    axis_or_flat,
    flatten_all,
    normalize_axis,
    slice_axis,
)
from lazulite.core.kit.op import ScalarOrArray, StreamOrDevice, op
from lazulite.core.kit.sizes import index_dtype
from lazulite.ops._arithmetic import lerp
from lazulite.ops._common import (
    along,
    at_least,
    evaluated,
    from_zero,
    integers,
    require_choice,
    require_rank,
    require_shape,
    wide,
    widened,
)

__all__ = ["bincount", "cummax", "cummin", "isin", "quantile", "sort", "topk", "unique"]

_FEW_CANDIDATES = 16  # up to which `isin` compares with each, and does not sort them


def _order(a: mx.array, axis: int, descending: bool) -> mx.array:
    if not descending or not a.size:
        return mx.argsort(a, axis)
    # Negating would overflow the least integer and misplace NaN.
    return a.shape[axis] - 1 - mx.flip(mx.argsort(mx.flip(a, axis), axis), axis)


@op
def sort(
    a: mx.array, axis: int = -1, *, descending: bool = False, stream: StreamOrDevice = None
) -> tuple[mx.array, mx.array]:
    """The sorted values along `axis`, and their indices. Equal values keep their order."""
    a = as_array(a)
    order = _order(a, normalize_axis("sort", axis, a.ndim), descending)
    return mx.take_along_axis(a, order, axis), order


def _contenders(lines: mx.array, k: int) -> mx.array:
    """Ascending indices that include those of each line's `k` largest, and are far fewer than all.

    They are the `k` chunks with the largest maxima, and what is left after the last whole chunk.
    """
    length = lines.shape[-1]
    width = math.isqrt(length // k)
    chunks = length // width
    peaks = mx.unflatten(lines[..., : chunks * width], -1, (chunks, width)).max(-1)
    best = mx.sort(_order(peaks, -1, descending=True)[..., :k], -1)
    inside = (width * best[..., None] + mx.arange(width, dtype=best.dtype)).flatten(-2)
    rest = mx.arange(chunks * width, length, dtype=best.dtype)
    return mx.concatenate([inside, mx.broadcast_to(rest, (*best.shape[:-1], rest.size))], -1)


@op
def topk(
    a: mx.array, k: int, axis: int = -1, *, largest: bool = True, stream: StreamOrDevice = None
) -> tuple[mx.array, mx.array]:
    """The `k` largest or smallest values along `axis`, best first, and their indices."""
    a = as_array(a)
    axis = normalize_axis("topk", axis, a.ndim)
    if not 0 <= k <= a.shape[axis]:
        raise ValueError(f"[topk] Cannot take {k} of the {a.shape[axis]} elements on axis {axis}.")
    if largest and 0 < 16 * k <= a.shape[axis]:
        contenders = _contenders(a.moveaxis(axis, -1), k).moveaxis(-1, axis)
        ranking = _order(mx.take_along_axis(a, contenders, axis), axis, largest)
        order = mx.take_along_axis(contenders, ranking, axis)
    else:
        order = _order(a, axis, largest)
    order = slice_axis(order, axis, slice(k))
    return mx.take_along_axis(a, order, axis), order


def _records(a: mx.array, running: mx.array, axis: int) -> tuple[mx.array, mx.array]:
    places = along(mx.arange(a.shape[axis], dtype=mx.uint32), axis % a.ndim, a.ndim)
    latest = mx.cummax(mx.where((a == running) | mx.isnan(a), places, 0), axis)
    return mx.take_along_axis(a, latest, axis), latest


@op
def cummax(
    a: mx.array, axis: int = -1, *, stream: StreamOrDevice = None
) -> tuple[mx.array, mx.array]:
    """The running maxima along `axis`, and the last index at which each was reached."""
    return _records(as_array(a), mx.cummax(a, axis), axis)


@op
def cummin(
    a: mx.array, axis: int = -1, *, stream: StreamOrDevice = None
) -> tuple[mx.array, mx.array]:
    """The running minima along `axis`, and the last index at which each was reached."""
    return _records(as_array(a), mx.cummin(a, axis), axis)


def _ranks(q: float | Sequence[float] | mx.array, last: int, dtype: mx.Dtype) -> list[mx.array]:
    """Where the quantiles lie among the sorted elements, as whole parts and fractions."""
    if isinstance(q, mx.array):
        ranks = wide(q, dtype) * last
        whole = mx.where((q >= 0) & (q <= 1), mx.floor(ranks).astype(mx.int64), last + 1)
        return [whole, ranks - whole]
    # Numbers are split in double precision: float32 would misplace a rank among millions.
    shares = np.asarray(q, np.float64)
    if not ((shares >= 0) & (shares <= 1)).all():
        raise ValueError(f"[quantile] Expected quantiles in [0, 1], but received {q}.")
    fractions, wholes = np.modf(shares * last)
    return [mx.array(wholes.astype(np.int64)), wide(fractions.tolist(), dtype)]


@op
def quantile(
    a: mx.array,
    q: float | Sequence[float] | mx.array,
    axis: int | None = None,
    keepdims: bool = False,
    method: Literal["linear", "lower", "higher", "nearest", "midpoint"] = "linear",
    *,
    stream: StreamOrDevice = None,
) -> mx.array:
    """The quantiles `q` along `axis`, or of all elements. The axes of `q` come first.

    `method` says what a quantile between two elements is. A line with a NaN gives NaN.
    """
    methods = ("linear", "lower", "higher", "nearest", "midpoint")
    require_choice("quantile", "a method", method, methods)
    dtype, (a,) = widened("quantile", a)
    lines, line_axis = axis_or_flat("quantile", a, axis)
    last = at_least("quantile", "a length", lines.shape[line_axis], 1) - 1
    ordered = mx.sort(lines, line_axis).moveaxis(line_axis, 0)
    lower, fraction = _ranks(q, last, dtype)
    upper = lower + (fraction > 0)
    if method == "nearest":  # A tie goes to the even rank.
        goes_up = (fraction > 0.5) | ((fraction == 0.5) & (lower % 2 == 1))
        result = ordered[mx.where(goes_up, upper, lower)]
    elif method in ("lower", "higher"):
        result = ordered[lower if method == "lower" else upper]
    else:
        fraction = fraction.reshape((*fraction.shape, *(1,) * (ordered.ndim - 1)))
        below = ordered[lower]
        between = lerp(below, ordered[upper], 0.5 if method == "midpoint" else fraction)
        result = mx.where(mx.isinf(below) & (below == ordered[upper]), below, between)
    result = mx.where(mx.isnan(ordered[last]), math.nan, result)
    if keepdims:
        kept = (1 if axis is None or i == line_axis else size for i, size in enumerate(a.shape))
        result = result.reshape((*lower.shape, *kept))
    return result.astype(dtype)


@op
def bincount(
    x: mx.array,
    weights: mx.array | None = None,
    minlength: int = 0,
    *,
    length: int | None = None,
    stream: StreamOrDevice = None,
) -> mx.array:
    """How often each of 0, 1, 2, ... occurs in the vector `x`, or the sum of its `weights` there.

    It evaluates `x` to find the number of bins, unless `length` gives it. Then a value without a
    bin raises when the result is evaluated.
    """
    x = integers("bincount", "values", x)
    require_rank("bincount", "values", x, 1)
    bins = at_least("bincount", "a minlength", minlength, 0)
    if length is not None:
        bins = at_least("bincount", "a length", length, bins)
    elif x.size:
        extremes = mx.stack([x.min(), x.max()])
        least, most = evaluated("bincount", extremes, "Give the number of bins as length=.")
        at_least("bincount", "values", least, 0)
        bins = max(bins, most + 1)
    if weights is None:
        return mx.zeros(bins, index_dtype(x.size)).at[from_zero(x, bins)].add(1)
    dtype, (weights,) = widened("bincount", weights)
    require_shape("bincount", "weights", weights, x.shape)
    return mx.zeros(bins, weights.dtype).at[from_zero(x, bins)].add(weights).astype(dtype)


@op
def isin(
    elements: ScalarOrArray,
    candidates: ScalarOrArray,
    *,
    invert: bool = False,
    stream: StreamOrDevice = None,
) -> mx.array:
    """Whether each element equals one of the `candidates`, or with `invert`, none of them."""
    elements, candidates = as_arrays(elements, candidates)
    candidates = flatten_all(candidates).astype(mx.result_type(elements, candidates))
    if candidates.size <= _FEW_CANDIDATES:
        found = mx.any(elements[..., None] == candidates, -1)
    else:
        ordered = mx.sort(candidates)
        found = ordered[mx.searchsorted(ordered[:-1], elements)] == elements
    return ~found if invert else found


@op
def unique(
    a: mx.array,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    *,
    stream: StreamOrDevice = None,
) -> mx.array | tuple[mx.array, ...]:
    """`mx.unique` with as many results as there are distinct elements, for which `a` is evaluated.

    No two NaNs are the same element.
    """
    a = as_array(a)
    ordered = mx.sort(flatten_all(a))
    changes = mx.sum(ordered[1:] != ordered[:-1])
    size = evaluated("unique", changes, "Use mx.unique, which takes a size.") + min(a.size, 1)
    return mx.unique(a, size, return_index, return_inverse, return_counts)
