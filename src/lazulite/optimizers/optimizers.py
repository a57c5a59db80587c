"""The update rules.

`learning_rate` is a number or a schedule. For float16 and bfloat16 parameters, the state is
float32 and the step is rounded once: in their own types, epsilons vanish and averages stall.
"""

import math
from collections.abc import Sequence

import lazulite.core as mx
from lazulite.core.kit.precision import narrow, widen
from lazulite.optimizers._base import MultiOptimizer, Optimizer, OptimizerState, Rate, State
from lazulite.optimizers._clipping import clip_grad_norm

__all__ = [
    "SGD",
    "AdaDelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Lion",
    "MultiOptimizer",
    "Muon",
    "Optimizer",
    "OptimizerState",
    "RMSprop",
    "clip_grad_norm",
]


def _require(optimizer: Optimizer, name: str, value: object, holds: bool, expected: str) -> None:
    if not holds:
        raise ValueError(f"[{type(optimizer).__name__}] '{name}' must be {expected}, not {value}.")


def _require_betas(optimizer: Optimizer, betas: Sequence[float]) -> None:
    holds = len(betas) == 2 and all(0 <= beta < 1 for beta in betas)
    _require(optimizer, "betas", betas, holds, "two numbers in [0, 1)")


def _zeros(parameter: mx.array, shape: Sequence[int] | None = None) -> mx.array:
    return mx.zeros(parameter.shape if shape is None else shape, widen(parameter).dtype)


def _average(state: State, name: str, decay: float | mx.array, sample: mx.array) -> mx.array:
    """Moves a running average towards `sample`, and returns it."""
    state[name] = average = decay * widen(state[name]) + (1 - decay) * sample
    return average


def _descend(parameter: mx.array, step: mx.array) -> mx.array:
    return narrow(parameter - step, parameter.dtype)


