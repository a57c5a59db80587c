"""Scaling numbers so that one huge value does not flatten the rest of its column."""

from typing import NamedTuple

import lazulite.core as mx

LEAST_REACH = 10.0

_FEWEST_ROWS = 10
_TAIL = 0.05  # The largest share of a column that can be outliers.
_FENCE = 20  # How many times the range of the rest lies between it and an outlier.


class Scaling(NamedTuple):
    """A mean; a deviation, which is 0 for a constant; and how many of those the values reach."""

    mean: float
    scale: float
    reach: float = LEAST_REACH


def fit_scaling(values: mx.array, robust: bool) -> Scaling:
    """That of the values that are not NaN, and if `robust` not outliers."""
    known = values[~mx.isnan(values)]
    if not known.size or known.min() == known.max():
        return Scaling(float(known.max()) if known.size else 0.0, 0.0)
    usual = _without_outliers(known) if robust else known
    mean, scale = float(usual.mean()), float(usual.std())
    reach = float(mx.abs(usual - mean).max()) / scale if scale else 0.0
    return Scaling(mean, scale, max(reach, LEAST_REACH))


def scaled(
    values: mx.array, mean: mx.array | float, scale: mx.array | float, limit: float
) -> mx.array:
    """`(values - mean) / scale`, or 0 for NaN. Past a `limit` above 0 it grows as a logarithm."""
    result = imputed((values - mean) / scale)
    if not limit:
        return result
    excess = mx.abs(result) - limit
    return mx.where(excess > 0, mx.sign(result) * (limit + mx.log1p(excess)), result)


def imputed(values: mx.array) -> mx.array:
    """With 0 for NaN."""
    return mx.where(mx.isnan(values), 0, values)


def _without_outliers(values: mx.array) -> mx.array:
    # Among distinct values, or a column that is mostly 0 would have no range.
    ordered = mx.sort(values)
    distinct = mx.concatenate([ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]])
    if values.size < _FEWEST_ROWS or distinct.size < 3:
        return values
    tail = max(1, int(distinct.size * _TAIL))
    inner = min(tail, distinct.size - 2 - tail)
    low, high = distinct[tail], distinct[-1 - tail]
    floor = low - _FENCE * (distinct[-1 - inner] - low)
    ceiling = high + _FENCE * (high - distinct[inner])
    usual = values[(floor <= values) & (values <= ceiling)]
    return usual if values.size - usual.size <= max(1, values.size * _TAIL) else values
