"""Between arrays and their bytes."""

import math
from collections.abc import Mapping, Sequence

from lazulite import _native
from lazulite._native import Dtype, array
from lazulite.files.errors import FileFormatError
from lazulite.files.limits import MAX_TENSORS
from lazulite.files.source import Source

__all__ = ["check_named_arrays", "decode", "encode", "load_tensor", "release_file_of"]


def decode(data: array, dtype: Dtype, shape: Sequence[int], big_endian: bool = False) -> array:
    """The array whose row-major bytes are `data`."""
    if big_endian and dtype.size > 1:
        width = dtype.size // 2 if dtype.kind == "c" else dtype.size
        data = data.reshape(data.size // width, width)[:, ::-1].reshape(data.size)
    if dtype is _native.bool_:
        # Any byte but 0 is true, and kernels count on 1.
        return _native.cast(data, dtype).reshape(shape)
    return _native.view(data, dtype).reshape(shape)


def load_tensor(
    source: Source, offset: int, dtype: Dtype, shape: Sequence[int], big_endian: bool = False
) -> array:
    """The lazy array that starts at `offset`."""
    count = math.prod(shape) * dtype.size
    source.require(offset + count)
    return decode(source.lazy_bytes(offset, count), dtype, shape, big_endian)


def release_file_of(a: array) -> None:
    """If `a` is mapped, gives back its whole file's pages. They are read again when needed."""
    _native.release_pages(a)


def encode(a: array) -> memoryview:
    """The row-major, little-endian bytes of `a`; a copy only if its layout is another."""
    return memoryview(_native.view(_native.contiguous(a.reshape(a.size)), _native.uint8))


def check_named_arrays(caller: str, arrays: object) -> None:
    """Raises unless `arrays` maps names to arrays, and could be loaded again."""
    if not isinstance(arrays, Mapping):
        raise TypeError(f"[{caller}] Expected a dict of arrays, got {type(arrays).__name__}.")
    if len(arrays) > MAX_TENSORS:
        raise FileFormatError(
            f"[{caller}] Got {len(arrays):,} arrays, and the limit for a file is {MAX_TENSORS:,}."
        )
    for name, value in arrays.items():
        if not isinstance(name, str):
            raise FileFormatError(f"[{caller}] Names must be strings, got {name!r}.")
        if not isinstance(value, array):
            nested = isinstance(value, dict | list | tuple)
            raise FileFormatError(
                f"[{caller}] {name!r} is a {type(value).__name__}, not an array. "
                + ("Flatten trees with tree_flatten." if nested else "Convert it with mx.array.")
            )
