"""Files from `torch.save`, read without PyTorch.

Such a file is a pickle, which is a program. Here it is read as data, and can name only what
describes tensors and plain containers.
"""

import io
import math
from typing import Any, NamedTuple

import lazulite.core as mx
from lazulite.core.io import tensors
from lazulite.files import limits
from lazulite.files.errors import FileFormatError
from lazulite.files.source import Source
from lazulite.files.zips import Archive
from lazulite.formats.pickles import LONGEST_KEY, Unpickler, plain_entries

_STORAGES = {
    "BFloat16Storage": mx.bfloat16,
    "HalfStorage": mx.float16,
    "FloatStorage": mx.float32,
    "DoubleStorage": mx.float64,
    "BoolStorage": mx.bool_,
    "ByteStorage": mx.uint8,
    "CharStorage": mx.int8,
    "ShortStorage": mx.int16,
    "IntStorage": mx.int32,
    "LongStorage": mx.int64,
}
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_PICKLE_MAGIC = b"\x80"


class _Storage(NamedTuple):
    key: str
    type_name: str
    length: int


class _Tensor(NamedTuple):
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Reader:
    """Reads a file's pickles, and collects the storages that they refer to."""

    def __init__(self, source: Source, contents: bytes | bytearray) -> None:
        self._source = source
        self.stream = io.BytesIO(contents)
        self.storages: dict[str, _Storage] = {}

    def load(self) -> Any:
        return Unpickler(self._source, self._find, self._storage).load(self.stream)

    def _find(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return _ordered_dict
            case ("builtins" | "__builtin__", "set") | ("torch", "Size"):
                return lambda items=(): items
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda *fields: _Tensor(*fields[:4])
            case "torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return lambda tensor, *_: tensor
            case "torch" | "torch.cuda", _ if name in _STORAGES:
                return name
        raise self._source.error(
            f"holds a {module:.40}.{name:.40}, and only tensors of the usual types and plain "
            "containers are loaded. Save the model's state_dict() alone."
        )

    def _storage(self, reference: Any) -> _Storage:
        if isinstance(reference, tuple) and not any(reference[5:6]):
            match reference[:5]:
                case "storage", str(kind), str(key), _, int(length) if (
                    kind in _STORAGES and len(key) <= LONGEST_KEY and 0 <= length < 2**63
                ):
                    return self.storages.setdefault(key, _Storage(key, kind, length))
        raise ValueError("it refers to something other than a tensor's storage")


def _ordered_dict(pairs: list[Any] | None = None) -> dict[str, Any]:
    """Python 2 passes the items, which are then used up so that no list is walked twice."""
    values = plain_entries(pairs or ())
    list.clear(pairs or [])
    return values


def read_pytorch(source: Source) -> dict[str, mx.array]:
    """The named tensors in a file, which stay mapped from it."""
    opening = source.read(0, 32)
    if opening.startswith(b"version https://git-lfs"):
        raise source.error("is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    if not opening.startswith((b"PK", _PICKLE_MAGIC)):
        raise source.error("is not a PyTorch file." if opening else "is empty.")
    try:
        saved, storages = (_read_archive if opening.startswith(b"PK") else _read_legacy)(source)
        named = _state_dict(source, saved)
        views = {name: _view(source, name, tensor, storages) for name, tensor in named.items()}
    except FileFormatError:
        raise
    except (ValueError, LookupError, TypeError, Warning) as error:
        cause = str(error) if isinstance(error, ValueError) else "its pickle is damaged"
        raise source.error(
            f"is not a PyTorch file, or not a whole one ({cause:.100}). Download or copy it again."
        ) from None
    stored, described = (sum(a.nbytes for a in arrays.values()) for arrays in (storages, views))
    limits.check_sharing(source, stored, described)
    return views


def _read_archive(source: Source) -> tuple[Any, dict[str, mx.array]]:
    archive = Archive(source, "a PyTorch file")
    # Everything lies in one folder, named after the file as it was first called.
    members = {member.filename.partition("/")[2]: member for member in archive.members}
    if "data.pkl" not in members:
        raise source.error("is a zip archive, but not one that PyTorch saved.")
    limits.check_header_size(source, members["data.pkl"].file_size)
    archive.check(members.values())
    reader = _Reader(source, archive.read(members["data.pkl"], 0, members["data.pkl"].file_size))
    saved = reader.load()
    big_endian = "byteorder" in members and archive.read(members["byteorder"], 0, 3) == b"big"

    storages = {}
    for key, (_, type_name, length) in reader.storages.items():
        member, dtype = members.get(f"data/{key}"), _STORAGES[type_name]
        if member is None or member.file_size != length * dtype.size:
            raise ValueError(f"it lacks the {length:,} values of storage {key:.40}")
        storages[key] = tensors.decode(archive.mapped_bytes(member), dtype, [length], big_endian)
    return saved, storages


def _read_legacy(source: Source) -> tuple[Any, dict[str, mx.array]]:
    """The format from before PyTorch 1.6: five pickles, then each storage after its length."""
    reader = _Reader(source, source.read(0, limits.MAX_HEADER))
    if reader.load() != _LEGACY_MAGIC:
        raise source.error("is a pickle, but not one that PyTorch saved.")
    _version, _system, saved, keys = (reader.load() for _ in range(4))

    storages, position = {}, reader.stream.tell()
    for key in keys:
        if not isinstance(key, str) or key not in reader.storages:
            raise ValueError("it holds a storage that no tensor uses")
        _, type_name, length = reader.storages[key]
        storages[key] = tensors.load_tensor(source, position + 8, _STORAGES[type_name], [length])
        position += 8 + storages[key].nbytes
    return saved, storages


def _state_dict(source: Source, saved: Any) -> dict[str, _Tensor]:
    if isinstance(saved, dict):
        # Training scripts keep the weights beside the optimizer's state and their own notes.
        for values in (*map(saved.get, ("state_dict", "model_state_dict", "model")), saved):
            if isinstance(values, dict):
                named = {k: v for k, v in values.items() if isinstance(v, _Tensor)}
                if named:
                    limits.check_tensor_count(source, len(named))
                    return named
    raise source.error("holds no dict of tensors. Save the model's state_dict().")


def _view(source: Source, name: str, tensor: _Tensor, storages: dict[str, mx.array]) -> mx.array:
    label = f"{name[:200]!r}"
    shape = limits.checked_shape(source, label, tensor.shape)
    if not isinstance(tensor.storage, _Storage) or tensor.storage.key not in storages:
        raise source.error(f"has no storage for {label}.")
    storage = storages[tensor.storage.key]
    if not math.prod(shape):
        return mx.zeros(shape, storage.dtype)
    if len(tensor.strides) != len(shape) or not all(
        type(n) is int and 0 <= n < 2**56 for n in (tensor.offset, *tensor.strides)
    ):
        raise source.error(f"gives {label} an offset or strides that no tensor can have.")
    steps = zip(shape, tensor.strides, strict=True)
    if tensor.offset + sum((size - 1) * stride for size, stride in steps) >= storage.size:
        raise source.error(f"places {label} outside its storage.")
    return mx.as_strided(storage, shape, tensor.strides, tensor.offset)
