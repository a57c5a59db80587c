"""llama.cpp's format: typed metadata, a table of tensors, and their aligned bytes.

The header is parsed here because the gguf package makes NumPy objects for each string of a
vocabulary, which takes seconds. That package describes the types that we refuse.
"""

import math
import os
import struct
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple, Self

from lazulite import _native
from lazulite._native import Dtype, array
from lazulite.core.io import blocks, tensors
from lazulite.core.io.quantized import Blocks
from lazulite.core.ops.block_types import BLOCK_TYPES, BLOCK_TYPES_BY_CODE
from lazulite.files import limits
from lazulite.files.errors import FileFormatError
from lazulite.files.source import Source, open_source

__all__ = [
    "DENSE_CODES",
    "MAGIC",
    "GGUFFile",
    "GGUFTensor",
    "Stored",
    "make_header",
    "pack_header",
    "read",
    "read_blocks",
    "write",
    "write_tensor",
]

MAGIC = b"GGUF"

_DENSE_TYPES = {
    0: ("F32", _native.float32),
    1: ("F16", _native.float16),
    24: ("I8", _native.int8),
    25: ("I16", _native.int16),
    26: ("I32", _native.int32),
    27: ("I64", _native.int64),
    28: ("F64", _native.float64),
    30: ("BF16", _native.bfloat16),
}
DENSE_CODES = {dtype: code for code, (_, dtype) in _DENSE_TYPES.items()}

# The types of metadata, with their `struct` letters.
_NUMBER_TYPES = {
    0: ("B", _native.uint8),
    1: ("b", _native.int8),
    2: ("H", _native.uint16),
    3: ("h", _native.int16),
    4: ("I", _native.uint32),
    5: ("i", _native.int32),
    6: ("f", _native.float32),
    7: ("?", _native.bool_),
    10: ("Q", _native.uint64),
    11: ("q", _native.int64),
    12: ("d", _native.float64),
}
_NUMBER_CODES = {dtype: code for code, (_, dtype) in _NUMBER_TYPES.items()}
_STRING, _LIST = 8, 9

_ALIGNMENT_KEY = "general.alignment"
_DEFAULT_ALIGNMENT = 32
_MAX_ALIGNMENT = 2**20
_MAX_VALUES = 10_000_000
_MAX_LISTS = 1_000_000
_MAX_NESTING = 8


class GGUFTensor(NamedTuple):
    """A tensor as it is stored. `shape` is row-major, and `data` holds its bytes, lazily."""

    name: str
    type_code: int
    type_name: str
    shape: tuple[int, ...]
    data: array
    big_endian: bool
    source: Source

    @property
    def is_quantized(self) -> bool:
        return self.type_code not in _DENSE_TYPES

    def dense(self) -> array:
        """The values, lazily: in float32 if they are quantized, or else as they are stored."""
        if self.is_quantized:
            return self.blocks().dense()
        stored = _DENSE_TYPES[self.type_code][1]
        return tensors.decode(self.data, stored, self.shape, self.big_endian)

    def blocks(self) -> Blocks:
        """A quantized tensor as it is stored."""
        if (kind := BLOCK_TYPES_BY_CODE.get(self.type_code)) is None:
            raise self.source.error(
                f"stores {self.name!r} as {self.type_name}, which is not supported. "
                f"The quantized types that are: {', '.join(BLOCK_TYPES)}."
            )
        width = self.shape[-1] // kind.group_size * kind.size
        return Blocks(self.data.reshape(*self.shape[:-1], width), kind)


