"""The safetensors format: a length, a JSON header, and the tensors' bytes."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any, BinaryIO

from lazulite import _native
from lazulite._native import array
from lazulite.core.io import tensors
from lazulite.files import limits
from lazulite.files.errors import FileFormatError, format_size
from lazulite.files.source import Source

__all__ = ["Writer", "make_header", "read", "write"]

_DTYPES = {
    "BOOL": _native.bool_,
    "U8": _native.uint8,
    "U16": _native.uint16,
    "U32": _native.uint32,
    "U64": _native.uint64,
    "I8": _native.int8,
    "I16": _native.int16,
    "I32": _native.int32,
    "I64": _native.int64,
    "F16": _native.float16,
    "BF16": _native.bfloat16,
    "F32": _native.float32,
    "F64": _native.float64,
    "C64": _native.complex64,
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
# There is no 8-bit floating dtype: as in MLX, ops that take fp8 take its bits.
_READABLE = {**_DTYPES, "F8_E4M3": _native.uint8, "F8_E8M0": _native.uint8}
_METADATA = "__metadata__"
_ALIGNMENT = 64


def read(source: Source) -> tuple[dict[str, array], dict[str, Any]]:
    """The lazy arrays and the metadata."""
    header, start = _read_header(source)
    metadata = header.pop(_METADATA, None) or {}
    if not isinstance(metadata, dict):
        raise source.error("has metadata that is not a JSON object.")
    if limits.nests_too_deeply(metadata):
        raise source.error(f"nests metadata deeper than the limit of {limits.MAX_NESTING}.")
    limits.check_tensor_count(source, len(header))

    entries = {name: _check_entry(source, name, entry) for name, entry in header.items()}
    reached, owner = 0, ""
    for name, (_, _, begin, end) in sorted(entries.items(), key=lambda item: item[1][2:]):
        if begin < min(reached, end):
            raise source.error(f"stores {owner!r} and {name!r} in the same bytes.")
        if end > reached:
            reached, owner = end, name
    source.require(start + reached)
    arrays = {
        name: tensors.load_tensor(source, start + begin, dtype, shape)
        for name, (dtype, shape, begin, _) in entries.items()
    }
    return arrays, metadata


def _read_header(source: Source) -> tuple[dict[str, Any], int]:
    """The header, and where the tensors begin."""
    opening = source.read(0, 32)
    if opening.startswith(b"version https://git-lfs"):
        raise source.error("is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    if not opening[8:].lstrip().startswith(b"{"):
        raise source.error("is not a safetensors file." if opening else "is empty.")
    size = int.from_bytes(opening[:8], "little")
    limits.check_header_size(source, size)
    source.require(8 + size)
    # Both counts come first, since parsing a header that is past them would take gigabytes.
    data = source.read(8, size)
    limits.check_tensor_count(source, data.count(b'"data_offsets"'))
    try:
        text = data.decode()
        if not (excess := limits.json_excess(text)):
            return json.loads(text), 8 + size
    except (ValueError, RecursionError) as error:
        raise source.error(f"has a header that is not valid JSON: {error!s:.100}.") from None
    raise source.error(f"has a header that {excess}.")


def _check_entry(
    source: Source, name: str, entry: object
) -> tuple[_native.Dtype, tuple[int, ...], int, int]:
    match entry:
        case {"dtype": str(type_name), "shape": shape, "data_offsets": [int(begin), int(end)]}:
            pass
        case _:
            raise source.error(f"lacks a dtype, a shape or two data offsets for {name!r}.")
    if type_name not in _READABLE:
        raise source.error(f"stores {name!r} as {type_name:.20}, which is not supported.")
    dtype, shape = _READABLE[type_name], limits.checked_shape(source, repr(name), shape)
    count = math.prod(shape) * dtype.size
    if not 0 <= begin < 2**63 or end - begin != count:
        raise source.error(
            f"stores {name!r} in bytes {begin} to {end}, "
            f"but {type_name} values of shape {shape} take {count} bytes."
        )
    return dtype, shape, begin, end


def _storage_order(arrays: Mapping[str, array]) -> list[str]:
    # The format allows no padding, so only this order keeps every tensor aligned.
    return sorted(arrays, key=lambda name: -arrays[name].itemsize)


def make_header(arrays: Mapping[str, array], metadata: Mapping[str, str] | None) -> bytes:
    """All that comes before the tensors. It needs only their shapes and dtypes."""
    if _METADATA in arrays:
        raise FileFormatError(f"[save_safetensors] The name {_METADATA!r} is reserved.")
    for key, value in (metadata or {}).items():
        if not isinstance(key, str) or not isinstance(value, str):
            raise FileFormatError(
                f"[save_safetensors] Metadata must map strings to strings, "
                f"got {key!r}: {value!r:.80}."
            )
    spans, offset = {}, 0
    for name in _storage_order(arrays):
        spans[name] = [offset, offset + arrays[name].nbytes]
        offset += arrays[name].nbytes
    header: dict[str, object] = {_METADATA: dict(metadata)} if metadata else {}
    for name, a in arrays.items():
        header[name] = {"dtype": _NAMES[a.dtype], "shape": a.shape, "data_offsets": spans[name]}
    text = _compact(header)
    text += b" " * (-(8 + len(text)) % _ALIGNMENT)
    if len(text) > limits.MAX_HEADER:
        raise FileFormatError(
            f"[save_safetensors] The names and metadata take {format_size(len(text))}, "
            f"and the limit is {format_size(limits.MAX_HEADER)}."
        )
    return len(text).to_bytes(8, "little") + text


def write(file: BinaryIO, header: bytes, arrays: Mapping[str, array]) -> None:
    file.write(header)
    for name in _storage_order(arrays):
        file.write(tensors.encode(arrays[name]))


class Writer:
    """Writes arrays as they come, so that none need wait in memory, and the header last."""

    def __init__(self, file: BinaryIO, names: Iterable[str], metadata: Mapping[str, str]) -> None:
        """`names` includes all that may come, for arrays of at most two axes."""
        self.size = 0
        self._file = file
        self._header: dict[str, object] = {_METADATA: dict(metadata)}
        widest = {"dtype": "BF16", "shape": [2**32] * 2, "data_offsets": [2**40] * 2}
        room = len(_compact(self._header | dict.fromkeys(names, widest)))
        self._room = room + -(8 + room) % _ALIGNMENT
        file.seek(8 + self._room)

    def add(self, name: str, a: array) -> None:
        span = [self.size, self.size + a.nbytes]
        self._header[name] = {"dtype": _NAMES[a.dtype], "shape": a.shape, "data_offsets": span}
        self._file.write(tensors.encode(a))
        self.size += a.nbytes

    def finish(self) -> None:
        text = _compact(self._header).ljust(self._room)
        assert len(text) == self._room
        self._file.seek(0)
        self._file.write(len(text).to_bytes(8, "little") + text)


def _compact(header: Mapping[str, object]) -> bytes:
    return json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
