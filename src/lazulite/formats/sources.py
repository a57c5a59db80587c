"""From what a user calls a model to the reader of its format."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

from lazulite.files.staging import finish_replacement
from lazulite.formats import folder, gguf, hub
from lazulite.formats.checkpoint import Checkpoint, TokenizerData
from lazulite.formats.folder_tokenizer import VOCABULARIES, read_folder_tokenizer
from lazulite.formats.hub_names import HubName
from lazulite.formats.settings import Settings

Source: TypeAlias = str | os.PathLike[str]

_SUFFIXES = (".gguf", *folder.SUFFIXES)


def read_checkpoint(source: Source, tokenizer: Source | None = None) -> Checkpoint:
    """The model in a folder or a file, or under a name on the Hugging Face Hub.

    Its settings and tensors have the names that Hugging Face gives them. `tokenizer` is where to
    take the tokenizer from, if not from the model.
    """
    # Only its family knows how a model is spelt in another layout. Loading does not come this way.
    from lazulite.models.loading import translated

    return translated(read_stored(source, tokenizer))


def read_stored(source: Source, tokenizer: Source | None = None) -> Checkpoint:
    """The same, under the names that its files have."""
    return with_tokenizer(read_weights(locate_model(source)), tokenizer)


def locate_model(source: Source, check_config: hub.Check | None = None) -> Path:
    """The model's folder or file, downloaded if need be.

    `check_config` is given a model's settings before its weights are downloaded, and may raise.
    """
    path = _locate(source, with_weights=True, check=check_config)
    if not path.is_dir():
        if path.suffix.lower() not in _SUFFIXES:
            raise ValueError(
                f"{path} is not a kind of model file that can be read. "
                f"Give a model's folder, or a file that ends in {', '.join(_SUFFIXES)}."
            )
        return path
    if folder.preferred_weights(os.listdir(path)) or not (names := gguf.models_in(path)):
        return path
    return path / gguf.choose_file(names, str(path), "Give the path of one")


def read_weights(path: Path) -> Checkpoint:
    """The model that `locate_model` found. A GGUF file's tokenizer is left to `with_tokenizer`."""
    return gguf.read_gguf(path) if gguf.is_gguf(path) else folder.read_folder(path)


def with_tokenizer(stored: Checkpoint, source: Source | None) -> Checkpoint:
    """The result of `read_weights` with the tokenizer in `source`, or else with its own."""
    if source is not None:
        return replace(stored, tokenizer=read_tokenizer(source))
    if stored.layout == "gguf":
        return replace(stored, tokenizer=_gguf_tokenizer(stored.path, stored.config))
    return stored


def read_tokenizer(source: Source) -> TokenizerData:
    """The tokenizer in a folder or a file, or under a name on the Hugging Face Hub."""
    path = _locate(source, with_weights=False)
    if gguf.is_gguf(path):
        tokenizer = _gguf_tokenizer(path, gguf.read_metadata(path, gguf.open_parts(path)))
    elif path.suffix.lower() in _SUFFIXES:
        tokenizer = folder.read_folder(path, needs_config=False).tokenizer
    else:
        tokenizer = read_folder_tokenizer(path)
    if tokenizer is None:
        raise FileNotFoundError(f"{path} has no {' or '.join(VOCABULARIES)}.")
    return tokenizer


def _gguf_tokenizer(path: Path, metadata: Settings) -> TokenizerData | None:
    # Folders need none of its tables.
    from lazulite.formats.gguf.tokenizer import read_gguf_tokenizer

    return read_gguf_tokenizer(path, metadata)


def _locate(source: Source, *, with_weights: bool, check: hub.Check | None = None) -> Path:
    if source == "":
        raise ValueError("The name of the model or tokenizer is empty.")
    path = Path(os.path.expanduser(source))
    finish_replacement(path if path.is_dir() else path.parent)
    if path.exists():
        return path
    if isinstance(source, str) and (name := HubName.parse(source)):
        return hub.fetch(name, with_weights=with_weights, check=check)
    raise FileNotFoundError(
        f"{source} does not exist. Give a folder, a file, or a Hugging Face name like owner/model."
    )
