"""Weights as small integer codes, with a scale and a bias for each group along a row."""

from operator import index

from lazulite import _native
from lazulite._native import (
    Dtype,
    array,
    as_array,
    bfloat16,
    float16,
    float32,
    set_quantized_activation_bits,
    uint8,
    uint32,
)
from lazulite.core._elementwise import abs, maximum, minimum, rint, where
from lazulite.core._op import StreamOrDevice, op

__all__ = ["dequantize", "quantize", "quantized_matmul", "set_quantized_activation_bits"]

BITS = (2, 3, 4, 5, 6, 8)
GROUP_SIZES = (32, 64, 128)
_FLOATS = (float32, float16, bfloat16)
_SMALLEST_SCALE = 1e-7


def read_layout(name: str, group_size: int | None, bits: int | None, mode: str) -> tuple[int, int]:
    """The group size and the bits, with their defaults, once they are known to be supported."""
    if mode != "affine":
        raise ValueError(f"[{name}] The mode {mode!r} is not supported: use 'affine'.")
    group_size = 64 if group_size is None else index(group_size)
    bits = 4 if bits is None else index(bits)
    if group_size not in GROUP_SIZES:
        raise ValueError(f"[{name}] The group size must be 32, 64 or 128, not {group_size}.")
    if bits not in BITS:
        raise ValueError(f"[{name}] bits must be 2, 3, 4, 5, 6 or 8, not {bits}.")
    return group_size, bits


def check_packed(
    name: str, words: array, scales: array, biases: array, group_size: int, bits: int
) -> None:
    """Refuses arrays that do not make up one quantized matrix, or a batch of them."""
    if words.dtype is not uint32:
        raise ValueError(f"[{name}] The weights must be packed in uint32, but are {words.dtype}.")
    _require_matrix(name, words)
    _require_float(name, scales, "scales")
    _require_float(name, biases, "biases")
    groups, spare = divmod(words.shape[-1] * 32, group_size * bits)
    if spare or not scales.shape == biases.shape == (*words.shape[:-1], groups):
        raise ValueError(
            f"[{name}] Weights of shape {words.shape} do not match scales of shape {scales.shape} "
            f"and biases of shape {biases.shape}, for {bits} bits in groups of {group_size}."
        )


def _require_matrix(name: str, w: array) -> None:
    if w.ndim < 2:
        raise ValueError(f"[{name}] The weights need two axes or more, but have shape {w.shape}.")


def _require_float(name: str, a: array, role: str) -> None:
    if a.dtype not in _FLOATS:
        raise ValueError(
            f"[{name}] The {role} must be float32, float16 or bfloat16, not {a.dtype}."
        )


def _require_biases(name: str, biases: array | None) -> array:
    if biases is None:
        raise ValueError(f"[{name}] The affine mode needs the biases that `quantize` returned.")
    return as_array(biases)


def _refuse_global_scale(name: str, global_scale: array | None) -> None:
    if global_scale is not None:
        raise ValueError(f"[{name}] The affine mode has no global_scale.")


def _in_groups(a: array, group_size: int) -> array:
    wide = _native.cast(a, float32)
    return _native.unflatten(wide, -1, (-1 if a.shape[-1] else 0, group_size))


def expand(words: array, scales: array, biases: array, group_size: int, bits: int) -> array:
    """The float32 values of packed weights, unchecked. Any rank and groups of 16 will do."""
    codes = _in_groups(_native.unpack_bits(words, bits), group_size)
    return _native.flatten(codes * scales[..., None] + biases[..., None], -2, -1)


def multiply_packed(
    x: array,
    words: array,
    scales: array,
    biases: array,
    transpose: bool,
    group_size: int,
    bits: int,
) -> array:
    """`quantized_matmul` in the dtype of `x`, whatever the scales' is. Groups of 16 will do."""
    if x.ndim != 1:
        return _native.quantized_matmul(x, words, scales, biases, transpose, group_size, bits)
    row = _native.quantized_matmul(x[None], words, scales, biases, transpose, group_size, bits)
    return _native.squeeze(row, [-2])


