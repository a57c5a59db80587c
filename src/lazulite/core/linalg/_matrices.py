"""What the matrix routines share: checks, errors, and small steps on batches of matrices."""

from collections.abc import Sequence
from typing import Any

from lazulite import _native
from lazulite._native import Dtype, Node, array, complex64, float32, float64
from lazulite.core.kit.host import ArrayType, HostRoutine, Tangents
from lazulite.core.ops.elementwise import conjugate, real, where
from lazulite.core.ops.matrices import diagonal, eye, tril, triu


class LinAlgError(RuntimeError, ValueError):
    """A matrix has no such factorisation. MLX raises the first base, and NumPy the second."""


class MatrixRoutine(HostRoutine):
    """A LAPACK routine of one batch of matrices. By default it returns one of the same type."""

    failure = "LAPACK did not converge."

    def output_types(self, inputs: list[ArrayType]) -> Sequence[ArrayType]:
        return inputs[:1]

    def __call__(self, *inputs: array) -> Sequence[object]:
        import numpy as np

        try:
            return super().__call__(*inputs)
        except np.linalg.LinAlgError:
            raise LinAlgError(f"[linalg.{self.name}] {self.failure}") from None

    def jvp(self, node: Node, tangents: Tangents) -> Tangents:
        if tangents[0] is None:
            return [None] * len(node.outputs)
        return list(self.differentiate(node.inputs[0], tangents[0], *node.outputs))

    def differentiate(self, a: array, da: array, *outputs: array) -> Sequence[array | None]:
        """The outputs' tangents when `a` moves along `da`."""
        raise NotImplementedError


def check_array(caller: str, a: object) -> None:
    if not isinstance(a, array):
        raise TypeError(f"[linalg.{caller}] Expected an array, got {type(a).__name__}.")


def check_shape(caller: str, a: array, *, square: bool) -> None:
    check_array(caller, a)
    if a.ndim < 2 or (square and a.shape[-1] != a.shape[-2]):
        expected = "square matrices (..., n, n)" if square else "matrices (..., m, n)"
        raise ValueError(f"[linalg.{caller}] Expected {expected}, got the shape {a.shape}.")


def check_matrices(caller: str, a: array, *, square: bool, complex: bool = False) -> None:
    check_shape(caller, a, square=square)
    if a.dtype not in (float32, float64) and not (complex and a.dtype is complex64):
        expected = "float32, float64 or complex64" if complex else "float32 or float64"
        raise ValueError(f"[linalg.{caller}] Expected {expected}, got {a.dtype.name}.")


def real_dtype(dtype: Dtype) -> Dtype:
    return float32 if dtype is complex64 else dtype


def finite_only(a: Any) -> tuple[Any, Any]:
    """For NumPy matrices: `a` with identities in the places of those that hold inf or NaN, on
    which LAPACK may fail, and for each matrix a term, 0 or NaN, to add to its results."""
    import numpy as np

    finite = np.isfinite(a).all((-2, -1), keepdims=True)
    if not finite.all():
        a = np.where(finite, a, np.eye(*a.shape[-2:], dtype=a.dtype))
    return a, np.where(finite, 0, np.nan).astype(a.real.dtype)


def adjoint(a: array) -> array:
    """The conjugate transpose."""
    return (conjugate(a) if a.dtype is complex64 else a).swapaxes(-1, -2)


def diagonal_of(a: array) -> array:
    return diagonal(a, 0, -2, -1)


def on_diagonal(a: array) -> array:
    """A mask of the diagonal of a's matrices."""
    rows, columns = a.shape[-2:]
    return eye(rows, columns, dtype=_native.bool_)


def hermitian(a: array, upper: bool) -> array:
    """The Hermitian matrix that one triangle of `a` stands for."""
    triangle = triu(a, 1) if upper else tril(a, -1)
    return where(on_diagonal(a), real(a), triangle + adjoint(triangle))


def divide_by_gaps(a: array, values: array) -> array:
    """`a[i, j] / (values[j] - values[i])`, and zero on the diagonal."""
    gaps = where(on_diagonal(a), 1, values[..., None, :] - values[..., :, None])
    return where(on_diagonal(a), 0, a / gaps)
