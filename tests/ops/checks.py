"""How results are compared, and how a row's failures are reported together."""

from contextlib import contextmanager

import numpy as np

import lazulite.core as mx
from ops.dtypes import EXACT, HALVES, name_of, rounded, ulp
from ops.inputs import to_numpy
from ops.rows import BadIndex


class Failures:
    """Collects what goes wrong under `of`, so that one sample does not hide the next."""

    def __init__(self):
        self.errors = []

    def __enter__(self):
        return self

    @contextmanager
    def of(self, *labels):
        try:
            yield
        except Exception as error:
            self.errors.append((labels, error))

    def lines(self):
        return [
            f"{', '.join(map(str, labels))}: {type(error).__name__}: {error}"
            for labels, error in self.errors
        ]

    def __exit__(self, kind, *_):
        __tracebackhide__ = True
        if self.errors and kind is None:
            summary = "\n".join([f"{len(self.errors)} failed", *self.lines()[:12]])
            raise AssertionError(summary) from self.errors[0][1]


def host(array):
    return to_numpy(mx, array, name_of(array))


def largest_finite(values, least=0):
    return _finite(values).max(initial=least)


def check_error(sample, kind):
    raised = sample.error(mx)
    wanted = (IndexError, ValueError) if kind is BadIndex else (kind,)
    assert all(isinstance(raised, each) for each in wanted), f"got {raised!r}"
    assert str(raised).startswith("["), f"{raised!r} does not name its op"


def assert_close(got, wanted, tolerance=0, signed_zeros=False, inputs=()):
    """Equal, both NaN, or within `tolerance`. `inputs` of the same shape go into the message."""
    if got.shape != wanted.shape:
        raise AssertionError(f"shape {got.shape}, not {wanted.shape}")
    good = got == wanted
    if signed_zeros and got.dtype.kind == "f":
        flipped = good & (np.signbit(got) != np.signbit(wanted))
        if flipped.any():
            _fail(flipped, got, wanted, inputs)
    if good.all():
        return
    if got.dtype.kind in "fc":
        good |= np.isnan(got) & np.isnan(wanted)
        good |= (np.abs(got - wanted) <= tolerance) & np.isfinite(wanted)
    if not good.all():
        _fail(~good, got, wanted, inputs)


def _fail(bad, got, wanted, inputs):
    inputs = [np.broadcast_to(x, bad.shape) for x in inputs if _fits(x.shape, bad.shape)]
    shown = []
    for place in map(tuple, np.argwhere(bad)[:3].tolist()):
        given = "".join(f" {x[place]:.9g}" for x in inputs)
        shown.append(
            f"at {list(place)}{given and ' for'}{given}: {got[place]}, not {wanted[place]}"
        )
    raise AssertionError(f"{bad.sum()} of {bad.size} differ; " + "; ".join(shown))


def _fits(shape, target):
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(size in (1, other) for size, other in pairs)


def assert_same_bits(mx, got, wanted):
    """Two lists of arrays agree in dtype, shape and every bit but those inside a NaN."""
    for a, b in zip(got, wanted, strict=True):
        assert a.dtype == b.dtype, f"dtype {a.dtype}, not {b.dtype}"
        assert_close(host(a), host(b), signed_zeros=True)


class Expected:
    """A NumPy reference's results for a sample, with their dtypes and tolerances."""

    def __init__(self, sample):
        self.sample, row = sample, sample.row
        exact = sample.reference()
        self.dtypes = sample.out_dtypes(len(exact))
        self.values = [rounded(*each) for each in zip(exact, self.dtypes, strict=True)]
        if row.scale == "terms":
            pairs = zip(sample.case.inputs, sample.values, strict=True)
            sizes = [np.abs(x * 1.0) if spec.operand else x for spec, x in pairs]
            self.scales = [_finite(x) for x in sample.reference(sizes)]
        elif callable(row.scale):
            self.scales = [_finite(x) for x in sample.reference(function=row.scale)]
        elif row.scale == "largest":
            self.scales = [largest_finite(x, 1) for x in exact]
        else:
            self.scales = self.values
        self.tolerances = list(map(self._tolerance, self.values, self.scales, self.dtypes))

    def _tolerance(self, values, scale, dtype):
        row = self.sample.row
        if dtype in EXACT or not row.ulps:
            return 0
        if dtype in HALVES and not row.stepwise:
            return row.ulps * ulp(scale, "float32") + ulp(values, dtype)
        # Complex arithmetic takes several real steps.
        return row.ulps * ulp(scale, dtype) * (4 if dtype == "complex64" else 1)

    def check(self, mx, results):
        row = self.sample.row
        dtypes = [name_of(result) for result in results]
        assert dtypes == self.dtypes, f"dtypes {dtypes}, not {self.dtypes}"
        signed_zeros = row.signed_zeros and row.scale == "element"
        for result, dtype, values, tolerance in zip(
            results, dtypes, self.values, self.tolerances, strict=True
        ):
            got = to_numpy(mx, result, dtype)
            assert result.shape == got.shape
            assert_close(got, values, tolerance, signed_zeros, self.sample.values)


def _finite(values):
    return np.where(np.isfinite(values), np.abs(values * 1.0), 0)
