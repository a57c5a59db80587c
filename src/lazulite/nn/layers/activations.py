"""Activation functions, and a layer for each. The evaluator fuses each into one pass."""

import math

import lazulite.core as mx
from lazulite._native import as_array
from lazulite.core.kit.precision import narrow, widen
from lazulite.nn.layers.base import Module

_SELU_ALPHA = 1.6732632423543772
_SELU_SCALE = 1.0507009873554805


def relu(x: mx.array) -> mx.array:
    """`max(x, 0)`."""
    return mx.maximum(x, 0)


def relu2(x: mx.array) -> mx.array:
    """`max(x, 0)**2`."""
    return mx.square(mx.maximum(x, 0))


def relu6(x: mx.array) -> mx.array:
    """`x` clipped to [0, 6]."""
    return mx.minimum(mx.maximum(x, 0), 6.0)


def leaky_relu(x: mx.array, negative_slope: float = 0.01) -> mx.array:
    """`max(negative_slope * x, x)`."""
    return mx.maximum(negative_slope * x, x)


def prelu(x: mx.array, alpha: mx.array) -> mx.array:
    """`x` where it is positive, and `alpha * x` elsewhere."""
    return mx.where(x > 0, x, alpha * x)


def _exponential_unit(x: mx.array, alpha: float, rate: float) -> mx.array:
    positive = x > 0
    # The branch that is not taken must not overflow either, or its gradient would be NaN.
    return mx.where(positive, x, alpha * mx.expm1(mx.where(positive, 0, x) * rate))


def elu(x: mx.array, alpha: float = 1.0) -> mx.array:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    return _exponential_unit(x, alpha, 1)


def celu(x: mx.array, alpha: float = 1.0) -> mx.array:
    """`x` where it is positive, and `alpha * (exp(x / alpha) - 1)` elsewhere."""
    return _exponential_unit(x, alpha, 1 / alpha)


def selu(x: mx.array) -> mx.array:
    """`elu`, with the alpha and scale that keep a standard normal input's mean and variance."""
    return _SELU_SCALE * elu(x, _SELU_ALPHA)


def sigmoid(x: mx.array) -> mx.array:
    """`1 / (1 + exp(-x))`."""
    return mx.sigmoid(x)


def log_sigmoid(x: mx.array) -> mx.array:
    """`log(sigmoid(x))`, accurate for any `x`."""
    return -softplus(-x)


def silu(x: mx.array) -> mx.array:
    """`x * sigmoid(x)`, also called swish."""
    return x * mx.sigmoid(x)


def tanh(x: mx.array) -> mx.array:
    """The hyperbolic tangent."""
    return mx.tanh(x)


def softplus(x: mx.array) -> mx.array:
    """`log(1 + exp(x))`, accurate for any `x`."""
    return mx.logaddexp(x, 0)


def softsign(x: mx.array) -> mx.array:
    """`x / (1 + abs(x))`."""
    return x / (1 + mx.abs(x))


def mish(x: mx.array) -> mx.array:
    """`x * tanh(softplus(x))`."""
    x = as_array(x)
    wide = widen(x)
    return narrow(wide * mx.tanh(softplus(wide)), x.dtype)


def gelu(x: mx.array) -> mx.array:
    """`x` times the standard normal distribution function of `x`."""
    x = as_array(x)
    wide = widen(x)
    return narrow(wide * (0.5 + 0.5 * mx.erf(wide * math.sqrt(0.5))), x.dtype)


def gelu_approx(x: mx.array) -> mx.array:
    """`gelu` within 0.0005: `x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3)))`."""
    x = as_array(x)
    wide = widen(x)
    inner = wide * (1 + 0.044715 * wide * wide)
    # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel in the negative tail.
    return narrow(wide * mx.sigmoid(math.sqrt(8 / math.pi) * inner), x.dtype)


def gelu_fast_approx(x: mx.array) -> mx.array:
    """`gelu` within 0.021: `x * sigmoid(1.702 * x)`."""
    return x * mx.sigmoid(1.702 * x)


def glu(x: mx.array, axis: int = -1) -> mx.array:
    """The first half of `x` along `axis`, times the sigmoid of the second half."""
    value, gate = mx.split(x, 2, axis)
    return value * mx.sigmoid(gate)


def hard_tanh(x: mx.array, min_val: float = -1.0, max_val: float = 1.0) -> mx.array:
    """`x` clipped to [min_val, max_val]."""
    return mx.minimum(mx.maximum(x, min_val), max_val)


def hardswish(x: mx.array) -> mx.array:
    """`x * relu6(x + 3) / 6`."""
    return x * (relu6(x + 3) / 6)


def hard_shrink(x: mx.array, lambd: float = 0.5) -> mx.array:
    """Zero within `lambd` of zero, and `x` elsewhere."""
    return mx.where(mx.abs(x) <= lambd, 0, x)


def softshrink(x: mx.array, lambd: float = 0.5) -> mx.array:
    """`x` moved towards zero by `lambd`, and no further than zero."""
    return mx.where(mx.abs(x) <= lambd, 0, x - mx.sign(x) * lambd)


def step(x: mx.array, threshold: float = 0.0) -> mx.array:
    """1 where `x` reaches `threshold`, and 0 elsewhere, as int32."""
    return (x >= threshold).astype(mx.int32)


def softmax(x: mx.array, axis: int = -1) -> mx.array:
    """`exp(x)`, scaled to sum to one along `axis`."""
    return mx.softmax(x, axis=axis)


def softmin(x: mx.array, axis: int = -1) -> mx.array:
    """`softmax(-x)`."""
    return mx.softmax(-x, axis=axis)


