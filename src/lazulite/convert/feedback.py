"""Rounding a matrix a column at a time, while the columns to come make up for the errors.

This is the method of GPTQ. Each step halves its problem, so that nearly all the work is in large
matrix products.
"""

from typing import NamedTuple

import lazulite.core as mx
from lazulite.convert.grids import AnyScheme, fit, grid_of, joined, packed
from lazulite.core.ops.grids import Grid, round_columns
from lazulite.formats import Packed

DAMPING = 0.01
_SMALL = 64  # columns that are not halved
_VALUES_AT_ONCE = 2**23


class Feedback(NamedTuple):
    """How the columns of the matrices that share an input make up for each other's errors."""

    order: mx.array
    """The columns in the order of their rounding: those with the largest inputs go first."""
    shares: mx.array
    """Entry (i, j), for i > j, is the share of the jth column's error that the ith takes on."""
    costs: mx.array
    """For each column, in the matrix's own order, the cost of the error that no other makes up."""


def plan_feedback(moments: mx.array, count: int, damping: float = DAMPING) -> Feedback:
    """Factor `moments`, the sum of `x.T @ x` over `count` inputs.

    Each weight's own error counts too, as under an input with `damping` times the mean energy.
    """
    energy = moments.diagonal()
    # Correlations from few samples are partly chance, so they are trusted only so far.
    ridge = energy * (len(energy) / count) + (damping * energy.mean() + 1e-20)
    order = mx.argsort(-energy)
    # As damped = factor.T @ factor, the squared error of the outputs is that of factor @ errors, in
    # which row i involves only the columns up to the ith.
    factor = _factored(mx.take((moments + mx.diag(ridge))[order], order, 1))
    pivots = mx.contiguous(factor.diagonal())
    feedback = Feedback(order, factor / pivots[:, None], mx.square(pivots)[mx.argsort(order)])
    mx.eval(feedback)
    return feedback


def _factored(a: mx.array) -> mx.array:
    """The lower triangular `f` with `f.T @ f == a`."""
    if len(a) <= _SMALL:
        return mx.contiguous(mx.linalg.cholesky(a[::-1, ::-1], upper=True)[::-1, ::-1])
    half = len(a) // 2
    last = _factored(a[half:, half:])
    across = _solved(last.T, a[half:, :half])
    first = _factored(a[:half, :half] - across.T @ across)
    top = mx.pad(first, ((0, 0), (0, len(last))))
    factor = mx.concatenate([top, mx.concatenate([across, last], 1)])
    mx.eval(factor)
    return factor


def _solved(upper: mx.array, b: mx.array) -> mx.array:
    """The `x` with `upper @ x == b`, for an upper triangular matrix."""
    if len(b) <= _SMALL:
        return mx.linalg.solve_triangular(upper, mx.eye(len(b)), upper=True) @ b
    half = len(b) // 2
    last = _solved(upper[half:, half:], b[half:])
    first = _solved(upper[:half, :half], b[:half] - upper[:half, half:] @ last)
    return mx.concatenate([first, last])


def round_with_feedback(
    w: mx.array, feedback: Feedback, scheme: AnyScheme, dtype: mx.Dtype | None = None
) -> Packed:
    """Quantize the matrix `w`. Affine scales are of `dtype`, or else of the type of `w`."""
    step = max(_VALUES_AT_ONCE // w.shape[-1], 1)
    pieces = (w[start : start + step] for start in range(0, len(w), step))
    return joined([_rounded(piece, feedback, scheme, dtype or w.dtype) for piece in pieces])


def _rounded(w: mx.array, feedback: Feedback, scheme: AnyScheme, dtype: mx.Dtype) -> Packed:
    """The grids are fitted beforehand, so that the columns can go in any order."""
    fields = fit(w.astype(mx.float32), scheme, dtype, feedback.costs)
    columns = mx.contiguous(w.T)[feedback.order].astype(mx.float32)
    scales, biases = (mx.contiguous(part.T) for part in fields.scales_and_biases())
    groups = feedback.order // (len(columns) // len(scales))
    rounding = _Rounding(columns, scales, biases, groups, feedback.shares, grid_of(scheme, dtype))
    codes, _ = rounding.starting_at(0, columns)
    in_place = mx.contiguous(codes[mx.argsort(feedback.order)].T)
    return packed(fields._replace(codes=in_place), scheme, dtype)


class _Rounding(NamedTuple):
    """Its arrays have a row for each column, in the order of their rounding, or for each group."""

    columns: mx.array
    scales: mx.array
    biases: mx.array
    groups: mx.array
    shares: mx.array
    grid: Grid

    def starting_at(self, first: int, targets: mx.array) -> list[mx.array]:
        """The codes and the errors of as many columns as `targets` has."""
        half = len(targets) // 2
        middle, end = first + half, first + len(targets)
        if len(targets) <= _SMALL:
            own = slice(first, end)
            scales, biases = self.scales[self.groups[own]], self.biases[self.groups[own]]
            return round_columns(
                self.columns[own], targets, scales, biases, self.shares[own, own], self.grid
            )
        codes, errors = self.starting_at(first, targets[:half])
        rest = targets[half:] + self.shares[middle:end, first:middle] @ errors
        more_codes, more_errors = self.starting_at(middle, rest)
        return [mx.concatenate([codes, more_codes]), mx.concatenate([errors, more_errors])]
