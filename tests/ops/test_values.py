"""Every row against its NumPy reference."""

import functools

import pytest

import lazulite.core as mx
from ops.checks import Expected, Failures, assert_close, check_error
from ops.inputs import to_numpy
from ops.rows import bad_samples, samples

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@functools.lru_cache(maxsize=1)
def expectations(row):
    return [Expected(sample) for sample in samples(row)]


def test_values(row, instruction_set):
    with Failures() as failures:
        for number, expected in enumerate(expectations(row)):
            sample = expected.sample
            with failures.of(sample):
                # Inputs that nobody holds may be overwritten; those that are held may not.
                held = sample.arrays(mx) if number % 3 == 0 else None
                results = sample.run(mx, held or sample.arrays(mx))
                mx.eval(results)
                expected.check(mx, results)
                for each, values, dtype in zip(
                    held or (), sample.values, sample.dtypes, strict=False
                ):
                    assert_close(to_numpy(mx, each, dtype), values)


def test_errors(row):
    with Failures() as failures:
        for sample, error in bad_samples(row):
            with failures.of(sample):
                check_error(sample, error)
