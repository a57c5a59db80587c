"""Products in which an index sends each matrix on the left to one of many on the right.

The indices are read when the product is evaluated. The rows that go to one matrix then make one
ordinary product with a view of it, so no matrix on the right is copied, and no other is read.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from lazulite import _native
from lazulite._native import Node, array, as_array, float32, int32
from lazulite.core.kit.host import ArrayType, HostRoutine, Tangents
from lazulite.core.ops.packing import AnyLayout, Layout
from lazulite.core.ops.rounding import Rounding
from lazulite.core.ops.shapes import broadcast_shapes
from lazulite.core.transforms.building import (
    adjoint,
    all_batched,
    broadcast_to,
    conj,
    iota,
    or_zeros,
    total,
    widen,
)


class Weights(Protocol):
    """How the arrays on the right make up matrices."""

    def sizes(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """The rows and columns of a matrix whose first part has this shape."""

    def multiply(self, x: array, parts: Sequence[array]) -> array: ...

    def adjoint(self, parts: Sequence[array]) -> tuple["Weights", Sequence[array]]: ...

    def cotangents(self, dense: array, parts: Sequence[array]) -> Tangents:
        """Those of the parts, from that of the matrices."""

    def tangent(self, parts: Sequence[array], tangents: Tangents) -> list[array] | None:
        """The parts of the matrices' tangent."""


class Dense:
    def sizes(self, shape: tuple[int, ...]) -> tuple[int, int]:
        return shape[-2], shape[-1]

    def multiply(self, x: array, parts: Sequence[array]) -> array:
        return _native.matmul(x, parts[0])

    def adjoint(self, parts: Sequence[array]) -> tuple[Weights, Sequence[array]]:
        return self, [adjoint(parts[0])]

    def cotangents(self, dense: array, parts: Sequence[array]) -> Tangents:
        return [_native.cast(dense, parts[0].dtype)]

    def tangent(self, parts: Sequence[array], tangents: Tangents) -> list[array] | None:
        return None if tangents[0] is None else [tangents[0]]


class Quantized(NamedTuple):
    layout: AnyLayout
    transpose: bool
    rounding: Rounding

    def sizes(self, shape: tuple[int, ...]) -> tuple[int, int]:
        rows, columns = shape[-2], self.layout.columns(shape[-1])
        return (columns, rows) if self.transpose else (rows, columns)

    def multiply(self, x: array, parts: Sequence[array]) -> array:
        return self.layout.multiply(x, parts, self.transpose, self.rounding)

    def adjoint(self, parts: Sequence[array]) -> tuple[Weights, Sequence[array]]:
        return self._replace(transpose=not self.transpose), parts

    def cotangents(self, dense: array, parts: Sequence[array]) -> Tangents:
        if not isinstance(self.layout, Layout) or self.layout.mode != "affine":
            return [None] * len(parts)
        words, scales, _ = parts
        dense = dense.swapaxes(-1, -2) if self.transpose else dense

        def by_group(a: array) -> array:
            groups = _native.unflatten(a, -1, (scales.shape[-1], self.layout.group_size))
            return _native.cast(groups.sum(-1), scales.dtype)

        codes = _native.cast(_native.unpack_bits(words, self.layout.bits), float32)
        return [None, by_group(dense * codes), by_group(dense)]

    def tangent(self, parts: Sequence[array], tangents: Tangents) -> list[array] | None:
        if self.layout.mode != "affine" or all(each is None for each in tangents[1:]):
            return None
        return [parts[0], *map(or_zeros, tangents[1:], parts[1:])]


def _runs(index: array) -> tuple[list[int], dict[int, slice]]:
    """The order that brings equal indices together, and where each index then lies."""
    places: dict[int, list[int]] = {}
    for place, value in enumerate(index.tolist()):
        places.setdefault(value, []).append(place)
    order: list[int] = []
    runs = {}
    for value, members in places.items():
        runs[value] = slice(len(order), len(order) + len(members))
        order += members
    return order, runs


def _reordered(a: array, order: list[int]) -> array:
    return a if order == list(range(len(order))) else a[array(order, int32)]


def _merged(
    inputs: list[array], axes: list[int | None], chosen: Sequence[int]
) -> tuple[list[array], int]:
    """The `chosen` inputs of a vmap rule with the batch merged into their first axis; its size."""
    batches = all_batched(inputs, [axis is not None for axis in axes])
    return [_native.flatten(batches[i], 0, 1) for i in chosen], len(batches[0])


def _offsets(size: int, length: int, step: int) -> array:
    """What makes the `length` indices of each of `size` examples point into its own matrices."""
    return _native.flatten(_native.broadcast(iota(size, 1) * step, (size, length)), 0, 1)


