"""The compressed-tensors library's folders, which llm-compressor writes with FP8, GPTQ or AWQ."""

from collections.abc import Callable, Sequence
from functools import partial

import lazulite.core as mx
from lazulite.core.ops.packing import BITS, unpack_bits
from lazulite.formats.checkpoint import Minifloats, Packed
from lazulite.formats.matrices import MXFP4, NVFP4
from lazulite.formats.quantization.floats import (
    ACTIVATION_SCALES,
    block_size,
    float8,
    scales_by_row,
)
from lazulite.formats.quantization.integers import WORDS, affine, group_size_of, groups_of
from lazulite.formats.quantization.joining import FLOATS, Joining
from lazulite.formats.settings import Settings

_FORMATS = (
    *("float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "dense"),
    *("mxfp4-pack-quantized", "nvfp4-pack-quantized", "mxfp8-quantized", "mixed-precision"),
)
_BITS = {"int": BITS, "float": (4, 8)}


def reader(entry: Settings) -> Callable[[Joining], None]:
    """The types of a layer's arrays show which of the `config_groups` it belongs to."""
    for name in ("transform_config", "moe_sparsity_config"):
        if entry.get(name):
            raise entry.error(name, "that is not supported")
    if entry.section("sparsity_config").text("format", "dense") != "dense":
        raise entry.error("sparsity_config", "sparse storage is not supported")
    groups = entry.section("config_groups")
    schemes = [groups.section(name) for name in groups.values]
    for scheme in (entry, *schemes):
        if scheme.text("format", "dense") not in _FORMATS:
            raise scheme.error("format", f"only {', '.join(_FORMATS)} are supported")
    blocks = []
    for weights in (scheme.section("weights") for scheme in schemes):
        if weights.integer("num_bits", 8) not in _BITS.get(weights.text("type", "int"), ()):
            raise weights.error("num_bits", "that is not supported for its type")
        is_blocked = "block_structure" in weights
        group = 1, group_size_of(weights)
        blocks.append(block_size(weights, "block_structure") if is_blocked else group)
    return partial(_join, blocks=blocks)


def _join(joining: Joining, blocks: Sequence[Sequence[int]]) -> None:
    joining.drop(ACTIVATION_SCALES)
    for name in joining.stems("_scale"):
        matrix: Packed
        if joining.dtype(f"{name}_packed") == mx.uint8:
            matrix = _float4(joining, name)
        elif f"{name}_packed" in joining.tensors or joining.dtype(name) == mx.int8:
            matrix = _integers(joining, name, blocks)
        elif joining.dtype(name) == mx.uint8:
            matrix = float8(joining, name, f"{name}_scale", blocks)
        else:
            continue
        joining.put(name, matrix)


def _float4(joining: Joining, name: str) -> Minifloats:
    pairs = joining.take(f"{name}_packed", mx.uint8, axes=2)
    scales = joining.take(f"{name}_scale", mx.uint8, axes=2)
    divisor = joining.optional(f"{name}_global_scale", *FLOATS)
    layout = MXFP4 if divisor is None else NVFP4
    fitting = (*scales.shape[:-1], scales.shape[-1] * layout.group_size // 2)
    joining.require(pairs.shape == fitting and (divisor is None or divisor.size == 1), name)
    words = mx.view(pairs, mx.uint32)
    if divisor is None:
        return Minifloats(words, scales, layout)
    factors = mx.full((*pairs.shape[:-1], 1), 1 / divisor.reshape(()).astype(mx.float32))
    return Minifloats(words, scales, layout, factors)


def _integers(joining: Joining, name: str, blocks: Sequence[Sequence[int]]) -> Packed:
    """Codes and zeros are signed. Packing adds half their range, which cancels between them."""
    words, bits, shape = _codes(joining, name)
    scales = joining.take(f"{name}_scale", *FLOATS)
    stored_zeros = joining.optional(f"{name}_zero_point", mx.int8, *WORDS)
    indices = joining.optional(f"{name}_g_idx", mx.int32, mx.int64)
    if stored_zeros is None:
        zeros = mx.full(scales.shape, 2 ** (bits - 1))
    elif stored_zeros.dtype == mx.int8:
        zeros = stored_zeros.astype(mx.int32) + 2 ** (bits - 1)
    else:
        joining.require(stored_zeros.ndim == 2 and 32 * len(stored_zeros) % bits == 0, name)
        zeros = unpack_bits(mx.view(stored_zeros, mx.uint32).T, bits).T[: shape[-2]]
    joining.require(zeros.shape == scales.shape, name)
    zeros = scales_by_row(joining, name, shape, zeros, blocks)[0]
    scales, width, _ = scales_by_row(joining, name, shape, scales, blocks)
    # Indices that were never set are -1.
    if indices is None or (indices == -1).all():
        return affine(words, bits, scales, zeros, width)
    joining.require(indices.shape == shape[-1:], name)
    return affine(words, bits, scales, zeros, groups_of(joining, name, scales, indices))


def _codes(joining: Joining, name: str) -> tuple[mx.array, int, tuple[int, ...]]:
    """A matrix's words, the bits of a code, and its shape."""
    if joining.dtype(name) == mx.int8:
        signed = joining.take(name, mx.int8, axes=2)
        joining.require(signed.shape[-1] % 4 == 0, name)
        return mx.view(mx.view(signed, mx.uint8) ^ 128, mx.uint32), 8, signed.shape
    words = mx.view(joining.take(f"{name}_packed", *WORDS, axes=2), mx.uint32)
    shape = tuple(joining.take(f"{name}_shape", mx.int64, mx.int32).flatten()[:4].tolist())
    joining.require(shape[:-1] == words.shape[:-1] and shape[-1] > 0, name)
    bits, spare = divmod(32 * words.shape[-1], shape[-1])
    joining.require(not spare and bits in BITS, name)
    return words, bits, shape
