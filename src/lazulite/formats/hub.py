"""Models on the Hugging Face Hub. A model that is in its cache needs no network."""

import logging
import re
from fnmatch import fnmatch
from pathlib import Path

from lazulite.formats import folder


def is_hub_name(name: str) -> bool:
    """Whether `name` has the form "owner/model"."""
    return re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII) is not None


def fetch(name: str, *, with_weights: bool) -> Path:
    """The cached folder of a model, or of its tokenizer alone, downloaded if it is not whole."""
    snapshot = _cached_snapshot(name)
    if snapshot is not None and _is_whole(snapshot, with_weights):
        return snapshot

    from huggingface_hub import errors

    try:
        return _download(name, with_weights)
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
            f"{name} is neither a path here nor wholly in the cache. "
            "Unset HF_HUB_OFFLINE to download it."
        ) from error
    except Exception as error:
        # Network failures come as the exceptions of whichever HTTP client the hub's library uses.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise OSError(f"{name} is not a path here, and downloading it failed: {cause}") from error


def _cached_snapshot(name: str) -> Path | None:
    # The library's own look-up imports its HTTP client, which takes longer than loading a model.
    from huggingface_hub.constants import HF_HUB_CACHE

    repository = Path(HF_HUB_CACHE, "models--" + name.replace("/", "--"))
    reference = repository / "refs" / "main"
    if not reference.is_file():
        return None
    return repository / "snapshots" / reference.read_text().strip()


def _is_whole(snapshot: Path, with_weights: bool) -> bool:
    if not any((snapshot / name).exists() for name in folder.VOCABULARIES):
        return False
    if not with_weights:
        return True
    try:
        folder.weight_files(snapshot)
    except FileNotFoundError:
        return False
    return (snapshot / folder.CONFIG).exists()


def _download(name: str, with_weights: bool) -> Path:
    from huggingface_hub import hf_hub_download, list_repo_files

    available = list_repo_files(name)
    logging.getLogger(__name__).info("Downloading %s", name)

    # Files come one by one, so that Ctrl-C stops at once, and those that `_is_whole` looks for come
    # last, so that it never takes a broken-off download for a finished one.
    wanted = [*(folder.SETTINGS_FILES if with_weights else ()), *folder.TOKENIZER_FILES]
    paths = {file: Path(hf_hub_download(name, file)) for file in wanted if file in available}
    if not paths:
        raise FileNotFoundError(f"it has neither {folder.CONFIG} nor a tokenizer.")
    if with_weights:
        if folder.WEIGHTS in available:
            weights = [folder.WEIGHTS]
        elif folder.INDEX in paths:
            weights = folder.shard_names(paths[folder.INDEX])
        else:
            weights = [f for f in available if fnmatch(f, "*.safetensors") and "/" not in f]
        paths |= {file: Path(hf_hub_download(name, file)) for file in weights}
    return paths.popitem()[1].parent
