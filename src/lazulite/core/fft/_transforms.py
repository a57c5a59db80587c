"""The twelve transforms, over NumPy's FFT."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lazulite import _native
from lazulite._native import Node, OutOfRangeError, array, complex64, float32
from lazulite.core.kit.arguments import new_handle, normalize_axes
from lazulite.core.kit.host import ArrayType, HostRoutine, Tangents
from lazulite.core.kit.op import StreamOrDevice, op
from lazulite.core.ops.elementwise import real, where

_Ints = Sequence[int] | None

_ADJOINT_NORM = {"backward": "forward", "ortho": "ortho", "forward": "backward"}


@dataclass(eq=False, repr=False)
class _Fourier(HostRoutine):
    """One of NumPy's "fftn", "ifftn", "rfftn" and "irfftn", on an input that is sized to fit."""

    name: str
    axes: tuple[int, ...]  # Counted from the end, so that vmap can add batch axes.
    length: int  # Of the signal, along the last of `axes`.
    norm: str

    def output_types(self, inputs: list[ArrayType]) -> list[ArrayType]:
        shape = list(inputs[0][0])
        shape[self.axes[-1]] = self.length // 2 + 1 if self.name == "rfftn" else self.length
        return [(tuple(shape), float32 if self.name == "irfftn" else complex64)]

    def compute(self, *inputs: Any) -> list[object]:
        import numpy as np

        (a,) = inputs
        sizes = [*(a.shape[axis] for axis in self.axes[:-1]), self.length]
        return [getattr(np.fft, self.name)(a, sizes, self.axes, self.norm)]

    def jvp(self, node: Node, tangents: Tangents) -> Tangents:
        return [None if tangents[0] is None else self.apply(tangents[0])[0]]

    def vjp(self, node: Node, cotangents: Tangents) -> Tangents:
        (cotangent,) = cotangents
        if cotangent is None:
            return [None]
        axis = self.axes[-1]
        if self.name == "rfftn":
            return [real(self._adjoint("ifftn", resize(cotangent, axis, self.length)))]
        if self.name == "irfftn":
            # Each bin also stands for its mirror image, except those that are their own.
            bins = _native.arange(0, 1, self.length // 2 + 1, _native.int64)
            weights = where(bins * 2 % self.length == 0, 1.0, 2.0)
            return [self._adjoint("rfftn", cotangent) * weights.reshape(-1, *[1] * (-1 - axis))]
        return [self._adjoint("ifftn" if self.name == "fftn" else "fftn", cotangent)]

    def _adjoint(self, name: str, a: array) -> array:
        return _Fourier(name, self.axes, self.length, _ADJOINT_NORM[self.norm]).apply(a)[0]


def resize(a: array, axis: int, size: int) -> array:
    """`a` cut, or padded with zeros, to `size` along `axis`."""
    shape = list(a.shape)
    if size == shape[axis]:
        return a
    if size < shape[axis]:
        shape[axis] = size
        return _native.slice(a, [0] * a.ndim, shape, [1] * a.ndim)
    shape[axis] = size - shape[axis]
    return _native.concatenate([a, _native.broadcast(array(0, a.dtype), shape)], axis)


def _transform(caller: str, a: array, sizes: _Ints, axes: _Ints, norm: str) -> array:
    name = caller.rstrip("2n") + "n"
    if not isinstance(a, array):
        raise TypeError(f"[{caller}] Expected an array, got {type(a).__name__}.")
    if not isinstance(norm, str):
        raise TypeError(f"[{caller}] The norm must be a string, got {norm!r}.")
    if norm not in _ADJOINT_NORM:
        raise ValueError(f"[{caller}] The norm must be backward, ortho or forward, got {norm!r}.")
    if not a.ndim:
        raise OutOfRangeError(f"[{caller}] A scalar has no axis to transform.")
    if axes is None and sizes is not None:
        raise ValueError(f"[{caller}] Pass the axes to which s={tuple(sizes)} applies.")
    axes = tuple(axis - a.ndim for axis in normalize_axes(caller, axes, a.ndim))
    if sizes is None:
        sizes = [a.shape[axis] for axis in axes]
        if name == "irfftn" and sizes:
            sizes[-1] = 2 * (sizes[-1] - 1)
    sizes = [operator.index(size) for size in sizes]
    if len(sizes) != len(axes):
        raise ValueError(f"[{caller}] Got {len(sizes)} sizes for {len(axes)} axes.")
    if not axes:
        return new_handle(a)
    if min(sizes) < 1:
        raise ValueError(f"[{caller}] Lengths must be at least 1, got {tuple(sizes)}.")

    routine = _Fourier(name, axes, sizes[-1], norm)
    if name == "irfftn":
        sizes[-1] = sizes[-1] // 2 + 1
    for axis, size in zip(axes, sizes, strict=True):
        a = resize(a, axis, size)
    return routine.apply(a.astype(float32 if name == "rfftn" else complex64))[0]


@op
def fft(
    a: array,
    n: int | None = None,
    axis: int = -1,
    norm: str = "backward",
    stream: StreamOrDevice = None,
) -> array:
    """The Fourier transform along one axis, as complex64."""
    return _transform("fft", a, None if n is None else [n], [axis], norm)


@op
def ifft(
    a: array,
    n: int | None = None,
    axis: int = -1,
    norm: str = "backward",
    stream: StreamOrDevice = None,
) -> array:
    """The inverse of `fft`."""
    return _transform("ifft", a, None if n is None else [n], [axis], norm)


@op
def rfft(
    a: array,
    n: int | None = None,
    axis: int = -1,
    norm: str = "backward",
    stream: StreamOrDevice = None,
) -> array:
    """The `n // 2 + 1` non-negative frequencies of a real signal. Imaginary parts are dropped."""
    return _transform("rfft", a, None if n is None else [n], [axis], norm)


@op
def irfft(
    a: array,
    n: int | None = None,
    axis: int = -1,
    norm: str = "backward",
    stream: StreamOrDevice = None,
) -> array:
    """The inverse of `rfft`, as float32. For m bins, `n` defaults to `2 * (m - 1)`."""
    return _transform("irfft", a, None if n is None else [n], [axis], norm)


@op
def fft2(
    a: array,
    s: _Ints = None,
    axes: _Ints = (-2, -1),
    norm: str = "backward",
    stream: StreamOrDevice = None,
) -> array:
    """The Fourier transform over two axes, as complex64."""
    return _transform("fft2", a, s, axes, norm)


@op
def ifft2(
    a: array,
    s: _Ints = None,
    axes: _Ints = (-2, -1),
    norm: str = "backward",
    stream: StreamOrDevice = None,
) -> array:
    """The inverse of `fft2`."""
    return _transform("ifft2", a, s, axes, norm)


@op
def rfft2(
    a: array,
    s: _Ints = None,
    axes: _Ints = (-2, -1),
    norm: str = "backward",
    stream: StreamOrDevice = None,
) -> array:
    """`fft2` of a real array, with only the non-negative frequencies along the last of `axes`."""
    return _transform("rfft2", a, s, axes, norm)


@op
def irfft2(
    a: array,
    s: _Ints = None,
    axes: _Ints = (-2, -1),
    norm: str = "backward",
    stream: StreamOrDevice = None,
) -> array:
    """The inverse of `rfft2`, as float32. Pass `s` if the last length is odd."""
    return _transform("irfft2", a, s, axes, norm)


@op
def fftn(
    a: array,
    s: _Ints = None,
    axes: _Ints = None,
    norm: str = "backward",
    stream: StreamOrDevice = None,
) -> array:
    """The Fourier transform over `axes`, by default all, as complex64. `s` needs `axes`."""
    return _transform("fftn", a, s, axes, norm)


@op
def ifftn(
    a: array,
    s: _Ints = None,
    axes: _Ints = None,
    norm: str = "backward",
    stream: StreamOrDevice = None,
) -> array:
    """The inverse of `fftn`."""
    return _transform("ifftn", a, s, axes, norm)


@op
def rfftn(
    a: array,
    s: _Ints = None,
    axes: _Ints = None,
    norm: str = "backward",
    stream: StreamOrDevice = None,
) -> array:
    """`fftn` of a real array, with only the non-negative frequencies along the last of `axes`."""
    return _transform("rfftn", a, s, axes, norm)


@op
def irfftn(
    a: array,
    s: _Ints = None,
    axes: _Ints = None,
    norm: str = "backward",
    stream: StreamOrDevice = None,
) -> array:
    """The inverse of `rfftn`, as float32. Pass `s` and `axes` if the last length is odd."""
    return _transform("irfftn", a, s, axes, norm)
