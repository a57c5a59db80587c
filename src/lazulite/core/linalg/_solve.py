"""Linear systems and inverses."""

from collections.abc import Callable
from typing import Any

from lazulite import _native
from lazulite._native import Node, array
from lazulite.core.kit.host import ArrayType, Tangents
from lazulite.core.kit.op import StreamOrDevice, op
from lazulite.core.linalg._matrices import (
    MatrixRoutine,
    adjoint,
    check_array,
    check_matrices,
)
from lazulite.core.ops.matrices import eye
from lazulite.core.ops.shapes import broadcast_shapes, moveaxis


class Inverse(MatrixRoutine):
    name = "inv"
    failure = "The matrix is singular. pinv gives its pseudo-inverse."

    def compute(self, *inputs: Any) -> list[object]:
        import numpy as np

        return [np.linalg.inv(inputs[0])]

    def differentiate(self, a: array, da: array, *outputs: array) -> list[array]:
        return [-(outputs[0] @ da @ outputs[0])]


class Solve(MatrixRoutine):
    """x from a (..., n, n) and b (..., n, k), whose batch shapes and dtypes are the same."""

    name = "solve"
    failure = "The matrix is singular. pinv(a) @ b gives the least-squares solution."

    def output_types(self, inputs: list[ArrayType]) -> list[ArrayType]:
        return inputs[1:]

    def compute(self, *inputs: Any) -> list[object]:
        import numpy as np

        return [np.linalg.solve(*inputs)]

    def jvp(self, node: Node, tangents: Tangents) -> Tangents:
        da, residual = tangents
        if da is not None:
            moved = da @ node.outputs[0]
            residual = -moved if residual is None else residual - moved
        return [None if residual is None else self.apply(node.inputs[0], residual)[0]]

    def vjp(self, node: Node, cotangents: Tangents) -> Tangents:
        if cotangents[0] is None:
            return [None, None]
        (db,) = self.apply(adjoint(node.inputs[0]), cotangents[0])
        return [-(db @ adjoint(node.outputs[0])), db]


def _substitute(a: array, b: array, upper: bool) -> array:
    return _native.solve_triangular(a, b, upper, False)


def _solve_with(solver: Callable[[array, array], array], caller: str, a: array, b: array) -> array:
    """Checks and broadcasts a system for `solver`, which takes equal batches of matrices."""
    check_matrices(caller, a, square=True)
    check_array(caller, b)
    if not b.ndim or b.shape[-min(b.ndim, 2)] != a.shape[-1]:
        raise ValueError(
            f"[linalg.{caller}] For a of shape {a.shape}, b must have the shape "
            f"({a.shape[-1]},) or (..., {a.shape[-1]}, k), got {b.shape}."
        )
    if b.dtype.kind == "c":
        raise ValueError(f"[linalg.{caller}] Expected a real b, got {b.dtype.name}.")
    dtype = _native.promote_types(a.dtype, b.dtype)
    a, columns = a.astype(dtype), (b[:, None] if b.ndim == 1 else b).astype(dtype)

    batches = a.shape[:-2], columns.shape[:-2]
    if a.ndim == 2 and b.ndim > 2:
        # Side by side, all the systems share one factorisation.
        columns = moveaxis(columns, -2, 0)
        return moveaxis(solver(a, _native.flatten(columns, 1, -1)).reshape(columns.shape), 0, -2)
    if batches[0] != batches[1]:
        batch = broadcast_shapes(*batches)
        a, columns = (_native.broadcast(m, (*batch, *m.shape[-2:])) for m in (a, columns))
    x = solver(a, columns)
    return x[..., 0] if b.ndim == 1 else x


@op
def solve(a: array, b: array, *, stream: StreamOrDevice = None) -> array:
    """The x for which `a @ x == b`. b is a vector, or matrices whose batch broadcasts with a's."""
    return _solve_with(lambda a, b: Solve().apply(a, b)[0], "solve", a, b)


@op
def solve_triangular(
    a: array, b: array, *, upper: bool = False, stream: StreamOrDevice = None
) -> array:
    """`solve` for a lower, or `upper`, triangular `a`. The other triangle is not read."""
    return _solve_with(lambda a, b: _substitute(a, b, bool(upper)), "solve_triangular", a, b)


@op
def inv(a: array, *, stream: StreamOrDevice = None) -> array:
    """The inverse of each square matrix."""
    check_matrices("inv", a, square=True)
    return Inverse().apply(a)[0]


@op
def tri_inv(a: array, upper: bool = False, *, stream: StreamOrDevice = None) -> array:
    """The inverse of each lower, or `upper`, triangular matrix. The other triangle is not read."""
    check_matrices("tri_inv", a, square=True)
    return solve_triangular(a, eye(a.shape[-1], dtype=a.dtype), upper=upper)


@op
def cholesky_inv(a: array, upper: bool = False, *, stream: StreamOrDevice = None) -> array:
    """The inverse of the matrix whose lower, or `upper`, Cholesky factor is `a`."""
    check_matrices("cholesky_inv", a, square=True)
    inverse = tri_inv(a, upper)
    return inverse @ adjoint(inverse) if upper else adjoint(inverse) @ inverse
