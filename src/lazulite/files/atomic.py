"""Writing a file so that it appears whole or not at all."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from typing import BinaryIO

from lazulite.files.errors import MissingFileError

__all__ = ["atomic_write", "sync"]


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A binary file that takes the place of `path` once the block ends without an error.

    As with `open`, a symbolic link is followed and an existing file keeps its permissions. Whoever
    has the old file open or mapped goes on seeing its old contents.
    """
    path = os.fspath(path)
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        mode = None
    if mode is not None and not stat.S_ISREG(mode):
        # Renaming over a pipe or a device would remove it.
        with open(path, "wb") as file:
            yield file
        return
    if mode is not None and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)

    target = os.path.realpath(path)
    folder, name = os.path.split(target)
    draft = os.path.join(folder, f".{name[:40]}.{os.urandom(6).hex()}.tmp")
    try:
        with open(draft, "xb") as file:
            if mode is not None:
                # Some file systems have no permissions to set.
                with contextlib.suppress(OSError):
                    os.chmod(draft, stat.S_IMODE(mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        if isinstance(error, OSError) and error.errno and error.filename in (None, draft):
            kind = MissingFileError if error.errno == errno.ENOENT else OSError
            raise kind(error.errno, error.strerror, path) from None
        raise
    sync(folder)


def sync(path: str | os.PathLike[str]) -> None:
    """Makes a file, or the renames in a folder, survive a power cut."""
    # Not every file system can do this for a folder.
    with contextlib.suppress(OSError) if os.path.isdir(path) else contextlib.nullcontext():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
