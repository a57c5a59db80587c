"""Ops that join, split, repeat, roll and pad arrays."""

import itertools
from collections.abc import Sequence
from operator import index
from typing import Any, Literal, SupportsIndex

from lazulite import _native
from lazulite._native import array, as_array
from lazulite.core.kit.arguments import (
    Ints,
    as_dtype,
    as_ints,
    axis_or_flat,
    flatten_all,
    is_sequence,
    new_handle,
    normalize_axis,
    slice_axis,
)
from lazulite.core.kit.op import ArgumentError, Axes, ScalarOrArray, StreamOrDevice, op
from lazulite.core.ops.creation import arange, full
from lazulite.core.ops.elementwise import maximum, minimum

__all__ = ["concat", "concatenate", "pad", "repeat", "roll", "split", "stack", "tile", "unstack"]


@op
def concatenate(
    arrays: Sequence[array], axis: int | None = 0, *, stream: StreamOrDevice = None
) -> array:
    """The arrays joined along an axis that they have, or flattened and joined."""
    parts = [as_array(a) for a in arrays]
    if axis is None:
        return _native.concatenate([flatten_all(part) for part in parts], 0)
    return _native.concatenate(parts, index(axis))


concat = concatenate


@op
def stack(arrays: Sequence[array], axis: int | None = 0, *, stream: StreamOrDevice = None) -> array:
    """Arrays of one shape joined along a new axis."""
    parts = [as_array(a) for a in arrays]
    if not parts:
        raise ValueError("[stack] Expected at least one array.")
    shape = _native.peek_shape(parts[0])
    for part in parts:
        if _native.peek_shape(part) != shape:
            raise ValueError(f"[stack] The shapes {shape} and {part.shape} differ.")
    axis = normalize_axis("stack", 0 if axis is None else axis, len(shape) + 1)
    return _native.concatenate([_native.expand_dims(part, (axis,)) for part in parts], axis)


@op
def unstack(x: array, /, *, axis: int = 0, stream: StreamOrDevice = None) -> tuple[array, ...]:
    """The slices of `x` along `axis`, without that axis."""
    x = as_array(x)
    axis = normalize_axis("unstack", axis, x.ndim)
    return tuple(slice_axis(x, axis, i) for i in range(x.shape[axis]))


