"""The limits that all formats share. docs/limits.md states them."""

import math
import os
import re
import reprlib

from lazulite.files.errors import format_size
from lazulite.files.source import Source

__all__ = [
    "MAX_HEADER",
    "MAX_NESTING",
    "MAX_RANK",
    "MAX_TENSORS",
    "check_archive_size",
    "check_header_size",
    "check_sharing",
    "check_tensor_count",
    "checked_shape",
    "json_excess",
    "nests_too_deeply",
]

MAX_HEADER = 100_000_000
MAX_TENSORS = 1_000_000
MAX_RANK = 64
MAX_NESTING = 100

_MAX_ELEMENTS = 2**56
_MAX_EXPANSION = 100
_HARMLESS_SIZE = 16_000_000
_MAX_JSON_MARKS = 12_000_000
_JSON_STRING = r'"(?:[^"\\]++|\\.)*+"?'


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
    if isinstance(shape, list | tuple) and len(shape) > MAX_RANK:
        raise source.error(f"gives {label} {len(shape):,} axes, and the limit is {MAX_RANK}.")
    if not isinstance(shape, list | tuple) or any(type(n) is not int for n in shape):
        raise source.error(f"gives {label} a shape that is not a list of sizes.")
    if any(abs(n) >= 2**64 for n in shape):
        raise source.error(f"gives {label} a size of over 64 bits, which is too large.")
    shape = tuple(shape)
    if any(n < 0 for n in shape):
        raise source.error(f"gives {label} {reprlib.repr(shape)}, which is not a list of sizes.")
    # An empty array takes no bytes of the file, but its strides must not overflow either.
    if math.prod(n or 1 for n in shape) > _MAX_ELEMENTS:
        raise source.error(f"gives {label} the shape {reprlib.repr(shape)}, which is too large.")
    return shape


def check_archive_size(source: Source, unpacked: int) -> None:
    """An archive of masks or zeros may well shrink a thousandfold, but it then fits in memory."""
    if unpacked > max(_MAX_EXPANSION * source.size, _physical_memory()):
        raise source.error(
            f"unpacks to {format_size(unpacked)}, which is more than the memory here, and over "
            f"the limit of {_MAX_EXPANSION} times its size."
        )


def check_sharing(source: Source, stored: int, described: int) -> None:
    """Tensors that overlap, or repeat their values, can describe any size in a few bytes."""
    if described > max(_MAX_EXPANSION * stored, _HARMLESS_SIZE):
        raise source.error(
            f"makes {format_size(described)} of tensors from {format_size(stored)}, and the limit "
            f"is {_MAX_EXPANSION} times as much."
        )


def json_excess(text: str) -> str | None:
    """Why a JSON document is not to be parsed, if so: each value may take 30 times its text."""

    def has_too_many(text: str) -> bool:
        return sum(map(text.count, ",[{")) > _MAX_JSON_MARKS

    if has_too_many(text) and has_too_many(re.sub(_JSON_STRING, "", text, count=MAX_TENSORS)):
        return f"has more than the limit of {_MAX_JSON_MARKS:,} commas and opening brackets"
    return None


def nests_too_deeply(value: object) -> bool:
    """Whether parsed JSON is deeper than code that recurses can safely print or compare."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return False
        level = [item for c in containers for item in (c.values() if isinstance(c, dict) else c)]
    return True


def _physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
