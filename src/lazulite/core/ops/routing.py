"""From the indices of `gather_mm` and its kin to the primitives, which take one for each row."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from lazulite import _native
from lazulite._native import array, as_array

Product: TypeAlias = Callable[[array, Sequence[array], array | None], array]
"""From the left operand, the parts of the right one, and any choice of a matrix for each row."""


def _stack(a: array) -> array:
    """`a` with exactly one batch axis."""
    return a[None] if a.ndim == 2 else a if a.ndim == 3 else _native.flatten(a, 0, -3)


def _integers(name: str, indices: array) -> array:
    indices = as_array(indices)
    if indices.dtype.kind not in "iu":
        raise ValueError(f"[{name}] Expected integer indices, but received {indices.dtype.name}.")
    return indices


def picked(name: str, a: array, indices: array) -> array:
    """The matrices of `a` at `indices`, which count through all of its batch axes."""
    return _native.gather(_stack(a), [_integers(name, indices)], (0,), 0)


def dense_product(x: array, parts: Sequence[array], index: array | None) -> array:
    return _native.matmul(x, parts[0]) if index is None else _native.gather_mm(x, parts[0], index)


def route(
    name: str,
    multiply: Product,
    x: array,
    parts: Sequence[array],
    lhs_indices: array | None,
    rhs_indices: array | None,
) -> array:
    """The products of the matrices that the indices pick. None on the right is copied."""
    if x.ndim < 2 and (lhs_indices is not None or rhs_indices is not None):
        raise ValueError(f"[{name}] Cannot multiply {x.shape} by chosen matrices: it has no rows.")
    if lhs_indices is not None:
        x = picked(name, x, lhs_indices)
    if rhs_indices is None:
        return multiply(x, parts, None)
    return multiply(x, [_stack(part) for part in parts], _integers(name, rhs_indices)[..., None])