@op
def split(
    a: array, /, indices_or_sections: Ints, axis: int = 0, *, stream: StreamOrDevice = None
) -> list[array]:
    """`a` cut along `axis` into a number of equal parts, or before each of the given indices."""
    a = as_array(a)
    axis = normalize_axis("split", axis, a.ndim)
    cuts = as_ints(indices_or_sections)
    if not is_sequence(indices_or_sections):
        sections, size = cuts[0], a.shape[axis]
        if sections <= 0 or size % sections:
            raise ValueError(f"[split] Cannot cut {size} elements into {sections} equal parts.")
        cuts = tuple(size // sections * i for i in range(1, sections))
    bounds = itertools.pairwise([None, *cuts, None])
    return [slice_axis(a, axis, slice(start, stop)) for start, stop in bounds]


def _repeat_at(a: array, place: int, count: int) -> array:
    """`a` repeated along a new axis."""
    expanded = _native.expand_dims(a, (place,))
    if 0 < count <= 4:  # a few long copies are faster than many tiny ones
        return _native.concatenate([expanded] * count, place)
    shape = a.shape
    return _native.broadcast(expanded, (*shape[:place], count, *shape[place:]))


@op
def repeat(
    array: array, repeats: SupportsIndex, axis: int | None = None, *, stream: StreamOrDevice = None
) -> array:
    """Each element `repeats` times in a row, along `axis` or in the flattened array."""
    a, axis = axis_or_flat("repeat", array, axis)
    if index(repeats) < 0:
        raise ValueError(f"[repeat] The number of repeats cannot be negative, but is {repeats}.")
    return _native.flatten(_repeat_at(a, axis + 1, index(repeats)), axis, axis + 1)


@op
def tile(a: array, reps: Ints, /, *, stream: StreamOrDevice = None) -> array:
    """`a` laid side by side, `reps` times along each of the last axes."""
    a, counts = as_array(a), as_ints(reps)
    if any(count < 0 for count in counts):
        raise ValueError(f"[tile] The repetitions cannot be negative, but are {counts}.")
    ndim = max(a.ndim, len(counts))
    shape = (1,) * (ndim - a.ndim) + a.shape
    pairs = list(zip((1,) * (ndim - len(counts)) + counts, shape, strict=True))
    a = _native.reshape(a, [each for size in shape for each in (1, size)])
    a = _native.broadcast(a, [each for pair in pairs for each in pair])
    return _native.reshape(a, [count * size for count, size in pairs])


def _roll_axis(a: array, shift: int, axis: int) -> array:
    size = a.shape[axis]
    cut = -shift % size if size else 0
    if cut == 0:
        return new_handle(a)
    parts = [slice_axis(a, axis, slice(cut, None)), slice_axis(a, axis, slice(cut))]
    return _native.concatenate(parts, axis)


@op
def roll(a: array, /, shift: Ints, axis: Axes = None, *, stream: StreamOrDevice = None) -> array:
    """`a` shifted towards higher indices, with what falls off the end coming in at the start.

    Without `axis` the flattened array rolls, and the shape is kept.
    """
    a, shifts = as_array(a), as_ints(shift)
    if axis is None:
        return _native.reshape(_roll_axis(flatten_all(a), sum(shifts), 0), a.shape)
    axes = as_ints(axis)
    if not is_sequence(axis):
        shifts = (sum(shifts),)
    elif not is_sequence(shift):
        shifts *= len(axes)
    if len(shifts) != len(axes):
        raise ValueError(f"[roll] Expected a shift for each of the axes {axes}, but got {shifts}.")
    for each_shift, each_axis in zip(shifts, axes, strict=True):
        a = _roll_axis(a, each_shift, normalize_axis("roll", each_axis, a.ndim))
    return new_handle(a)


def _pad_widths(pad_width: Any, ndim: int) -> list[tuple[int, int]]:
    is_nested = is_sequence(pad_width) and all(map(is_sequence, pad_width))
    given = [as_ints(each) for each in pad_width] if is_nested else [as_ints(pad_width)]
    if len(given) not in (1, ndim) or any(len(each) not in (1, 2) for each in given):
        raise ArgumentError(
            f"[pad] Expected a width, a pair, or a pair for each of {ndim} axes, "
            f"but received {pad_width}."
        )
    if any(min(each) < 0 for each in given):
        raise ValueError(f"[pad] Widths cannot be negative, but received {pad_width}.")
    return [(each[0], each[-1]) for each in (given * ndim if len(given) == 1 else given)]


def _pad_from_inside(a: array, axis: int, before: int, after: int, mode: str) -> array:
    size = a.shape[axis]
    if size == 0:
        raise ValueError(f"[pad] Axis {axis} is empty, so mode {mode!r} has nothing to repeat.")

    def margin(start: int, stop: int) -> array:
        places = arange(start, stop)
        if mode == "edge" or size == 1:
            places = minimum(maximum(places, 0), size - 1)
        elif mode == "reflect":
            places %= 2 * size - 2
            places = minimum(places, 2 * size - 2 - places)
        else:
            places %= 2 * size
            places = minimum(places, 2 * size - 1 - places)
        return _native.gather(a, [places], (axis,), axis)

    return _native.concatenate([margin(-before, 0), a, margin(size, size + after)], axis)


@op
def pad(
    a: array,
    pad_width: Ints | Sequence[Sequence[int]],
    mode: Literal["constant", "edge", "reflect", "symmetric"] = "constant",
    constant_values: ScalarOrArray = 0,
    *,
    stream: StreamOrDevice = None,
) -> array:
    """`a` with margins: one width, one (before, after) pair, or a pair for each axis.

    The margins hold `constant_values`, the edge's value, or the array mirrored without ("reflect")
    or with ("symmetric") its edge.
    """
    a = as_array(a)
    widths = _pad_widths(pad_width, a.ndim)
    if mode == "constant":
        pairs = list(zip(a.shape, widths, strict=True))
        shape = [before + size + after for size, (before, after) in pairs]
        value = as_dtype(constant_values, a.dtype)
        if value.size != 1:
            raise ValueError(f"[pad] Expected one constant value, but received {value.shape}.")
        padded = full(shape, value.reshape(()))
        padded[tuple(slice(before, before + size) for size, (before, _) in pairs)] = a
        return padded
    if mode not in ("edge", "reflect", "symmetric"):
        raise ValueError(
            f"[pad] Expected mode 'constant', 'edge', 'reflect' or 'symmetric', but got {mode!r}."
        )
    for axis, (before, after) in enumerate(widths):
        if before or after:
            a = _pad_from_inside(a, axis, before, after, mode)
    return new_handle(a)
