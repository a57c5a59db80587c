"""Indexing with arrays and masks, and `array.at`. Ints and slices alone are handled natively.

An index splits into a basic part, which gives a view, and index arrays, which gather from that
view or scatter into it.
"""

import operator
from collections.abc import Callable
from types import EllipsisType
from typing import Any, NamedTuple, TypeAlias

from lazulite import _native
from lazulite._native import OutOfRangeError, array, float64, int32
from lazulite.core.kit.arguments import as_dtype, flatten_all, new_handle
from lazulite.core.kit.precision import accumulation_dtype
from lazulite.core.kit.sizes import index_dtype
from lazulite.core.ops.creation import ones_like
from lazulite.core.ops.elementwise import maximum, minimum
from lazulite.core.ops.searching import flat_nonzero, nonzero_indices
from lazulite.core.ops.shapes import merge_axes

__all__ = ["ArrayAt"]

_Entry: TypeAlias = array | int | slice | EllipsisType | None
_Basic: TypeAlias = tuple[slice | None, ...]

_WHOLE = slice(None)
_where = _native.elementwise_ops["where"]


class _Pick(NamedTuple):
    """An index array or a mask, and the first axis of the view that it applies to."""

    indices: array
    axis: int


class _Selection(NamedTuple):
    basic: _Basic  # empty if the view is the array itself
    picks: list[_Pick]
    position: int  # how many of the view's other axes come before the picked shape

    def view(self, a: array) -> array:
        return _native.basic_index(a, self.basic) if self.basic else a

    def put_back(self, a: array, view: array) -> array:
        return _assigned(a, self.basic, view) if self.basic else view

    def coordinates(self) -> tuple[list[array], list[int]]:
        """Integer indices and their axes. Masks are evaluated."""
        indices: list[array] = []
        axes: list[int] = []
        for pick, axis in self.picks:
            vectors = nonzero_indices("index", pick) if _is_mask(pick) else (pick,)
            indices += vectors
            axes += range(axis, axis + len(vectors))
        return indices, axes

    def lone_mask(self) -> _Pick | None:
        return self.picks[0] if len(self.picks) == 1 and _is_mask(self.picks[0].indices) else None


def _is_mask(indices: array) -> bool:
    return indices.dtype.kind == "b"


def _assigned(a: array, basic: object, value: array) -> array:
    result = new_handle(a)
    result[basic] = value
    return result


def _as_entry(entry: Any) -> _Entry:
    if entry is None or entry is Ellipsis or isinstance(entry, slice):
        return entry
    if isinstance(entry, array):
        indices = entry
    elif isinstance(entry, bool) or getattr(getattr(entry, "dtype", None), "kind", "") == "b":
        indices = array(entry)
    elif hasattr(entry, "__len__") and not isinstance(entry, str | bytes | dict | set):
        indices = array(list(entry) if isinstance(entry, range) else entry)
        if indices.size == 0 and isinstance(entry, list | tuple | range):
            indices = _native.cast(indices, int32)
    elif hasattr(entry, "__index__"):
        return operator.index(entry)
    else:
        raise ValueError(
            "[index] Expected ints, slices, ..., None, or arrays of integers or booleans, "
            f"but received {type(entry).__name__}."
        )
    if indices.dtype.kind not in "biu":
        raise ValueError(f"[index] Expected integers or booleans, but got {indices.dtype.name}.")
    return indices


def _as_entries(index: object) -> list[_Entry]:
    return [_as_entry(entry) for entry in (index if isinstance(index, tuple) else (index,))]


def _is_basic(entries: list[_Entry]) -> bool:
    return not any(isinstance(entry, array) for entry in entries)


def _axes_consumed(entry: _Entry) -> int:
    if isinstance(entry, array) and _is_mask(entry):
        return entry.ndim
    return 0 if entry is None or entry is Ellipsis else 1


def _checked_pick(entry: array | int, shape: tuple[int, ...], axis: int) -> array:
    if isinstance(entry, int):
        if not -shape[axis] <= entry < shape[axis]:
            raise OutOfRangeError(
                f"[index] Index {entry} is out of range for axis {axis} of the shape {shape}."
            )
        return array(entry)
    if _is_mask(entry) and entry.shape != shape[axis : axis + entry.ndim]:
        raise OutOfRangeError(
            f"[index] A mask of shape {entry.shape} does not match the shape {shape} "
            f"from axis {axis} on."
        )
    return entry


def _select(a: array, entries: list[_Entry]) -> _Selection:
    shape = _native.peek_shape(a)
    spare = len(shape) - sum(map(_axes_consumed, entries))
    if sum(entry is Ellipsis for entry in entries) > 1:
        raise OutOfRangeError("[index] An index can hold only one ellipsis (...).")
    if spare < 0:
        raise OutOfRangeError(
            f"[index] Received {len(shape) - spare} indices for the shape {shape}."
        )
    basic: list[slice | None] = []
    picks: list[_Pick] = []
    places: list[int] = []
    axis = 0
    for place, entry in enumerate(entries):
        consumed = spare if entry is Ellipsis else _axes_consumed(entry)
        if isinstance(entry, EllipsisType):
            basic += [_WHOLE] * spare
        elif entry is None or isinstance(entry, slice):
            basic.append(entry)
        else:
            # As in NumPy, an int beside index arrays is one of them, and a lone bool masks a new
            # axis of size one.
            indices = _checked_pick(entry, shape, axis)
            picks.append(_Pick(indices if consumed else indices[None], len(basic)))
            places.append(place)
            basic += [_WHOLE if consumed else None] * max(consumed, 1)
        axis += consumed
    are_adjacent = places[-1] - places[0] == len(places) - 1
    is_whole = all(
        part is not None and part.start is None and part.stop is None and part.step is None
        for part in basic
    )
    return _Selection(() if is_whole else tuple(basic), picks, picks[0].axis if are_adjacent else 0)


