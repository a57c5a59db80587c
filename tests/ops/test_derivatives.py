"""Every row's derivatives, in both modes, against finite differences of its float64 reference.

A complex number counts as a pair of reals, so `vjp` is the transpose of `jvp` under `dot`.
"""

import numpy as np
import pytest

import lazulite.core as mx
from ops.checks import Failures, assert_close, host
from ops.dtypes import INEXACT, name_of
from ops.inputs import LAYOUTS
from ops.rows import Sample

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# Relative to the largest derivative. That of float64 is the accuracy of the differences.
TOLERANCES = {
    "float64": 1e-8,
    "float32": 2e-5,
    "complex64": 2e-5,
    "float16": 1e-2,
    "bfloat16": 8e-2,
}


class Kink(Exception):
    """The point is too near a jump or a corner for differences to be trusted."""


class Point:
    """A sample, as a function from its inexact operands to its inexact results."""

    def __init__(self, sample):
        self.sample = sample
        self.free = sample.free
        self.dtypes = [sample.dtypes[i] for i in self.free]
        self.values = [sample.values[i] for i in self.free]
        self.arrays = sample.arrays(mx)
        self.primals = [self.arrays[i] for i in self.free]
        results = sample.reference()
        self.is_finite = all(np.isfinite(result).all() for result in results)
        out_dtypes = sample.out_dtypes(len(results))
        self.kept = [i for i, dtype in enumerate(out_dtypes) if dtype in INEXACT]
        self.out_dtypes = [out_dtypes[i] for i in self.kept]
        self.tolerance = max(map(TOLERANCES.get, self.dtypes + self.out_dtypes), default=0)

    def ours(self, *primals):
        results = self.sample.run(mx, self.sample.with_free(self.arrays, primals))
        return self._varying(mx, results)

    def reference(self, step):
        moved = [np.asarray(x + dx) for x, dx in zip(self.values, step, strict=True)]
        results = self.sample.reference(self.sample.with_free(self.sample.values, moved))
        return self._varying(np, results)

    def _varying(self, xp, results):
        """Without the integers, and the infinities that an exclusive scan starts from."""
        kept = [results[i] for i in self.kept]
        return kept if self.is_finite else [xp.where(xp.isfinite(y), y, 0) for y in kept]


def dot(xs, ys):
    """The inner product, and the size that its rounding error goes by."""
    terms = [np.ravel(np.conj(x) * y) for x, y in zip(xs, ys, strict=True)]
    return sum(each.sum().real for each in terms), sum(map(np.linalg.norm, terms))


def extrapolate(difference, step):
    """Richardson's combination of a central difference at two steps, which must nearly agree."""
    pairs = list(zip(difference(step), difference(2 * step), strict=True))
    for fine, coarse in pairs:
        if not np.all(np.abs(fine - coarse) <= step / 10 * np.abs(fine).max(initial=1)):
            raise Kink
    return [np.asarray((4 * fine - coarse) / 3) for fine, coarse in pairs]


def first_difference(function, u):
    here = function([0 * x for x in u])

    def difference(h):
        ahead, behind = (function([s * h * x for x in u]) for s in (1, -1))
        # At a corner, such as a tie, the two steps agree but the two sides do not.
        sides = zip(ahead, behind, here, strict=True)
        if any(np.any(abs(a + b - 2 * c) > h / 100) for a, b, c in sides):
            raise Kink
        return [(a - b) / (2 * h) for a, b in zip(ahead, behind, strict=True)]

    return extrapolate(difference, 2e-5)


def second_difference(function, u, v):
    def difference(h):
        corners = [
            function([h * (s * x + t * y) for x, y in zip(u, v, strict=True)])
            for s, t in [(1, 1), (-1, -1), (1, -1), (-1, 1)]
        ]
        return [(a + b - c - d) / (4 * h * h) for a, b, c, d in zip(*corners, strict=True)]

    return extrapolate(difference, 5e-4)


def assert_tangents(mode, got, wanted, dtypes, tolerance):
    assert [name_of(each) for each in got] == dtypes, f"{mode} gives the wrong dtypes"
    for values, exact in zip(map(host, got), wanted, strict=True):
        try:
            assert_close(values, exact, tolerance * np.abs(exact).max(initial=1))
        except AssertionError as error:
            raise AssertionError(f"{mode}: {error}") from None


