import numpy as np
import pytest

import lazulite.core as mx
from lazulite import nn, optimizers
from lazulite.utils import tree_flatten, tree_map, tree_unflatten

RATE = 2**-5  # Exact in float32, the type in which it is kept.

OPTIMIZERS = {
    "sgd": lambda o: o.SGD(RATE),
    "sgd-momentum": lambda o: o.SGD(RATE, 0.9, 0.1, 0.2),
    "sgd-nesterov": lambda o: o.SGD(RATE, 0.8, nesterov=True),
    "rmsprop": lambda o: o.RMSprop(RATE, 0.9, 0.01),
    "adagrad": lambda o: o.Adagrad(RATE, 0.01),
    "adadelta": lambda o: o.AdaDelta(RATE, 0.8, 0.01),
    "adam": lambda o: o.Adam(RATE),
    "adam-corrected": lambda o: o.Adam(RATE, [0.8, 0.9], 0.01, True),
    "adam-memoryless": lambda o: o.Adam(RATE, [0, 0.9], bias_correction=True),
    "adamw": lambda o: o.AdamW(RATE, [0.8, 0.9], 0.01, 0.5, True),
    "adamw-scheduled": lambda o: o.AdamW(o.cosine_decay(RATE, 15)),
    "adamax": lambda o: o.Adamax(RATE, [0.8, 0.9], 0.01),
    "lion": lambda o: o.Lion(RATE, [0.8, 0.9], 0.5),
    "adafactor": lambda o: o.Adafactor(),
    "adafactor-warmup": lambda o: o.Adafactor(warmup_init=True, eps=(0.01, 5.0)),
    "adafactor-fixed": lambda o: o.Adafactor(RATE, (0.01, 0), 0.7, -0.5, 0.6, 0.3, False, False),
    "muon": lambda o: o.Muon(RATE),
    "muon-plain": lambda o: o.Muon(RATE, 0.5, 0.2, False, 3),
    "multi": lambda o: o.MultiOptimizer(
        [o.Muon(RATE), o.Lion(RATE), o.Adam(RATE)],
        [lambda _, g: g.ndim == 2, lambda path, _: path == "layers.1.bias"],
    ),
}
SHAPES = {"layers": [{"weight": [6, 3]}, {"weight": [2, 5], "bias": [5]}], "filters": [3, 2, 4, 2]}
SHAPES["scale"] = []


def parameters(core, seed=0, dtype="float32"):
    rng = np.random.default_rng(seed)
    return tree_map(
        lambda shape: core.array(rng.normal(size=shape), getattr(core, dtype)),
        SHAPES,
        is_leaf=lambda node: isinstance(node, list) and all(isinstance(n, int) for n in node),
    )


def gradients(core, weights, step, dtype="float32"):
    """Of the distance to a target that jumps about, so that mistakes feed back."""
    return tree_map(lambda w, target: w - target, weights, parameters(core, step + 1, dtype))


def flat(tree):
    return {path: np.array(a.tolist()) for path, a in tree_flatten(tree)}


def assert_close(found, expected, error):
    found, expected = flat(found), flat(expected)
    assert found.keys() == expected.keys()
    for path in expected:
        np.testing.assert_allclose(found[path], expected[path], error, error, err_msg=path)


def descend(optimizer, weights, steps):
    for step in steps:
        weights = optimizer.apply_gradients(gradients(mx, weights, step), weights)
    return weights


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_twenty_steps_follow_mlx(reference, name):
    core = reference("mlx.core")
    ours, theirs = OPTIMIZERS[name](optimizers), OPTIMIZERS[name](reference("mlx.optimizers"))
    found, expected = parameters(mx), parameters(core)
    for step in range(20):
        found = descend(ours, found, [step])
        expected = theirs.apply_gradients(gradients(core, expected, step), expected)
        assert_close(found, expected, 1e-5)
    if name != "sgd":  # MLX keeps a velocity that it does not use.
        assert_close(ours.state, theirs.state, 1e-5)


def average(samples, decay):
    """The running average, written out as a weighted sum of the whole history."""
    return sum((1 - decay) * decay**age * x for age, x in enumerate(reversed(samples)))


def adam(gs, eps=0.01):
    m, v = average(gs, 0.8), average(gs**2, 0.9)
    return m / (1 - 0.8 ** len(gs)) / (np.sqrt(v / (1 - 0.9 ** len(gs))) + eps)


def adadelta(gs):
    earlier = [adadelta(gs[:t]) ** 2 for t in range(1, len(gs))]
    return gs[-1] * np.sqrt((average(earlier, 0.8) + 0.01) / (average(gs**2, 0.8) + 0.01))


