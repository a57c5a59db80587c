"""Arithmetic that NumPy or PyTorch has and MLX does not."""

import math

import lazulite.core as mx
from lazulite._native import as_array
from lazulite.core.kit.arguments import as_arrays, flatten_all
from lazulite.core.kit.op import ScalarOrArray, StreamOrDevice, op
from lazulite.ops._common import at_least, widened

__all__ = [
    "angle",
    "exp2",
    "fmax",
    "fmin",
    "hypot",
    "lerp",
    "logspace",
    "polar",
    "trunc_divide",
    "vdot",
]


@op
def exp2(x: ScalarOrArray, *, stream: StreamOrDevice = None) -> mx.array:
    """`2**x`, in floating point."""
    dtype, (x,) = widened("exp2", x)
    return mx.power(2, x).astype(dtype)


@op
def hypot(a: ScalarOrArray, b: ScalarOrArray, *, stream: StreamOrDevice = None) -> mx.array:
    """`sqrt(a**2 + b**2)`, without overflow or underflow on the way. Its gradient at 0 is 0."""
    dtype, (a, b) = widened("hypot", a, b)
    larger = mx.stop_gradient(mx.maximum(mx.abs(a), mx.abs(b)))
    is_zero = larger == 0
    unit = mx.where(is_zero, 1, larger)
    squares = mx.where(is_zero, 1, mx.square(a / unit) + mx.square(b / unit))
    return mx.where(mx.isinf(a) | mx.isinf(b), math.inf, larger * mx.sqrt(squares)).astype(dtype)


@op
def fmax(a: ScalarOrArray, b: ScalarOrArray, *, stream: StreamOrDevice = None) -> mx.array:
    """`maximum`, but a NaN loses to a number."""
    a, b = as_arrays(a, b)
    return mx.where((a >= b) | mx.isnan(b), a, b)


@op
def fmin(a: ScalarOrArray, b: ScalarOrArray, *, stream: StreamOrDevice = None) -> mx.array:
    """`minimum`, but a NaN loses to a number."""
    a, b = as_arrays(a, b)
    return mx.where((a <= b) | mx.isnan(b), a, b)


@op
def lerp(
    start: ScalarOrArray,
    end: ScalarOrArray,
    weight: ScalarOrArray,
    *,
    stream: StreamOrDevice = None,
) -> mx.array:
    """`start + weight * (end - start)`, which is exactly `start` at 0 and exactly `end` at 1."""
    dtype, (start, end, weight) = widened("lerp", start, end, weight)
    step = end - start
    return mx.where(weight < 0.5, start + weight * step, end - (1 - weight) * step).astype(dtype)


@op
def trunc_divide(a: ScalarOrArray, b: ScalarOrArray, *, stream: StreamOrDevice = None) -> mx.array:
    """`a / b` rounded towards zero, as in C. Integers stay integers, and exact."""
    a, b = as_arrays(a, b)
    if mx.result_type(a, b).kind in "fc":
        dtype, (a, b) = widened("trunc_divide", a, b)
        return mx.trunc(a / b).astype(dtype)
    floored = a // b
    return mx.where((floored < 0) & (a % b != 0), floored + 1, floored)


@op
def angle(z: ScalarOrArray, *, stream: StreamOrDevice = None) -> mx.array:
    """The argument of a complex number, in [-pi, pi]. That of a real number is 0 or pi."""
    z = as_array(z)
    if z.dtype.kind == "c":
        return mx.arctan2(z.imag, z.real)
    dtype, (x,) = widened("angle", z)
    return mx.where(mx.isnan(x), x, (x < 0).astype(x.dtype) * math.pi).astype(dtype)


@op
def polar(
    radius: ScalarOrArray, angle: ScalarOrArray, *, stream: StreamOrDevice = None
) -> mx.array:
    """The complex64 number `radius * exp(1j * angle)`."""
    _, (radius, angle) = widened("polar", radius, angle)
    return radius * mx.cos(angle) + 1j * (radius * mx.sin(angle))


@op
def vdot(a: mx.array, b: mx.array, *, stream: StreamOrDevice = None) -> mx.array:
    """The dot product of the flattened arrays, with `a` conjugated."""
    a, b = map(flatten_all, as_arrays(a, b))
    if a.size != b.size:
        raise ValueError(f"[vdot] The sizes {a.size} and {b.size} differ.")
    if mx.result_type(a, b).kind != "c":
        return mx.vecdot(a, b)
    terms = a.conj() * b
    return terms.real.sum() + 1j * terms.imag.sum()  # Long real sums drift less than complex ones.


@op
def logspace(
    start: float,
    stop: float,
    num: int = 50,
    base: float = 10.0,
    dtype: mx.Dtype = mx.float32,
    *,
    stream: StreamOrDevice = None,
) -> mx.array:
    """`base ** linspace(start, stop, num)`."""
    # A power magnifies the rounding of its exponent, so float32 would not do.
    exponents = mx.linspace(start, stop, at_least("logspace", "a num", num, 0), dtype=mx.float64)
    return mx.power(base, exponents).astype(dtype)
