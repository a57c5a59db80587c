"""Slices, gathers and their updates. The cotangent of a read is sparse, and is added in place."""

import math
from collections.abc import Callable
from typing import Any

from lazulite import _native as native
from lazulite._native import Node, array
from lazulite.core.transforms.building import (
    align,
    all_batched,
    batch_size,
    conj,
    convert,
    filled,
    iota,
    move_axis,
    ops,
    or_zeros,
    shifted,
    unbroadcast,
    where,
)
from lazulite.core.transforms.registry import Cotangents, Tangents, register
from lazulite.core.transforms.rules.patterns import linear


def _written_back(
    like: array, g: array, read: Callable[[array], array], write: Callable[[array, array], array]
) -> Cotangents:
    def add_to(so_far: array | None) -> array:
        return write(or_zeros(so_far, like), g if so_far is None else read(so_far) + g)

    return [add_to]


def _with_batch(a: array, inputs: list[array], batched: list[bool]) -> array:
    """The first input, repeated if it lacks the batch."""
    return a if batched[0] else native.broadcast(a, (batch_size(inputs, batched), *a.shape))


# Slices with fixed bounds


def _bounds(node: Node) -> list[Any]:
    given = node.attributes
    return [given["starts"], given["stops"], given["steps"]]


def _batch_bounds(node: Node, size: int) -> list[Any]:
    return [[first, *rest] for first, rest in zip((0, size, 1), _bounds(node), strict=True)]


def _slice_vjp(node: Node, cotangents: list[Any], needed: list[bool]) -> Cotangents:
    bounds = _bounds(node)
    return _written_back(
        node.inputs[0],
        cotangents[0],
        lambda a: native.slice(a, *bounds),
        lambda a, update: native.slice_update(a, update, *bounds),
    )


def _slice_update_vjp(node: Node, cotangents: list[Any], needed: list[bool]) -> Tangents:
    (g,), bounds = cotangents, _bounds(node)
    # A copy, made first, leaves the cotangent free to be overwritten.
    part = unbroadcast(native.copy(native.slice(g, *bounds)), node.inputs[1]) if needed[1] else None
    return [native.slice_update(g, array(0, g.dtype), *bounds) if needed[0] else None, part]


def _slice_update_vmap(node: Node, inputs: list[array], batched: list[bool]) -> list[array]:
    a = _with_batch(inputs[0], inputs, batched)
    update = align(inputs[1], batched[1], a.ndim - 1)
    return [native.slice_update(a, update, *_batch_bounds(node, a.shape[0]))]


register(
    "slice",
    vjp=_slice_vjp,
    jvp=linear(),
    vmap=lambda node, inputs, batched: [
        native.slice(inputs[0], *_batch_bounds(node, inputs[0].shape[0]))
    ],
)
register("slice_update", vjp=_slice_update_vjp, jvp=linear(2), vmap=_slice_update_vmap)


# Slices that start where an array says


def _window(starts: array, axes: list[int], shape: tuple[int, ...]) -> list[array]:
    """Indices into a batch of arrays, for slices of `shape` that each have their own start."""
    size, rank = starts.shape[0], len(shape)
    columns = native.reshape(native.cast(starts, native.int64), (size, len(axes), *[1] * rank))
    indices = [iota(length, rank - 1 - axis) for axis, length in enumerate(shape)]
    for column, axis in enumerate(axes):
        start = columns[:, column]
        # A negative start must not wrap around as an index would.
        indices[axis] = where(start < 0, 2**62, start) + indices[axis]
    return [iota(size, rank), *indices]


def _dynamic_slice_vjp(node: Node, cotangents: list[Any], needed: list[bool]) -> Cotangents:
    (a, starts), (g,), axes = node.inputs, cotangents, node.attributes["axes"]
    return _written_back(
        a,
        g,
        lambda a: native.dynamic_slice(a, starts, axes, g.shape),
        lambda a, update: native.dynamic_slice_update(a, update, starts, axes),
    )


