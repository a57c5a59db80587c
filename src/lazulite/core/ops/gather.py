"""Reading and writing at places that other arrays give."""

from collections.abc import Sequence
from typing import SupportsIndex

from lazulite import _native
from lazulite._native import array, as_array
from lazulite.core.kit.arguments import (
    as_dtype,
    as_ints,
    axis_or_flat,
    new_handle,
    normalize_axes,
    slice_axis,
)
from lazulite.core.kit.op import ScalarOrArray, StreamOrDevice, op
from lazulite.core.kit.sizes import positions_along
from lazulite.core.ops.shapes import broadcast_shapes

__all__ = ["put_along_axis", "slice", "slice_update", "take", "take_along_axis"]


def _integers(name: str, indices: object) -> array:
    converted = as_array(indices)
    if converted.dtype.kind not in "iu":
        raise ValueError(f"[{name}] Expected integer indices, but received {converted.dtype.name}.")
    return converted


@op
def take(
    a: array,
    /,
    indices: SupportsIndex | array,
    axis: int | None = None,
    *,
    stream: StreamOrDevice = None,
) -> array:
    """The slices at `indices` along `axis`, or the elements of the flattened array."""
    a, axis = axis_or_flat("take", a, axis)
    if type(indices) is int:
        return slice_axis(a, axis, indices)
    indices = _integers("take", indices)
    if _native.peek_shape(a)[axis] == 0 and indices.size:
        raise _native.OutOfRangeError(f"[take] Axis {axis} of the shape {a.shape} is empty.")
    return _native.gather(a, [indices], (axis,), axis)


def _common_shape(name: str, a: array, indices: array, axis: int) -> tuple[int, ...]:
    """The shape of `a`, once its other axes are broadcast against those of `indices`."""
    if indices.ndim != a.ndim:
        raise ValueError(
            f"[{name}] The indices {indices.shape} and the array {a.shape} differ in rank."
        )
    sizes = _native.peek_shape(indices)
    try:
        return broadcast_shapes(_native.peek_shape(a), (*sizes[:axis], 1, *sizes[axis + 1 :]))
    except ValueError:
        raise ValueError(
            f"[{name}] Apart from axis {axis}, the indices {indices.shape} must broadcast "
            f"against the array {a.shape}."
        ) from None


def _coordinates(a: array, indices: array, axis: int) -> list[array]:
    return [indices if each == axis else positions_along(a, each) for each in range(a.ndim)]


@op
def take_along_axis(
    a: array, /, indices: array, axis: int | None = -1, *, stream: StreamOrDevice = None
) -> array:
    """For each line of `a` along `axis`, the elements that the same line of `indices` names."""
    a, axis = axis_or_flat("take_along_axis", a, axis)
    indices = _integers("take_along_axis", indices)
    _common_shape("take_along_axis", a, indices, axis)
    return _native.gather(a, _coordinates(a, indices, axis), tuple(range(a.ndim)), 0)


@op
def put_along_axis(
    a: array,
    /,
    indices: array,
    values: ScalarOrArray,
    axis: int | None = None,
    *,
    stream: StreamOrDevice = None,
) -> array:
    """`a` with `values` at the places that `take_along_axis` reads."""
    a = as_array(a)
    target, along = axis_or_flat("put_along_axis", a, axis)
    if a.size == as_array(indices).size == 0 and as_array(indices).dtype.kind == "f":
        return new_handle(a)  # `array([])` is of floats, for want of elements.
    indices = _integers("put_along_axis", indices)
    others = (*indices.shape[:along], 1, *indices.shape[along + 1 :])
    if _common_shape("put_along_axis", target, indices, along) != target.shape:
        target = _native.broadcast(target, broadcast_shapes(target.shape, others))
    coordinates = _coordinates(target, indices, along)
    updates, axes = as_dtype(values, a.dtype), tuple(range(target.ndim))
    result = _native.scatter("scatter", target, updates, coordinates, axes, 0)
    return _native.reshape(result, a.shape) if axis is None else result


@op
def slice(
    a: array,
    start_indices: array,
    axes: Sequence[int],
    slice_size: Sequence[int],
    *,
    stream: StreamOrDevice = None,
) -> array:
    """The block of shape `slice_size` that starts at `start_indices` on `axes`, and elsewhere at 0.

    The start is an array, so a compiled function can move it without being traced again.
    """
    starts = _integers("slice", start_indices)
    return _native.dynamic_slice(as_array(a), starts, as_ints(axes), as_ints(slice_size))


@op
def slice_update(
    a: array,
    update: array,
    start_indices: array,
    axes: Sequence[int],
    *,
    stream: StreamOrDevice = None,
) -> array:
    """`a` with `update` written from `start_indices` on `axes`, and elsewhere from 0.

    An update of lower rank is repeated along the leading axes that are not among `axes`.
    """
    a = as_array(a)
    update, starts = as_dtype(update, a.dtype), _integers("slice_update", start_indices)
    axes = normalize_axes("slice_update", axes, a.ndim)
    if update.ndim < a.ndim:
        missing = enumerate(a.shape[: a.ndim - update.ndim])
        leading = [1 if axis in axes else size for axis, size in missing]
        update = _native.broadcast(update, (*leading, *update.shape))
    return _native.dynamic_slice_update(a, update, starts, axes)
