"""Initialisers. Each function here makes one that maps an array to a new one of the same shape.

For example, `model.apply(nn.init.normal(std=0.02))` draws all of a model's parameters again.
"""

import math
from collections.abc import Callable
from typing import Literal, Protocol, TypeAlias

import lazulite.core as mx

__all__ = [
    "constant",
    "glorot_normal",
    "glorot_uniform",
    "he_normal",
    "he_uniform",
    "identity",
    "normal",
    "orthogonal",
    "sparse",
    "uniform",
]

_Initializer: TypeAlias = Callable[[mx.array], mx.array]
_Mode: TypeAlias = Literal["fan_in", "fan_out"]


class _Glorot(Protocol):
    def __call__(self, a: mx.array, gain: float = 1.0) -> mx.array: ...


class _He(Protocol):
    def __call__(self, a: mx.array, mode: _Mode = "fan_in", gain: float = 1.0) -> mx.array: ...


def constant(value: float, dtype: mx.Dtype = mx.float32) -> _Initializer:
    """Fills with `value`."""

    def initializer(a: mx.array) -> mx.array:
        return mx.full(a.shape, value, dtype)

    return initializer


def normal(mean: float = 0.0, std: float = 1.0, dtype: mx.Dtype = mx.float32) -> _Initializer:
    """Draws from a normal distribution."""

    def initializer(a: mx.array) -> mx.array:
        return mx.random.normal(a.shape, dtype, mean, std)

    return initializer


def uniform(low: float = 0.0, high: float = 1.0, dtype: mx.Dtype = mx.float32) -> _Initializer:
    """Draws uniformly from [low, high)."""

    def initializer(a: mx.array) -> mx.array:
        return mx.random.uniform(low, high, a.shape, dtype)

    return initializer


def identity(dtype: mx.Dtype = mx.float32) -> _Initializer:
    """Gives the identity matrix."""

    def initializer(arr: mx.array) -> mx.array:
        rows, columns = _matrix_shape("identity", arr)
        if rows != columns:
            raise ValueError(f"[init.identity] The matrix must be square, not {arr.shape}.")
        return mx.eye(rows, dtype=dtype)

    return initializer


def glorot_normal(dtype: mx.Dtype = mx.float32) -> _Glorot:
    """Draws from a normal distribution of variance `gain**2 * 2 / (fan_in + fan_out)`."""

    def initializer(a: mx.array, gain: float = 1.0) -> mx.array:
        fans = _fan("glorot_normal", a, "fan_in") + _fan("glorot_normal", a, "fan_out")
        return mx.random.normal(a.shape, dtype, scale=gain * math.sqrt(2 / fans))

    return initializer


def glorot_uniform(dtype: mx.Dtype = mx.float32) -> _Glorot:
    """Draws uniformly, with the variance of `glorot_normal`."""

    def initializer(a: mx.array, gain: float = 1.0) -> mx.array:
        fans = _fan("glorot_uniform", a, "fan_in") + _fan("glorot_uniform", a, "fan_out")
        bound = gain * math.sqrt(6 / fans)
        return mx.random.uniform(-bound, bound, a.shape, dtype)

    return initializer


def he_normal(dtype: mx.Dtype = mx.float32) -> _He:
    """Draws from a normal distribution of variance `gain**2 / fan`; `mode` names the fan."""

    def initializer(a: mx.array, mode: _Mode = "fan_in", gain: float = 1.0) -> mx.array:
        return mx.random.normal(a.shape, dtype, scale=gain / math.sqrt(_fan("he_normal", a, mode)))

    return initializer


def he_uniform(dtype: mx.Dtype = mx.float32) -> _He:
    """Draws uniformly, with the variance of `he_normal`."""

    def initializer(a: mx.array, mode: _Mode = "fan_in", gain: float = 1.0) -> mx.array:
        bound = gain * math.sqrt(3 / _fan("he_uniform", a, mode))
        return mx.random.uniform(-bound, bound, a.shape, dtype)

    return initializer


def sparse(
    sparsity: float, mean: float = 0.0, std: float = 1.0, dtype: mx.Dtype = mx.float32
) -> _Initializer:
    """Draws a normal matrix, and zeroes the fraction `sparsity` of each row, rounded up."""
    if not 0 <= sparsity <= 1:
        raise ValueError(f"[init.sparse] The sparsity must be in [0, 1], not {sparsity}.")

    def initializer(a: mx.array) -> mx.array:
        _, columns = _matrix_shape("sparse", a)
        ranks = mx.argsort(mx.argsort(mx.random.uniform(shape=a.shape), 1), 1)
        values = mx.random.normal(a.shape, dtype, mean, std)
        return mx.where(ranks < math.ceil(sparsity * columns), 0, values)

    return initializer


def orthogonal(gain: float = 1.0, dtype: mx.Dtype = mx.float32) -> _Initializer:
    """Draws a matrix with orthonormal rows, or columns if those are fewer, times `gain`."""

    def initializer(a: mx.array) -> mx.array:
        rows, columns = _matrix_shape("orthogonal", a)
        tall = mx.random.normal((max(rows, columns), min(rows, columns)))
        q, r = mx.linalg.qr(tall.astype(mx.float64) if dtype == mx.float64 else tall)
        q = mx.where(mx.diagonal(r) < 0, -q, q)  # Or the factorisation's own signs would bias it.
        return (gain * (q if rows >= columns else q.T)).astype(dtype)

    return initializer


def _matrix_shape(name: str, a: mx.array) -> tuple[int, ...]:
    if a.ndim != 2:
        raise ValueError(f"[init.{name}] The array must have 2 dimensions, not shape {a.shape}.")
    return a.shape


def _fan(name: str, a: mx.array, mode: _Mode) -> int:
    """How many inputs feed an output, or the reverse, for weights (outputs, *kernel, inputs)."""
    if a.ndim < 2:
        raise ValueError(
            f"[init.{name}] The array must have at least 2 dimensions, not shape {a.shape}."
        )
    if mode not in ("fan_in", "fan_out"):
        raise ValueError(f"[init.{name}] The mode must be 'fan_in' or 'fan_out', not {mode!r}.")
    return max(1, math.prod(a.shape[1:] if mode == "fan_in" else a.shape[:-1]))
