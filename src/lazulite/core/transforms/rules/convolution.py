"""Convolution. Both gradients, and each batched form, are convolutions again."""

from typing import Any

from lazulite import _native as native
from lazulite._native import Node, array, flatten, unflatten
from lazulite.core.transforms.building import conj, move_axis
from lazulite.core.transforms.registry import Tangents, register
from lazulite.core.transforms.rules.patterns import bilinear


def _spans(a: array, dilations: list[int]) -> list[int]:
    """How far each spatial axis of `a` reaches once it is dilated."""
    return [(size - 1) * step + 1 for size, step in zip(a.shape[1:-1], dilations, strict=True)]


def _split(a: array, axis: int, count: int) -> array:
    return unflatten(a, axis, (count, a.shape[axis] // count))


def _vjp(node: Node, cotangents: list[Any], needed: list[bool]) -> Tangents:
    (x, w), (g,), given = node.inputs, cotangents, node.attributes
    if not (x.size and g.size):
        return [None, None]
    groups, low = given["groups"], given["padding_low"]
    x_spans = _spans(x, given["input_dilation"])
    w_spans = _spans(w, given["kernel_dilation"])
    g_spans = _spans(g, given["stride"])
    # How far the padded input reaches beyond the start of the last window.
    beyond = [pad + a - b for pad, a, b in zip(low, x_spans, g_spans, strict=True)]

    dx = dw = None
    if needed[0]:
        kernel = flatten(_split(conj(w), 0, groups).swapaxes(1, -1), 0, 1)  # (C, ..., O / groups)
        changes = {
            "stride": given["input_dilation"],
            "input_dilation": given["stride"],
            "padding_low": [span - 1 - pad for span, pad in zip(w_spans, low, strict=True)],
            "padding_high": beyond,
            "flip": not given["flip"],
        }
        dx = native.convolution(g, kernel, **{**given, **changes})
    if needed[1]:
        # The batch becomes the channels that are summed, and the cotangent the kernel.
        images = flatten(_split(conj(x), -1, groups).swapaxes(0, -1), -2, -1)  # (C / G, ..., G N)
        changes = {
            "stride": given["kernel_dilation"],
            "kernel_dilation": given["stride"],
            "padding_high": [span - 1 - gap for span, gap in zip(w_spans, beyond, strict=True)],
            "flip": False,
        }
        dw = native.convolution(images, g.swapaxes(0, -1), **{**given, **changes}).swapaxes(0, -1)
        if given["flip"]:
            dw = dw[(slice(None), *[slice(None, None, -1)] * len(low))]
        dw = native.contiguous(dw)
    return [dx, dw]


def _vmap(node: Node, inputs: list[array], batched: list[bool]) -> list[array]:
    (x, w), given, (y,) = inputs, node.attributes, node.outputs
    size, groups = inputs[batched.index(True)].shape[0], given["groups"]
    if not size or not y.size:
        return [native.broadcast(array(0, y.dtype), (size, *y.shape))]
    if not batched[1]:  # More images.
        return [_split(native.convolution(flatten(x, 0, 1), w, **given), 0, size)]
    if batched[0]:  # More groups.
        x = flatten(move_axis(x, 0, x.ndim - 2), -2, -1)
        result = native.convolution(x, flatten(w, 0, 1), **{**given, "groups": size * groups})
        return [move_axis(_split(result, -1, size), y.ndim - 1, 0)]
    # More output channels in each group.
    w = flatten(_split(w, 1, groups).swapaxes(0, 1), 0, 2)
    result = unflatten(native.convolution(x, w, **given), -1, (groups, size, -1))
    return [flatten(move_axis(result, y.ndim, 0), -2, -1)]


register("convolution", vjp=_vjp, jvp=bilinear, vmap=_vmap)
