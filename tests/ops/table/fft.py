"""Fourier transforms."""

import numpy as np

from ops.dtypes import COMPLEX, FULL, REAL
from ops.inputs import X, between
from ops.rows import BadIndex, Row, case

LINES = [
    case(X(3, 8)),
    case(X(2, 7)),
    case(X(6, 3), axis=0),
    case(X(2, 6), n=9),
    case(X(2, 9), n=4, norm="ortho"),
    case(X(5), norm="forward"),
    case(X(3, 1009)),
    case(X(4), axis=1).raises(BadIndex),
    case(X(4), n=0).raises(),
    case(X(4), norm="unit").raises(),
    case(X()).raises(),
]
GRIDS = [
    case(X(4, 6)),
    case(X(2, 3, 5)),
    case(X(3, 2, 4), axes=(2, 0), norm="ortho"),
    case(X(4, 5), s=(6, 3), axes=(0, 1), norm="forward"),
    case(X(4, 4), axes=(0, 0)).raises(),
    case(X(4, 4), s=(2,), axes=(0, 1)).raises(),
]
SHIFTS = [case(X(4, 5)), case(X(4, 5), 1), case(X(3, 2, 5), (0, -1)), case(X(0))]
FREQUENCIES = [case(8), case(7, 0.1), case(1), case(0).raises()]


def transform(name, cases):
    dtypes = REAL if name.startswith("r") else REAL + COMPLEX
    out = "float32" if name.startswith("ir") else "complex64"
    return Row(
        f"fft.{name}", getattr(np.fft, name), cases, dtypes, out=out, ulps=4, scale="largest"
    )


def framing(n_fft, hop_length, win_length, window):
    window = np.ones(win_length or n_fft) if window is None else window
    before = (n_fft - len(window)) // 2
    return hop_length or n_fft // 4, np.pad(window, (before, n_fft - len(window) - before))


def stft(
    x,
    n_fft,
    hop_length=None,
    win_length=None,
    window=None,
    center=True,
    pad_mode="reflect",
    norm="backward",
    onesided=None,
):
    hop, window = framing(n_fft, hop_length, win_length, window)
    if center:
        x = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(n_fft // 2, n_fft // 2)], pad_mode)
    frames = np.lib.stride_tricks.sliding_window_view(x, n_fft, -1)[..., ::hop, :] * window
    half = np.isrealobj(x) if onesided is None else onesided
    return (np.fft.rfft if half else np.fft.fft)(frames, norm=norm).mT


def istft(spectra, hop_length=None, window=None, center=True, norm="backward", length=None):
    frames = np.fft.irfft(spectra.mT, norm=norm)
    count, n_fft = frames.shape[-2:]
    hop, window = framing(n_fft, hop_length, None, window)
    size = n_fft + hop * (count - 1)
    signal, envelope = np.zeros((*frames.shape[:-2], size)), np.zeros(size)
    for frame in range(count):
        signal[..., frame * hop : frame * hop + n_fft] += frames[..., frame, :] * window
        envelope[frame * hop : frame * hop + n_fft] += window**2
    margin = n_fft // 2 if center else 0
    return (signal / envelope)[..., margin : size - margin if length is None else margin + length]


def taper(size):
    return X(size, dtype="float32", fill=between(0.5, 1))


ROWS = [
    *(transform(name, LINES) for name in ("fft", "ifft", "rfft", "irfft")),
    *(transform(name + rank, GRIDS) for name in ("fft", "ifft", "rfft", "irfft") for rank in "2n"),
    Row("fft.fftshift", np.fft.fftshift, SHIFTS),
    Row("fft.ifftshift", np.fft.ifftshift, SHIFTS),
    Row("fft.fftfreq", np.fft.fftfreq, FREQUENCIES, ("float32",), ulps=2),
    Row("fft.rfftfreq", np.fft.rfftfreq, FREQUENCIES, ("float32",), ulps=2),
    Row(
        "fft.stft",
        stft,
        [
            case(X(30), 8),
            case(X(2, 21), 8, 3, 6, taper(6), pad_mode="constant"),
            case(X(21), 7, 2, 4, center=False, norm="ortho", onesided=False),
            case(X(20), 8, pad_mode="edge"),
            case(X(4), 8, center=False).raises(),
        ],
        FULL + COMPLEX,
        out="complex64",
        ulps=4,
        scale="largest",
    ),
    Row(
        "fft.istft",
        lambda spectra, window=None, **k: istft(
            spectra, window=None if window is None else window.real, **k
        ),
        [
            case(X(5, 6)),
            case(X(2, 5, 4), hop_length=3, window=taper(8), center=False, norm="ortho"),
            case(X(5, 6), length=7),
        ],
        COMPLEX,
        out="float32",
        ulps=8,
        scale="largest",
    ),
]
