"""Runs a row's cases against PyTorch, and finds out which transforms it has."""

import operator
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from types import SimpleNamespace

import numpy as np
import torch

import lazulite.core as mx
from ops.checks import Failures, check_error, host, largest_finite
from ops.dtypes import ALL, EXACT, name_of, rounded, ulp
from ops.rows import PYTORCH_ULPS, Sample, bad_samples, on_new_handles, samples
from ops.spellings import form_of
from ops.transforms import check_compile, small_cases, vmap_checks

TRANSFORMS = ("vjp", "jvp", "vmap", "compile", "Metal")
NOT_MEASURED, NOTHING_TO_DO = "?", "-"

_UPDATES = {
    "+=": operator.iadd,
    "-=": operator.isub,
    "*=": operator.imul,
    "/=": operator.itruediv,
    "//=": operator.ifloordiv,
    "%=": operator.imod,
    "**=": operator.ipow,
    "&=": operator.iand,
    "|=": operator.ior,
    "<<=": operator.ilshift,
    ">>=": operator.irshift,
}
# What a case's `Type` means to the reference.
_IN_DOUBLE = SimpleNamespace(
    **{name: getattr(torch, name.rstrip("_")) if name in EXACT else torch.float64 for name in ALL}
)


@dataclass
class Measurement:
    passed: int = 0
    failures: Failures = field(default_factory=Failures)
    skips: Counter = field(default_factory=Counter)
    # The worst error in units of the last place, by ("forward" or "backward", dtype).
    worst: Counter = field(default_factory=Counter)
    has: dict = field(default_factory=dict)

    def run(self, check, *labels):
        """Counts one case, and says whether it passed."""
        with self.failures.of(*labels):
            check()
            self.passed += 1
            return True
        return False


@contextmanager
def _double_by_default():
    former = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(former)


def error_in_ulps(got, exact, scale, dtype):
    """How far `got` is from the correctly rounded result, in last places of `scale`."""
    assert got.shape == exact.shape, f"shape {got.shape}, not {exact.shape}"
    wanted = exact if dtype in EXACT else rounded(exact, dtype)
    differs = (got != wanted) & ~(np.isnan(got) & np.isnan(wanted))
    if not differs.any():
        return 0.0
    errors = np.abs(got * 1.0 - wanted) / (1 if dtype in EXACT else ulp(scale, dtype))
    return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf)[differs].max())


