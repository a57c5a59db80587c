"""Products in which an index chooses a matrix for each row."""

import math
from typing import Any

from lazulite import _native as native
from lazulite._native import Node, array, gather_mm
from lazulite.core.transforms.building import (
    align,
    all_batched,
    batch_size,
    broadcast_to,
    iota,
    unbroadcast,
)
from lazulite.core.transforms.registry import Tangents, register
from lazulite.core.transforms.rules.matrices import is_transposed
from lazulite.core.transforms.rules.patterns import bilinear


def pooled(left: array, right: array, index: array, like: array) -> array:
    """For each matrix of the stack `like`, the outer products of the rows that chose it, summed.

    As with `contract`, it comes out in the layout of `like`.
    """
    batch = left.shape[:-1]
    rows = math.prod(batch)
    left, right = (native.reshape(a, (rows, a.shape[-1])) for a in (left, right))
    index = native.reshape(broadcast_to(index, batch), (rows,))
    if is_transposed(like):
        return native.gather_mm_backward(right, left, index, len(like)).swapaxes(1, 2)
    return native.gather_mm_backward(left, right, index, len(like))


def _in_own_stack(index: array, count: int, size: int) -> array:
    """Indices with a batch, made to point into `size` stacks of `count` that lie end to end."""
    # Looking them up checks their range, and counts negative ones from the end.
    checked = native.gather(iota(count), [index], (0,), 0)
    return checked + iota(size, index.ndim - 1) * count


def _with_operands(node: Node, x: array, parts: list[array], index: array) -> list[array]:
    """The node's product of other operands, whose index may have a wider dtype."""
    if node.op == "gather_mm":
        return [gather_mm(x, parts[0], index)]
    if node.op == "gather_block_mm":
        return [native.block_matmul(x, parts[0], index=index, **node.attributes)]
    words, scales, biases = parts
    return [native.quantized_matmul(x, words, scales, biases, index=index, **node.attributes)]


def gathered_vmap(node: Node, inputs: list[array], batched: list[bool]) -> list[array]:
    """The vmap of a product whose inputs are the rows, the parts of a stack, and the index."""
    rank, parts = node.outputs[0].ndim, inputs[1:-1]
    x, index = align(inputs[0], batched[0], rank), align(inputs[-1], batched[-1], rank - 1)
    if any(batched[1:-1]):
        parts = [native.flatten(part, 0, 1) for part in all_batched(parts, batched[1:-1])]
        index = index if batched[-1] else align(index[None], True, rank - 1)
        index = _in_own_stack(index, len(node.inputs[1]), batch_size(inputs, batched))
    return _with_operands(node, x, parts, index)


def _vjp(node: Node, cotangents: list[Any], needed: list[bool]) -> Tangents:
    (x, stack, index), (g,) = node.inputs, cotangents
    dx = unbroadcast(gather_mm(g, stack.swapaxes(1, 2), index), x) if needed[0] else None
    if not needed[1]:
        return [dx, None, None]
    sums = pooled(broadcast_to(x, (*g.shape[:-1], x.shape[-1])), g, index, stack)
    return [dx, native.cast(sums, stack.dtype), None]


def _backward_vjp(node: Node, cotangents: list[Any], needed: list[bool]) -> Tangents:
    (left, right, index), (g,) = node.inputs, cotangents
    return [
        gather_mm(right, g.swapaxes(1, 2), index) if needed[0] else None,
        gather_mm(left, g, index) if needed[1] else None,
        None,
    ]


def _backward_vmap(node: Node, inputs: list[array], batched: list[bool]) -> list[array]:
    size, count = batch_size(inputs, batched), node.attributes["count"]
    left, right, index = all_batched(inputs, batched)
    left, right, index = (
        native.flatten(a, 0, 1) for a in (left, right, _in_own_stack(index, count, size))
    )
    sums = native.gather_mm_backward(left, right, index, size * count)
    return [native.unflatten(sums, 0, (size, count))]


register("gather_mm", vjp=_vjp, jvp=bilinear, vmap=gathered_vmap)
register("gather_mm_backward", vjp=_backward_vjp, jvp=bilinear, vmap=_backward_vmap)
