"""Running reductions, and differences.

A scan runs along `axis`, or over the flattened array; from the end if `reverse`; and leaves each
element out of its own result unless `inclusive`.
"""

from operator import index

from lazulite import _native
from lazulite._native import Dtype, array, as_array, bool_, peek_shape
from lazulite.core.kit.arguments import axis_or_flat, new_handle, normalize_axis, slice_axis
from lazulite.core.kit.op import StreamOrDevice, op
from lazulite.core.kit.precision import inexact_dtype
from lazulite.core.kit.sizes import index_dtype

__all__ = ["cummax", "cummin", "cumprod", "cumsum", "diff", "logcumsumexp"]


@op
def cumsum(
    a: array,
    /,
    axis: int | None = None,
    *,
    reverse: bool = False,
    inclusive: bool = True,
    dtype: Dtype | None = None,
    stream: StreamOrDevice = None,
) -> array:
    """Running sums along `axis` or the flattened array, first converted to `dtype`."""
    a, axis = axis_or_flat("cumsum", a, axis)
    if a.dtype is bool_ and dtype is None:
        dtype = index_dtype(peek_shape(a)[axis])
    return _native.scan("cumsum", _native.cast(a, dtype or a.dtype), axis, reverse, inclusive)


@op
def cumprod(
    a: array,
    /,
    axis: int | None = None,
    *,
    reverse: bool = False,
    inclusive: bool = True,
    dtype: Dtype | None = None,
    stream: StreamOrDevice = None,
) -> array:
    """Running products along `axis` or the flattened array, first converted to `dtype`."""
    a, axis = axis_or_flat("cumprod", a, axis)
    return _native.scan("cumprod", _native.cast(a, dtype or a.dtype), axis, reverse, inclusive)


@op
def cummax(
    a: array,
    /,
    axis: int | None = None,
    *,
    reverse: bool = False,
    inclusive: bool = True,
    stream: StreamOrDevice = None,
) -> array:
    """Running maxima along `axis` or the flattened array."""
    a, axis = axis_or_flat("cummax", a, axis)
    return _native.scan("cummax", a, axis, reverse, inclusive)


@op
def cummin(
    a: array,
    /,
    axis: int | None = None,
    *,
    reverse: bool = False,
    inclusive: bool = True,
    stream: StreamOrDevice = None,
) -> array:
    """Running minima along `axis` or the flattened array."""
    a, axis = axis_or_flat("cummin", a, axis)
    return _native.scan("cummin", a, axis, reverse, inclusive)


@op
def logcumsumexp(
    a: array,
    /,
    axis: int | None = None,
    *,
    reverse: bool = False,
    inclusive: bool = True,
    stream: StreamOrDevice = None,
) -> array:
    """`log(cumsum(exp(a)))` along `axis` or the flattened array, without overflow."""
    a, axis = axis_or_flat("logcumsumexp", a, axis)
    return _native.scan(
        "logcumsumexp", _native.cast(a, inexact_dtype(a.dtype)), axis, reverse, inclusive
    )


@op
def diff(a: array, /, n: int = 1, axis: int = -1, *, stream: StreamOrDevice = None) -> array:
    """Each element minus the one before it along `axis`, `n` times over."""
    a = as_array(a)
    axis = normalize_axis("diff", axis, a.ndim)
    if index(n) < 0:
        raise ValueError(f"[diff] The order cannot be negative, but is {n}.")
    for _ in range(n):
        later, earlier = slice_axis(a, axis, slice(1, None)), slice_axis(a, axis, slice(-1))
        a = later != earlier if a.dtype.kind == "b" else later - earlier
    return new_handle(a)