class Trial:
    """A sample, with the reference's results for it."""

    def __init__(self, sample, measurement):
        self.sample, self.row, self.measurement = sample, sample.row, measurement
        self.free = sample.free
        self.arrays = sample.arrays(mx)

    def _tensors(self, values):
        tensors = [torch.from_numpy(np.array(each, order="C")) for each in values]
        return [
            tensor.long() if not spec.operand and "int" in str(tensor.dtype) else tensor
            for spec, tensor in zip(self.sample.case.inputs, tensors, strict=True)
        ]

    def _reference(self, tensors):
        return self.sample.run(_IN_DOUBLE, tensors, self.row.reference)

    @cached_property
    def graph(self):
        """The reference's inputs and results, ready to be differentiated."""
        tensors = self._tensors(self.sample.values)
        for i in self.free:
            tensors[i].requires_grad_(not self.sample.case.is_edge)
        return tensors, [torch.as_tensor(y) for y in self._reference(tensors)]

    @cached_property
    def exact(self):
        return [y.numpy(force=True) for y in self.graph[1]]

    @cached_property
    def scales(self):
        if self.row.scale == "largest":
            return [largest_finite(y) for y in self.exact]
        if self.row.scale == "element":
            return self.exact
        values = enumerate(self.sample.values)
        sizes = self._tensors(np.abs(x) + 0 * x if i in self.free else x for i, x in values)
        terms = [y.numpy(force=True) for y in self._reference(sizes)]
        return [np.fmax(abs(a), abs(b)) for a, b in zip(terms, self.exact, strict=True)]

    @cached_property
    def kept(self):
        """The results that have derivatives."""
        return [i for i, y in enumerate(self.exact) if y.dtype.kind in "fc"]

    @property
    def has_derivatives(self):
        smooth = self.row.differentiable and not self.sample.case.is_edge
        return smooth and self.free and not self.row.verify and self.kept

    def _compare(self, direction, array, exact, scale, allowed):
        dtype = name_of(array)
        error = error_in_ulps(host(array), exact, scale, dtype)
        worst = self.measurement.worst
        worst[direction, dtype] = max(worst[direction, dtype], error)
        assert error <= allowed, f"{dtype}{list(array.shape)} errs by {error:.3g} ulps of {allowed}"

    def _allowed(self, dtype):
        return PYTORCH_ULPS.get(dtype, 0) if self.row.ulps else 0

    def check_values(self, results):
        is_named = len(results) == 1 and isinstance(self.sample.case.out or self.row.out, str)
        wanted = self.sample.out_dtypes(len(results))
        for result, exact, scale, dtype in zip(
            results, self.exact, self.scales, wanted, strict=True
        ):
            if exact.dtype.kind in "fc" or is_named:
                assert name_of(result) == dtype, f"dtype {result.dtype}, not {dtype}"
            kinds = (result.dtype.kind.replace("u", "i"), exact.dtype.kind.replace("u", "i"))
            assert kinds[0] == kinds[1], f"dtype {result.dtype}, not {exact.dtype}"
            self._compare("forward", result, exact, scale, self._allowed(name_of(result)))

    def forward(self):
        results = self.sample.run(mx, self.arrays)
        if not self.row.verify:
            return self.check_values(results)
        self.row.verify(host(results[0]), *self.sample.case.args)
        assert results[0].dtype.kind != "f" or name_of(results[0]) == self.sample.dtype

    @property
    def fits_in_place(self):
        first = self.sample.case.inputs[:1]
        if not first or first[0] is not self.sample.case.args[0]:
            return False
        x, y = self.arrays[0], self.sample.run(mx, self.arrays)[0]
        return (x.shape, x.dtype) == (y.shape, y.dtype)

    def in_place(self):
        """The array itself takes the result, and a slice that was taken earlier does not."""

        def update(x, *args, **kwargs):
            earlier = x[...]
            if self.row.update:
                _UPDATES[self.row.update](x, *args, **kwargs)
            elif (result := self.row.call(x, *args, **kwargs)) is not x:
                x[...] = result
            return x, earlier

        x, earlier = self.sample.run(mx, self.arrays, on_new_handles(update))
        self.check_values([x])
        np.testing.assert_array_equal(host(earlier), self.sample.values[0])

    def out(self):
        (result,) = self.sample.run(mx, self.arrays)
        out = mx.ones_like(result)
        out[...] = result
        self.check_values([out])

    def _function(self, *primals):
        results = self.sample.run(mx, self.sample.with_free(self.arrays, primals))
        return [results[i] for i in self.kept]

    def _random(self, arrays):
        return self.sample.directions(arrays, [name_of(each) for each in arrays])

    def _gradients(self, cotangents):
        tensors, results = self.graph
        inputs = [tensors[i] for i in self.free]
        pairs = zip((results[i] for i in self.kept), cotangents, strict=True)
        pairs = [(y, torch.from_numpy(np.array(w))) for y, w in pairs if y.requires_grad]
        if not pairs:
            return [np.zeros(x.shape) for x in inputs]
        outputs, seeds = zip(*pairs, strict=True)
        found = torch.autograd.grad(outputs, inputs, seeds, True, materialize_grads=True)
        return [each.numpy(force=True) for each in found]

    def backward(self):
        """Each gradient, relative to its largest element."""
        primals = [self.arrays[i] for i in self.free]
        results = self._function(*primals)
        w, cotangents = self._random(results)
        wanted = self._gradients(w)
        scales = [largest_finite(each) for each in wanted]
        if "broadcast" in self.sample.layouts or any(each.size < 8 for each in wanted):
            # A few distinct sums may all cancel by chance; other cotangents show their size.
            for _ in range(3):
                others = map(largest_finite, self._gradients(self._random(results)[0]))
                scales = list(map(max, scales, others))
        gradients = mx.vjp(self._function, primals, cotangents)[1]
        for x, gradient, exact, scale in zip(primals, gradients, wanted, scales, strict=True):
            assert gradient.dtype == x.dtype, f"a {gradient.dtype} gradient for {x.dtype}"
            allowed = 2 * PYTORCH_ULPS[name_of(x)]
            self._compare("backward", gradient, exact, scale, allowed)

    def jvp(self):
        """`w . jvp(v)` is the reference's `vjp(w) . v`."""
        if not self.has_derivatives:
            return NOTHING_TO_DO
        primals = [self.arrays[i] for i in self.free]
        v, tangents = self._random(primals)
        results, changes = mx.jvp(self._function, primals, tangents)
        w, _ = self._random(results)
        ours = _products(w, map(host, changes))
        theirs = _products(self._gradients(w), v)
        unit = max(ulp(abs(theirs).sum(), name_of(each)) for each in (*primals, *results))
        allowed = 2 * PYTORCH_ULPS[self.sample.dtype] * unit
        assert abs(ours.sum() - theirs.sum()) <= allowed, f"{ours.sum()}, not {theirs.sum()}"
        return "yes"

    def on_metal(self):
        """Whether the GPU gives the CPU's results without handing any work back."""
        on_cpu = self.sample.run(mx, self.arrays)
        mx.eval(on_cpu)
        before = mx.metal.counters()["fallbacks"]
        with mx.stream(mx.gpu):
            on_gpu = self.sample.run(mx, self.arrays)
            mx.eval(on_gpu)
        stayed = mx.metal.counters()["fallbacks"] == before
        for got, wanted in zip(on_gpu, on_cpu, strict=True):
            dtype, values = name_of(wanted), host(wanted)
            error = error_in_ulps(host(got), values, largest_finite(values), dtype)
            assert got.dtype == wanted.dtype and error <= PYTORCH_ULPS.get(dtype, 0), (
                f"{error} ulps"
            )
        return "yes" if stayed else "no"


