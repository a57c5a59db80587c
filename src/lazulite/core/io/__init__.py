"""Loading and saving arrays. Each format has a module of its own, imported on first use."""

import contextlib
import importlib
import io
import os
from collections.abc import Mapping
from typing import Any, BinaryIO, TypeAlias

from lazulite import _native
from lazulite._native import array
from lazulite.core.io.tensors import check_named_arrays
from lazulite.core.kit.op import StreamOrDevice, op
from lazulite.files.atomic import atomic_write
from lazulite.files.source import Snapshot, open_source, read_up_to

__all__ = [
    "load",
    "load_blocks",
    "save",
    "save_gguf",
    "save_safetensors",
    "savez",
    "savez_compressed",
]

File: TypeAlias = str | os.PathLike[str] | BinaryIO

_FORMATS = ("npy", "npz", "safetensors", "gguf")


@op
def load(
    file: File,
    /,
    format: str | None = None,
    return_metadata: bool = False,
    *,
    stream: StreamOrDevice = None,
) -> Any:
    """Load an array from an npy file, or a dict of arrays from npz, safetensors or GGUF.

    `format` defaults to the file's extension. With `return_metadata`, safetensors and GGUF give
    `(arrays, metadata)`. The arrays are lazy, and nothing in a file is ever executed. A quantized
    GGUF tensor gives "NAME.weight", "NAME.scales" and "NAME.biases" in groups of 32, or else, if
    its type has no such layout, its values in float32. `load_blocks` gives it as it is stored.

    Safetensors and GGUF files of 16 MiB or more are mapped, not copied. Such a file may be
    replaced or deleted. If it is overwritten in place, using its arrays raises a `RuntimeError`.
    """
    if isinstance(file, str | os.PathLike):
        name = os.fspath(file)
        format = _choose_format(name, format, None, return_metadata)
        source = open_source(name, mapped=format in ("safetensors", "gguf"))
    else:
        _check_stream("load", file, "read")
        name = _stream_name(file)
        format = _choose_format(name, format, file, return_metadata)
        if format == "npy":
            from lazulite.core.io import npy

            return npy.read_stream(name, file)
        source = Snapshot(name, read_up_to(file))

    contents = importlib.import_module(f"{__name__}.{format}").read(source)
    if format in ("npy", "npz"):
        return contents
    arrays, metadata = contents
    return (arrays, metadata) if return_metadata else arrays


def load_blocks(file: File, /) -> tuple[dict[str, array], dict[str, str]]:
    """Load the tensors of a GGUF file as they are stored, and the type of each quantized one.

    Such a tensor is uint8, with the blocks of each row along its last axis. Its type, such as
    "Q4_K", is the `mode` for `quantized_matmul`, `gather_qmm` and `dequantize`. A large file is
    mapped, as in `load`.
    """
    from lazulite.core.io import gguf

    if isinstance(file, str | os.PathLike):
        return gguf.read_blocks(open_source(os.fspath(file), mapped=True))
    _check_stream("load_blocks", file, "read")
    return gguf.read_blocks(Snapshot(_stream_name(file), read_up_to(file)))


def _stream_name(file: BinaryIO) -> str:
    label = getattr(file, "name", None)
    return os.fspath(label) if isinstance(label, str | os.PathLike) else "The file object"


def _choose_format(
    name: str, format: str | None, file: BinaryIO | None, return_metadata: bool
) -> str:
    if format is None:
        format = os.path.splitext(name)[1][1:].lower()
        if format not in _FORMATS and file is not None:
            format = _guess_format(file)
        if format not in _FORMATS:
            raise ValueError(
                f"[load] {name} has no known extension. Pass format= one of {', '.join(_FORMATS)}."
            )
    elif format not in _FORMATS:
        raise ValueError(f"[load] The format must be one of {', '.join(_FORMATS)}, got {format!r}.")
    if return_metadata and format in ("npy", "npz"):
        raise ValueError(f"[load] {format} files have no metadata. Leave out return_metadata.")
    return format