def adafactor(gs, w):
    v = 0
    for t, g in enumerate(gs, start=1):
        v = v + t**-0.8 * (g**2 - v)
    step = gs[-1] / np.sqrt(np.outer(v.sum(1), v.sum(0)) / v.sum())
    return 0.01 / RATE * np.sqrt((w**2).mean()) * step / max(1, np.sqrt((step**2).mean()))


def muon(gs, ws):
    gs = gs + 0.01 * ws
    u, s, vt = np.linalg.svd(0.95 * average(gs, 0.95) + 0.05 * gs[-1], full_matrices=False)
    s = s / (np.linalg.norm(s) + 1e-7)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return np.sqrt(2) * (u * s) @ vt


# The step over the rate, from all the gradients and weights so far.
FORMULAS = {
    "sgd": lambda gs, ws: gs[-1],
    "sgd-momentum": lambda gs, ws: 8 * average(gs + 0.1 * ws, 0.9),
    "sgd-nesterov": lambda gs, ws: gs[-1] + 4 * average(gs, 0.8),
    "rmsprop": lambda gs, ws: gs[-1] / (np.sqrt(average(gs**2, 0.9)) + 0.01),
    "adagrad": lambda gs, ws: gs[-1] / (np.sqrt((gs**2).sum(0)) + 0.01),
    "adadelta": lambda gs, ws: adadelta(gs),
    "adam": lambda gs, ws: average(gs, 0.9) / (np.sqrt(average(gs**2, 0.999)) + 1e-8),
    "adam-corrected": lambda gs, ws: adam(gs),
    "adamw": lambda gs, ws: adam(gs) + 0.5 * ws[-1],
    "adamax": lambda gs, ws: (
        average(gs, 0.8) / (np.max([0.9**t * abs(g) for t, g in enumerate(gs[::-1])], 0) + 0.01)
    ),
    "lion": lambda gs, ws: np.sign(0.8 * average(gs[:-1], 0.9) + 0.2 * gs[-1]) + 0.5 * ws[-1],
    "adafactor": lambda gs, ws: adafactor(gs, ws[-1]),
    "muon": muon,
}


@pytest.mark.parametrize("name", FORMULAS)
def test_steps_follow_the_formula(name):
    optimizer = OPTIMIZERS[name](optimizers)
    start, *gs = np.random.default_rng(0).normal(size=(7, 6, 3))
    ws = [start]
    for t, g in enumerate(gs, start=1):
        tree = optimizer.apply_gradients(*({"w": mx.array(a, mx.float64)} for a in (g, ws[-1])))
        expected = RATE * FORMULAS[name](np.array(gs[:t]), np.array(ws))
        ws.append(np.array(tree["w"]))
        np.testing.assert_allclose(ws[-2] - ws[-1], expected, rtol=1e-6, atol=1e-8)
    assert optimizer.step.item() == 6


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_compiled_steps_equal_plain_ones(name):
    plain, optimizer = OPTIMIZERS[name](optimizers), OPTIMIZERS[name](optimizers)
    model, traces = nn.Module(), []
    for key, value in parameters(mx).items():
        setattr(model, key, value)
    state = [model.state, optimizer.state]

    def step(targets):
        traces.append(None)
        optimizer.update(model, tree_map(mx.subtract, model.parameters(), targets))

    step = mx.compile(step, inputs=state, outputs=state)
    for number in range(5):
        step(parameters(mx, number + 1))
    assert len(traces) <= 2  # The state grows in the first.
    assert_close(model.parameters(), descend(plain, parameters(mx), range(5)), 1e-6)
    assert_close(optimizer.state, plain.state, 1e-6)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_saved_state_resumes_exactly(tmp_path, name):
    unbroken, resumed = OPTIMIZERS[name](optimizers), OPTIMIZERS[name](optimizers)
    halfway = descend(unbroken, parameters(mx), range(3))
    file = str(tmp_path / "state.safetensors")
    mx.save_safetensors(file, dict(tree_flatten(unbroken.state)))
    resumed.state = tree_unflatten(mx.load(file))
    assert_close(descend(resumed, halfway, range(3, 6)), descend(unbroken, halfway, range(3, 6)), 0)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_half_precision_takes_the_float32_step_rounded_once(name, dtype):
    half, full = OPTIMIZERS[name](optimizers), OPTIMIZERS[name](optimizers)
    weights = parameters(mx, dtype=dtype)
    for step, size in enumerate([0, 1e-4, 300]):  # Squares of these vanish or overflow in float16.
        grads = tree_map(lambda g, size=size: g * size, gradients(mx, weights, step, dtype))
        wide = full.apply_gradients(*tree_map(lambda a: a.astype(mx.float32), [grads, weights]))
        weights = half.apply_gradients(grads, weights)
        assert_close(weights, tree_map(lambda a: a.astype(getattr(mx, dtype)), wide), 0)
        assert all(np.isfinite(a).all() for a in flat(weights).values())
    assert {a.dtype for _, a in tree_flatten(weights)} == {getattr(mx, dtype)}


