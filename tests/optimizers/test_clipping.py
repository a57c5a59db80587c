import numpy as np
import pytest

import lazulite.core as mx
from lazulite.optimizers import clip_grad_norm

INF, NAN = float("inf"), float("nan")


def clip(g, max_norm):
    return clip_grad_norm({"w": g}, max_norm)[0]["w"]


def test_random_trees_are_scaled_together():
    rng = np.random.default_rng(0)
    for _ in range(50):
        size = 10.0 ** rng.uniform(-30, 37)
        a, b = (size * rng.normal(size=shape) for shape in [(3, 4), 5])
        norm = np.sqrt((a**2).sum() + (b**2).sum())
        max_norm = norm * rng.uniform(0, 2)
        grads = {"a": mx.array(a, mx.float32), "rest": [mx.array(b, mx.float32), mx.zeros(0), {}]}
        clipped, found = clip_grad_norm(grads, max_norm)
        factor = min(1, max_norm / (norm + 1e-6))
        np.testing.assert_allclose(found.item(), norm, rtol=1e-6)
        for ours, given in [(clipped["a"], a), (clipped["rest"][0], b)]:
            np.testing.assert_allclose(ours.tolist(), given * factor, rtol=1e-6, atol=1e-37)


def test_gradients_within_the_limit_keep_every_bit():
    g = mx.array([0.1, 1e-40, -3e20])
    assert clip(g, 1e21).tolist() == clip(g, INF).tolist() == g.tolist()


def test_types():
    grads = [mx.array([30_000], mx.float16), mx.array([2.0**15], mx.bfloat16), mx.array([60_000])]
    clipped, norm = clip_grad_norm(grads, mx.array(1.0))
    assert [a.dtype for a in (*clipped, norm)] == [mx.float16, mx.bfloat16, mx.float32, mx.float32]
    assert norm.item() == pytest.approx(np.linalg.norm([30_000, 2**15, 60_000]))
    assert clipped[0].item() == pytest.approx(30_000 / norm.item(), rel=1e-3)


def test_a_norm_past_the_largest_number_still_clips():
    clipped, norm = clip_grad_norm([mx.array([3e38, -3e38])], 2.0)
    assert norm.item() == INF
    assert clipped[0].tolist() == pytest.approx([2**0.5, -(2**0.5)])


@pytest.mark.parametrize(
    ("dtype", "powers", "error"),
    [(mx.float32, range(0, 121, 20), 1e-5), (mx.float64, range(0, 1001, 100), 5e-12)],
    ids=["float32", "float64"],
)
def test_derivatives_where_the_squares_overflow(dtype, powers, error):
    t, cotangent = mx.array(1.0, dtype), mx.array([2, -3], dtype)
    for power in powers:
        slope, fixed = (mx.array([x * 2.0**power for x in v], dtype) for v in ([3, 0], [0, 4]))

        def clipped(t, slope=slope, fixed=fixed):
            return clip(t * slope + fixed, 1.0)

        def projected(t):
            return mx.sum(clipped(t) * cotangent)

        def forward(function):
            return lambda t: mx.jvp(function, [t], [mx.ones_like(t)])[1][0]

        # The result is [3t, 4] * h, with h = 1 / d and d = sqrt(9t^2 + 16) + 1e-6 / 2^power.
        d, d1, d2 = 5 + 1e-6 / 2.0**power, 9 / 5, 144 / 125
        h, h1, h2 = 1 / d, -d1 / d**2, 2 * d1**2 / d**3 - d2 / d**2
        first, second = np.array([3 * h + 3 * h1, 4 * h1]), np.array([6 * h1 + 3 * h2, 4 * h2])

        np.testing.assert_allclose(forward(clipped)(t).tolist(), first, rtol=error)
        np.testing.assert_allclose(mx.grad(projected)(t).item(), first @ [2, -3], rtol=error)
        for outer in (mx.grad, forward):
            for inner in (mx.grad, forward):
                found = outer(inner(projected))(t).item()
                np.testing.assert_allclose(found, second @ [2, -3], rtol=error)


@pytest.mark.parametrize("dtype", [mx.float32, mx.float64], ids=["float32", "float64"])
@pytest.mark.parametrize(
    ("g", "max_norm", "factor"),
    [([0, 0], 1, 1), ([0, 0], 0, 0), ([0.25, 0.5], 1, 1), ([1e-30, 0], 1, 1), ([6, 8], INF, 1)],
)
def test_derivatives_where_the_factor_is_constant(dtype, g, max_norm, factor):
    direction = mx.array([1, 2], dtype)
    for transform in (mx.jvp, mx.vjp):
        _, (found,) = transform(lambda g: clip(g, max_norm), [mx.array(g, dtype)], [direction])
        assert found.tolist() == [factor, 2 * factor]


def test_values_that_are_not_finite_follow_the_formula():
    for g in ([INF, 1], [NAN, 1], [6, 8]):
        for max_norm in (1, INF, NAN):
            with np.errstate(invalid="ignore"):
                expected = g * np.minimum([max_norm / (np.linalg.norm(g) + 1e-6)], 1)
            found = clip(mx.array(g, mx.float32), max_norm)
            np.testing.assert_allclose(found.tolist(), expected, rtol=1e-6)


def test_no_gradients_and_a_negative_limit():
    grads, norm = clip_grad_norm({"frozen": {}}, 1.0)
    assert (grads, norm.item()) == ({"frozen": {}}, 0)
    with pytest.raises(ValueError, match="'max_norm' must be zero or more, not -1"):
        clip(mx.ones(1), -1)


def test_complex_gradients_follow_mlx(reference):
    their_core, theirs = reference("mlx.core"), reference("mlx.optimizers")
    for values in ([[3 + 4j, 1j]], [[3j]], [[1 - 2j], [5.0, 0.5]]):
        for max_norm in (1.0, 100.0):
            ours, norm = clip_grad_norm([mx.array(v) for v in values], max_norm)
            expected = theirs.clip_grad_norm([their_core.array(v) for v in values], max_norm)
            for a, b in zip([*ours, norm], [*expected[0], expected[1]], strict=True):
                np.testing.assert_allclose(np.array(a), np.array(b), 1e-6, 1e-6, strict=True)
