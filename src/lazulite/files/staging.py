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

from lazulite.files.atomic import sync

# A finished draft that is being moved into its folder, and the mark there of a file to remove.
_REPLACEMENT = ".lazulite-replacement"
_REMOVE = ".lazulite-remove"


@contextlib.contextmanager
def claimed(path: Path) -> Iterator[None]:
    """Be the only process to write `path` during the block, or raise if another is writing it."""
    # It loads OpenSSL, whose 3 MB a program that only reads a model does not need.
    import hashlib

    target = path.resolve()
    parent = target if target.is_dir() and not os.access(target.parent, os.W_OK) else target.parent
    lock = parent / f".claim.draft-{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:12]}"
    try:
        parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(lock, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    with open(descriptor, "rb"):
        # A file without a name was removed by the process that has just finished.
        if not try_lock(descriptor) or not os.fstat(descriptor).st_nlink:
            raise FileExistsError(
                f"Another process is writing {path}. Wait for it, or choose another name."
            )
        try:
            yield
        finally:
            lock.unlink(missing_ok=True)


def try_lock(descriptor: int) -> bool:
    """False if another process holds the lock. The system drops it however a process ends."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # Some network file systems have no locks.
    return True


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
def staged_folder(path: Path, is_superseded: Callable[[Path], bool]) -> Iterator[Path]:
    """An empty folder, whose files are those of `path` if the block ends without an error.

    What `path` held before stays, except for the files and folders that `is_superseded` accepts.
    """
    target = path.resolve()
    finish_replacement(target)
    in_place = target.is_dir() and not _can_swap(target)
    with _draft_folder(path, target if in_place else target.parent, target.name) as draft:
        yield draft
        written = os.listdir(draft)
        for entry in draft.rglob("*"):
            sync(entry)
        former = set(os.listdir(target) if target.is_dir() else ()).difference(written)
        stale = {name for name in former if is_superseded(target / name)}
        folders = [name for name in written if _is_folder(target / name)]
        if blocked := [name for name in folders if not is_superseded(target / name)]:
            raise IsADirectoryError(f"{path / blocked[0]} is a folder. Move it out of the way.")
        if not target.exists():
            sync(draft)
            os.rename(draft, target)
        elif in_place or not _swapped(draft, target, former - stale):
            for name in stale:
                (draft / (name + _REMOVE)).touch()
            sync(draft)
            # From this rename on, whoever next opens the folder can finish the job.
            os.rename(draft, target / _REPLACEMENT)
            sync(target)
            _move_in(target)
    sync(target)
    sync(target.parent)


def finish_replacement(folder: Path) -> None:
    """Complete what `staged_folder` had decided, if it was killed while it renamed the files."""
    if _is_folder(folder / _REPLACEMENT):
        with contextlib.suppress(FileNotFoundError), _locked(folder / _REPLACEMENT, wait=True):
            _move_in(folder)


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
def _locked(folder: Path, *, wait: bool = False) -> Iterator[bool]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        held = True
    except OSError:
        held = False
    try:
        yield held
    finally:
        os.close(descriptor)


def _move_in(folder: Path) -> None:
    ready = folder / _REPLACEMENT
    # Other programs take a folder with a config for a whole model.
    for name in sorted(os.listdir(ready), key=lambda name: name == "config.json"):
        former = folder / name.removesuffix(_REMOVE)
        if _is_folder(former):
            shutil.rmtree(former)
        if name.endswith(_REMOVE):
            former.unlink(missing_ok=True)
            (ready / name).unlink()
        else:
            os.replace(ready / name, former)
    sync(folder)
    ready.rmdir()


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _can_swap(folder: Path) -> bool:
    """Not if a shell stands in it, or a training run holds its lock."""
    with _locked(folder) as is_free:
        return (
            is_free
            and folder != Path.cwd()
            and not folder.is_mount()
            and os.access(folder.parent, os.W_OK)
        )


def _swapped(draft: Path, target: Path, kept: set[str]) -> bool:
    """Exchanges the two folders in one step, if the system and the file system can."""
    subfolders = {name for name in kept if _is_folder(target / name)}
    try:
        shutil.copymode(target, draft)
        for name in kept:
            _link(target / name, draft / name)
        sync(draft)
        _exchange(draft, target)
    except OSError:
        for name in kept:
            if name in subfolders:
                shutil.rmtree(draft / name, ignore_errors=True)
            (draft / name).unlink(missing_ok=True)
        return False
    sync(target.parent)
    # The links stood in for the subfolders themselves, which other programs may be using.
    for name in subfolders:
        with contextlib.suppress(OSError):
            _exchange(draft / name, target / name)
    return True


def _link(original: Path, twin: Path) -> None:
    """A file, or a whole tree, under a second name."""
    if not _is_folder(original):
        os.link(original, twin, follow_symlinks=False)
        return
    if original.is_mount() or not os.access(original, os.W_OK):
        raise OSError(f"{original} cannot be moved.")
    twin.mkdir()
    for entry in original.iterdir():
        _link(entry, twin / entry.name)
    shutil.copystat(original, twin)
    sync(twin)


def _exchange(first: Path, second: Path) -> None:
    library, one, other = ctypes.CDLL(None), os.fsencode(first), os.fsencode(second)
    exchange, current_folder = 2, -100
    if sys.platform == "darwin":
        status = library.renamex_np(one, other, exchange)
    elif hasattr(library, "renameat2"):
        status = library.renameat2(current_folder, one, current_folder, other, exchange)
    else:
        status = -1
    if status:
        raise OSError(f"{first} and {second} cannot be exchanged.")
