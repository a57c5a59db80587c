"""The names by which the Python array API standard knows our ops, and its inspection object."""

from lazulite import _native
from lazulite._native import Device, DeviceType, Dtype, complex64, float32, int32
from lazulite.core._dtypes import DTYPES, isdtype
from lazulite.core.ops import elementwise, scans

__all__ = [
    "__array_api_version__",
    "__array_namespace_info__",
    "acos",
    "acosh",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "bitwise_left_shift",
    "bitwise_right_shift",
    "conj",
    "cumulative_prod",
    "cumulative_sum",
    "pow",
]

__array_api_version__ = "2025.12"

acos = elementwise.arccos
acosh = elementwise.arccosh
asin = elementwise.arcsin
asinh = elementwise.arcsinh
atan = elementwise.arctan
atan2 = elementwise.arctan2
atanh = elementwise.arctanh
bitwise_left_shift = elementwise.left_shift
bitwise_right_shift = elementwise.right_shift
conj = elementwise.conjugate
cumulative_prod = scans.cumprod
cumulative_sum = scans.cumsum
pow = elementwise.power


def _require_device(name: str, device: object) -> None:
    if not isinstance(device, Device | DeviceType | None):
        raise TypeError(f"[{name}] Expected a device or None, but received {device!r}.")


class ArrayNamespaceInfo:
    """What this library offers, in the terms of the array API standard."""

    def capabilities(self) -> dict[str, bool | int | None]:
        """The optional features. Data-dependent shapes are only partly there: `unique` is sized."""
        return {"boolean indexing": True, "data-dependent shapes": False, "max dimensions": None}

    def default_device(self) -> Device:
        """The device on which new ops run."""
        return _native.default_device()

    def devices(self) -> tuple[Device, ...]:
        """The devices that can be used."""
        return tuple(Device(kind) for kind in DeviceType if _native.is_available(kind))

    def default_dtypes(self, *, device: Device | None = None) -> dict[str, Dtype]:
        """The dtypes that Python numbers become."""
        _require_device("default_dtypes", device)
        return {
            "real floating": float32,
            "complex floating": complex64,
            "integral": int32,
            "indexing": int32,
        }

    def dtypes(
        self, *, device: Device | None = None, kind: str | tuple[str, ...] | None = None
    ) -> dict[str, Dtype]:
        """The dtypes that the standard knows, by name: all, or those of `kind`."""
        _require_device("dtypes", device)
        return {
            name: dtype
            for name, dtype in DTYPES.items()
            if name not in ("float16", "bfloat16") and (kind is None or isdtype(dtype, kind))
        }


def __array_namespace_info__() -> ArrayNamespaceInfo:
    """The inspection object of the array API standard."""
    return ArrayNamespaceInfo()
