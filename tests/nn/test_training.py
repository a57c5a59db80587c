"""Modules under the transforms, and whole training steps."""

import gc
import sys

import numpy as np
import pytest

import lazulite.core as mx
from lazulite import nn, optimizers
from lazulite.utils import tree_flatten


def flat(tree):
    return {path: np.array(a) for path, a in tree_flatten(tree)}


def assert_close(found, expected, error=1e-6):
    found, expected = flat(found), flat(expected)
    assert found.keys() == expected.keys()
    for path in expected:
        np.testing.assert_allclose(found[path], expected[path], error, error, err_msg=path)


def make_step(model, optimizer, compiled):
    loss = nn.value_and_grad(model, lambda x, y: nn.losses.mse_loss(model(x), y))

    def step(x, y):
        value, gradients = loss(x, y)
        optimizer.update(model, gradients)
        return value

    state = [model.state, optimizer.state, mx.random.state]
    return mx.compile(step, inputs=state, outputs=state) if compiled else step, state


def test_value_and_grad_passes_arguments_and_extra_results():
    layer = nn.Linear(2, 1).freeze(keys="bias")

    def loss(x, parameters):
        """A docstring."""
        return parameters * layer(x).sum(), "extra"

    function, x = nn.value_and_grad(layer, loss), mx.array([1.0, 2.0])
    (value, extra), gradients = function(x, parameters=3)
    assert (value.item(), extra) == ((3 * layer(x)).item(), "extra")
    assert_close(gradients, {"weight": mx.array([[3, 6]])})
    assert (function.__name__, function.__doc__) == ("loss", "A docstring.")


def test_a_layer_used_twice_gets_both_gradients():
    layer = nn.Linear(1, 1, bias=False).update({"weight": mx.array([[3.0]])})
    for call in (layer, nn.utils.checkpoint(layer)):
        _, gradients = nn.value_and_grad(layer, lambda x, f=call: f(f(x)).sum())(mx.array([5.0]))
        assert gradients["weight"].item() == 30


def test_a_model_outlives_an_error_in_its_loss():
    layer, x = nn.Linear(2, 1), mx.ones(2)
    before = layer(x).item()
    with pytest.raises(ZeroDivisionError):
        nn.value_and_grad(layer, nn.utils.checkpoint(layer, lambda x: layer(x) * (1 / 0)))(x)
    assert layer(x).item() == before


def test_gradients_of_each_example():
    layer, x = nn.Linear(3, 1), mx.random.normal((4, 3))
    _, gradients = mx.vmap(nn.value_and_grad(layer, lambda x: layer(x).sum()))(x)
    assert_close(gradients, {"weight": x[:, None], "bias": mx.ones((4, 1))})


def stateful_model():
    mx.random.seed(0)
    return nn.Sequential(nn.Linear(3, 8), nn.BatchNorm(8), nn.Dropout(0.5), nn.Linear(8, 1))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_transforms_keep_dropout_and_running_statistics(compiled, checkpointed):
    def train(compiled, checkpointed):
        model = stateful_model()
        outer = nn.Sequential(nn.utils.checkpoint(model) if checkpointed else model.__call__)
        outer.inner = model
        step, _ = make_step(outer, optimizers.SGD(0.05, 0.9), compiled)
        x = mx.random.normal((16, 3))
        return [step(x, x[:, :1]) for _ in range(4)], model.parameters()

    losses, parameters = train(compiled, checkpointed)
    assert len({loss.item() for loss in losses}) == 4
    assert not mx.any(parameters["layers"][1]["running_var"] == 1)
    assert_close([losses, parameters], train(False, False), 1e-5)


def test_checkpointing_lowers_the_peak():
    x = mx.random.normal((16, 64, 32))

    def run(checkpoint):
        mx.random.seed(0)
        model = nn.TransformerEncoder(8, 32, 4, checkpoint=checkpoint)
        mx.eval(x, model.parameters())
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        _, gradients = nn.value_and_grad(model, lambda: (model(x, "causal") * x).mean())()
        mx.eval(gradients)
        return mx.get_peak_memory() - before, gradients

    (saving, found), (plain, expected) = run(True), run(False)
    assert_close(found, expected)
    assert saving < 0.4 * plain


@pytest.mark.parametrize("compiled", [False, True])
def test_memory_stays_flat_over_ten_thousand_steps(compiled):
    mx.random.seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.01), nn.tanh, nn.Linear(8, 1))
    step, state = make_step(model, optimizers.Adam(optimizers.cosine_decay(0.01, 9000)), compiled)
    x = mx.random.normal((8, 4))
    y = x[:, :1] * x[:, 1:2]

    def run(steps):
        mx.reset_peak_memory()
        for _ in range(steps):
            mx.eval(step(x, y), state)
        return mx.get_active_memory(), mx.get_peak_memory(), sys.getallocatedblocks()

    gc.collect()
    gc.disable()  # A step must free what it made by itself.
    try:
        run(2500)  # Python's lists of free objects take 2,000 steps to fill.
        early, late = run(500), run(7000)
    finally:
        gc.enable()
    assert late[:2] == early[:2]
    assert late[2] - early[2] < 200
    assert nn.losses.mse_loss(model.eval()(x), y).item() < 0.01


@pytest.mark.parametrize("nested", [False, True])
def test_a_compiled_function_follows_the_mode(nested):
    model, traces = nn.Sequential(nn.Dropout(0.5)), []
    inner = mx.compile(lambda x: traces.append(1) or model(x), mx.random.state, mx.random.state)
    function = mx.compile(inner, mx.random.state, mx.random.state) if nested else inner
    for mode in (True, False, True, False):
        model.train(mode)
        assert set(function(mx.ones(100)).tolist()) == ({0, 2} if mode else {1})
    assert len(traces) == 2


def test_a_compiled_step_follows_freezing_and_the_optimizers_settings():
    def train(compiled):
        mx.random.seed(0)
        model, optimizer = nn.Linear(2, 1), optimizers.AdamW(0.1)
        gradient = nn.value_and_grad(model, lambda: model(mx.ones(2)).square().sum())
        state = [model.state, optimizer.state]

        def step():
            optimizer.update(model, gradient()[1])

        step = mx.compile(step, state, state) if compiled else step
        history = []
        for change in (
            lambda: None,
            lambda: None,
            lambda: model.freeze(keys="bias"),
            model.unfreeze,
            lambda: setattr(optimizer, "weight_decay", 2.0),
            lambda: setattr(optimizer, "betas", [0.1, 0.2]),
            lambda: setattr(optimizer, "learning_rate", optimizers.linear_schedule(1, 0, 9)),
        ):
            change()
            step()
            history.append([*model.weight[0].tolist(), model.bias.item()])
        return history

    np.testing.assert_allclose(train(compiled=True), train(compiled=False), rtol=1e-6)
