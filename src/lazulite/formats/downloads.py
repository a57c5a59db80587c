"""Managing the models and adapters in the Hugging Face cache."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from lazulite.formats import gguf, hub, hub_cache
from lazulite.formats.hub_names import HubName

if TYPE_CHECKING:
    from huggingface_hub import CachedRepoInfo, DeleteCacheStrategy


@dataclass(frozen=True)
class Download:
    """What the cache holds of a repository.

    Attributes:
        name: The repository, as in owner/model.
        bytes: The size of its files, in all revisions.
        revisions: The branches and tags, or else the commits.
        gguf_files: The first file of each GGUF model.
    """

    name: str
    bytes: int
    revisions: tuple[str, ...]
    gguf_files: tuple[str, ...]


def pull_model(name: str) -> Path:
    """Download a model or an adapter, or bring it up to date, and return where it is."""
    return hub.fetch_newest(_parsed(name))


def list_models() -> list[Download]:
    """Every model and adapter in the cache, whichever program downloaded it."""
    from huggingface_hub import CacheNotFound, scan_cache_dir

    try:
        repositories = scan_cache_dir(_cache()).repos
    except CacheNotFound:
        return []
    found = (_described(each) for each in repositories if each.repo_type == "model")
    return sorted(found, key=lambda download: download.name.lower())


def remove_model(name: str) -> int:
    """Delete a model from the cache, and return the bytes that this frees.

    A name with a revision, a subfolder or a quantization deletes only that.
    """
    parsed = _parsed(name)
    repository = hub_cache.repository_folder(parsed.repository)
    deletion = None
    if repository.is_dir():
        is_whole = parsed == HubName(parsed.repository)
        deletion = _whole(repository) if is_whole else _part(repository, parsed)
    if deletion is None:
        raise FileNotFoundError(f"{name} is not in the cache. `lazulite list` shows what is.")
    deletion.execute()
    # The library only logs what it could not delete.
    paths = deletion.repos | deletion.snapshots | deletion.blobs
    if left := [path for path in paths if path.exists()]:
        raise PermissionError(f"{min(left)} could not be deleted.")
    return deletion.expected_freed_size


def _parsed(name: str) -> HubName:
    if (parsed := HubName.parse(name)) is None:
        raise ValueError(f"{name!r} is not a name on the Hugging Face Hub, such as owner/model.")
    return parsed


def _cache() -> Path:
    return hub_cache.repository_folder("").parent


def _described(repository: CachedRepoInfo) -> Download:
    revisions = repository.revisions
    names = {name for each in revisions for name in each.refs or [each.commit_hash]}
    files = {file for each in revisions for file in hub_cache.cached_files(each.snapshot_path)}
    sizes = repository.repo_id, repository.size_on_disk
    return Download(*sizes, tuple(sorted(names)), tuple(gguf.models_among(files)))


def _whole(repository: Path) -> DeleteCacheStrategy:
    """It needs no scan, so a download that was broken off can go too."""
    from huggingface_hub import DeleteCacheStrategy

    size = sum(blob.stat().st_size for blob in repository.glob("blobs/*") if blob.exists())
    nothing: frozenset[Path] = frozenset()
    return DeleteCacheStrategy(
        size, nothing, nothing, frozenset([repository]), nothing, cache_dir=repository.parent
    )


def _part(folder: Path, name: HubName) -> DeleteCacheStrategy | None:
    from huggingface_hub import scan_cache_dir

    cache = scan_cache_dir(folder.parent)
    # A copy of a repository has the same commits, by which the library would find that too.
    cache = replace(cache, repos=frozenset(r for r in cache.repos if r.repo_path == folder))
    revisions = [revision for repository in cache.repos for revision in repository.revisions]
    if name.revision:
        snapshot = hub_cache.cached_snapshot(name.repository, name.revision)
        revisions = [revision for revision in revisions if revision.snapshot_path == snapshot]
        if revisions and not name.subfolder and not name.tag:
            others = revisions[0].refs - {name.revision}
            if others and name.revision in revisions[0].refs:
                raise ValueError(
                    f"{name} has the same files as {name.repository}@{min(others)}. "
                    f"To delete both, name their commit, {revisions[0].commit_hash}."
                )
            return cache.delete_revisions(revisions[0].commit_hash)
    files = []
    for revision in revisions:
        base = revision.snapshot_path / name.subfolder
        meant = {base / file for file in _meant(name, hub_cache.cached_files(base))}
        files += [file for file in revision.files if file.file_path in meant]
    return cache.delete_files(*files) if files else None


def _meant(name: HubName, files: list[str]) -> list[str]:
    """Those that the tag picks, which must be one model's, or else all."""
    if not name.tag:
        return files
    if not gguf.models_among(files, name.tag):
        return []
    return gguf.split_names(gguf.choose_file(files, str(name), "Name one", name.tag))
