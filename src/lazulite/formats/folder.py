"""Model folders as Hugging Face lays them out: JSON settings beside safetensors files."""

from pathlib import Path

import lazulite.core as mx
from lazulite.formats.checkpoint import Checkpoint, Settings, TokenizerData
from lazulite.formats.textfile import decode_text, parse_object, read_bytes, read_text

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
WEIGHTS = "model.safetensors"
VOCABULARIES = ("tokenizer.json", "tokenizer.model")
TOKENIZER_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    *VOCABULARIES,
)
SETTINGS_FILES = (CONFIG, "generation_config.json", INDEX)


def read_folder(path: Path) -> Checkpoint:
    """The model in a folder, or in one safetensors file with the settings that lie beside it."""
    folder = path if path.is_dir() else path.parent
    if not (folder / CONFIG).exists():
        raise FileNotFoundError(f"{folder} has no {CONFIG}, so it is not a model's folder.")
    return Checkpoint(
        path,
        config=_read_settings(folder / CONFIG),
        generation_config=_read_settings(folder / "generation_config.json"),
        tensors=_read_tensors(weight_files(folder) if path.is_dir() else [path]),
        tokenizer=read_folder_tokenizer(folder),
    )


def read_folder_tokenizer(path: Path) -> TokenizerData | None:
    """The tokenizer in a folder, if it has one, or the one in a given file."""
    if path.is_dir():
        present = [path / name for name in VOCABULARIES if (path / name).exists()]
        if not present:
            return None
        path = present[0]
    config = _read_tokenizer_config(path.parent)
    data = read_bytes(path)
    if path.suffix.lower() == ".json":
        return TokenizerData(path, "tokenizers", decode_text(data, str(path)).encode(), config)
    return TokenizerData(path, "sentencepiece", data, config)


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files that make up the folder's model, each of which is there."""
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    if (folder / INDEX).exists():
        shards = [folder / name for name in shard_names(folder / INDEX)]
        for shard in shards:
            if not shard.exists():
                raise FileNotFoundError(
                    f"{shard} is missing, but {INDEX} lists it. Download it again."
                )
        return shards
    # macOS leaves "._" companions on foreign disks.
    files = sorted(folder.glob("[!.]*.safetensors"))
    if not files:
        raise FileNotFoundError(f"{folder} has no weights: {WEIGHTS} or its shards are missing.")
    return files


def shard_names(index: Path) -> list[str]:
    """The files that a shard index lists."""
    weight_map = _read_settings(index).section("weight_map")
    if not weight_map.values:
        raise ValueError(f"{index} has no weight_map to say which files hold the weights.")
    for tensor in weight_map.values:
        name = weight_map.text(tensor)
        if Path(name).name != name or not name.endswith(".safetensors"):
            raise weight_map.error(tensor, "a shard must be a safetensors file in the same folder")
    return sorted(set(weight_map.values.values()))


def _read_settings(path: Path) -> Settings:
    return Settings(str(path), parse_object(read_text(path), str(path)) if path.exists() else {})


def _read_tensors(files: list[Path]) -> dict[str, mx.array]:
    tensors: dict[str, mx.array] = {}
    for file in files:
        shard = mx.load(file, format="safetensors")
        assert isinstance(shard, dict)
        if repeated := shard.keys() & tensors.keys():
            raise ValueError(
                f"{file} repeats {min(repeated)} from another file. "
                "Keep the weights of one model in a folder."
            )
        tensors |= shard
    return tensors


def _read_tokenizer_config(folder: Path) -> Settings:
    """tokenizer_config.json, joined by what older and newer folders keep in files of their own."""
    config = _read_settings(folder / "tokenizer_config.json")
    values = dict(_read_settings(folder / "special_tokens_map.json").values)
    values |= {name: value for name, value in config.values.items() if value is not None}
    if "added_tokens_decoder" not in values:
        added = _read_settings(folder / "added_tokens.json").values
        values["added_tokens_decoder"] = {
            str(token): {"content": text} for text, token in added.items()
        }
    if (folder / "chat_template.jinja").exists():
        values["chat_template"] = read_text(folder / "chat_template.jinja")
    return Settings(config.origin, values)
