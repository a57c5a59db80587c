"""Matrix products that leave parts out: by index, by segment, or by block."""

from collections.abc import Sequence
from operator import index

from lazulite import _native
from lazulite._native import Dtype, Node, array, as_array, bool_
from lazulite.core.kit.host import ArrayType, HostRoutine, Tangents
from lazulite.core.kit.op import StreamOrDevice, op
from lazulite.core.ops.elementwise import where
from lazulite.core.ops.routing import dense_product, route
from lazulite.core.transforms.building import all_batched, iota, total

__all__ = ["block_masked_mm", "gather_mm", "segmented_mm"]


def _product_dtype(name: str, a: array, b: array) -> Dtype:
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
        raise ValueError(f"[{name}] Cannot multiply {a.shape} by {b.shape}.")
    dtype = _native.promote_types(a.dtype, b.dtype)
    if dtype.kind != "f":
        raise ValueError(f"[{name}] Expected a real floating type, but received {dtype.name}.")
    return dtype


def _as_matrices(a: array, b: array) -> tuple[array, array, list[int]]:
    """Vectors as a row and a column, and the axes that this adds to the product."""
    added = [axis for axis, operand in ((-2, a), (-1, b)) if operand.ndim == 1]
    return a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b, added


@op
def gather_mm(
    a: array,
    b: array,
    /,
    lhs_indices: array | None = None,
    rhs_indices: array | None = None,
    *,
    sorted_indices: bool = False,
    stream: StreamOrDevice = None,
) -> array:
    """The products of the matrices of `a` at `lhs_indices` with those of `b` at `rhs_indices`.

    Indices count through all the batch axes of their operand, and broadcast against each other;
    None keeps the operand's batch as it is. The matrices of `b` are multiplied where they lie, and
    so are those of `a` if only it has indices. `sorted_indices` changes nothing.
    """
    a, b = as_array(a), as_array(b)
    if lhs_indices is None and rhs_indices is None:
        return _native.matmul(a, b)
    dtype = _product_dtype("gather_mm", a, b)
    a, b, added = _as_matrices(a, b)
    if rhs_indices is None:
        a, b = a.swapaxes(-1, -2), _native.cast(b, dtype).swapaxes(-1, -2)
        product = route("gather_mm", dense_product, b, [a], None, lhs_indices).swapaxes(-1, -2)
    else:
        a = _native.cast(a, dtype)
        product = route("gather_mm", dense_product, a, [b], lhs_indices, rhs_indices)
    return _native.squeeze(product, added) if added else product


class _Segmented(HostRoutine):
    """`a[..., i:j] @ b[..., i:j, :]` for each pair (i, j), from [a, b, pairs (..., n, 2)].

    The three have the same leading axes, which come from `vmap`.
    """

    name = "segmented_mm"

    def output_types(self, inputs: list[ArrayType]) -> Sequence[ArrayType]:
        (left, dtype), (right, _), (pairs, _) = inputs
        return [((*pairs[:-1], left[-2], right[-1]), dtype)]

    def __call__(self, *inputs: array) -> Sequence[object]:
        a, b, pairs = inputs
        products = _native.broadcast(
            array(0, a.dtype), (*pairs.shape[:-1], a.shape[-2], b.shape[-1])
        )
        if pairs.ndim > 2:
            for example in range(len(pairs)):
                (products[example],) = self(a[example], b[example], pairs[example])
            return [products]
        for place, (start, stop) in enumerate(pairs.tolist()):
            if min(start, stop) < 0 or max(start, stop) > len(b):
                raise _native.OutOfRangeError(
                    f"[segmented_mm] The segment ({start}, {stop}) is not within 0 to {len(b)}."
                )
            products[place] = a[:, start:stop] @ b[start:stop]
        return [products]

    def jvp(self, node: Node, tangents: Tangents) -> Tangents:
        (a, b, pairs), (da, db, _) = node.inputs, tangents
        terms = [] if da is None else self.apply(da, b, pairs)
        return [total(terms + ([] if db is None else self.apply(a, db, pairs)))]

    def vjp(self, node: Node, cotangents: Tangents) -> Tangents:
        (a, b, pairs), (g,) = node.inputs, cotangents
        assert g is not None
        places = iota(a.shape[-1])
        inside = (pairs[..., :1] <= places) & (places < pairs[..., 1:])  # (..., n, K)
        da = where(inside[..., None, :], g @ b.swapaxes(-1, -2)[..., None, :, :], 0)
        db = where(inside[..., None], a.swapaxes(-1, -2)[..., None, :, :] @ g, 0)
        return [da.sum(-3), db.sum(-3), None]

    def vmap(
        self, node: Node, inputs: list[array], axes: list[int | None]
    ) -> tuple[list[array], list[int | None]]:
        return self.apply(*all_batched(inputs, [axis is not None for axis in axes])), [0]


