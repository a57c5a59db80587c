"""Clipping of gradients by their joint norm."""

from typing import Any

import lazulite.core as mx
from lazulite.nn._precision import widen
from lazulite.utils import tree_flatten, tree_map

_EPS = 1e-6


def clip_grad_norm(grads: Any, max_norm: float | mx.array) -> tuple[Any, mx.array]:
    """Scales a tree of gradients by `min(max_norm / (norm + 1e-6), 1)`, and gives their norm too.

    The result and its derivatives are right even where the sum of squares would overflow. Each
    gradient keeps its type. Complex ones are squared as they are, with no conjugate, as in MLX.
    """
    if not isinstance(max_norm, mx.array) and max_norm < 0:
        raise ValueError(f"[clip_grad_norm] 'max_norm' must be zero or more, not {max_norm}.")
    leaves = [leaf for _, leaf in tree_flatten(grads) if leaf.size]
    if not leaves:
        return grads, mx.array(0.0)

    # Everything is computed in units in which the largest value is about one.
    unit = _inverse_magnitude(leaves)
    squares = mx.sum(mx.stack([mx.sum(mx.square(leaf * unit)) for leaf in leaves]))
    is_zero = squares == 0  # The square root has no derivative there.
    norm = mx.where(is_zero, 0, mx.sqrt(mx.where(is_zero, 1, squares)))
    divisor = norm + _EPS * unit

    limit = mx.array(max_norm, unit.dtype)
    within = limit / divisor * unit >= 1
    # Two factors, since their product can underflow. An infinite limit is kept out of the branch
    # that is not taken, whose derivative would be NaN.
    first = mx.where(within, 1, unit)
    second = mx.where(within, 1, mx.where(within, 0, limit) / divisor)

    def scale(gradient: mx.array) -> mx.array:
        scaled = gradient * first * second
        return (
            scaled.astype(gradient.dtype) if mx.issubdtype(gradient.dtype, mx.inexact) else scaled
        )

    return tree_map(scale, grads), norm / unit


def _inverse_magnitude(leaves: list[mx.array]) -> mx.array:
    """A power of two, so exact as a factor, that brings the largest value near one."""
    largest = mx.max(mx.stack([widen(mx.max(mx.abs(mx.stop_gradient(g)))) for g in leaves]))
    exponent = mx.floor(mx.log2(largest))
    # The factor must be a normal number, and its square, which second derivatives meet, finite.
    lowest, highest = (-500, 1022) if exponent.dtype == mx.float64 else (-60, 126)
    return 2.0 ** -mx.clip(exponent, lowest, highest)
