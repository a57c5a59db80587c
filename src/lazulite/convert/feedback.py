"""Rounding a matrix a column at a time, while the columns to come make up for the errors.

This is the method of GPTQ. Each step halves its problem, so that nearly all the work is in large
matrix products.
"""

import math
from typing import NamedTuple

import lazulite.core as mx
from lazulite import _native
from lazulite.convert.block_types import Fields
from lazulite.convert.grids import AnyScheme, fit, grid_of, joined, packed
from lazulite.formats import Packed

_DAMPING = 0.01  # of the mean energy of a column
_RIDGE = 1.0
_SPAN = 256  # columns whose grids are fitted together: the largest block of any scheme
_SMALL = 64  # columns that are not halved
_VALUES_AT_ONCE = 2**23


class Feedback(NamedTuple):
    """How the columns of the matrices that share an input make up for each other's errors."""

    order: mx.array
    """The columns in the order of their rounding."""
    shares: mx.array
    """Entry (i, j), for i > j, is the share of the jth column's error that the ith takes on."""
    costs: mx.array
    """For each column in that order, the cost of the error that no other makes up."""

    def solve(self, products: mx.array) -> mx.array:
        """From `x.T @ y`, the matrix `m` for which `x @ m` comes nearest to `y`."""
        halfway = _solved(self.shares.T, products[self.order], upper=True) / self.costs[:, None]
        return _solved(self.shares, halfway, upper=False)[mx.argsort(self.order)]


def _span(width: int) -> int:
    return math.gcd(width, _SPAN) if _SPAN else width


def plan_feedback(moments: mx.array, count: int) -> Feedback:
    """Factor `moments`, the sum of `x.T @ x` over `count` inputs."""
    energy = moments.diagonal()
    # Correlations from few samples are partly chance, so they are trusted only so far.
    ridge = energy * (_RIDGE * len(energy) / count) + (_DAMPING * energy.mean() + 1e-20)
    # Spans with the largest inputs go first, and so do such columns within a span.
    by_span = energy.reshape(-1, _span(len(energy)))
    columns = mx.argsort(-by_span, -1) + by_span.shape[1] * mx.arange(len(by_span))[:, None]
    order = columns[mx.argsort(-by_span.sum(-1))].flatten()
    # As damped = factor.T @ factor, the squared error of the outputs is that of factor @ errors, in
    # which row i involves only the columns up to the ith.
    factor = _factored(mx.take((moments + mx.diag(ridge))[order], order, 1))
    pivots = mx.contiguous(factor.diagonal())
    feedback = Feedback(order, factor / pivots[:, None], mx.square(pivots))
    mx.eval(feedback)
    return feedback


def _factored(a: mx.array) -> mx.array:
    """The lower triangular `f` with `f.T @ f == a`."""
    if len(a) <= _SMALL:
        return mx.contiguous(mx.linalg.cholesky(a[::-1, ::-1], upper=True)[::-1, ::-1])
    half = len(a) // 2
    last = _factored(a[half:, half:])
    across = _solved(last.T, a[half:, :half], upper=True)
    first = _factored(a[:half, :half] - across.T @ across)
    top = mx.pad(first, ((0, 0), (0, len(last))))
    factor = mx.concatenate([top, mx.concatenate([across, last], 1)])
    mx.eval(factor)
    return factor


def _solved(triangle: mx.array, b: mx.array, *, upper: bool) -> mx.array:
    if len(b) <= 2 * _SMALL:
        return mx.linalg.solve_triangular(triangle, mx.eye(len(b)), upper=upper) @ b
    now, later = slice(len(b) // 2), slice(len(b) // 2, None)
    if upper:
        now, later = later, now
    known = _solved(triangle[now, now], b[now], upper=upper)
    rest = _solved(triangle[later, later], b[later] - triangle[later, now] @ known, upper=upper)
    return mx.concatenate([rest, known] if upper else [known, rest])


def round_with_feedback(
    w: mx.array, feedback: Feedback, scheme: AnyScheme, dtype: mx.Dtype | None = None
) -> Packed:
    """Quantize the matrix `w`. Affine scales are of `dtype`, or else of the type of `w`."""
    step = max(_VALUES_AT_ONCE // w.shape[-1], 1)
    pieces = (w[start : start + step] for start in range(0, len(w), step))
    return joined([_Rounding(p, feedback, scheme, dtype or w.dtype).run() for p in pieces])


class _Rounding:
    """Its arrays have a row for each column of the matrix, in the order of their rounding."""

    def __init__(self, w: mx.array, feedback: Feedback, scheme: AnyScheme, dtype: mx.Dtype) -> None:
        self.feedback, self.scheme, self.dtype = feedback, scheme, dtype
        self.columns = mx.contiguous(w.T)[feedback.order].astype(mx.float32)
        self.span = _span(len(self.columns))
        self.spans: list[Fields] = []
        self.codes: list[mx.array] = []

    def run(self) -> Packed:
        self._round(0, self.columns)
        order = self.feedback.order
        in_place = [self.spans[i] for i in mx.argsort(order[:: self.span]).tolist()]
        grids = [mx.concatenate(parts, 1) for parts in list(zip(*in_place, strict=True))[1:]]
        codes = mx.contiguous(mx.concatenate(self.codes)[mx.argsort(order)].T)
        return packed(Fields(codes, *grids), self.scheme, self.dtype)

    def _round(self, first: int, targets: mx.array) -> mx.array:
        """Round as many columns as `targets` has, and return their errors."""
        count, end, shares = len(targets), first + len(targets), self.feedback.shares
        if count == self.span:
            self._fit_span(slice(first, end), targets)
        if count <= min(self.span, _SMALL):
            own = slice(first % self.span, first % self.span + count)
            codes, errors = _native.round_columns(
                *(self.columns[first:end], targets, self.scales[own], self.biases[own]),
                *(shares[first:end, first:end], grid_of(self.scheme, self.dtype)),
            )
            self.codes.append(codes)
            return errors
        half = count // 2 if count <= self.span else count // self.span // 2 * self.span
        middle = first + half
        errors = self._round(first, targets[:half])
        rest = targets[half:] + shares[middle:end, first:middle] @ errors
        return mx.concatenate([errors, self._round(middle, rest)])

    def _fit_span(self, span: slice, targets: mx.array) -> None:
        """Fit grids to the columns as the errors so far have moved them."""
        places = self.feedback.order[span] % self.span
        in_place = mx.argsort(places)
        costs = self.feedback.costs[span][in_place]
        fields = fit(targets[in_place].T, self.scheme, self.dtype, costs)
        self.spans.append(fields)
        groups = places // (self.span // fields.steps.shape[1])
        self.scales, self.biases = (mx.contiguous(a.T)[groups] for a in fields.scales_and_biases())
