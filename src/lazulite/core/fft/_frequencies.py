"""The frequencies of a spectrum's bins, and their order."""

import operator

from lazulite import _native
from lazulite._native import array, float32
from lazulite.core.kit.arguments import as_ints, new_handle, normalize_axis
from lazulite.core.kit.op import Axes, StreamOrDevice, op
from lazulite.core.ops.joining import roll


def _bin_width(caller: str, n: int, d: float) -> float:
    if operator.index(n) < 1:
        raise ValueError(f"[{caller}] The length must be at least 1, got {n}.")
    if d == 0:
        raise ValueError(f"[{caller}] The spacing cannot be 0.")
    return 1 / (operator.index(n) * float(d))


@op
def fftfreq(n: int, d: float = 1.0, stream: StreamOrDevice = None) -> array:
    """The frequency of each bin of `fft`, for `n` samples that lie `d` apart."""
    width = _bin_width("fftfreq", n, d)
    return ifftshift(_native.arange(-(n // 2), 1, n, float32)) * width


@op
def rfftfreq(n: int, d: float = 1.0, stream: StreamOrDevice = None) -> array:
    """The frequency of each bin of `rfft`, for `n` samples that lie `d` apart."""
    width = _bin_width("rfftfreq", n, d)
    return _native.arange(0, 1, n // 2 + 1, float32) * width


def _shift(caller: str, a: array, axes: Axes, direction: int) -> array:
    if not isinstance(a, array):
        raise TypeError(f"[{caller}] Expected an array, got {type(a).__name__}.")
    result = new_handle(a)
    for axis in range(a.ndim) if axes is None else as_ints(axes):
        size = a.shape[normalize_axis(caller, axis, a.ndim)]
        result = roll(result, direction * (size // 2), axis)
    return result


@op
def fftshift(a: array, axes: Axes = None, stream: StreamOrDevice = None) -> array:
    """A spectrum with its zero frequency moved to the middle of `axes`, by default all."""
    return _shift("fftshift", a, axes, 1)


@op
def ifftshift(a: array, axes: Axes = None, stream: StreamOrDevice = None) -> array:
    """The inverse of `fftshift`, from which it differs along axes of odd length."""
    return _shift("ifftshift", a, axes, -1)
