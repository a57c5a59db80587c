"""GPTQ and AWQ. A weight is `(code - zero) * scale`, by groups of a layer's inputs.

Both store a matrix as (inputs, outputs), and pack codes into int32 from the lowest bit up: GPTQ
along the inputs, and AWQ along the outputs. Zeros and scales have a row for each group.
"""

import math
from collections import Counter
from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import lazulite.core as mx
from lazulite.core.ops.packing import BITS, GROUP_SIZES, pack_bits, unpack_bits
from lazulite.formats.checkpoint import Packed, Quantized
from lazulite.formats.matrices import Reordered
from lazulite.formats.quantization.joining import FLOATS, Joining
from lazulite.formats.settings import Settings

WORDS = (mx.int32, mx.uint32)

_GPTQ_BITS = (2, 3, 4, 8)
# The first version stores each zero less one.
_ZERO_OFFSETS = {"gptq": 1, "gptq_v2": 0}
# Each of these changes what the arrays mean, or adds to the layers.
_GPTQ_NEUTRAL = {
    "pack_dtype": "int32",
    "is_marlin_format": False,
    "rotation": None,
    "adapter": None,
}
# Where in a word each of its eight outputs lies.
_AWQ_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)


def gptq_reader(entry: Settings) -> Callable[[Joining], None]:
    """For GPTQ. Each layer's bits and groups are those that its arrays show."""
    if entry.integer("bits") not in _GPTQ_BITS:
        raise entry.error("bits", "only 2, 3, 4 and 8 are supported")
    for name, neutral in _GPTQ_NEUTRAL.items():
        if entry.get(name) and entry.get(name) != neutral:
            raise entry.error(name, "that is not supported")
    key = "checkpoint_format" if "checkpoint_format" in entry else "format"
    if (version := entry.text(key, "gptq").lower()) not in _ZERO_OFFSETS:
        raise entry.error(key, f"only {' and '.join(_ZERO_OFFSETS)} are supported")
    return partial(
        _join_gptq,
        offset=_ZERO_OFFSETS[version],
        group_size=group_size_of(entry),
        is_ordered=entry.flag("desc_act", False) and not entry.flag("static_groups", False),
    )


def awq_reader(entry: Settings) -> Callable[[Joining], None]:
    """For AWQ in its GEMM layout."""
    if entry.integer("bits", 4) != 4:
        raise entry.error("bits", "only 4 are supported")
    key = "version" if "version" in entry else "format"
    if entry.text(key, "gemm").lower() != "gemm":
        raise entry.error(key, "only the GEMM layout is supported")
    if entry.text("backend", "auto").lower() == "llm-awq":
        raise entry.error("backend", "only the GEMM layout is supported")
    has_zeros = entry.flag("zero_point", True)
    return partial(_join_awq, group_size=group_size_of(entry), has_zeros=has_zeros)


def group_size_of(settings: Settings) -> int:
    """The stated group size. A whole row is -1."""
    return -1 if settings.get("group_size") == -1 else settings.integer("group_size", 128)


def groups_of(joining: Joining, name: str, scales: mx.array, indices: mx.array) -> tuple[int, ...]:
    """The group of each column, from the `indices` that a file has."""
    groups = tuple(indices.flatten().tolist())
    joining.require(min(groups) >= 0 and max(groups) < scales.shape[-1], name)
    return groups


