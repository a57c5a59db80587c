"""Linear algebra. A matrix is the last two axes of an array, and any others are a batch.

Factorisations take float32 and float64; `svd` and the eigenvalue routines take complex64 too. All
are lazy, so a singular matrix is reported when the result is evaluated.
"""

from lazulite.core.linalg._determinant import det, slogdet
from lazulite.core.linalg._factorize import cholesky, lu, lu_factor, qr
from lazulite.core.linalg._solve import cholesky_inv, inv, solve, solve_triangular, tri_inv
from lazulite.core.linalg._spectral import eig, eigh, eigvals, eigvalsh, pinv, svd
from lazulite.core.linalg._vectors import cross, norm

__all__ = [
    "cholesky",
    "cholesky_inv",
    "cross",
    "det",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "inv",
    "lu",
    "lu_factor",
    "norm",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "solve_triangular",
    "svd",
    "tri_inv",
]
