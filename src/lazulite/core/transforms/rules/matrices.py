"""Matrix products, LU factorisation and triangular solves."""

import math
from typing import Any

from lazulite import _native as native
from lazulite._native import Node, array, matmul, solve_triangular
from lazulite.core.transforms.building import (
    adjoint,
    broadcast_to,
    conj,
    filled,
    iota,
    take_along,
    total,
    where,
)
from lazulite.core.transforms.registry import Tangents, register
from lazulite.core.transforms.rules.patterns import bilinear, broadcasting, stacked


def is_transposed(a: array) -> bool:
    node = native.producer(a)
    return node is not None and node.op == "transpose" and node.attributes["axes"][-1] != a.ndim - 1


def contract(left: array, right: array, like: array) -> array:
    """`left.T @ right`, summed over the batch axes along which `like` was broadcast.

    Those axes join the rows, so that a shared weight's gradient is one product. It is computed
    transposed if `like` is a transposed view, and so comes out in the weight's own layout.
    """
    rank = max(left.ndim, right.ndim)
    own = (1,) * (rank - like.ndim) + like.shape[:-2]
    left, right = (a if a.ndim == rank else a[(None,) * (rank - a.ndim)] for a in (left, right))
    summed = [axis for axis, size in enumerate(own) if size == 1]
    if summed:
        kept = [axis for axis in range(rank - 2) if axis not in summed]

        def fold(a: array) -> array:
            rows = math.prod(a.shape[axis] for axis in (*summed, -2))
            shape = (*[a.shape[axis] for axis in kept], rows, a.shape[-1])
            return native.reshape(native.transpose(a, [*kept, *summed, rank - 2, rank - 1]), shape)

        left, right = fold(left), fold(right)
    if is_transposed(like):
        result = matmul(right.swapaxes(-1, -2), left).swapaxes(-1, -2)
    else:
        result = matmul(left.swapaxes(-1, -2), right)
    return result if result.ndim == like.ndim else native.reshape(result, like.shape)


def _matmul_vjp(node: Node, cotangents: list[Any], needed: list[bool]) -> Tangents:
    (a, b), (g,) = node.inputs, cotangents
    da = None
    if needed[0] and a.shape[:-2] == g.shape[:-2]:
        da = matmul(g, adjoint(b))
    elif needed[0]:
        da = contract(g.swapaxes(-1, -2), adjoint(b), a)
    return [da, contract(conj(a), g, b) if needed[1] else None]


register("matmul", vjp=_matmul_vjp, jvp=bilinear, vmap=broadcasting)


def _triangle(a: array, upper: bool, strict: bool) -> array:
    above = iota(a.shape[-1]) - iota(a.shape[-2], 1)
    return where((above if upper else -above) >= int(strict), a, 0)


def _solve_vjp(node: Node, cotangents: list[Any], needed: list[bool]) -> Tangents:
    (a, _), (x,) = node.inputs, node.outputs
    upper, unit = node.attributes["upper"], node.attributes["unit_diagonal"]
    db = solve_triangular(adjoint(a), cotangents[0], not upper, unit)
    return [-_triangle(db @ adjoint(x), upper, unit) if needed[0] else None, db]


def _solve_jvp(node: Node, tangents: list[Any]) -> Tangents:
    (a, _), (x,), (da, db) = node.inputs, node.outputs, tangents
    upper, unit = node.attributes["upper"], node.attributes["unit_diagonal"]
    change = total([db, None if da is None else -(_triangle(da, upper, unit) @ x)])
    return [None if change is None else solve_triangular(a, change, upper, unit)]


register("solve_triangular", vjp=_solve_vjp, jvp=_solve_jvp, vmap=stacked)


def _square_factors(packed: array) -> tuple[array, array]:
    """L (m, m) and U (n, n), continued with the identity where the matrix is not square."""
    *batch, m, n = packed.shape
    k, starts, steps = min(m, n), [0] * packed.ndim, [1] * packed.ndim

    def corner(part: array, size: int) -> array:
        blank = filled(0, (*batch, size, size), packed.dtype)
        return native.slice_update(blank, part, starts, part.shape, steps)

    lower = where(iota(m) == iota(m, 1), 1, _triangle(corner(packed[..., :k], m), False, True))
    upper = _triangle(corner(packed[..., :k, :], n), True, False)
    return lower, where((iota(n) == iota(n, 1)) & (iota(n) >= k), 1, upper)


def _destinations(swaps: array, rows: int) -> array:
    """Where the swaps take each row of the matrix."""
    swaps = native.cast(swaps, native.int32)
    places = broadcast_to(iota(rows), (*swaps.shape[:-1], rows))
    for step in range(swaps.shape[-1]):
        other = swaps[..., step : step + 1]
        places = where(places == step, other, where(places == other, step, places))
    return places


def _take_rows(a: array, rows: array) -> array:
    return take_along(a, native.broadcast(rows[..., None], a.shape), a.ndim - 2)


def _between(left: array, a: array, right: array, upper_left: bool) -> array:
    """inv(left) @ a @ inv(right), for a lower and an upper triangle, in either order."""
    a = solve_triangular(left, a, upper_left, False)
    return solve_triangular(right.swapaxes(-1, -2), a.swapaxes(-1, -2), upper_left, False).swapaxes(
        -1, -2
    )


# With P A = L U and F = inv(L) P dA inv(U): dL = L strictly_lower(F), and dU = upper(F) U.


def _lu_jvp(node: Node, tangents: list[Any]) -> Tangents:
    packed, swaps = node.outputs
    lower, upper = _square_factors(packed)
    origins = native.sort("argsort", _destinations(swaps, packed.shape[-2]), -1)
    f = _between(lower, _take_rows(tangents[0], origins), upper, False)
    return [lower @ _triangle(f, False, True) + _triangle(f, True, False) @ upper, None]


def _lu_vjp(node: Node, cotangents: list[Any], needed: list[bool]) -> Tangents:
    (packed, swaps), g = node.outputs, cotangents[0]
    if g is None:
        return [None]
    lower, upper = map(adjoint, _square_factors(packed))
    f = _triangle(lower @ g, False, True) + _triangle(g @ upper, True, False)
    return [_take_rows(_between(lower, f, upper, True), _destinations(swaps, packed.shape[-2]))]


register("lu_factor", vjp=_lu_vjp, jvp=_lu_jvp, vmap=stacked)
