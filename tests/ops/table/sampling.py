"""Random arrays, which are checked by their distributions."""

import itertools
import math

import numpy as np
import scipy.stats

import lazulite.core as mx
from lazulite import ops
from ops.dtypes import (
    FLOATS,
)
from ops.inputs import (
    Given,
    Type,
    X,
)
from ops.pytorch import KEY, entry
from ops.rows import case

DRAWS = 4000
WEIGHTS = [[4, 0, 1, 2, 1], [1, 1, 0, 0.5, 8]]


def assert_near(shares, probabilities, draws):
    """By the bound of Dvoretzky, Kiefer and Wolfowitz, which chance breaks once in a million."""
    distance = np.abs(np.cumsum(shares) - np.cumsum(probabilities)).max()
    assert distance < math.sqrt(math.log(2e6) / (2 * draws)), f"a distance of {distance}"


def follows(distribution):
    def verify(x, *_):
        edges = [-np.inf, *distribution.ppf(np.arange(1, 32) / 32), np.inf]
        assert x.size == DRAWS and (distribution.pdf(x) > 0).all()
        assert_near(np.histogram(x, edges)[0] / x.size, np.full(32, 1 / 32), x.size)

    return verify


def is_shuffled(x, n):
    assert sorted(x) == list(range(n))
    if n > 100:  # Each neighbour is as likely to be larger as smaller.
        assert abs(np.mean(x[1:] > x[:-1]) - 0.5) < 5 * math.sqrt(1 / (12 * n))


def drawn_in_proportion(draws, _, count):
    assert draws.shape == (len(WEIGHTS), count)
    for line, weights in zip(draws, np.array(WEIGHTS), strict=True):
        assert weights[line].all()
        assert_near(np.bincount(line, minlength=5) / count, weights / weights.sum(), count)


def drawn_one_after_another(draws, *_):
    """Each ordered pair is as likely as its first, times its second among the rest."""
    weights = np.array(WEIGHTS[0]) / sum(WEIGHTS[0])
    pairs = list(itertools.permutations(np.flatnonzero(weights), 2))
    shares = [np.mean((draws == pair).all(1)) for pair in pairs]
    assert math.isclose(sum(shares), 1)
    assert_near(shares, [weights[i] * weights[j] / (1 - weights[i]) for i, j in pairs], len(draws))


def drawn(checks, call, cases, verify, dtypes=FLOATS):
    return entry(checks, call, None, cases, dtypes, verify=verify)


UNIFORM, NORMAL = follows(scipy.stats.uniform), follows(scipy.stats.norm)


ROWS = [
    drawn(
        "rand",
        lambda shape, dtype: mx.random.uniform(shape=shape, dtype=dtype, key=KEY),
        [case((DRAWS,), Type())],
        UNIFORM,
    ),
    drawn(
        "randn",
        lambda shape, dtype: mx.random.normal(shape, dtype, key=KEY),
        [case((DRAWS,), Type())],
        NORMAL,
    ),
    drawn(
        "rand_like",
        lambda x: mx.random.uniform(shape=x.shape, dtype=x.dtype, key=KEY),
        [case(X(4, DRAWS // 4))],
        UNIFORM,
    ),
    drawn(
        "randn_like",
        lambda x: mx.random.normal(x.shape, x.dtype, key=KEY),
        [case(X(4, DRAWS // 4))],
        NORMAL,
    ),
    drawn(
        "randperm",
        lambda n: mx.random.permutation(n, key=KEY),
        [case(n) for n in (999, 1, 8)],
        is_shuffled,
        ("int32",),
    ),
    drawn(
        "multinomial_with_replacement",
        lambda weights, count: ops.multinomial(weights, count, replacement=True, key=KEY),
        [case(Given(WEIGHTS, None), DRAWS), case(X(3), 0).raises()],
        drawn_in_proportion,
    ),
    drawn(
        "multinomial_without_replacement",
        lambda weights, count: ops.multinomial(weights, count, key=KEY),
        [case(Given(WEIGHTS[:1] * 999, None), 2), case(X(3), 4).raises()],
        drawn_one_after_another,
    ),
]
