"""Model files. Every format is read into one `Checkpoint`, so nothing above knows about formats."""

from lazulite.formats.checkpoint import Checkpoint, Settings, TokenizerData
from lazulite.formats.sources import read_checkpoint, read_tokenizer

__all__ = ["Checkpoint", "Settings", "TokenizerData", "read_checkpoint", "read_tokenizer"]