def _read(a: array, index: object) -> array:
    if isinstance(index, array) and index.dtype.kind in "iu" and a.ndim:
        return _native.gather(a, [index], (0,), 0)
    entries = _as_entries(index)
    if _is_basic(entries):
        return _native.basic_index(a, tuple(entries))
    selection = _select(a, entries)
    view = selection.view(a)
    if lone := selection.lone_mask():
        mask, axis = lone
        places = flat_nonzero("index", mask)
        return _native.gather(merge_axes(view, axis, mask.ndim), [places], (axis,), axis)
    return _native.gather(view, *selection.coordinates(), selection.position)


def _without_leading_ones(value: array, ndim: int) -> array:
    """A value may have more axes than its target, if those have size one."""
    extra = value.ndim - ndim
    if extra > 0 and value.shape[:extra] == (1,) * extra:
        return _native.squeeze(value, tuple(range(extra)))
    return value


def _scatter(op: str, view: array, selection: _Selection, value: array) -> array:
    indices, axes = selection.coordinates()
    value = _without_leading_ones(value, view.ndim - len(axes) + max(i.ndim for i in indices))
    return _native.scatter(op, view, value, indices, axes, selection.position)


def _fill_masked(view: array, mask: array, axis: int, value: array) -> array | None:
    """The view with `value` under the mask, if that can be had without evaluating the mask."""
    after = view.ndim - axis - mask.ndim
    given = value.shape
    value = _without_leading_ones(value, axis + 1 + after)
    if value.ndim > after + 1:
        return None
    has_rows = value.ndim == after + 1 and value.shape[0] != 1
    if has_rows and (axis or value.shape[0] == 0):
        return None
    row = view.shape[view.ndim - after :]
    for size, wanted in zip(reversed(value.shape), reversed(row), strict=False):
        if size not in (1, wanted):
            raise ValueError(f"[index] Cannot assign the shape {given} to masked rows of {row}.")
    if has_rows:
        counted = _native.cast(flatten_all(mask), index_dtype(mask.size))
        ranks = _native.scan("cumsum", counted, 0, False, False) * counted
        value = _native.gather(value, [ranks.reshape(mask.shape)], (0,), 0)
    return _where(_native.expand_dims(mask, tuple(range(-after, 0))), value, view)


def _write(a: array, index: object, value: object) -> array:
    entries, update = _as_entries(index), as_dtype(value, a.dtype)
    if _is_basic(entries):
        return _assigned(a, tuple(entries), update)
    selection = _select(a, entries)
    view, lone = selection.view(a), selection.lone_mask()
    result = _fill_masked(view, lone.indices, lone.axis, update) if lone else None
    if result is None:
        result = _scatter("scatter", view, selection, update)
    return selection.put_back(a, result)


_native.set_advanced_indexing(_read, _write)


class ArrayAt:
    """`a.at[index]`, whose methods return `a` updated at `index`, with the dtype of `a`.

    Unlike in `a[index] += value`, an index that repeats is updated each time.
    """

    __slots__ = ("_array", "_entries")

    def __init__(self, a: array, entries: list[_Entry] | None = None) -> None:
        self._array = new_handle(a)
        self._entries = entries

    def __getitem__(self, index: object) -> "ArrayAt":
        return ArrayAt(self._array, _as_entries(index))

    def _update(
        self, a: array, scatter: str, combine: Callable[[array, array], array], value: object
    ) -> array:
        if self._entries is None:
            raise ValueError("[at] Expected an index, as in x.at[0].add(1).")
        update = as_dtype(value, a.dtype)
        if _is_basic(self._entries):
            basic = tuple(self._entries)
            return _assigned(a, basic, combine(_native.basic_index(a, basic), update))
        selection = _select(a, self._entries)
        return selection.put_back(a, _scatter(scatter, selection.view(a), selection, update))

    def _keep(self, scatter: str, choose: Callable[[array, array], array], value: object) -> array:
        """As in MLX, ties have the gradient of a scatter, unless the index names no axis."""

        def combine(part: array, update: array) -> array:
            if all(entry is None or entry is Ellipsis for entry in self._entries or ()):
                return choose(part, update)
            update = _without_leading_ones(update, part.ndim)
            return _native.scatter(scatter, part, update, [], [], 0)

        return self._update(self._array, scatter, combine, value)

    def add(self, value: object) -> array:
        """Adds `value` at the index."""
        return self._update(self._array, "scatter_add", operator.add, value)

    def subtract(self, value: object) -> array:
        """Subtracts `value` at the index."""
        return self.add(-as_dtype(value, self._array.dtype))

    def multiply(self, value: object) -> array:
        """Multiplies by `value` at the index."""
        return self._update(self._array, "scatter_prod", operator.mul, value)

    def divide(self, value: object) -> array:
        """Divides by `value` at the index. Integer quotients are truncated."""
        a = self._array
        is_inexact = a.dtype.kind in "fc"
        ones = ones_like(a, accumulation_dtype(a.dtype) if is_inexact else float64)
        divisors = self._update(ones, "scatter_prod", operator.mul, value)
        quotients = _native.cast(a / divisors, a.dtype)
        # Large integers would not survive the way through float64.
        return quotients if is_inexact else _where(divisors == 1, a, quotients)

    def maximum(self, value: object) -> array:
        """Keeps the larger of the element and `value` at the index."""
        return self._keep("scatter_max", maximum, value)

    def minimum(self, value: object) -> array:
        """Keeps the smaller of the element and `value` at the index."""
        return self._keep("scatter_min", minimum, value)
