"""Matrices of small floats: FP8 with a scale for each block, row or matrix, and MXFP4."""

from collections.abc import Callable, Sequence
from functools import partial

import lazulite.core as mx
from lazulite.formats.checkpoint import Minifloats
from lazulite.formats.matrices import MXFP4, Float8, from_exponents
from lazulite.formats.quantization.joining import FLOATS, Joining
from lazulite.formats.settings import Settings

# With these, other programs quantize activations and the KV cache too. The weights are the same.
ACTIVATION_SCALES = (
    *(".input_scale", ".input_scale_ub", ".input_global_scale", ".input_zero_point"),
    *(".output_scale", ".output_zero_point", "activation_scale"),
    *(".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".prob_scale"),
    *(".k_zero_point", ".v_zero_point"),
)
_USUAL_BLOCK = (128, 128)


def fp8_reader(entry: Settings) -> Callable[[Joining], None]:
    """For DeepSeek's fine-grained FP8, vLLM's and FBGEMM's."""
    for name, only in (("fmt", "e4m3"), ("expert_dtype", "fp8")):
        if entry.text(name, only) != only:
            raise entry.error(name, f"only {only} is supported")
    return partial(_join_fp8, blocks=[block_size(entry, "weight_block_size")])


def mxfp4_reader(entry: Settings) -> Callable[[Joining], None]:
    """For matrices that are stored as `NAME_blocks` and `NAME_scales`."""
    return _join_mxfp4


def block_size(settings: Settings, key: str) -> Sequence[int]:
    """The rows and the columns that share a scale."""
    block = settings.get(key, _USUAL_BLOCK)
    if not isinstance(block, list | tuple) or list(map(type, block)) != [int, int]:
        raise settings.error(key, "it must be two whole numbers")
    return block


def float8(joining: Joining, name: str, scale_name: str, blocks: Sequence[Sequence[int]]) -> Float8:
    """Take the matrix `name`, whose scales may serve any of the `blocks` of rows and columns."""
    codes = joining.take(name, mx.uint8, axes=2)
    scales = joining.take(scale_name, *FLOATS, mx.uint8)
    scales = from_exponents(scales) if scales.dtype == mx.uint8 else scales.astype(mx.float32)
    return Float8(codes, *scales_by_row(joining, name, codes.shape, scales, blocks))


def scales_by_row(
    joining: Joining,
    name: str,
    shape: tuple[int, ...],
    scales: mx.array,
    blocks: Sequence[Sequence[int]],
) -> tuple[mx.array, int, int]:
    """The scales with a row for each of the matrix's, and the width and the height of a block."""
    *stack, rows, columns = shape
    # A scale for each matrix or for each row may lack the last axes.
    scales = scales.reshape(*scales.shape, *[1] * (len(shape) - scales.ndim))
    joining.require(scales.size == 1 or scales.shape[:-2] == tuple(stack), name)
    height = joining.extent(name, rows, scales.shape[-2], (block[0] for block in blocks))
    width = joining.extent(name, columns, scales.shape[-1], (block[1] for block in blocks))
    by_row = scales if height == 1 else mx.repeat(scales, height, -2)[..., :rows, :]
    return mx.contiguous(mx.broadcast_to(by_row, (*stack, rows, scales.shape[-1]))), width, height


def _join_fp8(joining: Joining, blocks: Sequence[Sequence[int]]) -> None:
    joining.drop(ACTIVATION_SCALES)
    # Despite its name, the first is multiplied by, as the second is.
    for ending in ("_scale_inv", "_scale"):
        for name in joining.stems(ending):
            if joining.dtype(name) in (mx.uint8, mx.int8):
                joining.put(name, float8(joining, name, name + ending, blocks))


def _join_mxfp4(joining: Joining) -> None:
    for name in joining.stems("_blocks"):
        blocks = joining.take(f"{name}_blocks", mx.uint8, axes=3)
        scales = joining.take(f"{name}_scales", mx.uint8)
        joining.require(blocks.shape == (*scales.shape, MXFP4.group_size // 2), name)
        joining.put(name, Minifloats(mx.view(blocks.flatten(-2), mx.uint32), scales, MXFP4))
