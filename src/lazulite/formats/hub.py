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

from lazulite.formats import folder, gguf, hub_cache, meta, pipeline
from lazulite.formats.folder_tokenizer import (
    TEMPLATE_FOLDER,
    TOKENIZER_FILES,
    VOCABULARIES,
    WORD_LIST,
)
from lazulite.formats.generation_config import GENERATION_CONFIG
from lazulite.formats.hub_names import HubName
from lazulite.formats.settings import Settings, read_settings

Check: TypeAlias = Callable[[Settings], object]

# With none named, the first of these that a repository has.
_USUAL_TAGS = ("Q4_K_M", "Q8_0", "Q4_0", "Q5_K_M", "Q6_K", "BF16", "F16", "FP16", "F32")
_NAMED_TEMPLATE = re.compile(rf"{TEMPLATE_FOLDER}/[^/]+\.jinja")
_HEADER_BYTES = 4096

_log = logging.getLogger(__name__)


def fetch(name: HubName, *, with_weights: bool, check: Check | None = None) -> Path:
    """The cached folder or GGUF file of a model, or of its tokenizer, downloaded if not whole.

    Before any weights are downloaded, `check` is given the model's config, or GGUF's architecture.
    """
    snapshot = hub_cache.cached_snapshot(name.repository, name.revision)
    listing = hub_cache.recorded_listing(snapshot) if snapshot else None
    if snapshot and listing:
        base = snapshot / name.subfolder
        if path := _cached(base, name.within(listing), name.tag, with_weights):
            return path
    try:
        download = _Download(name)
    except OSError:
        if snapshot and not listing and (path := _evidently_whole(snapshot, name, with_weights)):
            return path
        raise
    return download.model(with_weights, check)


def fetch_adapter(name: HubName) -> Path:
    """The cached folder of an adapter, downloaded if not whole."""
    if name.tag:
        raise ValueError(f"{name} is to be an adapter, so its name cannot pick a GGUF file.")
    if snapshot := hub_cache.cached_snapshot(name.repository, name.revision):
        base = snapshot / name.subfolder
        if len(_adapter_files(hub_cache.cached_files(base))) > 1:
            return base
    return _Download(name).adapter()


def fetch_newest(name: HubName) -> Path:
    """A model or an adapter as the Hub has it now. Files that have not changed stay as they are."""
    download = _Download(name)
    return download.adapter() if download.is_adapter else download.model(True, None)


def _adapter_files(listing: Collection[str]) -> list[str]:
    from lazulite.formats import adapters  # It would delay every model's first token.

    if adapters.CONFIG not in listing:
        return []
    return [
        adapters.CONFIG,
        *(f for f in (adapters.WEIGHTS, adapters.PEFT_WEIGHTS) if f in listing),
    ]


def _gguf_file(name: str, listing: Collection[str], tag: str) -> str | None:
    """The first file of the GGUF model that is meant, unless a folder's model is."""
    models = gguf.models_among(listing)
    if not tag and (folder.preferred_weights(listing) or not models):
        return None
    if not tag and len(models) > 1:
        tag = next((usual for usual in _USUAL_TAGS if gguf.models_among(listing, usual)), "")
    return gguf.choose_file(listing, name, f"Choose one, as in {name}:Q4_K_M", tag)


def _small_files(listing: Collection[str]) -> list[str]:
    """The settings, the tokenizer and the pipeline, config.json first."""
    named = [file for file in (*folder.SETTINGS_FILES, *TOKENIZER_FILES) if file in listing]
    if WORD_LIST in listing and not any(file in listing for file in VOCABULARIES):
        named.append(WORD_LIST)
    templates = sorted(filter(_NAMED_TEMPLATE.fullmatch, listing))
    return named + templates + pipeline.files_among(listing)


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


