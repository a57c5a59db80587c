"""MLX's way of storing a quantized matrix: two or three arrays, and an entry in config.json."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import lazulite.core as mx
from lazulite.core.ops.minifloats import NVFP4_RANGE
from lazulite.core.ops.packing import BITS, GROUP_SIZES, Layout
from lazulite.formats.checkpoint import Minifloats, Quantized
from lazulite.formats.matrices import MXFP4, MXFP8, NVFP4
from lazulite.formats.quantization.joining import FLOATS, Joining
from lazulite.formats.settings import Settings

KEYS = ("quantization", "quantization_config")

_MINIFLOATS = (MXFP4, MXFP8, NVFP4)
_MODES = ("affine", *(layout.mode for layout in _MINIFLOATS))


def reader(entry: Settings) -> Callable[[Joining], None]:
    """For the folders of mlx-lm, whose `entry` may have a section for each layer."""
    _mode(entry)
    return partial(_join, common=entry)


def layout_of(matrix: Quantized | Minifloats) -> Layout:
    """What config.json says of a matrix."""
    return matrix.layout if isinstance(matrix, Minifloats) else Layout(*matrix.layout, "affine")


def quantization_entries(layouts: Mapping[str, Layout]) -> dict[str, Any]:
    """What config.json needs for matrices with these layouts."""
    if not layouts:
        return {}
    usual = Counter(layouts.values()).most_common(1)[0][0]
    exceptions = {
        name.removesuffix(".weight"): layout._asdict()
        for name, layout in layouts.items()
        if layout != usual
    }
    return dict.fromkeys(KEYS, usual._asdict() | exceptions)


def _join(joining: Joining, common: Settings) -> None:
    for layer in joining.stems(".scales"):
        own = common.section(layer) if isinstance(common.get(layer), dict) else common
        _mode(own)
        if joining.dtype(f"{layer}.scales") == mx.uint8:
            joining.put(f"{layer}.weight", _minifloats(joining, layer))
        else:
            joining.put(f"{layer}.weight", _affine(joining, layer, own, common))


def _mode(entry: Settings) -> str:
    if (mode := entry.text("mode", "affine")) not in _MODES:
        raise entry.error("mode", f"only {', '.join(_MODES)} are supported")
    return mode


def _affine(joining: Joining, layer: str, own: Settings, common: Settings) -> Quantized:
    usual = common if _mode(common) == "affine" else Settings(common.origin, {"bits": 4})
    bits = own.integer("bits", usual.integer("bits"))
    group_size = own.integer("group_size", usual.integer("group_size", 64))
    for name, value, allowed in (("bits", bits, BITS), ("group_size", group_size, GROUP_SIZES)):
        if value not in allowed:
            raise own.error(name, f"it must be one of {', '.join(map(str, allowed))}")
    weight = joining.take(f"{layer}.weight", mx.uint32)
    scales = joining.take(f"{layer}.scales", *FLOATS, axes=2)
    biases = joining.take(f"{layer}.biases", scales.dtype)
    if biases.shape != scales.shape or not _fits(weight, scales, group_size, bits):
        raise joining.mismatch(f"{layer} does not have {bits} bits in groups of {group_size}")
    return Quantized(weight, scales, biases, group_size, bits)


def _minifloats(joining: Joining, layer: str) -> Minifloats:
    """The modes differ in their words to a scale, so the shapes tell which it is."""
    weight = joining.take(f"{layer}.weight", mx.uint32)
    scales = joining.take(f"{layer}.scales", mx.uint8, axes=2)
    layouts = [each for each in _MINIFLOATS if _fits(weight, scales, each.group_size, each.bits)]
    joining.require(bool(layouts), layer)
    largest = joining.optional(f"{layer}.global_scale", mx.float32)
    if largest is None:
        return Minifloats(weight, scales, layouts[0])
    joining.require(layouts[0] == NVFP4 and largest.shape == weight.shape[:-2], layer)
    factors = mx.full((*weight.shape[:-1], 1), largest[..., None, None] / NVFP4_RANGE)
    return Minifloats(weight, scales, NVFP4, factors)


def _fits(weight: mx.array, scales: mx.array, group_size: int, bits: int) -> bool:
    return weight.shape == (*scales.shape[:-1], scales.shape[-1] * group_size * bits // 32)
