"""Output that appears whole or not at all: it is written aside, and then renamed into place."""

import contextlib
import ctypes
import fcntl
import glob
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from lazulite.core._files.atomic import sync


@contextlib.contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    """Where to write a file that takes the place of `path` if the block ends without an error."""
    target = path.resolve()
    with _draft_folder(path, target.parent, target.name) as draft:
        yield draft / target.name
        sync(draft / target.name)
        os.replace(draft / target.name, target)
    sync(target.parent)


@contextlib.contextmanager
def staged_folder(path: Path, is_superseded: Callable[[str], bool]) -> Iterator[Path]:
    """An empty folder, whose files are those of `path` if the block ends without an error.

    What `path` held before stays, except for the files whose names `is_superseded` accepts.
    """
    target = path.resolve()
    # A folder that cannot be swapped for another is filled in place, in a few renames.
    in_place = target.is_dir() and not _can_swap(target)
    with _draft_folder(path, target if in_place else target.parent, target.name) as draft:
        yield draft
        written = sorted(os.listdir(draft), key=lambda name: name == "config.json")
        for name in written:
            sync(draft / name)
        former = set(os.listdir(target) if target.is_dir() else ()).difference(written)
        stale = set(filter(is_superseded, former))
        if not target.exists():
            os.rename(draft, target)
        elif in_place or not _swapped(draft, target, former - stale):
            for name in written:
                os.replace(draft / name, target / name)
            for name in stale:
                (target / name).unlink()
    sync(target)
    sync(target.parent)


def is_draft(path: Path) -> bool:
    """Whether `path` is where output is being written, or was when its process was killed."""
    return re.fullmatch(r"\..*\.draft-[0-9a-f]{12}", path.name) is not None


@contextlib.contextmanager
def _draft_folder(path: Path, parent: Path, name: str) -> Iterator[Path]:
    """A hidden folder that lasts as long as the block. Errors in it are blamed on `path`."""
    prefix = f".{name[:40]}.draft-"
    draft = parent / (prefix + os.urandom(6).hex())
    try:
        parent.mkdir(parents=True, exist_ok=True)
        # A killed process leaves its draft behind, but not its lock.
        for abandoned in filter(is_draft, parent.glob(glob.escape(prefix) + "*")):
            with contextlib.suppress(OSError), _locked(abandoned) as held:
                if held:
                    shutil.rmtree(abandoned)
        draft.mkdir()
        with _locked(draft):
            yield draft
    except OSError as error:
        if error.errno and (error.filename is None or str(draft) in str(error.filename)):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        held = True
    except OSError:
        held = False
    try:
        yield held
    finally:
        os.close(descriptor)


def _can_swap(folder: Path) -> bool:
    return (
        folder != Path.cwd()
        and not folder.is_mount()
        and os.access(folder.parent, os.W_OK)
        and not any(entry.is_dir() for entry in folder.iterdir())
    )


def _swapped(draft: Path, target: Path, kept: set[str]) -> bool:
    """Exchanges the two folders in one step, if the system and the file system can."""
    try:
        shutil.copymode(target, draft)
        for name in kept:
            os.link(target / name, draft / name, follow_symlinks=False)
        library, first, second = ctypes.CDLL(None), os.fsencode(draft), os.fsencode(target)
        exchange, current_folder = 2, -100
        if sys.platform == "darwin":
            status = library.renamex_np(first, second, exchange)
        else:
            status = library.renameat2(current_folder, first, current_folder, second, exchange)
    except (OSError, AttributeError):
        return False
    return not status
