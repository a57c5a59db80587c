"""One model that several threads differentiate, compile and update at once."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lazulite.core as mx
from lazulite import nn, optimizers

THREADS = 4


def together(work):
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(work, range(THREADS), timeout=60))


def loss(model, x):
    """The gradient for the weight is `x`. The pauses let every other thread in."""
    time.sleep(0.005)
    value = model(x).sum()
    time.sleep(0.005)
    return value


def through_update(model, x):
    def of_parameters(parameters):
        value = loss(model.update(parameters), x)
        mx.eval(value)
        return value

    return mx.grad(of_parameters)(model.trainable_parameters())


def through_a_parent(model, x):
    return nn.value_and_grad(nn.Sequential(model), loss)(model, x)[1]["layers"][0]


WAYS = {
    "nn": lambda model, x: nn.value_and_grad(model, loss)(model, x)[1],
    "argument": lambda model, x: mx.grad(loss)(model, x),
    "in a list": lambda model, x: mx.grad(lambda models: loss(models[0], x))([model])[0],
    "update": through_update,
    "parent": through_a_parent,
    "checkpoint": lambda model, x: nn.value_and_grad(model, loss)(nn.utils.checkpoint(model), x)[1],
    "compile": lambda model, x: mx.compile(lambda x: WAYS["nn"](model, x), inputs=model)(x),
}


@pytest.mark.parametrize("way", WAYS)
def test_each_thread_gets_its_own_gradient(way):
    model = nn.Linear(3, 1)

    def gradients(number):
        return [WAYS[way](model, mx.full(3, 1.0 + number))["weight"].tolist() for _ in range(2)]

    assert together(gradients) == [[[[1 + number] * 3]] * 2 for number in range(THREADS)]


def test_no_step_of_a_shared_optimizer_is_lost():
    class Slow(optimizers.SGD):
        def apply_single(self, *arguments):
            time.sleep(0.002)
            return super().apply_single(*arguments)

    model, optimizer = nn.Linear(3, 1).apply(mx.zeros_like), Slow(1.0)
    together(lambda _: optimizer.update(model, WAYS["nn"](model, mx.ones(3))))
    assert model.weight.tolist() == [[-THREADS] * 3]


def test_threads_with_models_of_their_own_do_not_take_turns():
    barrier = threading.Barrier(THREADS, timeout=30)

    def gradient(_):
        model = nn.Linear(3, 1)
        return nn.value_and_grad(model, lambda: (barrier.wait(), model.bias.sum())[1])()[1]["bias"]

    assert np.array(together(gradient)).tolist() == [[1]] * THREADS


def test_threads_that_wait_for_each_other_get_an_error():
    models, barrier = [nn.Linear(1, 1), nn.Linear(1, 1)], threading.Barrier(2, timeout=30)

    def cross(own):
        def loss():
            barrier.wait()
            return models[1 - own].update({}).bias.sum()

        nn.value_and_grad(models[own], loss)()

    with ThreadPoolExecutor(2) as pool:
        errors = [task.exception(30) for task in [pool.submit(cross, own) for own in (0, 1)]]
    assert errors.count(None) == 1
    assert "Two threads" in str(errors[0] or errors[1])
