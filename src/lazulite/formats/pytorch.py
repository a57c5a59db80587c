"""Files from `torch.save`, read without PyTorch.

Such a file is a pickle, which is a program. Here it can name only what describes tensors and plain
containers, and each of those names stands for a harmless function of this module.
"""

import io
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import lazulite.core as mx
from lazulite.core._files import tensors
from lazulite.core._files.errors import FileFormatError
from lazulite.core._files.source import Source, deferred_bytes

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
_ZIP_HEADER = struct.Struct("<4s22xHH")


class _Storage(NamedTuple):
    key: str
    type_name: str
    length: int


class _Tensor(NamedTuple):
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    def __init__(self, source: Source, stream: Any) -> None:
        super().__init__(stream, encoding="utf-8")
        self._source = source
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        # A pickle can set attributes on what it is given, so the functions are made anew.
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "builtins" | "__builtin__", "set":
                return set
            case "torch", "Size":
                return tuple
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

    def persistent_load(self, pid: Any) -> _Storage:
        match pid:
            case ("storage", str(kind), str(key), _, int(length), *view) if (
                kind in _STORAGES and length >= 0 and not any(view)
            ):
                return self.storages.setdefault(key, _Storage(key, kind, length))
        raise pickle.UnpicklingError("it refers to something other than a tensor's storage")


def read_pytorch(source: Source) -> dict[str, mx.array]:
    """The named tensors in a file, which stay mapped from it."""
    opening = source.read(0, 32)
    if opening.startswith(b"version https://git-lfs"):
        raise source.error("is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    if not opening.startswith((b"PK", pickle.PROTO)):
        raise source.error("is not a PyTorch file." if opening else "is empty.")
    try:
        saved, storages = (_read_archive if opening.startswith(b"PK") else _read_legacy)(source)
        named = _state_dict(source, saved)
        return {name: _view(source, name, t, storages[t.storage.key]) for name, t in named.items()}
    except FileFormatError:
        raise
    except Exception as error:
        # A damaged pickle can fail in nearly any way.
        cause = str(error) or type(error).__name__
        raise source.error(
            f"is not a PyTorch file, or not a whole one ({cause:.100}). Download or copy it again."
        ) from None


def _read_archive(source: Source) -> tuple[Any, dict[str, mx.array]]:
    archive = zipfile.ZipFile(source.reader())
    # Everything lies in one folder, named after the file as it was first called.
    members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
    if "data.pkl" not in members:
        raise source.error("is a zip archive, but not one that PyTorch saved.")
    tensors.check_header_size(source, members["data.pkl"].file_size)
    unpickler = _Unpickler(source, io.BytesIO(archive.read(members["data.pkl"])))
    saved = unpickler.load()
    big_endian = "byteorder" in members and archive.open(members["byteorder"]).read(3) == b"big"

    def unpacker(member: zipfile.ZipInfo) -> Callable[[], bytes]:
        return lambda: archive.read(member)

    storages = {}
    for key, (_, type_name, length) in unpickler.storages.items():
        member, dtype = members[f"data/{key}"], _STORAGES[type_name]
        if member.file_size != length * dtype.size:
            raise ValueError(f"storage {key} has {member.file_size:,} bytes for {length:,} values")
        if member.compress_type == zipfile.ZIP_STORED:
            _, *skipped = _ZIP_HEADER.unpack(source.read(member.header_offset, _ZIP_HEADER.size))
            start = member.header_offset + _ZIP_HEADER.size + sum(skipped)
            storages[key] = tensors.load_tensor(source, start, dtype, [length], big_endian)
        else:
            data = deferred_bytes(unpacker(member), member.file_size)
            storages[key] = tensors.decode(data, dtype, [length], big_endian)
    return saved, storages


def _read_legacy(source: Source) -> tuple[Any, dict[str, mx.array]]:
    """The format from before PyTorch 1.6: five pickles, then each storage after its length."""
    stream = io.BytesIO(source.read(0, tensors.MAX_HEADER))
    if _Unpickler(source, stream).load() != _LEGACY_MAGIC:
        raise source.error("is a pickle, but not one that PyTorch saved.")
    for _ in ("version", "system"):
        _Unpickler(source, stream).load()
    unpickler = _Unpickler(source, stream)
    saved = unpickler.load()
    keys = _Unpickler(source, stream).load()

    storages, position = {}, stream.tell()
    for key in keys:
        _, type_name, length = unpickler.storages[key]
        storages[key] = tensors.load_tensor(source, position + 8, _STORAGES[type_name], [length])
        position += 8 + storages[key].nbytes
    return saved, storages


def _state_dict(source: Source, saved: Any) -> dict[str, _Tensor]:
    if isinstance(saved, dict):
        # Training scripts keep the weights beside the optimizer's state and their own notes.
        for values in (*map(saved.get, ("state_dict", "model_state_dict", "model")), saved):
            if isinstance(values, dict):
                named = {str(k): v for k, v in values.items() if isinstance(v, _Tensor)}
                if named:
                    tensors.check_tensor_count(source, len(named))
                    return named
    raise source.error("holds no dict of tensors. Save the model's state_dict().")


def _view(source: Source, name: str, tensor: _Tensor, storage: mx.array) -> mx.array:
    shape = tensors.checked_shape(source, repr(name), tensor.shape)
    steps = zip(shape, tensor.strides, strict=True)
    last = tensor.offset + sum((size - 1) * stride for size, stride in steps)
    if all(shape) and (min(tensor.offset, 0, *tensor.strides) < 0 or last >= storage.size):
        raise source.error(f"places {name!r} outside its storage.")
    return mx.as_strided(storage, shape, tensor.strides, tensor.offset)
