"""Where the bytes of a file that is being loaded come from."""

import errno
import io
import os
import stat
import weakref
from collections.abc import Callable
from typing import BinaryIO

from lazulite import _native
from lazulite._native import Dtype, array
from lazulite.files.errors import FileFormatError, MissingFileError, abridged, format_size

__all__ = ["LARGE_FILE", "Snapshot", "Source", "deferred_bytes", "open_source", "read_up_to"]

# Below this size a copy takes a few milliseconds, and nothing that later happens to the file can
# reach the arrays. It also spares a program that loads many small files an open descriptor each.
LARGE_FILE = 16 * 2**20

_CHUNK = 2**24


class Source:
    """The contents of one file, with the name that errors call it by."""

    def __init__(self, name: str, size: int) -> None:
        self.name = name
        self.size = size

    def read(self, offset: int, count: int) -> bytes | bytearray:
        """Up to `count` bytes, now."""
        raise NotImplementedError

    def lazy_bytes(self, offset: int, count: int) -> array:
        """`count` bytes as a lazy uint8 array."""
        raise NotImplementedError

    def release(self) -> None:
        """Gives back the memory of the pages read so far. They are read again when needed."""

    def reader(self) -> io.RawIOBase:
        """A seekable file object over the contents, with a position of its own."""
        return _Reader(self)

    def error(self, problem: str) -> FileFormatError:
        return FileFormatError(abridged(f"[load] {self.name} {problem}"))

    def require(self, end: int) -> None:
        """Raises unless the file reaches as far as its header says."""
        if end > self.size:
            has, needs = format_size(self.size), format_size(end)
            if has == needs:
                has, needs = f"{self.size:,} bytes", f"{end:,} bytes"
            raise self.error(
                f"ends after {has}, but its header promises {needs}. Download or copy it again."
            )


class _Reader(io.RawIOBase):
    def __init__(self, source: Source) -> None:
        self._source = source
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = (0, self._position, self._source.size)[whence] + offset
        if position < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        piece = self._source.read(self._position, self._source.size if size < 0 else size)
        self._position += len(piece)
        return bytes(piece)


class Snapshot(Source):
    """A private copy of a file."""

    def __init__(self, name: str, contents: bytearray) -> None:
        super().__init__(name, len(contents))
        self._contents = contents

    def read(self, offset: int, count: int) -> bytearray:
        return self._contents[offset : offset + count]

    def lazy_bytes(self, offset: int, count: int) -> array:
        # With memory of its own, an array can be donated, and does not keep the whole file alive.
        return _native.copy(_native.share(memoryview(self._contents)[offset : offset + count]))


class _MappedFile(Source):
    """A file whose arrays are its own pages. Once it is overwritten, using them is an error."""

    def __init__(self, name: str, descriptor: int) -> None:
        self._pages = _native.map_file(descriptor, name.encode(errors="backslashreplace").decode())
        super().__init__(name, self._pages.size)

    def read(self, offset: int, count: int) -> bytes:
        return bytes(memoryview(self._pages[offset : offset + count]))

    def lazy_bytes(self, offset: int, count: int) -> array:
        return _native.slice(self._pages, [offset], [offset + count], [1])

    def release(self) -> None:
        _native.release_pages(self._pages)


class _OpenFile(Source):
    """A file that stays open until each of its arrays has been read."""

    def __init__(self, name: str, descriptor: int) -> None:
        self._descriptor = os.dup(descriptor)
        weakref.finalize(self, os.close, self._descriptor)
        self._version = self._current_version()
        super().__init__(name, self._version[0])

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def read(self, offset: int, count: int) -> bytearray:
        contents = bytearray(max(0, min(count, self.size - offset)))
        rest = memoryview(contents)
        while rest and (got := os.preadv(self._descriptor, [rest[: 2**30]], offset)):
            rest, offset = rest[got:], offset + got
        if rest or self._current_version() != self._version:
            raise self.error(
                "was overwritten before its arrays were read. "
                "Evaluate them before another program writes to the file."
            )
        return contents

    def lazy_bytes(self, offset: int, count: int) -> array:
        return deferred_bytes(lambda: self.read(offset, count), count)


class _Read:
    """The host routine behind `deferred_bytes`."""

    name = "load"

    def __init__(self, read: Callable[[], bytes | bytearray], count: int) -> None:
        self._read = read
        self._count = count

    def output_types(self, inputs: object) -> list[tuple[tuple[int, ...], Dtype]]:
        return [((self._count,), _native.uint8)]

    def __call__(self, *inputs: array) -> list[object]:
        return [self._read()]


def deferred_bytes(read: Callable[[], bytes | bytearray], count: int) -> array:
    """A uint8 array that calls `read` for its `count` bytes when it is evaluated."""
    return _native.host(_Read(read, count), [])[0]


def read_up_to(stream: BinaryIO, count: int | None = None) -> bytearray:
    """Reads `count` bytes, or to the end, in pieces: a false count then allocates nothing."""
    contents = bytearray()
    while count is None or len(contents) < count:
        piece = stream.read(_CHUNK if count is None else min(_CHUNK, count - len(contents)))
        if not piece:
            break
        contents += piece
    return contents


def open_source(path: str, *, mapped: bool) -> Source:
    """A small file is copied. A large one is mapped, or else read an array at a time."""
    try:
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode) or status.st_size < LARGE_FILE:
                return Snapshot(path, read_up_to(file))
            return (_MappedFile if mapped else _OpenFile)(path, file.fileno())
    except FileNotFoundError:
        raise MissingFileError(errno.ENOENT, os.strerror(errno.ENOENT), path) from None
