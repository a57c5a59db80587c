"""Packed weights, and products with them."""

from typing import Any

from lazulite import _native as native
from lazulite._native import Node, array, uint8
from lazulite.core.ops.block_types import BLOCK_TYPES_BY_CODE
from lazulite.core.ops.packing import AnyLayout, Layout
from lazulite.core.ops.rounding import Rounding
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
from lazulite.core.transforms.rules.patterns import broadcasting, stacked

register_flat("pack_bits", vmap=stacked)
register_flat("unpack_bits", vmap=stacked)
register_flat("expand_blocks", vmap=stacked)


def _layout(node: Node) -> AnyLayout:
    given = node.attributes
    if node.op == "block_matmul":
        return BLOCK_TYPES_BY_CODE[given["type"]]
    group_size, bits = given["group_size"], given["bits"]
    if node.inputs[2].dtype is not uint8:
        return Layout(group_size, bits, "affine")
    return Layout(group_size, bits, "nvfp4" if group_size == 16 else f"mxfp{bits}")


def _times_weights(node: Node, a: array, transpose: bool) -> array:
    """The product of `a` with the node's weights, which stay packed."""
    rounding = Rounding(node.attributes["activation_bits"], refine=True)
    return _layout(node).multiply(a, node.inputs[1:], transpose, rounding)


def _input_cotangent(node: Node, g: array) -> array:
    return unbroadcast(_times_weights(node, g, not node.attributes["transpose"]), node.inputs[0])


def _vjp(node: Node, cotangents: list[Any], needed: list[bool]) -> Tangents:
    (x, words, scales, _), (g,) = node.inputs, cotangents
    given = node.attributes
    transpose, group_size, bits = given["transpose"], given["group_size"], given["bits"]
    dx, dscales, dbiases = _input_cotangent(node, g) if needed[0] else None, None, None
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
        terms.append(_times_weights(node, dx, node.attributes["transpose"]))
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


def _block_vjp(node: Node, cotangents: list[Any], needed: list[bool]) -> Tangents:
    return [_input_cotangent(node, cotangents[0]) if needed[0] else None, None]


def _block_jvp(node: Node, tangents: list[Any]) -> Tangents:
    dx = tangents[0]
    return [None if dx is None else _times_weights(node, dx, node.attributes["transpose"])]


register("block_matmul", vjp=_block_vjp, jvp=_block_jvp, vmap=broadcasting)
