"""Eigenvalues, singular values, and what is made from them."""

from dataclasses import dataclass
from typing import Any

from lazulite import _native
from lazulite._native import array, complex64
from lazulite.core.kit.host import ArrayType
from lazulite.core.kit.op import StreamOrDevice, op
from lazulite.core.linalg._matrices import (
    LinAlgError,
    MatrixRoutine,
    adjoint,
    check_matrices,
    diagonal_of,
    divide_by_gaps,
    finite_only,
    hermitian,
    on_diagonal,
    real_dtype,
)
from lazulite.core.linalg._solve import Solve
from lazulite.core.ops.elementwise import conjugate, imag, real, sqrt, where


def _require_finite(caller: str, a: Any) -> Any:
    import numpy as np

    if not np.isfinite(a).all():
        raise LinAlgError(f"[linalg.{caller}] The matrix holds inf or NaN.")
    return a


@dataclass(eq=False, repr=False)
class _HermitianEigen(MatrixRoutine):
    upper: bool
    vectors: bool
    name = "eigh"

    def output_types(self, inputs: list[ArrayType]) -> list[ArrayType]:
        shape, dtype = inputs[0]
        return [(shape[:-1], real_dtype(dtype)), (shape, dtype)][: 1 + self.vectors]

    def compute(self, *inputs: Any) -> list[object]:
        import numpy as np

        a, poison = finite_only(np.triu(inputs[0]) if self.upper else np.tril(inputs[0]))
        if not self.vectors:
            return [np.linalg.eigvalsh(a, "U" if self.upper else "L") + poison[..., 0]]
        values, vectors = np.linalg.eigh(a, "U" if self.upper else "L")
        return [values + poison[..., 0], vectors + poison]

    def differentiate(self, a: array, da: array, *outputs: array) -> list[array]:
        values, vectors = outputs if self.vectors else _HermitianEigen(self.upper, True).apply(a)
        rotated = adjoint(vectors) @ hermitian(da, self.upper) @ vectors
        results = [real(diagonal_of(rotated)), vectors @ divide_by_gaps(rotated, values)]
        return results[: len(outputs)]


@dataclass(eq=False, repr=False)
class _Eigen(MatrixRoutine):
    vectors: bool
    name = "eig"

    def output_types(self, inputs: list[ArrayType]) -> list[ArrayType]:
        shape = inputs[0][0]
        return [(shape[:-1], complex64), (shape, complex64)][: 1 + self.vectors]

    def compute(self, *inputs: Any) -> list[object]:
        import numpy as np

        a = _require_finite(self.name, inputs[0])
        return list(np.linalg.eig(a)) if self.vectors else [np.linalg.eigvals(a)]

    def differentiate(self, a: array, da: array, *outputs: array) -> list[array]:
        values, vectors = outputs if self.vectors else _Eigen(True).apply(a)
        (rotated,) = _SolveInEigenbasis().apply(vectors, da.astype(complex64) @ vectors)
        change = vectors @ divide_by_gaps(rotated, values)
        # Each eigenvector keeps its length of 1.
        along = (conjugate(vectors) * change).sum(-2, keepdims=True)
        return [diagonal_of(rotated), change - vectors * along][: len(outputs)]


class _SolveInEigenbasis(Solve):
    name = "eig"
    failure = "The matrix has no basis of eigenvectors, and so no derivative."


@dataclass(eq=False, repr=False)
class _Singular(MatrixRoutine):
    """S alone; or U, S and Vh, where `full` makes U and Vh square."""

    vectors: bool
    full: bool = False
    name = "svd"

    def output_types(self, inputs: list[ArrayType]) -> list[ArrayType]:
        (*batch, m, n), dtype = inputs[0]
        values = ((*batch, min(m, n)), real_dtype(dtype))
        if not self.vectors:
            return [values]
        left, right = (m, n) if self.full else (min(m, n), min(m, n))
        return [((*batch, m, left), dtype), values, ((*batch, right, n), dtype)]

    def compute(self, *inputs: Any) -> list[object]:
        import numpy as np

        a = _require_finite(self.name, inputs[0])
        return list(np.linalg.svd(a, self.full)) if self.vectors else [np.linalg.svdvals(a)]

    def differentiate(self, a: array, da: array, *outputs: array) -> list[array]:
        u, s, vh = outputs if self.vectors else _Singular(True).apply(a)
        k, v = s.shape[-1], adjoint(vh)
        rotated = adjoint(u[..., :k]) @ da @ v[..., :k]
        ds = real(diagonal_of(rotated))
        if not self.vectors:
            return [ds]

        # Dividing by the difference and the sum of singular values avoids squaring them.
        sums = where(on_diagonal(rotated), 1, s[..., None, :] + s[..., :, None])
        stretch = divide_by_gaps(rotated + adjoint(rotated), s) / 2
        twist = where(on_diagonal(rotated), 0, rotated - adjoint(rotated)) / (2 * sums)
        left, right = stretch + twist, stretch - twist
        if a.dtype is complex64:
            left = left + where(on_diagonal(left), 1j * imag(rotated) / s[..., None, :], 0)
        du = _turn_basis(u, left, da @ v[..., :k], s)
        dv = _turn_basis(v, right, adjoint(da) @ u[..., :k], s)
        return [du, ds, adjoint(dv)]


