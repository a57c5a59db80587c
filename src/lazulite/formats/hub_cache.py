"""What the Hugging Face cache holds of a repository, and what the repository itself holds.

The library's own look-ups import its HTTP client, which takes longer than loading a model.
"""

import contextlib
import json
from pathlib import Path

from lazulite.files.atomic import atomic_write

# Folders of listings, by commit: ours, and the one that `hf download` fills.
_OUR_LISTINGS = "lazulite"
_LISTINGS = (_OUR_LISTINGS, "trees")


def repository_folder(repository: str) -> Path:
    """Where the cache keeps all the revisions of a repository."""
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE, "models--" + repository.replace("/", "--"))


def cached_snapshot(repository: str, revision: str | None = None) -> Path | None:
    """The folder of a commit, or of a branch or a tag as of the last download from it."""
    folder, revision = repository_folder(repository), revision or "main"
    reference = folder / "refs" / revision
    commit = reference.read_text().strip() if reference.is_file() else revision
    snapshot = folder / "snapshots" / commit
    return snapshot if commit and snapshot.is_dir() else None


def cached_files(snapshot: Path) -> list[str]:
    """The files that have been downloaded."""
    return [file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*") if file.is_file()]


def recorded_listing(snapshot: Path) -> list[str] | None:
    """All the files of the snapshot's commit, if a download has noted them."""
    for kind in _LISTINGS:
        # One that is absent or damaged is asked for again.
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            return list(map(str, json.loads(_listing_path(snapshot, kind).read_bytes())["files"]))
    return None


def record_listing(snapshot: Path, files: list[str]) -> None:
    """Note all the files of the snapshot's commit, unless the cache is read-only."""
    path = _listing_path(snapshot, _OUR_LISTINGS)
    with contextlib.suppress(OSError):
        path.parent.mkdir(exist_ok=True)
        with atomic_write(path) as file:
            file.write(json.dumps({"files": files}).encode())


def is_known_absent(snapshot: Path, file: str) -> bool:
    """Whether a program such as transformers has asked for `file`, and found none."""
    return (snapshot.parents[1] / ".no_exist" / snapshot.name / file).exists()


def _listing_path(snapshot: Path, kind: str) -> Path:
    return snapshot.parents[1] / kind / f"{snapshot.name}.json"
