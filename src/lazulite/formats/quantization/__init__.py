"""Quantized folders. Each method spreads a matrix over several arrays, which are joined here."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import lazulite.core as mx
from lazulite.formats.checkpoint import Tensor
from lazulite.formats.quantization import compressed_tensors, floats, integers, mlx_layout
from lazulite.formats.quantization.joining import Joining
from lazulite.formats.settings import Settings

# Early GPTQ folders have their settings in this file alone.
QUANTIZE_CONFIG = "quantize_config.json"

_Reader: TypeAlias = Callable[[Joining], None]
# Each checks the settings of its `quant_method`, and returns what joins the arrays.
_METHODS: dict[str, Callable[[Settings], _Reader]] = {
    "awq": integers.awq_reader,
    "compressed-tensors": compressed_tensors.reader,
    "fbgemm_fp8": floats.fp8_reader,
    "fp8": floats.fp8_reader,
    "gptq": integers.gptq_reader,
    "mxfp4": floats.mxfp4_reader,
    "mxfp8": floats.fp8_reader,
}


class Joined(NamedTuple):
    """Settings with no word of quantization, the tensors, and what the joined ones take on disk."""

    config: Settings
    tensors: dict[str, Tensor]
    stored_bytes: dict[str, int]


def join_quantized(arrays: Mapping[str, mx.array], config: Settings, *, strict: bool) -> Joined:
    """A folder's arrays, with those of each quantized matrix as one tensor under its name."""
    joining = Joining(arrays, config.origin)
    try:
        read = reader_for(config)
    except ValueError:
        if strict:
            raise
        read = None
    if read is not None:
        read(joining)
        config = Settings(config.origin, _without_entries(config.values))
    return Joined(config, joining.in_order(), joining.stored_bytes)


def reader_for(config: Settings) -> _Reader | None:
    """What joins the matrices of a quantized model. It raises if their method is not supported."""
    parts = config, config.section("text_config")
    places = ((part, key) for part in parts for key in mlx_layout.KEYS)
    owner, key = next(((part, key) for part, key in places if part.get(key)), (config, None))
    if key is None:
        return None
    entry = owner.section(key)
    if "quant_method" not in entry:
        if "bits" not in entry:
            raise owner.error(key, "that names neither a quant_method nor MLX's bits")
        return mlx_layout.reader(entry)
    if (method := entry.text("quant_method").lower()) not in _METHODS:
        raise entry.error("quant_method", f"only {', '.join(_METHODS)} and MLX's are supported")
    return _METHODS[method](entry)


def _without_entries(values: Mapping[str, object]) -> dict[str, object]:
    kept = {name: value for name, value in values.items() if name not in mlx_layout.KEYS}
    if isinstance(text := kept.get("text_config"), dict):
        kept["text_config"] = _without_entries(text)
    return kept