class SGD(Optimizer):
    """Gradient descent: `v = momentum * v + (1 - dampening) * g`, and `w -= rate * v`.

    `weight_decay * w` is added to `g` first. With `nesterov`, the step is `g + momentum * v`.
    Without momentum it is `g`, and `v` takes no memory.
    """

    def __init__(
        self,
        learning_rate: Rate,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        dampening: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        super().__init__()
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError("[SGD] nesterov=True needs a positive momentum and no dampening.")
        self._maybe_schedule("learning_rate", learning_rate)
        self.momentum = momentum
        self.weight_decay = weight_decay
        self.dampening = dampening
        self.nesterov = nesterov

    def init_single(self, parameter: mx.array, state: State) -> None:
        # Without momentum it is never written, so one zero stands for all.
        state["v"] = mx.broadcast_to(_zeros(parameter, ()), parameter.shape)

    def apply_single(self, gradient: mx.array, parameter: mx.array, state: State) -> mx.array:
        g = widen(gradient)
        if self.weight_decay:
            g = g + self.weight_decay * widen(parameter)
        if self.momentum > 0:
            push = (1 - self.dampening) * g if self.dampening else g
            state["v"] = v = self.momentum * state["v"] + push
            g = g + self.momentum * v if self.nesterov else v
        return _descend(parameter, self.learning_rate * g)


class RMSprop(Optimizer):
    """`w -= rate * g / (sqrt(v) + eps)`, where `v` averages `g**2` with decay `alpha`."""

    def __init__(self, learning_rate: Rate, alpha: float = 0.99, eps: float = 1e-8) -> None:
        super().__init__()
        _require(self, "alpha", alpha, alpha >= 0, "zero or more")
        _require(self, "eps", eps, eps > 0, "positive")
        self._maybe_schedule("learning_rate", learning_rate)
        self.alpha = alpha
        self.eps = eps

    def init_single(self, parameter: mx.array, state: State) -> None:
        state["v"] = _zeros(parameter)

    def apply_single(self, gradient: mx.array, parameter: mx.array, state: State) -> mx.array:
        g = widen(gradient)
        v = _average(state, "v", self.alpha, mx.square(g))
        return _descend(parameter, self.learning_rate * g / (mx.sqrt(v) + self.eps))


class Adagrad(Optimizer):
    """`w -= rate * g / (sqrt(v) + eps)`, where `v` is the sum of every `g**2` so far."""

    def __init__(self, learning_rate: Rate, eps: float = 1e-8) -> None:
        super().__init__()
        _require(self, "eps", eps, eps > 0, "positive")
        self._maybe_schedule("learning_rate", learning_rate)
        self.eps = eps

    def init_single(self, parameter: mx.array, state: State) -> None:
        state["v"] = _zeros(parameter)

    def apply_single(self, gradient: mx.array, parameter: mx.array, state: State) -> mx.array:
        g = widen(gradient)
        state["v"] = v = state["v"] + mx.square(g)
        return _descend(parameter, self.learning_rate * g / (mx.sqrt(v) + self.eps))


class AdaDelta(Optimizer):
    """`w -= rate * d`, with `d = sqrt(u + eps) / sqrt(v + eps) * g`.

    `v` averages `g**2` and `u` averages the earlier `d**2`, both with decay `rho`.
    """

    def __init__(self, learning_rate: Rate, rho: float = 0.9, eps: float = 1e-6) -> None:
        super().__init__()
        _require(self, "rho", rho, rho >= 0, "zero or more")
        _require(self, "eps", eps, eps > 0, "positive")
        self._maybe_schedule("learning_rate", learning_rate)
        self.rho = rho
        self.eps = eps

    def init_single(self, parameter: mx.array, state: State) -> None:
        state["v"] = _zeros(parameter)
        state["u"] = _zeros(parameter)

    def apply_single(self, gradient: mx.array, parameter: mx.array, state: State) -> mx.array:
        g = widen(gradient)
        v = _average(state, "v", self.rho, mx.square(g))
        delta = mx.sqrt((widen(state["u"]) + self.eps) / (v + self.eps)) * g
        _average(state, "u", self.rho, mx.square(delta))
        return _descend(parameter, self.learning_rate * delta)


class Adam(Optimizer):
    """`w -= rate * m / (sqrt(v) + eps)`, where `m` and `v` average `g` and `g**2`.

    `betas` are their decays. `bias_correction` makes up for their start at zero, as the paper
    and PyTorch do.
    """

    def __init__(
        self,
        learning_rate: Rate,
        betas: Sequence[float] = [0.9, 0.999],
        eps: float = 1e-8,
        bias_correction: bool = False,
    ) -> None:
        super().__init__()
        _require_betas(self, betas)
        _require(self, "eps", eps, eps >= 0, "zero or more")
        self._maybe_schedule("learning_rate", learning_rate)
        self.betas = list(betas)
        self.eps = eps
        self.bias_correction = bias_correction

    def init_single(self, parameter: mx.array, state: State) -> None:
        state["m"] = _zeros(parameter)
        state["v"] = _zeros(parameter)

    def _corrected_rate_and_eps(self) -> tuple[mx.array, mx.array]:
        """Both corrections, folded into the scalars so that they cost nothing for each weight."""
        # 1 - beta**step, without the cancellation of the first steps.
        first, second = (
            -mx.expm1(self.step * (math.log(beta) if beta else -math.inf)) for beta in self.betas
        )
        root = mx.sqrt(second)
        return self.learning_rate * root / first, self.eps * root

    def apply_single(self, gradient: mx.array, parameter: mx.array, state: State) -> mx.array:
        g = widen(gradient)
        m = _average(state, "m", self.betas[0], g)
        v = _average(state, "v", self.betas[1], mx.square(g))
        eps: float | mx.array
        if self.bias_correction:
            rate, eps = self._once_a_step(self._corrected_rate_and_eps)
        else:
            rate, eps = self.learning_rate, self.eps
        return _descend(parameter, rate * m / (mx.sqrt(v) + eps))


class AdamW(Adam):
    """`Adam`, after shrinking each weight by the fraction `rate * weight_decay`."""

    def __init__(
        self,
        learning_rate: Rate,
        betas: Sequence[float] = [0.9, 0.999],
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        bias_correction: bool = False,
    ) -> None:
        super().__init__(learning_rate, betas, eps, bias_correction)
        self.weight_decay = weight_decay

    def _kept_fraction(self) -> mx.array:
        return 1 - self.learning_rate * self.weight_decay

    def apply_single(self, gradient: mx.array, parameter: mx.array, state: State) -> mx.array:
        w = widen(parameter)
        if self.weight_decay:
            w = w * self._once_a_step(self._kept_fraction)
        return narrow(super().apply_single(gradient, w, state), parameter.dtype)


class Adamax(Adam):
    """`w -= rate * m / (v + eps)`, with Adam's `m`, and `v = max(betas[1] * v, abs(g))`."""

    def __init__(
        self, learning_rate: Rate, betas: Sequence[float] = [0.9, 0.999], eps: float = 1e-8
    ) -> None:
        super().__init__(learning_rate, betas, eps)

    def apply_single(self, gradient: mx.array, parameter: mx.array, state: State) -> mx.array:
        g = widen(gradient)
        m = _average(state, "m", self.betas[0], g)
        state["v"] = v = mx.maximum(self.betas[1] * state["v"], mx.abs(g))
        return _descend(parameter, self.learning_rate * m / (v + self.eps))


class Lion(Optimizer):
    """`w -= rate * (sign(betas[0] * m + (1 - betas[0]) * g) + weight_decay * w)`.

    `m` averages the earlier gradients with decay `betas[1]`. Every weight moves by the whole
    rate, so it needs a smaller one than Adam.
    """

    def __init__(
        self, learning_rate: Rate, betas: Sequence[float] = [0.9, 0.99], weight_decay: float = 0.0
    ) -> None:
        super().__init__()
        _require_betas(self, betas)
        self._maybe_schedule("learning_rate", learning_rate)
        self.betas = list(betas)
        self.weight_decay = weight_decay

    def init_single(self, parameter: mx.array, state: State) -> None:
        state["m"] = _zeros(parameter)

    def apply_single(self, gradient: mx.array, parameter: mx.array, state: State) -> mx.array:
        g = widen(gradient)
        direction = mx.sign(self.betas[0] * state["m"] + (1 - self.betas[0]) * g)
        _average(state, "m", self.betas[1], g)
        if self.weight_decay:
            direction = direction + self.weight_decay * widen(parameter)
        return _descend(parameter, self.learning_rate * direction)


def _root_mean_square(a: mx.array) -> mx.array:
    return mx.sqrt(mx.mean(mx.square(a)))


class Adafactor(Optimizer):
    """Scales steps as Adam does, but keeps only the row and column means of a matrix's `g**2`.

    They decay by `1 - step**decay_rate`, and `eps[0]` is added to them. A step's root mean square
    is clipped to `clip_threshold`, and `beta_1` adds momentum. With `relative_step` the rate is
    `min(0.01, step**-0.5)`, where `warmup_init` puts `1e-6 * step` for 0.01. `scale_parameter`
    multiplies the rate by the parameter's root mean square, or by `eps[1]` if that is more.
    """

    def __init__(
        self,
        learning_rate: Rate | None = None,
        eps: tuple[float, float] = (1e-30, 1e-3),
        clip_threshold: float = 1.0,
        decay_rate: float = -0.8,
        beta_1: float | None = None,
        weight_decay: float = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
    ) -> None:
        super().__init__()
        if learning_rate is not None:
            self._maybe_schedule("learning_rate", learning_rate)
        self.eps = eps
        self.clip_threshold = clip_threshold
        self.decay_rate = decay_rate
        self.beta_1 = beta_1
        self.weight_decay = weight_decay
        self.scale_parameter = scale_parameter
        self.relative_step = relative_step
        self.warmup_init = warmup_init

    def init_single(self, parameter: mx.array, state: State) -> None:
        shape = parameter.shape
        if len(shape) >= 2:
            state["exp_avg_sq_row"] = _zeros(parameter, shape[:-1])
            state["exp_avg_sq_col"] = _zeros(parameter, (*shape[:-2], shape[-1]))
        else:
            state["exp_avg_sq"] = _zeros(parameter)
        if self.beta_1 is not None:
            state["exp_avg"] = _zeros(parameter)

    def _rate_and_decay(self) -> tuple[mx.array, mx.array]:
        step = self.step.astype(mx.float32)
        if self.relative_step:
            rate = mx.minimum(1e-6 * step if self.warmup_init else 1e-2, mx.rsqrt(step))
        else:
            rate = self.learning_rate
        return rate, 1 - step**self.decay_rate

    def apply_single(self, gradient: mx.array, parameter: mx.array, state: State) -> mx.array:
        g, w = widen(gradient), widen(parameter)
        rate, decay = self._once_a_step(self._rate_and_decay)
        if self.scale_parameter:
            rate = rate * mx.maximum(_root_mean_square(w), self.eps[1])

        squares = mx.square(g) + self.eps[0]
        if g.ndim >= 2:
            rows = _average(state, "exp_avg_sq_row", decay, mx.mean(squares, -1))
            columns = _average(state, "exp_avg_sq_col", decay, mx.mean(squares, -2))
            row_scales = mx.rsqrt(rows) * mx.sqrt(mx.mean(rows, -1, keepdims=True))
            step = g * mx.rsqrt(columns)[..., None, :] * row_scales[..., None]
        else:
            step = g * mx.rsqrt(_average(state, "exp_avg_sq", decay, squares))

        step = step * (rate / mx.maximum(_root_mean_square(step) / self.clip_threshold, 1))
        if self.beta_1 is not None:
            step = _average(state, "exp_avg", self.beta_1, step)
        if self.weight_decay:
            step = step + self.weight_decay * rate * w
        return _descend(parameter, step)


def _orthogonalize(matrix: mx.array, steps: int) -> mx.array:
    """Brings the singular values near one, by Keller Jordan's quintic Newton-Schulz iteration."""
    tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if tall else matrix
    x = x / (mx.linalg.norm(x) + 1e-7)
    for _ in range(steps):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * (gram @ gram)) @ x
    return x.T if tall else x


