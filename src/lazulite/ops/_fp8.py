"""Quantization to fp8 (E4M3, held as uint8), with a float32 scale for each block of elements."""

import lazulite.core as mx
from lazulite.core.kit.arguments import Ints, as_ints
from lazulite.core.kit.op import StreamOrDevice, op
from lazulite.ops._common import at_least, float_dtype, require_rank, require_shape, wide

__all__ = ["dequantize_fp8", "fp8_matmul", "quantize_fp8"]

_LARGEST = 448.0
_LEAST_RANGE = 1e-10  # so that a block of zeros has a scale to divide by


def _block_sizes(name: str, block: Ints, ndim: int) -> tuple[int, ...]:
    sizes = tuple(at_least(name, "a block size", size, 1) for size in as_ints(block))
    if not 1 <= len(sizes) <= ndim:
        raise ValueError(f"[{name}] A block of {sizes} does not fit an array with {ndim} axes.")
    return (1,) * (ndim - len(sizes)) + sizes


def _spread(scales: mx.array, sizes: tuple[int, ...], shape: tuple[int, ...]) -> mx.array:
    """Each element's scale."""
    for axis, size in enumerate(sizes):
        if size > 1:
            scales = mx.take(scales, mx.arange(shape[axis]) // size, axis)
    return scales


@op
def quantize_fp8(
    x: mx.array, block: Ints = 128, *, power_of_two: bool = False, stream: StreamOrDevice = None
) -> tuple[mx.array, mx.array]:
    """The fp8 codes of `x`, and for each block the scale that takes 448 to its largest magnitude.

    `block` has a size for each of the last axes: 128 groups a token's features, and (128, 128)
    tiles a weight. The last block on an axis may be short. With `power_of_two`, scales are rounded
    up to one.
    """
    float_dtype("quantize_fp8", x)
    x = wide(x, mx.float32)
    sizes = _block_sizes("quantize_fp8", block, x.ndim)
    spare = [(0, -length % size) for length, size in zip(x.shape, sizes, strict=True)]
    ranges = mx.pad(mx.abs(x), spare)
    for axis, size in enumerate(sizes):
        if size > 1:
            ranges = mx.unflatten(ranges, axis, (ranges.shape[axis] // size, size)).max(axis + 1)
    scales = mx.maximum(ranges, _LEAST_RANGE) / _LARGEST
    if power_of_two:  # Any fraction carries into the exponent.
        bits = mx.stop_gradient(scales).view(mx.uint32)
        rounded = ((bits + 0x7FFFFF) & 0x7F800000).view(mx.float32)
        scales = mx.where(mx.isnan(scales), scales, rounded)
    return mx.to_fp8(mx.stop_gradient(x / _spread(scales, sizes, x.shape))), scales


def _decoded(
    name: str, codes: mx.array, scales: mx.array, block: Ints, dtype: mx.Dtype
) -> mx.array:
    if codes.dtype is not mx.uint8:
        raise ValueError(f"[{name}] Expected uint8 codes, but received {codes.dtype.name}.")
    sizes = _block_sizes(name, block, codes.ndim)
    blocks = tuple(-(-length // size) for length, size in zip(codes.shape, sizes, strict=True))
    require_shape(name, "scales", scales, blocks)
    return mx.from_fp8(codes, mx.float32) * _spread(wide(scales, dtype), sizes, codes.shape)


@op
def dequantize_fp8(
    codes: mx.array,
    scales: mx.array,
    block: Ints = 128,
    dtype: mx.Dtype = mx.float32,
    *,
    stream: StreamOrDevice = None,
) -> mx.array:
    """The numbers that the results of `quantize_fp8` stand for."""
    return _decoded("dequantize_fp8", codes, scales, block, dtype).astype(dtype)


@op
def fp8_matmul(
    x: mx.array,
    x_scales: mx.array,
    w: mx.array,
    w_scales: mx.array,
    block: tuple[int, int] = (128, 128),
    dtype: mx.Dtype = mx.float32,
    *,
    stream: StreamOrDevice = None,
) -> mx.array:
    """`x @ w.T` for the codes `w` (N, K) in tiles of `block`, and `x` (..., K) in `block[1]`s.

    Both are decoded first, so it is no faster than a float32 product.
    """
    require_rank("fp8_matmul", "a weight", w, 2)
    left = _decoded("fp8_matmul", x, x_scales, block[1], dtype)
    return (left @ _decoded("fp8_matmul", w, w_scales, block, dtype).T).astype(dtype)
