"""What the operators share: their precision, and the checks of their arguments."""

import operator
from collections.abc import Collection
from typing import Any

import lazulite.core as mx
from lazulite._native import as_array, is_traced
from lazulite.core.kit.arguments import as_dtype
from lazulite.core.kit.precision import accumulation_dtype, inexact_dtype


def float_dtype(name: str, *operands: object) -> mx.Dtype:
    """The dtype of a real result. Python numbers adapt, and None is left out."""
    given = [x for x in operands if x is not None and type(x) not in (bool, int, float)]
    dtype = inexact_dtype(mx.result_type(mx.bool_, *(as_array(x) for x in given)))
    if dtype.kind == "c":
        raise ValueError(f"[{name}] Expected real numbers, but received {dtype.name}.")
    return dtype


def wide(x: object, dtype: mx.Dtype) -> mx.array:
    """`x` in the type that results of `dtype` are computed in, which is float32 for half types."""
    return as_dtype(x, accumulation_dtype(dtype))


def widened(name: str, *operands: object) -> tuple[mx.Dtype, list[mx.array]]:
    """The dtype of a real result, and the operands ready to compute it with one final rounding."""
    dtype = float_dtype(name, *operands)
    return dtype, [wide(x, dtype) for x in operands]


def integers(name: str, what: str, values: object) -> mx.array:
    """`values` as signed integers of at least 32 bits."""
    a = as_array(values)
    if a.dtype.kind not in "iu" and a.size:
        raise ValueError(f"[{name}] Expected integer {what}, but received {a.dtype.name}.")
    return a.astype(mx.int32 if a.dtype.size < 4 or a.dtype is mx.int32 else mx.int64)


def from_zero(indices: mx.array, size: int) -> mx.array:
    """Negative indices become `size`, so that using them raises and does not count from the end."""
    return mx.where(indices < 0, size, indices)


def within(counts: mx.array, most: int) -> mx.array:
    """`counts`, in a form that raises when evaluated if one is not in [0, most]."""
    return mx.arange(most + 1)[from_zero(counts, most + 1)]


def at_least(name: str, what: str, value: Any, least: int) -> int:
    """`value` as an int."""
    number = operator.index(value)
    if number < least:
        raise ValueError(f"[{name}] Expected {what} of at least {least}, but received {number}.")
    return number


def require_choice(name: str, what: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"[{name}] Expected {what} among {list(choices)}, but received {value!r}.")


def require_shape(name: str, what: str, a: mx.array, shape: tuple[int, ...]) -> None:
    if a.shape != shape:
        raise ValueError(f"[{name}] Expected {what} of shape {shape}, but received {a.shape}.")


def require_rank(name: str, what: str, a: mx.array, ndim: int) -> None:
    if a.ndim != ndim:
        raise ValueError(f"[{name}] Expected {what} with {ndim} axes, but received {a.shape}.")


def evaluated(name: str, a: mx.array, remedy: str) -> Any:
    """`a.tolist()`, for an op whose shape depends on it."""
    try:
        return a.tolist()
    except ValueError as error:
        if isinstance(error, mx.OutOfRangeError) or not is_traced(a):
            raise
        raise ValueError(
            f"[{name}] The shape of the result depends on values, which are not known under "
            f"compile or vmap. {remedy}"
        ) from error


def along(a: mx.array, axis: int, ndim: int) -> mx.array:
    """A vector, shaped to run along `axis` of an array with `ndim` axes."""
    return a.reshape(a.size, *(1,) * (ndim - 1 - axis))
