"""Apple GPUs, through Metal."""

import os

from lazulite import _native
from lazulite.core.runtime import devices as _devices
from lazulite.core.runtime.memory import (
    clear_cache,
    get_active_memory,
    get_cache_memory,
    get_peak_memory,
    reset_peak_memory,
    set_cache_limit,
    set_memory_limit,
    set_wired_limit,
)

__all__ = [
    "clear_cache",
    "counters",
    "device_info",
    "get_active_memory",
    "get_cache_memory",
    "get_peak_memory",
    "is_available",
    "is_nax_available",
    "reset_peak_memory",
    "set_cache_limit",
    "set_memory_limit",
    "set_wired_limit",
    "start_capture",
    "stop_capture",
]


def is_available() -> bool:
    """Whether ops can run on `mx.gpu`."""
    return _native.is_available(_devices.gpu)


def is_nax_available() -> bool:
    """Whether the kernels use the GPU's neural accelerators, which none of them does."""
    return False


def device_info() -> dict[str, str | int]:
    """The same as `mx.device_info(mx.gpu)`."""
    return _devices.device_info(_devices.gpu)


def counters() -> dict[str, int]:
    """What the GPU's back end has done since the process started.

    "dispatches", "command_buffers" and "pipelines" count kernel runs, their batches, and compiled
    kernels. "fallbacks" counts the ops on a GPU stream that ran on the CPU, and "staged_bytes" what
    was copied from memory that the GPU could not share.
    """
    return _native.gpu_counters()


def start_capture(path: str | os.PathLike[str]) -> None:
    """Record the GPU's work into a new .gputrace, for Xcode. Needs `MTL_CAPTURE_ENABLED=1`."""
    _native.start_gpu_capture(os.fspath(path))


def stop_capture() -> None:
    """Wait for the GPU, and end the recording."""
    _native.stop_gpu_capture()
