"""GGUF's blocks to and from MLX's layouts, for MLX's files and for `mx.load`.

Ten types are affine over groups of 16 or 32 values, and two are MLX's modes of 4-bit floats, so no
value changes on the way.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from lazulite import _native
from lazulite._native import array, float16, float32, int8, uint8
from lazulite.core.io.quantized import Blocks, Minifloats, Packed, Quantized
from lazulite.core.ops.block_types import BLOCK_TYPES
from lazulite.core.ops.packing import Layout

__all__ = ["as_blocks", "exact_type", "from_affine", "in_mlx_layout", "to_affine"]

# From the bytes of the blocks, a row each, to their codes, scales and biases.
_Parts: TypeAlias = tuple[array, array, array]


def _fields(data: array, bits: int, run: int) -> array:
    """Splits bytes into fields: of each `run` bytes the lowest fields come first, and so on up."""
    rows, width = data.shape
    # Each step works on the bytes of a whole word at once.
    word = _native.uint32 if run % 8 else _native.uint64
    words = _native.view(_native.contiguous(data).reshape(rows * width // run, run), word)
    mask = array(int.from_bytes(bytes([(1 << bits) - 1] * word.size)), word)
    fields = _native.concatenate([words >> shift & mask for shift in range(0, 8, bits)], 1)
    return _native.view(fields, uint8).reshape(rows, width * 8 // bits)


def _half(blocks: array, offset: int) -> array:
    return _native.view(_native.contiguous(blocks[:, offset : offset + 2]), float16)


def _five_bits(data: array) -> array:
    high = _native.view(_native.contiguous(data[:, :4]), _native.uint32)
    return _fields(data[:, 4:], 4, 16) | _native.unpack_bits(high, 1) << 4


def _centred(codes: array, scales: array, centre: int) -> _Parts:
    return codes, scales, scales * -centre


def _q4_0(blocks: array) -> _Parts:
    return _centred(_fields(blocks[:, 2:], 4, 16), _half(blocks, 0), 8)


def _q4_1(blocks: array) -> _Parts:
    return _fields(blocks[:, 4:], 4, 16), _half(blocks, 0), _half(blocks, 2)


def _q5_0(blocks: array) -> _Parts:
    return _centred(_five_bits(blocks[:, 2:]), _half(blocks, 0), 16)


def _q5_1(blocks: array) -> _Parts:
    return _five_bits(blocks[:, 4:]), _half(blocks, 0), _half(blocks, 2)


def _q8_0(blocks: array) -> _Parts:
    return _centred(blocks[:, 2:] ^ 128, _half(blocks, 0), 128)


def _times(steps: array, blocks: array, offset: int) -> array:
    # The K types scale small integers by a float16, and only float32 holds the product.
    return steps.astype(float32) * _half(blocks, offset)


def _q2_k(blocks: array) -> _Parts:
    steps = blocks[:, :16]
    codes = _fields(blocks[:, 16:80], 2, 32)
    return codes, _times(steps & 15, blocks, 80), -_times(steps >> 4, blocks, 82)


def _q3_k(blocks: array) -> _Parts:
    codes = _fields(blocks[:, 32:96], 2, 32) | _fields(blocks[:, :32], 1, 32) << 2
    steps = _fields(blocks[:, 96:104], 4, 8) | _fields(blocks[:, 104:108], 2, 4) << 4
    return _centred(codes, _times(steps.astype(int8) - 32, blocks, 108), 4)


def _six_bit_steps(blocks: array) -> tuple[array, array]:
    """The scales and biases of Q4_K and Q5_K. The last four of each are split over two bytes."""

    def joined(first: array, low: array) -> array:
        return _native.concatenate([first & 63, low | first >> 6 << 4], 1)

    scales = joined(blocks[:, 4:8], blocks[:, 12:16] & 15)
    minima = joined(blocks[:, 8:12], blocks[:, 12:16] >> 4)
    return _times(scales, blocks, 0), -_times(minima, blocks, 2)


def _q4_k(blocks: array) -> _Parts:
    return _fields(blocks[:, 16:], 4, 32), *_six_bit_steps(blocks)


def _q5_k(blocks: array) -> _Parts:
    codes = _fields(blocks[:, 48:], 4, 32) | _fields(blocks[:, 16:48], 1, 32) << 4
    return codes, *_six_bit_steps(blocks)


def _q6_k(blocks: array) -> _Parts:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
    return _centred(codes, _times(blocks[:, 192:208].astype(int8), blocks, 208), 32)


class _Affine(NamedTuple):
    group_size: int
    bits: int
    split: Callable[[array], _Parts]


_AFFINE = {
    "Q4_0": _Affine(32, 4, _q4_0),
    "Q4_1": _Affine(32, 4, _q4_1),
    "Q5_0": _Affine(32, 5, _q5_0),
    "Q5_1": _Affine(32, 5, _q5_1),
    "Q8_0": _Affine(32, 8, _q8_0),
    "Q2_K": _Affine(16, 2, _q2_k),
    "Q3_K": _Affine(16, 3, _q3_k),
    "Q4_K": _Affine(32, 4, _q4_k),
    "Q5_K": _Affine(32, 5, _q5_k),
    "Q6_K": _Affine(16, 6, _q6_k),
}


def to_affine(matrix: Blocks) -> Quantized | None:
    """The same values in the affine layout, lazily, if that holds the type."""
    if (kind := _AFFINE.get(matrix.layout.mode)) is None:
        return None
    shape, size = matrix.shape, matrix.layout.size
    codes, scales, biases = kind.split(matrix.data.reshape(matrix.nbytes // size, size))
    groups = (*shape[:-1], shape[-1] // kind.group_size)
    words = _native.pack_bits(codes.reshape(shape), kind.bits)
    return Quantized(
        words, scales.reshape(groups), biases.reshape(groups), kind.group_size, kind.bits
    )


def exact_type(matrix: Quantized) -> str | None:
    """Which of Q4_0, Q4_1 and Q8_0 holds `matrix` with no change to a value, if any."""
    if matrix.bits not in (4, 8) or matrix.group_size % 32:
        return None
    scales, biases = (part.astype(float16) for part in (matrix.scales, matrix.biases))
    if not ((scales == matrix.scales) & (biases == matrix.biases)).all():
        return None
    if (biases == scales * -(2 ** (matrix.bits - 1))).all():
        return f"Q{matrix.bits}_0"
    return "Q4_1" if matrix.bits == 4 else None


def from_affine(matrix: Quantized) -> Blocks:
    """The blocks of a matrix that has an `exact_type`."""
    name = exact_type(matrix)
    assert name is not None

    def for_each_block(part: array) -> array:
        column = part.astype(float16).reshape(-1, 1)
        repeated = _native.broadcast(column, [part.size, matrix.group_size // 32])
        return _native.view(_native.contiguous(repeated).reshape(-1, 1), uint8)

    codes = _native.unpack_bits(matrix.weight, matrix.bits).reshape(-1, 32)
    packed = codes ^ 128 if matrix.bits == 8 else codes[:, :16] | codes[:, 16:] << 4
    heads = (matrix.scales, matrix.biases) if name == "Q4_1" else (matrix.scales,)
    data = _native.concatenate([*map(for_each_block, heads), packed], 1)
    return Blocks(data.reshape(*matrix.shape[:-1], -1), BLOCK_TYPES[name])


# A block has its scales and then its codes. A group's first half is in its bytes' low nibbles.
_FLOAT4 = {"MXFP4": Layout(32, 4, "mxfp4"), "NVFP4": Layout(16, 4, "nvfp4")}


def in_mlx_layout(matrix: Packed) -> Packed:
    """The same values in one of MLX's layouts, if they are blocks and one holds their type."""
    if not isinstance(matrix, Blocks):
        return matrix
    if (layout := _FLOAT4.get(matrix.layout.mode)) is None:
        return to_affine(matrix) or matrix
    groups = matrix.layout.group_size // layout.group_size
    blocks = matrix.data.reshape(-1, matrix.layout.size)
    codes = _fields(blocks[:, groups:], 4, layout.group_size // 2).reshape(matrix.shape)
    scales = _native.contiguous(blocks[:, :groups]).reshape(*matrix.shape[:-1], -1)
    return Minifloats(_native.pack_bits(codes, 4), scales, layout)


def as_blocks(matrix: Packed) -> Blocks | None:
    """The same values in one of GGUF's types, lazily, if one holds them."""
    if isinstance(matrix, Quantized):
        return from_affine(matrix) if exact_type(matrix) else None
    if not isinstance(matrix, Minifloats):
        return matrix if isinstance(matrix, Blocks) else None
    kind = BLOCK_TYPES.get(matrix.layout.mode.upper())
    if kind is None or matrix.factors is not None or matrix.shape[-1] % kind.group_size:
        return None
    halves = _native.unpack_bits(matrix.weight, 4).reshape(-1, 2, matrix.layout.group_size // 2)
    codes = (halves[:, 0] | halves[:, 1] << 4).reshape(-1, kind.group_size // 2)
    data = _native.concatenate([matrix.scales.reshape(len(codes), -1), codes], 1)
    return Blocks(data.reshape(*matrix.shape[:-1], -1), kind)
