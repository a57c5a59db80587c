"""Seeded calls of the three recurrences, and their definitions in plain ops."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import lazulite.core as mx


@dataclass(frozen=True)
class Problem:
    """`function` and `definition` take the `sequences`, then the `weights`, then the `state`."""

    function: Callable
    definition: Callable
    sequences: list
    weights: list
    state: mx.array

    @property
    def operands(self):
        return [*self.sequences, *self.weights, self.state]

    def in_pieces(self, cuts):
        state, outputs = self.state, []
        for piece in zip(*(mx.split(a, cuts, axis=1) for a in self.sequences), strict=True):
            y, state = self.function(*piece, *self.weights, state)
            outputs.append(y)
        return mx.concatenate(outputs, axis=1), state

    def results(self, function, dtype=mx.float32):
        """The outputs, and the gradients of their products with fixed cotangents."""
        operands = [a.astype(dtype) for a in self.operands]
        random = np.random.default_rng(0)
        cotangents = [_uniform(random, *y.shape).astype(dtype) for y in function(*operands)]
        outputs, gradients = mx.vjp(function, operands, cotangents)
        return [*outputs, *gradients]

    def expected(self):
        with mx.stream(mx.cpu):
            return self.results(self.definition, mx.float64)


def _uniform(random, *shape, low=-1.0):
    return mx.array(random.uniform(low, 1, shape).astype(np.float32))


def _over_steps(step, state, *sequences):
    outputs = []
    for inputs in zip(*(mx.unstack(a, axis=1) for a in sequences), strict=True):
        y, state = step(state, *inputs)
        outputs.append(y)
    return [mx.stack(outputs, axis=1), state]


def _as_rows(shared, heads):
    return mx.repeat(shared, heads // shared.shape[1], axis=1)[:, :, None]


def _delta_rule(q, k, v, gamma, beta, state):
    def step(state, q, k, v, gamma, beta):
        q, k = _as_rows(q, v.shape[1]), _as_rows(k, v.shape[1])
        state = state * gamma.reshape(*beta.shape, 1, -1)
        state = state + (beta[..., None] * (v - (state * k).sum(-1)))[..., None] * k
        return (state * q).sum(-1), state

    return _over_steps(step, state, q, k, v, gamma, beta)


def delta_rule(length, features, width, by_feature=False, batch=2):
    random = np.random.default_rng([length, features, width])
    # As in a model, they are slices of one projection.
    joined = _uniform(random, batch, length, 4 * features + 4 * width) / features**0.5
    q, k, v = mx.split(joined, [2 * features, 4 * features], axis=2)
    q, k, v = (mx.unflatten(a, 2, (heads, -1)) for a, heads in ((q, 2), (k, 2), (v, 4)))
    gamma = _uniform(random, batch, length, 4, *[features] * by_feature, low=0.7)
    beta = _uniform(random, batch, length, 4, low=0)
    state = _uniform(random, batch, 4, width, features)
    return Problem(mx.fast.gated_delta_update, _delta_rule, [q, k, v, gamma, beta], [], state)


def _mamba(x, dt, b, c, a, d, state):
    def step(state, x, dt, b, c):
        dt, heads = dt[..., None, None], x.shape[1]
        state = mx.exp(dt * a.reshape(heads, 1, -1)) * state
        state = state + dt * x[..., None] * _as_rows(b, heads)
        return (state * _as_rows(c, heads)).sum(-1) + d[:, None] * x, state

    return _over_steps(step, state, x, dt, b, c)


def mamba(length, features, width, by_feature=False, batch=2):
    def scan(x, dt, b, c, a, d, state):
        return mx.fast.selective_scan(x, dt, a, b, c, d, state)

    random = np.random.default_rng([length, features, width])
    x, dt = _uniform(random, batch, length, 3, width), _uniform(random, batch, length, 3, low=0)
    b, c = (_uniform(random, batch, length, 1, features) for _ in range(2))
    a, d = -_uniform(random, 3, *[features] * by_feature, low=0), _uniform(random, 3)
    return Problem(scan, _mamba, [x, dt, b, c], [a, d], _uniform(random, batch, 3, width, features))


def _convolution(x, weight, bias, state):
    def step(state, x):
        seen = mx.concatenate([state, x[:, None]], axis=1)
        return (seen * weight.T).sum(1) + bias, seen[:, 1:]

    return _over_steps(step, state, x)


def convolution(length, channels, taps, batch=2):
    random = np.random.default_rng([length, channels, taps])
    x = _uniform(random, batch, length, channels + 3)[..., 3:]
    weights = [_uniform(random, channels, taps), _uniform(random, channels)]
    state = _uniform(random, batch, taps - 1, channels)
    return Problem(mx.fast.causal_conv1d, _convolution, [x], weights, state)


def assert_agree(found, expected):
    for got, wanted in zip(found, expected, strict=True):
        wanted = np.array(wanted)
        np.testing.assert_allclose(got, wanted, 0, 3e-6 * np.abs(wanted).max())


def assert_identical(found, expected):
    for got, wanted in zip(found, expected, strict=True):
        np.testing.assert_array_equal(got, wanted)
