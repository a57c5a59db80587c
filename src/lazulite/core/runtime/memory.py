"""Memory counters and limits."""

import operator

from lazulite import _native
from lazulite._native import (
    clear_cache,
    get_active_memory,
    get_cache_memory,
    get_copied_bytes,
    get_memory_limit,
    get_peak_memory,
    reset_peak_memory,
    set_cache_limit,
    set_memory_limit,
)
from lazulite.core.kit.op import ArgumentError

__all__ = [
    "clear_cache",
    "get_active_memory",
    "get_array_buffer_size",
    "get_cache_memory",
    "get_copied_bytes",
    "get_memory_limit",
    "get_peak_memory",
    "reset_peak_memory",
    "set_cache_limit",
    "set_memory_limit",
    "set_wired_limit",
]


def get_array_buffer_size(*args: object) -> int:
    """The bytes of memory behind evaluated arrays, or trees of them. What is shared counts once."""
    return _native.buffer_size(_native.flatten_tree(args)[0])


def set_wired_limit(limit: int) -> int:
    """Accept a limit on the bytes that a GPU keeps resident, and return the former one.

    No memory is kept wired on either device, so the limit stays 0.
    """
    if operator.index(limit) < 0:
        raise ArgumentError(f"[set_wired_limit] The limit cannot be negative, got {limit}.")
    return 0
