"""Scaling a tree of gradients so that their joint norm stays within a limit."""

from typing import Any

import lazulite.core as mx
from lazulite.core.kit.precision import widen
from lazulite.utils import tree_flatten, tree_map

_EPS = 1e-6


def clip_by_norm(
    name: str, grads: Any, max_norm: float | mx.array, group: mx.distributed.Group | None
) -> tuple[Any, mx.array]:
    """The clipped tree and its norm, which with a `group` is that of all its processes' trees."""
    if not isinstance(max_norm, mx.array) and max_norm < 0:
        raise ValueError(f"[{name}] 'max_norm' must be zero or more, not {max_norm}.")
    leaves = [leaf for _, leaf in tree_flatten(grads) if leaf.size]
    if not leaves:
        return grads, mx.array(0.0)

    # Everything is computed in units in which the largest value is about one.
    unit = _inverse_magnitude(leaves, group)
    squares = mx.sum(mx.stack([mx.sum(mx.square(leaf * unit)) for leaf in leaves]))
    if group is not None:
        squares = mx.distributed.all_sum(squares, group=group)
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


def _inverse_magnitude(leaves: list[mx.array], group: mx.distributed.Group | None) -> mx.array:
    """A power of two, so exact as a factor, that brings the largest value near one."""
    largest = mx.max(mx.stack([widen(mx.max(mx.abs(mx.stop_gradient(g)))) for g in leaves]))
    if group is not None:
        largest = mx.distributed.all_max(largest, group=group)
    exponent = mx.floor(mx.log2(largest))
    # The factor must be a normal number, and its square, which second derivatives meet, finite.
    lowest, highest = (-500, 1022) if exponent.dtype == mx.float64 else (-60, 126)
    return 2.0 ** -mx.clip(exponent, lowest, highest)
