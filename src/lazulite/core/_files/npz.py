"""NumPy's format for several arrays: a zip archive of npy files."""

import contextlib
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from typing import BinaryIO, cast

from lazulite._native import array
from lazulite.core._files import npy, tensors
from lazulite.core._files.errors import FileFormatError
from lazulite.core._files.source import Source, deferred_bytes, read_up_to

__all__ = ["read", "write"]

# No valid deflate stream expands by more.
_MAX_EXPANSION = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}


@contextlib.contextmanager
def _zip_errors(source: Source, problem: str) -> Iterator[None]:
    try:
        yield
    except FileFormatError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, RuntimeError) as error:
        raise source.error(f"{problem} ({str(error) or 'it ends early'}).") from None


def read(source: Source) -> dict[str, array]:
    """Reads the headers. Each array is unpacked, and its checksum tested, when it is evaluated."""
    with _zip_errors(source, "is not an npz archive, or not a whole one"):
        archive = zipfile.ZipFile(source.reader())
    # Archivers leave files of their own, and macOS gives those the names of the real ones.
    members = [
        member
        for member in archive.infolist()
        if member.filename.endswith(".npy") and not member.filename.startswith("__MACOSX/")
    ]
    if archive.infolist() and not members:
        raise source.error("is a zip archive with no npy file in it.")
    tensors.check_tensor_count(source, len(members))
    # Members that overlap would get around the limit on expansion.
    source.require(sum(member.compress_size for member in members))
    return {
        member.filename.removesuffix(".npy"): _read_member(source, archive, member)
        for member in members
    }


def _read_member(source: Source, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> array:
    part = Source(f"{member.filename} in {source.name}", member.file_size)
    if member.compress_type not in _MAX_EXPANSION:
        raise part.error("is compressed by a method other than deflate, which is not supported.")
    if member.file_size > _MAX_EXPANSION[member.compress_type] * member.compress_size:
        raise part.error(
            f"claims to unpack from {member.compress_size:,} to {member.file_size:,} bytes, "
            "which is impossible."
        )
    with _zip_errors(part, "cannot be unpacked"), archive.open(member) as stream:
        header = npy.read_header(part, stream.read)
    part.require(header.size + header.data_size)

    def unpack() -> bytearray:
        with _zip_errors(part, "cannot be unpacked"), archive.open(member) as stream:
            stream.read(header.size)
            data = read_up_to(cast(BinaryIO, stream), header.data_size)
        Source(part.name, header.size + len(data)).require(header.size + header.data_size)
        return data

    return header.decode(deferred_bytes(unpack, header.data_size))


def write(file: BinaryIO, arrays: Mapping[str, array], compressed: bool) -> None:
    method = zipfile.ZIP_DEFLATED if compressed else zipfile.ZIP_STORED
    with zipfile.ZipFile(file, "w", method) as archive:
        for name, a in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write(cast(BinaryIO, member), a)
