"""The short-time Fourier transform and its inverse."""

from typing import Literal

from lazulite import _native
from lazulite._native import array, float32, int64
from lazulite.core.fft._transforms import fft, ifft, irfft, resize, rfft
from lazulite.core.kit.op import StreamOrDevice, op
from lazulite.core.ops.creation import ones, zeros
from lazulite.core.ops.elementwise import maximum, real
from lazulite.core.ops.joining import pad

# Samples that no window covers come out as zero, not as a division by zero.
_LEAST_ENVELOPE = 1e-8


def _hop(caller: str, n_fft: int, hop_length: int | None) -> int:
    hop = n_fft // 4 if hop_length is None else hop_length
    if n_fft < 1 or hop < 1:
        raise ValueError(
            f"[{caller}] n_fft and hop_length must be at least 1, got {n_fft} and {hop}."
        )
    return hop


def _full_window(caller: str, n_fft: int, win_length: int | None, window: array | None) -> array:
    """The window, centred among `n_fft` samples."""
    if window is None:
        window = ones((n_fft if win_length is None else win_length,))
    if window.ndim != 1 or window.size > n_fft:
        raise ValueError(
            f"[{caller}] The window must be a vector of at most n_fft={n_fft} values, "
            f"got the shape {window.shape}."
        )
    spare = n_fft - window.size
    return pad(window, [(spare // 2, spare - spare // 2)])


def _positions(frames: int, n_fft: int, hop: int) -> array:
    """Where in the signal each sample of each frame lies: (frames, n_fft)."""
    return _native.arange(0, hop, frames, int64)[:, None] + _native.arange(0, 1, n_fft, int64)


@op
def stft(
    x: array,
    n_fft: int = 2048,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: array | None = None,
    center: bool = True,
    pad_mode: Literal["constant", "edge", "reflect", "symmetric"] = "reflect",
    norm: str = "backward",
    onesided: bool | None = None,
    stream: StreamOrDevice = None,
) -> array:
    """The spectra of overlapping frames of x's last axis, as (..., frequencies, frames).

    Frames have `n_fft` samples and start `hop_length` (a quarter of that) apart. Each is multiplied
    by `window`, or else by `win_length` ones. With `center`, the signal is first padded in
    `pad_mode` by half a frame at each end. `onesided`, the default for real input, keeps only the
    non-negative frequencies.
    """
    if not x.ndim:
        raise ValueError("[stft] A scalar has no axis to transform.")
    hop = _hop("stft", n_fft, hop_length)
    window = _full_window("stft", n_fft, win_length, window)
    if center:
        x = pad(x, [(0, 0)] * (x.ndim - 1) + [(n_fft // 2, n_fft // 2)], mode=pad_mode)
    if x.shape[-1] < n_fft:
        raise ValueError(f"[stft] {x.shape[-1]} samples do not fill a frame of n_fft={n_fft}.")
    positions = _positions(1 + (x.shape[-1] - n_fft) // hop, n_fft, hop)
    frames = _native.gather(x, [positions], [-1], x.ndim - 1) * window
    if onesided is None:
        onesided = x.dtype.kind != "c"
    return (rfft if onesided else fft)(frames, norm=norm).swapaxes(-1, -2)


@op
def istft(
    stft_matrix: array,
    n_fft: int | None = None,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: array | None = None,
    center: bool = True,
    norm: str = "backward",
    onesided: bool | None = None,
    length: int | None = None,
    stream: StreamOrDevice = None,
) -> array:
    """The real signal whose `stft`, with the same settings, is nearest to `stft_matrix`.

    `onesided` defaults to true, and `n_fft` to the even size that fits the frequencies. `length`
    cuts the signal or pads it with zeros.
    """
    if stft_matrix.ndim < 2 or not stft_matrix.shape[-1]:
        raise ValueError(
            "[istft] Expected (..., frequencies, frames) with at least one frame, "
            f"got the shape {stft_matrix.shape}."
        )
    if length is not None and length < 0:
        raise ValueError(f"[istft] The length cannot be negative, got {length}.")
    *batch, bins, count = stft_matrix.shape
    onesided = onesided is None or onesided
    if n_fft is None:
        n_fft = 2 * (bins - 1) if onesided else bins
    hop = _hop("istft", n_fft, hop_length)
    window = _full_window("istft", n_fft, win_length, window)
    spectra = stft_matrix.swapaxes(-1, -2)
    frames = irfft(spectra, n_fft, norm=norm) if onesided else real(ifft(spectra, n_fft, norm=norm))

    positions, total = _positions(count, n_fft, hop), n_fft + hop * (count - 1)

    def overlap_add(values: array, batch: list[int]) -> array:
        silence = zeros((*batch, total), float32)
        return _native.scatter("scatter_add", silence, values, [positions], [-1], len(batch))

    envelope = maximum(overlap_add(window * window, []), _LEAST_ENVELOPE)
    margin = n_fft // 2 if center else 0
    signal = (overlap_add(frames * window, batch) / envelope)[..., margin:]
    return resize(signal, -1, total - 2 * margin if length is None else length)
