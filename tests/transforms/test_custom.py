import numpy as np
import pytest
from transforms.checks import assert_close, check_derivatives, check_rules, normal

import lazulite.core as mx
from lazulite import _native as native


def marked():
    """x * y, with rules that differ from the true ones by a factor each."""
    function = mx.custom_function(lambda x, y: x * y)
    function.vjp(lambda xy, g, _: (10 * g * xy[1], 10 * g * xy[0]))
    function.jvp(
        lambda xy, t: 100 * sum(a * b for a, b in zip(t, xy[::-1], strict=True) if a is not None)
    )
    return function


def test_rules_replace_the_derivatives():
    x, y, function = mx.array(2.0), mx.array(3.0), marked()
    assert function(x, y) == 6
    for f in (function, mx.compile(function), mx.checkpoint(function)):
        assert mx.grad(f, (0, 1))(x, y) == (30, 20)
        assert mx.compile(mx.grad(f))(x, y) == 30
        assert mx.jvp(lambda x, f=f: f(x, y), [x], [mx.array(1.0)])[1] == [300]


def test_rules_hold_outside_vmap():
    x, y = normal(2, 3), normal(3)
    function = mx.vmap(mx.vmap(marked()), (0, None))
    dx, dy = mx.grad(lambda x, y: function(x, y).sum(), (0, 1))(x, y)
    assert_close(dx, 10 * mx.stack([y, y]))
    assert_close(dy, 10 * x.sum(0))
    assert_close(mx.jvp(lambda y: function(x, y), [y], [y])[1][0], 100 * x * y)


def test_a_missing_rule_goes_through_the_body():
    function = mx.custom_function(lambda x, y: [mx.sin(x) * y, x + 1])
    function.vmap(lambda xy, axes: 1 / 0)
    check_derivatives(function, [normal(3), normal(3)])
    check_rules(mx.custom_function(mx.sin).vjp(lambda x, g, y: g * mx.cos(x)), normal(3))


def test_a_rule_may_use_the_output_and_be_differentiated():
    exp = mx.custom_function(lambda x: mx.array(np.exp(np.array(x))))
    exp.vjp(lambda x, g, y: g * y)
    assert_close(mx.grad(mx.grad(mx.grad(exp)))(mx.array(1.0)), np.e)


def test_rules_see_trees():
    seen = []

    @mx.custom_function
    def function(tree, power, scale=1):
        return {"y": scale * tree["x"] ** power, "unused": tree["c"]}

    @function.vjp
    def _(primals, cotangents, outputs, **options):
        seen.append((primals, cotangents, outputs, options))
        return {"c": None, "x": 7 * cotangents["y"]}, None

    @function.jvp
    def _(primals, tangents):
        seen.append(tangents)
        return {"y": tangents[0]["x"], "unused": None}

    x, c = mx.array(2.0), mx.array(5.0)
    assert mx.grad(lambda t: function(t, 3, scale=2)["y"])({"x": x, "c": c}) == {"x": 7, "c": 0}
    assert mx.jvp(lambda x: list(function({"x": x, "c": c}, 3).values()), [x], [c])[1] == [5, 0]
    assert seen == [
        (({"x": 2, "c": 5}, 3), {"y": 1, "unused": 0}, {"y": 16, "unused": 5}, {"scale": 2}),
        ({"x": 5, "c": None}, None),
    ]


def test_a_vmap_rule():
    function = mx.custom_function(lambda x, y: (x * y, y))
    function.vmap(lambda xy, axes: ((xy[0].T + xy[1][:, None], xy[1]), (1, axes[1])))
    x, y = normal(2, 3), normal(3)
    first, second = mx.vmap(function, (0, None))(x, y)
    assert_close(first, x + y)
    assert_close(second, mx.stack([y, y]))


def test_a_rule_treats_captured_arrays_as_constants():
    def outer(x, y):
        return mx.custom_function(lambda x: x * y).vjp(lambda *_: 1 / 0)(x)

    x = mx.array(2.0)
    assert mx.grad(outer, 1)(x, x) == 0
    with pytest.raises(ZeroDivisionError):
        mx.grad(outer)(x, x)


