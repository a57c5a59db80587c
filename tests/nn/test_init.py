import numpy as np
import pytest
from scipy import stats

import lazulite.core as mx
from lazulite.nn import init

FILTERS = (40, 3, 2, 10)  # A fan-in of 60, and a fan-out of 240.


@pytest.fixture(autouse=True)
def seed():
    mx.random.seed(0)


def centered_uniform(variance):
    return stats.uniform(-np.sqrt(3 * variance), 2 * np.sqrt(3 * variance))


def test_distributions():
    a = mx.zeros(FILTERS)
    for drawn, distribution in [
        (init.normal(1, 2)(a), stats.norm(1, 2)),
        (init.uniform(1, 3)(a), stats.uniform(1, 2)),
        (init.glorot_normal()(a, gain=3), stats.norm(0, np.sqrt(9 / 150))),
        (init.glorot_uniform()(a), centered_uniform(1 / 150)),
        (init.he_normal()(a), stats.norm(0, np.sqrt(1 / 60))),
        (init.he_uniform()(a, "fan_out", 2), centered_uniform(4 / 240)),
    ]:
        assert drawn.shape == FILTERS
        assert stats.kstest(np.array(drawn).ravel(), distribution.cdf).pvalue > 0.001


def test_fixed_values():
    assert init.constant(2)(mx.zeros(2)).tolist() == [2, 2]
    assert init.identity()(mx.zeros((2, 2))).tolist() == [[1, 0], [0, 1]]


def test_every_initializer_gives_its_dtype():
    for name in init.__all__:
        args = (0.5,) if name in ("constant", "sparse") else ()
        assert getattr(init, name)(*args, dtype=mx.float16)(mx.zeros((3, 3))).dtype == mx.float16


def test_sparse_zeroes_a_share_of_each_row():
    zeros = np.array(init.sparse(0.25)(mx.zeros((50, 10)))) == 0
    assert (zeros.sum(1) == 3).all()
    assert zeros.any(0).all()


@pytest.mark.parametrize("shape", [(4, 4), (3, 7), (100_000, 2)])
def test_orthogonal(shape):
    drawn = np.array(init.orthogonal(2.0)(mx.zeros(shape)), float)
    assert drawn.shape == shape
    np.testing.assert_allclose(np.linalg.svd(drawn, compute_uv=False), 2, rtol=1e-5)


def test_mistakes_are_named():
    for mistake, message in [
        (lambda: init.identity()(mx.zeros((2, 3))), "square"),
        (lambda: init.glorot_normal()(mx.zeros(2)), "at least 2 dimensions"),
        (lambda: init.he_normal()(mx.zeros((2, 2)), "fan"), "'fan'"),
        (lambda: init.orthogonal()(mx.zeros(FILTERS)), "2 dimensions"),
        (lambda: init.sparse(1.5), "1.5"),
    ]:
        with pytest.raises(ValueError, match=message):
            mistake()
