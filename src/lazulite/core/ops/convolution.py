"""Convolutions, with the channels last. Each setting is one int, or one for each spatial axis."""

from collections.abc import Sequence
from operator import index
from typing import Any, Literal

from lazulite import _native
from lazulite._native import array, as_array
from lazulite.core.kit.arguments import Ints, as_ints, is_sequence
from lazulite.core.kit.op import ArgumentError, StreamOrDevice, op

__all__ = [
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_general",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "convolve",
]


def _per_axis(name: str, setting: str, value: Ints, rank: int, default: int) -> tuple[int, ...]:
    values = as_ints(value) or (default,)
    if len(values) not in (1, rank):
        raise ArgumentError(f"[{name}] Expected 1 or {rank} values for {setting}, not {values}.")
    return values * rank if len(values) == 1 else values


def _operands(name: str, rank: int, input: array, weight: array) -> tuple[array, array]:
    input, weight = as_array(input), as_array(weight)
    if input.ndim != rank + 2 or weight.ndim != rank + 2:
        raise ValueError(
            f"[{name}] Expected an input (N, ..., C) and a weight (O, ..., C / groups) with "
            f"{rank + 2} axes each, but received {input.shape} and {weight.shape}."
        )
    return input, weight


def _convolve(
    name: str,
    rank: int,
    input: array,
    weight: array,
    stride: Ints,
    padding_low: Ints,
    padding_high: Ints,
    kernel_dilation: Ints,
    input_dilation: Ints,
    groups: int,
    flip: bool,
) -> array:
    return _native.convolution(
        *_operands(name, rank, input, weight),
        _per_axis(name, "the stride", stride, rank, 1),
        _per_axis(name, "the padding", padding_low, rank, 0),
        _per_axis(name, "the padding", padding_high, rank, 0),
        _per_axis(name, "the dilation", kernel_dilation, rank, 1),
        _per_axis(name, "the input dilation", input_dilation, rank, 1),
        index(groups),
        flip,
    )


def _transposed(
    name: str,
    rank: int,
    input: array,
    weight: array,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    output_padding: Ints,
    groups: int,
) -> array:
    input, weight = _operands(name, rank, input, weight)
    stride = _per_axis(name, "the stride", stride, rank, 1)
    padding = _per_axis(name, "the padding", padding, rank, 0)
    dilation = _per_axis(name, "the dilation", dilation, rank, 1)
    extra = _per_axis(name, "the output padding", output_padding, rank, 0)
    kernel = weight.shape[1:-1]
    low = [dilation[i] * (kernel[i] - 1) - padding[i] for i in range(rank)]
    high = [low[i] + extra[i] for i in range(rank)]
    return _convolve(name, rank, input, weight, 1, low, high, dilation, stride, groups, True)


def _padding_sides(padding: Any) -> tuple[Ints, Ints]:
    if is_sequence(padding) and len(padding) == 2 and all(map(is_sequence, padding)):
        return padding[0], padding[1]
    return padding, padding


@op
def conv_general(
    input: array,
    weight: array,
    /,
    stride: Ints = 1,
    padding: Ints | tuple[Sequence[int], Sequence[int]] = 0,
    kernel_dilation: Ints = 1,
    input_dilation: Ints = 1,
    groups: int = 1,
    flip: bool = False,
    *,
    stream: StreamOrDevice = None,
) -> array:
    """Cross-correlation of input (N, ..., C) with weight (O, ..., C / groups) over 1 to 3 axes.

    `padding` may be a pair of sequences, for before and after, and crops where it is negative.
    `input_dilation` spreads the input out with zeros. `flip` reverses the kernel.
    """
    input = as_array(input)
    rank = input.ndim - 2
    if not 1 <= rank <= 3:
        raise ValueError(
            "[conv_general] Expected an input (N, ..., C) with 1 to 3 spatial axes, "
            f"but received {input.shape}."
        )
    low, high = _padding_sides(padding)
    dilations = kernel_dilation, input_dilation
    return _convolve(
        "conv_general", rank, input, weight, stride, low, high, *dilations, groups, flip
    )


