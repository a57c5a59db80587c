"""Packed weights, and products with them."""

from typing import Any

from lazulite import _native as native
from lazulite._native import Node, array
from lazulite.core.ops.packing import multiply_packed
from lazulite.core.transforms.building import (
    align,
    broadcast_to,
    or_zeros,
    total,
    unbroadcast,
    widen,
)
from lazulite.core.transforms.registry import Tangents, register, register_flat
from lazulite.core.transforms.rules.matrices import contract
from lazulite.core.transforms.rules.patterns import stacked

register_flat("pack_bits", vmap=stacked)
register_flat("unpack_bits", vmap=stacked)


def _settings(node: Node) -> tuple[bool, int, int]:
    given = node.attributes
    return given["transpose"], given["group_size"], given["bits"]


def _vjp(node: Node, cotangents: list[Any], needed: list[bool]) -> Tangents:
    (x, words, scales, biases), (g,) = node.inputs, cotangents
    transpose, group_size, bits = _settings(node)
    dx = dscales = dbiases = None
    if needed[0]:
        dx = multiply_packed(g, words, scales, biases, not transpose, group_size, bits)
        dx = unbroadcast(dx, x)
    if (needed[2] or needed[3]) and scales.dtype.kind == "f":
        codes = native.unpack_bits(words, bits)
        x, g = broadcast_to(widen(x), (*g.shape[:-1], x.shape[-1])), widen(g)
        dense = contract(g, x, codes) if transpose else contract(x, g, codes)

        def by_group(a: array) -> array:
            groups = native.unflatten(a, -1, (scales.shape[-1], group_size))
            return native.cast(native.reduce("sum", groups, -1, False), scales.dtype)

        dscales = by_group(dense * codes) if needed[2] else None
        dbiases = by_group(dense) if needed[3] else None
    return [dx, None, dscales, dbiases]


def _jvp(node: Node, tangents: list[Any]) -> Tangents:
    # The product is linear in the activations, and in the scales and the biases together.
    (x, words, scales, biases), (dx, _, dscales, dbiases) = node.inputs, tangents
    terms = []
    if dx is not None:
        terms.append(multiply_packed(dx, words, scales, biases, *_settings(node)))
    if (dscales is not None or dbiases is not None) and scales.dtype.kind == "f":
        terms += node.with_inputs([x, words, or_zeros(dscales, scales), or_zeros(dbiases, biases)])
    return [total(terms)]


def _vmap(node: Node, inputs: list[array], batched: list[bool]) -> list[array]:
    rank = node.outputs[0].ndim
    x, *weights = (align(a, has, rank) for a, has in zip(inputs, batched, strict=True))
    if any(batched[1:]):
        # The three parts of the weights do not broadcast against each other.
        leading = weights[batched[1:].index(True)].shape[:-1]
        weights = [broadcast_to(a, (*leading, a.shape[-1])) for a in weights]
    return node.with_inputs([x, *weights])


register("quantized_matmul", vjp=_vjp, jvp=_jvp, vmap=_vmap)
