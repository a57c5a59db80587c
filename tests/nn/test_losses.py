import numpy as np
import pytest
from scipy import special, stats

import lazulite.core as mx
from lazulite.nn import losses

_rng = np.random.default_rng(0)
A, B, C = _rng.integers(-24, 24, (3, 5, 4)) / 8  # Exact in every floating type.
CLASSES = np.array([0, 3, 3, 1, 2])
SIGNS = np.sign(C + 0.01)
ODDS = _rng.permuted(np.tile([0.125, 0.125, 0.25, 0.5], (5, 1)), axis=1)
LOG_P = special.log_softmax(A, -1)
PICKED = LOG_P[range(5), CLASSES]


def distance(a, b):
    return ((abs(a - b) ** 3).sum(-1) + 1e-6) ** (1 / 3)


CASES = [
    ("cross_entropy", [A, CLASSES], {}, -PICKED),
    ("cross_entropy", [A.T, CLASSES, B[:, 0]], {"axis": 0}, -PICKED * B[:, 0]),
    ("cross_entropy", [A, ODDS], {}, -(ODDS * LOG_P).sum(-1)),
    ("cross_entropy", [A, CLASSES], {"label_smoothing": 0.2}, -0.8 * PICKED - 0.05 * LOG_P.sum(-1)),
    ("binary_cross_entropy", [A, ODDS, B], {}, B * (np.logaddexp(A, 0) - A * ODDS)),
    (
        "binary_cross_entropy",
        [ODDS, SIGNS > 0],
        {"with_logits": False},
        -np.log(np.where(SIGNS > 0, ODDS, 1 - ODDS)),
    ),
    ("nll_loss", [A, CLASSES], {}, -A[range(5), CLASSES]),
    ("kl_div_loss", [A, B], {}, special.rel_entr(np.exp(B), np.exp(A)).sum(-1)),
    ("hinge_loss", [A, SIGNS], {}, (1 - A * SIGNS).clip(0)),
    ("l1_loss", [A, B], {}, abs(A - B)),
    ("mse_loss", [A, B], {}, (A - B) ** 2),
    ("huber_loss", [A, B], {"delta": 2.0}, special.huber(2, A - B)),
    ("smooth_l1_loss", [A, B], {"beta": 2.0}, special.huber(2, A - B) / 2),
    ("smooth_l1_loss", [A, B], {"beta": 0.0}, abs(A - B)),
    ("log_cosh_loss", [A, B], {}, np.log(np.cosh(A - B))),
    (
        "gaussian_nll_loss",
        [A, B, ODDS],
        {"full": True, "eps": 0.2},
        -stats.norm.logpdf(B, A, np.sqrt(ODDS.clip(0.2))),
    ),
    ("cosine_similarity_loss", [A, B], {}, (A * B).sum(1) / np.sqrt((A**2).sum(1) * (B**2).sum(1))),
    ("triplet_loss", [A, B, C], {"p": 3}, (distance(A, B) - distance(A, C) + 1).clip(0)),
    ("margin_ranking_loss", [A, B, SIGNS], {"margin": 0.5}, (0.5 - SIGNS * (A - B)).clip(0)),
]


@pytest.mark.parametrize(
    ("name", "inputs", "settings", "expected"), CASES, ids=[c[0] for c in CASES]
)
def test_formula(name, inputs, settings, expected):
    for dtype, error in [(mx.float64, 1e-12), (mx.float32, 2e-6), (mx.bfloat16, 2**-8)]:
        args = [mx.array(a, dtype) if a.dtype == float else mx.array(a) for a in inputs]
        for reduction, reduce in [("none", np.array), ("mean", np.mean), ("sum", np.sum)]:
            loss = getattr(losses, name)(*args, **settings, reduction=reduction)
            assert (loss.dtype, loss.shape) == (dtype, reduce(expected).shape)
            np.testing.assert_allclose(loss.tolist(), reduce(expected), rtol=error, atol=error)
    with pytest.raises(ValueError, match=rf"\[{name}\] The reduction .* not 'average'"):
        getattr(losses, name)(*args, **settings, reduction="average")


@pytest.mark.parametrize("targets", [[1], [[0.0, 1.0, 0.0]]], ids=["indices", "probabilities"])
@pytest.mark.parametrize("smoothing", [0, 0.3])
def test_cross_entropy_ignores_a_huge_common_offset(targets, smoothing):
    def loss(logits):
        return losses.cross_entropy(logits, mx.array(targets), None, -1, smoothing, "sum")

    wanted = np.array([0, 1 - smoothing, 0]) + smoothing / 3
    for offset, gaps in [(2.0**23, [0, 1, 2]), (-(2.0**23), [2, 0, 1]), (1e30, [0, 0, 0])]:
        value, gradient = mx.value_and_grad(loss)(mx.array([gaps]) + offset)
        assert value.item() == pytest.approx(-wanted @ special.log_softmax(gaps), rel=1e-6)
        np.testing.assert_allclose(gradient[0].tolist(), special.softmax(gaps) - wanted, atol=1e-6)


def test_cross_entropy_with_impossible_classes_or_integer_logits():
    assert losses.cross_entropy(mx.array([[0, -np.inf]]), mx.array([0])).tolist() == [0]
    loss = losses.cross_entropy(mx.array([[5, 5]]), mx.array([0]))
    assert loss.item() == pytest.approx(np.log(2))


def test_extremes_stay_finite_and_accurate():
    def binary(p):
        return losses.binary_cross_entropy(p, mx.array([1, 0, 0, 1]), None, False, "sum")

    value, gradient = mx.value_and_grad(binary)(mx.array([0.0, 1.0, 0.0, 1.0]))
    assert (value.item(), gradient.tolist()) == (200, [0, 0, 1, -1])
    confident = losses.binary_cross_entropy(mx.array(30.0), mx.array(1))
    assert confident.item() == pytest.approx(np.exp(-30), rel=1e-5, abs=0)
    assert losses.log_cosh_loss(mx.array(1e4), mx.array(0)).item() == pytest.approx(1e4 - np.log(2))
    divergence = losses.kl_div_loss(mx.log(mx.array([0.5, 0.5])), mx.log(mx.array([1.0, 0.0])))
    assert divergence.item() == pytest.approx(np.log(2))
    errors = mx.array([400, 0, 0, 0], mx.float16)
    assert losses.mse_loss(errors, mx.zeros_like(errors)).item() == 40_000


def test_cosine_similarity_of_a_zero_vector_has_a_gradient():
    gradient = mx.grad(losses.cosine_similarity_loss)(mx.zeros(2), mx.array([3.0, 4.0]), 0, 0.5)
    assert gradient.tolist() == [6, 8]


def test_shapes_must_agree():
    column, flat = mx.ones((3, 1)), mx.ones(3)
    for mistake in [
        lambda: losses.mse_loss(column, flat),
        lambda: losses.l1_loss(column, flat),
        lambda: losses.smooth_l1_loss(column, flat),
        lambda: losses.binary_cross_entropy(column, flat),
        lambda: losses.binary_cross_entropy(column, column, weights=flat),
        lambda: losses.gaussian_nll_loss(column, column, flat),
        lambda: losses.margin_ranking_loss(column, column, flat),
        lambda: losses.cross_entropy(mx.ones((3, 1, 2)), mx.zeros(3, mx.int32)),
    ]:
        with pytest.raises(ValueError, match=r"must have shape \(3, 1\), not \(3,\)"):
            mistake()
    with pytest.raises(ValueError, match="label_smoothing"):
        losses.cross_entropy(column, column, label_smoothing=1)
