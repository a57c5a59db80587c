"""Floating-point formats of 8 and 4 bits, held in uint8, and the block formats made of them.

E4M3 and E2M1 have a sign, then that many bits of exponent and of mantissa, and no infinity. E8M0 is
an exponent alone. A block format stores a matrix as such numbers, with a shared scale for each
group along a row.
"""

import math
from typing import NamedTuple

from lazulite import _native
from lazulite._native import Dtype, array, as_array, bfloat16, float32, int32, uint8, uint32
from lazulite.core.kit.op import StreamOrDevice, op
from lazulite.core.ops.elementwise import abs, maximum, minimum, rint, where

__all__ = ["from_fp8", "to_fp8"]


class _Minifloat(NamedTuple):
    bits: int
    mantissa_bits: int
    least_exponent: int  # of the normal numbers
    largest: float

    def magnitude_codes(self, x: array) -> array:
        """The uint32 codes nearest to the float32 `abs(x)`, with ties to even. They saturate."""
        size, dropped = minimum(abs(x), self.largest), 23 - self.mantissa_bits
        raw = _native.view(size, uint32)
        rounded = (raw + (2 ** (dropped - 1) - 1) + (raw >> dropped & 1)) >> dropped
        normal = rounded - (126 + self.least_exponent << self.mantissa_bits)
        subnormal = rint(size * 2.0 ** (self.mantissa_bits - self.least_exponent))
        return where(size >= 2.0**self.least_exponent, normal, _native.cast(subnormal, uint32))

    def values(self, codes: array) -> array:
        """The float32 numbers that `codes` stand for. A table would be slower: it does not fuse."""
        codes, one = _native.cast(codes, int32), 2**self.mantissa_bits
        unsigned = codes & 2 ** (self.bits - 1) - 1
        shift = maximum((unsigned >> self.mantissa_bits) - 1, 0)
        units = _native.cast(unsigned - shift * one << shift, float32)
        size = units * (2.0**self.least_exponent / one)
        size = where(size > self.largest, math.nan, size)
        return where(codes == unsigned, size, -size)


_E4M3 = _Minifloat(8, 3, -6, 448.0)
_E2M1 = _Minifloat(4, 1, 0, 6.0)


def _from_e8m0(codes: array) -> array:
    raw = _native.cast(codes, uint32) << 23
    # The first code is a subnormal number, and the last is NaN where float32 has infinity.
    return _native.view(where((raw == 0) | (raw == 255 << 23), raw | 1 << 22, raw), float32)


def _to_e4m3(x: array) -> array:
    sign = _native.view(x, uint32) >> 31 << 7
    return _native.cast(where(x == x, _E4M3.magnitude_codes(x), 0x7F) | sign, uint8)


def _to_e2m1(x: array) -> array:
    codes = _E2M1.magnitude_codes(x)
    return _native.cast(where(x < 0, codes | 8, codes), uint8)


def _to_e8m0(x: array) -> array:
    """The least power of two that is not below `x`; NaN for what is not finite."""
    exponent = minimum((_native.view(abs(x), uint32) + (2**23 - 1)) >> 23, 255)
    return _native.cast(where(x <= 2.0**-127, 0, exponent), uint8)


@op
def to_fp8(x: array, *, stream: StreamOrDevice = None) -> array:
    """The nearest E4M3 numbers, as uint8. What lies beyond ±448 becomes ±448."""
    x = as_array(x)
    if x.dtype.kind != "f":
        raise ValueError(f"[to_fp8] Expected a real floating type, but received {x.dtype.name}.")
    return _to_e4m3(_native.cast(x, float32))


@op
def from_fp8(x: array, dtype: Dtype = bfloat16, *, stream: StreamOrDevice = None) -> array:
    """The values of E4M3 numbers that are held in uint8."""
    x = as_array(x)
    if x.dtype is not uint8:
        raise ValueError(f"[from_fp8] Expected uint8, but received {x.dtype.name}.")
    if dtype.kind != "f":
        raise ValueError(f"[from_fp8] The dtype must be a real floating type, not {dtype.name}.")
    return _native.cast(_E4M3.values(x), dtype)


class BlockFormat(NamedTuple):
    element: _Minifloat
    scale: _Minifloat | None  # None stands for E8M0
    group_size: int

    def encode(self, groups: array, boost: array | None) -> tuple[array, array]:
        """The codes and the scales of groups of values. The scales are stored times `boost`."""
        dtype, groups = groups.dtype, _native.cast(_native.stop_gradient(groups), float32)
        wanted = _native.reduce("max", abs(groups), -1, False) / self.element.largest
        if self.scale is None:
            # MLX holds this in the weights' dtype, which shows among float16's subnormal numbers.
            narrow = _native.cast(wanted, dtype)
            scales = _to_e8m0(where(narrow == 0, wanted, _native.cast(narrow, float32)))
        else:
            scales = _to_e4m3(wanted if boost is None else wanted * boost)
        steps = self._steps(scales, boost)[..., None]
        to_codes = _to_e2m1 if self.element is _E2M1 else _to_e4m3
        return to_codes(where(steps > 0, groups / steps, 0)), scales

    def decode(self, codes: array, scales: array, boost: array | None) -> array:
        """The float32 values of groups of codes."""
        return self.element.values(codes) * self._steps(scales, boost)[..., None]

    def _steps(self, scales: array, boost: array | None) -> array:
        steps = _from_e8m0(scales) if self.scale is None else self.scale.values(scales)
        return steps if boost is None else steps / boost


BLOCK_FORMATS = {
    "mxfp4": BlockFormat(_E2M1, None, 32),
    "mxfp8": BlockFormat(_E4M3, None, 32),
    "nvfp4": BlockFormat(_E2M1, _E4M3, 16),
}

NVFP4_RANGE = _E4M3.largest * _E2M1.largest
