"""Apple GPUs, through Metal."""

from lazulite import _native
from lazulite.core import _devices

__all__ = ["device_info", "is_available"]


def is_available() -> bool:
    """Whether ops can run on `mx.gpu`."""
    return _native.is_available(_devices.gpu)


def device_info() -> dict[str, str | int]:
    """The same as `mx.device_info(mx.gpu)`."""
    return _devices.device_info(_devices.gpu)
