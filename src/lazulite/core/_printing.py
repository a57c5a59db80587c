"""How arrays are shown."""

import contextlib
import math
import reprlib
from dataclasses import dataclass, replace
from operator import index
from typing import Any

from lazulite import _native
from lazulite._native import array
from lazulite.core.kit.arguments import slice_axis

__all__ = ["PrintOptions", "get_printoptions", "printoptions", "set_printoptions"]

_EDGE = 3  # elements shown at each end of a long axis
_PREFIX = "array("


@dataclass
class PrintOptions:
    """`precision` is the number of decimal places, or -1 for six significant digits."""

    precision: int = -1


_options = PrintOptions()


def get_printoptions() -> PrintOptions:
    """A copy of the current print options."""
    return replace(_options)


def set_printoptions(precision: int = -1) -> None:
    """Print `precision` decimal places from now on; -1 restores six significant digits."""
    _options.precision = index(precision)


class _PrintOptionsContext(contextlib.ContextDecorator):
    def __init__(self, precision: int) -> None:
        self._precision = index(precision)
        self._formers: list[int] = []

    def __enter__(self) -> PrintOptions:
        self._formers.append(_options.precision)
        set_printoptions(self._precision)
        return get_printoptions()

    def __exit__(self, *exception: object) -> None:
        set_printoptions(self._formers.pop())


def printoptions(precision: int = -1) -> _PrintOptionsContext:
    """Print `precision` decimal places inside a `with` block."""
    return _PrintOptionsContext(precision)


def _format_number(value: complex) -> str:
    if isinstance(value, complex):
        is_negative = math.copysign(1, value.imag) < 0 and not math.isnan(value.imag)
        sign = "-" if is_negative else "+"
        return f"{_format_number(value.real)}{sign}{_format_number(abs(value.imag))}j"
    if isinstance(value, float):
        return format(value, "g" if _options.precision < 0 else f".{_options.precision}f")
    return str(value)


def _format_nested(values: Any, shape: tuple[int, ...], indent: int) -> str:
    if not shape:
        return _format_number(values)
    items = [_format_nested(value, shape[1:], indent + 1) for value in values]
    if shape[0] > 2 * _EDGE:
        items.insert(_EDGE, "...")
    separator = ", " if len(shape) == 1 else ",\n" + " " * (indent + 1)
    return f"[{separator.join(items)}]"


def array_repr(a: array) -> str:
    """The text for `repr` and `str`, which evaluates the array."""
    _native.eval(a)
    shown = a
    for axis, size in enumerate(a.shape):
        if size > 2 * _EDGE:
            ends = [slice_axis(shown, axis, end) for end in (slice(_EDGE), slice(-_EDGE, None))]
            shown = _native.concatenate(ends, axis)
    return (
        f"{_PREFIX}{_format_nested(shown.tolist(), a.shape, len(_PREFIX))}, dtype={a.dtype.name})"
    )


def array_format(a: array, spec: str) -> str:
    """The text for `format`, to which a 0-d array is its number."""
    if a.ndim == 0:
        return format(a.item(), spec)
    if spec:
        raise TypeError(f"[format] {spec!r} needs a 0-d array, but received the shape {a.shape}.")
    return array_repr(a)


_abbreviate_builtin_array = reprlib.Repr.repr_array


def _abbreviate(self: reprlib.Repr, x: Any, level: int) -> str:
    return array_repr(x) if isinstance(x, array) else _abbreviate_builtin_array(self, x, level)


# `reprlib`, which debuggers use, goes by a type's name, and takes ours for the standard `array`.
reprlib.Repr.repr_array = _abbreviate  # type: ignore[method-assign]
