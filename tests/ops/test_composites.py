"""What the matrix does not ask of `lazulite.ops`. These tests need no PyTorch."""

import math

import numpy as np
import pytest
import scipy.special

import lazulite.core as mx
from lazulite import autograd, ops
from ops.dtypes import FULL, rounded, ulp
from ops.inputs import special_values, to_array

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

RNG = np.random.default_rng(0)
ROOT = 1.4616321449683623
BOTH_SIGNS = np.concatenate([np.geomspace(1e-30, 88, 500), np.linspace(-25, 25, 4001)])
SPECIAL = {
    "i0": BOTH_SIGNS,
    "i1": BOTH_SIGNS,
    "i0e": np.concatenate([BOTH_SIGNS, np.geomspace(88, 1e38, 200)]),
    "i1e": np.concatenate([BOTH_SIGNS, np.geomspace(88, 1e38, 200)]),
    "digamma": np.concatenate(
        [np.geomspace(1e-30, 1e38, 2000), ROOT + np.linspace(-0.4, 0.4, 999)]
    ),
    "logit": np.concatenate([np.geomspace(1e-30, 0.5, 500), np.linspace(0.001, 0.999, 2000)]),
}


def assert_within(got, wanted, dtype, ulps=16):
    errors = np.abs(np.array(got) - wanted) / ulp(wanted, dtype)
    assert errors.max() <= ulps, f"{errors.max()} ulps at {errors.argmax()}"


@pytest.mark.parametrize("dtype", FULL)
@pytest.mark.parametrize("name", SPECIAL)
def test_a_special_function_is_accurate_in_every_element(name, dtype):
    x = rounded(SPECIAL[name], dtype)
    assert_within(
        getattr(ops, name)(to_array(mx, x, dtype)), getattr(scipy.special, name)(x), dtype
    )


@pytest.mark.parametrize("name", ["i0e", "i1e", "logit"])
def test_special_values(name):
    x = special_values("float32")
    wanted = getattr(scipy.special, name)(x)
    np.testing.assert_allclose(getattr(ops, name)(mx.array(x)), wanted, rtol=2e-6, atol=1e-44)


def test_poles_and_overflow():
    x = mx.array([0.0, -0.0, -3.0, -1e20, math.inf, -math.inf, math.nan])
    wanted = [-np.inf, np.inf, np.nan, np.nan, np.inf, np.nan, np.nan]
    np.testing.assert_array_equal(ops.digamma(x), wanted)
    x = mx.array([93.0, 1e30, math.inf, -math.inf, math.nan])
    np.testing.assert_array_equal(ops.i0(x), [np.inf] * 4 + [np.nan])
    np.testing.assert_array_equal(ops.i1(x), [np.inf] * 3 + [-np.inf, np.nan])
    assert ops.i0(91.0).item() == pytest.approx(scipy.special.i0(91.0), rel=2e-6)


@pytest.mark.parametrize(
    ("function", "derivative"),
    [
        (ops.digamma, lambda x, n: scipy.special.polygamma(n, x)),
        (ops.i0, lambda x, n: scipy.special.ivp(0, x, n)),
        (ops.i1, lambda x, n: scipy.special.ivp(1, x, n)),
    ],
)
def test_higher_derivatives(function, derivative):
    x = np.array([-2.5, -0.3, 1e-3, 0.7, ROOT, 8.9, 18.9, 19.1, 300])
    for order in (1, 2, 3):
        function = mx.grad(lambda x, f=function: f(x).sum())
        got = function(mx.array(x, mx.float64))
        np.testing.assert_allclose(got, derivative(x, order), rtol=1e-11)


def test_gradients_are_finite_where_a_formula_is_not():
    zero = mx.array(0.0)
    assert [mx.grad(f)(zero).item() for f in (ops.i0, ops.i0e, ops.i1)] == [0, 0, 0.5]
    assert mx.grad(ops.i1e)(zero).item() == pytest.approx(0.5)
    assert mx.grad(ops.hypot)(zero, zero).item() == 0
    assert mx.grad(ops.logit)(zero, 1e-3).item() == 0


