"""What a model's files hold, from their headers."""

import math
from dataclasses import dataclass
from pathlib import Path

from lazulite.formats import Packed, Tensor, gguf
from lazulite.formats.folder import read_folder
from lazulite.formats.gguf.keys import SIZE_KEYS
from lazulite.formats.sources import Source, locate_model
from lazulite.models.loading import built_config, described


@dataclass(frozen=True)
class TensorSummary:
    """A tensor. Its `type` is a dtype, a GGUF type, or "q4/64" for 4 bits in groups of 64."""

    name: str
    shape: tuple[int, ...]
    type: str
    bytes: int


@dataclass(frozen=True)
class Summary:
    """A model. `bytes` counts its tensors as stored, and `settings` has its main sizes."""

    path: Path
    architecture: str | None
    parameters: int
    bytes: int
    bits_per_weight: float
    settings: dict[str, int]
    has_tokenizer: bool
    has_chat_template: bool
    tensors: list[TensorSummary]


_SIZES = (*SIZE_KEYS, "num_key_value_heads", "vocab_size")


def inspect(model: Source) -> Summary:
    """Describe the model under a Hugging Face name, in a folder or in a file.

    No weights are read, and the architecture need not be one that can run.
    """
    path = locate_model(model)
    if gguf.is_gguf(path):
        files = gguf.open_parts(path)
        metadata = files[0].metadata
        architecture = metadata.get("general.architecture")
        keys = SIZE_KEYS | {"num_key_value_heads": "attention.head_count_kv"}
        config = {ours: metadata.get(f"{architecture}.{theirs}") for ours, theirs in keys.items()}
        tensors = [
            TensorSummary(name, stored.shape, stored.type_name, stored.data.size)
            for file in files
            for name, stored in file.tensors.items()
        ]
        vocabulary = metadata.get("tokenizer.ggml.tokens")
        has_tokenizer = isinstance(vocabulary, list)
        config["vocab_size"] = len(vocabulary) if isinstance(vocabulary, list) else None
        has_template = any(key.startswith("tokenizer.chat_template") for key in metadata)
    else:
        checkpoint = described(read_folder(path, needs_config=False))
        config, tokenizer = dict(checkpoint.config.values), checkpoint.tokenizer
        is_adapter = bool(checkpoint.tensors) and all(".lora_" in n for n in checkpoint.tensors)
        architecture = "lora" if is_adapter else config.get("model_type")
        if "hidden_size" not in config:
            config = built_config(checkpoint.config) | config
        sizes = checkpoint.stored_bytes
        tensors = [
            TensorSummary(name, tensor.shape, _type_name(tensor), sizes.get(name, tensor.nbytes))
            for name, tensor in checkpoint.tensors.items()
        ]
        has_tokenizer = tokenizer is not None
        has_template = tokenizer is not None and "chat_template" in tokenizer.config

    # Frequencies follow from the settings, and a tied matrix counts once.
    learned = [t for t in tensors if not t.name.endswith((".inv_freq", gguf.ROPE_FACTORS))]
    parameters = sum(math.prod(tensor.shape) for tensor in learned)
    if config.get("tie_word_embeddings"):
        parameters -= _second_copy(tensors, config.get("vocab_size"))
    size = sum(tensor.bytes for tensor in tensors)
    return Summary(
        path,
        architecture=architecture if isinstance(architecture, str) else None,
        parameters=parameters,
        bytes=size,
        bits_per_weight=round(8 * size / max(parameters, 1), 3),
        settings={name: n for name in _SIZES if isinstance(n := config.get(name), int)},
        has_tokenizer=has_tokenizer,
        has_chat_template=has_template,
        tensors=tensors,
    )


def _second_copy(tensors: list[TensorSummary], vocab_size: object) -> int:
    """The size of a tied table if it is stored twice, outside the numbered blocks, or else 0."""
    outside = [t.shape for t in tensors if not any(map(str.isdecimal, t.name.split(".")))]
    tables = [shape for shape in outside if len(shape) == 2 and shape[0] == vocab_size]
    return next((math.prod(shape) for shape in tables if tables.count(shape) > 1), 0)


def _type_name(tensor: Tensor) -> str:
    return tensor.type_name if isinstance(tensor, Packed) else tensor.dtype.name