@op
def quantize(
    w: array,
    /,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str = "affine",
    *,
    global_scale: array | None = None,
    stream: StreamOrDevice = None,
) -> tuple[array, array, array]:
    """Rounds `w` to `code * scale + bias`, and returns the codes, the scales and the biases.

    Each run of `group_size` values (32, 64 or 128; 64 by default) along the last axis has one scale
    and one bias, in the dtype of `w`. Codes have `bits` bits (2 to 6, or 8; 4 by default), and are
    packed into uint32 from the lowest bit up. The only `mode` is "affine".
    """
    group_size, bits = read_layout("quantize", group_size, bits, mode)
    _refuse_global_scale("quantize", global_scale)
    w = as_array(w)
    _require_matrix("quantize", w)
    _require_float("quantize", w, "weights")
    if w.shape[-1] % group_size:
        raise ValueError(
            f"[quantize] The group size {group_size} does not divide the last axis of {w.shape}. "
            "Use a smaller group, or pad the rows."
        )

    groups, top = _in_groups(w, group_size), 2**bits - 1
    low, high = (_native.reduce(extreme, groups, -1, False) for extreme in ("min", "max"))
    # The grid starts at the value of greatest magnitude, and is stretched to pass through zero.
    rises = abs(low) > abs(high)
    start = where(rises, low, high)
    step = maximum((high - low) / top, _SMALLEST_SCALE) * where(rises, 1.0, -1.0)
    steps_from_zero = rint(start / step)
    is_tiny = steps_from_zero == 0
    scales = where(is_tiny, step, start / where(is_tiny, 1, steps_from_zero))
    biases = where(is_tiny, 0, start)

    codes = minimum(maximum(rint((groups - biases[..., None]) / scales[..., None]), 0), top)
    words = _native.pack_bits(_native.flatten(_native.cast(codes, uint8), -2, -1), bits)
    return words, _native.cast(scales, w.dtype), _native.cast(biases, w.dtype)


@op
def dequantize(
    w: array,
    /,
    scales: array,
    biases: array | None = None,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str = "affine",
    global_scale: array | None = None,
    dtype: Dtype | None = None,
    *,
    stream: StreamOrDevice = None,
) -> array:
    """The values that the results of `quantize` stand for, in `dtype` or else in the scales'."""
    group_size, bits = read_layout("dequantize", group_size, bits, mode)
    _refuse_global_scale("dequantize", global_scale)
    w, scales, biases = as_array(w), as_array(scales), _require_biases("dequantize", biases)
    check_packed("dequantize", w, scales, biases, group_size, bits)
    if dtype is None:
        dtype = _native.promote_types(scales.dtype, biases.dtype)
    elif dtype.kind != "f":
        raise ValueError(f"[dequantize] The dtype must be a real floating type, not {dtype}.")
    return _native.cast(expand(w, scales, biases, group_size, bits), dtype)


@op
def quantized_matmul(
    x: array,
    w: array,
    /,
    scales: array,
    biases: array | None = None,
    transpose: bool = True,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str = "affine",
    *,
    stream: StreamOrDevice = None,
) -> array:
    """`x @ dequantize(w, scales, biases).T`, with the weights left packed. Leading axes broadcast.

    With `transpose=False` the weights are not transposed. `x`, `scales` and `biases` have
    derivatives, and their dtypes promote to the result's.
    """
    group_size, bits = read_layout("quantized_matmul", group_size, bits, mode)
    x, scales, biases = as_array(x), as_array(scales), _require_biases("quantized_matmul", biases)
    if biases.dtype is not scales.dtype:
        common = _native.promote_types(scales.dtype, biases.dtype)
        scales, biases = _native.cast(scales, common), _native.cast(biases, common)
    x = _native.cast(x, _native.promote_types(x.dtype, scales.dtype))
    return multiply_packed(x, as_array(w), scales, biases, bool(transpose), group_size, bits)
