"""Normalisations as functions. Channels are the last axis."""

import math

import lazulite.core as mx
from lazulite.core.kit.arguments import normalize_axis
from lazulite.core.kit.op import Axes, StreamOrDevice, op
from lazulite.ops._common import at_least, float_dtype, require_shape, wide, widened

__all__ = ["batch_norm", "group_norm", "normalize", "weight_norm"]


def _affine(name: str, x: mx.array, weight: mx.array | None, bias: mx.array | None) -> mx.array:
    if weight is not None:
        require_shape(name, "a weight", weight, x.shape[-1:])
        x = x * weight
    if bias is not None:
        require_shape(name, "a bias", bias, x.shape[-1:])
        x = x + bias
    return x


@op
def group_norm(
    x: mx.array,
    num_groups: int,
    weight: mx.array | None = None,
    bias: mx.array | None = None,
    eps: float = 1e-5,
    *,
    stream: StreamOrDevice = None,
) -> mx.array:
    """Standardises each example of (batch, ..., channels) over space and a run of channels.

    With as many groups as channels, it is instance normalisation.
    """
    dtype = float_dtype("group_norm", x, weight, bias)
    x = wide(x, dtype)
    if x.ndim < 2 or x.shape[-1] % at_least("group_norm", "a num_groups", num_groups, 1):
        raise ValueError(
            f"[group_norm] Expected (batch, ..., channels) in {num_groups} groups, not {x.shape}."
        )
    groups = mx.unflatten(x, -1, (num_groups, x.shape[-1] // num_groups)).moveaxis(-2, 1)
    standard = mx.fast.layer_norm(groups.flatten(2), None, None, eps).reshape(groups.shape)
    return _affine("group_norm", standard.moveaxis(1, -2).flatten(-2), weight, bias).astype(dtype)


@op
def batch_norm(
    x: mx.array,
    running_mean: mx.array,
    running_var: mx.array,
    weight: mx.array | None = None,
    bias: mx.array | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    stream: StreamOrDevice = None,
) -> tuple[mx.array, mx.array, mx.array]:
    """Standardises each channel of (batch, ..., channels), and returns the running statistics too.

    In `training` it uses the batch's statistics, and moves the running ones towards them by the
    fraction `momentum`. The running statistics have no gradient.
    """
    dtype = float_dtype("batch_norm", x, weight, bias)
    x = wide(x, dtype)
    if x.ndim < 2:
        raise ValueError(f"[batch_norm] Expected (batch, ..., channels), not {x.shape}.")
    running = [mx.stop_gradient(each) for each in (running_mean, running_var)]
    for each in running:
        require_shape("batch_norm", "running statistics", each, x.shape[-1:])
    mean, variance = (wide(each, dtype) for each in running)
    if training:
        count = at_least("batch_norm", "a count for each channel", math.prod(x.shape[:-1]), 2)
        axes = tuple(range(x.ndim - 1))
        mean, variance = x.mean(axes), x.var(axes)
        seen = (mx.stop_gradient(mean), mx.stop_gradient(variance) * (count / (count - 1)))
        running = [
            ((1 - momentum) * wide(old, dtype) + momentum * new).astype(old.dtype)
            for old, new in zip(running, seen, strict=True)
        ]
    y = _affine("batch_norm", (x - mean) * mx.rsqrt(variance + eps), weight, bias)
    return y.astype(dtype), running[0], running[1]


@op
def normalize(
    x: mx.array,
    ord: float = 2,
    axis: int = -1,
    eps: float = 1e-12,
    *,
    stream: StreamOrDevice = None,
) -> mx.array:
    """`x` divided by its norm along `axis`, which counts as at least `eps`."""
    dtype, (x,) = widened("normalize", x)
    return (x / mx.maximum(mx.linalg.norm(x, ord, axis, keepdims=True), eps)).astype(dtype)


@op
def weight_norm(
    direction: mx.array, length: mx.array, axis: int | None = 0, *, stream: StreamOrDevice = None
) -> mx.array:
    """`direction`, with each slice along `axis` scaled to its `length`; for None, all of it."""
    dtype, (direction, length) = widened("weight_norm", direction, length)
    others: Axes = None
    if axis is not None:
        axis = normalize_axis("weight_norm", axis, direction.ndim)
        others = tuple(i for i in range(direction.ndim) if i != axis)
    norms = mx.sqrt(mx.sum(mx.square(direction), others, keepdims=True))
    if length.size != norms.size:
        raise ValueError(f"[weight_norm] Expected {norms.size} lengths, not {length.shape}.")
    return (direction * (length.reshape(norms.shape) / norms)).astype(dtype)
