"""Zip archives, which npz and PyTorch files are, with a bound on what reading them can take."""

import contextlib
import struct
import zipfile
import zlib
from collections.abc import Collection, Iterator
from typing import BinaryIO, cast

from lazulite._native import array
from lazulite.files import limits
from lazulite.files.errors import FileFormatError
from lazulite.files.source import Source, deferred_bytes, read_up_to

__all__ = ["Archive"]

# No valid deflate stream expands by more.
_MAX_RATIO = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_ERRORS = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, OSError, OverflowError)


class _Guarded(Source):
    """zipfile reads an archive's directory in one piece, and makes an object of every entry."""

    def __init__(self, source: Source) -> None:
        super().__init__(source.name, source.size)
        self._source = source
        self.in_directory = True

    def read(self, offset: int, count: int) -> bytes | bytearray:
        if not self.in_directory:
            return self._source.read(offset, count)
        limits.check_header_size(self, min(count, self.size - offset))
        piece = self._source.read(offset, count)
        limits.check_tensor_count(self, piece.count(b"PK\1\2"))
        return piece


class Archive:
    """The members of an archive. `kind` is what errors say that a damaged one is not."""

    def __init__(self, source: Source, kind: str) -> None:
        self._source = source
        guarded = _Guarded(source)
        with _blaming(source, f"is not {kind}, or not a whole one"):
            self._zip = zipfile.ZipFile(guarded.reader())
        guarded.in_directory = False
        self.members = self._zip.infolist()

    def check(self, members: Collection[zipfile.ZipInfo]) -> None:
        """Refuses these members unless they can all be unpacked within the limits."""
        for member in members:
            if member.compress_type not in _MAX_RATIO:
                raise self.part(member).error(
                    "is compressed by a method other than deflate, which is not supported."
                )
            if member.file_size > _MAX_RATIO[member.compress_type] * member.compress_size:
                raise self.part(member).error(
                    f"claims to unpack from {member.compress_size:,} to {member.file_size:,} "
                    "bytes, which is impossible."
                )
        # Members that overlap would get around the limit on expansion.
        self._source.require(sum(member.compress_size for member in members))
        limits.check_archive_size(self._source, sum(member.file_size for member in members))

    def part(self, member: zipfile.ZipInfo) -> Source:
        """What to blame for a fault in a member."""
        return Source(f"{member.filename} in {self._source.name}", member.file_size)

    @contextlib.contextmanager
    def open(self, member: zipfile.ZipInfo) -> Iterator[BinaryIO]:
        with _blaming(self.part(member), "cannot be unpacked"), self._zip.open(member) as stream:
            yield cast(BinaryIO, stream)

    def read(self, member: zipfile.ZipInfo, offset: int, count: int) -> bytearray:
        """Exactly `count` bytes of a member. Reading to its end tests its checksum."""
        with self.open(member) as stream:
            skipped = len(stream.read(offset))
            data = read_up_to(stream, count)
        Source(self.part(member).name, skipped + len(data)).require(offset + count)
        return data

    def lazy_bytes(self, member: zipfile.ZipInfo, offset: int, count: int) -> array:
        return deferred_bytes(lambda: self.read(member, offset, count), count)

    def mapped_bytes(self, member: zipfile.ZipInfo) -> array:
        """A whole member: if it is not compressed, where it lies and with no checksum tested."""
        if member.compress_type != zipfile.ZIP_STORED:
            return self.lazy_bytes(member, 0, member.file_size)
        header = self._source.read(max(member.header_offset, 0), _LOCAL_HEADER.size)
        if member.header_offset < 0 or len(header) < _LOCAL_HEADER.size or header[:4] != b"PK\3\4":
            raise self.part(member).error("is not where the archive's directory says.")
        start = member.header_offset + len(header) + sum(_LOCAL_HEADER.unpack(header)[1:])
        self._source.require(start + member.file_size)
        return self._source.lazy_bytes(start, member.file_size)


@contextlib.contextmanager
def _blaming(source: Source, problem: str) -> Iterator[None]:
    try:
        yield
    except FileFormatError:
        raise
    except (*_ERRORS, ValueError, RuntimeError) as error:
        raise source.error(f"{problem} ({str(error) or 'it ends early':.100}).") from None
