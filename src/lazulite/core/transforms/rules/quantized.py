"""Packed weights, and products with them."""

from typing import Any

from lazulite import _native as native
from lazulite._native import Node, array, uint8
from lazulite.core.ops.block_types import BLOCK_TYPES_BY_CODE
from lazulite.core.ops.packing import FP8, AnyLayout, Layout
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
from lazulite.core.transforms.rules.gathered import gathered_vmap, pooled
from lazulite.core.transforms.rules.matrices import contract
from lazulite.core.transforms.rules.patterns import broadcasting, stacked

register_flat("pack_bits", vmap=stacked)
register_flat("unpack_bits", vmap=stacked)
register_flat("expand_blocks", vmap=stacked)
register_flat("fit_grids", vmap=stacked)
register_flat("round_columns", vmap=stacked)


def _index(node: Node) -> array | None:
    return node.inputs[-1] if node.op in ("gather_qmm", "gather_block_mm") else None


def _parts(node: Node) -> list[array]:
    return node.inputs[1 : 2 if "type" in node.attributes else 4]


def _layout(node: Node) -> AnyLayout:
    given = node.attributes
    if "type" in given:
        return BLOCK_TYPES_BY_CODE[given["type"]]
    group_size, bits = given["group_size"], given["bits"]
    if node.inputs[3].dtype is not uint8:
        return Layout(group_size, bits, "affine")
    if group_size == FP8.group_size:
        return FP8
    return Layout(group_size, bits, "nvfp4" if group_size == 16 else f"mxfp{bits}")


def _times_weights(node: Node, a: array, transpose: bool) -> array:
    """The product of `a` with the node's weights, which stay packed."""
    rounding = Rounding(node.attributes["activation_bits"], refine=True)
    parts, index = _parts(node), _index(node)
    return _layout(node).multiply(a, parts, index, transpose=transpose, rounding=rounding)


def _affine_cotangents(node: Node, g: array) -> list[array]:
    """Those of the scales and of the biases."""
    x, words, scales = node.inputs[:3]
    given, index = node.attributes, _index(node)
    codes = native.unpack_bits(words, given["bits"])
    x, g = broadcast_to(widen(x), (*g.shape[:-1], x.shape[-1])), widen(g)
    left, right = (g, x) if given["transpose"] else (x, g)
    dense = contract(left, right, codes) if index is None else pooled(left, right, index, codes)

    def by_group(a: array) -> array:
        groups = native.unflatten(a, -1, (scales.shape[-1], given["group_size"]))
        return native.cast(native.reduce("sum", groups, -1, False), scales.dtype)

    return [by_group(dense * codes), by_group(dense)]


def _vjp(node: Node, cotangents: list[Any], needed: list[bool]) -> Tangents:
    (g,) = cotangents
    found: list[array | None] = [None] * len(needed)
    if needed[0]:
        dx = _times_weights(node, g, not node.attributes["transpose"])
        found[0] = unbroadcast(dx, node.inputs[0])
    if _layout(node).mode == "affine" and (needed[2] or needed[3]):
        found[2:4] = _affine_cotangents(node, g)
    return found


def _jvp(node: Node, tangents: list[Any]) -> Tangents:
    # The product is linear in the activations, and in the scales and the biases together.
    terms = []
    if tangents[0] is not None:
        terms.append(_times_weights(node, tangents[0], node.attributes["transpose"]))
    if _layout(node).mode == "affine" and any(each is not None for each in tangents[2:4]):
        inputs = node.inputs
        inputs[2:4] = map(or_zeros, tangents[2:4], inputs[2:4])
        terms += node.with_inputs(inputs)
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
register("block_matmul", vjp=_vjp, jvp=_jvp, vmap=broadcasting)
register("gather_qmm", vjp=_vjp, jvp=_jvp, vmap=gathered_vmap)
register("gather_block_mm", vjp=_vjp, jvp=_jvp, vmap=gathered_vmap)
