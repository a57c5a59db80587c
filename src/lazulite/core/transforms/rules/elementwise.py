"""Elementwise ops. One derivative serves both modes; `y` is the op's result."""

import functools
import math
from collections.abc import Callable
from typing import Any

from lazulite import _native as native
from lazulite._native import Node, array
from lazulite.core.transforms.building import (
    broadcast_to,
    conj,
    convert,
    ops,
    total,
    unbroadcast,
    where,
)
from lazulite.core.transforms.registry import Tangents, register, register_flat
from lazulite.core.transforms.rules.patterns import broadcasting

Formula = Callable[..., array]

exp, log, sqrt, rsqrt = ops["exp"], ops["log"], ops["sqrt"], ops["rsqrt"]
sin, cos, sinh, cosh = ops["sin"], ops["cos"], ops["sinh"], ops["cosh"]
real, imag, sign, sigmoid = ops["real"], ops["imag"], ops["sign"], ops["sigmoid"]


def _conjugated(formula: Formula, g: array, *values: array) -> array:
    return conj(formula(conj(g), *values))


def elementwise_maps(op: str, *maps: Formula | None, adjoint: Formula | None = None) -> None:
    """Register, for each input, the map `(t, *inputs, y)` from its tangent to the result's.

    The maps also carry cotangents back. A unary op that is not holomorphic gives its `adjoint`.
    """
    complex_maps = [adjoint or (m and functools.partial(_conjugated, m)) for m in maps]

    def vjp(node: Node, cotangents: list[Any], needed: list[bool]) -> Tangents:
        (g,), values = cotangents, node.inputs + node.outputs
        formulas = complex_maps if adjoint or g.dtype is native.complex64 else maps
        results: list[array | None] = [None] * len(formulas)
        for i, formula in enumerate(formulas):
            if needed[i] and formula:
                results[i] = unbroadcast(formula(g, *values), values[i])
        return results

    def jvp(node: Node, tangents: list[Any]) -> Tangents:
        *inputs, y = node.inputs + node.outputs
        pairs = zip(maps, tangents, strict=True)
        change = total(m(t, *inputs, y) for m, t in pairs if m and t is not None)
        return [None if change is None else broadcast_to(convert(change, y.dtype), y.shape)]

    register(op, vjp=vjp, jvp=jvp, vmap=broadcasting)


def _scaled_by(derivative: Formula) -> Formula:
    return lambda t, *values: t * derivative(*values)


def elementwise(op: str, *derivatives: Formula) -> None:
    """Register, for each input, the partial derivative as a function `(*inputs, y)`."""
    elementwise_maps(op, *map(_scaled_by, derivatives))


def _nonzero(x: array) -> array:
    return where(x == 0, 1, x)


def _power_by_base(a: array, b: array, y: array) -> array:
    if not b.ndim and not native.is_traced(b) and native.producer(b) is None:
        exponent = b.item()
        if exponent in (2, 3):  # Products are far cheaper than a power.
            return b * a if exponent == 2 else b * a * a
    return b * where((a == 0) & (b == 0), 1, a) ** (b - 1)


def _power_by_exponent(a: array, b: array, y: array) -> array:
    return y * log(where((a == 0) & (real(b) >= 0), 1, a))


def _share_of_sum(a: array, b: array, y: array) -> array:
    if a.dtype is native.complex64:
        return exp(a - y)
    return sigmoid(where(ops["isinf"](a) & (a == b), 0, a - b))


def _sign_map(t: array, x: array, y: array) -> array:
    """Only the part of `t` that turns a complex x about the origin changes its sign."""
    if x.dtype is not native.complex64:
        return where(False, t, 0)
    return 1j * y * imag(conj(y) * t) / _nonzero(abs(x))


