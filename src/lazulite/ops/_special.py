"""Special functions, from their series and integrals.

Each branch gets inputs at which it is finite, so differentiating the formula gives the function's
own derivatives, of any order.
"""

import itertools
import math
from collections.abc import Sequence
from fractions import Fraction

import lazulite.core as mx
from lazulite.core.kit.op import ScalarOrArray, StreamOrDevice, op
from lazulite.ops._common import widened

__all__ = ["digamma", "i0", "i0e", "i1", "i1e", "logit"]

_ROOT = Fraction("1.461632144968362341262659542325721328468")  # digamma's only positive zero

# B(2k) / 2k for k = 1, 2, ..., where B are Bernoulli's numbers.
_STIRLING = (1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12, -3617 / 8160)


def _polynomial(coefficients: Sequence[float], x: mx.array) -> mx.array:
    """Horner's rule; the constant term comes first."""
    total = coefficients[-1] * x
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * x
    return total + coefficients[0]


def _positive_digamma(x: mx.array) -> mx.array:
    """`digamma(x) - digamma(root)`, with `x - root` factored out of each term so none cancels."""
    steps, terms = (10, 8) if x.dtype is mx.float64 else (4, 4)
    head = float(_ROOT) if x.dtype is mx.float64 else round(_ROOT * 2**23) / 2**23
    distance = (x - head) - float(_ROOT - Fraction(head))
    z, z0 = x + steps, float(_ROOT) + steps

    # Stirling's series is log(z) - 1 / 2z - P(1 / z**2). Divide P(w) - P(w0) by w - w0.
    w0 = z0**-2
    quotient = list(itertools.accumulate(_STIRLING[terms - 1 :: -1], lambda q, c: q * w0 + c))
    inverse = 1 / z
    series = w0 * (1 + z0 * inverse) * _polynomial(quotient[::-1], inverse * inverse)
    total = mx.log1p(distance / z0) + distance * inverse * (0.5 / z0 + series)
    for k in reversed(range(steps)):  # digamma(x + 1) = digamma(x) + 1 / x
        total = total + distance / float(_ROOT + k) / (x + k)
    return total


@op
def digamma(x: ScalarOrArray, *, stream: StreamOrDevice = None) -> mx.array:
    """The derivative of `log(gamma(x))`. It is -inf at 0, and NaN at the negative integers."""
    dtype, (x,) = widened("digamma", x)
    negative = x < 0
    turn = mx.where(negative, x - mx.round(x), 0.25)
    mirrored = _positive_digamma(mx.where(negative, 1 - x, x))
    cotangent = mx.cos(math.pi * turn) / mx.sin(math.pi * turn)
    reflection = mx.where(turn == 0, math.nan, math.pi * cotangent)
    result = mx.where(negative, mirrored - reflection, mirrored)
    result = mx.where(x == 0, -1 / mx.stop_gradient(x), result)
    return mx.where(x == math.inf, math.inf, result).astype(dtype)


def _bessel_near_zero(order: int, x: mx.array, terms: int) -> mx.array:
    # In powers of (x / 16)**2, the coefficients stay within float32's range.
    coefficients = [64**k / (math.factorial(k) * math.factorial(k + order)) for k in range(terms)]
    series = _polynomial(coefficients, mx.square(x / 16))
    return 0.5 * x * series if order else series


def _scaled_bessel_near_zero(order: int, x: mx.array, nodes: int) -> mx.array:
    """Poisson's integral by the midpoint rule. The series times exp(-x) has a poor derivative."""
    size, total = mx.abs(x), 0 * x
    for node in reversed(range(nodes)):
        angle = math.pi * (node + 0.5) / nodes
        weight = math.sin(angle) ** (2 * order) / nodes
        total = total + weight * mx.exp(-2 * math.sin(angle / 2) ** 2 * size)
    return x * total if order else total


def _scaled_bessel_far_out(order: int, size: mx.array, terms: int) -> mx.array:
    coefficients = [1 / math.sqrt(math.tau)]
    for k in range(1, terms):
        coefficients.append(coefficients[-1] * ((2 * k - 1) ** 2 - 4 * order**2) / (8 * k))
    return _polynomial(coefficients, 1 / size) * mx.rsqrt(size)


def _bessel(name: str, order: int, x: ScalarOrArray, scaled: bool) -> mx.array:
    dtype, (x,) = widened(name, x)
    # The asymptotic series diverges, and at best errs by exp(-2x), which sets the border.
    border, near_terms, nodes, far_terms = (
        (19, 36, 24, 30) if dtype is mx.float64 else (9, 18, 12, 14)
    )
    is_near = mx.abs(x) < border
    inner, size = mx.where(is_near, x, 0), mx.where(is_near, border, mx.abs(x))
    if scaled:
        near = _scaled_bessel_near_zero(order, inner, nodes)
        far = _scaled_bessel_far_out(order, size, far_terms)
    else:
        near = _bessel_near_zero(order, inner, near_terms)
        size = mx.minimum(size, 1000)  # It has overflowed by then, and inf * 0 would be NaN.
        half = mx.exp(0.5 * size)  # exp(x) overflows before the result does.
        far = half * _scaled_bessel_far_out(order, size, far_terms) * half
    if order:
        far = mx.where(x < 0, -far, far)
    return mx.where(is_near, near, far).astype(dtype)


@op
def i0(x: ScalarOrArray, *, stream: StreamOrDevice = None) -> mx.array:
    """The modified Bessel function of the first kind, of order 0."""
    return _bessel("i0", 0, x, scaled=False)


@op
def i1(x: ScalarOrArray, *, stream: StreamOrDevice = None) -> mx.array:
    """The modified Bessel function of the first kind, of order 1."""
    return _bessel("i1", 1, x, scaled=False)


@op
def i0e(x: ScalarOrArray, *, stream: StreamOrDevice = None) -> mx.array:
    """`exp(-abs(x)) * i0(x)`, which does not overflow."""
    return _bessel("i0e", 0, x, scaled=True)


@op
def i1e(x: ScalarOrArray, *, stream: StreamOrDevice = None) -> mx.array:
    """`exp(-abs(x)) * i1(x)`, which does not overflow."""
    return _bessel("i1e", 1, x, scaled=True)


@op
def logit(p: ScalarOrArray, eps: float | None = None, *, stream: StreamOrDevice = None) -> mx.array:
    """`log(p / (1 - p))`, the inverse of the sigmoid. `p` is first clipped to [eps, 1 - eps]."""
    dtype, (p,) = widened("logit", p)
    if eps is not None and not 0 <= eps <= 0.5:
        raise ValueError(f"[logit] Expected an eps in [0, 0.5], but received {eps}.")
    # The result is clipped in place of p, since 1 - eps would lose most of eps.
    limit = math.log1p(-eps) - math.log(eps) if eps else math.inf
    is_clipped = mx.array(False) if eps is None else mx.minimum(p, 1 - p) < eps
    inside = mx.where(is_clipped, 0.5, p)
    is_central = mx.abs(inside - 0.5) < 0.25  # where the logarithm would lose digits
    central = 2 * mx.arctanh(2 * mx.where(is_central, inside, 0.5) - 1)
    result = mx.where(is_central, central, mx.log(inside / (1 - inside)))
    return mx.where(is_clipped, mx.sign(p - 0.5) * limit, result).astype(dtype)
