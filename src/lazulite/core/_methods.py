"""The part of the array type that is written in Python, attached when this module is imported."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, Protocol, Self, runtime_checkable

from lazulite import _native
from lazulite._native import Dtype, array, bfloat16, uint8, uint16
from lazulite.core._array_api import __array_api_version__
from lazulite.core._printing import array_format, array_repr
from lazulite.core.kit.arguments import flatten_all, new_handle, private_copy
from lazulite.core.kit.op import StreamOrDevice
from lazulite.core.ops import joining, math, matrices, reductions, scans, shapes
from lazulite.core.ops.creation import zeros
from lazulite.core.ops.indexing import ArrayAt

__all__ = ["ArrayIterator", "ArrayLike"]

_MLX_NUMBERS = (
    *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
    *("float16", "float32", "float64", "bfloat16", "complex64"),
)


@runtime_checkable
class ArrayLike(Protocol):
    """An object that ops accept in the place of an array."""

    def __mlx_array__(self) -> array: ...


class ArrayIterator:
    """Yields the rows that an array had when the iteration began."""

    __slots__ = ("_array", "_places")

    def __init__(self, a: array) -> None:
        if a.ndim == 0:
            raise TypeError("[iter] A 0-d array has no axis to iterate over.")
        self._array = new_handle(a)
        self._places = iter(range(a.shape[0]))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> array:
        return self._array[next(self._places)]


def _to_bytes(a: array) -> bytes:
    if a.size == 0:
        return b""
    return memoryview(_native.view(_native.contiguous(flatten_all(a)), uint8)).tobytes()


def _from_bytes(data: bytes, dtype: Dtype, shape: tuple[int, ...]) -> array:
    """Stored pickles name this function, so it must stay where it is."""
    if not data:
        return zeros(shape, dtype)
    return _native.reshape(_native.view(_native.share(data, True), dtype), shape)


def _get_state(a: array) -> tuple[Any, int]:
    """What MLX puts in a pickle: NumPy's array, and the dtype's number."""
    values = _native.view(a, uint16) if a.dtype is bfloat16 else a
    return _to_numpy(values, copy=True), _MLX_NUMBERS.index(a.dtype.name)


def _set_state(a: array, state: Any) -> None:
    """Fills a new array from a pickle that MLX wrote."""
    values, code = state if isinstance(state, tuple) else (state, None)
    loaded = _native.share(values, True)
    is_bfloat16 = code == _MLX_NUMBERS.index("bfloat16")
    _native.rebind(a, _native.view(loaded, bfloat16) if is_bfloat16 else loaded)


def _to_numpy(a: array, dtype: Any = None, copy: bool | None = None) -> Any:
    import numpy as np

    if a.dtype is bfloat16:
        raise TypeError("[array] NumPy has no bfloat16; convert with astype(float32) first.")
    return np.array(memoryview(a), dtype=dtype, copy=copy)


def _namespace(a: array, api_version: str | None = None) -> ModuleType:
    if api_version not in (None, __array_api_version__):
        raise ValueError(
            f"[array] Only version {__array_api_version__} of the array API is offered, "
            f"but {api_version!r} was asked for."
        )
    return sys.modules["lazulite.core"]


def _elementwise_method(name: str) -> Callable[..., array]:
    """Native functions do not bind to an instance, as Python's do."""
    function = _native.elementwise_ops[name]

    def method(self: array, *, stream: StreamOrDevice = None) -> array:
        return function(self) if stream is None else function(self, stream=stream)

    method.__name__, method.__qualname__, method.__doc__ = name, f"array.{name}", function.__doc__
    return method


_OPS: list[Callable[..., object]] = [
    joining.split,
    math.reciprocal,
    math.round,
    matrices.diag,
    matrices.diagonal,
    reductions.all,
    reductions.any,
    reductions.argmax,
    reductions.argmin,
    reductions.logsumexp,
    reductions.max,
    reductions.mean,
    reductions.min,
    reductions.prod,
    reductions.std,
    reductions.sum,
    reductions.var,
    scans.cummax,
    scans.cummin,
    scans.cumprod,
    scans.cumsum,
    scans.logcumsumexp,
    shapes.flatten,
    shapes.moveaxis,
    shapes.squeeze,
    shapes.view,
]
_ELEMENTWISE = [
    "abs",
    "cos",
    "exp",
    "log",
    "log10",
    "log1p",
    "log2",
    "rsqrt",
    "sin",
    "sqrt",
    "square",
]
_MEMBERS: dict[str, object] = {
    **{function.__name__: function for function in _OPS},
    **{name: _elementwise_method(name) for name in _ELEMENTWISE},
    "conj": _elementwise_method("conjugate"),
    "real": property(_elementwise_method("real")),
    "imag": property(_elementwise_method("imag")),
    "mT": property(shapes.matrix_transpose),
    "at": property(ArrayAt),
    "__iter__": lambda a: ArrayIterator(a),
    "__contains__": lambda a, value: bool(reductions.any(a == value)),
    "__repr__": array_repr,
    "__format__": array_format,
    "__complex__": lambda a: complex(a.item()),
    "__bytes__": _to_bytes,
    "__reduce__": lambda a: (_from_bytes, (_to_bytes(a), a.dtype, a.shape)),
    "__getstate__": _get_state,
    "__setstate__": _set_state,
    "__div__": array.__truediv__,
    "__rdiv__": array.__rtruediv__,
    "__copy__": new_handle,
    "__deepcopy__": lambda a, memo: private_copy(a),
    "__array__": _to_numpy,
    "__array_namespace__": _namespace,
}
for _name, _member in _MEMBERS.items():
    setattr(array, _name, _member)