elementwise("square", lambda x, y: 2 * x)
elementwise("sqrt", lambda x, y: 0.5 / y)
elementwise("rsqrt", lambda x, y: -0.5 * y * y * y)
elementwise("exp", lambda x, y: y)
elementwise("expm1", lambda x, y: exp(x))
elementwise("sin", lambda x, y: cos(x))
elementwise("cos", lambda x, y: -sin(x))
elementwise("tan", lambda x, y: 1 + y * y)
elementwise("arcsin", lambda x, y: rsqrt((1 - x) * (1 + x)))
elementwise("arccos", lambda x, y: -rsqrt((1 - x) * (1 + x)))
elementwise("arctan", lambda x, y: 1 / (1 + x * x))
elementwise("sinh", lambda x, y: cosh(x))
elementwise("cosh", lambda x, y: sinh(x))
elementwise("tanh", lambda x, y: 1 - y * y)
elementwise("arcsinh", lambda x, y: rsqrt(1 + x * x))
elementwise("arccosh", lambda x, y: rsqrt(x - 1) * rsqrt(x + 1))
elementwise("arctanh", lambda x, y: 1 / ((1 - x) * (1 + x)))
elementwise("erf", lambda x, y: 2 / math.sqrt(math.pi) * exp(-x * x))
elementwise("erfinv", lambda x, y: math.sqrt(math.pi) / 2 * exp(y * y))
elementwise("sigmoid", lambda x, y: y * (1 - y))
elementwise("power", _power_by_base, _power_by_exponent)
elementwise("logaddexp", _share_of_sum, lambda a, b, y: _share_of_sum(b, a, y))
elementwise(
    "arctan2",
    lambda a, b, y: b / _nonzero(a * a + b * b),
    lambda a, b, y: -a / _nonzero(a * a + b * b),
)

elementwise_maps("copy", lambda t, x, y: t)
elementwise_maps("negative", lambda t, x, y: -t)
elementwise_maps("log", lambda t, x, y: t / x)
elementwise_maps("log2", lambda t, x, y: t / x / math.log(2))
elementwise_maps("log10", lambda t, x, y: t / x / math.log(10))
elementwise_maps("log1p", lambda t, x, y: t / (1 + x))
elementwise_maps("add", lambda t, a, b, y: t, lambda t, a, b, y: t)
elementwise_maps("subtract", lambda t, a, b, y: t, lambda t, a, b, y: -t)
elementwise_maps("multiply", lambda t, a, b, y: t * b, lambda t, a, b, y: t * a)
elementwise_maps("divide", lambda t, a, b, y: t / b, lambda t, a, b, y: -t * (y / b))
elementwise_maps("remainder", lambda t, a, b, y: t, lambda t, a, b, y: -t * (a // b))

# These select, and do not multiply, so that the side not taken gets an exact zero. At a tie the
# second input is the one taken.
elementwise_maps(
    "maximum", lambda t, a, b, y: where(a > b, t, 0), lambda t, a, b, y: where(a <= b, t, 0)
)
elementwise_maps(
    "minimum", lambda t, a, b, y: where(a < b, t, 0), lambda t, a, b, y: where(a >= b, t, 0)
)
elementwise_maps(
    "where", None, lambda t, c, a, b, y: where(c, t, 0), lambda t, c, a, b, y: where(c, 0, t)
)

elementwise_maps("abs", lambda t, x, y: t * conj(sign(x)), adjoint=lambda g, x, y: g * sign(x))
elementwise_maps("sign", _sign_map, adjoint=_sign_map)
elementwise_maps("conjugate", lambda t, x, y: conj(t), adjoint=lambda g, x, y: conj(g))
elementwise_maps("real", lambda t, x, y: real(t), adjoint=lambda g, x, y: g)
elementwise_maps("imag", lambda t, x, y: imag(t), adjoint=lambda g, x, y: 1j * g)


def _rounds(node: Node) -> bool:
    source, target = node.inputs[0].dtype.kind, node.outputs[0].dtype.kind
    return target == "b" or (source in "fc" and target not in "fc")


register(
    "cast",
    vjp=lambda node, g, needed: [None if _rounds(node) else convert(g[0], node.inputs[0].dtype)],
    jvp=lambda node, t: [None if _rounds(node) else convert(t[0], node.outputs[0].dtype)],
    vmap=broadcasting,
)

for _op in ("floor", "ceil", "trunc", "rint", "floor_divide"):
    register_flat(_op, vmap=broadcasting)

# These give only booleans or integers.
for _op, (_, _typing) in native.elementwise_table().items():
    if _typing in ("Predicate", "Logical", "Bits", "Integer"):
        register_flat(_op, vmap=broadcasting)
