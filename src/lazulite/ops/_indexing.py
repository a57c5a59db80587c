"""Gathers and scatters with PyTorch's rules. Each returns a new array."""

from typing import Literal

import lazulite.core as mx
from lazulite._native import as_array
from lazulite.core.kit.arguments import as_dtype, new_handle, normalize_axis
from lazulite.core.kit.op import ScalarOrArray, StreamOrDevice, op
from lazulite.core.kit.precision import widen
from lazulite.ops._common import (
    along,
    at_least,
    from_zero,
    integers,
    require_choice,
    require_rank,
    require_shape,
)

__all__ = ["embedding", "gather", "index_add", "masked_scatter", "one_hot", "scatter"]

_COMBINATIONS = (None, "add", "multiply", "maximum", "minimum")


def _coordinates(name: str, a: mx.array, indices: mx.array, axis: int) -> tuple[mx.array, ...]:
    axis = normalize_axis(name, axis, a.ndim)
    require_rank(name, "indices", indices, a.ndim)
    if any(indices.shape[i] > a.shape[i] for i in range(a.ndim) if i != axis):
        raise ValueError(
            f"[{name}] Apart from axis {axis}, the indices {indices.shape} must be no larger than "
            f"the array {a.shape}."
        )
    return tuple(
        indices if i == axis else along(mx.arange(size), i, a.ndim)
        for i, size in enumerate(indices.shape)
    )


@op
def gather(
    a: mx.array, indices: mx.array, axis: int = -1, *, stream: StreamOrDevice = None
) -> mx.array:
    """`result[i, j] = a[i, indices[i, j]]`, for axis 1.

    Unlike in `take_along_axis`, nothing is broadcast: smaller `indices` read a corner of `a`.
    """
    a = as_array(a)
    return a[_coordinates("gather", a, integers("gather", "indices", indices), axis)]


@op
def scatter(
    a: mx.array,
    indices: mx.array,
    values: ScalarOrArray,
    axis: int = -1,
    reduce: Literal["add", "multiply", "maximum", "minimum"] | None = None,
    *,
    stream: StreamOrDevice = None,
) -> mx.array:
    """`a` with `a[i, indices[i, j]] = values[i, j]`, for axis 1.

    `values` is a number, or at least as large as `indices`. With `reduce`, each is combined with
    what is there; without, the last one for a place stays.
    """
    require_choice("scatter", "a reduce", reduce, _COMBINATIONS)
    a, indices = as_array(a), integers("scatter", "indices", indices)
    places = _coordinates("scatter", a, indices, axis)
    values = as_dtype(values, a.dtype)
    if values.ndim:
        require_rank("scatter", "values", values, a.ndim)
        if any(have < need for have, need in zip(values.shape, indices.shape, strict=True)):
            raise ValueError(
                f"[scatter] The values {values.shape} do not cover the indices {indices.shape}."
            )
        values = values[tuple(slice(size) for size in indices.shape)]
    if reduce is None:
        result = new_handle(a)
        result[places] = values
        return result
    combined: mx.array = getattr(widen(a).at[places], reduce)(values)
    return combined.astype(a.dtype)


@op
def index_add(
    a: mx.array,
    indices: mx.array,
    values: mx.array,
    axis: int = 0,
    alpha: float = 1,
    *,
    stream: StreamOrDevice = None,
) -> mx.array:
    """`a` with `alpha` times slice i of `values` added to slice `indices[i]`, along `axis`."""
    a, values, indices = as_array(a), as_array(values), integers("index_add", "indices", indices)
    axis = normalize_axis("index_add", axis, a.ndim)
    require_rank("index_add", "indices", indices, 1)
    expected = (*a.shape[:axis], indices.size, *a.shape[axis + 1 :])
    require_shape("index_add", "values", values, expected)
    places = (*(slice(None),) * axis, indices)
    return widen(a).at[places].add(alpha * widen(values)).astype(a.dtype)


@op
def masked_scatter(
    a: mx.array, mask: mx.array, source: mx.array, *, stream: StreamOrDevice = None
) -> mx.array:
    """`a` with the first elements of `source`, in row-major order, where `mask` is true.

    `a` and `mask` are broadcast together. Too few elements raise when the result is evaluated.
    """
    a, mask = mx.broadcast_arrays(as_array(a), as_array(mask))
    if mask.dtype is not mx.bool_:
        raise ValueError(f"[masked_scatter] Expected a boolean mask, not {mask.dtype.name}.")
    # The places that stay read a spare element, so that an empty source can serve an empty mask.
    pool = mx.concatenate([mx.zeros(1, a.dtype), as_dtype(source, a.dtype).flatten()])
    ranks = mx.cumsum(mask.astype(mx.int64 if mask.size >> 31 else mx.int32)).reshape(mask.shape)
    return mx.where(mask, pool[ranks * mask], a)


@op
def one_hot(
    indices: mx.array,
    num_classes: int,
    dtype: mx.Dtype = mx.int32,
    *,
    stream: StreamOrDevice = None,
) -> mx.array:
    """A new last axis, with a one at each index. One outside the classes raises when evaluated."""
    indices = integers("one_hot", "indices", indices)
    classes = mx.arange(at_least("one_hot", "a num_classes", num_classes, 1))
    return (classes[from_zero(indices, num_classes)][..., None] == classes).astype(dtype)


@op
def embedding(
    weight: mx.array,
    indices: mx.array,
    padding_index: int | None = None,
    *,
    scale_grad_by_freq: bool = False,
    stream: StreamOrDevice = None,
) -> mx.array:
    """`weight[indices]`, where the row `padding_index` gets no gradient.

    With `scale_grad_by_freq`, a row's gradient is the mean over its uses, and not their sum.
    """
    weight = as_array(weight)
    require_rank("embedding", "a weight", weight, 2)
    count = weight.shape[0]
    indices = from_zero(integers("embedding", "indices", indices), count)
    rows = weight[indices]
    frozen = mx.stop_gradient(rows)
    if scale_grad_by_freq:
        uses = mx.zeros(count, mx.int32).at[indices].add(1)[indices]
        rows = frozen + (widen(rows - frozen) / uses[..., None]).astype(rows.dtype)
    if padding_index is None:
        return rows
    if not -count <= padding_index < count:
        raise mx.OutOfRangeError(
            f"[embedding] The padding index {padding_index} is out of range for {count} rows."
        )
    return mx.where(indices[..., None] == padding_index % count, frozen, rows)
