"""What the reader of any format returns."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

import lazulite.core as mx
from lazulite.core.io.quantized import Blocks, Minifloats, Packed, Quantized, expanded
from lazulite.files.source import Source
from lazulite.formats.settings import Settings

__all__ = [
    "Blocks",
    "Checkpoint",
    "FileType",
    "Minifloats",
    "Packed",
    "Quantized",
    "Settings",
    "Tensor",
    "TokenizerData",
    "expanded",
]

Tensor: TypeAlias = mx.array | Packed


class FileType(NamedTuple):
    """GGUF's number for a mixture such as Q4_K_M, and the values that a file has in each type."""

    number: int
    values: Mapping[str, int]


@dataclass(frozen=True)
class TokenizerData:
    """A tokenizer, with the settings that tokenizer_config.json would hold.

    `contents` are the bytes of its file, or a tokenizer.json from `tokenizer_json`, which loads
    sooner if it is never written out.

    `end_tokens` end generation, beside the EOS that `config` names. `model_type` is the family of
    the model that it came with, which may overrule `config`, or say that it `cuts_as_tekken` does,
    whatever its own first pattern is.
    """

    path: Path
    kind: Literal["tokenizers", "sentencepiece"]
    contents: bytes | dict[str, Any] = field(repr=False)
    config: Settings
    end_tokens: tuple[int, ...] = ()
    model_type: str = ""
    cuts_as_tekken: bool = False

    @property
    def serialized(self) -> bytes:
        """The bytes of its file."""
        if isinstance(self.contents, dict):
            return json.dumps(self.contents, ensure_ascii=False).encode(errors="replace")
        return self.contents


@dataclass(frozen=True)
class Checkpoint:
    """A model's settings, tensors and tokenizer.

    The tensors are lazy or mapped: reading a checkpoint reads no weights. A quantized matrix is one
    entry, under the name of its weight.

    `layout` says whose names `config` and `tensors` have: those of transformers, of GGUF, of Meta's
    consolidated files, or, once they are fitted to a model, that model's own.

    `left_out` names the parts of a multimodal model that its files have and `tensors` do not.
    `pipeline` has the files that say how it embeds a text, by their paths in a folder.
    `stored_bytes` has what a folder's quantized matrices take there, by their names in it.
    """

    path: Path
    config: Settings
    generation_config: Settings
    tensors: dict[str, Tensor] = field(repr=False)
    tokenizer: TokenizerData | None
    sources: tuple[Source, ...] = field(default=(), repr=False)
    layout: Literal["transformers", "gguf", "consolidated", "model"] = "transformers"
    file_type: FileType | None = None
    left_out: tuple[str, ...] = ()
    stored_bytes: Mapping[str, int] = field(default_factory=dict, repr=False)
    pipeline: Mapping[str, bytes] = field(default_factory=dict, repr=False)

    def release(self) -> None:
        """Give back the memory of the mapped pages read so far. They are read again if needed."""
        for source in self.sources:
            source.release()
