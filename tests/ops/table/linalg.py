"""Norms, factorisations and solvers."""

import numpy as np
import scipy.linalg

from ops.dtypes import (
    COMPLEX,
    FULL,
    HALVES,
    INEXACT,
    SIGNED,
    floating,
    real_floating,
    real_part,
    same,
)
from ops.inputs import X, between, distinct, ordinary, whole_axes
from ops.pytorch import torch
from ops.rows import BadIndex, Row, case


def adjoint(xp, a):
    return xp.conjugate(xp.swapaxes(a, -1, -2))


def rotation(rng, shape, dtype):
    return np.linalg.qr(ordinary(rng, shape, dtype))[0]


# These matrices are well conditioned and have distinct spectra, so that tolerances can be tight.


@whole_axes(2)
def regular(rng, shape, dtype):
    *batch, m, n = shape
    k = min(m, n)
    left, right = rotation(rng, (*batch, m, k), dtype), rotation(rng, (*batch, n, k), dtype)
    return left * np.linspace(1, 3, k) @ right.mT


@whole_axes(2)
def definite(rng, shape, dtype):
    basis = rotation(rng, shape, dtype)
    a = basis * np.linspace(1, 3, shape[-1]) @ adjoint(np, basis)
    return (a + adjoint(np, a)) / 2


@whole_axes(2)
def heavy_diagonal(rng, shape, dtype):
    n = shape[-1]
    return ordinary(rng, shape, dtype) / (4 * n or 1) + np.diag(np.linspace(1, 3, n))


def triangle(a, upper):
    return np.triu(a) if upper else np.tril(a)


def triangular(upper):
    return whole_axes(2)(lambda *args: triangle(heavy_diagonal(*args), upper))


def on_triangle(name):
    """For ops that promise nothing about the other triangle."""

    def call(a, upper=False):
        xp = a.__array_namespace__()
        return getattr(xp.linalg, name)((xp.triu if upper else xp.tril)(a), upper)

    return call


def on_hermitian(name):
    """Derivatives are defined for changes that keep the matrix Hermitian."""

    def call(a, **options):
        xp = a.__array_namespace__()
        square = a.ndim > 1 and a.shape[-1] == a.shape[-2] and "int" not in str(a.dtype)
        return getattr(xp.linalg, name)((a + adjoint(xp, a)) / 2 if square else a, **options)

    return {"call": call, "reference": call}


def each_matrix(function, signature):
    return np.vectorize(function, signature=signature)


def cholesky_inv(a, upper=False):
    a = triangle(a, upper)
    return np.linalg.inv(a.mT @ a if upper else a @ a.mT)


def solve_triangular(a, b, upper=False):
    return np.linalg.solve(triangle(a, upper), b)


def cross(a, b, axis=-1):
    a, b = (np.moveaxis(x, axis, -1) for x in (a, b))
    a, b = (np.concatenate([x, 0 * x[..., :1]], -1)[..., :3] for x in (a, b))
    return np.moveaxis(np.cross(a, b), -1, axis)


def norm(a, ord=None, axis=None, keepdims=False):
    # Dividing by the largest element keeps the reference itself from overflowing.
    unit = 1 if ord == 0 else np.abs(a).max(initial=0) or 1
    return np.linalg.norm(a / unit, ord, axis, keepdims) * unit


def without_phase(xp, columns):
    return columns * xp.conjugate(columns[..., :1, :])


def canonical_qr(xp, result, a):
    q, r = result
    signs = xp.sign(xp.diagonal(r, 0, -2, -1))
    return q * signs[..., None, :], r * signs[..., None]


def canonical_svd(xp, result, a, compute_uv=True):
    if not compute_uv:
        return result
    u, s, vt = result
    k = s.shape[-1]
    thin = u[..., :k]
    return (
        s,
        without_phase(xp, thin),
        thin @ vt[..., :k, :],
        u @ adjoint(xp, u),
        vt @ adjoint(xp, vt),
    )


def by_real_part(xp, values):
    """An order for eigenvalues, which tells a conjugate pair apart too."""
    return xp.argsort(xp.real(values) + xp.imag(values) / 8, axis=-1)


def canonical_eig(xp, result, a):
    values, vectors = result
    order = by_real_part(xp, values)
    vectors = xp.take_along_axis(vectors, order[..., None, :], -1)
    return xp.take_along_axis(values, order, -1), without_phase(xp, vectors)


def lapack(name, reference, cases, dtypes=FULL, ulps=32, fill=regular, **options):
    options.setdefault("refuses", ("int32", *HALVES))
    return Row(
        f"linalg.{name}", reference, cases, dtypes, fill=fill, ulps=ulps, scale="largest", **options
    )


NOT_MATRIX = case(X(3, fill=ordinary)).raises()
NOT_SQUARE = case(X(2, 3, fill=ordinary)).raises()
SINGULAR = X(2, 2, fill=lambda rng, shape, dtype: np.ones(shape))
SMALL_SQUARES = [case(X(4, 4)), case(X(2, 1, 3, 3)), case(X(1, 1)), NOT_MATRIX]
SQUARES = [*SMALL_SQUARES, NOT_SQUARE, case(X(75, 75))]
RECTANGLES = [*SMALL_SQUARES, case(X(5, 3)), case(X(2, 3, 5))]
TRIANGLES = [*SQUARES, case(X(2, 4, 4), upper=True)]
HERMITIAN = [*SMALL_SQUARES, NOT_SQUARE, case(X(3, 3), UPLO="U")]
SYSTEMS = [
    case(X(4, 4), X(4, 2, fill=ordinary)),
    case(X(4, 4), X(4, fill=ordinary)),
    case(X(2, 3, 3), X(2, 3, 5, fill=ordinary)),
    case(X(75, 75), X(75, 37, fill=ordinary)),
    case(X(3, 3), X(4, 2, fill=ordinary)).raises(),
    case(X(3, 4, fill=ordinary), X(3, 2, fill=ordinary)).raises(),
]
INF = float("inf")


