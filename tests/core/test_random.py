import copy
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest
from scipy import stats

import lazulite.core as mx
from lazulite import _native

SHAPES = [(), (1,), (7,), (3, 5), (0, 2), (20_001,)]


def values(a, core=mx):
    return np.array(a.astype(core.float32) if a.dtype == core.bfloat16 else a)


def compare(mlx, draw, **tolerances):
    """`draw(core, key)` gives the same dtype, shape and values with both libraries."""
    for seed in (0, 2**40 + 7):
        ours, theirs = draw(mx, mx.random.key(seed)), draw(mlx, mlx.random.key(seed))
        assert str(ours.dtype).split(".")[-1] == str(theirs.dtype).split(".")[-1]
        assert ours.shape == theirs.shape
        if tolerances:
            np.testing.assert_allclose(values(ours), values(theirs, mlx), **tolerances)
        else:
            np.testing.assert_array_equal(values(ours), values(theirs, mlx))


@pytest.fixture
def mlx(reference):
    return reference("mlx.core")


def test_a_seed_always_gives_the_same_numbers():
    # Printed by MLX 0.32.5.
    assert mx.random.key(2**40 + 5).tolist() == [256, 5]
    assert mx.random.split(mx.random.key(3)).tolist() == [
        [1024511538, 47757680],
        [2603795180, 1437962712],
    ]
    mx.random.seed(3)
    assert mx.random.uniform().item() == 0.47652584314346313
    assert mx.random.state[0].tolist() == [1024511538, 47757680]


@pytest.mark.parametrize("shape", SHAPES)
def test_exact_draws_equal_mlx(mlx, shape):
    for name in ("float32", "float16", "bfloat16"):
        compare(mlx, lambda c, k, d=name: c.random.uniform(-1.3, 2.7, shape, getattr(c, d), k))
        compare(mlx, lambda c, k, d=name: c.random.bernoulli(c.array(0.3, getattr(c, d)), shape, k))
    for low, high, name in [
        (0, 10, "int32"),
        (-128, 128, "int8"),
        (0, 256, "uint8"),
        (0, 2, "bool_"),
        (10, 0, "int32"),
        (-2.5, 3.5, "int32"),
        (100_000, 100_010, "int64"),
        (0, 2**31, "int32"),
        (0, 2**32, "uint32"),
        (-(2**40), 2**40, "int64"),
    ]:
        compare(
            mlx, lambda c, k, a=(low, high), d=name: c.random.randint(*a, shape, getattr(c, d), k)
        )
    size = int(np.prod(shape))
    compare(mlx, lambda c, k: c.random.split(k, size))
    compare(mlx, lambda c, k: c.random.permutation(size, key=k))


def test_array_parameters_equal_mlx(mlx):
    compare(mlx, lambda c, k: c.random.uniform(c.arange(3), c.array([[5], [9]]), (4, 2, 3), key=k))
    compare(mlx, lambda c, k: c.random.randint(c.array([-4, 3, 9]), c.array(7), (50, 3), key=k))
    compare(mlx, lambda c, k: c.random.bernoulli(c.arange(12).reshape(3, 4) / 8, key=k))
    compare(mlx, lambda c, k: c.random.permutation(c.arange(24).reshape(2, 3, 4), -2, k))


@pytest.mark.parametrize(
    ("name", "tolerance"), [("float32", 2e-5), ("float16", 4e-3), ("bfloat16", 3e-2)]
)
def test_continuous_draws_match_mlx(mlx, name, tolerance):
    for draw in [
        lambda c, k: c.random.normal((999,), getattr(c, name), key=k),
        lambda c, k: c.random.normal((99, 3), getattr(c, name), c.arange(3), 0.7, k),
        lambda c, k: c.random.truncated_normal(-1, 2, (999,), getattr(c, name), k),
        lambda c, k: c.random.gumbel((999,), getattr(c, name), k),
        lambda c, k: c.random.laplace((999,), getattr(c, name), 1, 0.5, k),
    ]:
        compare(mlx, draw, rtol=tolerance, atol=tolerance)


