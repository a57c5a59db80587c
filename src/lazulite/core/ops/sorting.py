"""Sorting and selecting. NaN sorts last, and `axis=None` means the flattened array."""

from operator import index

from lazulite import _native
from lazulite._native import array
from lazulite.core.kit.arguments import axis_or_flat, slice_axis
from lazulite.core.kit.op import StreamOrDevice, op

__all__ = ["argpartition", "argsort", "partition", "sort", "topk"]


@op
def sort(a: array, /, axis: int | None = -1, *, stream: StreamOrDevice = None) -> array:
    """`a` in ascending order along `axis`, with NaN last."""
    return _native.sort("sort", *axis_or_flat("sort", a, axis))


@op
def argsort(a: array, /, axis: int | None = -1, *, stream: StreamOrDevice = None) -> array:
    """The uint32 indices that sort `a` along `axis`. Equal elements keep their order."""
    return _native.sort("argsort", *axis_or_flat("argsort", a, axis))


@op
def partition(
    a: array, /, kth: int, axis: int | None = -1, *, stream: StreamOrDevice = None
) -> array:
    """`a` with element `kth` in its sorted place, none larger before it and none smaller after."""
    a, axis = axis_or_flat("partition", a, axis)
    return _native.partition("partition", a, index(kth), axis)


@op
def argpartition(
    a: array, /, kth: int, axis: int | None = -1, *, stream: StreamOrDevice = None
) -> array:
    """The uint32 indices that partition `a` about element `kth`."""
    a, axis = axis_or_flat("argpartition", a, axis)
    return _native.partition("argpartition", a, index(kth), axis)


@op
def topk(a: array, /, k: int, axis: int | None = -1, *, stream: StreamOrDevice = None) -> array:
    """The `k` largest elements along `axis`, in no particular order."""
    a, axis = axis_or_flat("topk", a, axis)
    k = index(k)
    if not 0 <= k <= _native.peek_shape(a)[axis]:
        raise ValueError(f"[topk] Cannot take {k} of the {a.shape[axis]} elements of axis {axis}.")
    if k == 0:
        return slice_axis(a, axis, slice(0))
    return slice_axis(_native.partition("partition", a, -k, axis), axis, slice(-k, None))
