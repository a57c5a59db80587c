"""The recurrences at sizes that reach every path of their kernels. The op table has the rest."""

import numpy as np
import pytest
from core.recurrent import assert_agree, assert_identical, convolution, delta_rule, mamba

import lazulite.core as mx

# A width of 83 is whole bands, single vectors and a few lanes in every instruction set.
PROBLEMS = {
    "delta rule": lambda: delta_rule(11, 17, 83),
    "delta rule by feature": lambda: delta_rule(9, 8, 32, by_feature=True),
    "delta rule with streamed states": lambda: delta_rule(3, 64, 128),
    "Mamba-2": lambda: mamba(10, 16, 83),
    "Mamba-1": lambda: mamba(17, 5, 1, by_feature=True),
    "convolution": lambda: convolution(9, 83, 4),
    "convolution wider than its input": lambda: convolution(3, 16, 6),
    "convolution on threads": lambda: convolution(12, 2051, 3),
}


@pytest.fixture(scope="module", params=PROBLEMS)
def problem(request):
    return PROBLEMS[request.param]()


@pytest.fixture(scope="module")
def expected(problem):
    return problem.expected()


def test_values_and_gradients(problem, expected, instruction_set):
    assert_agree(problem.results(problem.function), expected)


def test_float64_keeps_its_precision(problem, expected):
    for got, wanted in zip(problem.results(problem.function, mx.float64), expected, strict=True):
        np.testing.assert_allclose(got, wanted, 0, 1e-12)


def test_the_bits_do_not_depend_on_the_cuts(problem, instruction_set):
    whole = problem.function(*problem.operands)
    length = problem.sequences[0].shape[1]
    for cuts in ([1], [2, 2, length - 1], list(range(1, length))):
        assert_identical(problem.in_pieces(cuts), whole)


def test_the_bits_do_not_depend_on_the_batch_or_the_threads(problem):
    whole = problem.function(*problem.operands)
    mx.eval(whole)
    threads = mx.get_num_threads()
    mx.set_num_threads(3)
    try:
        sequences = [a[1:] for a in problem.sequences]
        alone = problem.function(*sequences, *problem.weights, problem.state[1:])
        assert_identical(alone, [a[1:] for a in whole])
    finally:
        mx.set_num_threads(threads)


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("make", [delta_rule, mamba])
def test_a_state_is_updated_in_place_unless_it_is_held(make, compiles):
    problem = make(1, 128, 128)
    step = mx.compile(problem.function) if compiles else problem.function
    operands = problem.operands[:-1]
    state = step(*operands, problem.state)[1]
    before = np.array(state)
    mx.eval(step(*operands, state))
    assert_identical([state], [before])

    mx.reset_peak_memory()
    resting = mx.get_active_memory()
    for _ in range(3):
        state = step(*operands, state)[1]
        mx.eval(state)
    assert mx.get_peak_memory() - resting < state.nbytes / 2


def test_gradients_do_not_keep_a_state_for_each_step():
    length, problem = 400, delta_rule(400, 64, 64, batch=1)
    mx.eval(problem.operands)
    mx.reset_peak_memory()
    resting = mx.get_active_memory()
    loss = mx.grad(lambda *operands: problem.function(*operands)[0].sum(), range(6))
    mx.eval(loss(*problem.operands))
    assert mx.get_peak_memory() - resting < length * problem.state.nbytes / 4


def test_what_a_masked_step_holds_reaches_nothing():
    problem = delta_rule(5, 4, 3)
    counts = mx.array([[True, False, True, True, False]] * 2)
    spoiled = [
        mx.where(counts.reshape(2, 5, *[1] * (a.ndim - 2)), a, float("nan"))
        for a in problem.sequences
    ]
    y, state = problem.function(*spoiled, problem.state, counts)
    kept = mx.array([0, 2, 3])
    only = problem.function(*(a[:, kept] for a in problem.sequences), problem.state)
    assert_identical([y[:, kept], state, y[:, 1::3]], [*only, mx.zeros((2, 2, 4, 3))])


@pytest.mark.parametrize(("features", "width"), [(0, 3), (3, 0)])
def test_an_empty_state_gives_zeros(features, width):
    q, v, rate = mx.ones((1, 2, 1, features)), mx.ones((1, 2, 1, width)), mx.ones((1, 2, 1))
    operands = [q, q, v, rate, rate]
    outputs = mx.fast.gated_delta_update(*operands)
    _, gradients = mx.vjp(mx.fast.gated_delta_update, operands, list(map(mx.ones_like, outputs)))
    assert not any(a.any().item() for a in (*outputs, *gradients))