def _dynamic_slice_vmap(node: Node, inputs: list[array], batched: list[bool]) -> list[array]:
    a, starts = _with_batch(inputs[0], inputs, batched), inputs[1]
    axes, shape = node.attributes["axes"], node.outputs[0].shape
    if batched[1]:
        return [native.gather(a, _window(starts, axes, shape), range(a.ndim), 0)]
    return [native.dynamic_slice(a, starts, shifted(axes), (a.shape[0], *shape))]


def _dynamic_update_vjp(node: Node, cotangents: list[Any], needed: list[bool]) -> Tangents:
    (_, update, starts), (g,), axes = node.inputs, cotangents, node.attributes["axes"]
    part = native.copy(native.dynamic_slice(g, starts, axes, update.shape)) if needed[1] else None
    blank = native.broadcast(array(0, g.dtype), update.shape)
    return [native.dynamic_slice_update(g, blank, starts, axes) if needed[0] else None, part]


def _dynamic_update_vmap(node: Node, inputs: list[array], batched: list[bool]) -> list[array]:
    a, update, starts = all_batched(inputs, batched)
    axes = node.attributes["axes"]
    if batched[2]:
        indices = _window(starts, axes, update.shape[1:])
        return [native.scatter("scatter", a, update, indices, range(a.ndim), 0)]
    return [native.dynamic_slice_update(a, update, inputs[2], shifted(axes))]


register("dynamic_slice", vjp=_dynamic_slice_vjp, jvp=linear(), vmap=_dynamic_slice_vmap)
register("dynamic_slice_update", vjp=_dynamic_update_vjp, jvp=linear(2), vmap=_dynamic_update_vmap)


# Gathers and scatters


class _Places:
    """The elements that a gather or scatter node picks."""

    def __init__(self, node: Node) -> None:
        given = node.attributes
        self.axes: list[int] = list(given["axes"])
        self.position: int = given["position"]
        self.indices = node.inputs[1 if node.op == "gather" else 2 :]
        self.rank = max((index.ndim for index in self.indices), default=0)

    def gather(self, a: array) -> array:
        return native.gather(a, self.indices, self.axes, self.position)

    def scatter(self, op: str, a: array, updates: array) -> array:
        return native.scatter(op, a, updates, self.indices, self.axes, self.position)

    def last_writes(self, a: array) -> array:
        """Which updates no later one overwrites, shaped to broadcast against the updates."""
        sizes, axes = [a.shape[axis] for axis in self.axes], range(len(self.axes))
        table = filled(0, sizes, native.int64)
        shape = native.gather(table, self.indices, axes, 0).shape
        turns = native.reshape(iota(math.prod(shape)), shape)
        table = native.scatter("scatter", table, turns, self.indices, axes, 0)
        last = native.gather(table, self.indices, axes, 0) == turns
        return native.reshape(last, (*shape, *[1] * (a.ndim - len(axes) - self.position)))

    def in_batch(self, indices: list[array], batched: list[bool], size: int) -> list[Any]:
        """The indices and axes with which each example picks from its own array."""
        aligned = [align(i, has, self.rank) for i, has in zip(indices, batched, strict=True)]
        return [[iota(size, self.rank), *aligned], [0, *shifted(self.axes)], self.position]


def _gather_vjp(node: Node, cotangents: list[Any], needed: list[bool]) -> Cotangents:
    a, places = node.inputs[0], _Places(node)
    return [lambda so_far: places.scatter("scatter_add", or_zeros(so_far, a), cotangents[0])]


def _gather_vmap(node: Node, inputs: list[array], batched: list[bool]) -> list[array]:
    (a, *indices), places = inputs, _Places(node)
    if not any(batched[1:]):
        return [native.gather(a, indices, shifted(places.axes), places.position + 1)]
    indices, axes, position = places.in_batch(indices, batched[1:], batch_size(inputs, batched))
    if not batched[0]:
        indices, axes = indices[1:], places.axes
    return [move_axis(native.gather(a, indices, axes, position), position, 0)]


def _scatter_vmap(node: Node, inputs: list[array], batched: list[bool]) -> list[array]:
    a, indices, places = _with_batch(inputs[0], inputs, batched), inputs[2:], _Places(node)
    rank = a.ndim - 1 - len(places.axes) + places.rank
    if not any(batched[2:]):
        updates, axes = align(inputs[1], batched[1], rank), shifted(places.axes)
        return [native.scatter(node.op, a, updates, indices, axes, places.position + 1)]
    updates = align(inputs[1] if batched[1] else inputs[1][None], True, rank)
    updates = move_axis(updates, 0, places.position)
    return [native.scatter(node.op, a, updates, *places.in_batch(indices, batched[2:], len(a)))]


