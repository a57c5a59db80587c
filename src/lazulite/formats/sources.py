"""From what a user calls a model to the reader of its format."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

from lazulite.formats import hub
from lazulite.formats.checkpoint import Checkpoint, TokenizerData
from lazulite.formats.folder import VOCABULARIES, read_folder, read_folder_tokenizer

Source: TypeAlias = str | os.PathLike[str]

_FILE_READERS: dict[str, Callable[[Path], Checkpoint]] = {".safetensors": read_folder}


def read_checkpoint(source: Source) -> Checkpoint:
    """The model in a folder or a file, or under a name on the Hugging Face Hub."""
    path = _locate(source, with_weights=True)
    reader = read_folder if path.is_dir() else _FILE_READERS.get(path.suffix.lower())
    if reader is None:
        raise ValueError(
            f"{path} is not a kind of model file that can be read. "
            f"Give a model's folder, or a file that ends in {' or '.join(_FILE_READERS)}."
        )
    return reader(path)


def read_tokenizer(source: Source) -> TokenizerData:
    """The tokenizer in a folder or a file, or under a name on the Hugging Face Hub."""
    path = _locate(source, with_weights=False)
    tokenizer = read_folder_tokenizer(path)
    if tokenizer is None:
        raise FileNotFoundError(f"{path} has no {' or '.join(VOCABULARIES)}.")
    return tokenizer


def _locate(source: Source, *, with_weights: bool) -> Path:
    if source == "":
        raise ValueError("The name of the model or tokenizer is empty.")
    path = Path(os.path.expanduser(source))
    if path.exists():
        return path
    if isinstance(source, str) and hub.is_hub_name(source):
        return hub.fetch(source, with_weights=with_weights)
    raise FileNotFoundError(
        f"{source} does not exist. Give a folder, a file, or a Hugging Face name like owner/model."
    )