def test_lerp_ends_exactly():
    start, end = mx.random.normal((2, 99)) * mx.array([[1e6], [1e-3]])
    assert mx.array_equal(ops.lerp(start, end, 0), start)
    assert mx.array_equal(ops.lerp(start, end, 1), end)


def test_the_least_integer_sorts_last_in_descending_order():
    values, indices = ops.sort(mx.array([0, -128, 127, 0], mx.int8), descending=True)
    assert (values.tolist(), indices.tolist()) == ([127, 0, 0, -128], [2, 0, 3, 1])


def test_topk_is_the_start_of_a_stable_sort():
    for length in RNG.integers(16, 700, 40).tolist():
        k = int(RNG.integers(1, length // 16 + 1))
        x = mx.array(
            RNG.choice([-np.inf, 0, 1, 2, np.nan], (6, length), p=[0.9, 0.04, 0.03, 0.02, 0.01])
        )
        assert mx.array_equal(ops.topk(x, k)[1], ops.sort(x, descending=True)[1][:, :k])
    assert ops.topk(mx.zeros((0, 99)), 2)[1].shape == (0, 2)


@pytest.mark.parametrize("method", ["linear", "lower", "higher", "nearest", "midpoint"])
def test_quantiles_agree_with_numpy(method):
    for length in (1, 2, 5, 11, 64):
        x, q = RNG.normal(size=(3, length)), RNG.integers(0, 17, (2, 4)) / 16
        for given in (q, q.tolist(), mx.array(q)):
            got = ops.quantile(mx.array(x, mx.float64), given, -1, method=method)
            np.testing.assert_allclose(got, np.quantile(x, q, -1, method=method), atol=1e-14)


def test_the_median_of_infinities():
    assert (
        ops.quantile(mx.array([1, math.inf, math.inf]), [0, 0.5, 0.9]).tolist()[1:] == [np.inf] * 2
    )


def test_sets_agree_with_numpy():
    for size in (1, 16, 17, 300):
        x, y = RNG.integers(0, 2 * size, (2, size))
        assert ops.isin(mx.array(x), mx.array(y)).tolist() == np.isin(x, y).tolist()
        assert ops.bincount(mx.array(x)).tolist() == np.bincount(x).tolist()
        ours, theirs = ops.unique(mx.array(x), True, True, True), np.unique(x, True, True, True)
        assert [each.tolist() for each in ours] == [each.tolist() for each in theirs]


def test_a_long_signal_is_sampled_at_the_right_places():
    x = (mx.arange(200_001) % 2).astype(mx.float32)[None, :, None]
    y = ops.interpolate(x, 600_001, mode="linear", align_corners=True)
    np.testing.assert_allclose(y[0, -7:, 0], np.array([0, 1, 2, 3, 2, 1, 0]) / 3, atol=2e-7)


def test_dropout_keeps_its_share_and_follows_the_global_state():
    first, second = (ops.dropout(mx.ones(20_000), 0.25) for _ in range(2))
    assert mx.mean(first == 0).item() == pytest.approx(0.25, abs=0.015)
    assert not mx.array_equal(first, second)


def test_weights_that_are_not_positive_are_drawn_last():
    weights = mx.array([[0, 1e-30, -1, math.nan, 5]] * 50)
    assert mx.all(ops.multinomial(weights, 3)[:, :2] == mx.array([4, 1]))


def test_fp8_blocks_come_back_within_half_a_step():
    x = mx.random.normal((3, 40, 70)) * mx.logaddexp(mx.random.normal((3, 40, 1)) * 9, 0)
    for block in (32, (16, 32)):
        codes, scales = ops.quantize_fp8(x, block)
        least_step = ops.dequantize_fp8(mx.ones_like(codes), scales, block)
        error = mx.abs(ops.dequantize_fp8(codes, scales, block) - x)
        assert mx.all(error <= mx.maximum(mx.abs(x) / 16, least_step / 2) * 1.0001)


def test_partial_attention_merges_into_the_whole():
    q, k, v = mx.random.normal((3, 1, 2, 12, 8))
    runs = [ops.attention_with_lse(q, k[:, :, s], v[:, :, s]) for s in (slice(5), slice(5, 12))]
    results, totals = map(mx.stack, zip(*runs, strict=True))
    merged = mx.sum(results * mx.softmax(totals, 0)[..., None], 0)
    np.testing.assert_allclose(merged, ops.attention(q, k, v), atol=1e-6)


@pytest.mark.parametrize("options", [{}, {"softcap": 50.0}, {"alibi_slopes": mx.ones(4)}])
def test_decoding_from_pages_ignores_what_was_never_written(options):
    q, k, v = mx.random.normal((1, 4, 7, 8)), *mx.random.normal((2, 1, 2, 7, 8))
    table = mx.array([[2, 0, -1]])

    @mx.compile
    def step(caches, q, k, v, t):
        slot = table[0, t // 4] * 4 + t % 4
        caches = [ops.write_pages(c, x, slot) for c, x in zip(caches, (k, v), strict=True)]
        return caches, ops.paged_attention(q, *caches, table, t + 1, **options)

    caches, results = [mx.full((3, 4, 2, 8), math.nan)] * 2, []
    for t in range(7):
        caches, result = step(caches, q[:, :, t : t + 1], k[:, :, t], v[:, :, t], mx.array([t]))
        results.append(result)
    wanted = ops.attention(q, k, v, causal=True, **options)
    assert mx.allclose(mx.concatenate(results, 2), wanted, atol=1e-6)


def test_writing_pages_does_not_copy_the_cache():
    cache = mx.zeros((64, 16, 2, 8)) + 1
    mx.eval(cache)
    copied = mx.get_copied_bytes()
    for slot in range(3):
        cache = ops.write_pages(cache, mx.zeros((2, 2, 8)), mx.array([-1, slot]))
        mx.eval(cache)
    assert mx.get_copied_bytes() - copied < cache.nbytes
    assert cache[0, :4, 0, 0].tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ops.topk(x, 2, 1)[1],
        lambda x: ops.quantile(x, 0.3, 1),
        lambda x: ops.interpolate(x, scale_factor=1.5, mode="cubic"),
        lambda x: ops.avg_pool(x, 2, ceil_mode=True),
        lambda x: ops.group_norm(x, 2),
        lambda x: ops.swiglu(ops.digamma(x)),
        lambda x: ops.normalize(ops.safe_softmax(ops.hstack([x, x]), 1)),
    ],
)
def test_a_shapeless_compilation_is_right_for_other_sizes(function):
    compiled = mx.compile(function, shapeless=True)
    for shape in [(2, 5, 4), (3, 8, 6)]:
        x = mx.random.normal(shape)
        assert mx.array_equal(compiled(x), function(x))


@pytest.mark.parametrize(
    ("function", "remedy"),
    [(ops.bincount, "length="), (ops.unique, "mx.unique"), (lambda x: ops.repeat(x, x), "size=")],
)
def test_a_shape_from_values_is_refused_with_a_remedy(function, remedy):
    with pytest.raises(ValueError, match=remedy):
        mx.compile(function)(mx.array([1, 2]))


def test_an_unknown_option_of_attention_is_named_with_the_known_ones():
    with pytest.raises(TypeError, match=r"'is_causal'.* causal"):
        ops.attention(*mx.ones((3, 1, 1, 2, 4)), is_causal=True)


def test_a_tape_gives_the_same_gradient():
    def loss(x):
        spread = ops.scatter(ops.diag_embed(ops.digamma(x)), [[2], [0], [1]], x[:, None] ** 2)
        return ops.cross_entropy(spread, mx.array([2, -100, 2])) + ops.quantile(x, 0.7)

    x = mx.array([0.5, 2.0, 1.25])
    leaf = autograd.leaf(x)
    loss(leaf).backward()
    assert mx.allclose(leaf.grad, mx.grad(loss)(x)) and leaf.grad.all()


def test_inputs_are_left_as_they_were():
    x = mx.zeros((2, 2))
    for result in (ops.scatter(x, [[0], [1]], 1), ops.dropout(x, 0), ops.pad(x, [(0, 0)] * 2)):
        result += 1
    assert not x.any()
