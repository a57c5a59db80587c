"""Ops that join, repeat, pad and rearrange elements."""

from collections.abc import Sequence
from typing import Literal

import lazulite.core as mx
from lazulite._native import as_array
from lazulite.core.kit.arguments import axis_or_flat, normalize_axes, normalize_axis, slice_axis
from lazulite.core.kit.op import ScalarOrArray, StreamOrDevice, op
from lazulite.ops._common import at_least, evaluated, integers, require_choice

__all__ = ["diag_embed", "hstack", "pad", "repeat", "sliding_window_view", "vstack"]


@op
def hstack(arrays: Sequence[mx.array], *, stream: StreamOrDevice = None) -> mx.array:
    """The arrays joined along their second axis; vectors and numbers end to end."""
    parts = [a if a.ndim else a[None] for a in map(as_array, arrays)]
    return mx.concatenate(parts, 1 if parts and parts[0].ndim > 1 else 0)


@op
def vstack(arrays: Sequence[mx.array], *, stream: StreamOrDevice = None) -> mx.array:
    """The arrays joined along their first axis; a vector or a number is one row."""
    return mx.concatenate([a[(None,) * max(2 - a.ndim, 0)] for a in map(as_array, arrays)], 0)


@op
def repeat(
    a: mx.array,
    repeats: int | Sequence[int] | mx.array,
    axis: int | None = None,
    *,
    size: int | None = None,
    stream: StreamOrDevice = None,
) -> mx.array:
    """Slice i of `a` `repeats[i]` times in a row, along `axis` or in the flattened array.

    It evaluates `repeats`, unless `size` gives the length of the result. That may cut the result
    short; a size above the sum of the repeats raises when the result is evaluated.
    """
    a, axis = axis_or_flat("repeat", a, axis)
    counts, length = integers("repeat", "repeats", repeats), a.shape[axis]
    if counts.shape not in ((), (1,), (length,)):
        raise ValueError(f"[repeat] Expected 1 or {length} repeats, but received {counts.shape}.")
    counts = mx.broadcast_to(counts, (length,))
    if size is None:
        known = evaluated("repeat", counts, "Give its length as size=.")
        at_least("repeat", "repeats", min(known, default=0), 0)
        size = sum(known)
    places = mx.arange(at_least("repeat", "a size", size, 0))
    return mx.take(a, mx.searchsorted(mx.cumsum(counts), places, "right"), axis)


@op
def pad(
    a: mx.array,
    pad_width: Sequence[tuple[int, int]],
    mode: Literal["constant", "edge", "reflect", "symmetric", "wrap"] = "constant",
    constant_values: ScalarOrArray = 0,
    *,
    stream: StreamOrDevice = None,
) -> mx.array:
    """`mx.pad` with a (before, after) pair for each axis, where a negative width crops first.

    The mode "wrap" continues each axis from its other end.
    """
    require_choice("pad", "a mode", mode, ("constant", "edge", "reflect", "symmetric", "wrap"))
    a = as_array(a)
    if len(pad_width) != a.ndim:
        raise ValueError(f"[pad] Expected a pair for each of {a.ndim} axes, not {pad_width}.")
    widths = []
    for axis, (before, after) in enumerate(pad_width):
        start, stop = max(-before, 0), a.shape[axis] - max(-after, 0)
        if start > stop:
            raise ValueError(f"[pad] Cannot crop {before, after} from axis {axis} of {a.shape}.")
        a = slice_axis(a, axis, slice(start, stop))
        widths.append((max(before, 0), max(after, 0)))
    if mode != "wrap":
        return mx.pad(a, widths, mode, constant_values)
    for axis, (before, after) in enumerate(widths):
        if before or after:
            size = at_least("pad", "a size to wrap", a.shape[axis], 1)
            a = mx.take(a, mx.arange(-before, size + after) % size, axis)
    return a


@op
def diag_embed(
    a: mx.array, offset: int = 0, axis1: int = -2, axis2: int = -1, *, stream: StreamOrDevice = None
) -> mx.array:
    """Matrices on `axis1` and `axis2`, whose diagonal `offset` holds the last axis of `a`."""
    a = as_array(a)
    length = a.shape[normalize_axis("diag_embed", -1, a.ndim)]
    axes = normalize_axes("diag_embed", (axis1, axis2), a.ndim + 1)
    side, steps = length + abs(offset), mx.arange(length)
    matrices = mx.zeros((*a.shape[:-1], side, side), a.dtype)
    matrices[..., steps + max(-offset, 0), steps + max(offset, 0)] = a
    order = [*(axis for axis in range(a.ndim + 1) if axis not in axes), *axes]
    return matrices.transpose([order.index(axis) for axis in range(a.ndim + 1)])


@op
def sliding_window_view(
    a: mx.array, window_size: int, axis: int = -1, step: int = 1, *, stream: StreamOrDevice = None
) -> mx.array:
    """Every `step`th window along `axis`, with its elements on a new last axis. It is a copy."""
    name, a = "sliding_window_view", as_array(a)
    axis = normalize_axis(name, axis, a.ndim)
    if at_least(name, "a window_size", window_size, 1) > a.shape[axis]:
        raise ValueError(f"[{name}] A window of {window_size} exceeds axis {axis} of {a.shape}.")
    starts = mx.arange(0, a.shape[axis] - window_size + 1, at_least(name, "a step", step, 1))
    return mx.take(a, starts[:, None] + mx.arange(window_size), axis).moveaxis(axis + 1, -1)
