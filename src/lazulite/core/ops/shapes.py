"""Ops that show the same elements in another shape, order or dtype."""

import math
from collections.abc import Sequence
from operator import index
from typing import SupportsIndex, overload

from lazulite import _native
from lazulite._native import Dtype, array, as_array
from lazulite.core.kit.arguments import Ints, as_ints, normalize_axes, normalize_axis
from lazulite.core.kit.op import Axes, ScalarOrArray, StreamOrDevice, op

__all__ = [
    "as_strided",
    "astype",
    "atleast_1d",
    "atleast_2d",
    "atleast_3d",
    "broadcast_arrays",
    "broadcast_shapes",
    "broadcast_to",
    "contiguous",
    "expand_dims",
    "flatten",
    "flip",
    "matrix_transpose",
    "moveaxis",
    "permute_dims",
    "reshape",
    "squeeze",
    "swapaxes",
    "transpose",
    "unflatten",
    "view",
]


@op
def astype(a: array, /, dtype: Dtype, *, stream: StreamOrDevice = None) -> array:
    """The elements converted to `dtype`."""
    return _native.cast(as_array(a, dtype), dtype)


@op
def view(a: ScalarOrArray, dtype: Dtype, *, stream: StreamOrDevice = None) -> array:
    """The same bytes read as `dtype`. The last axis grows or shrinks with the element size."""
    return _native.view(as_array(a), dtype)


@op
def contiguous(
    a: array, /, allow_col_major: bool = False, *, stream: StreamOrDevice = None
) -> array:
    """`a` laid out row by row, copied only if need be. `allow_col_major` changes nothing."""
    return _native.contiguous(as_array(a))


@op
def reshape(a: array, /, shape: Ints, *, stream: StreamOrDevice = None) -> array:
    """The elements, in row-major order, in a new shape. One size may be -1, to be inferred."""
    return _native.reshape(as_array(a), shape if type(shape) is tuple else as_ints(shape))


@op
def flatten(
    a: array, /, start_axis: int = 0, end_axis: int = -1, *, stream: StreamOrDevice = None
) -> array:
    """The axes from `start_axis` to `end_axis`, inclusive and clamped to the array, as one."""
    a = as_array(a)
    ndim = a.ndim
    if ndim == 0:
        return _native.expand_dims(a, (0,))
    start, end = index(start_axis), index(end_axis)
    start = max(start + ndim, 0) if start < 0 else start
    end = end + ndim if end < 0 else min(end, ndim - 1)
    if start > end:
        raise ValueError(
            f"[flatten] There are no axes from {start_axis} to {end_axis} in {ndim} dimensions."
        )
    return _native.flatten(a, start, end)


@op
def unflatten(a: array, /, axis: int, shape: Ints, *, stream: StreamOrDevice = None) -> array:
    """`axis` split into the axes of `shape`. One size may be -1, to be inferred."""
    sizes = as_ints(shape)
    if not sizes:
        raise ValueError("[unflatten] The shape needs at least one size.")
    return _native.unflatten(as_array(a), index(axis), sizes)


@op
def expand_dims(a: array, /, axis: Ints, *, stream: StreamOrDevice = None) -> array:
    """`a` with new axes of size one, whose places `axis` gives in the result."""
    return _native.expand_dims(as_array(a), as_ints(axis))


@op
def squeeze(a: array, /, axis: Axes = None, *, stream: StreamOrDevice = None) -> array:
    """`a` without the given axes of size one, or without all such axes."""
    a = as_array(a)
    if axis is None:
        axis = [each for each, size in enumerate(a.shape) if size == 1]
    return _native.squeeze(a, as_ints(axis))


@op
def transpose(
    a: array, /, axes: Sequence[int] | None = None, *, stream: StreamOrDevice = None
) -> array:
    """`a` with its axes in the order `axes`, by default reversed."""
    a = as_array(a)
    return a.T if axes is None else _native.transpose(a, as_ints(axes))


permute_dims = transpose


@op
def swapaxes(a: array, /, axis1: int, axis2: int, *, stream: StreamOrDevice = None) -> array:
    """`a` with two axes exchanged."""
    return as_array(a).swapaxes(index(axis1), index(axis2))


@op
def matrix_transpose(a: array, /, *, stream: StreamOrDevice = None) -> array:
    """`a` with its last two axes exchanged."""
    a = as_array(a)
    if a.ndim < 2:
        raise ValueError(f"[matrix_transpose] Expected two axes or more, but received {a.shape}.")
    return a.swapaxes(-1, -2)


