"""The fourteen dtypes by name, and their arithmetic in NumPy, which has no bfloat16."""

import numpy as np

BOOL = ("bool_",)
UNSIGNED = ("uint8", "uint16", "uint32", "uint64")
SIGNED = ("int8", "int16", "int32", "int64")
HALVES = ("float16", "bfloat16")
COMPLEX = ("complex64",)
INTEGERS = UNSIGNED + SIGNED
EXACT = BOOL + INTEGERS
FULL = ("float32", "float64")
FLOATS = HALVES + FULL
INEXACT = FLOATS + COMPLEX
REAL = EXACT + FLOATS
NUMBERS = INTEGERS + INEXACT
ALL = EXACT + INEXACT

# Bits after the point, and the least and the greatest normal exponent.
FORMATS = {
    "float16": (10, -14, 15),
    "bfloat16": (7, -126, 127),
    "float32": (23, -126, 127),
    "float64": (52, -1022, 1023),
    "complex64": (23, -126, 127),
}


def name_of(array):
    name = str(array.dtype).rpartition(".")[2]
    return "bool_" if name == "bool" else name


def largest(dtype):
    bits, _, top = FORMATS[dtype]
    return (2 - 2.0**-bits) * 2.0**top


def ulp(values, dtype):
    """The gap between `dtype`'s numbers around each value."""
    bits, bottom, _ = FORMATS[dtype]
    exponent = np.frexp(np.maximum(np.abs(values), 2.0**bottom))[1]
    return np.ldexp(1.0, exponent - 1 - bits)


def rounded(values, dtype):
    """What `dtype` makes of `values`. Inexact types come back in double precision."""
    values = np.asarray(values)
    if dtype in EXACT:
        return values.astype(dtype)
    if dtype == "complex64":
        return values.astype(np.complex64).astype(np.complex128)
    if dtype != "bfloat16":
        return values.astype(dtype).astype(np.float64)
    gap = ulp(values.astype(np.float64), dtype)
    nearest = np.rint(values / gap) * gap
    return np.where(np.abs(nearest) > largest(dtype), nearest * np.inf, nearest)


def promote(a, b):
    """NumPy's promotion, but that an integer never widens a float."""
    if a == b:
        return a
    if a in EXACT and b in EXACT:
        common = np.promote_types(a, b).name
        return "float32" if common == "float64" else common
    return "float32" if {a, b} == set(HALVES) else max(a, b, key=ALL.index)


def promote_weak(dtype, scalar):
    """A Python scalar changes the dtype only if it is of a higher kind."""
    if isinstance(scalar, complex):
        return "complex64"
    if isinstance(scalar, float):
        return floating(dtype)
    return "int32" if dtype == "bool_" and not isinstance(scalar, bool) else dtype


# Rules for the dtype of a result.


def same(dtype):
    return dtype


def floating(dtype):
    return dtype if dtype in INEXACT else "float32"


def real_part(dtype):
    return "float32" if dtype == "complex64" else dtype


def real_floating(dtype):
    return real_part(floating(dtype))


def counted(dtype):
    return "int32" if dtype == "bool_" else dtype


def widened(dtype):
    return {"uint8": "uint32", "uint16": "uint32", "int8": "int32", "int16": "int32"}.get(
        dtype, counted(dtype)
    )
