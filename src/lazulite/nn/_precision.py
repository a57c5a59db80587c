"""Formulas of several steps run in float32 for half types, and round once at the end."""

import lazulite.core as mx

_HALF_TYPES = (mx.float16, mx.bfloat16)


def widen(a: mx.array) -> mx.array:
    """`a` as float32 if it has a half type. The cast fuses with the ops that follow."""
    return a.astype(mx.float32) if a.dtype in _HALF_TYPES else a


def narrow(result: mx.array, dtype: mx.Dtype) -> mx.array:
    """Undoes `widen`, given the type that the inputs had."""
    return result.astype(dtype) if dtype in _HALF_TYPES else result
