"""NumPy's format for one array: a Python literal that describes it, and its bytes."""

import ast
import math
from collections.abc import Callable
from typing import BinaryIO, NamedTuple

from lazulite import _native
from lazulite._native import array
from lazulite.core.io import tensors
from lazulite.files import limits
from lazulite.files.source import Snapshot, Source, read_up_to

__all__ = ["MAGIC", "Header", "read", "read_header", "read_stream", "write"]

MAGIC = b"\x93NUMPY"

_DTYPES = {
    "b1": _native.bool_,
    "u1": _native.uint8,
    "u2": _native.uint16,
    "u4": _native.uint32,
    "u8": _native.uint64,
    "i1": _native.int8,
    "i2": _native.int16,
    "i4": _native.int32,
    "i8": _native.int64,
    "f2": _native.float16,
    "V2": _native.bfloat16,  # NumPy has none; MLX and ml_dtypes write two opaque bytes.
    "f4": _native.float32,
    "f8": _native.float64,
    "c8": _native.complex64,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_COMPLEX128 = "c16"
_MAX_HEADER = 10_000
_ALIGNMENT = 64


class Header(NamedTuple):
    size: int
    code: str
    big_endian: bool
    fortran_order: bool
    shape: tuple[int, ...]

    @property
    def data_size(self) -> int:
        return math.prod(self.shape) * int(self.code[1:])

    def decode(self, data: array) -> array:
        shape = self.shape[::-1] if self.fortran_order else self.shape
        if self.code == _COMPLEX128:
            parts = tensors.decode(data, _native.float64, [data.size // 8], self.big_endian)
            a = _native.view(parts.astype(_native.float32), _native.complex64).reshape(shape)
        else:
            a = tensors.decode(data, _DTYPES[self.code], shape, self.big_endian)
        return a.T if self.fortran_order else a


def read_header(source: Source, take: Callable[[int], bytes | bytearray]) -> Header:
    """Parses the header that `take(count)` yields piece by piece. `source` is named in errors."""
    opening = take(8)
    if len(opening) < 8 or not opening.startswith(MAGIC):
        raise source.error("is not an npy file." if opening else "is empty.")
    if opening[6] not in (1, 2, 3):
        raise source.error(f"has npy version {opening[6]}, and only 1 to 3 are supported.")
    width = 2 if opening[6] == 1 else 4
    length = int.from_bytes(take(width), "little")
    if length > _MAX_HEADER:
        raise source.error(f"has a header of {length:,} bytes, and the limit is {_MAX_HEADER:,}.")
    try:
        # Python 2 wrote sizes as 3L.
        fields = ast.literal_eval(take(length).decode("latin-1").replace("L", ""))
        descr, fortran_order, shape = fields["descr"], fields["fortran_order"], fields["shape"]
    except (ValueError, TypeError, KeyError, SyntaxError, RecursionError, MemoryError):
        raise source.error("has a damaged or incomplete header.") from None

    code = descr.lstrip("<>|=") if isinstance(descr, str) else ""
    if code == "O":
        raise source.error("holds pickled Python objects, which are never loaded.")
    if code not in _DTYPES and code != _COMPLEX128:
        raise source.error(f"holds the NumPy type {descr!r:.80}, which no dtype can represent.")
    shape = limits.checked_shape(source, "its array", shape)
    return Header(8 + width + length, code, descr[0] == ">", bool(fortran_order), shape)


def read(source: Source) -> array:
    header = read_header(source, source.reader().read)
    source.require(header.size + header.data_size)
    return header.decode(source.lazy_bytes(header.size, header.data_size))


def read_stream(name: str, stream: BinaryIO) -> array:
    """Reads one array and no further, so that a stream can hold several in a row."""
    header = read_header(Source(name, 0), lambda count: read_up_to(stream, count))
    data = read_up_to(stream, header.data_size)
    Source(name, header.size + len(data)).require(header.size + header.data_size)
    return header.decode(Snapshot(name, data).lazy_bytes(0, len(data)))


def write(file: BinaryIO, a: array) -> None:
    descr = ("|" if a.itemsize == 1 else "<") + _CODES[a.dtype]
    text = repr({"descr": descr, "fortran_order": False, "shape": a.shape}).encode()
    text += b" " * (-(len(MAGIC) + 4 + len(text) + 1) % _ALIGNMENT) + b"\n"
    file.write(MAGIC + b"\x01\x00" + len(text).to_bytes(2, "little") + text)
    file.write(tensors.encode(a))
