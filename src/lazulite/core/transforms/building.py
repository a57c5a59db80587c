"""Small pieces of graph that rules share.

Rules use the native builders alone, so that the public ops may in turn use the transforms.
"""

from collections.abc import Iterable, Sequence

from lazulite import _native as native
from lazulite._native import Dtype, array

ops = native.elementwise_ops
where = ops["where"]


def fresh_handle(a: array) -> array:
    """The same value behind a handle of its own, which an update of `a` leaves alone."""
    return native.cast(a, a.dtype)


def filled(value: float, shape: Sequence[int], dtype: Dtype) -> array:
    return native.copy(native.broadcast(array(value, dtype), shape))


def zeros_like(a: array) -> array:
    return filled(0, a.shape, a.dtype)


def or_zeros(value: array | None, like: array) -> array:
    return zeros_like(like) if value is None else value


def total(terms: Iterable[array | None]) -> array | None:
    result = None
    for term in terms:
        if term is not None:
            result = term if result is None else result + term
    return result


def conj(a: array) -> array:
    return ops["conjugate"](a) if a.dtype is native.complex64 else a


def adjoint(a: array) -> array:
    return conj(a).swapaxes(-1, -2)


def convert(a: array, dtype: Dtype) -> array:
    """Cast a tangent or cotangent; a real value keeps the real part of a complex one."""
    if a.dtype is dtype:
        return a
    return native.cast(ops["real"](a) if a.dtype is native.complex64 else a, dtype)


def widen(a: array) -> array:
    """Half precision as float32, and any other dtype as it is."""
    return native.cast(a, native.float32) if a.dtype.kind == "f" and a.itemsize == 2 else a


def sum_over(a: array, axes: Sequence[int] | int) -> array:
    return native.reduce("sum", a, axes, True)


def broadcast_to(a: array, shape: tuple[int, ...]) -> array:
    return a if a.shape == shape else native.broadcast(a, shape)


def unbroadcast(cotangent: array, like: array) -> array:
    """Sum over the axes along which `like` was broadcast, and give the result its dtype."""
    shape, wanted = cotangent.shape, like.shape
    if shape != wanted:
        added = len(shape) - len(wanted)
        axes = [i for i, size in enumerate(shape) if i < added or size != wanted[i - added]]
        if axes:
            cotangent = native.reduce("sum", cotangent, axes, len(axes) != added)
        if cotangent.ndim != len(wanted):
            cotangent = native.reshape(cotangent, wanted)
    return cotangent if cotangent.dtype is like.dtype else convert(cotangent, like.dtype)


def move_axis(a: array, source: int, destination: int) -> array:
    if source == destination:
        return a
    order = [axis for axis in range(a.ndim) if axis != source]
    order.insert(destination, source)
    return native.transpose(a, order)


def along(axis: int, index: object) -> tuple[object, ...]:
    """The subscript that applies `index` to one axis."""
    return (*[slice(None)] * axis, index)


def iota(size: int, trailing: int = 0) -> array:
    """0, 1, ... size - 1, followed by `trailing` axes of size one."""
    counts = native.arange(0, 1, size, native.int32 if size < 2**31 else native.int64)
    return native.reshape(counts, (size, *[1] * trailing)) if trailing else counts


def _grid(indices: array, axis: int) -> list[array]:
    last = indices.ndim - 1
    return [indices if i == axis else iota(size, last - i) for i, size in enumerate(indices.shape)]


def take_along(a: array, indices: array, axis: int) -> array:
    return native.gather(a, _grid(indices, axis), range(a.ndim), 0)


def spread_along(values: array, indices: array, axis: int) -> array:
    """The transpose of `take_along`, for indices with the shape of the array."""
    grid = _grid(indices, axis)
    return native.scatter("scatter_add", zeros_like(values), values, grid, range(values.ndim), 0)


# Batches. A batched array has the batch as its first axis.


def batch_size(inputs: Sequence[array], batched: Sequence[bool]) -> int:
    return inputs[batched.index(True)].shape[0]


def all_batched(inputs: Sequence[array], batched: Sequence[bool]) -> list[array]:
    """Repeat the inputs that lack the batch."""
    size = batch_size(inputs, batched)
    return [
        a if has_batch else native.broadcast(a, (size, *a.shape))
        for a, has_batch in zip(inputs, batched, strict=True)
    ]


def align(a: array, has_batch: bool, rank: int) -> array:
    """Shape `a` so that its examples broadcast against examples with `rank` axes."""
    missing = rank + 1 - a.ndim
    if not has_batch or missing == 0:
        return a
    if missing < 0:
        return native.squeeze(a, range(1, 1 - missing))
    return native.expand_dims(a, range(1, 1 + missing))


def shifted(axes: Iterable[int]) -> list[int]:
    """Where an example's axes lie in a batch."""
    return [axis + 1 for axis in axes]
