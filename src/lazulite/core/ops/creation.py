"""Ops that make arrays: from other data, filled, or as ranges."""

import math
from operator import index
from typing import Any, SupportsFloat, SupportsIndex

from lazulite import _native
from lazulite._native import Dtype, array, as_array, float32, float64, int32, int64, uint64
from lazulite.core.kit.arguments import (
    Ints,
    as_dtype,
    as_ints,
    flatten_all,
    new_handle,
    private_copy,
)
from lazulite.core.kit.op import ScalarOrArray, StreamOrDevice, op
from lazulite.core.kit.sizes import broadcast_like
from lazulite.core.ops.elementwise import abs, cos
from lazulite.core.ops.shapes import broadcast_arrays

__all__ = [
    "arange",
    "asarray",
    "bartlett",
    "blackman",
    "empty",
    "empty_like",
    "from_dlpack",
    "full",
    "full_like",
    "hamming",
    "hanning",
    "linspace",
    "meshgrid",
    "ones",
    "ones_like",
    "zeros",
    "zeros_like",
]


def asarray(a: object, dtype: Dtype | None = None, *, copy: bool | None = None) -> array:
    """`array(a, dtype)`, but an array of ours that keeps its dtype is not copied.

    Another library's array is copied, since it may change before a lazy result reads it.
    `copy=False` shares its memory instead, or raises `ValueError`; `copy=True` always copies.
    """
    if isinstance(a, array):
        if dtype is None or dtype is a.dtype:
            return private_copy(a) if copy else new_handle(a)
    elif copy is False and (hasattr(a, "__dlpack__") or isinstance(a, memoryview)):
        shared = _native.share(a, copy)
        if shared.dtype is (dtype or (float32 if shared.dtype is float64 else shared.dtype)):
            return shared
    if copy is False:
        raise ValueError(
            f"[asarray] Converting this {type(a).__name__} needs a copy, which copy=False forbids. "
            "Only an array that keeps its dtype can be shared; float64 must be asked for."
        )
    return array(a, dtype)


def from_dlpack(x: object, /, *, copy: bool | None = None) -> array:
    """The array of another library, with its dtype, sharing its memory where it can.

    `copy=True` never shares, and `copy=False` raises `ValueError` rather than copy.
    """
    if isinstance(x, array):
        return asarray(x, copy=copy)
    try:
        return _native.share(x, copy)
    except TypeError as error:
        raise TypeError(f"[from_dlpack] A {type(x).__name__} does not support DLPack.") from error


def _filled(name: str, shape: Ints, value: array) -> array:
    sizes = as_ints(shape)
    if sizes and min(sizes) < 0:
        raise ValueError(f"[{name}] Sizes cannot be negative, but received the shape {sizes}.")
    return _native.copy(_native.broadcast(value, sizes))


def _filled_like(a: array, value: object, dtype: Dtype | None) -> array:
    a = as_array(a)
    return _native.copy(broadcast_like(as_dtype(value, dtype or a.dtype), a))


@op
def full(
    shape: Ints, vals: ScalarOrArray, dtype: Dtype | None = None, *, stream: StreamOrDevice = None
) -> array:
    """An array filled with `vals`, which broadcasts to `shape` and gives the default dtype."""
    return _filled("full", shape, as_array(vals) if dtype is None else as_dtype(vals, dtype))


@op
def zeros(shape: Ints, dtype: Dtype | None = float32, *, stream: StreamOrDevice = None) -> array:
    """An array of zeros."""
    return _filled("zeros", shape, array(0, dtype or float32))


@op
def ones(shape: Ints, dtype: Dtype | None = float32, *, stream: StreamOrDevice = None) -> array:
    """An array of ones."""
    return _filled("ones", shape, array(1, dtype or float32))


@op
def full_like(
    a: array, vals: ScalarOrArray, dtype: Dtype | None = None, *, stream: StreamOrDevice = None
) -> array:
    """An array filled with `vals`, with the shape and by default the dtype of `a`."""
    return _filled_like(a, vals, dtype)


@op
def zeros_like(a: array, /, dtype: Dtype | None = None, *, stream: StreamOrDevice = None) -> array:
    """Zeros with the shape and by default the dtype of `a`."""
    return _filled_like(a, 0, dtype)


@op
def ones_like(a: array, /, dtype: Dtype | None = None, *, stream: StreamOrDevice = None) -> array:
    """Ones with the shape and by default the dtype of `a`."""
    return _filled_like(a, 1, dtype)


empty = zeros
empty_like = zeros_like


def _real_number(value: Any) -> int | float:
    number = value.item() if hasattr(value, "item") else value
    if not isinstance(number, int | float):
        raise TypeError(f"[arange] Expected real numbers, but received {value!r}.")
    return number


