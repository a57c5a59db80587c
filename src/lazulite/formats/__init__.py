"""Model files. Every format is read into one `Checkpoint`, so nothing above knows about formats."""

from lazulite.formats.checkpoint import (
    Blocks,
    Checkpoint,
    Minifloats,
    Packed,
    Quantized,
    Tensor,
    TokenizerData,
    expanded,
)
from lazulite.formats.settings import Settings
from lazulite.formats.sources import read_checkpoint, read_tokenizer

__all__ = [
    "Blocks",
    "Checkpoint",
    "Minifloats",
    "Packed",
    "Quantized",
    "Settings",
    "Tensor",
    "TokenizerData",
    "expanded",
    "read_checkpoint",
    "read_tokenizer",
]