def _evidently_whole(snapshot: Path, name: HubName, with_weights: bool) -> Path | None:
    """The same with no listing, if the cached files lack nothing that models usually have."""
    base = snapshot / name.subfolder
    files = hub_cache.cached_files(base)
    if name.tag:
        return _cached(base, files, name.tag, with_weights)
    if gguf.models_among(files) and not folder.preferred_weights(files):
        return None
    usual = ["tokenizer_config.json"]
    if "chat_template" not in read_settings(base / "tokenizer_config.json"):
        usual.append("chat_template.jinja")
    if meta.PARAMS not in files:
        usual += [folder.CONFIG, GENERATION_CONFIG] if with_weights else [folder.CONFIG]
    expected = [f for f in usual if not hub_cache.is_known_absent(snapshot, name.in_repository(f))]
    has_vocabulary = any(file in files for file in VOCABULARIES)
    return _cached(base, files + expected, "", with_weights) if has_vocabulary else None


class _Download:
    """Fetches files of one commit, one by one, so that Ctrl-C stops at once."""

    def __init__(self, name: HubName) -> None:
        from huggingface_hub import list_repo_files

        with _explaining_failure(name):
            self._all_files = list_repo_files(name.repository, revision=name.revision)
        self._name, self._listing = name, name.within(self._all_files)
        self._snapshot: Path | None = None
        if name.subfolder and not self._listing:
            raise FileNotFoundError(f"{name.repository} has no folder {name.subfolder}.")

    @property
    def is_adapter(self) -> bool:
        """Whether the files hold an adapter, and no model."""
        listing = self._listing
        has_model = folder.CONFIG in listing and folder.preferred_weights(listing)
        return bool(_adapter_files(listing)) and not has_model and not self._name.tag

    def model(self, with_weights: bool, check: Check | None) -> Path:
        """The model's folder or its first GGUF file."""
        if with_weights and self.is_adapter and not gguf.models_among(self._listing):
            raise FileNotFoundError(f"{self._name} holds an adapter. Give it as --adapter-path.")
        if file := _gguf_file(str(self._name), self._listing, self._name.tag):
            return self._gguf_model(file, check)
        return self._folder_model(with_weights, check)

    def adapter(self) -> Path:
        """The folder with an adapter's settings and weights."""
        from lazulite.formats import adapters

        if len(files := _adapter_files(self._listing)) < 2:
            lacking = f"{adapters.PEFT_WEIGHTS} or {adapters.WEIGHTS}" if files else adapters.CONFIG
            raise FileNotFoundError(
                f"{self._name} is no adapter that can be read: it has no {lacking}."
            )
        _log.info("Downloading %s", self._name)
        return self._fetch(files)

    def _folder_model(self, with_weights: bool, check: Check | None) -> Path:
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

    def _gguf_model(self, file: str, check: Check | None) -> Path:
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
        """Download `files`, and return the folder that holds them."""
        from huggingface_hub import hf_hub_download

        name = self._name
        for file in map(name.in_repository, files):
            commit = self._snapshot.name if self._snapshot else name.revision
            with _explaining_failure(name):
                path = Path(hf_hub_download(name.repository, file, revision=commit))
            if self._snapshot is None:
                self._snapshot = path.parents[file.count("/")]
                hub_cache.record_listing(self._snapshot, self._all_files)
        assert self._snapshot is not None
        return self._snapshot / name.subfolder

    def _architecture(self, file: str) -> str | None:
        """The architecture that a GGUF file names in its first bytes, as writers do."""
        from huggingface_hub import get_session, hf_hub_url, hf_raise_for_status
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        headers = build_hf_headers() | {"Range": f"bytes=0-{_HEADER_BYTES - 1}"}
        name = self._name
        url = hf_hub_url(name.repository, name.in_repository(file), revision=name.revision)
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
def _explaining_failure(name: HubName) -> Iterator[None]:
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
    except errors.RevisionNotFoundError as error:
        raise FileNotFoundError(
            f"{name.repository} has no branch, tag or commit named {name.revision}."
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
