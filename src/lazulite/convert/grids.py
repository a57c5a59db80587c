"""The scale and the bias that fit a group of weights best.

Groups lie along the last axis but one, so that every step works on long rows of many groups.
"""

from typing import NamedTuple

import lazulite.core as mx

# Grids to try, by how many steps longer than the codes reach a group's range is, at each end.
_OVERHANGS = [
    (0.0, 0.0),
    (-0.3, -0.3),
    (0.3, 0.3),
    (0.4, -0.3),
    (-0.3, 0.4),
    (0.7, 0.1),
    (0.1, 0.7),
]
_SYMMETRIC_OVERHANGS = [0.0, -0.9, -0.6, -0.3, 0.3, 0.6, 0.9]


class Scheme(NamedTuple):
    """How one matrix is quantized.

    A `symmetric` grid has zero at its middle code and a float16 scale, as in GGUF's Q4_0 and Q8_0.
    """

    bits: int
    group_size: int
    symmetric: bool = False


class Grid(NamedTuple):
    """Each group's values are `code * scales + biases`, for codes from `lowest` to `highest`."""

    scales: mx.array
    biases: mx.array
    lowest: int
    highest: int

    def codes(self, values: mx.array) -> mx.array:
        """The nearest codes, as float32."""
        scales = self.scales.astype(mx.float32)
        steps = (values - self.biases.astype(mx.float32)) * _divide(1, scales)
        # A group of zeros has no scale. Its codes must still be valid, and stand for zero.
        return mx.clip(mx.rint(steps), self.lowest, self.highest)


def fit_grid(groups: mx.array, importance: mx.array, scheme: Scheme, dtype: mx.Dtype) -> Grid:
    """Search for the least sum of `importance` times the squared error, in float32 `groups`.

    The scales and the biases keep the groups' axis, with a size of 1. They are rounded to `dtype`,
    or to float16 for a symmetric grid, before any code is chosen, so the codes make up for that.
    """
    low, high = groups.min(-2, keepdims=True), groups.max(-2, keepdims=True)
    if scheme.symmetric:
        return _fit_symmetric(groups, importance, mx.where(-low > high, low, high), scheme.bits)

    top = 2**scheme.bits - 1
    if scheme.bits == 8:
        # Rounding the grid to a half type moves it further than a search would.
        biases = low.astype(dtype)
        return Grid(((high - biases) / top).astype(dtype), biases, 0, top)

    shares = importance / _sum(importance)
    mean = _sum(shares * groups)
    centred = groups - mean
    weighted = shares * centred
    above_low = groups - low
    best = None
    for below, above in _OVERHANGS:
        steps = above_low * _divide(top + below + above, high - low) - below
        codes = mx.clip(mx.rint(steps), 0, top)
        # With the codes fixed, the best grid is a weighted regression of the values on them.
        shared_codes = shares * codes
        mean_code, covariance = _sum(shared_codes), _sum(weighted * codes)
        scales = _divide(covariance, _sum(shared_codes * codes) - mean_code * mean_code)
        best = _better(best, (covariance * scales, scales, mean_code))
    assert best is not None
    scales = best[1].astype(dtype)
    return Grid(scales, (mean - scales * best[2]).astype(dtype), 0, top)


def _fit_symmetric(groups: mx.array, importance: mx.array, peak: mx.array, bits: int) -> Grid:
    middle = 2 ** (bits - 1)
    if bits == 8:
        # llama.cpp's kernels negate 8-bit codes, so -128 is out.
        scales, lowest = mx.abs(peak) / (middle - 1), 1
    else:
        # The negative side has one more code, so the scale takes the sign that puts the peak there.
        best, lowest, weighted = None, 0, importance * groups
        for overhang in _SYMMETRIC_OVERHANGS:
            codes = mx.clip(
                mx.rint(groups * _divide(-middle - overhang, peak)), -middle, middle - 1
            )
            agreement = _sum(weighted * codes)
            scales = _divide(agreement, _sum(importance * codes * codes))
            best = _better(best, (agreement * scales, scales))
        assert best is not None
        scales = best[1]
    scales = scales.astype(mx.float16)
    return Grid(scales, scales * -middle, lowest, 2 * middle - 1)


def _better(best: tuple[mx.array, ...] | None, other: tuple[mx.array, ...]) -> tuple[mx.array, ...]:
    """For each group, the candidate whose first member, the error that it removes, is larger."""
    if best is None:
        return other
    wins = other[0] > best[0]
    return tuple(mx.where(wins, new, old) for new, old in zip(other, best, strict=True))


def _sum(a: mx.array) -> mx.array:
    return a.sum(-2, keepdims=True)


def _divide(a: mx.array | float, b: mx.array) -> mx.array:
    return mx.where(mx.abs(b) < 1e-30, 0, a / b)
