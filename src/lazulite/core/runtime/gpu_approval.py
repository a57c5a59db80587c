"""The record that `lazulite doctor` leaves once the GPU's results have matched the CPU's."""

import os

from lazulite import _native


def record_path() -> str:
    """Where the record is, or would be."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(cache, "lazulite", "gpu-approved.txt")


def current_record() -> bytes:
    """All that the check's result depends on. The system's version stands for its compiler's."""
    system = os.uname()
    lines = [_native.gpu_facts()["device_name"], system.version, _native.gpu_kernels_fingerprint()]
    return "".join(f"{line}\n" for line in lines).encode()


def use_gpu_if_approved() -> None:
    """Make the GPU the default device, if it passed the check with these kernels on this system."""
    try:
        with open(record_path(), "rb") as file:
            record = file.read(4096)
    except OSError:
        return
    if _native.is_available(_native.DeviceType.gpu) and record == current_record():
        _native.set_default_device(_native.DeviceType.gpu)
