"""Checks of the arguments that several layers share."""

import operator
from collections.abc import Iterable, Sequence
from typing import TypeAlias

Sizes: TypeAlias = int | Sequence[int]


def require_positive(owner: object, **values: float) -> None:
    """Refuses any of `values` that is not above zero."""
    for name, value in values.items():
        if not value > 0:
            raise ValueError(f"[{type(owner).__name__}] '{name}' must be positive, not {value}.")


def per_axis(owner: object, name: str, value: Sizes, axes: int, least: int) -> tuple[int, ...]:
    """`value` as one size for each spatial axis, none of them under `least`."""
    try:
        sizes = tuple(map(operator.index, value if isinstance(value, Iterable) else [value] * axes))
    except TypeError:
        sizes = ()
    if len(sizes) != axes:
        raise ValueError(
            f"[{type(owner).__name__}] '{name}' must be an integer or a tuple of {axes}, "
            f"not {value!r}."
        )
    if min(sizes) < least:
        expected = "positive" if least else "zero or more"
        raise ValueError(f"[{type(owner).__name__}] '{name}' must be {expected}, not {value!r}.")
    return sizes