def test_wide_and_joint_normals_match_mlx(mlx):
    cov = [[[2, 0.5, 0.1], [0.5, 1, 0.2], [0.1, 0.2, 3]], [[1, 0, 0], [0, 4, 0], [0, 0, 0]]]
    for draw in [
        lambda c, k: c.random.normal((99,), c.float64, key=k),
        lambda c, k: c.random.normal((9, 2), c.complex64, 1 + 2j, 3, k),
        lambda c, k: c.random.multivariate_normal(c.ones(3), c.array(cov), (5, 1), key=k),
    ]:
        compare(mlx, draw, rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize(
    ("shape", "axis", "options"),
    [
        ((50,), -1, {}),
        ((50,), -1, {"shape": ()}),
        ((1, 50), -1, {}),
        ((50,), 0, {"num_samples": 99}),
        ((50, 1), 0, {"shape": (4, 3)}),
        ((4, 9, 5), 0, {}),
        ((4, 9, 5), 1, {"num_samples": 7}),
        ((4, 9, 1), -2, {"shape": (3, 4, 6)}),
    ],
)
def test_categorical_equals_mlx(mlx, shape, axis, options):
    logits = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    compare(mlx, lambda c, k: c.random.categorical(c.array(logits), axis, key=k, **options))


def test_the_global_sequence_equals_mlx(mlx):
    def sequence(core):
        core.random.seed(11)
        draws = []
        for _ in range(40):
            draws += [core.random.randint(0, 99, (3,)), core.random.permutation(core.arange(5))]
            draws.append(core.random.categorical(core.zeros((2, 9))))
            core.random.multivariate_normal(core.zeros(2), core.eye(2))
        return [a.tolist() for a in draws]

    assert sequence(mx) == sequence(mlx)


@pytest.mark.parametrize("dtype", [mx.float32, mx.float64])
def test_distributions_fit_their_laws(dtype):
    options = {"shape": (20_000,), "dtype": dtype, "key": mx.random.key(1)}
    for samples, law in [
        (mx.random.uniform(-1, 3, **options), stats.uniform(-1, 4)),
        (mx.random.normal(loc=1, scale=2, **options), stats.norm(1, 2)),
        (mx.random.truncated_normal(-0.5, 2, **options), stats.truncnorm(-0.5, 2)),
        (mx.random.gumbel(**options), stats.gumbel_r()),
        (mx.random.laplace(loc=1, scale=2, **options), stats.laplace(1, 2)),
    ]:
        assert samples.dtype is dtype
        assert stats.kstest(values(samples), law.cdf).pvalue > 0.01


def test_float64_uniforms_refine_the_float32_ones():
    key = mx.random.key(2)
    fine = values(mx.random.uniform(shape=(5000,), dtype=mx.float64, key=key))
    np.testing.assert_allclose(fine, values(mx.random.uniform(shape=(5000,), key=key)), atol=6e-8)
    assert stats.kstest(fine * 2**32 % 1, "uniform").pvalue > 0.01


def test_half_precision_never_rounds_up_to_one():
    for dtype in (mx.float16, mx.bfloat16):
        assert mx.random.uniform(shape=(50_000,), dtype=dtype, key=mx.random.key(0)).max() < 1


def test_multivariate_normal_has_its_covariance_even_if_singular():
    factor = np.array([[1.0, 0], [2, 1], [3, 1]])
    samples = mx.random.multivariate_normal(
        mx.arange(3), mx.array(factor @ factor.T), (40_000,), key=mx.random.key(0)
    )
    np.testing.assert_allclose(values(samples).mean(0), [0, 1, 2], atol=0.06)
    np.testing.assert_allclose(np.cov(values(samples).T), factor @ factor.T, rtol=0.04)


@pytest.mark.parametrize("rows", [1, 2])
def test_categorical_follows_softmax_and_skips_masked_classes(rows):
    chances = np.array([0, 0.1, 0, 0.6, 0.3, 0])
    logits = mx.broadcast_to(mx.log(mx.array(chances)) + 1000, (rows, 6))
    draws = values(mx.random.categorical(logits, num_samples=20_000, key=mx.random.key(0)))
    shares = np.bincount(draws.ravel(), minlength=6) / draws.size
    np.testing.assert_allclose(shares, chances, rtol=0.06)
    certain = mx.broadcast_to(mx.array([0, mx.inf, 5]), (rows, 3))
    assert (mx.random.categorical(certain, num_samples=50) == 1).all()


def test_randint_reaches_every_value_of_a_narrow_range_far_from_zero():
    for low, dtype in [(2**40, mx.int64), (-(2**31), mx.int32), (2**64 - 5, mx.uint64)]:
        draws = mx.random.randint(low, low + 5, (200,), dtype, mx.random.key(0))
        assert set(draws.tolist()) == set(range(low, low + 5))


def test_each_thread_has_its_own_state():
    def draw(seed):
        mx.random.seed(seed)
        return [mx.random.uniform().item() for _ in range(200)]

    expected, got = {seed: draw(seed) for seed in range(4)}, {}
    before = mx.random.state[0].tolist()
    threads = [threading.Thread(target=lambda s=s: got.update({s: draw(s)})) for s in expected]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert got == expected
    assert mx.random.state[0].tolist() == before


def test_the_state_can_be_saved_and_restored():
    saved = mx.random.state[0]
    first = mx.random.normal((3,))
    mx.random.state[0] = saved
    assert mx.random.normal((3,)).tolist() == first.tolist()


def test_a_copied_tree_keeps_the_one_state():
    assert copy.deepcopy([mx.random.state])[0] is mx.random.state
    assert pickle.loads(pickle.dumps(mx.random.state)) is mx.random.state


def test_unseeded_processes_differ():
    command = [sys.executable, "-c", "import lazulite.core as mx; print(mx.random.state[0])"]
    assert subprocess.check_output(command) != subprocess.check_output(command)


def test_unevaluated_draws_leave_a_short_chain():
    for _ in range(2000):
        mx.random.uniform()
    assert len(_native.tape(list(mx.random.state))) < 200


@pytest.mark.parametrize("nested", [False, True])
def test_compile_carries_the_state(nested):
    def draw():
        return mx.stack([mx.random.uniform() for _ in range(70)])

    state = [{"other": mx.zeros(1)}, mx.random.state] if nested else mx.random.state
    compiled = mx.compile(draw, inputs=state, outputs=state)

    def run(function):
        mx.random.seed(5)
        return [a.tolist() for a in (function(), function(), draw(), function())]

    expected, in_thread = run(draw), []
    assert run(compiled) == expected
    thread = threading.Thread(target=lambda: in_thread.extend(run(compiled)))
    thread.start()
    thread.join()
    assert in_thread == expected


def test_vmap_over_keys_equals_a_loop():
    keys = mx.random.split(mx.random.key(0), 3)
    for draw in [
        lambda k: mx.random.split(k),
        lambda k: mx.random.normal((2, 3), mx.complex64, key=k),
        lambda k: mx.random.uniform(shape=(3,), dtype=mx.float64, key=k),
        lambda k: mx.random.randint(0, 9, (3,), key=k),
        lambda k: mx.random.categorical(mx.arange(4.0), num_samples=5, key=k),
        lambda k: mx.random.permutation(mx.arange(6), key=k),
    ]:
        assert mx.vmap(draw)(keys).tolist() == [draw(key).tolist() for key in keys]


def test_gradients_reach_the_parameters():
    key = mx.random.key(0)
    slope = mx.grad(lambda s: mx.random.normal((5,), scale=s, key=key).sum())(mx.array(3.0))
    assert slope.item() == pytest.approx(mx.random.normal((5,), key=key).sum().item(), rel=1e-5)
    # At the identity, the root of the covariance moves half as fast as the covariance.
    noise = values(mx.random.normal((2,), key=key))
    slope = mx.grad(lambda c: mx.random.multivariate_normal(mx.zeros(2), c, key=key).sum())
    np.testing.assert_allclose(slope(mx.eye(2)), np.add.outer(noise, noise) / 4, rtol=1e-5)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda r: r.key(-1), TypeError, "unsigned"),
        (lambda r: r.split(mx.array([1, 2])), ValueError, "uint32 of shape"),
        (lambda r: r.normal(key=3), TypeError, "random.key"),
        (lambda r: r.normal(3), TypeError, "sequence of ints"),
        (lambda r: r.normal((-1,)), ValueError, "negative"),
        (lambda r: r.normal((2,), loc=mx.zeros((3, 2))), ValueError, "broadcast"),
        (lambda r: r.uniform(dtype=mx.int32), ValueError, "floating"),
        (lambda r: r.uniform(mx.zeros(3), 1), ValueError, "broadcast"),
        (lambda r: r.randint(0, 5, dtype=mx.float32), ValueError, "integer"),
        (lambda r: r.randint(0, 300, dtype=mx.uint8), ValueError, "does not fit uint8"),
        (lambda r: r.bernoulli(1), ValueError, "float"),
        (lambda r: r.categorical(mx.zeros((2, 3)), 2), IndexError, "out of range"),
        (lambda r: r.categorical(mx.zeros((2, 3)), shape=(3,)), ValueError, "broadcast"),
        (lambda r: r.categorical(mx.zeros(3), -1, (2,), 2), ValueError, "not both"),
        (lambda r: r.categorical(mx.zeros((2, 0))), ValueError, "nothing to draw"),
        (lambda r: r.permutation(mx.array(3)), IndexError, "out of range"),
        (lambda r: r.multivariate_normal(mx.zeros(3), mx.eye(2)), ValueError, "covariance"),
    ],
)
def test_a_refused_call_leaves_the_state_alone(call, error, message):
    before = mx.random.state[0].tolist()
    with pytest.raises(error, match=message):
        call(mx.random)
    assert mx.random.state[0].tolist() == before