class _Parser:
    """Reads a header from front to back, fetching more of the file as it goes."""

    def __init__(self, source: Source, order: str) -> None:
        self._source = source
        self._order = order
        self._bytes = b""
        self._values_left, self._lists_left = _MAX_VALUES, _MAX_LISTS
        self.position = 0

    def _fetch(self, end: int) -> bytes:
        limits.check_header_size(self._source, end)
        self._source.require(end)
        self._bytes = bytes(self._source.read(0, min(max(2 * end, 2**21), limits.MAX_HEADER)))
        return self._bytes

    def _advance(self, count: int) -> int:
        start = self.position
        self.position += count
        if self.position > len(self._bytes):
            self._fetch(self.position)
        return start

    def numbers(self, letter: str, count: int) -> tuple[Any, ...]:
        start = self._advance(count * struct.calcsize(self._order + letter))
        return struct.unpack_from(f"{self._order}{count}{letter}", self._bytes, start)

    def integer(self, letter: str) -> int:
        return int(self.numbers(letter, 1)[0])

    def strings(self, count: int) -> list[str]:
        # A vocabulary passes through this loop, so it makes no calls that it can do without.
        unpack_length = struct.Struct(self._order + "Q").unpack_from
        result, end = [], self.position
        data, size = self._bytes, len(self._bytes)
        for _ in range(count):
            start = end + 8
            if start > size:
                size = len(data := self._fetch(start))
            end = start + unpack_length(data, end)[0]
            if end > size:
                size = len(data := self._fetch(end))
            # Some vocabularies hold fragments of UTF-8, which must survive a round trip.
            result.append(data[start:end].decode("utf-8", "surrogateescape"))
        self.position = end
        return result

    def count(self, code: int) -> int:
        """Reads how many values of a type follow. A key costs as much time as a list."""
        count = self.integer("Q")
        self._values_left -= count
        self._lists_left -= count if code == _LIST else 0
        if self._values_left < 0:
            raise self._source.error(f"has more metadata than the limit of {_MAX_VALUES:,} values.")
        if self._lists_left < 0:
            raise self._source.error(f"has more than the limit of {_MAX_LISTS:,} keys and lists.")
        return count

    def value(self, code: int, depth: int = 0) -> tuple[Any, Dtype | None]:
        """A value, and its dtype if it is a number or a list of numbers."""
        if code != _LIST:
            values, dtype = self._values(code, 1, depth)
            return values[0], dtype
        if depth == _MAX_NESTING:
            raise self._source.error(f"nests metadata deeper than the limit of {_MAX_NESTING}.")
        code = self.integer("I")
        return self._values(code, self.count(code), depth + 1)

    def _values(self, code: int, count: int, depth: int) -> tuple[list[Any], Dtype | None]:
        if code == _STRING:
            return self.strings(count), None
        if code == _LIST:
            return [self.value(code, depth)[0] for _ in range(count)], None
        if code not in _NUMBER_TYPES:
            raise self._source.error(f"has metadata of the unknown type {code}.")
        letter, dtype = _NUMBER_TYPES[code]
        return list(self.numbers(letter, count)), dtype


