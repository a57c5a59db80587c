"""Reductions, and softmax."""

import math
from collections.abc import Callable
from typing import Any

from lazulite import _native as native
from lazulite._native import Node, array
from lazulite.core.transforms.building import (
    broadcast_to,
    conj,
    convert,
    ops,
    shifted,
    sum_over,
    where,
    widen,
)
from lazulite.core.transforms.registry import Tangents, register, register_flat
from lazulite.core.transforms.rules.patterns import linear, stacked


def _kept(node: Node, reduced: array) -> array:
    """An array of the result's shape, in a form that broadcasts against the input."""
    given = node.attributes
    if given["keepdims"] or not reduced.ndim:
        return reduced
    return native.expand_dims(reduced, given["axes"])


def _summed(node: Node, terms: array) -> array:
    return convert(native.reduce("sum", terms, **node.attributes), node.outputs[0].dtype)


def _reduce_batch(node: Node, inputs: list[array], batched: list[bool]) -> list[array]:
    given = node.attributes
    return [native.reduce(node.op, inputs[0], shifted(given["axes"]), given["keepdims"])]


def _sum_vjp(node: Node, cotangents: list[Any], needed: list[bool]) -> Tangents:
    (x,) = node.inputs
    return [broadcast_to(convert(_kept(node, cotangents[0]), x.dtype), x.shape)]


def _weighted(op: str, weigh: Callable[[Node, array], array]) -> None:
    """Register a reduction, given how it scales the change of each element."""

    def vjp(node: Node, cotangents: list[Any], needed: list[bool]) -> Tangents:
        (x,), (g,) = node.inputs, cotangents
        return [convert(conj(weigh(node, conj(_kept(node, g)))), x.dtype)]

    register(
        op, vjp=vjp, jvp=lambda node, t: [_summed(node, weigh(node, t[0]))], vmap=_reduce_batch
    )


def _by_other_factors(node: Node, change: array) -> array:
    """Multiplies the factors before by those after, since dividing would fail at a zero."""
    (x,), axes = node.inputs, node.attributes["axes"]
    order = [axis for axis in range(x.ndim) if axis not in axes] + list(axes)
    moved = native.transpose(widen(x), order)
    count = math.prod(x.shape[axis] for axis in axes)
    rows = native.reshape(moved, (*moved.shape[: x.ndim - len(axes)], count))
    before, after = (native.scan("cumprod", rows, -1, reverse, False) for reverse in (False, True))
    others = native.reshape(before * after, moved.shape)
    return change * native.transpose(others, sorted(range(x.ndim), key=order.__getitem__))


def _among_ties(node: Node, change: array) -> array:
    (x,), (y,) = node.inputs, node.outputs
    chosen = (x == _kept(node, y)) | ops["isnan"](x)
    return where(chosen, widen(change) / sum_over(chosen, node.attributes["axes"]), 0)


register(
    "sum",
    vjp=_sum_vjp,
    jvp=linear(),
    vmap=_reduce_batch,
)
_weighted("prod", _by_other_factors)
_weighted("max", _among_ties)
_weighted("min", _among_ties)

for _op in ("all", "any"):
    register_flat(_op, vmap=_reduce_batch)


def _arg_reduce_batch(node: Node, inputs: list[array], batched: list[bool]) -> list[array]:
    given = node.attributes
    return [native.arg_reduce(node.op, inputs[0], given["axis"] + 1, given["keepdims"])]


for _op in ("argmax", "argmin"):
    register_flat(_op, vmap=_arg_reduce_batch)


def _through_softmax(y: array, change: array) -> array:
    weighted = widen(y) * widen(change)
    return convert(weighted - widen(y) * sum_over(weighted, -1), y.dtype)


def _probabilities(node: Node) -> array:
    return native.softmax(node.inputs[0])


register(
    "softmax",
    vjp=lambda node, g, needed: [_through_softmax(node.outputs[0], g[0])],
    jvp=lambda node, t: [_through_softmax(node.outputs[0], t[0])],
    vmap=stacked,
)
register(
    "logsumexp",
    vjp=lambda node, g, needed: [g[0] * _probabilities(node)],
    jvp=lambda node, t: [sum_over(t[0] * _probabilities(node), -1)],
    vmap=stacked,
)
