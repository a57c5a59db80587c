"""Between arrays and their bytes, and the limits that all formats share."""

import math
from collections.abc import Mapping, Sequence

from lazulite import _native
from lazulite._native import Dtype, array
from lazulite.core._files.errors import FileFormatError, format_size
from lazulite.core._files.source import Source

__all__ = [
    "MAX_HEADER",
    "MAX_RANK",
    "MAX_TENSORS",
    "check_header_size",
    "check_named_arrays",
    "check_tensor_count",
    "checked_shape",
    "decode",
    "encode",
    "load_tensor",
]

MAX_HEADER = 100_000_000
MAX_TENSORS = 1_000_000
MAX_RANK = 64


def check_header_size(source: Source, size: int) -> None:
    if size > MAX_HEADER:
        raise source.error(
            f"has a header of {format_size(size)}, and the limit is {format_size(MAX_HEADER)}."
        )


def check_tensor_count(source: Source, count: int) -> None:
    if count > MAX_TENSORS:
        raise source.error(f"has {count:,} tensors, and the limit is {MAX_TENSORS:,}.")


def checked_shape(source: Source, label: str, shape: object) -> tuple[int, ...]:
    """`shape`, if an array can have it. `label` names its owner in errors."""
    if not isinstance(shape, list | tuple) or any(type(n) is not int or n < 0 for n in shape):
        raise source.error(f"gives {label} the shape {shape!r:.80}, which is not a list of sizes.")
    if len(shape) > MAX_RANK:
        raise source.error(f"gives {label} {len(shape):,} axes, and the limit is {MAX_RANK}.")
    # An empty array takes no bytes of the file, but its strides must not overflow either.
    if math.prod(n or 1 for n in shape) >= 2**59:
        raise source.error(f"gives {label} the shape {tuple(shape)!r:.80}, which is too large.")
    return tuple(shape)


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