def assert_cotangents(mode, got, primals, direction, wanted, tolerance):
    for each, primal in zip(got, primals, strict=True):
        assert (each.shape, each.dtype) == (primal.shape, primal.dtype), f"{mode} gives {each!r}"
    (value, size), (exact, exact_size) = dot(map(host, got), direction), wanted
    assert abs(value - exact) <= tolerance * (1 + size + exact_size), (
        f"{mode}: {value}, not {exact}"
    )


def check_first(point):
    """With respect to all operands, and to each alone."""
    everything = list(range(len(point.free)))
    u, tangents = point.sample.directions(point.values, point.dtypes)
    for chosen in [everything, *([i] for i in everything if len(everything) > 1)]:
        slopes = first_difference(point.reference, [x * (i in chosen) for i, x in enumerate(u)])
        w, cotangents = point.sample.directions(slopes, point.out_dtypes)

        def function(*varied, chosen=chosen):
            replaced = dict(zip(chosen, varied, strict=True))
            return point.ours(*(replaced.get(i, x) for i, x in enumerate(point.primals)))

        primals, direction = [point.primals[i] for i in chosen], [u[i] for i in chosen]
        got = mx.jvp(function, primals, [tangents[i] for i in chosen])[1]
        assert_tangents(f"jvp in {chosen}", got, slopes, point.out_dtypes, point.tolerance)
        got = mx.vjp(function, primals, cotangents)[1]
        wanted = dot(w, slopes)
        assert_cotangents(f"vjp in {chosen}", got, primals, direction, wanted, point.tolerance)


def check_second(point):
    """Each mode of each mode. Squaring the result gives linear ops a second derivative too."""
    (u, us), (v, vs) = (point.sample.directions(point.values, point.dtypes) for _ in range(2))
    bends = second_difference(lambda step: [y * y for y in point.reference(step)], u, v)
    w, ws = point.sample.directions(bends, point.out_dtypes)
    primals, wanted, tolerance = point.primals, dot(w, bends), max(1e-6, 5 * point.tolerance)

    def squared(*xs):
        return [y * y for y in point.ours(*xs)]

    def forward(*xs):
        return mx.jvp(squared, list(xs), us)[1]

    def reverse(*xs):
        return mx.vjp(squared, list(xs), ws)[1]

    got = mx.jvp(forward, primals, vs)[1]
    assert_tangents("jvp of jvp", got, bends, point.out_dtypes, tolerance)
    assert_cotangents("vjp of jvp", mx.vjp(forward, primals, ws)[1], primals, v, wanted, tolerance)
    assert_cotangents("jvp of vjp", mx.jvp(reverse, primals, vs)[1], primals, u, wanted, tolerance)
    assert_cotangents("vjp of vjp", mx.vjp(reverse, primals, us)[1], primals, v, wanted, tolerance)


def at_a_smooth_point(check, row, case, dtype):
    layouts = [layout for layout in LAYOUTS if layout != "broadcast"]  # which is full of ties
    for seed in range(20):
        point = Point(Sample(row, case, dtype, layouts[(case.size + seed) % len(layouts)], seed))
        try:
            return check(point) if point.free and point.kept else None
        except Kink:
            continue
    raise AssertionError("found no point at which the reference is smooth")


def smooth_cases(row):
    return [case for case in row.valid_cases if row.differentiable and not case.is_edge]


def test_first_derivatives(row):
    with Failures() as failures:
        for number, case in enumerate(smooth_cases(row)):
            # Many elements are sure to meet a kink, unless the op has none.
            if case.size > 1000 and row.scale == "element":
                continue
            wanted = ["float64", "float32"] + ["complex64", "bfloat16"] * (number < 2)
            for dtype in (each for each in wanted if each in row.dtypes_of(case)):
                with failures.of(f"{row.name}{case} on {dtype}"):
                    at_a_smooth_point(check_first, row, case, dtype)


def test_second_derivatives(row):
    with Failures() as failures:
        for number, case in enumerate(c for c in smooth_cases(row) if c.size <= 120):
            wanted = ["float64"] + ["complex64"] * (number == 0)
            for dtype in (each for each in wanted if each in row.dtypes_of(case)):
                with failures.of(f"{row.name}{case} on {dtype}"):
                    at_a_smooth_point(check_second, row, case, dtype)