class GGUFFile:
    """The header of a GGUF file, and its tensors' bytes.

    `metadata` holds plain Python values, and `metadata_dtypes` the stored type of those that are
    numbers or lists of numbers.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self.metadata: dict[str, Any] = {}
        self.metadata_dtypes: dict[str, Dtype] = {}
        self.tensors: dict[str, GGUFTensor] = {}

        opening = source.read(0, 8)
        if not opening.startswith(MAGIC):
            raise source.error("is not a GGUF file." if opening else "is empty.")
        big_endian = opening[4:6] == b"\0\0"
        parser = _Parser(source, ">" if big_endian else "<")
        _, version = parser.numbers("I", 2)
        if version not in (2, 3):
            raise source.error(f"has GGUF version {version}, and only 2 and 3 are supported.")
        tensor_count = parser.integer("Q")
        limits.check_tensor_count(source, tensor_count)

        for _ in range(parser.count(_LIST)):
            (key,) = parser.strings(1)
            self.metadata[key], dtype = parser.value(parser.integer("I"))
            if dtype is not None:
                self.metadata_dtypes[key] = dtype
        alignment = self.metadata.get(_ALIGNMENT_KEY, _DEFAULT_ALIGNMENT)
        if not _is_alignment(alignment):
            raise source.error(f"has the invalid alignment {alignment!r:.40}.")

        entries = [_read_entry(source, parser, big_endian) for _ in range(tensor_count)]
        start = parser.position + -parser.position % alignment
        source.require(max((start + e.offset + e.size for e in entries if e.size), default=0))
        limits.check_sharing(source, source.size, sum(entry.size for entry in entries))
        for name, code, type_name, shape, offset, size in entries:
            if name in self.tensors:
                raise source.error(f"has two tensors named {name!r}.")
            data = source.lazy_bytes(start + offset if size else 0, size)
            self.tensors[name] = GGUFTensor(name, code, type_name, shape, data, big_endian, source)

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        return cls(open_source(os.fspath(path), mapped=True))


def _is_alignment(value: object) -> bool:
    return type(value) is int and 0 < value <= _MAX_ALIGNMENT


class _Entry(NamedTuple):
    name: str
    type_code: int
    type_name: str
    shape: tuple[int, ...]
    offset: int
    size: int


def _read_entry(source: Source, parser: _Parser, big_endian: bool) -> _Entry:
    (name,) = parser.strings(1)
    rank = parser.integer("I")
    if rank > limits.MAX_RANK:
        raise source.error(f"gives {name!r} {rank:,} axes, and the limit is {limits.MAX_RANK}.")
    shape = limits.checked_shape(source, repr(name), parser.numbers("Q", rank)[::-1])
    code, offset = parser.integer("I"), parser.integer("Q")
    if code in _DENSE_TYPES:
        type_name, dtype = _DENSE_TYPES[code]
        return _Entry(name, code, type_name, shape, offset, math.prod(shape) * dtype.size)

    if code in BLOCK_TYPES_BY_CODE:
        type_name, _, block, block_bytes = BLOCK_TYPES_BY_CODE[code]
    else:
        import gguf

        try:
            kind = gguf.GGMLQuantizationType(code)
        except ValueError:
            raise source.error(f"stores {name!r} in the unknown type {code}.") from None
        type_name, (block, block_bytes) = kind.name, gguf.GGML_QUANT_SIZES[kind]
    if big_endian:
        raise source.error(f"stores {name!r} as big-endian {type_name}, which is not supported.")
    if not shape or shape[-1] % block:
        raise source.error(
            f"gives {name!r} the shape {shape}, but rows of {type_name} are blocks of {block}."
        )
    return _Entry(name, code, type_name, shape, offset, math.prod(shape) // block * block_bytes)


def read(source: Source) -> tuple[dict[str, array], dict[str, Any]]:
    """The lazy arrays, and the metadata with its numbers as arrays."""
    file = GGUFFile(source)
    arrays: dict[str, array] = {}
    for name, tensor in file.tensors.items():
        matrix = blocks.to_affine(tensor.blocks()) if tensor.is_quantized else None
        # MLX has no groups of 16.
        if matrix is not None and matrix.group_size == 32:
            arrays |= matrix.named_parts(name)
        else:
            arrays[name] = tensor.dense()
    numbers = {key: array(file.metadata[key], dtype) for key, dtype in file.metadata_dtypes.items()}
    return arrays, file.metadata | numbers


def read_blocks(source: Source) -> tuple[dict[str, array], dict[str, str]]:
    """The lazy arrays as they are stored, and the type of each that is quantized."""
    stored = GGUFFile(source).tensors
    arrays = {n: t.blocks().data if t.is_quantized else t.dense() for n, t in stored.items()}
    return arrays, {name: t.type_name for name, t in stored.items() if t.is_quantized}


def _pack_string(text: str) -> bytes:
    data = text.encode("utf-8", "surrogateescape")
    return struct.pack("<Q", len(data)) + data


def _pack_value(key: str, value: object) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", _STRING) + _pack_string(value)
    if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
        return struct.pack("<IIQ", _LIST, _STRING, len(value)) + b"".join(map(_pack_string, value))
    if not isinstance(value, array):
        raise FileFormatError(
            f"[save_gguf] The metadata {key!r} must be a string, a list of strings or an array, "
            f"got {value!r:.40}. Give numbers a type, as in mx.array(1, mx.uint32)."
        )
    if value.ndim > 1 or value.dtype not in _NUMBER_CODES:
        raise FileFormatError(
            f"[save_gguf] The metadata {key!r} is {value.dtype.name} of shape {value.shape}, but "
            "GGUF holds only scalars and lists of bool, integers, float32 and float64."
        )
    code = _NUMBER_CODES[value.dtype]
    prefix = struct.pack("<IIQ", _LIST, code, value.size) if value.ndim else struct.pack("<I", code)
    return prefix + tensors.encode(value)


def _alignment(metadata: Mapping[str, object]) -> int:
    value = metadata.get(_ALIGNMENT_KEY)
    if value is None:
        return _DEFAULT_ALIGNMENT
    if not isinstance(value, array) or value.ndim or not _is_alignment(value.item()):
        raise FileFormatError(
            f"[save_gguf] {_ALIGNMENT_KEY} must be an integer scalar array "
            f"from 1 to {_MAX_ALIGNMENT:,}, got {value!r:.40}."
        )
    return int(value)


class Stored(NamedTuple):
    """What the header says of a tensor. It takes `size` bytes."""

    name: str
    type_code: int
    shape: tuple[int, ...]
    size: int


def make_header(arrays: Mapping[str, array], metadata: Mapping[str, object]) -> bytes:
    """All that comes before the tensors. It needs only their shapes and dtypes."""
    for name, a in arrays.items():
        if a.dtype not in DENSE_CODES:
            raise FileFormatError(
                f"[save_gguf] {name!r} is {a.dtype.name}, but GGUF holds only signed integers "
                "and real floats. Cast it, or use save_safetensors."
            )
    table = [Stored(name, DENSE_CODES[a.dtype], a.shape, a.nbytes) for name, a in arrays.items()]
    return pack_header(table, metadata)


def pack_header(table: Sequence[Stored], metadata: Mapping[str, object]) -> bytes:
    """The header for tensors in this order. Their order and types do not change its length."""
    alignment = _alignment(metadata)
    header = bytearray(MAGIC + struct.pack("<IQQ", 3, len(table), len(metadata)))
    for key, value in metadata.items():
        if not isinstance(key, str):
            raise FileFormatError(f"[save_gguf] Metadata keys must be strings, got {key!r}.")
        header += _pack_string(key) + _pack_value(key, value)
    offset = 0
    for name, code, shape, size in table:
        header += _pack_string(name)
        header += struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], code, offset)
        offset += size + -size % alignment
    return bytes(header) + bytes(-len(header) % alignment)


def write_tensor(file: BinaryIO, a: array, alignment: int = _DEFAULT_ALIGNMENT) -> None:
    file.write(tensors.encode(a))
    file.write(bytes(-a.nbytes % alignment))


def write(
    file: BinaryIO, header: bytes, arrays: Mapping[str, array], metadata: Mapping[str, object]
) -> None:
    file.write(header)
    for a in arrays.values():
        write_tensor(file, a, _alignment(metadata))
