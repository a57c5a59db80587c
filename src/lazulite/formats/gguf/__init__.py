"""Models in llama.cpp's GGUF files. What a model's own keys and tensors mean is its family's."""

from lazulite.formats.gguf.keys import ROPE_FACTORS
from lazulite.formats.gguf.parts import (
    choose_file,
    is_gguf,
    models_among,
    models_in,
    open_parts,
    read_metadata,
    split_names,
)
from lazulite.formats.gguf.reading import read_gguf

__all__ = [
    "ROPE_FACTORS",
    "choose_file",
    "is_gguf",
    "models_among",
    "models_in",
    "open_parts",
    "read_gguf",
    "read_metadata",
    "split_names",
]
