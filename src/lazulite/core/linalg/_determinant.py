"""Determinants."""

from typing import Any

from lazulite import _native
from lazulite._native import array, float32
from lazulite.core.kit.host import ArrayType
from lazulite.core.kit.op import StreamOrDevice, op
from lazulite.core.linalg._matrices import MatrixRoutine, adjoint, check_shape, finite_only
from lazulite.core.linalg._solve import Inverse


def _inner(a: array, b: array) -> array:
    return (a * b).sum((-2, -1))


def _keeping_nan(a: Any, result: Any) -> Any:
    """Some LAPACKs take a NaN pivot for zero, and call the matrix singular."""
    import numpy as np

    return np.where(np.isnan(a).any((-2, -1)), np.nan, result)


class _Determinant(MatrixRoutine):
    name = "det"

    def output_types(self, inputs: list[ArrayType]) -> list[ArrayType]:
        return [(shape[:-2], dtype) for shape, dtype in inputs]

    def compute(self, *inputs: Any) -> list[object]:
        import numpy as np

        return [_keeping_nan(inputs[0], np.linalg.det(inputs[0]))]

    def differentiate(self, a: array, da: array, *outputs: array) -> list[array]:
        return [_inner(_Cofactors().apply(a)[0], da)]


class _Cofactors(MatrixRoutine):
    """The gradient of the determinant, which exists at singular matrices too."""

    name = "det"

    def compute(self, *inputs: Any) -> list[object]:
        import numpy as np

        a, poison = finite_only(inputs[0].astype(np.float64))
        determinant = np.linalg.det(a)[..., None, None]
        if np.all(determinant != 0):
            return [determinant * np.linalg.inv(a).mT + poison]
        u, s, vt = np.linalg.svd(a)
        all_but_one = np.where(np.eye(a.shape[-1], dtype=bool), 1, s[..., None, :]).prod(-1)
        orientation = np.sign(np.linalg.det(u @ vt))[..., None, None]
        return [orientation * (u * all_but_one[..., None, :]) @ vt + poison]

    def differentiate(self, a: array, da: array, *outputs: array) -> list[array]:
        cofactors, inverse = outputs[0], adjoint(_InverseForDerivative().apply(a)[0])
        return [
            _inner(inverse, da)[..., None, None] * cofactors - inverse @ adjoint(da) @ cofactors
        ]


class _InverseForDerivative(Inverse):
    name = "det"
    failure = "At a singular matrix, det has only its first derivative here, and slogdet has none."


class _LogDeterminant(MatrixRoutine):
    name = "slogdet"

    def output_types(self, inputs: list[ArrayType]) -> list[ArrayType]:
        return [(shape[:-2], dtype) for shape, dtype in inputs] * 2

    def compute(self, *inputs: Any) -> list[object]:
        import numpy as np

        return [_keeping_nan(inputs[0], part) for part in np.linalg.slogdet(inputs[0])]

    def differentiate(self, a: array, da: array, *outputs: array) -> list[array | None]:
        return [None, _inner(adjoint(_InverseForDerivative().apply(a)[0]), da)]


def _apply(routine: MatrixRoutine, a: array) -> list[array]:
    check_shape(routine.name, a, square=True)
    if a.dtype.kind == "c":
        raise ValueError(f"[linalg.{routine.name}] Expected real matrices, got {a.dtype.name}.")
    results = routine.apply(a.astype(_native.promote_types(a.dtype, float32)))
    return [result.astype(a.dtype) for result in results] if a.dtype.kind == "f" else results


@op
def det(a: array, *, stream: StreamOrDevice = None) -> array:
    """The determinant of each real square matrix; float32 for integers."""
    return _apply(_Determinant(), a)[0]


@op
def slogdet(a: array, *, stream: StreamOrDevice = None) -> tuple[array, array]:
    """The sign of the determinant and the log of its magnitude: 0 and -inf if it is zero."""
    sign, logarithm = _apply(_LogDeterminant(), a)
    return sign, logarithm
