import itertools

import numpy as np
import pytest
import scipy.linalg

import lazulite.core as mx
from lazulite.core import linalg

SQUARE, TALL, WIDE = (2, 3, 3), (2, 5, 3), (2, 3, 5)
INF = float("inf")


def normal(seed, shape, dtype=mx.float64):
    rng = np.random.default_rng(seed)
    a = rng.normal(size=shape)
    return mx.array(a + 1j * rng.normal(size=shape) if dtype is mx.complex64 else a, dtype)


def adjoint(a):
    return mx.conjugate(a).swapaxes(-1, -2)


def shifted(a):
    """Far from singular, and with either triangle standing for a positive definite matrix."""
    return a + 6 * mx.eye(a.shape[-1], dtype=a.dtype)


def projector(columns):
    return columns @ adjoint(columns)


def singular_parts(a):
    """What `svd` determines uniquely: the values, a rank-one term, and both null spaces."""
    u, s, vh = linalg.svd(a)
    k = s.shape[-1]
    return s, u[..., 1:2] @ vh[..., 1:2, :], projector(u[..., k:]), projector(adjoint(vh)[..., k:])


def eigen_parts(a, **options):
    values, vectors = linalg.eigh(a, **options)
    return values, projector(vectors[..., :1])


def general_eigen_parts(a):
    values, vectors = linalg.eig(a)
    return mx.exp(values / 4).sum(-1), projector(vectors)


def flat(result):
    parts = result if isinstance(result, tuple) else (result,)
    return mx.concatenate([part.reshape(part.size) for part in parts])


DIFFERENTIABLE = {
    "inv": (lambda a: linalg.inv(shifted(a)), [SQUARE]),
    "tri_inv": (lambda a: linalg.tri_inv(shifted(a), upper=True), [SQUARE]),
    "cholesky_inv": (lambda a: linalg.cholesky_inv(shifted(a)), [SQUARE]),
    "solve": (lambda a: linalg.solve(shifted(a[..., :3]), a[..., 3:]), [WIDE]),
    "solve for b": (lambda b: linalg.solve(shifted(normal(9, (3, 3))), b), [WIDE, (3,)]),
    "solve for a": (lambda a: linalg.solve(shifted(a), normal(9, 3)), [SQUARE]),
    "solve_triangular": (lambda a: linalg.solve_triangular(shifted(a[..., :3]), a), [WIDE]),
    "cholesky": (lambda a: linalg.cholesky(shifted(a)), [SQUARE]),
    "cholesky upper": (lambda a: linalg.cholesky(shifted(a), upper=True), [SQUARE]),
    "det": (linalg.det, [SQUARE]),
    "slogdet": (linalg.slogdet, [SQUARE]),
    "qr": (linalg.qr, [SQUARE, TALL, WIDE]),
    "lu": (lambda a: linalg.lu(a)[1:], [SQUARE, TALL, WIDE]),
    "eigh": (eigen_parts, [SQUARE]),
    "eigvalsh": (lambda a: linalg.eigvalsh(a, "U"), [SQUARE]),
    "svd": (singular_parts, [SQUARE, TALL, WIDE]),
    "singular values": (lambda a: linalg.svd(a, compute_uv=False), [TALL, WIDE]),
    "pinv": (linalg.pinv, [SQUARE, TALL, WIDE]),
    "pinv of rank 2": (lambda a: linalg.pinv(a[..., :2] @ a[..., :2, :]), [TALL, WIDE]),
    "cross": (lambda a: linalg.cross(a, a[0, ::-1, :2]), [SQUARE]),
    "vector norms": (
        lambda a: tuple(linalg.norm(a, p, -1) for p in (None, 1, 3, 0.5, -2, INF)),
        [WIDE],
    ),
    "matrix norms": (
        lambda a: tuple(linalg.norm(a, p, (2, 1)) for p in ("fro", "nuc", 2, -2, 1)),
        [WIDE],
    ),
}