class _Routed(HostRoutine):
    """`x[i] @ matrices[index[i]]`, from [x (n, M, K), index (n,), *parts (count, ...)]."""

    name = "gather_mm"

    def __init__(self, weights: Weights) -> None:
        self.weights = weights

    def output_types(self, inputs: list[ArrayType]) -> Sequence[ArrayType]:
        (shape, dtype), columns = inputs[0], self.weights.sizes(inputs[2][0])[1]
        return [((*shape[:-1], columns), dtype)]

    def __call__(self, *inputs: array) -> Sequence[object]:
        x, index, *parts = inputs
        if not len(x):
            return [self.weights.multiply(x, [part[:0] for part in parts])]
        order, runs = _runs(index)
        x = _reordered(x, order)
        products = [
            self.weights.multiply(x[run], [part[chosen] for part in parts])
            for chosen, run in runs.items()
        ]
        inverse = sorted(range(len(order)), key=order.__getitem__)
        return [_reordered(_native.concatenate(products, 0), inverse)]

    def jvp(self, node: Node, tangents: Tangents) -> Tangents:
        x, index, *parts = node.inputs
        terms = [] if tangents[0] is None else self.apply(tangents[0], index, *parts)
        if changes := self.weights.tangent(parts, tangents[2:]):
            terms += self.apply(x, index, *changes)
        return [total(terms)]

    def vjp(self, node: Node, cotangents: Tangents) -> Tangents:
        (x, index, *parts), (g,) = node.inputs, cotangents
        assert g is not None
        weights, adjoints = self.weights.adjoint(parts)
        (dense,) = _Pooled(len(parts[0])).apply(conj(widen(x)), index, widen(g))
        dx = _Routed(weights).apply(g, index, *adjoints)
        return [*dx, None, *self.weights.cotangents(dense, parts)]

    def vmap(
        self, node: Node, inputs: list[array], axes: list[int | None]
    ) -> tuple[list[array], list[int | None]]:
        (x, index), size = _merged(inputs, axes, (0, 1))
        length, parts = len(node.inputs[1]), inputs[2:]
        if any(axis is not None for axis in axes[2:]):
            parts, _ = _merged(inputs, axes, range(2, len(inputs)))
            index = index + _offsets(size, length, len(node.inputs[2]))
        return [_native.unflatten(self.apply(x, index, *parts)[0], 0, (size, length))], [0]


class _Pooled(HostRoutine):
    """For each index below `count`, the sum of `x[i].T @ g[i]` over the places i that hold it.

    The inputs are [x (n, M, K), index (n,), g (n, M, N)]. This is the gradient of the matrices.
    """

    name = "gather_mm_backward"

    def __init__(self, count: int) -> None:
        self.count = count

    def output_types(self, inputs: list[ArrayType]) -> Sequence[ArrayType]:
        (left, dtype), _, (right, _) = inputs
        return [((self.count, left[-1], right[-1]), dtype)]

    def __call__(self, *inputs: array) -> Sequence[object]:
        x, index, g = inputs
        order, runs = _runs(index)
        x, g = _reordered(x, order), _reordered(g, order)
        sums = _native.broadcast(array(0, x.dtype), (self.count, x.shape[-1], g.shape[-1]))
        for chosen, run in runs.items():
            sums[chosen] = _native.flatten(x[run], 0, 1).T @ _native.flatten(g[run], 0, 1)
        return [sums]

    def jvp(self, node: Node, tangents: Tangents) -> Tangents:
        (x, index, g), (dx, _, dg) = node.inputs, tangents
        terms = [] if dx is None else self.apply(dx, index, g)
        return [total(terms + ([] if dg is None else self.apply(x, index, dg)))]

    def vjp(self, node: Node, cotangents: Tangents) -> Tangents:
        (x, index, g), (sums,) = node.inputs, cotangents
        assert sums is not None
        product = _Routed(Dense()).apply
        return [
            *product(conj(g), index, sums.swapaxes(-1, -2)),
            None,
            *product(conj(x), index, sums),
        ]

    def vmap(
        self, node: Node, inputs: list[array], axes: list[int | None]
    ) -> tuple[list[array], list[int | None]]:
        (x, index, g), size = _merged(inputs, axes, range(3))
        index = index + _offsets(size, len(node.inputs[1]), self.count)
        (sums,) = _Pooled(size * self.count).apply(x, index, g)
        return [_native.unflatten(sums, 0, (size, self.count))], [0]


def _stack(a: array) -> array:
    """`a` with exactly one batch axis."""
    return a[None] if a.ndim == 2 else a if a.ndim == 3 else _native.flatten(a, 0, -3)


def _pick(name: str, stack: array, indices: array) -> array:
    indices = as_array(indices)
    if indices.dtype.kind not in "iu":
        raise ValueError(f"[{name}] Expected integer indices, but received {indices.dtype.name}.")
    return _native.gather(stack, [indices], (0,), 0)


def picked(name: str, a: array, indices: array) -> array:
    """The matrices of `a` at `indices`, which count through all of its batch axes."""
    return _pick(name, _stack(a), indices)


def route(
    name: str,
    weights: Weights,
    x: array,
    parts: Sequence[array],
    lhs_indices: array | None,
    rhs_indices: array | None,
) -> array:
    """The products of the matrices that the indices pick, in the dtype of `x`."""
    if lhs_indices is None and rhs_indices is None:
        return weights.multiply(x, parts)
    inner, columns = weights.sizes(parts[0].shape)
    if x.ndim < 2 or x.shape[-1] != inner:
        raise ValueError(f"[{name}] Cannot multiply {x.shape} by matrices of {(inner, columns)}.")
    if lhs_indices is not None:
        x = picked(name, x, lhs_indices)
    if rhs_indices is None:
        return weights.multiply(x, parts)
    # Looking the indices up checks their range, and counts negative ones from the end.
    index = _pick(name, iota(math.prod(parts[0].shape[:-2])), rhs_indices)
    batch = broadcast_shapes(x.shape[:-2], index.shape)
    (product,) = _Routed(weights).apply(
        _stack(broadcast_to(x, (*batch, *x.shape[-2:]))),
        _native.reshape(broadcast_to(index, batch), (math.prod(batch),)),
        *map(_stack, parts),
    )
    return _native.reshape(product, (*batch, *product.shape[1:]))