def _products(xs, ys):
    return np.concatenate([np.ravel(np.conj(x) * y).real for x, y in zip(xs, ys, strict=True)])


def _run_cases(row, measurement):
    forms = {form_of(check) for check in row.checks}
    ran_in_place, gradients_are_right = False, []
    for sample in samples(row):
        trial = Trial(sample, measurement)
        if not measurement.run(trial.forward, sample):
            continue
        if trial.has_derivatives:
            gradients_are_right.append(measurement.run(trial.backward, sample, "backward"))
        if "in place" in forms and trial.fits_in_place:
            ran_in_place = True
            measurement.run(trial.in_place, sample, "in place")
        if "out" in forms:
            measurement.run(trial.out, sample, "out")
    measurement.has["vjp"] = _summary({"yes" if each else "FAIL" for each in gradients_are_right})
    with measurement.failures.of(row.name):
        assert ran_in_place or "in place" not in forms, "no case ran in place"
    for _, reason in row.lacks:
        measurement.skips[reason] += len(row.valid_cases)
    for sample, kind in bad_samples(row):
        measurement.run(partial(check_error, sample, kind), sample)


def _jvp(row):
    for case in small_cases(row):
        dtypes = [d for d in ("float64", "float32", "complex64") if d in row.dtypes_of(case)]
        for dtype in dtypes[:1]:
            yield case, Trial(Sample(row, case, dtype), Measurement()).jvp


def _vmap(row):
    for case in small_cases(row):
        yield from ((case, check) for _, check in vmap_checks(row, case))


def _compile(row):
    for case in small_cases(row):
        yield case, partial(check_compile, row, case, row.dtypes_of(case)[0])


def _metal(row):
    case = row.valid_cases[0]
    yield case, Trial(Sample(row, case, row.dtypes_of(case)[0]), Measurement()).on_metal


def _summary(outcomes):
    outcomes = outcomes - {NOTHING_TO_DO}
    if len(outcomes) > 1:
        return "FAIL" if "FAIL" in outcomes else "some"
    return outcomes.pop() if outcomes else NOTHING_TO_DO


def _verdict(name, attempts, measurement):
    outcomes = set()
    for case, attempt in attempts:
        try:
            outcomes.add(attempt() or "yes")
        except Exception as error:
            is_refusal = case.is_eager and "depends on values" in str(error)
            outcomes.add("no" if is_refusal else "FAIL")
            if not is_refusal:
                measurement.failures.errors.append(((case, name), error))
    return _summary(outcomes)


def measure(row, metal=True):
    """Everything that the matrix says about an operator."""
    measurement = Measurement(has={"Metal": NOT_MEASURED})
    probes = {"jvp": _jvp, "vmap": _vmap, "compile": _compile}
    if metal and mx.metal.is_available():
        probes["Metal"] = _metal
    with _double_by_default(), np.errstate(all="ignore"), mx.stream(mx.cpu):
        _run_cases(row, measurement)
        for name, attempts in probes.items():
            measurement.has[name] = _verdict(name, attempts(row), measurement)
    return measurement
