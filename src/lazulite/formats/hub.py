"""Models on the Hugging Face Hub.

Which files make up a model follows from the repository's listing, never from what happens to be
cached. The listing is cached too, so a model that is whole needs no network.
"""

import contextlib
import logging
import re
import struct
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import TypeAlias

from lazulite.formats import folder, gguf, hub_cache, meta
from lazulite.formats.folder_tokenizer import TEMPLATE_FOLDER, TOKENIZER_FILES, VOCABULARIES
from lazulite.formats.generation_config import GENERATION_CONFIG
from lazulite.formats.settings import Settings, read_settings

Check: TypeAlias = Callable[[Settings], object]

# With none named, the first of these that a repository has.
_USUAL_TAGS = ("Q4_K_M", "Q8_0", "Q4_0", "Q5_K_M", "Q6_K", "BF16", "F16", "FP16", "F32")
_NAMED_TEMPLATE = re.compile(rf"{TEMPLATE_FOLDER}/[^/]+\.jinja")
_HEADER_BYTES = 4096

_log = logging.getLogger(__name__)


def is_hub_name(name: str) -> bool:
    """Whether `name` has the form "owner/model" or "owner/model:Q4_K_M"."""
    return re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(:\w[\w.-]*)?", name, re.ASCII) is not None


def fetch(name: str, *, with_weights: bool, check: Check | None = None) -> Path:
    """The cached folder or GGUF file of a model, or of its tokenizer, downloaded if not whole.

    Before any weights are downloaded, `check` is given the model's config, or GGUF's architecture.
    """
    name, _, tag = name.partition(":")
    snapshot = hub_cache.cached_snapshot(name)
    listing = hub_cache.recorded_listing(snapshot) if snapshot else None
    if snapshot and listing and (path := _cached(snapshot, listing, tag, with_weights)):
        return path

    from huggingface_hub import list_repo_files

    try:
        with _explaining_failure(name):
            files = list_repo_files(name)
    except OSError:
        if snapshot and not listing and (path := _evidently_whole(snapshot, tag, with_weights)):
            return path
        raise
    download = _Download(name, files)
    if file := _gguf_file(name, files, tag):
        return download.gguf_model(file, check)
    return download.folder_model(with_weights, check)


def _gguf_file(name: str, listing: Collection[str], tag: str) -> str | None:
    """The first file of the GGUF model that is meant, unless a folder's model is."""
    models = gguf.models_among(listing)
    if not tag and (folder.preferred_weights(listing) or not models):
        return None
    if not tag and len(models) > 1:
        tag = next((usual for usual in _USUAL_TAGS if gguf.models_among(listing, usual)), "")
    return gguf.choose_file(listing, name, f"Choose one, as in {name}:Q4_K_M", tag)


def _small_files(listing: Collection[str]) -> list[str]:
    """The settings and the tokenizer, config.json first."""
    named = [file for file in (*folder.SETTINGS_FILES, *TOKENIZER_FILES) if file in listing]
    return named + sorted(filter(_NAMED_TEMPLATE.fullmatch, listing))


def _weight_files(snapshot: Path, listing: Collection[str]) -> list[str]:
    """The files of weights, and their index. Until that is cached, only the index is known."""
    files = folder.preferred_weights(listing)
    if files and files[0].endswith(".json") and (snapshot / files[0]).exists():
        files += folder.shard_names(snapshot / files[0])
    return files


def _cached(snapshot: Path, listing: Collection[str], tag: str, with_weights: bool) -> Path | None:
    """The model's folder or file, if the cache has all that `listing` shows of it."""
    try:
        file = _gguf_file(snapshot.name, listing, tag)
    except FileNotFoundError:
        # The repository may have gained it since.
        return None
    needed = gguf.split_names(file) if file else _small_files(listing)
    if with_weights and not file:
        needed += _weight_files(snapshot, listing) or [folder.WEIGHTS]
    is_whole = bool(needed) and all((snapshot / part).exists() for part in needed)
    return snapshot / (file or "") if is_whole else None


def _evidently_whole(snapshot: Path, tag: str, with_weights: bool) -> Path | None:
    """The same with no listing, if the cached files lack nothing that models usually have."""
    files = hub_cache.cached_files(snapshot)
    if tag:
        return _cached(snapshot, files, tag, with_weights)
    if gguf.models_among(files) and not folder.preferred_weights(files):
        return None
    usual = ["tokenizer_config.json"]
    if "chat_template" not in read_settings(snapshot / "tokenizer_config.json"):
        usual.append("chat_template.jinja")
    if meta.PARAMS not in files:
        usual += [folder.CONFIG, GENERATION_CONFIG] if with_weights else [folder.CONFIG]
    expected = [file for file in usual if not hub_cache.is_known_absent(snapshot, file)]
    has_vocabulary = any(file in files for file in VOCABULARIES)
    return _cached(snapshot, files + expected, "", with_weights) if has_vocabulary else None


