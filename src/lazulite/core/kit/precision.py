"""The dtypes that formulas work in. Half types are widened to float32, and rounded once."""

from lazulite._native import Dtype, array, bfloat16, complex64, float16, float32, float64

_HALF_TYPES = (float16, bfloat16)


def inexact_dtype(dtype: Dtype) -> Dtype:
    """The dtype of a result that has fractions."""
    return dtype if dtype.kind in "fc" else float32


def accumulation_dtype(dtype: Dtype) -> Dtype:
    """The dtype in which a composite op with fractions works."""
    return dtype if dtype is float64 or dtype is complex64 else float32


def widen(a: array) -> array:
    """`a` as float32 if it has a half type. The cast fuses with the ops that follow."""
    return a.astype(float32) if a.dtype in _HALF_TYPES else a


def narrow(result: array, dtype: Dtype) -> array:
    """Undoes `widen`, given the type that the inputs had."""
    return result.astype(dtype) if dtype in _HALF_TYPES else result
