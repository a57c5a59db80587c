"""Activations that `nn` lacks. A gated one halves an axis: first the gate, then the value."""

import math
from collections.abc import Callable

import lazulite.core as mx
from lazulite import nn
from lazulite._native import as_array
from lazulite.core.kit.arguments import normalize_axis
from lazulite.core.kit.op import StreamOrDevice, op
from lazulite.ops._common import widened

__all__ = ["geglu", "hardsigmoid", "reglu", "safe_softmax", "swiglu", "threshold"]


def _gated(
    name: str, activation: Callable[[mx.array], mx.array], x: mx.array, axis: int
) -> mx.array:
    dtype, (x,) = widened(name, x)
    if x.shape[normalize_axis(name, axis, x.ndim)] % 2:
        raise ValueError(f"[{name}] Cannot halve axis {axis} of the shape {x.shape}.")
    gate, value = mx.split(x, 2, axis)
    return (activation(gate) * value).astype(dtype)


@op
def swiglu(x: mx.array, axis: int = -1, *, stream: StreamOrDevice = None) -> mx.array:
    """`silu` of the first half of `x` along `axis`, times the second half."""
    return _gated("swiglu", nn.silu, x, axis)


@op
def geglu(
    x: mx.array, axis: int = -1, *, approximate: bool = False, stream: StreamOrDevice = None
) -> mx.array:
    """`gelu`, or `gelu_approx`, of the first half of `x` along `axis`, times the second half."""
    return _gated("geglu", nn.gelu_approx if approximate else nn.gelu, x, axis)


@op
def reglu(x: mx.array, axis: int = -1, *, stream: StreamOrDevice = None) -> mx.array:
    """`relu` of the first half of `x` along `axis`, times the second half."""
    return _gated("reglu", nn.relu, x, axis)


@op
def hardsigmoid(x: mx.array, *, stream: StreamOrDevice = None) -> mx.array:
    """`relu6(x + 3) / 6`."""
    dtype, (x,) = widened("hardsigmoid", x)
    return (nn.relu6(x + 3) / 6).astype(dtype)


@op
def threshold(
    x: mx.array, threshold: float, value: float, *, stream: StreamOrDevice = None
) -> mx.array:
    """`value` where `x` is at most `threshold`, and `x` elsewhere."""
    x = as_array(x)
    # Rounding the threshold to a half type would move elements across it.
    return mx.where(widened("threshold", x)[1][0] <= threshold, value, x)


@op
def safe_softmax(x: mx.array, axis: int = -1, *, stream: StreamOrDevice = None) -> mx.array:
    """`softmax`, but a line that is all -inf gives zeros, with a gradient of zero, and not NaN."""
    dtype, (x,) = widened("safe_softmax", x)
    is_masked = mx.all(x == -math.inf, axis, keepdims=True)
    return mx.where(is_masked, 0, mx.softmax(mx.where(is_masked, 0, x), axis)).astype(dtype)
