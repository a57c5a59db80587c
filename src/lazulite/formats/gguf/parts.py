"""Which files make up a GGUF model, among the parts and the companions that lie together."""

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from lazulite.core.io.gguf import GGUFFile
from lazulite.files.text import regular
from lazulite.formats.settings import Settings

_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)
_QUANTIZATION = re.compile(r"(?<![a-z0-9])([it]?q\d|b?f(16|32)|fp(16|32)|mxfp4)")
_COMPANIONS = {
    "imatrix": "an importance matrix",
    "adapter": "an adapter",
    "mmproj": "a multimodal projector",
    "clip": "a multimodal projector",
    "controlvector": "a control vector",
}


def split_names(name: str) -> list[str]:
    """All the files of the model that the file `name` is a part of, or `name` alone."""
    if not (split := _SPLIT.fullmatch(name)):
        return [name]
    stem, count, suffix = split.groups()
    return [f"{stem}-{n:05}-of-{count}{suffix}" for n in range(1, int(count) + 1)] or [name]


def is_gguf(path: Path) -> bool:
    """Whether `path` names a GGUF file."""
    return path.suffix.lower() == ".gguf" and not path.is_dir()


def models_among(names: Collection[str], tag: str = "") -> list[str]:
    """The first file of each GGUF model in a listing, or of those with a `tag` like Q4_K_M."""
    firsts = {split_names(n)[0] for n in names if _may_be_model(n.lower())}
    if tag.startswith("/"):  # It is the whole name of a file.
        return sorted(firsts & {split_names(tag[1:])[0]})
    # The tag ends the name, so that Q4_K is not taken for Q4_K_M.
    ending = rf"(^|[-._/]){re.escape(tag)}(-00001-of-\d+)?(\.gguf)?$" if tag else ""
    return sorted(n for n in firsts if re.search(ending, n, re.IGNORECASE))


def _may_be_model(path: str) -> bool:
    """Repositories keep other GGUF files beside their models."""
    name = path.rpartition("/")[2]
    if not name.endswith(".gguf") or name.startswith((".", "mtp-")) or "mmproj" in name:
        return False
    # A model that was quantized with an importance matrix may say so in its name.
    return "imatrix" not in name or _QUANTIZATION.search(path) is not None


def models_in(folder: Path) -> list[str]:
    """`models_among` the files of a folder, less those whose metadata shows that they are none."""
    found = models_among(os.listdir(folder))
    return [name for name in found if len(found) == 1 or not _is_companion(folder / name)]


def _is_companion(path: Path) -> bool:
    try:
        return companion_kind(GGUFFile.open(regular(path)).metadata) is not None
    except (OSError, ValueError):
        return False


def companion_kind(metadata: dict[str, Any]) -> str | None:
    """What a file that goes with a model holds."""
    kinds = (str(metadata.get(f"general.{key}")) for key in ("type", "architecture"))
    return next((_COMPANIONS[kind] for kind in kinds if kind in _COMPANIONS), None)


def choose_file(names: Collection[str], origin: str, remedy: str, tag: str = "") -> str:
    """The first file of the one model that `models_among` finds."""
    found = models_among(names, tag)
    if len(found) == 1:
        return found[0]
    count = f"{len(found)} GGUF models" if found else "no GGUF model"
    choices = ", ".join(found or models_among(names))
    raise FileNotFoundError(
        f"{origin} has {count}{f' for {tag}' if tag else ''}."
        + (f" {remedy}: {choices}." if choices else "")
    )


def read_metadata(path: Path, files: list[GGUFFile]) -> Settings:
    """The metadata of a model from `open_parts`."""
    return Settings(str(path), files[0].metadata)


def open_parts(path: Path) -> list[GGUFFile]:
    """The file, or all those that it was split into. The first holds the metadata."""
    names = split_names(path.name)
    files: list[GGUFFile] = []
    for index, part in enumerate(map(path.with_name, names)):
        if not part.exists():
            raise FileNotFoundError(
                f"{part} is missing, and is part {index + 1} of {len(names)}. Download it again."
            )
        files.append(GGUFFile.open(regular(part)))
        _check_part(part, Settings(str(part), files[-1].metadata), index, len(names))
    return files


def _check_part(path: Path, metadata: Settings, index: int, count: int) -> None:
    """The file's name must agree with its metadata on which part of how many it is."""
    stated = metadata.integer("split.count", most=99_999) if metadata.get("split.count") else count
    if stated != count:
        split = _SPLIT.fullmatch(path.name)
        names = split_names(f"{split[1] if split else path.stem}-00001-of-{stated:05}.gguf")
        missing = f"{names[count]} is missing. " if stated > count else ""
        raise FileNotFoundError(
            f"{path} sets split.count to {stated}, but by its name the model has {count}. "
            f"{missing}The parts must lie in one folder, named like {names[0]}."
        )
    if metadata.get("split.no", index) != index:
        raise metadata.error("split.no", f"by its name it must be {index}")
