"""NumPy's format for several arrays: a zip archive of npy files."""

import zipfile
from collections.abc import Mapping
from typing import BinaryIO, cast

from lazulite._native import array
from lazulite.core.io import npy
from lazulite.files.source import Source
from lazulite.files.zips import Archive

__all__ = ["read", "write"]


def read(source: Source) -> dict[str, array]:
    """Reads the headers. Each array is unpacked, and its checksum tested, when it is evaluated."""
    archive = Archive(source, "an npz archive")
    # Archivers leave files of their own, and macOS gives those the names of the real ones.
    members = [
        member
        for member in archive.members
        if member.filename.endswith(".npy") and not member.filename.startswith("__MACOSX/")
    ]
    if archive.members and not members:
        raise source.error("is a zip archive with no npy file in it.")
    archive.check(members)
    return {
        member.filename.removesuffix(".npy"): _read_member(archive, member) for member in members
    }


def _read_member(archive: Archive, member: zipfile.ZipInfo) -> array:
    part = archive.part(member)
    with archive.open(member) as stream:
        header = npy.read_header(part, stream.read)
    part.require(header.size + header.data_size)
    return header.decode(archive.lazy_bytes(member, header.size, header.data_size))


def write(file: BinaryIO, arrays: Mapping[str, array], compressed: bool) -> None:
    method = zipfile.ZIP_DEFLATED if compressed else zipfile.ZIP_STORED
    with zipfile.ZipFile(file, "w", method) as archive:
        for name, a in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write(cast(BinaryIO, member), a)
