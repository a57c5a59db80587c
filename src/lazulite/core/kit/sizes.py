"""How composite ops depend on the sizes of their inputs.

A shapeless compilation replays one graph for inputs of any size, unless Python read the `shape`,
`size` or `len` of a traced array: then the graph holds only for the shapes that it saw. The
helpers here compute sizes inside the graph instead. A mere check can use `peek_shape`.
"""

import math
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Self

from lazulite import _native
from lazulite._native import Dtype, array, int32, int64, peek_shape
from lazulite.core.kit.arguments import as_dtype

_where = _native.elementwise_ops["where"]


class ShapelessTrace:
    """Marks the `with` block in which a function is traced for inputs of any size."""

    def __init__(self) -> None:
        self.fixes_sizes = False

    def __enter__(self) -> Self:
        self._token = _trace.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _trace.reset(self._token)
        if self.fixes_sizes:
            fix_sizes()


_trace: ContextVar[ShapelessTrace | None] = ContextVar("shapeless_trace", default=None)


def _may_resize(a: array) -> bool:
    return _trace.get() is not None and _native.is_traced(a)


def fix_sizes() -> None:
    """Notes that the graph being traced, if any, holds only for the sizes at hand."""
    trace = _trace.get()
    if trace is not None:
        trace.fixes_sizes = True


def index_dtype(size: int) -> Dtype:
    """The narrower signed dtype that counts up to `size`."""
    return int32 if size < 2**31 else int64


def broadcast_like(value: array, a: array) -> array:
    """`value` broadcast to the shape of `a`."""
    broadcast = _native.broadcast(value, peek_shape(a))  # which also checks the shapes
    if not _may_resize(a):
        return broadcast
    return _where(True, value, _native.cast(_native.stop_gradient(a), value.dtype))


def _ones_along(a: array, axis: int, dtype: Dtype) -> array:
    line = tuple(slice(None) if other == axis else slice(1) for other in range(a.ndim))
    return broadcast_like(as_dtype(1, dtype), _native.basic_index(a, line))


def count_elements(a: array, axes: Sequence[int]) -> int | array:
    """How many elements a reduction of `a` over `axes` combines."""
    if not _may_resize(a):
        shape = a.shape
        return math.prod([shape[axis] for axis in axes])
    count: int | array = 1
    for axis in axes:
        count = _native.reduce("sum", _ones_along(a, axis, int64), None, False) * count
    return count


def positions_along(a: array, axis: int) -> array:
    """0, 1, 2, ... along `axis`, shaped to broadcast against `a`."""
    size = peek_shape(a)[axis]
    dtype = index_dtype(size)
    if _may_resize(a):
        return _native.scan("cumsum", _ones_along(a, axis, dtype), axis, False, False)
    shape = [size if other == axis else 1 for other in range(a.ndim)]
    return _native.reshape(_native.arange(0, 1, size, dtype), shape)
