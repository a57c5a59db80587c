"""MLX's way of storing a quantized matrix: three arrays, and an entry in config.json."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import lazulite.core as mx
from lazulite.core.ops.packing import BITS, GROUP_SIZES
from lazulite.formats.checkpoint import Quantized, Tensor
from lazulite.formats.settings import Settings

_KEYS = ("quantization", "quantization_config")


def join_quantized(
    arrays: Mapping[str, mx.array], config: Settings
) -> tuple[Settings, dict[str, Tensor]]:
    """The config without its quantization entry, and the tensors with each triple as one."""
    tensors: dict[str, Tensor] = dict(arrays)
    entry = quantization_of(config)
    if entry is None:
        return config, tensors
    for layer in [name.removesuffix(".scales") for name in arrays if name.endswith(".scales")]:
        own = entry.section(layer) if isinstance(entry.get(layer), dict) else entry
        tensors[f"{layer}.weight"] = _matrix(arrays, layer, own, entry)
        del tensors[f"{layer}.scales"], tensors[f"{layer}.biases"]
    values = {name: value for name, value in config.values.items() if name not in _KEYS}
    return Settings(config.origin, values), tensors


def quantization_of(config: Settings) -> Settings | None:
    """The entry of config.json that describes quantized matrices, if they are of MLX's kind."""
    key = next((key for key in _KEYS if config.get(key)), None)
    if key is None:
        return None
    entry = config.section(key)
    if "quant_method" in entry or "bits" not in entry:
        raise config.error(key, "only MLX's affine quantization is supported")
    _require_affine(entry)
    return entry


def _require_affine(entry: Settings) -> None:
    if entry.text("mode", "affine") != "affine":
        raise entry.error("mode", "only affine quantization is supported")


def _matrix(
    arrays: Mapping[str, mx.array], layer: str, own: Settings, common: Settings
) -> Quantized:
    _require_affine(own)
    bits = own.integer("bits", common.integer("bits"))
    group_size = own.integer("group_size", common.integer("group_size", 64))
    for name, value, allowed in (("bits", bits, BITS), ("group_size", group_size, GROUP_SIZES)):
        if value not in allowed:
            raise own.error(name, f"it must be one of {', '.join(map(str, allowed))}")
    match [arrays.get(f"{layer}.{part}") for part in ("weight", "scales", "biases")]:
        case [mx.array() as weight, mx.array() as scales, mx.array() as biases] if (
            weight.dtype == mx.uint32
            and scales.dtype in (mx.float32, mx.float16, mx.bfloat16)
            and (biases.dtype, biases.shape) == (scales.dtype, scales.shape)
            and scales.ndim >= 2
            and weight.shape == (*scales.shape[:-1], scales.shape[-1] * group_size * bits // 32)
        ):
            return Quantized(weight, scales, biases, group_size, bits)
    raise ValueError(
        f"{own.origin} says that {layer} has {bits} bits in groups of {group_size}, but its "
        "weight, scales and biases do not. Check that all the files come from one model."
    )


def quantization_entries(layouts: Mapping[str, tuple[int, int]]) -> dict[str, Any]:
    """What config.json needs for matrices with these group sizes and bits."""
    if not layouts:
        return {}

    def described(layout: tuple[int, int]) -> dict[str, Any]:
        return {"group_size": layout[0], "bits": layout[1], "mode": "affine"}

    usual = Counter(layouts.values()).most_common(1)[0][0]
    exceptions = {
        name.removesuffix(".weight"): described(layout)
        for name, layout in layouts.items()
        if layout != usual
    }
    return dict.fromkeys(_KEYS, described(usual) | exceptions)