def _range_length(start: float, stop: float, step: float) -> int:
    if step == 0:
        raise ValueError("[arange] The step cannot be zero.")
    if not (math.isfinite(start) and math.isfinite(stop)) or math.isnan(step):
        raise ValueError(f"[arange] The range from {start} to {stop} by {step} has no length.")
    if math.isinf(step):
        return int(stop > start if step > 0 else stop < start)
    if all(isinstance(number, int) for number in (start, stop, step)):
        length = -((start - stop) // step)
    else:
        length = (stop - start) / step
    if length >= 2**62:
        raise ValueError(f"[arange] The range from {start} to {stop} by {step} is too long.")
    return math.ceil(max(length, 0))


def _integer_range(start: int, step: int, count: int, dtype: Dtype) -> array:
    if max(start, -start) + count * max(step, -step) <= 2**53:
        return _native.arange(start, step, count, dtype)
    # Doubles no longer hold these exactly; unsigned arithmetic wraps to the right bits.
    steps = _native.arange(0, 1, count, uint64) * array(step % 2**64, uint64)
    return _native.cast(steps + array(start % 2**64, uint64), dtype)


@op
def arange(
    start: SupportsFloat | None = None,
    stop: SupportsFloat | None = None,
    step: SupportsFloat | Dtype | None = None,
    dtype: Dtype | None = None,
    *,
    stream: StreamOrDevice = None,
) -> array:
    """The numbers from `start` up to but without `stop`; `arange(stop)` starts at zero.

    The default dtype is float32 if any argument is a float, else int32 if they fit, else int64.
    """
    if type(start) is int and stop is step is dtype is None and 0 <= start < 2**31:
        return _native.arange(0, 1, start, int32)
    if isinstance(step, Dtype):  # arange(stop, step, dtype)
        stop, step, dtype = None, stop, step
    if stop is None:
        start, stop = 0, start
    first = _real_number(0 if start is None else start)
    last = _real_number(stop)
    stride = _real_number(1 if step is None else step)
    count = _range_length(first, last, stride)
    if dtype is None:
        if any(isinstance(number, float) for number in (first, last, stride)):
            dtype = float32
        else:
            fits = min(first, last, stride) >= -(2**31) and max(first, last, stride) < 2**31
            dtype = int32 if fits else int64
    if dtype.kind == "b":
        raise ValueError("[arange] Expected a numeric dtype, but received bool.")
    if count <= 1:
        stride = 0
    if dtype.kind in "iu":
        return _integer_range(int(first), int(first + stride) - int(first), count, dtype)
    return _native.arange(first, stride, count, dtype)


@op
def linspace(
    start: SupportsFloat,
    stop: SupportsFloat,
    num: SupportsIndex = 50,
    endpoint: bool = True,
    dtype: Dtype | None = float32,
    stream: StreamOrDevice = None,
) -> array:
    """`num` evenly spaced numbers from `start` to `stop`, which `endpoint=False` leaves out."""
    if isinstance(endpoint, Dtype):
        raise TypeError("[linspace] The fourth argument is `endpoint`; pass `dtype` by name.")
    start, stop, num, dtype = float(start), float(stop), index(num), dtype or float32
    if num < 0:
        raise ValueError(f"[linspace] The number of samples cannot be negative, but is {num}.")
    intervals = num - 1 if endpoint else num
    step = (stop - start) / intervals if intervals > 0 else 0.0
    samples = _native.arange(start, step, num, dtype if dtype.kind == "f" else float64)
    if endpoint and num > 1:
        samples[-1] = stop
    return _native.cast(samples, dtype)


@op
def meshgrid(
    *arrays: array, sparse: bool = False, indexing: str = "xy", stream: StreamOrDevice = None
) -> tuple[array, ...]:
    """Coordinate grids from vectors. "xy" swaps the first two axes of what "ij" gives.

    With `sparse`, the grids are left to broadcast against each other.
    """
    if indexing not in ("xy", "ij"):
        raise ValueError(f"[meshgrid] Expected indexing 'xy' or 'ij', but received {indexing!r}.")
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    grids = [
        _native.expand_dims(flatten_all(as_array(a)), sorted(set(axes) - {axis}))
        for a, axis in zip(arrays, axes, strict=True)
    ]
    return tuple(grids) if sparse else broadcast_arrays(*grids)


def _window_positions(length: SupportsIndex) -> array:
    """Points from -1 to 1, or the centre alone."""
    length = max(index(length), 0)
    return zeros(1) if length == 1 else linspace(-1, 1, length)


@op
def bartlett(M: SupportsIndex, *, stream: StreamOrDevice = None) -> array:
    """The triangular window of `M` points."""
    return 1 - abs(_window_positions(M))


@op
def hanning(M: SupportsIndex, *, stream: StreamOrDevice = None) -> array:
    """The Hann window of `M` points."""
    return 0.5 + 0.5 * cos(math.pi * _window_positions(M))


@op
def hamming(M: SupportsIndex, *, stream: StreamOrDevice = None) -> array:
    """The Hamming window of `M` points."""
    return 0.54 + 0.46 * cos(math.pi * _window_positions(M))


@op
def blackman(M: SupportsIndex, *, stream: StreamOrDevice = None) -> array:
    """The Blackman window of `M` points."""
    cosine = cos(math.pi * _window_positions(M))
    # 0.42 + 0.5 cos(x) + 0.08 cos(2x), factored so that the ends are exactly zero.
    return (1 + cosine) * (0.34 + 0.16 * cosine)