def _scatter_vjp(node: Node, cotangents: list[Any], needed: list[bool]) -> Tangents:
    (a, updates, *indices), (g,), places = node.inputs, cotangents, _Places(node)
    part = None
    if needed[1]:
        part = places.gather(g)
        if any(index.size > 1 for index in indices):
            part = where(places.last_writes(a), part, 0)
        part = unbroadcast(part, updates)
    return [places.scatter("scatter", g, array(0, g.dtype)) if needed[0] else None, part]


def _scatter_add_vjp(node: Node, cotangents: list[Any], needed: list[bool]) -> Tangents:
    (g,) = cotangents
    return [g, unbroadcast(_Places(node).gather(g), node.inputs[1]) if needed[1] else None]


def _combining(op: str, slopes: Callable[[Node, _Places], tuple[array, array]]) -> None:
    """Register a scatter, given the result's slopes in the array and in each update."""

    def vjp(node: Node, cotangents: list[Any], needed: list[bool]) -> Tangents:
        (g,), places = cotangents, _Places(node)
        of_array, of_updates = map(conj, slopes(node, places))
        return [
            convert(g * of_array, g.dtype) if needed[0] else None,
            unbroadcast(places.gather(g) * of_updates, node.inputs[1]) if needed[1] else None,
        ]

    def jvp(node: Node, tangents: list[Any]) -> Tangents:
        a, places = node.inputs[0], _Places(node)
        own, added = (
            None if t is None else convert(t * slope, a.dtype)
            for t, slope in zip(tangents, slopes(node, places), strict=False)
        )
        return [own if added is None else places.scatter("scatter_add", or_zeros(own, a), added)]

    register(op, vjp=vjp, jvp=jvp, vmap=_scatter_vmap)


def _winners(node: Node, places: _Places) -> tuple[array, array]:
    """Equal updates share the result. An element that ties with them counts in full, as in MLX."""
    (a, updates, *_), (y,) = node.inputs, node.outputs
    dtype = native.promote_types(a.dtype, native.float32)
    own, added = (
        native.cast((x == result) | ops["isnan"](x), dtype)
        for x, result in ((a, y), (updates, places.gather(y)))
    )
    ties = places.scatter("scatter_add", filled(0, a.shape, dtype), added)
    return own, added / ops["maximum"](places.gather(ties), 1)


def _other_factors(node: Node, places: _Places) -> tuple[array, array]:
    """The product of all other factors, which sets zeros apart so as not to divide by them."""
    a, updates, *_ = node.inputs
    is_zero = updates == 0
    nonzero, zero = where(is_zero, 1, updates), where(is_zero, updates, 0)

    def combined(op: str, start: int, values: array) -> array:
        return places.scatter(op, filled(start, a.shape, values.dtype), values)

    # Products and sums of the zeros have no value, but they carry the second derivatives.
    zeros = places.gather(combined("scatter_add", 0, native.cast(is_zero, native.int32)))
    product_of_zeros = places.gather(combined("scatter_prod", 1, where(is_zero, updates, 1)))
    other_zero = places.gather(combined("scatter_add", 0, zero)) - zero
    of_zeros = where(
        is_zero, where(zeros == 1, 1, where(zeros == 2, other_zero, 0)), product_of_zeros
    )
    of_rest = places.gather(places.scatter("scatter_prod", a, nonzero)) / nonzero
    return combined("scatter_prod", 1, updates), of_zeros * of_rest


register("gather", vjp=_gather_vjp, jvp=linear(), vmap=_gather_vmap)
register("scatter", vjp=_scatter_vjp, jvp=linear(2), vmap=_scatter_vmap)
register("scatter_add", vjp=_scatter_add_vjp, jvp=linear(2), vmap=_scatter_vmap)
_combining("scatter_prod", _other_factors)
_combining("scatter_max", _winners)
_combining("scatter_min", _winners)
