"""Model files. Every format is read into one `Checkpoint`, so nothing above knows about formats."""

from lazulite.formats.checkpoint import Blocks, Checkpoint, Quantized, Tensor, TokenizerData
from lazulite.formats.settings import Settings
from lazulite.formats.sources import read_checkpoint, read_tokenizer

__all__ = [
    "Blocks",
    "Checkpoint",
    "Quantized",
    "Settings",
    "Tensor",
    "TokenizerData",
    "read_checkpoint",
    "read_tokenizer",
]