@op
def conv1d(
    input: array,
    weight: array,
    /,
    stride: int = 1,
    padding: int = 0,
    dilation: int = 1,
    groups: int = 1,
    *,
    stream: StreamOrDevice = None,
) -> array:
    """Cross-correlation of input (N, L, C) with weight (O, K, C / groups)."""
    return _convolve(
        "conv1d", 1, input, weight, stride, padding, padding, dilation, 1, groups, False
    )


@op
def conv2d(
    input: array,
    weight: array,
    /,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    stream: StreamOrDevice = None,
) -> array:
    """Cross-correlation of input (N, H, W, C) with weight (O, KH, KW, C / groups)."""
    return _convolve(
        "conv2d", 2, input, weight, stride, padding, padding, dilation, 1, groups, False
    )


@op
def conv3d(
    input: array,
    weight: array,
    /,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    stream: StreamOrDevice = None,
) -> array:
    """Cross-correlation of input (N, D, H, W, C) with weight (O, KD, KH, KW, C / groups)."""
    return _convolve(
        "conv3d", 3, input, weight, stride, padding, padding, dilation, 1, groups, False
    )


@op
def conv_transpose1d(
    input: array,
    weight: array,
    /,
    stride: int = 1,
    padding: int = 0,
    dilation: int = 1,
    output_padding: int = 0,
    groups: int = 1,
    *,
    stream: StreamOrDevice = None,
) -> array:
    """The transpose of `conv1d`, for input (N, L, C) and weight (O, K, C / groups)."""
    return _transposed(
        "conv_transpose1d", 1, input, weight, stride, padding, dilation, output_padding, groups
    )


@op
def conv_transpose2d(
    input: array,
    weight: array,
    /,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    output_padding: Ints = 0,
    groups: int = 1,
    *,
    stream: StreamOrDevice = None,
) -> array:
    """The transpose of `conv2d`, for input (N, H, W, C) and weight (O, KH, KW, C / groups)."""
    return _transposed(
        "conv_transpose2d", 2, input, weight, stride, padding, dilation, output_padding, groups
    )


@op
def conv_transpose3d(
    input: array,
    weight: array,
    /,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    output_padding: Ints = 0,
    groups: int = 1,
    *,
    stream: StreamOrDevice = None,
) -> array:
    """`conv3d` transposed, for input (N, D, H, W, C) and weight (O, KD, KH, KW, C / groups)."""
    return _transposed(
        "conv_transpose3d", 3, input, weight, stride, padding, dilation, output_padding, groups
    )


@op
def convolve(
    a: array,
    v: array,
    /,
    mode: Literal["full", "same", "valid"] = "full",
    *,
    stream: StreamOrDevice = None,
) -> array:
    """The discrete convolution of two vectors.

    "full" keeps every overlap, "same" the length of the longer vector, and "valid" only the places
    where the shorter one overlaps wholly.
    """
    a, v = as_array(a), as_array(v)
    if a.ndim != 1 or v.ndim != 1 or a.size == 0 or v.size == 0:
        raise ValueError(
            f"[convolve] Expected two non-empty vectors, but received {a.shape} and {v.shape}."
        )
    if a.shape < v.shape:
        a, v = v, a
    reach = v.size - 1
    margins = {"full": (reach, reach), "same": (reach - reach // 2, reach // 2), "valid": (0, 0)}
    if mode not in margins:
        raise ValueError(f"[convolve] Expected mode 'full', 'same' or 'valid', but got {mode!r}.")
    signal, kernel = a[None, :, None], v[None, :, None]
    return _convolve("convolve", 1, signal, kernel, 1, *margins[mode], 1, 1, 1, True)[0, :, 0]