@pytest.mark.parametrize(
    ("mode", "rule", "message"),
    [
        ("vjp", lambda xy, g, out: g, "1 cotangents for 2"),
        ("vjp", lambda xy, g, out: (g, mx.ones(5)), r"shape \(3,\)"),
        ("vjp", lambda xy, g, out: (g, 1.0), "float"),
        ("jvp", lambda xy, t: t, "2 arrays for 1"),
        ("jvp", lambda xy, t: mx.ones((2, 3)), r"shape \(3,\)"),
        ("vmap", lambda xy, axes: xy[0], r"\(outputs, axes\)"),
        ("vmap", lambda xy, axes: (xy[0], None), r"shape \(\)"),
        ("vmap", lambda xy, axes: (xy[0], 1), "axis"),
    ],
)
def test_bad_rules(mode, rule, message):
    function, x = getattr(mx.custom_function(mx.add), mode)(rule), normal(3)
    calls = {
        "vjp": lambda: mx.vjp(function, [x, x], [x]),
        "jvp": lambda: mx.jvp(function, [x, x], [x, x]),
        "vmap": lambda: mx.vmap(function)(x, x),
    }
    with pytest.raises(ValueError, match=message):
        calls[mode]()


def test_depends():
    x = mx.array(2.0)
    side = x + 1
    assert mx.depends(x, side) == 2
    assert native.producer(side) is None
    assert mx.depends((x, side), [x]) == [2, 3]
    assert mx.grad(lambda a, b: mx.depends(a, b), (0, 1))(x, x) == (1, 0)
    check_rules(lambda a, b: mx.depends([a * b, a], b), normal(2), normal(2))
    with pytest.raises(TypeError, match="inputs"):
        mx.depends(1, x)


def test_checkpoint_keeps_every_derivative():
    def function(x, w):
        @mx.checkpoint
        def block(x, *, times):
            inner = mx.checkpoint(mx.sin)(x @ w)
            return {"y": inner * times * x, "x": x, "w": 2 * w}

        result = block(block(x, times=2)["y"], times=3)
        return result["y"], result["x"], result["w"]

    check_rules(function, normal(2, 3), normal(3, 3))
    w, squash = normal(3), mx.compile(mx.tanh)
    gradient = mx.grad(lambda w: mx.checkpoint(lambda x: squash(x) * w)(mx.ones(3)).sum())(w)
    assert_close(gradient, np.tanh([1, 1, 1]))


def test_checkpoint_runs_the_function_once_and_repeats_its_draws():
    calls = []

    @mx.checkpoint
    def dropout(x):
        calls.append(1)
        return x * (x * mx.random.uniform(shape=x.shape) > 0.5)

    x = mx.ones(100)
    (y,), (gradient,) = mx.vjp(dropout, [x], [x])
    assert_close(gradient, y)
    assert len(calls) == 1


@pytest.mark.parametrize("outer", [lambda f: f, mx.compile], ids=["plain", "compiled"])
def test_checkpoint_lowers_the_peak(outer):
    def block(x, w):
        for _ in range(8):
            x = mx.tanh(x @ w)
        return x

    def peak(layer):
        def loss(w, x):
            for _ in range(8):
                x = layer(x, w)
            return x.sum()

        step = outer(mx.value_and_grad(loss))
        mx.reset_peak_memory()
        start = mx.get_active_memory()
        result = step(w, x)
        mx.eval(result)
        return mx.get_peak_memory() - start, result[1]

    x, w = normal(2048, 16), normal(16, 16) / 4
    mx.eval(x, w)
    (plain, expected), (checkpointed, actual) = peak(block), peak(mx.checkpoint(block))
    assert plain >= 64 * x.nbytes
    assert checkpointed <= 22 * x.nbytes
    assert_close(actual, expected)