def log_softmax(x: mx.array, axis: int = -1) -> mx.array:
    """`log(softmax(x))`, accurate also when all of `x` shares a huge offset."""
    shifted = widen(x) - mx.stop_gradient(mx.max(x, axis, keepdims=True))
    return narrow(shifted - mx.logsumexp(shifted, axis, keepdims=True), x.dtype)


class ReLU(Module):
    """`relu` as a layer."""

    def __call__(self, x: mx.array) -> mx.array:
        return relu(x)


class ReLU2(Module):
    """`relu2` as a layer."""

    def __call__(self, x: mx.array) -> mx.array:
        return relu2(x)


class ReLU6(Module):
    """`relu6` as a layer."""

    def __call__(self, x: mx.array) -> mx.array:
        return relu6(x)


class SELU(Module):
    """`selu` as a layer."""

    def __call__(self, x: mx.array) -> mx.array:
        return selu(x)


class Sigmoid(Module):
    """`sigmoid` as a layer."""

    def __call__(self, x: mx.array) -> mx.array:
        return sigmoid(x)


class LogSigmoid(Module):
    """`log_sigmoid` as a layer."""

    def __call__(self, x: mx.array) -> mx.array:
        return log_sigmoid(x)


class SiLU(Module):
    """`silu` as a layer."""

    def __call__(self, x: mx.array) -> mx.array:
        return silu(x)


class Tanh(Module):
    """`tanh` as a layer."""

    def __call__(self, x: mx.array) -> mx.array:
        return tanh(x)


class Softplus(Module):
    """`softplus` as a layer."""

    def __call__(self, x: mx.array) -> mx.array:
        return softplus(x)


class Softsign(Module):
    """`softsign` as a layer."""

    def __call__(self, x: mx.array) -> mx.array:
        return softsign(x)


class Mish(Module):
    """`mish` as a layer."""

    def __call__(self, x: mx.array) -> mx.array:
        return mish(x)


class HardTanh(Module):
    """`hard_tanh` as a layer."""

    def __call__(self, x: mx.array) -> mx.array:
        return hard_tanh(x)


class Hardswish(Module):
    """`hardswish` as a layer."""

    def __call__(self, x: mx.array) -> mx.array:
        return hardswish(x)


class Softmax(Module):
    """`softmax` as a layer, over the last axis."""

    def __call__(self, x: mx.array) -> mx.array:
        return softmax(x)


class Softmin(Module):
    """`softmin` as a layer, over the last axis."""

    def __call__(self, x: mx.array) -> mx.array:
        return softmin(x)


class LogSoftmax(Module):
    """`log_softmax` as a layer, over the last axis."""

    def __call__(self, x: mx.array) -> mx.array:
        return log_softmax(x)


class LeakyReLU(Module):
    """`leaky_relu` as a layer."""

    def __init__(self, negative_slope: float = 0.01) -> None:
        super().__init__()
        self.negative_slope = negative_slope

    def __call__(self, x: mx.array) -> mx.array:
        return leaky_relu(x, self.negative_slope)


class ELU(Module):
    """`elu` as a layer."""

    def __init__(self, alpha: float = 1.0) -> None:
        super().__init__()
        self.alpha = alpha

    def __call__(self, x: mx.array) -> mx.array:
        return elu(x, self.alpha)


class CELU(Module):
    """`celu` as a layer."""

    def __init__(self, alpha: float = 1.0) -> None:
        super().__init__()
        self.alpha = alpha

    def __call__(self, x: mx.array) -> mx.array:
        return celu(x, self.alpha)


class GLU(Module):
    """`glu` as a layer."""

    def __init__(self, axis: int = -1) -> None:
        super().__init__()
        self.axis = axis

    def __call__(self, x: mx.array) -> mx.array:
        return glu(x, self.axis)


class HardShrink(Module):
    """`hard_shrink` as a layer."""

    def __init__(self, lambd: float = 0.5) -> None:
        super().__init__()
        self.lambd = lambd

    def __call__(self, x: mx.array) -> mx.array:
        return hard_shrink(x, self.lambd)


class Softshrink(Module):
    """`softshrink` as a layer."""

    def __init__(self, lambd: float = 0.5) -> None:
        super().__init__()
        self.lambd = lambd

    def __call__(self, x: mx.array) -> mx.array:
        return softshrink(x, self.lambd)


class Step(Module):
    """`step` as a layer."""

    def __init__(self, threshold: float = 0.0) -> None:
        super().__init__()
        self.threshold = threshold

    def __call__(self, x: mx.array) -> mx.array:
        return step(x, self.threshold)


class PReLU(Module):
    """`prelu` with learned slopes that start at `init`: one for all, or one for each channel."""

    def __init__(self, num_parameters: int = 1, init: float = 0.25) -> None:
        super().__init__()
        self.weight = mx.full((num_parameters,), float(init))

    def __call__(self, x: mx.array) -> mx.array:
        return prelu(x, self.weight)


_GELU_FORMS = {"none": gelu, "precise": gelu_approx, "tanh": gelu_approx, "fast": gelu_fast_approx}


class GELU(Module):
    """`gelu` as a layer; `gelu_approx` for "precise" or "tanh"; `gelu_fast_approx` for "fast"."""

    def __init__(self, approx: str = "none") -> None:
        super().__init__()
        if approx not in _GELU_FORMS:
            raise ValueError(f"[GELU] 'approx' must be one of {list(_GELU_FORMS)}, not {approx!r}.")
        self.approx = approx

    def __call__(self, x: mx.array) -> mx.array:
        return _GELU_FORMS[self.approx](x)