ROWS = [
    Row(
        "linalg.norm",
        norm,
        [
            case(X(3, 5)),
            case(X(2, 3, 4), keepdims=True),
            case(X(3, 5), axis=0),
            case(X(0)),
            *(case(X(3, 7), order, -1) for order in (1, 2, 3, INF, -INF, 0)),
            *(case(X(7), order).on(FULL) for order in (0.5, -1)),
            *(case(X(3, 2, 4), order, (2, 0), True) for order in ("fro", 1, -1, INF, -INF)),
            *(case(X(4, 3, fill=regular), order).on(FULL) for order in (2, -2, "nuc")),
            case(X(9, fill=between(1e30, 2e30))).on("float32", "bfloat16").edge(),
            case(X(9, fill=between(1e-30, 2e-30))).on("float32", "bfloat16").edge(),
            case(X(9, fill=between(1e200, 2e200))).on("float64").edge(),
            case(X(9, fill=between(300, 400))).on("float16"),
            case(X(3), "fro").raises(),
            case(X(3, 3), 3).raises(),
            case(X(2, 2, 2), 1).raises(),
            case(X(3), axis=1).raises(BadIndex),
        ],
        ("int32", *INEXACT),
        out=real_floating,
        ulps=16,
    ).answers(
        "vectornorm",
        torch.linalg.vector_norm,
        [case(X(5, 33), order, 1) for order in (2, 1, 3, 0, np.inf, -np.inf)],
        fill=distinct(0, 2),
    ),
    Row("matrix_norm", norm, [case(X(3, 5)), case(X(3, 5), 1)], FULL, ulps=4),
    Row(
        "linalg.cross",
        cross,
        [
            case(X(4, 3), X(4, 3)),
            case(X(3, 2), X(3, 1), axis=0),
            case(X(4, 2), X(3)),
            case(X(2), X(2)),
            case(X(4), X(4)).raises(),
        ],
        SIGNED + INEXACT,
        ulps=8,
        stepwise=True,
        scale="largest",
    ),
    lapack("inv", np.linalg.inv, [*SQUARES, case(SINGULAR).raises(RuntimeError)]),
    lapack("pinv", np.linalg.pinv, RECTANGLES),
    lapack("solve", np.linalg.solve, SYSTEMS, ulps=64),
    lapack(
        "solve_triangular",
        solve_triangular,
        [*SYSTEMS, case(X(4, 4, fill=triangular(True)), X(4, 3, fill=ordinary), upper=True)],
        fill=triangular(False),
    ),
    lapack(
        "tri_inv",
        lambda a, upper=False: np.linalg.inv(triangle(a, upper)),
        TRIANGLES,
        fill=heavy_diagonal,
        call=on_triangle("tri_inv"),
    ),
    lapack("cholesky", cases=TRIANGLES, fill=definite, **on_hermitian("cholesky")),
    lapack(
        "cholesky_inv",
        cholesky_inv,
        TRIANGLES,
        fill=heavy_diagonal,
        call=on_triangle("cholesky_inv"),
    ),
    lapack("det", np.linalg.det, [*SMALL_SQUARES, NOT_SQUARE], refuses=COMPLEX, out=floating),
    lapack("slogdet", np.linalg.slogdet, SQUARES, refuses=COMPLEX, out=floating),
    lapack("qr", np.linalg.qr, RECTANGLES, canonical=canonical_qr),
    lapack(
        "svd",
        np.linalg.svd,
        [*RECTANGLES, case(X(2, 4, 3), compute_uv=False)],
        FULL + COMPLEX,
        out=(real_part, same, same, same, same),
        canonical=canonical_svd,
    ),
    lapack(
        "lu",
        each_matrix(lambda a: scipy.linalg.lu(a, p_indices=True), "(m,n)->(m),(m,k),(k,n)"),
        RECTANGLES,
        out=("uint32", same, same),
    ),
    lapack(
        "lu_factor",
        each_matrix(scipy.linalg.lu_factor, "(m,n)->(m,n),(k)"),
        [*RECTANGLES, SQUARES[-1].edge()],
        out=(same, "uint32"),
        ulps=128,
    ),
    lapack(
        "eigvalsh",
        cases=HERMITIAN,
        dtypes=FULL + COMPLEX,
        out=real_part,
        fill=definite,
        **on_hermitian("eigvalsh"),
    ),
    lapack(
        "eigh",
        cases=HERMITIAN,
        dtypes=FULL + COMPLEX,
        out=(real_part, same),
        fill=definite,
        canonical=lambda xp, result, a, **_: (result[0], without_phase(xp, result[1])),
        **on_hermitian("eigh"),
    ),
    lapack(
        "eigvals",
        np.linalg.eigvals,
        [*SMALL_SQUARES, NOT_SQUARE],
        FULL + COMPLEX,
        out="complex64",
        fill=heavy_diagonal,
        canonical=lambda xp, values, a: xp.take_along_axis(values, by_real_part(xp, values), -1),
    ),
    lapack(
        "eig",
        np.linalg.eig,
        [*SMALL_SQUARES, NOT_SQUARE],
        FULL + COMPLEX,
        out="complex64",
        fill=heavy_diagonal,
        canonical=canonical_eig,
    ),
]
