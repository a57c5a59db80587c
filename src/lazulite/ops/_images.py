"""Resizing, pooling and pixel shuffles of (batch, *space, channels), by PyTorch's rules."""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Literal, NamedTuple

import lazulite.core as mx
from lazulite._native import as_array
from lazulite.core.kit.arguments import Ints, as_ints, slice_axis
from lazulite.core.kit.op import StreamOrDevice, op
from lazulite.ops._common import along, at_least, require_choice, widened

__all__ = ["avg_pool", "interpolate", "max_pool", "pixel_shuffle", "pixel_unshuffle"]


def _space(name: str, x: mx.array) -> tuple[int, ...]:
    if x.ndim < 3 or not all(x.shape[1:-1]):
        raise ValueError(
            f"[{name}] Expected (batch, *space, channels) with something in space, not {x.shape}."
        )
    return x.shape[1:-1]


def _per_axis(name: str, what: str, value: Ints, axes: int, least: int = 1) -> tuple[int, ...]:
    sizes = tuple(at_least(name, f"a {what}", each, least) for each in as_ints(value))
    if len(sizes) not in (1, axes):
        raise ValueError(f"[{name}] Expected one {what} or {axes}, but received {value}.")
    return sizes * (axes // len(sizes))


# Resizing


def _positions(count: int, first: Fraction, step: Fraction) -> tuple[mx.array, mx.array, int]:
    """`first + step * arange(count)` as whole parts, and as numerators with their denominator.

    Integers place the samples of a long signal exactly, which float32 would not.
    """
    denominator = math.lcm(first.denominator, step.denominator)
    steps = mx.arange(count, dtype=mx.int64)
    numerators = int(first * denominator) + int(step * denominator) * steps
    return numerators // denominator, numerators % denominator, denominator


def _filter(mode: str, distance: mx.array, antialias: bool) -> mx.array:
    triangle = mx.maximum(1 - distance, 0)
    if mode == "linear":
        return triangle
    # Keys' cubic. PyTorch takes Pillow's slope for antialiasing, and OpenCV's otherwise.
    slope = -0.5 if antialias else -0.75
    center = triangle * (1 + distance - (slope + 2) * mx.square(distance))
    lobe = slope * (distance - 1) * mx.square(mx.maximum(2 - distance, 0))
    return mx.where(distance < 1, center, lobe)


def _resample(
    x: mx.array, axis: int, count: int, first: Fraction, step: Fraction, mode: str, antialias: bool
) -> mx.array:
    width = max(float(step), 1.0) if antialias else 1.0
    reach = math.ceil(width * (2 if mode == "cubic" else 1))
    whole, numerators, denominator = _positions(count, first, step)
    offsets = mx.arange(1 - reach, reach + 1, dtype=mx.int64)[:, None]
    distances = mx.abs(offsets * denominator - numerators).astype(x.dtype) / (denominator * width)
    weights = _filter(mode, distances, antialias)  # (taps, count)
    taps = mx.clip(whole + offsets, 0, x.shape[axis] - 1)
    if antialias:
        weights = mx.where(taps == whole + offsets, weights, 0)
        weights /= weights.sum(0)
    trailing = (1,) * (x.ndim - 1 - axis)
    return mx.sum(mx.take(x, taps, axis) * weights.reshape(*taps.shape, *trailing), axis)


def _targets(
    space: tuple[int, ...], size: Ints | None, scale_factor: float | Sequence[float] | None
) -> list[tuple[int, Fraction]]:
    """For each axis, the number of outputs, and how many inputs apart they lie."""
    if size is not None and scale_factor is None:
        counts = _per_axis("interpolate", "size", size, len(space))
        return [(new, Fraction(old, new)) for old, new in zip(space, counts, strict=True)]
    if size is not None or scale_factor is None:
        raise ValueError("[interpolate] Expected exactly one of size and scale_factor.")
    scales = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * len(space)
    pairs = list(zip(space, scales, strict=False))
    if len(scales) != len(space) or not all(1 <= old * scale < math.inf for old, scale in pairs):
        raise ValueError(f"[interpolate] Cannot scale the space {space} by {scale_factor}.")
    return [
        (math.floor(old * scale), 1 / Fraction(float(scale)).limit_denominator(2**28))
        for old, scale in pairs
    ]


@op
def interpolate(
    x: mx.array,
    size: Ints | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: Literal["nearest", "nearest-exact", "linear", "cubic"] = "nearest",
    align_corners: bool = False,
    antialias: bool = False,
    *,
    stream: StreamOrDevice = None,
) -> mx.array:
    """`x` (batch, *space, channels) resized to `size`, or by `scale_factor`.

    "nearest" takes the input under each output's corner, and "nearest-exact" the one under its
    centre. For "linear" and "cubic", `align_corners` puts the first and last outputs on the first
    and last inputs, and `antialias` widens the filter when shrinking.
    """
    require_choice("interpolate", "a mode", mode, ("nearest", "nearest-exact", "linear", "cubic"))
    x = as_array(x)
    space = _space("interpolate", x)
    targets = _targets(space, size, scale_factor)
    if mode.startswith("nearest"):
        if align_corners or antialias:
            raise ValueError("[interpolate] align_corners and antialias need 'linear' or 'cubic'.")
        for axis, (count, step) in enumerate(targets, start=1):
            sources = _positions(count, Fraction() if mode == "nearest" else step / 2, step)[0]
            x = mx.take(x, mx.minimum(sources, x.shape[axis] - 1), axis)
        return x
    dtype, (x,) = widened("interpolate", x)
    for axis, (count, step) in enumerate(targets, start=1):
        if align_corners:
            step = Fraction(x.shape[axis] - 1, count - 1) if count > 1 else Fraction()
        # With antialiasing, PyTorch keeps the half-pixel shift even for aligned corners.
        first = Fraction() if align_corners and not antialias else (step - 1) / 2
        x = _resample(x, axis, count, first, step, mode, antialias)
    return x.astype(dtype)


# Pooling


class _Pooling(NamedTuple):
    """How windows cover one axis. `overhang` is what `ceil_mode` needs beyond the padding."""

    kernel: int
    stride: int
    padding: int
    dilation: int
    overhang: int


def _poolings(
    name: str,
    x: mx.array,
    kernel_size: Ints,
    stride: Ints | None,
    padding: Ints,
    dilation: Ints,
    ceil_mode: bool,
) -> list[_Pooling]:
    space = _space(name, x)
    poolings = []
    for size, kernel, step, margin, spacing in zip(
        space,
        _per_axis(name, "kernel_size", kernel_size, len(space)),
        _per_axis(name, "stride", kernel_size if stride is None else stride, len(space)),
        _per_axis(name, "padding", padding, len(space), least=0),
        _per_axis(name, "dilation", dilation, len(space)),
        strict=True,
    ):
        span = spacing * (kernel - 1) + 1
        if 2 * margin > span:
            raise ValueError(f"[{name}] A padding of {margin} exceeds half a window of {span}.")
        slack = size + 2 * margin - span
        overhang = -slack % step if ceil_mode else 0
        if slack + overhang >= size + margin:  # That window would start past the input.
            overhang = 0
        if slack + overhang < 0:
            raise ValueError(f"[{name}] A window of {span} exceeds the padded space of {x.shape}.")
        poolings.append(_Pooling(kernel, step, margin, spacing, overhang))
    return poolings


def _padded(x: mx.array, poolings: list[_Pooling], fill: float) -> mx.array:
    widths = [(each.padding, each.padding + each.overhang) for each in poolings]
    if not any(after for _, after in widths):
        return x
    return mx.pad(x, [(0, 0), *widths, (0, 0)], constant_values=fill)


def _taps(x: mx.array, axis: int, pooling: _Pooling) -> list[mx.array]:
    """For each place in a window, a view of what is there in every window along `axis`."""
    starts = x.shape[axis] - pooling.dilation * (pooling.kernel - 1)
    shifts = (pooling.dilation * place for place in range(pooling.kernel))
    return [slice_axis(x, axis, slice(shift, shift + starts, pooling.stride)) for shift in shifts]


@op
def max_pool(
    x: mx.array,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    *,
    stream: StreamOrDevice = None,
) -> mx.array:
    """The largest value in each window of (batch, *space, channels); the first gets the gradient.

    `stride` is `kernel_size` unless given. With `ceil_mode`, a last window may overhang the edge.
    """
    x = as_array(x)
    poolings = _poolings("max_pool", x, kernel_size, stride, padding, dilation, ceil_mode)
    lowest = mx.iinfo(x.dtype).min if x.dtype.kind in "iu" else -math.inf
    y = _padded(x, poolings, False if x.dtype is mx.bool_ else lowest)
    for axis in range(len(poolings), 0, -1):  # From the last, so that ties go in row-major order.
        y, *others = _taps(y, axis, poolings[axis - 1])
        for other in others:
            y = mx.where((other > y) | mx.isnan(other), other, y)
    return y


@op
def avg_pool(
    x: mx.array,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    stream: StreamOrDevice = None,
) -> mx.array:
    """The mean in each window of (batch, *space, channels); the arguments are `max_pool`'s.

    Padding counts as zeros if `count_include_pad`, and an overhang never counts.
    `divisor_override` divides each sum in place of the count.
    """
    dtype, (x,) = widened("avg_pool", x)
    poolings = _poolings("avg_pool", x, kernel_size, stride, padding, 1, ceil_mode)
    sums, counts = _padded(x, poolings, 0), mx.array(1)
    for axis, each in enumerate(poolings, start=1):
        sums = functools.reduce(mx.add, _taps(sums, axis, each))
        starts = each.stride * mx.arange(sums.shape[axis]) - each.padding
        margin = each.padding if count_include_pad else 0
        ends = mx.minimum(starts + each.kernel, x.shape[axis] + margin)
        counts = counts * along(ends - mx.maximum(starts, -margin), axis, x.ndim)
    if divisor_override == 0:
        raise ValueError("[avg_pool] The divisor_override cannot be 0.")
    return (sums / (counts if divisor_override is None else divisor_override)).astype(dtype)


# Shuffles


@op
def pixel_shuffle(x: mx.array, factor: int, *, stream: StreamOrDevice = None) -> mx.array:
    """(..., H, W, C * factor**2) spread out to (..., H * factor, W * factor, C)."""
    x, factor = as_array(x), at_least("pixel_shuffle", "a factor", factor, 1)
    if x.ndim < 3 or x.shape[-1] % factor**2:
        raise ValueError(f"[pixel_shuffle] Expected (..., H, W, C * {factor**2}), not {x.shape}.")
    *batch, height, width, depth = x.shape
    channels = depth // factor**2
    tiles = x.reshape(math.prod(batch), height, width, channels, factor, factor)
    image = tiles.transpose(0, 1, 4, 2, 5, 3)
    return image.reshape(*batch, height * factor, width * factor, channels)


@op
def pixel_unshuffle(x: mx.array, factor: int, *, stream: StreamOrDevice = None) -> mx.array:
    """The inverse of `pixel_shuffle`."""
    x, factor = as_array(x), at_least("pixel_unshuffle", "a factor", factor, 1)
    if x.ndim < 3 or x.shape[-3] % factor or x.shape[-2] % factor:
        raise ValueError(
            f"[pixel_unshuffle] Expected (..., H * {factor}, W * {factor}, C), not {x.shape}."
        )
    *batch, height, width, channels = x.shape
    rows, columns = height // factor, width // factor
    image = x.reshape(math.prod(batch), rows, factor, columns, factor, channels)
    return image.transpose(0, 1, 3, 5, 2, 4).reshape(*batch, rows, columns, channels * factor**2)
