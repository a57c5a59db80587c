"""Every sample of the op table on the GPU, against the reference and against the CPU."""

import os

import pytest
from ops.checks import Expected, Failures, assert_close, check_error
from ops.dtypes import ALL, FLOATS
from ops.inputs import to_numpy
from ops.rows import bad_samples, samples
from ops.table import ROWS

import lazulite.core as mx
from metal import emulator
from metal.evidence import IS_EMULATED, wholly_on_gpu

pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
    pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name),
]

# As docs/metal.md lists them.
ON_THE_CPU = ("fft.", "linalg.", "arange", "linspace", "bartlett", "blackman", "hamming", "hanning")
ROUTED_BY_THE_CPU = ("segmented_mm",)
CPU_DTYPES = {"float64", "complex64"}
# The emulator compiles each kernel anew for each dtype, which takes most of its time.
DTYPES = os.environ.get("LAZULITE_METAL_DTYPES", "").split() or ALL


def may_fall_back(expected):
    sample = expected.sample
    dtypes = {sample.dtype, sample.common_dtype, *sample.dtypes, *expected.dtypes}
    if sample.row.name in ("isclose", "allclose") and sample.common_dtype not in FLOATS:
        return True
    return sample.row.name.startswith(ON_THE_CPU + ROUTED_BY_THE_CPU) or dtypes & CPU_DTYPES


def in_each_order():
    for is_reversed in (False, True) if IS_EMULATED else ():
        with emulator.configured(reversed=is_reversed):
            yield is_reversed
    if not IS_EMULATED:
        yield False


def check(expected, keeps_inputs):
    sample = expected.sample
    # Inputs that nobody holds may be overwritten; those that are held may not.
    inputs = sample.arrays(mx)
    with mx.stream(mx.gpu) if may_fall_back(expected) else wholly_on_gpu():
        results = sample.run(mx, inputs)
        if not keeps_inputs:
            inputs.clear()
        mx.eval(results)
    expected.check(mx, results)
    for each, values, dtype in zip(inputs, sample.values, sample.dtypes, strict=False):
        assert_close(to_numpy(mx, each, dtype), values)

    on_cpu = sample.run(mx, sample.arrays(mx))
    for got, wanted, dtype, tolerance in zip(
        results, on_cpu, expected.dtypes, expected.tolerances, strict=True
    ):
        # Each may be off by the tolerance, on either side.
        assert_close(to_numpy(mx, got, dtype), to_numpy(mx, wanted, dtype), 2 * tolerance)


def test_values(row):
    with Failures() as failures:
        for number, sample in enumerate(samples(row)):
            if sample.dtype not in DTYPES:
                continue
            expected = Expected(sample)
            for is_reversed in in_each_order():
                with failures.of(sample, "reversed" if is_reversed else "forward"):
                    check(expected, keeps_inputs=number % 2 == is_reversed)


def test_errors(row):
    with Failures() as failures, mx.stream(mx.gpu):
        for sample, error in bad_samples(row):
            with failures.of(sample):
                check_error(sample, error)
