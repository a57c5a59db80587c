"""The recurrences' kernels, against float64 and against themselves with other cuts."""

import pytest
from core.recurrent import assert_agree, assert_identical, convolution, delta_rule, mamba

import lazulite.core as mx
from metal.evidence import wholly_on_gpu

# More than 16 features take several SIMD groups, and more than 32 columns several bands.
PROBLEMS = {
    "delta rule": lambda: delta_rule(5, 35, 37, batch=1),
    "delta rule by feature": lambda: delta_rule(3, 27, 5, by_feature=True),
    "Mamba-2": lambda: mamba(5, 16, 33, batch=1),
    "Mamba-1": lambda: mamba(3, 16, 1, by_feature=True),
    "convolution": lambda: convolution(5, 83, 4),
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_values_gradients_and_bits(order, name):
    problem = PROBLEMS[name]()
    mx.eval(problem.operands)
    with wholly_on_gpu():
        results, in_pieces = problem.results(problem.function), problem.in_pieces([1, 2])
        mx.eval(results, in_pieces)
    assert_agree(results, problem.expected())
    assert_identical(in_pieces, results[:2])


def test_very_tall_states_run_on_the_cpu():
    problem = delta_rule(2, 1100, 3)
    with mx.stream(mx.gpu):
        results = problem.function(*problem.operands)
    assert_identical(results, problem.function(*problem.operands))
