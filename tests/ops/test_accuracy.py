"""A dense sweep of the float32 transcendental functions, in units of the last place."""

import numpy as np
import pytest

import lazulite.core as mx
from lazulite import _native
from ops.checks import assert_close
from ops.dtypes import rounded, ulp
from ops.table import ROWS

BY_NAME = {row.name: row for row in ROWS}


def transcendental(arity):
    """The elementwise ops whose results are always inexact, but for division."""
    kinds = [(arity, "Inexact"), (arity, "Floating")]
    table = _native.elementwise_table()
    return [name for name, kind in table.items() if kind in kinds and name != "divide"]


def bit_patterns(start, stop, count):
    """Evenly spaced among the float32 numbers between two positive ones, with both signs."""
    first, last = np.array([start, stop], np.float32).view(np.uint32)
    sizes = np.linspace(first, last, count // 2).astype(np.uint32).view(np.float32)
    return np.concatenate([sizes, -sizes])


@pytest.fixture(scope="module")
def arguments():
    """All magnitudes; those where the functions bend; the ends of domains; the zeros of sines."""
    parts = [
        bit_patterns(0, 3.4e38, 60_000),
        bit_patterns(2**-6, 128, 120_000),
        bit_patterns(0.9999, 1.0001, 5000),
        np.arange(1, 10_000) * (np.pi / 2),
    ]
    return np.concatenate(parts, dtype=np.float32)


def check(name, *inputs):
    row = BY_NAME[name]
    exact = row.reference(*(x.astype(np.float64) for x in inputs))
    got = np.array(getattr(mx, name)(*map(mx.array, inputs)), np.float64)
    scale = row.scale(*inputs) if callable(row.scale) else exact
    nearest = rounded(exact, "float32")
    wanted = np.where(np.isfinite(nearest), exact, nearest)
    assert_close(got, wanted, row.ulps * ulp(scale, "float32"), inputs=inputs)


@pytest.mark.parametrize("name", transcendental(1))
def test_functions_of_one_argument(name, arguments, instruction_set):
    check(name, arguments)


@pytest.mark.parametrize("name", ["power", *transcendental(2)])
def test_functions_of_two_arguments(name, arguments, instruction_set):
    check(name, arguments, np.random.default_rng(0).permutation(arguments))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["power", "arctan2"])
def test_every_pair_of_special_arguments(name, instruction_set):
    sizes = [0, 1e-45, 0.5, 1, 1.5, 2, 3, 2**23 + 1, 2**24 + 2, 3e38, np.inf, np.nan]
    special = np.array([*sizes, *(-float(size) for size in sizes)], np.float32)
    a, b = (grid.ravel() for grid in np.meshgrid(special, special))
    wanted = rounded(getattr(np, name)(a.astype(np.float64), b.astype(np.float64)), "float32")
    got = np.array(getattr(mx, name)(mx.array(a), mx.array(b)), np.float64)
    assert_close(got, wanted, ulp(wanted, "float32"), signed_zeros=True, inputs=(a, b))
