"""Every row under `vmap` against a loop, and under `compile` against the plain call."""

import pytest

import lazulite.core as mx
from ops.checks import Failures, assert_same_bits
from ops.rows import Sample
from ops.table import ROWS
from ops.transforms import check_compile, small_cases, vmap_checks


def test_vmap(row):
    with Failures() as failures:
        for case in small_cases(row):
            for in_axes, check in () if case.is_eager else vmap_checks(row, case):
                with failures.of(f"{row.name}{case}", f"in_axes={in_axes}"):
                    if row.mappable:
                        check()
                    else:
                        with pytest.raises(ValueError, match="mapped"):
                            check()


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
