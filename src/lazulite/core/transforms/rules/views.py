"""Ops that only rearrange or join elements, and ops that make arrays from nothing."""

from collections.abc import Callable
from typing import Any

from lazulite import _native as native
from lazulite._native import Node, array
from lazulite.core.transforms.building import (
    align,
    all_batched,
    along,
    filled,
    iota,
    shifted,
    unbroadcast,
)
from lazulite.core.transforms.registry import Tangents, register, register_flat
from lazulite.core.transforms.rules.patterns import linear, stacked

Unary = Callable[[Node, array], array]


def rearrangement(op: str, back: Unary, on_batch: Unary) -> None:
    """Register a linear op of one input, given its transpose and its form for a batch."""
    register(
        op,
        vjp=lambda node, cotangents, needed: [back(node, cotangents[0])],
        jvp=linear(),
        vmap=lambda node, inputs, batched: [on_batch(node, inputs[0])],
    )


def _same_op(node: Node, a: array) -> array:
    return node.with_inputs([a])[0]


for _op in ("identity", "contiguous"):
    rearrangement(_op, lambda node, g: g, _same_op)

for _op in ("reshape", "flatten", "unflatten", "expand_dims", "squeeze"):
    rearrangement(
        _op,
        lambda node, g: native.reshape(g, node.inputs[0].shape),
        lambda node, a: native.reshape(a, (a.shape[0], *node.outputs[0].shape)),
    )


def _untranspose(node: Node, g: array) -> array:
    axes = node.attributes["axes"]
    return native.transpose(g, sorted(range(len(axes)), key=axes.__getitem__))


rearrangement(
    "transpose",
    _untranspose,
    lambda node, a: native.transpose(a, [0, *shifted(node.attributes["axes"])]),
)


def _broadcast_batch(node: Node, a: array) -> array:
    shape = node.outputs[0].shape
    return native.broadcast(align(a, True, len(shape)), (a.shape[0], *shape))


rearrangement("broadcast", lambda node, g: unbroadcast(g, node.inputs[0]), _broadcast_batch)


def _unstride(node: Node, g: array) -> array:
    (a,) = node.inputs
    places = native.as_strided(iota(a.size), **node.attributes)
    flat = native.scatter("scatter_add", filled(0, [a.size], a.dtype), g, [places], [0], 0)
    return native.reshape(flat, a.shape)


def _stride_batch(node: Node, a: array) -> array:
    given = node.attributes
    strides = (node.inputs[0].size, *given["strides"])
    return native.as_strided(a, (a.shape[0], *given["shape"]), strides, given["offset"])


rearrangement("as_strided", _unstride, _stride_batch)


def _view_derivative(node: Node, derivative: array, like: array) -> array:
    source, target = node.inputs[0].dtype, node.outputs[0].dtype
    if {source, target} != {native.float32, native.complex64}:
        raise ValueError(
            f"[view] The bytes of {source.name} read as {target.name} have no derivative. "
            "Apply `stop_gradient` to the result, or convert with `astype`."
        )
    return native.view(derivative, like.dtype)


register(
    "view",
    vjp=lambda node, g, needed: [_view_derivative(node, g[0], node.inputs[0])],
    jvp=lambda node, t: [_view_derivative(node, t[0], node.outputs[0])],
    vmap=stacked,
)


def _split(node: Node, cotangents: list[Any], needed: list[bool]) -> Tangents:
    axis, start = node.attributes["axis"], 0
    parts = []
    for a, need in zip(node.inputs, needed, strict=True):
        stop = start + a.shape[axis]
        parts.append(cotangents[0][along(axis, slice(start, stop))] if need else None)
        start = stop
    return parts


register(
    "concatenate",
    vjp=_split,
    jvp=linear(None),
    vmap=lambda node, inputs, batched: [
        native.concatenate(all_batched(inputs, batched), node.attributes["axis"] + 1)
    ],
)

for _op in ("stop_gradient", "random_bits", "arange", "placeholder"):
    register_flat(_op, vmap=stacked)
