"""The data types, their categories, their limits and promotion."""

import copyreg
import enum
import functools
from collections.abc import Callable

from lazulite._native import (
    Dtype,
    array,
    bfloat16,
    bool_,
    complex64,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    promote_types,
    uint8,
    uint16,
    uint32,
    uint64,
)
from lazulite.core.kit.op import ArgumentError

__all__ = [
    "Dtype",
    "DtypeCategory",
    "bfloat16",
    "bool_",
    "can_cast",
    "complex64",
    "complexfloating",
    "finfo",
    "float16",
    "float32",
    "float64",
    "floating",
    "generic",
    "iinfo",
    "inexact",
    "int8",
    "int16",
    "int32",
    "int64",
    "integer",
    "isdtype",
    "issubdtype",
    "number",
    "result_type",
    "signedinteger",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "unsignedinteger",
]

DTYPES = {
    dtype.name: dtype
    for dtype in (
        *(bool_, uint8, uint16, uint32, uint64, int8, int16, int32, int64),
        *(float16, bfloat16, float32, float64, complex64),
    )
}


class DtypeCategory(enum.Enum):
    """A family of data types, for `issubdtype`."""

    complexfloating = 0
    floating = 1
    inexact = 2
    signedinteger = 3
    unsignedinteger = 4
    integer = 5
    number = 6
    generic = 7

    def __repr__(self) -> str:
        return str(self)


complexfloating = DtypeCategory.complexfloating
floating = DtypeCategory.floating
inexact = DtypeCategory.inexact
signedinteger = DtypeCategory.signedinteger
unsignedinteger = DtypeCategory.unsignedinteger
integer = DtypeCategory.integer
number = DtypeCategory.number
generic = DtypeCategory.generic

_KINDS_OF_CATEGORY = {
    complexfloating: "c",
    floating: "f",
    inexact: "fc",
    signedinteger: "i",
    unsignedinteger: "u",
    integer: "iu",
    number: "iufc",
    generic: "biufc",
}
_KINDS_OF_NAME = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "c",
    "numeric": "iufc",
}
# The bits of the fraction, and the largest exponent.
_FLOAT_FORMATS = {float16: (10, 15), bfloat16: (7, 127), float32: (23, 127), float64: (52, 1023)}


def _dtype_of(name: str, value: object) -> Dtype:
    if isinstance(value, array):
        return value.dtype
    if isinstance(value, Dtype):
        return value
    raise ArgumentError(f"[{name}] Expected an array or a dtype, but received {value!r}.")


def issubdtype(arg1: Dtype | DtypeCategory, arg2: Dtype | DtypeCategory) -> bool:
    """Whether the dtype or category `arg1` is `arg2`, or lies within it."""
    for value in (arg1, arg2):
        if not isinstance(value, Dtype | DtypeCategory):
            raise ArgumentError(
                f"[issubdtype] Expected a dtype or category, but received {value!r}."
            )
    if isinstance(arg2, Dtype):
        return arg1 is arg2
    kinds = arg1.kind if isinstance(arg1, Dtype) else _KINDS_OF_CATEGORY[arg1]
    return set(kinds) <= set(_KINDS_OF_CATEGORY[arg2])


def isdtype(dtype: Dtype, kind: Dtype | str | tuple[Dtype | str, ...]) -> bool:
    """Whether `dtype` is of `kind`: a dtype, a name such as "integral", or a tuple of those."""
    if not isinstance(dtype, Dtype):
        raise TypeError(f"[isdtype] Expected a dtype, but received {dtype!r}.")
    if isinstance(kind, tuple):
        return any(isdtype(dtype, each) for each in kind)
    if isinstance(kind, Dtype):
        return dtype is kind
    if not isinstance(kind, str) or kind not in _KINDS_OF_NAME:
        raise ValueError(
            f"[isdtype] Expected a dtype or one of {list(_KINDS_OF_NAME)}, but received {kind!r}."
        )
    return dtype.kind in _KINDS_OF_NAME[kind]


def result_type(*arrays_and_dtypes: array | Dtype) -> Dtype:
    """The dtype to which the arguments promote."""
    if not arrays_and_dtypes:
        raise ValueError("[result_type] Expected at least one array or dtype.")
    dtypes = [_dtype_of("result_type", value) for value in arrays_and_dtypes]
    return functools.reduce(promote_types, dtypes)


def can_cast(from_: array | Dtype, to: Dtype) -> bool:
    """Whether promoting `from_` with `to` gives `to`."""
    return promote_types(_dtype_of("can_cast", from_), to) is to


class finfo:
    """The limits of a floating dtype, or of the parts of a complex one."""

    __slots__ = ("bits", "dtype", "eps", "max", "min", "smallest_normal")

    def __init__(self, dtype: Dtype | array, /) -> None:
        dtype = _dtype_of("finfo", dtype)
        if dtype.kind not in "fc":
            raise ValueError(f"[finfo] Expected a floating dtype, but received {dtype.name}.")
        self.dtype: Dtype = float32 if dtype is complex64 else dtype
        fraction_bits, largest_exponent = _FLOAT_FORMATS[self.dtype]
        self.bits: int = 8 * self.dtype.size
        self.eps: float = 2.0**-fraction_bits
        self.max: float = (2 - self.eps) * 2.0**largest_exponent
        self.min: float = -self.max
        self.smallest_normal: float = 2.0 ** (1 - largest_exponent)

    def __repr__(self) -> str:
        return f"finfo(min={self.min:g}, max={self.max:g}, dtype={self.dtype.name})"


class iinfo:
    """The limits of an integer dtype."""

    __slots__ = ("bits", "dtype", "max", "min")

    def __init__(self, dtype: Dtype | array, /) -> None:
        dtype = _dtype_of("iinfo", dtype)
        if dtype.kind not in "iu":
            raise ValueError(f"[iinfo] Expected an integer dtype, but received {dtype.name}.")
        self.dtype: Dtype = dtype
        self.bits: int = 8 * dtype.size
        self.min: int = -(1 << (self.bits - 1)) if dtype.kind == "i" else 0
        self.max: int = self.min + (1 << self.bits) - 1

    def __repr__(self) -> str:
        return f"iinfo(min={self.min}, max={self.max}, dtype={self.dtype.name})"


def _named(name: str) -> Dtype:
    """Stored pickles name this function, so it must stay where it is."""
    return DTYPES[name]


def _reduce(dtype: Dtype) -> tuple[Callable[[str], Dtype], tuple[str]]:
    return _named, (dtype.name,)


# Pickles and copies give the one object back, so that `is` keeps comparing dtypes.
copyreg.pickle(Dtype, _reduce)
