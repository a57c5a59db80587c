"""A case under `vmap` against a loop, and under `compile` against the plain call."""

from functools import partial

import numpy as np

import lazulite.core as mx
from ops.checks import assert_close, assert_same_bits, host, largest_finite
from ops.dtypes import EXACT, name_of, ulp
from ops.rows import Sample

BATCH = 3


def small_cases(row):
    return [case for case in row.valid_cases if case.size <= (2000 if row.pytorch else 500)]


def vmap_checks(row, case):
    """Each way of mapping the case, with a function that checks it."""
    batch = [Sample(row, case, row.dtypes_of(case)[0], seed=seed) for seed in range(BATCH)]
    arrays = [sample.arrays(mx) for sample in batch]
    for in_axes in _mappings(case) if case.inputs else ():
        yield in_axes, partial(_check_vmap, batch[0], arrays, in_axes)


def _mappings(case):
    """`in_axes` for each input alone, and for all together on equal and on different axes."""
    ranks = [len(spec.shape) for spec in case.inputs]
    yield [0] * len(ranks)
    if len(ranks) > 1:
        yield [min(i + 1, rank) for i, rank in enumerate(ranks)]
    for i, rank in enumerate(ranks):
        yield [rank if j == i else None for j in range(len(ranks))]


def _check_vmap(sample, batch, in_axes):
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
        wanted = np.stack([host(single) for single in singles])
        # A batch may be summed in another order.
        scale = largest_finite(wanted, 1)
        tolerance = 0 if dtype in EXACT else 2 * sample.row.ulps * ulp(scale, dtype)
        assert_close(host(result), wanted, tolerance)


def check_compile(row, case, dtype):
    first, second = Sample(row, case, dtype), Sample(row, case, dtype, None, seed=1)
    compiled = mx.compile(lambda *arrays: first.run(mx, arrays))
    # The first call traces, and the second replays the plan on other values and layouts.
    for arrays in (first.arrays(mx), second.arrays(mx)):
        assert_same_bits(mx, compiled(*arrays), first.run(mx, arrays))
