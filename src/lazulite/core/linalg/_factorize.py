"""The triangular factorisations: Cholesky, QR and LU."""

import math
from typing import Any

from lazulite import _native
from lazulite._native import array, uint32
from lazulite.core.kit.host import ArrayType, HostRoutine
from lazulite.core.kit.op import StreamOrDevice, op
from lazulite.core.linalg._matrices import (
    MatrixRoutine,
    adjoint,
    check_matrices,
    finite_only,
    hermitian,
    on_diagonal,
)
from lazulite.core.ops.elementwise import where
from lazulite.core.ops.matrices import tril, triu


class _Cholesky(MatrixRoutine):
    name = "cholesky"
    failure = "The matrix is not positive semidefinite."

    def compute(self, *inputs: Any) -> list[object]:
        import numpy as np

        a, poison = finite_only(np.tril(inputs[0]))
        try:
            return [np.tril(np.linalg.cholesky(a) + poison)]
        except np.linalg.LinAlgError:
            # LAPACK stops at a zero pivot. If b.T @ b is a, then the R of b's QR is a factor too.
            values, vectors = np.linalg.eigh(a.astype(np.float64))
            rounding = 10 * a.shape[-1] * np.finfo(a.dtype).eps * values[..., -1]
            if np.any(values[..., 0] < -rounding):
                raise
            r = np.linalg.qr(np.sqrt(np.maximum(values, 0))[..., None] * vectors.mT).R
            signs = np.where(np.linalg.diagonal(r) < 0, -1, 1)
            return [np.tril(r.mT * signs[..., None, :] + poison)]

    def differentiate(self, a: array, da: array, *outputs: array) -> list[array]:
        (factor,) = outputs
        left = _native.solve_triangular(factor, hermitian(da, upper=False), False, False)
        both = _native.solve_triangular(factor, adjoint(left), False, False)
        return [factor @ where(on_diagonal(both), both / 2, tril(both))]


class _QR(MatrixRoutine):
    name = "qr"

    def output_types(self, inputs: list[ArrayType]) -> list[ArrayType]:
        (*batch, m, n), dtype = inputs[0]
        return [((*batch, m, min(m, n)), dtype), ((*batch, min(m, n), n), dtype)]

    def compute(self, *inputs: Any) -> list[object]:
        import numpy as np

        return list(np.linalg.qr(inputs[0]))

    def differentiate(self, a: array, da: array, *outputs: array) -> list[array]:
        q, r = outputs
        k = q.shape[-1]
        # Q depends on the first k columns alone. x is their tangent times the inverse of their R.
        x = adjoint(
            _native.solve_triangular(adjoint(r[..., :k]), adjoint(da[..., :k]), False, False)
        )
        inside = adjoint(q) @ x
        rotation = tril(inside, -1) - adjoint(tril(inside, -1))
        return [q @ (rotation - inside) + x, triu(adjoint(q) @ da - rotation @ r)]


class _RowPlaces(HostRoutine):
    """The place to which LU's row swaps take each of `rows` rows."""

    name = "lu"

    def __init__(self, rows: int) -> None:
        self.rows = rows

    def output_types(self, inputs: list[ArrayType]) -> list[ArrayType]:
        return [((*inputs[0][0][:-1], self.rows), uint32)]

    def __call__(self, *inputs: array) -> list[object]:
        (pivots,) = inputs
        batch = pivots.shape[:-1]
        swaps = iter(pivots.reshape(pivots.size).tolist())
        places = []
        for _ in range(math.prod(batch)):
            order = list(range(self.rows))
            for row in range(pivots.shape[-1]):
                other = next(swaps)
                order[row], order[other] = order[other], order[row]
            places += sorted(range(self.rows), key=order.__getitem__)
        return [array(places, uint32).reshape(*batch, self.rows)]


@op
def cholesky(a: array, upper: bool = False, *, stream: StreamOrDevice = None) -> array:
    """The lower triangular L with `L @ L.T == a`, or with `upper` its transpose.

    `a` must be positive semidefinite, and only that same triangle of it is read.
    """
    check_matrices("cholesky", a, square=True)
    return adjoint(_Cholesky().apply(adjoint(a))[0]) if upper else _Cholesky().apply(a)[0]


@op
def qr(a: array, *, stream: StreamOrDevice = None) -> tuple[array, array]:
    """Q (m, k) with orthonormal columns and the upper triangular R (k, n), where k = min(m, n)."""
    check_matrices("qr", a, square=False)
    q, r = _QR().apply(a)
    return q, r


@op
def lu_factor(a: array, *, stream: StreamOrDevice = None) -> tuple[array, array]:
    """LU with partial pivoting: U and the rest of L in one matrix, and the pivots.

    In step i, row i was swapped with row `pivots[i]`. L's diagonal is all ones.
    """
    check_matrices("lu_factor", a, square=False)
    packed, pivots = _native.lu_factor(a)
    return packed, pivots


@op
def lu(a: array, *, stream: StreamOrDevice = None) -> tuple[array, array, array]:
    """Row indices p, and L (m, k) and U (k, n) with k = min(m, n), such that `L[p] @ U == a`."""
    check_matrices("lu", a, square=False)
    packed, pivots = _native.lu_factor(a)
    k = min(a.shape[-2:])
    lower, upper = packed[..., :k], packed[..., :k, :]
    (places,) = _RowPlaces(a.shape[-2]).apply(_native.stop_gradient(pivots))
    return places, where(on_diagonal(lower), 1, tril(lower)), triu(upper)
