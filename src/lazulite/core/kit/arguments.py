"""Reading the axes, sizes and scalars that ops are given."""

from collections.abc import Sequence
from operator import index
from typing import Any, SupportsIndex, TypeAlias

from lazulite import _native
from lazulite._native import Dtype, OutOfRangeError, array, as_array, peek_shape
from lazulite.core.kit.op import Axes

Ints: TypeAlias = SupportsIndex | Sequence[SupportsIndex]


def is_sequence(value: object) -> bool:
    """Whether `value` has elements; a 0-d array counts as a number."""
    return hasattr(value, "__len__") and getattr(value, "ndim", 1) != 0


def as_ints(values: Any) -> tuple[int, ...]:
    """One integer or several, as a tuple."""
    if type(values) is int:
        return (values,)
    return tuple(map(index, values)) if is_sequence(values) else (index(values),)


def normalize_axis(name: str, axis: SupportsIndex, ndim: int) -> int:
    """`axis` counted from the front."""
    axis = index(axis)
    if not -ndim <= axis < ndim:
        raise OutOfRangeError(f"[{name}] Axis {axis} is out of range for {ndim} dimensions.")
    return axis % ndim


def normalize_axes(name: str, axes: Axes, ndim: int) -> tuple[int, ...]:
    """Distinct axes counted from the front, in the order given; None is all of them."""
    if axes is None:
        return tuple(range(ndim))
    if type(axes) is int:
        return (normalize_axis(name, axes, ndim),)
    normalized = tuple(normalize_axis(name, axis, ndim) for axis in as_ints(axes))
    if len(set(normalized)) != len(normalized):
        raise ValueError(f"[{name}] The axes {as_ints(axes)} name an axis twice.")
    return normalized


def flatten_all(a: array) -> array:
    """`a` with one axis."""
    return a if a.ndim == 1 else _native.reshape(a, (-1,) if all(peek_shape(a)) else (a.size,))


def axis_or_flat(name: str, a: array, axis: SupportsIndex | None) -> tuple[array, int]:
    """The array and the axis to work on, where None means the flattened array."""
    a = as_array(a)
    return (flatten_all(a), 0) if axis is None else (a, normalize_axis(name, axis, a.ndim))


def slice_axis(a: array, axis: int, part: slice | int) -> array:
    """`a[:, ..., :, part]`, with `axis` counted from the front."""
    return _native.basic_index(a, (*(slice(None),) * axis, part))


def new_handle(a: array) -> array:
    """The same value behind a handle that can be updated without touching `a`."""
    return _native.cast(a, a.dtype)


def private_copy(a: array) -> array:
    """The same value in fresh memory, which later writes through a NumPy view of `a` miss."""
    copy = _native.copy(a)
    if not _native.is_traced(copy):
        _native.eval(copy)
    return copy


def as_dtype(value: object, dtype: Dtype) -> array:
    """`value` converted straight to `dtype`, so that no default dtype rounds it on the way."""
    if isinstance(value, array):
        return _native.cast(value, dtype)
    if type(value) is int and dtype.kind in "iu":
        return as_array(value, dtype)  # which refuses what does not fit, where `array` wraps
    return array(value, dtype)


def as_arrays(a: object, b: object) -> tuple[array, array]:
    """Two operands, of which a scalar adapts to the other's dtype."""
    if isinstance(b, array):
        return as_array(a, b.dtype), b
    first = as_array(a)
    return first, as_array(b, first.dtype)