def _guess_format(file: BinaryIO) -> str | None:
    from lazulite.core.io import gguf, npy

    if not (hasattr(file, "seekable") and file.seekable()):
        return None
    position = file.tell()
    opening = file.read(9)
    file.seek(position)
    for magic, format in ((npy.MAGIC, "npy"), (gguf.MAGIC, "gguf")):
        if opening.startswith(magic):
            return format
    if opening.startswith((b"PK\3\4", b"PK\5\6")):
        return "npz"
    return "safetensors" if opening[8:] == b"{" else None


def _check_stream(caller: str, file: object, method: str) -> None:
    if isinstance(file, io.TextIOBase) or not hasattr(file, method):
        raise ValueError(
            f"[{caller}] Expected a path or a file opened in binary mode, "
            f"got {type(file).__name__}."
        )


def _destination(
    caller: str, file: File, extension: str, arrays: object
) -> contextlib.AbstractContextManager[BinaryIO]:
    """Where to write. `arrays` are computed first, so that their failure touches no file."""
    if not isinstance(file, str | os.PathLike):
        _check_stream(caller, file, "write")
        _native.eval(arrays)
        return contextlib.nullcontext(file)
    _native.eval(arrays)
    path = os.fspath(file)
    return atomic_write(path if path.lower().endswith(extension) else path + extension)


def _check_metadata(caller: str, metadata: object) -> None:
    if metadata is not None and not isinstance(metadata, Mapping):
        raise TypeError(f"[{caller}] Expected a dict of metadata, got {type(metadata).__name__}.")


def save(file: File, arr: array) -> None:
    """Save one array in NumPy's npy format. A path gains ".npy" if it lacks it."""
    from lazulite.core.io import npy

    if not isinstance(arr, array):
        raise TypeError(f"[save] Expected an array, got {type(arr).__name__}.")
    with _destination("save", file, ".npy", arr) as output:
        npy.write(output, arr)


def savez(file: File, *args: array, **kwargs: array) -> None:
    """Save arrays in NumPy's npz format, under their keywords or as "arr_0", "arr_1" and so on.

    A path gains ".npz" if it lacks it.
    """
    _save_archive("savez", file, args, kwargs, compressed=False)


def savez_compressed(file: File, *args: array, **kwargs: array) -> None:
    """Like `savez`, with each array compressed."""
    _save_archive("savez_compressed", file, args, kwargs, compressed=True)


def _save_archive(
    caller: str, file: File, unnamed: tuple[array, ...], named: dict[str, array], compressed: bool
) -> None:
    from lazulite.core.io import npz

    arrays = {f"arr_{index}": a for index, a in enumerate(unnamed)}
    if taken := arrays.keys() & named.keys():
        raise ValueError(f"[{caller}] The name {min(taken)} is taken by a positional array.")
    arrays |= named
    check_named_arrays(caller, arrays)
    with _destination(caller, file, ".npz", arrays) as output:
        npz.write(output, arrays, compressed)


def save_safetensors(
    file: File, arrays: Mapping[str, array], metadata: Mapping[str, str] | None = None
) -> None:
    """Save named arrays, and metadata of strings. A path gains ".safetensors" if it lacks it."""
    from lazulite.core.io import safetensors

    check_named_arrays("save_safetensors", arrays)
    _check_metadata("save_safetensors", metadata)
    header = safetensors.make_header(arrays, metadata)
    with _destination("save_safetensors", file, ".safetensors", list(arrays.values())) as output:
        safetensors.write(output, header, arrays)


def save_gguf(
    file: File,
    arrays: Mapping[str, array],
    metadata: Mapping[str, array | str | list[str]] | None = None,
) -> None:
    """Save named arrays of real floats or signed integers. A path gains ".gguf" if it lacks it.

    A metadata value is a string, a list of strings, or an array with at most one axis.
    """
    from lazulite.core.io import gguf

    check_named_arrays("save_gguf", arrays)
    _check_metadata("save_gguf", metadata)
    header = gguf.make_header(arrays, metadata or {})
    with _destination("save_gguf", file, ".gguf", list(arrays.values())) as output:
        gguf.write(output, header, arrays, metadata or {})
