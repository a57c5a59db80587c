"""Model folders: JSON settings beside files of weights, from Hugging Face, MLX or Meta."""

import os
import re
import shlex
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import lazulite.core as mx
from lazulite.core.io import safetensors
from lazulite.files.source import Source, open_source
from lazulite.files.text import regular
from lazulite.formats import meta
from lazulite.formats.archive import take_documents
from lazulite.formats.checkpoint import Checkpoint
from lazulite.formats.folder_tokenizer import read_folder_tokenizer
from lazulite.formats.generation_config import GENERATION_CONFIG, read_generation_config
from lazulite.formats.pipeline import read_pipeline_files
from lazulite.formats.quantization import QUANTIZE_CONFIG, join_quantized
from lazulite.formats.settings import Settings, read_settings

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
WEIGHTS = "model.safetensors"
SETTINGS_FILES = (CONFIG, GENERATION_CONFIG, QUANTIZE_CONFIG, meta.PARAMS)
SUFFIXES = (".safetensors", ".npz", ".bin", ".pth", ".pt")

_META_SHARD = r"consolidated\.\d+\.pth"
# Folders often hold a model twice, so the first of these that matches is taken. A leading dot
# marks the companions that macOS leaves on foreign disks.
_WEIGHTS_BY_PREFERENCE = (
    re.escape(WEIGHTS),
    re.escape(INDEX),
    r"(?!\.|adapter|optimizer)[^/]*\.safetensors",
    r"pytorch_model\.bin",
    r"pytorch_model\.bin\.index\.json",
    r"pytorch_model-\d+-of-\d+\.bin",
    _META_SHARD,
    r"consolidated\.pth",
    r"weights(\.\d+)?\.npz",
    r"(?!\.|adapter)[^/]*\.npz",
)


def read_folder(path: Path, *, needs_config: bool = True) -> Checkpoint:
    """The model in a folder, or in one file of weights with the settings that lie beside it.

    Unless it `needs_config`, the arrays of a quantization that is not supported stay as they are.
    """
    folder, pipeline = read_pipeline_files(path if path.is_dir() else path.parent)
    has_config = (folder / CONFIG).exists()
    is_model = has_config or (folder / meta.PARAMS).exists()
    if path.is_file() and not re.fullmatch(_META_SHARD, path.name):
        files = [path]
    elif not is_model and not needs_config and (adapter := _adapter_weights(folder)):
        files = adapter[:1]
    elif has_config or preferred_weights(os.listdir(folder)):
        files = weight_files(folder)
    else:
        raise _not_a_model(folder)
    arrays, sources = _read_arrays(files)

    if documents := take_documents(path, arrays):
        config, generation_config, tokenizer, pipeline = documents
    elif has_config or meta.has_meta_names(arrays) or not needs_config:
        config = read_settings(folder / CONFIG)
        generation_config = read_generation_config(folder, config)
        tokenizer = read_folder_tokenizer(folder)
    else:
        raise _not_a_model(folder)
    if "quantization_config" not in config and any(name.endswith(".qweight") for name in arrays):
        config = _with_early_gptq(config, folder)
    config, tensors, stored_bytes = join_quantized(arrays, config, strict=needs_config)
    extras: dict[str, Any] = {"stored_bytes": stored_bytes, "pipeline": pipeline}
    checkpoint = Checkpoint(path, config, generation_config, tensors, tokenizer, sources, **extras)
    if not meta.has_meta_names(tensors):
        return checkpoint
    if (folder / meta.PARAMS).exists() or not (has_config or documents):
        config = read_settings(folder / meta.PARAMS)
    return replace(checkpoint, config=config, layout="consolidated")


def preferred_weights(names: Collection[str]) -> list[str]:
    """Of a folder's files, those that hold its model, or else the index that lists them."""
    for pattern in _WEIGHTS_BY_PREFERENCE:
        if matching := sorted(name for name in names if re.fullmatch(pattern, name)):
            return matching
    return []


def weight_files(folder: Path) -> list[Path]:
    """The files that make up the folder's model, each of which is there."""
    files = [folder / name for name in preferred_weights(os.listdir(folder))]
    if not files:
        raise FileNotFoundError(f"{folder} has no weights: {WEIGHTS} or its shards are missing.")
    if files[0].suffix != ".json":
        return files
    shards = [folder / name for name in shard_names(files[0])]
    for shard in shards:
        if not shard.exists():
            raise FileNotFoundError(
                f"{shard} is missing, but {files[0].name} lists it. Download it again."
            )
    return shards


def shard_names(index: Path) -> list[str]:
    """The files that a shard index lists."""
    weight_map = read_settings(index).section("weight_map")
    if not weight_map.values:
        raise ValueError(f"{index} has no weight_map to say which files hold the weights.")
    for tensor in weight_map.values:
        name = weight_map.text(tensor)
        if not re.fullmatch(r"[^/\\\0]{1,255}", name) or not name.endswith(SUFFIXES):
            raise weight_map.error(tensor, "a shard must be a file of weights in the same folder")
    return sorted(set(weight_map.values.values()))


def _with_early_gptq(config: Settings, folder: Path) -> Settings:
    if not (values := read_settings(folder / QUANTIZE_CONFIG).values):
        return config
    entry = {"quant_method": "gptq", **values}
    return replace(config, values={**config.values, "quantization_config": entry})


def _adapter_weights(folder: Path) -> list[Path]:
    from lazulite.formats import adapters

    names = adapters.WEIGHTS, adapters.PEFT_WEIGHTS
    return [folder / name for name in names if (folder / name).exists()]


def _not_a_model(folder: Path) -> FileNotFoundError:
    """Says what the folder is instead, if it is one that training leaves."""
    from lazulite.formats import adapters, runs

    if (folder / adapters.CONFIG).exists():
        model = adapters.trained_on(folder) or "MODEL"
        return FileNotFoundError(
            f"{folder} holds an adapter, which goes with the model that it was trained on: "
            + shlex.join(["--model", model, "--adapter-path", str(folder)])
        )
    runs.refuse_unfinished(folder)
    return FileNotFoundError(
        f"{folder} has no {CONFIG} or {meta.PARAMS}, so it is not a model's folder."
    )


def _read_arrays(files: list[Path]) -> tuple[dict[str, mx.array], tuple[Source, ...]]:
    sources = [open_source(str(regular(f)), mapped=f.suffix.lower() != ".npz") for f in files]
    shards = {file: _read_file(file, source) for file, source in zip(files, sources, strict=True)}
    if re.fullmatch(_META_SHARD, files[0].name):
        return meta.join_shards(shards), tuple(sources)
    arrays: dict[str, mx.array] = {}
    for file, shard in shards.items():
        if repeated := shard.keys() & arrays.keys():
            raise ValueError(
                f"{file} repeats {min(repeated)} from another file. "
                "Keep the weights of one model in a folder."
            )
        arrays |= shard
    return arrays, tuple(sources)


def _read_file(file: Path, source: Source) -> dict[str, mx.array]:
    if file.suffix.lower() == ".safetensors":
        return safetensors.read(source)[0]
    # The others need zipfile, which is slow to import.
    from lazulite.core.io import npz
    from lazulite.formats.pytorch import read_pytorch

    return npz.read(source) if file.suffix.lower() == ".npz" else read_pytorch(source)
