"""Quantizing one matrix: the grid of values that each group of weights gets, and the nearest codes.

The search is native. It treats MLX's layouts and GGUF's types alike.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import lazulite.core as mx
from lazulite.convert.block_types import WRITABLE, Fields
from lazulite.core.ops.block_types import BlockType
from lazulite.core.ops.grids import Grid, fit_grids
from lazulite.core.ops.packing import pack_bits
from lazulite.formats import Blocks, Packed, Quantized, Tensor, expanded

_VALUES_AT_ONCE = 2**21
# With nothing known of the inputs, the errors of large weights count for more.
_EMPHASIS = 1.0


class Scheme(NamedTuple):
    """One of MLX's affine layouts."""

    bits: int
    group_size: int


AnyScheme: TypeAlias = Scheme | BlockType


def bits_of(scheme: AnyScheme, dtype: mx.Dtype = mx.bfloat16) -> float:
    """The bits that a weight takes, with its share of the scales. Affine ones are of `dtype`."""
    if isinstance(scheme, BlockType):
        return scheme.bits
    return scheme.bits + 2 * 8 * dtype.size / scheme.group_size


def grid_of(scheme: AnyScheme, dtype: mx.Dtype) -> Grid:
    """The values that a scheme can hold, as the native search wants them described."""
    size = scheme.group_size
    if isinstance(scheme, Scheme):
        return Grid(size, size, 0, 2**scheme.bits - 1, False, 1, 1, True, dtype)
    kind = WRITABLE[scheme.mode]
    is_uneven = scheme.mode.startswith("IQ4")
    has_bias = kind.levels[0] == 0
    return Grid(kind.group, size, *kind.levels, is_uneven, *kind.steps, has_bias, mx.float16)


def fit(
    w: mx.array, scheme: AnyScheme, dtype: mx.Dtype, importance: mx.array | None = None
) -> Fields:
    """The fields with the least squared error in the float32 matrix `w`.

    `importance` has what the error of each column counts for.
    """
    if importance is None:
        weights, emphasis = mx.ones(w.shape[-1]), _EMPHASIS
    else:
        # No column counts for nothing, since other inputs may use it.
        weights, emphasis = importance / (importance.mean() + 1e-30) + 1e-4, 0.0
    return Fields(*fit_grids(w, weights, mx.array(emphasis), grid_of(scheme, dtype)))


def packed(fields: Fields, scheme: AnyScheme, dtype: mx.Dtype) -> Packed:
    """The matrix that has these fields, evaluated."""
    if not (mx.isfinite(fields.units) & mx.isfinite(fields.bias_units)).all():
        raise ValueError("Some weights are not finite, or are too large for 16-bit scales.")
    matrix: Packed
    if isinstance(scheme, Scheme):
        scales, biases = fields.units.astype(dtype), fields.bias_units.astype(dtype)
        words = pack_bits(fields.codes, scheme.bits)
        matrix = Quantized(words, scales, biases, scheme.group_size, scheme.bits)
    else:
        by_block = Fields(*(field.reshape(fields.units.size, -1) for field in fields))
        data = mx.concatenate(WRITABLE[scheme.mode].encode(by_block), 1)
        matrix = Blocks(data.reshape(len(fields.codes), -1), scheme)
    mx.eval(matrix.parts)
    return matrix


def quantize_matrix(
    w: Tensor,
    scheme: AnyScheme,
    importance: mx.array | None = None,
    dtype: mx.Dtype | None = None,
) -> Packed:
    """Round `w`, one matrix or a stack, to the nearest points of the grids that fit it best.

    Args:
        w: Dense or quantized.
        scheme: The result's.
        importance: What an error counts for in each column. A stack may have a row for each matrix.
        dtype: That of affine scales. By default it is that of `w`.
    """
    precision = dtype or (w.dtype if isinstance(w, mx.array) else mx.float32)
    if len(w.shape) > 2:
        if importance is not None:
            importance = mx.broadcast_to(importance, (w.shape[0], w.shape[-1]))
        matrices = [
            quantize_matrix(
                expanded(w[i : i + 1])[0],
                scheme,
                None if importance is None else importance[i],
                precision,
            )
            for i in range(w.shape[0])
        ]
        return joined(matrices, mx.stack)
    step = max(_VALUES_AT_ONCE // w.shape[-1], 1)
    pieces = (expanded(w[start : start + step]) for start in range(0, w.shape[0], step))
    return joined(
        [packed(fit(p, scheme, precision, importance), scheme, precision) for p in pieces]
    )


def joined(
    matrices: Sequence[Packed], join: Callable[[list[mx.array]], mx.array] = mx.concatenate
) -> Packed:
    """Matrices of one scheme, below each other or else as `join` puts their parts together."""
    parts = [join(list(alike)) for alike in zip(*(m.parts for m in matrices), strict=True)]
    mx.eval(parts)
    return matrices[0].with_parts(parts)