def _turn_basis(basis: array, rotation: array, image: array, s: array) -> array:
    """The tangent of singular vectors: a rotation among them, and what `image` has outside them."""
    k = s.shape[-1]
    span, rest = basis[..., :k], basis[..., k:]
    if basis.shape[-2] == k:
        return span @ rotation
    outside = (image - span @ (adjoint(span) @ image)) / s[..., None, :]
    # Any basis of the rest would do, so it turns only as far as it must to stay orthogonal.
    return _native.concatenate([span @ rotation + outside, -(span @ (adjoint(outside) @ rest))], -1)


class _PseudoInverse(MatrixRoutine):
    name = "pinv"

    def output_types(self, inputs: list[ArrayType]) -> list[ArrayType]:
        (*batch, m, n), dtype = inputs[0]
        return [((*batch, n, m), dtype)]

    def compute(self, *inputs: Any) -> list[object]:
        import numpy as np

        a = _require_finite(self.name, inputs[0])
        return [np.linalg.pinv(a, rtol=10 * max(a.shape[-2:]) * np.finfo(a.dtype).eps)]

    def differentiate(self, a: array, da: array, *outputs: array) -> list[array]:
        (p,) = outputs
        if a.shape[-2] < a.shape[-1]:
            return [adjoint(self.differentiate(adjoint(a), adjoint(da), adjoint(p))[0])]
        # For a tall matrix, this order of products makes no square of its long side.
        outside_range = adjoint(da) - (adjoint(da) @ a) @ p
        turned = (adjoint(da) @ adjoint(p)) @ p
        return [-((p @ da) @ p) + (p @ adjoint(p)) @ outside_range + turned - (p @ a) @ turned]


class SquareRoot(MatrixRoutine):
    """The symmetric square root of a semidefinite matrix. Negative eigenvalues count as zero."""

    name = "sqrtm"

    def compute(self, *inputs: Any) -> list[object]:
        import numpy as np

        a, poison = finite_only(inputs[0].astype(np.float64))
        values, vectors = np.linalg.eigh((a + a.mT) / 2)
        return [(vectors * np.sqrt(np.maximum(values, 0))[..., None, :]) @ vectors.mT + poison]

    def differentiate(self, a: array, da: array, *outputs: array) -> list[array]:
        # Only sums of eigenvalues divide, so this stays finite where they repeat.
        values, vectors = eigh((a + adjoint(a)) / 2)
        sums = sqrt(values[..., None, :]) + sqrt(values[..., :, None])
        rotated = adjoint(vectors) @ (da + adjoint(da)) @ vectors
        return [vectors @ (rotated / (2 * sums)) @ adjoint(vectors)]


def _is_upper(caller: str, triangle: str) -> bool:
    if triangle not in ("L", "U", "l", "u"):
        raise ValueError(f'[linalg.{caller}] UPLO must be "L" or "U", got {triangle!r}.')
    return triangle in "Uu"


@op
def eigh(a: array, UPLO: str = "L", *, stream: StreamOrDevice = None) -> tuple[array, array]:
    """The ascending eigenvalues of a symmetric or Hermitian matrix, and eigenvectors as columns.

    Only the lower ("L") or the upper ("U") triangle is read.
    """
    check_matrices("eigh", a, square=True, complex=True)
    values, vectors = _HermitianEigen(_is_upper("eigh", UPLO), True).apply(a)
    return values, vectors


@op
def eigvalsh(a: array, UPLO: str = "L", *, stream: StreamOrDevice = None) -> array:
    """The eigenvalues of `eigh` alone, which take less time."""
    check_matrices("eigvalsh", a, square=True, complex=True)
    return _HermitianEigen(_is_upper("eigvalsh", UPLO), False).apply(a)[0]


@op
def eig(a: array, *, stream: StreamOrDevice = None) -> tuple[array, array]:
    """The eigenvalues, in no set order, and unit right eigenvectors as columns; both complex64."""
    check_matrices("eig", a, square=True, complex=True)
    values, vectors = _Eigen(True).apply(a)
    return values, vectors


@op
def eigvals(a: array, *, stream: StreamOrDevice = None) -> array:
    """The eigenvalues of `eig` alone, which take less time."""
    check_matrices("eigvals", a, square=True, complex=True)
    return _Eigen(False).apply(a)[0]


@op
def svd(a: array, compute_uv: bool = True, *, stream: StreamOrDevice = None) -> Any:
    """U (m, m), the descending singular values S, and Vh (n, n); without `compute_uv`, S alone.

    With k = min(m, n), `a` is `(U[:, :k] * S) @ Vh[:k]`.
    """
    check_matrices("svd", a, square=False, complex=True)
    return (
        tuple(_Singular(True, full=True).apply(a)) if compute_uv else _Singular(False).apply(a)[0]
    )


@op
def pinv(a: array, *, stream: StreamOrDevice = None) -> array:
    """The Moore-Penrose pseudo-inverse.

    Singular values below `10 * max(m, n) * eps` times the largest count as zero.
    """
    check_matrices("pinv", a, square=False)
    return _PseudoInverse().apply(a)[0]
