"""Matrix and tensor products."""

from collections.abc import Sequence
from operator import index
from typing import Any

from lazulite import _native
from lazulite._native import array, as_array
from lazulite.core._dtypes import result_type
from lazulite.core.kit.arguments import (
    as_arrays,
    flatten_all,
    is_sequence,
    normalize_axes,
    normalize_axis,
)
from lazulite.core.kit.op import StreamOrDevice, op
from lazulite.core.kit.precision import accumulation_dtype
from lazulite.core.ops.elementwise import conjugate
from lazulite.core.ops.shapes import merge_axes, moveaxis

__all__ = ["addmm", "inner", "kron", "matmul", "outer", "tensordot", "vecdot"]


@op
def matmul(a: array, b: array, /, *, stream: StreamOrDevice = None) -> array:
    """`a @ b` for floating or complex matrices and vectors. Leading axes broadcast."""
    return _native.matmul(as_array(a), as_array(b))


@op
def addmm(
    c: array,
    a: array,
    b: array,
    /,
    alpha: float = 1.0,
    beta: float = 1.0,
    *,
    stream: StreamOrDevice = None,
) -> array:
    """`alpha * (a @ b) + beta * c`, where `c` broadcasts to the product. `beta=0` ignores `c`."""
    a, b = as_array(a), as_array(b)
    c = as_array(c, a.dtype)
    dtype = result_type(a, b, c)
    product = _native.matmul(_native.cast(a, dtype), _native.cast(b, dtype))
    sizes = zip(reversed(c.shape), reversed(product.shape), strict=False)
    if c.ndim > product.ndim or any(size not in (1, wanted) for size, wanted in sizes):
        raise ValueError(f"[addmm] Cannot broadcast {c.shape} to the product's {product.shape}.")
    if alpha != 1:
        product = product * float(alpha)
    if beta == 0:
        return product
    return product + (c if beta == 1 else _native.cast(c, dtype) * float(beta))


def _restore_axes(product: array, axis: int, source: array, axes: Sequence[int]) -> array:
    """Undoes the merging of the `axes` of `source` into `axis`."""
    if len(axes) > 1:
        return _native.unflatten(product, axis, [source.shape[each] for each in axes])
    return product if axes else _native.squeeze(product, (axis,))


def contract(
    a: array,
    b: array,
    a_summed: Sequence[int],
    b_summed: Sequence[int],
    a_batch: Sequence[int] = (),
    b_batch: Sequence[int] = (),
) -> array:
    """One matrix product over paired axes. The result has the batch axes, then a's, then b's."""
    a_free = [axis for axis in range(a.ndim) if axis not in a_summed and axis not in a_batch]
    b_free = [axis for axis in range(b.ndim) if axis not in b_summed and axis not in b_batch]
    batch = len(a_batch)

    def as_matrices(x: array, leading: Sequence[int], *groups: Sequence[int]) -> array:
        x = _native.transpose(x, [*leading, *groups[0], *groups[1]])
        return merge_axes(merge_axes(x, batch, len(groups[0])), batch + 1, len(groups[1]))

    product = _native.matmul(
        as_matrices(a, a_batch, a_free, a_summed), as_matrices(b, b_batch, b_summed, b_free)
    )
    return _restore_axes(_restore_axes(product, batch + 1, b, b_free), batch, a, a_free)


def _paired_axes(a: array, b: array, axes: Any) -> tuple[Sequence[int], Sequence[int]]:
    if is_sequence(axes):
        if len(axes) != 2:
            raise ValueError(f"[tensordot] Expected the axes of a and of b, but received {axes}.")
        return (
            normalize_axes("tensordot", axes[0], a.ndim),
            normalize_axes("tensordot", axes[1], b.ndim),
        )
    count = index(axes)
    if not 0 <= count <= min(a.ndim, b.ndim):
        raise ValueError(f"[tensordot] Cannot sum over {count} axes of {a.shape} and {b.shape}.")
    return range(a.ndim - count, a.ndim), range(count)


@op
def tensordot(
    a: array, b: array, /, axes: int | Sequence[Sequence[int]] = 2, *, stream: StreamOrDevice = None
) -> array:
    """Sums of products over the last `axes` of `a` and the first of `b`, or over listed pairs."""
    a, b = as_array(a), as_array(b)
    a_axes, b_axes = _paired_axes(a, b, axes)
    a_sizes, b_sizes = [a.shape[axis] for axis in a_axes], [b.shape[axis] for axis in b_axes]
    if a_sizes != b_sizes:
        raise ValueError(f"[tensordot] The summed sizes {a_sizes} and {b_sizes} differ.")
    return contract(a, b, a_axes, b_axes)


@op
def inner(a: array, b: array, /, *, stream: StreamOrDevice = None) -> array:
    """Sums of products over the last axes, for each pair of rows; with a scalar, the product."""
    a, b = as_arrays(a, b)
    if a.ndim == 0 or b.ndim == 0:
        return a * b
    if a.shape[-1] != b.shape[-1]:
        raise ValueError(f"[inner] The last sizes of {a.shape} and {b.shape} differ.")
    return contract(a, b, (a.ndim - 1,), (b.ndim - 1,))


@op
def outer(a: array, b: array, /, *, stream: StreamOrDevice = None) -> array:
    """The matrix of the products of each element of `a` with each of `b`."""
    a, b = as_arrays(a, b)
    return flatten_all(a)[:, None] * flatten_all(b)


@op
def vecdot(a: array, b: array, /, axis: int = -1, *, stream: StreamOrDevice = None) -> array:
    """Dot products along `axis`, with `a` conjugated. The other axes broadcast."""
    a, b = as_array(a), as_array(b)
    a, b = (moveaxis(x, normalize_axis("vecdot", axis, x.ndim), -1) for x in (a, b))
    if a.shape[-1] != b.shape[-1]:
        raise ValueError(f"[vecdot] The lengths {a.shape[-1]} and {b.shape[-1]} differ.")
    dtype = result_type(a, b)
    if dtype.kind not in "fc":
        return _native.reduce("sum", a * b, -1, False)
    a = _native.cast(conjugate(a) if a.dtype.kind == "c" else a, accumulation_dtype(dtype))
    return _native.cast(_native.reduce("sum", a * b, -1, False), dtype)


@op
def kron(a: array, b: array, *, stream: StreamOrDevice = None) -> array:
    """The Kronecker product: a block for each element of `a`, holding it times `b`."""
    a, b = as_arrays(a, b)
    ndim = max(a.ndim, b.ndim)
    a, b = (_native.expand_dims(x, tuple(range(ndim - x.ndim))) for x in (a, b))
    evens, odds = tuple(range(0, 2 * ndim, 2)), tuple(range(1, 2 * ndim, 2))
    product = _native.expand_dims(a, odds) * _native.expand_dims(b, evens)
    for axis in range(ndim):
        product = _native.flatten(product, axis, axis + 1)
    return product
