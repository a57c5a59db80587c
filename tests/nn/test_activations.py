import numpy as np
import pytest
from scipy import special

import lazulite.core as mx
from lazulite import nn


def softplus(x):
    return np.logaddexp(x, 0)


def exponential(x, alpha, rate=1):
    return np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0) * rate))


FORMULAS = {
    "relu": lambda x: x.clip(0),
    "relu2": lambda x: x.clip(0) ** 2,
    "relu6": lambda x: x.clip(0, 6),
    "leaky_relu": lambda x: np.where(x > 0, x, x / 100),
    "elu": lambda x: exponential(x, 1),
    "celu": lambda x: exponential(x, 1),
    "selu": lambda x: 1.0507009873554805 * exponential(x, 1.6732632423543772),
    "sigmoid": special.expit,
    "log_sigmoid": special.log_expit,
    "silu": lambda x: x * special.expit(x),
    "tanh": np.tanh,
    "softplus": softplus,
    "softsign": lambda x: x / (1 + abs(x)),
    "mish": lambda x: x * np.tanh(softplus(x)),
    "gelu": lambda x: x * special.ndtr(x),
    "gelu_approx": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "gelu_fast_approx": lambda x: x * special.expit(1.702 * x),
    "hard_tanh": lambda x: x.clip(-1, 1),
    "hardswish": lambda x: x * (x + 3).clip(0, 6) / 6,
    "hard_shrink": lambda x: x * (abs(x) > 0.5),
    "softshrink": lambda x: x - x.clip(-0.5, 0.5),
    "softmax": special.softmax,
    "softmin": lambda x: special.softmax(-x),
    "log_softmax": special.log_softmax,
}
POINTS = np.concatenate([np.linspace(-7, 7, 57) + 1 / 16, [-200, 200]])


@pytest.mark.parametrize("name", FORMULAS)
def test_values_and_slopes(name):
    function, formula = getattr(nn, name), FORMULAS[name]
    points = POINTS[:-2] if "softm" in name else POINTS
    direction = np.cos(np.arange(points.size))
    _, (slopes,) = mx.vjp(
        function, [mx.array(points, mx.float64)], [mx.array(direction, mx.float64)]
    )
    expected = [
        (formula(points + step) - formula(points - step)) @ direction / 2e-6
        for step in 1e-6 * np.eye(points.size)
    ]
    np.testing.assert_allclose(np.array(slopes), expected, rtol=1e-6, atol=1e-7)

    for dtype, error in [(mx.float64, 1e-12), (mx.float32, 1e-6), (mx.float16, 2e-3)]:
        x = mx.array(points, dtype)
        y, (slopes,) = mx.vjp(function, [x], [mx.ones_like(x)])
        assert function(x).dtype == dtype
        np.testing.assert_allclose(np.array(y[0]), formula(points), rtol=error, atol=error)
        assert np.isfinite(np.array(slopes)).all()


def test_settings():
    x = mx.array(POINTS, mx.float64)
    for layer, expected in [
        (nn.ELU(0.5), exponential(POINTS, 0.5)),
        (nn.CELU(0.5), exponential(POINTS, 0.5, 2)),
        (nn.LeakyReLU(0.25), np.where(POINTS > 0, POINTS, POINTS / 4)),
        (nn.PReLU(init=2), np.where(POINTS > 0, POINTS, POINTS * 2)),
        (nn.Step(1 / 16), POINTS > 0),
        (nn.Softshrink(2), POINTS - POINTS.clip(-2, 2)),
        (nn.HardShrink(2), POINTS * (abs(POINTS) > 2)),
        (nn.GELU("fast"), FORMULAS["gelu_fast_approx"](POINTS)),
        (nn.GELU("tanh"), FORMULAS["gelu_approx"](POINTS)),
    ]:
        np.testing.assert_allclose(np.array(layer(x)), expected, atol=1e-12, err_msg=repr(layer))
    gated = nn.GLU(0)(mx.array([[3.0, 4.0], [0.0, 100.0]]))
    assert gated.tolist() == [[1.5, 4]]


def test_slopes_at_zero():
    slopes = {nn.relu: 0, nn.relu6: 0, nn.elu: 1, nn.celu: 1, nn.softplus: 0.5, nn.softsign: 1}
    for function, slope in slopes.items():
        assert mx.grad(function)(mx.array(0.0)).item() == pytest.approx(slope), function


def test_nan_is_not_hidden():
    for name in FORMULAS:
        assert mx.isnan(getattr(nn, name)(mx.array([float("nan")]))).item(), name


def test_log_softmax_ignores_a_huge_offset():
    y = nn.log_softmax(mx.array([[1e30], [1e30]]), axis=0)
    np.testing.assert_allclose(np.array(y), np.log([[0.5], [0.5]]), rtol=1e-6)