class Muon(Optimizer):
    """Momentum, with the step of each matrix made nearly orthogonal in `ns_steps` iterations.

    It suits hidden layers: give embeddings, output layers and vectors to another optimizer with
    `MultiOptimizer`. Filters count as one row for each output. `weight_decay * w` is added to `g`.
    """

    def __init__(
        self,
        learning_rate: Rate,
        momentum: float = 0.95,
        weight_decay: float = 0.01,
        nesterov: bool = True,
        ns_steps: int = 5,
    ) -> None:
        super().__init__()
        self._maybe_schedule("learning_rate", learning_rate)
        self.momentum = momentum
        self.weight_decay = weight_decay
        self.nesterov = nesterov
        self.ns_steps = ns_steps

    def init_single(self, parameter: mx.array, state: State) -> None:
        state["v"] = _zeros(parameter)

    def apply_single(self, gradient: mx.array, parameter: mx.array, state: State) -> mx.array:
        g = widen(gradient)
        if self.weight_decay:
            g = g + self.weight_decay * widen(parameter)
        step = _average(state, "v", self.momentum, g)
        if self.nesterov:
            step = self.momentum * step + (1 - self.momentum) * g
        rate = self.learning_rate
        if step.ndim >= 2:
            step = _orthogonalize(mx.flatten(step, 1), self.ns_steps).reshape(step.shape)
            rate = rate * math.sqrt(max(1, step.shape[-2] / step.shape[-1]))
        return _descend(parameter, rate * step)
