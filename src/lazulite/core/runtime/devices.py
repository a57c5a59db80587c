"""Devices, streams, evaluation, and how the CPU is used."""

import os
import sys

from lazulite import _native
from lazulite._native import (
    Device,
    DeviceType,
    Stream,
    StreamContext,
    ThreadLocalStream,
    async_eval,
    default_device,
    default_stream,
    eval,
    get_num_threads,
    instruction_set,
    instruction_sets,
    is_available,
    new_stream,
    new_thread_local_stream,
    set_default_device,
    set_default_stream,
    set_num_threads,
    synchronize,
)
from lazulite._native import missing_gpu_reason as missing_gpu_reason
from lazulite.core.runtime.gpu_approval import use_gpu_if_approved

__all__ = [
    "Device",
    "DeviceType",
    "Stream",
    "StreamContext",
    "ThreadLocalStream",
    "async_eval",
    "clear_streams",
    "cpu",
    "default_device",
    "default_stream",
    "device_count",
    "device_info",
    "eval",
    "get_num_threads",
    "gpu",
    "instruction_set",
    "instruction_sets",
    "is_available",
    "new_stream",
    "new_thread_local_stream",
    "new_thread_unsafe_stream",
    "set_default_device",
    "set_default_stream",
    "set_num_threads",
    "stream",
    "synchronize",
]

cpu = DeviceType.cpu
gpu = DeviceType.gpu

use_gpu_if_approved()


def stream(s: Stream | Device | DeviceType) -> StreamContext:
    """A context manager that makes `s` this thread's default stream, or default device."""
    if not isinstance(s, Stream | Device | DeviceType):
        raise TypeError(f"[stream] Expected a stream or a device, got {type(s).__name__}.")
    return StreamContext(s)


def new_thread_unsafe_stream(device: Device | DeviceType) -> Stream:
    """The same as `new_stream`, whose streams are safe on every thread."""
    return new_stream(device)


def clear_streams() -> None:
    """Wait for pending work. A stream holds no thread or memory, so there is nothing to free."""
    synchronize()


def device_count(device_type: DeviceType) -> int:
    """How many devices of this type can be used."""
    return int(is_available(device_type))


def device_info(d: Device | DeviceType | None = None) -> dict[str, str | int]:
    """Facts about a device, by default the current one; none if it is not available.

    Both kinds give "device_name", "architecture" and "memory_size" in bytes. The CPU adds
    "instruction_set", and the GPU "max_buffer_length" and "max_recommended_working_set_size".
    """
    device = default_device() if d is None else d
    if not is_available(device):
        return {}
    memory_size = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if Device(gpu) == device:
        return {**_native.gpu_facts(), "memory_size": memory_size}
    return {
        "device_name": _processor_name(),
        "architecture": os.uname().machine,
        "memory_size": memory_size,
        "instruction_set": instruction_set(),
    }


def _processor_name() -> str:
    name = ""
    try:
        if sys.platform == "darwin":
            import subprocess

            command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
            name = subprocess.run(command, capture_output=True, text=True).stdout
        else:
            with open("/proc/cpuinfo") as lines:
                models = (line for line in lines if line.startswith("model name"))
                name = next(models, "").partition(":")[2]
    except OSError:
        pass
    return name.strip() or os.uname().machine