class _Download:
    """Fetches files of one commit, one by one, so that Ctrl-C stops at once."""

    def __init__(self, name: str, listing: list[str]) -> None:
        self._name, self._listing = name, listing
        self._snapshot: Path | None = None

    def folder_model(self, with_weights: bool, check: Check | None) -> Path:
        """The folder with the settings, the tokenizer and, if asked for, the weights."""
        name, small = self._name, _small_files(self._listing)
        if not small:
            raise FileNotFoundError(f"{name} has neither {folder.CONFIG} nor a tokenizer.")
        _log.info("Downloading %s", name)
        snapshot = self._fetch(small[:1])
        first = folder.preferred_weights(self._listing)
        # In Meta's layout, the settings are complete only with the shapes of the tensors.
        is_metas = any(file.endswith((".npz", ".pth")) for file in first)
        if check and small[0] == folder.CONFIG and not is_metas:
            config = read_settings(snapshot / folder.CONFIG)
            check(Settings(f"{folder.CONFIG} of {name}", config.values))
        self._fetch(small)
        if with_weights:
            if not first:
                raise FileNotFoundError(f"{name} has no weights in a format that can be read.")
            self._fetch(first)
            self._fetch(self._listed(_weight_files(snapshot, self._listing)))
        return snapshot

    def gguf_model(self, file: str, check: Check | None) -> Path:
        """The first of the files of a GGUF model."""
        parts = self._listed(gguf.split_names(file))
        if check and (architecture := self._architecture(file)) is not None:
            check(Settings(f"{file} of {self._name}", {"general.architecture": architecture}))
        _log.info("Downloading %s from %s", file, self._name)
        return self._fetch(parts) / file

    def _listed(self, parts: list[str]) -> list[str]:
        if missing := [part for part in parts if part not in self._listing]:
            raise FileNotFoundError(f"{self._name} lacks {missing[0]}, a part of its model.")
        return parts

    def _fetch(self, files: list[str]) -> Path:
        """Download `files`, and return the snapshot that holds them."""
        from huggingface_hub import hf_hub_download

        for file in files:
            commit = self._snapshot.name if self._snapshot else None
            with _explaining_failure(self._name):
                path = Path(hf_hub_download(self._name, file, revision=commit))
            if self._snapshot is None:
                self._snapshot = path.parents[file.count("/")]
                hub_cache.record_listing(self._snapshot, self._listing)
        assert self._snapshot is not None
        return self._snapshot

    def _architecture(self, file: str) -> str | None:
        """The architecture that a GGUF file names in its first bytes, as writers do."""
        from huggingface_hub import get_session, hf_hub_url, hf_raise_for_status
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        headers = build_hf_headers() | {"Range": f"bytes=0-{_HEADER_BYTES - 1}"}
        url = hf_hub_url(self._name, file)
        with (
            _explaining_failure(self._name),
            get_session().stream("GET", url, headers=headers, follow_redirects=True) as response,
        ):
            hf_raise_for_status(response)
            start: bytes = next(response.iter_bytes(_HEADER_BYTES), b"")
        # The key, the code of a string, and that string's length.
        _, _, value = start.partition(b"general.architecture" + struct.pack("<I", 8))
        end = 8 + int.from_bytes(value[:8], "little")
        return value[8:end].decode(errors="replace") if end <= len(value) else None


@contextlib.contextmanager
def _explaining_failure(name: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise PermissionError(
            f"{name} is gated. Accept its terms on the Hugging Face Hub, then run `hf auth login`."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise FileNotFoundError(
            f"{name} is neither a path here nor a model on the Hugging Face Hub. "
            "Check the spelling, or run `hf auth login` if it is private."
        ) from error
    except errors.OfflineModeIsEnabled as error:
        raise FileNotFoundError(
            f"{name} is neither a path here nor known to be wholly in the cache. "
            "Unset HF_HUB_OFFLINE to download what is missing."
        ) from error
    except Exception as error:
        # Network failures come as the exceptions of whichever HTTP client the hub's library uses.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise OSError(f"{name} is not a path here, and downloading it failed: {cause}") from error