@pytest.mark.parametrize("name", ["adam", "adam-corrected", "adamax", "rmsprop", "adafactor"])
def test_a_zero_gradient_leaves_float16_weights_alone(name):
    weights = parameters(mx, dtype="float16")
    zeros = tree_map(mx.zeros_like, weights)
    assert_close(OPTIMIZERS[name](optimizers).apply_gradients(zeros, weights), weights, 0)


def test_parameters_unfrozen_later_join_in():
    model = nn.Sequential(nn.Linear(2, 2), nn.relu, nn.Linear(2, 2)).freeze()
    optimizer, start = optimizers.SGD(1.0, momentum=0.5), model.parameters()
    for layer in model.layers[::2]:
        layer.unfreeze(keys="bias")
        optimizer.update(model, tree_map(mx.ones_like, model.trainable_parameters()))
    moved = flat(tree_map(mx.subtract, start, model.parameters()))
    assert [a.mean() for a in moved.values()] == pytest.approx([0, 2.5, 0, 1])


def test_init_fills_the_state_and_keeps_what_is_there():
    optimizer, weights = optimizers.Adam(RATE), {"w": mx.ones(1)}
    optimizer.init(weights)
    assert flat(optimizer.state) == {"step": 0, "learning_rate": RATE, "w.m": 0, "w.v": 0}
    optimizer.apply_gradients(weights, weights)
    optimizer.init(weights)
    assert optimizer.state["w"]["m"].item() == pytest.approx(0.1)


def test_trees_of_any_kind():
    one = mx.array(1.0)
    for tree in (one, [one, (one, {})], {"a": {"0": one}, "b": (one,)}):
        optimizer = optimizers.SGD(1.0, momentum=0.5)
        optimizer.apply_gradients(tree, tree)
        optimizer.state = tree_unflatten(tree_flatten(optimizer.state))
        found = tree_map(float, optimizer.apply_gradients(tree, tree))
        assert found == tree_map(lambda _: -0.5, tree)


def test_the_rate_can_change_without_compiling_again():
    inner = [optimizers.SGD(1), optimizers.SGD(2)]
    optimizer, traces = optimizers.MultiOptimizer(inner, [lambda path, _: path == "a"]), []
    weights = {"a": mx.array(1.0), "b": mx.array(1.0)}
    optimizer.init(weights)

    def step(weights):
        traces.append(None)
        return optimizer.apply_gradients(weights, weights)

    step = mx.compile(step, inputs=optimizer.state, outputs=optimizer.state)
    assert flat(step(weights)) == {"a": 0, "b": -1}
    optimizer.learning_rate = 0.25
    assert flat(step(weights)) == {"a": 0.75, "b": 0.75}
    assert (len(traces), optimizer.step.item(), optimizer.learning_rate.item()) == (1, 2, 0.25)


def test_an_optimizer_written_for_optimizer_state():
    class Summing(optimizers.Optimizer):
        def apply_single(self, gradient, parameter, state):
            state["sum"] = state.get("sum", 0) + gradient
            return parameter - state["sum"]

    optimizer, weights = Summing(), {"w": mx.array(1.0)}
    optimizer.state = optimizers.OptimizerState(optimizer.state)
    assert [optimizer.apply_gradients(weights, weights)["w"].item() for _ in range(2)] == [0, -1]

    state = optimizers.OptimizerState()
    state["a"]["b"]["c"] = 1
    assert (state.get("d", 2), state.get("d", 3), state.get("e")) == (2, 2, None)
    assert state == {"a": {"b": {"c": 1}}, "d": 2}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda o: o.SGD(RATE, nesterov=True), "positive momentum"),
        (lambda o: o.AdamW(RATE, [0.9, 1]), r"\[AdamW\] 'betas' must be two numbers in \[0, 1\)"),
        (lambda o: o.Lion(RATE, [0.9]), "'betas'"),
        (lambda o: o.Adam(RATE, eps=-1), "'eps' must be zero or more"),
        (lambda o: o.RMSprop(RATE, -1), "'alpha'"),
        (lambda o: o.Adagrad(RATE, 0), "'eps' must be positive"),
        (lambda o: o.AdaDelta(RATE, -1), "'rho'"),
        (lambda o: o.MultiOptimizer([o.SGD(RATE)], [all]), "one filter fewer"),
        (lambda o: setattr(o.MultiOptimizer([o.SGD(RATE)]), "state", {}), "list of 1 'states'"),
        (lambda o: o.SGD(RATE).init({"step": mx.ones(1)}), "has its own 'step'"),
        (lambda o: o.SGD(RATE).apply_gradients(mx.ones((2, 1)), mx.ones(2)), r"shape \(2, 1\)"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake(optimizers)