def check_derivatives(function, x, order, step, tolerance):
    """Both modes agree with central differences, and so, in turn, do their own derivatives."""
    direction = normal(order, x.shape, x.dtype)
    cotangent = normal(order + 10, function(x).shape, function(x).dtype)

    def forward(x):
        return mx.jvp(function, [x], [direction])[1][0]

    def reverse(x):
        return mx.vjp(function, [x], [cotangent])[1][0]

    expected = np.array(function(x + step * direction) - function(x - step * direction)) / (
        2 * step
    )
    scale = np.linalg.norm(expected)
    np.testing.assert_allclose(forward(x), expected, rtol=0, atol=tolerance * scale)
    assert reverse(x).dtype is x.dtype
    error = np.vdot(reverse(x), direction).real - np.vdot(cotangent, expected).real
    assert abs(error) <= tolerance * scale * np.linalg.norm(cotangent)
    if order > 1:
        check_derivatives(forward, x, order - 1, step, tolerance)
        check_derivatives(reverse, x, order - 1, step, tolerance)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_derivatives_match_finite_differences(name):
    function, shapes = DIFFERENTIABLE[name]
    for shape in shapes:
        check_derivatives(lambda a: flat(function(a)), normal(5, shape), 2, 1e-6, 1e-6)


@pytest.mark.parametrize(
    ("function", "shape", "dtype"),
    [
        (lambda a: eigen_parts(a, UPLO="U"), SQUARE, mx.complex64),
        (singular_parts, SQUARE, mx.complex64),
        (singular_parts, TALL, mx.complex64),
        (singular_parts, WIDE, mx.complex64),
        (general_eigen_parts, SQUARE, mx.complex64),
        (general_eigen_parts, SQUARE, mx.float32),
        (lambda a: mx.square(linalg.eigvals(a)).sum(-1), SQUARE, mx.float32),
        (lambda a: (linalg.norm(a), linalg.norm(a, 3, 0)), WIDE, mx.complex64),
    ],
)
def test_complex_derivatives_match_finite_differences(function, shape, dtype):
    check_derivatives(lambda a: flat(function(a)), normal(5, shape, dtype), 2, 1e-3, 5e-3)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_vmap_and_compile_change_nothing(name):
    function, (shape, *_) = DIFFERENTIABLE[name]
    gradient = mx.grad(lambda a: mx.sin(flat(function(a))).sum())
    batch = normal(0, (*shape, 2))
    for f in (lambda a: flat(function(a)), gradient):
        expected = np.stack([f(batch[..., i]) for i in range(2)])
        np.testing.assert_allclose(mx.vmap(f, -1)(batch), expected, rtol=1e-9, atol=1e-11)
        np.testing.assert_allclose(mx.compile(f)(batch[..., 0]), expected[0], rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize(("dtype", "tolerance"), [(mx.float32, 2e-5), (mx.float64, 1e-13)])
def test_factors_multiply_back(dtype, tolerance):
    def same(got, expected):
        assert got.dtype is dtype
        np.testing.assert_allclose(got, np.broadcast_to(expected, got.shape), atol=tolerance)

    shapes = itertools.product([(), (2, 1), (0,)], [0, 1, 4, 9], [0, 1, 4, 9])
    for seed, (batch, m, n) in enumerate(shapes):
        a, k = normal(seed, (*batch, n, m), dtype).swapaxes(-1, -2), min(m, n)
        q, r = linalg.qr(a)
        same(q @ mx.triu(r), a)
        same(adjoint(q) @ q, np.eye(k))
        u, s, vh = linalg.svd(a)
        same((u[..., :k] * s[..., None, :]) @ vh[..., :k, :], a)
        same(projector(u), np.eye(m))
        same(projector(vh), np.eye(n))
        same(a @ linalg.pinv(a) @ a, a)
        rows, lower, upper = linalg.lu(a)
        same(mx.take_along_axis(mx.tril(lower), rows[..., None], -2) @ mx.triu(upper), a)
        if m != n:
            continue
        same(shifted(a) @ linalg.inv(shifted(a)), np.eye(n))
        same(shifted(a) @ linalg.solve(shifted(a), a), a)
        positive = projector(a) / 9 + mx.eye(n, dtype=dtype)
        values, vectors = linalg.eigh(positive)
        same((vectors * values[..., None, :]) @ adjoint(vectors), positive)
        same(projector(linalg.cholesky(positive)), positive)
        for upper in (False, True):
            inverse = linalg.cholesky_inv(linalg.cholesky(positive, upper), upper)
            same(inverse @ positive, np.eye(n))
        sign, logarithm = linalg.slogdet(positive)
        same(sign * mx.exp(logarithm) / linalg.det(positive), 1)


def test_lu_and_triangular_solves_match_scipy():
    a, b = normal(0, (70, 70)), normal(1, (70, 5))
    for got, expected in zip(linalg.lu_factor(a), scipy.linalg.lu_factor(a), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-11)
    for upper in (False, True):
        expected = scipy.linalg.solve_triangular(shifted(a), b, lower=not upper)
        np.testing.assert_allclose(linalg.solve_triangular(shifted(a), b, upper=upper), expected)


def test_systems_broadcast():
    for left, right in [((), (3,)), ((4,), (3,)), ((), (4, 2, 3, 5)), ((4, 1), (2, 3, 5))]:
        a, b = mx.tril(shifted(normal(0, (*left, 3, 3)))), normal(1, right, mx.float32)
        for solver in (linalg.solve, linalg.solve_triangular):
            np.testing.assert_allclose(solver(a, b), np.linalg.solve(a, b), rtol=1e-10)


def test_the_other_triangle_is_not_read():
    a = shifted(normal(0, (3, 3)))
    spoiled = mx.where(mx.tri(3) > 0, a, mx.nan)
    for function in (linalg.cholesky, linalg.eigvalsh, linalg.tri_inv, linalg.cholesky_inv):
        np.testing.assert_array_equal(function(spoiled), function(mx.tril(a)))


def test_cholesky_takes_semidefinite_matrices():
    for a in (mx.zeros((2, 2)), mx.ones((3, 3)), projector(normal(0, (2, 5, 2), mx.float32))):
        factor = linalg.cholesky(a)
        np.testing.assert_allclose(projector(mx.tril(factor)), a, atol=1e-5)
        assert (mx.diagonal(factor, 0, -2, -1) >= 0).all()


def test_nan_spoils_only_its_own_matrix():
    a = mx.stack([mx.eye(3), mx.full((3, 3), mx.nan)])
    for function in (linalg.cholesky, linalg.eigvalsh, linalg.inv, linalg.det):
        result = function(a)
        assert result[0].tolist() == function(a[0]).tolist()
        assert mx.isnan(result[1]).any()


def test_derivatives_that_exist_at_awkward_matrices():
    singular = mx.array([[1.0, 2], [2, 4]])
    np.testing.assert_allclose(mx.grad(linalg.det)(singular), [[4, -2], [-2, 1]], atol=1e-6)
    # Eigenvalues that repeat harm only the derivatives of their vectors.
    for values in (lambda a: linalg.eigh(a)[0], lambda a: linalg.svd(a)[1]):
        gradient = mx.grad(lambda a, values=values: values(a).sum())(mx.eye(3))
        np.testing.assert_allclose(gradient, np.eye(3), atol=1e-6)


def test_derivatives_that_do_not_exist_are_not_zero():
    assert not mx.isfinite(mx.grad(lambda a: linalg.eigh(a)[1][0, 1])(mx.eye(2))).all()
    with pytest.raises(RuntimeError, match="singular"):
        mx.eval(mx.grad(lambda a: linalg.slogdet(a)[1])(mx.ones((2, 2))))


def test_norms_match_numpy():
    for dtype in (mx.float64, mx.complex64):
        a = normal(0, (3, 4, 5), dtype)
        a[0, 0, 0] = 0
        vector = itertools.product([None, 0, 1, 2, 3, 0.5, -1, -2.5, INF, -INF], [0, -1, (1,)])
        matrix = itertools.product([None, "fro", "nuc", 1, -1, 2, -2, INF, -INF], [(0, 2), (-1, 1)])
        for (order, axis), keep in itertools.product(
            [*vector, *matrix, (None, None)], [False, True]
        ):
            with np.errstate(divide="ignore"):
                expected = np.linalg.norm(a, order, axis, keep)
            got = np.array(linalg.norm(a, order, axis, keep))
            assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
            np.testing.assert_allclose(got, expected, rtol=30 * np.finfo(got.dtype).eps)


@pytest.mark.parametrize(
    ("dtype", "powers"),
    [
        (mx.float16, [-22, 13]),
        (mx.bfloat16, [-120, 125]),
        (mx.float32, [-147, -100, 0, 70, 125]),
        (mx.float64, [-1070, -600, 600, 1021]),
    ],
)
def test_norm_covers_the_range_of_its_dtype(dtype, powers):
    for power in powers:
        a = mx.array([3 * 2.0**power, -4 * 2.0**power], dtype)
        assert linalg.norm(a).dtype is dtype
        assert linalg.norm(a).item() == 5 * 2.0**power
        tolerance = 2 * mx.finfo(dtype).eps
        assert mx.grad(linalg.norm)(a).tolist() == pytest.approx([0.6, -0.8], rel=tolerance)


def test_extreme_norms_keep_their_second_derivatives_and_high_orders():
    for scale in (2.0**-90, 2.0**90):
        a = mx.array([3 * scale, 4 * scale])
        curvature = mx.jvp(mx.grad(linalg.norm), [a], [mx.array([1.0, 0])])[1][0]
        np.testing.assert_allclose(curvature, np.array([16, -12]) / 125 / scale, rtol=1e-5)
        assert linalg.norm(a, 500).item() / scale == pytest.approx(4)
        assert linalg.norm(a, -500).item() / scale == pytest.approx(3)
        assert linalg.norm(a * 1j).item() == 5 * scale


def test_norms_of_special_values():
    for order in (None, 3):
        assert linalg.norm(mx.zeros(0), order).item() == 0
        assert linalg.norm(mx.array([1, -INF]), order).item() == INF
        assert mx.isnan(linalg.norm(mx.array([1, mx.nan]), order))
        assert mx.grad(lambda a, p=order: linalg.norm(a, p))(mx.zeros(2)).tolist() == [0, 0]
    assert linalg.norm(mx.array([3 * 10**8, 4 * 10**8])).item() == pytest.approx(5e8)


def test_cross_matches_numpy():
    a, b = normal(0, (4, 3, 1)), normal(1, (3, 5))
    np.testing.assert_allclose(linalg.cross(a, b, -2), np.cross(a, b, axis=-2))
    assert linalg.cross(mx.array([1, 2]), mx.array([3, 4])).tolist() == [0, 0, -2]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: linalg.inv(mx.ones((2, 2))), "singular"),
        (lambda: linalg.solve(mx.ones((2, 2)), mx.ones(2)), "singular"),
        (lambda: linalg.tri_inv(mx.zeros((2, 2))), "singular"),
        (lambda: linalg.cholesky(-mx.eye(2)), "not positive semidefinite"),
        (lambda: linalg.svd(mx.full((2, 2), INF)), "inf or NaN"),
        (lambda: linalg.eigvals(mx.full((2, 2), mx.nan)), "inf or NaN"),
    ],
)
def test_a_bad_matrix_is_reported_on_evaluation(call, message):
    result = call()
    with pytest.raises(RuntimeError, match=message):
        mx.eval(result)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: linalg.qr(mx.ones(3)), "Expected matrices"),
        (lambda: linalg.det(mx.ones((2, 3))), "square"),
        (lambda: linalg.inv(mx.eye(2, dtype=mx.float16)), "float32 or float64"),
        (lambda: linalg.slogdet(mx.eye(2) * 1j), "real"),
        (lambda: linalg.solve(mx.eye(2), mx.ones(3)), "b must have the shape"),
        (lambda: linalg.eigh(mx.eye(2), "lower"), "UPLO"),
        (lambda: linalg.norm(mx.ones((2, 2, 2)), 2), "one axis or two"),
        (lambda: linalg.norm(mx.ones((2, 2)), 3), "matrix norm"),
        (lambda: linalg.norm(mx.ones(2), "fro"), "vector norm"),
        (lambda: linalg.cross(mx.ones(4), mx.ones(4)), "size 2 or 3"),
        (lambda: linalg.cross(mx.ones((3, 3)), mx.ones(3), 0), "from the end"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
