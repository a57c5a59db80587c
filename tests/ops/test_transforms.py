"""Every row under `vmap` against a loop, and under `compile` against the plain call."""

import numpy as np
import pytest

import lazulite.core as mx
from ops.checks import Failures, assert_close, assert_same_bits
from ops.dtypes import EXACT, name_of, ulp
from ops.inputs import to_numpy
from ops.rows import Sample
from ops.table import ROWS

BATCH = 3


def small_cases(row):
    return [case for case in row.valid_cases if case.size <= 500]


def mappings(case):
    """`in_axes` for each input alone, and for all together on equal and on different axes."""
    ranks = [len(spec.shape) for spec in case.inputs]
    yield [0] * len(ranks)
    if len(ranks) > 1:
        yield [min(i + 1, rank) for i, rank in enumerate(ranks)]
    for i, rank in enumerate(ranks):
        yield [rank if j == i else None for j in range(len(ranks))]


def check_vmap(sample, batch, in_axes):
    def stacked(i, axis):
        return batch[0][i] if axis is None else mx.stack([each[i] for each in batch], axis)

    def element(arrays):
        return [batch[0][i] if axis is None else arrays[i] for i, axis in enumerate(in_axes)]

    mapped = mx.vmap(lambda *arrays: sample.run(mx, arrays), tuple(in_axes))
    results = mapped(*(stacked(i, axis) for i, axis in enumerate(in_axes)))
    loop = zip(*(sample.run(mx, element(arrays)) for arrays in batch), strict=True)
    for result, singles in zip(results, loop, strict=True):
        dtype = name_of(singles[0])
        assert name_of(result) == dtype, f"dtype {result.dtype}, not {dtype}"
        wanted = np.stack([to_numpy(mx, single, dtype) for single in singles])
        # A batch may be summed in another order.
        scale = np.abs(wanted[np.isfinite(wanted)] * 1.0).max(initial=1)
        tolerance = 0 if dtype in EXACT else 2 * sample.row.ulps * ulp(scale, dtype)
        assert_close(to_numpy(mx, result, dtype), wanted, tolerance)


def test_vmap(row):
    with Failures() as failures:
        for case in small_cases(row):
            if case.is_eager or not case.inputs:
                continue
            batch = [Sample(row, case, row.dtypes_of(case)[0], seed=seed) for seed in range(BATCH)]
            arrays = [sample.arrays(mx) for sample in batch]
            for in_axes in mappings(case):
                with failures.of(batch[0], f"in_axes={in_axes}"):
                    check_vmap(batch[0], arrays, in_axes)


def check_compile(row, case, dtype):
    first, second = Sample(row, case, dtype), Sample(row, case, dtype, None, seed=1)
    compiled = mx.compile(lambda *arrays: first.run(mx, arrays))
    # The first call traces, and the second replays the plan on other values and layouts.
    for arrays in (first.arrays(mx), second.arrays(mx)):
        assert_same_bits(mx, compiled(*arrays), first.run(mx, arrays))


def test_compile(row):
    with Failures() as failures:
        for number, case in enumerate(small_cases(row)):
            dtypes = row.dtypes_of(case)
            for dtype in () if case.is_eager else {dtypes[0], dtypes[-1 - number % len(dtypes)]}:
                with failures.of(f"{row.name}{case} on {dtype}"):
                    check_compile(row, case, dtype)


@pytest.mark.parametrize("transform", [mx.compile, mx.vmap])
def test_shapes_that_depend_on_values_are_refused(transform):
    eager = [
        (row, case) for row in ROWS for case in small_cases(row) if case.is_eager and case.size
    ]
    assert eager
    for row, case in eager:
        sample = Sample(row, case, "float32")
        arrays = [x[None] if transform is mx.vmap else x for x in sample.arrays(mx)]
        with pytest.raises(ValueError, match=r"compile|vmap"):
            transform(lambda *arrays, sample=sample: sample.run(mx, arrays))(*arrays)


def test_shapeless_compile(row):
    """Each size is changed in turn, wherever an input has it, and the op may still be valid."""
    with Failures() as failures:
        for case in small_cases(row)[:3]:
            if case.is_eager or not case.size:
                continue
            sample = Sample(row, case, row.dtypes_of(case)[0])
            arrays = sample.arrays(mx)
            compiled = mx.compile(lambda *arrays, s=sample: s.run(mx, arrays), shapeless=True)
            compiled(*arrays)
            for size in {size for a in arrays for size in a.shape}:
                resized = [mx.tile(a, [1 + (each == size) for each in a.shape]) for a in arrays]
                try:
                    mx.eval(wanted := sample.run(mx, resized))
                except (ValueError, RuntimeError):
                    continue
                with failures.of(sample, f"with sizes of {size} doubled"):
                    assert_same_bits(mx, compiled(*resized), wanted)