@op
def moveaxis(a: array, /, source: int, destination: int, *, stream: StreamOrDevice = None) -> array:
    """`a` with one axis moved, and the others in their order."""
    a = as_array(a)
    axes = list(range(a.ndim))
    moved = axes.pop(normalize_axis("moveaxis", source, a.ndim))
    axes.insert(normalize_axis("moveaxis", destination, a.ndim), moved)
    return _native.transpose(a, axes)


@op
def flip(a: array, /, axis: Axes = None, *, stream: StreamOrDevice = None) -> array:
    """`a` reversed along the given axes, or along all."""
    a = as_array(a)
    axes = normalize_axes("flip", axis, a.ndim)
    steps = [-1 if each in axes else 1 for each in range(a.ndim)]
    return _native.basic_index(a, tuple(slice(None, None, step) for step in steps))


@op
def as_strided(
    a: array,
    /,
    shape: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    offset: SupportsIndex = 0,
    *,
    stream: StreamOrDevice = None,
) -> array:
    """A view of `a`, taken as row-major, with `strides` and `offset` counted in elements.

    The strides default to those of a row-major `shape`. The view must stay inside `a`.
    """
    a = as_array(a)
    sizes = a.shape if shape is None else as_ints(shape)
    if strides is None:
        strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    return _native.as_strided(a, sizes, as_ints(strides), index(offset))


def broadcast_shapes(*shapes: Ints) -> tuple[int, ...]:
    """The shape to which all of `shapes` broadcast."""
    if not shapes:
        raise ValueError("[broadcast_shapes] Expected at least one shape.")
    given = [as_ints(shape) for shape in shapes]
    result = [1] * max(map(len, given))
    for shape in given:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if size < 0 or (size != 1 and result[axis] not in (1, size)):
                listed = " and ".join(map(str, given))
                raise ValueError(f"[broadcast_shapes] Cannot broadcast {listed}.")
            if size != 1:
                result[axis] = size
    return tuple(result)


@op
def broadcast_to(a: ScalarOrArray, /, shape: Ints, *, stream: StreamOrDevice = None) -> array:
    """`a` repeated to `shape` by the rules of broadcasting, without a copy."""
    return _native.broadcast(as_array(a), as_ints(shape))


@op
def broadcast_arrays(*arrays: array, stream: StreamOrDevice = None) -> tuple[array, ...]:
    """The arrays broadcast to their common shape."""
    converted = [as_array(a) for a in arrays]
    shape = broadcast_shapes((), *(a.shape for a in converted))
    return tuple(_native.broadcast(a, shape) for a in converted)


def _with_axes(arrays: Sequence[array], added: Sequence[Sequence[int]]) -> array | list[array]:
    """Each array with the new axes that `added` lists for its rank."""
    results = [
        _native.expand_dims(a, added[a.ndim] if a.ndim < len(added) else ())
        for a in map(as_array, arrays)
    ]
    return results[0] if len(results) == 1 else results


@overload
def atleast_1d(a: array, /, *, stream: StreamOrDevice = None) -> array: ...
@overload
def atleast_1d(*arys: array, stream: StreamOrDevice = None) -> array | list[array]: ...
@op
def atleast_1d(*arys: array, stream: StreamOrDevice = None) -> array | list[array]:
    """The array, or a list of the arrays, with one axis or more."""
    return _with_axes(arys, [(0,)])


@overload
def atleast_2d(a: array, /, *, stream: StreamOrDevice = None) -> array: ...
@overload
def atleast_2d(*arys: array, stream: StreamOrDevice = None) -> array | list[array]: ...
@op
def atleast_2d(*arys: array, stream: StreamOrDevice = None) -> array | list[array]:
    """The array, or a list of the arrays, with two axes or more. A vector becomes a row."""
    return _with_axes(arys, [(0, 1), (0,)])


@overload
def atleast_3d(a: array, /, *, stream: StreamOrDevice = None) -> array: ...
@overload
def atleast_3d(*arys: array, stream: StreamOrDevice = None) -> array | list[array]: ...
@op
def atleast_3d(*arys: array, stream: StreamOrDevice = None) -> array | list[array]:
    """The array, or a list of the arrays, with three axes or more: (1, n, 1) or (m, n, 1)."""
    return _with_axes(arys, [(0, 1, 2), (0, 2), (2,)])


def merge_axes(a: array, start: int, count: int) -> array:
    """`count` axes from `start` as one axis, which is new if there are none."""
    if count == 0:
        return _native.expand_dims(a, (start,))
    return a if count == 1 else _native.flatten(a, start, start + count - 1)
