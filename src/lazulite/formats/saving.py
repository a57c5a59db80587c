"""Writing a model as a safetensors folder or an npz file, a tensor at a time.

Each writer takes the tensors from an iterable and holds on to none, so they can be made as needed.
It returns the bytes that they take.
"""

import contextlib
import json
import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias, cast

import lazulite.core as mx
from lazulite.core.io import npy, safetensors
from lazulite.core.ops.packing import Layout
from lazulite.files.staging import staged_file, staged_folder
from lazulite.formats import folder
from lazulite.formats.checkpoint import Checkpoint, Minifloats, Quantized, Tensor
from lazulite.formats.folder_tokenizer import (
    TEMPLATE_FOLDER,
    TOKENIZER_FILES,
    template_files,
    tokenizer_documents,
)
from lazulite.formats.generation_config import GENERATION_CONFIG
from lazulite.formats.pipeline import is_pipeline_part
from lazulite.formats.quantization.mlx_layout import layout_of, quantization_entries

Tensors: TypeAlias = Iterable[tuple[str, Tensor]]

SHARD_BYTES = 5 * 10**9
_LOGGER = logging.getLogger(__name__)


def write_folder(
    path: Path,
    about: Checkpoint,
    names: Iterable[str],
    tensors: Tensors,
    *,
    keep_settings: bool = False,
) -> int:
    """A folder for transformers and mlx-lm, with the settings and the tokenizer of `about`.

    `names` are those of the `tensors` to come. Files in `path` that are no part of a model stay.
    With `keep_settings`, so do all but its weights.
    """
    layouts: dict[str, Layout] = {}
    with staged_folder(path, _is_weights if keep_settings else is_model_part) as draft:
        size = _write_shards(draft, names, _as_arrays(tensors, layouts))
        for name, contents in (_documents(about, layouts) | _extras(about)).items():
            if not (keep_settings and (path / Path(name).parts[0]).exists()):
                (draft / name).parent.mkdir(exist_ok=True)
                (draft / name).write_bytes(contents)
            elif not (path / name).is_file() or (path / name).read_bytes() != contents:
                _LOGGER.warning("%s is not as it would be written, and stays so.", path / name)
    return size


def write_npz(path: Path, about: Checkpoint, tensors: Tensors) -> int:
    """An npz file of what `write_folder` would write, with each small file as an array of bytes."""
    import zipfile

    layouts: dict[str, Layout] = {}
    size = 0
    with staged_file(path) as draft, zipfile.ZipFile(draft, "w") as archive:

        def add(name: str, array: mx.array) -> None:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write(cast(BinaryIO, member), array)

        for arrays in _as_arrays(tensors, layouts):
            for name, array in arrays.items():
                add(name, array)
                size += array.nbytes
        for name, contents in _documents(about, layouts).items():
            add(name, mx.array(memoryview(contents)))
    return size


def is_model_part(path: Path) -> bool:
    """Whether `write_folder` would replace or remove `path`, as a part of the former model."""
    if is_pipeline_part(path):
        return True
    if path.is_dir():
        is_templates = path.name == TEMPLATE_FOLDER
        return is_templates and all(file.suffix == ".jinja" for file in path.iterdir())
    settings = (folder.CONFIG, GENERATION_CONFIG, *TOKENIZER_FILES)
    return path.name in settings or _is_weights(path)


def _is_weights(path: Path) -> bool:
    is_shard = re.fullmatch(r"model(-\d+-of-\d+)?\.safetensors", path.name) is not None
    return (is_shard or path.name == folder.INDEX) and not path.is_dir()


def _as_arrays(tensors: Tensors, layouts: dict[str, Layout]) -> Iterator[dict[str, mx.array]]:
    """The arrays of each tensor. `layouts` gains those of the quantized ones."""
    for name, tensor in tensors:
        if isinstance(tensor, mx.array):
            yield {name: tensor}
        else:
            assert isinstance(tensor, Quantized | Minifloats)
            layouts[name] = layout_of(tensor)
            yield tensor.named_parts(name)


def _write_shards(draft: Path, names: Iterable[str], groups: Iterable[dict[str, mx.array]]) -> int:
    possible = [
        part
        for name in names
        for part in (name, *(name.removesuffix("weight") + end for end in ("scales", "biases")))
    ]
    writers: list[safetensors.Writer] = []
    shard_of = {}
    with contextlib.ExitStack() as files:
        for arrays in groups:
            size = sum(array.nbytes for array in arrays.values())
            if not writers or writers[-1].size + size > SHARD_BYTES:
                file = files.enter_context((draft / str(len(writers))).open("wb"))
                writers.append(safetensors.Writer(file, possible, {"format": "pt"}))
            for name, array in arrays.items():
                writers[-1].add(name, array)
                shard_of[name] = len(writers) - 1
        for writer in writers:
            writer.finish()

    count, total = len(writers), sum(writer.size for writer in writers)
    shards = [f"model-{number + 1:05}-of-{count:05}.safetensors" for number in range(count)]
    for number, shard in enumerate(shards):
        (draft / str(number)).rename(draft / (shard if count > 1 else folder.WEIGHTS))
    if count > 1:
        index = {
            "metadata": {"total_size": total},
            "weight_map": {name: shards[number] for name, number in shard_of.items()},
        }
        (draft / folder.INDEX).write_bytes(_json(index))
    return total


def _documents(about: Checkpoint, layouts: dict[str, Layout]) -> dict[str, bytes]:
    """The small files that go with the weights, by name."""
    documents = {folder.CONFIG: _json({**about.config.values, **quantization_entries(layouts)})}
    if about.generation_config.values:
        documents[GENERATION_CONFIG] = _json(about.generation_config.values)
    if about.tokenizer is not None:
        documents |= tokenizer_documents(about.tokenizer)
    return {**about.pipeline, **documents}


def _extras(about: Checkpoint) -> dict[str, bytes]:
    """The files that a folder has for the sake of other tools."""
    if about.tokenizer is None:
        return {}
    extras = template_files(about.tokenizer)
    # Some want the original of a tokenizer.json that was made from one.
    original = about.tokenizer.path.with_name("tokenizer.model")
    if about.tokenizer.path.name == "tokenizer.json" and original.is_file():
        extras[original.name] = original.read_bytes()
    return extras


def _json(values: Mapping[str, Any]) -> bytes:
    return (json.dumps(dict(values), indent=2) + "\n").encode()
