"""A LoRA adapter as llama.cpp stores it: two factors for each matrix, and one alpha."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import lazulite.core as mx
from lazulite.formats.gguf.parts import open_parts, read_metadata
from lazulite.formats.gguf.writing import write_gguf

EMBEDDING = "token_embd"

_ALPHA = "adapter.lora.alpha"
_KNOWN_KEYS = ("adapter.type", _ALPHA, "adapter.lora.task_name")


class StoredAdapter(NamedTuple):
    """`factors` are named and laid out as mlx-lm's are, but with GGUF's names for the layers.

    An update is scaled by `alpha` over its rank, or not at all if `alpha` is 0.
    """

    architecture: str
    alpha: float
    factors: Mapping[str, mx.array]


def holds_adapter(path: Path) -> bool:
    """Whether the GGUF file is an adapter."""
    return open_parts(path)[0].metadata.get("general.type") == "adapter"


def read_stored_adapter(path: Path) -> StoredAdapter:
    """Any setting that could change what the adapter computes is refused."""
    files = open_parts(path)
    metadata = read_metadata(path, files)
    if metadata.get("general.type") != "adapter":
        raise ValueError(f"{path} is not an adapter. If it is a whole model, give it as --model.")
    if metadata.text("adapter.type") != "lora":
        raise metadata.error("adapter.type", "only lora is supported")
    for key, value in metadata.values.items():
        if key.startswith("adapter.") and key not in _KNOWN_KEYS and value != "":
            raise metadata.error(key, "only plain LoRA is supported")
    factors = {
        name.replace(".weight.lora_", ".lora_"): _turned(name, tensor.dense())
        for file in files
        for name, tensor in file.tensors.items()
    }
    alpha = metadata.number(_ALPHA, zero=True) if _ALPHA in metadata else 0.0
    return StoredAdapter(metadata.text("general.architecture"), alpha, factors)


def write_stored_adapter(path: Path, adapter: StoredAdapter) -> int:
    """Write the file, and return the bytes of its tensors."""
    metadata = {
        "general.architecture": adapter.architecture,
        "general.type": "adapter",
        "general.quantization_version": 2,
        "adapter.type": "lora",
        _ALPHA: float(adapter.alpha),
    }
    renamed = {n.replace(".lora_", ".weight.lora_"): t for n, t in adapter.factors.items()}
    tensors = [(name, _turned(name, tensor)) for name, tensor in renamed.items()]
    return write_gguf(path, metadata, {name: t.shape for name, t in tensors}, tensors)


def _turned(name: str, factor: mx.array) -> mx.array:
    """To GGUF's layout or from it. Experts and the rows of tokens are the same in both."""
    return factor if factor.ndim != 2 or name == f"{EMBEDDING}.weight.lora_a" else factor.T
