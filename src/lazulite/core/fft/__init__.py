"""Discrete Fourier transforms of any length, in single precision.

`n`, or `s` for several axes, gives the length of the signal along each transformed axis: the input
is cut or padded with zeros to fit. `norm` says which direction is divided by the number of points:
"backward" (the inverse), "forward", or "ortho" (each, by its square root).
"""

from lazulite.core.fft._frequencies import fftfreq, fftshift, ifftshift, rfftfreq
from lazulite.core.fft._short_time import istft, stft
from lazulite.core.fft._transforms import (
    fft,
    fft2,
    fftn,
    ifft,
    ifft2,
    ifftn,
    irfft,
    irfft2,
    irfftn,
    rfft,
    rfft2,
    rfftn,
)

__all__ = [
    "fft",
    "fft2",
    "fftfreq",
    "fftn",
    "fftshift",
    "ifft",
    "ifft2",
    "ifftn",
    "ifftshift",
    "irfft",
    "irfft2",
    "irfftn",
    "istft",
    "rfft",
    "rfft2",
    "rfftfreq",
    "rfftn",
    "stft",
]