def affine(
    words: mx.array, bits: int, scales: mx.array, zeros: mx.array, groups: int | tuple[int, ...]
) -> Packed:
    """The very values in the affine layout. The arrays have a row for each output.

    `groups` is the number of neighbouring columns in a group, or else each column's group.
    """
    size, picks, order = _regrouping(words.shape[-1] * 32 // bits, groups)
    # A power of two times a scale is exact in its type, and other zeros are only in float32.
    if (zeros == 2 ** (bits - 1)).all():
        biases = scales * -(2 ** (bits - 1))
    else:
        scales = scales.astype(mx.float32)
        biases = -scales * zeros
    scales, biases = scales[..., picks], biases[..., picks]
    if order is not None:
        words = pack_bits(unpack_bits(words, bits)[..., order], bits)
    words, scales, biases = map(mx.contiguous, (words, scales, biases))
    matrix = Quantized(words, scales, biases, size, bits)
    return matrix if order is None else Reordered(matrix, order)


class _Regrouping(NamedTuple):
    """Runs of `size` columns within a group: each run's group, and the columns if they move."""

    size: int
    picks: mx.array
    order: mx.array | None


@lru_cache(16)
def _regrouping(columns: int, groups: int | tuple[int, ...]) -> _Regrouping:
    if isinstance(groups, int):
        groups = tuple(column // groups for column in range(columns))
    size = math.gcd(max(GROUP_SIZES), *Counter(groups).values())
    order = sorted(range(columns), key=groups.__getitem__)
    picks = mx.array([groups[column] for column in order[::size]])
    return _Regrouping(size, picks, None if order == list(range(columns)) else mx.array(order))


def _join_gptq(joining: Joining, offset: int, group_size: int, is_ordered: bool) -> None:
    for layer in joining.stems(".qweight"):
        words, zeros = (_take_words(joining, f"{layer}.{part}") for part in ("qweight", "qzeros"))
        scales = joining.take(f"{layer}.scales", *FLOATS, axes=2)
        indices = joining.optional(f"{layer}.g_idx", mx.int32, mx.int64)
        outputs = scales.shape[-1]
        bits, spare = divmod(32 * zeros.shape[-1], outputs)
        joining.require(not spare and bits in BITS and 32 * len(words) % bits == 0, layer)
        joining.require(words.shape[1] == outputs and scales.shape == (len(zeros), outputs), layer)
        columns = 32 * len(words) // bits
        groups: int | tuple[int, ...]
        if indices is not None:
            joining.require(indices.shape == (columns,), layer)
            groups = groups_of(joining, layer, scales.T, indices)
        elif is_ordered and len(scales) > 1:
            raise joining.mismatch(f"they lack {layer}.g_idx, which desc_act needs")
        else:
            groups = joining.extent(layer, columns, len(scales), [group_size])
        zeros = unpack_bits(zeros, bits) + offset & 2**bits - 1
        joining.put(f"{layer}.weight", affine(words.T, bits, scales.T, zeros.T, groups))


def _join_awq(joining: Joining, group_size: int, has_zeros: bool) -> None:
    for layer in joining.stems(".qweight"):
        codes = _awq_codes(_take_words(joining, f"{layer}.qweight"))
        scales = joining.take(f"{layer}.scales", *FLOATS, axes=2).T
        if has_zeros or f"{layer}.qzeros" in joining.tensors:
            zeros = _awq_codes(_take_words(joining, f"{layer}.qzeros"))
        else:
            zeros = mx.full(scales.shape, 8, mx.uint8)
        outputs, columns = codes.shape
        joining.require(zeros.shape == scales.shape and len(scales) == outputs, layer)
        joining.require(columns % 8 == 0, layer)
        groups = joining.extent(layer, columns, scales.shape[1], [group_size])
        joining.put(f"{layer}.weight", affine(pack_bits(codes, 4), 4, scales, zeros, groups))


def _take_words(joining: Joining, name: str) -> mx.array:
    words = joining.take(name, *WORDS, axes=2)
    joining.require(words.ndim == 2, name)
    return mx.view(words, mx.uint32)


def _awq_codes(words: mx.array) -> mx.array:
    """From words (inputs, outputs / 8) to codes (outputs, inputs)."""
    shifts = mx.array(_AWQ_SHIFTS, mx.uint32)[:, None]
    return (mx.contiguous(words.T)[:, None] >> shifts & 15).astype(mx.uint8).flatten(0, 1)