@op
def segmented_mm(a: array, b: array, /, segments: array, *, stream: StreamOrDevice = None) -> array:
    """`a[:, i:j] @ b[i:j]` of two matrices, for each pair (i, j) on the last axis of `segments`."""
    a, b, segments = as_array(a), as_array(b), as_array(segments)
    if a.ndim != 2 or b.ndim != 2:
        raise ValueError(f"[segmented_mm] Expected two matrices, not {a.shape} and {b.shape}.")
    dtype = _product_dtype("segmented_mm", a, b)
    if segments.shape[-1:] != (2,) or segments.dtype.kind not in "iu":
        raise ValueError(
            "[segmented_mm] The segments must be integers of shape (..., 2), but are "
            f"{segments.dtype.name} of shape {segments.shape}."
        )
    pairs = _native.reshape(segments, (segments.size // 2, 2))
    (products,) = _Segmented().apply(_native.cast(a, dtype), _native.cast(b, dtype), pairs)
    return _native.reshape(products, (*segments.shape[:-1], *products.shape[1:]))


def _masked(a: array, mask: array | None, block_size: int, batch: tuple[int, ...]) -> array:
    if mask is None:
        return a
    mask, (rows, columns) = as_array(mask), a.shape[-2:]
    blocks = -(-rows // block_size), -(-columns // block_size)
    _native.broadcast(mask, (*batch, *blocks))  # which checks its shape
    mask = _native.broadcast(mask, (*mask.shape[:-2], *blocks))
    mask = mask[..., iota(rows) // block_size, :][..., iota(columns) // block_size]
    return where(mask, a, 0) if mask.dtype is bool_ else a * _native.cast(mask, a.dtype)


@op
def block_masked_mm(
    a: array,
    b: array,
    /,
    block_size: int = 64,
    mask_out: array | None = None,
    mask_lhs: array | None = None,
    mask_rhs: array | None = None,
    *,
    stream: StreamOrDevice = None,
) -> array:
    """`a @ b`, with masks that have an entry for each square block of it, of `a` and of `b`.

    A boolean mask makes blocks zero, and any other multiplies them. `block_size` is 32 or 64. The
    masked blocks are computed too, so this is no quicker than `a @ b`.
    """
    a, b = as_array(a), as_array(b)
    if mask_out is None and mask_lhs is None and mask_rhs is None:
        return _native.matmul(a, b)
    if index(block_size) not in (32, 64):
        raise ValueError(f"[block_masked_mm] The block size must be 32 or 64, not {block_size}.")
    dtype = _product_dtype("block_masked_mm", a, b)
    a, b, added = _as_matrices(_native.cast(a, dtype), _native.cast(b, dtype))
    batch = _native.matmul(a, b).shape[:-2]
    product = _masked(a, mask_lhs, block_size, batch) @ _masked(b, mask_rhs, block_size, batch)
    product = _masked(product, mask_out, block_size, batch)
    return _native.squeeze(product, added) if added else product
