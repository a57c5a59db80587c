"""What a row of the table says about an op, and the samples that are drawn from it."""

import math
import operator
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce

import numpy as np

import lazulite.core as mx
from ops.dtypes import ALL, EXACT, FLOATS, INEXACT, promote, promote_weak, rounded, same
from ops.inputs import LAYOUTS, Input, Scalar, Type, between, draw, ordinary, to_array

LARGE = 5000  # elements, from which a case runs on a few dtypes and layouts only

# The error allowed against PyTorch, in units of the last place, unless an op is exact. A half type
# may round four times, float32 bears a long formula or sum, and in float64 the reference errs as
# much as we do. A gradient takes two passes, and gets twice as much.
PYTORCH_ULPS = {"bfloat16": 2, "float16": 2, "float32": 16, "complex64": 16, "float64": 32}


class BadIndex(IndexError, ValueError):
    """Stands for an error that is both."""


def map_leaves(function, tree):
    if isinstance(tree, dict):
        return {key: map_leaves(function, value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return type(tree)(map_leaves(function, item) for item in tree)
    return function(tree)


def leaves(tree):
    if isinstance(tree, dict):
        tree = list(tree.values())
    if isinstance(tree, list | tuple):
        return [leaf for item in tree for leaf in leaves(item)]
    return [tree]


@dataclass(frozen=True, eq=False, repr=False)
class Case:
    """The arguments of one call, with stand-ins from `ops.inputs` for its arrays."""

    args: tuple
    kwargs: dict
    dtypes: tuple = ALL
    out: object = None
    error: type | None = None
    is_edge: bool = False
    is_eager: bool = False

    def on(self, *dtypes):
        """Only these of the row's dtypes, given as names or groups."""
        return replace(self, dtypes=tuple(leaves(dtypes)))

    def gives(self, out):
        """Overrides the row's `out`."""
        return replace(self, out=out)

    def raises(self, error=ValueError):
        return replace(self, error=error)

    def edge(self):
        """It has ties, poles or special values, where finite differences mean nothing."""
        return replace(self, is_edge=True)

    def eager(self):
        """The result's shape depends on values, so `compile` and `vmap` must refuse it."""
        return replace(self, is_eager=True)

    @cached_property
    def inputs(self):
        return [leaf for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, Input)]

    @cached_property
    def size(self):
        """The number of elements in the largest input."""
        return max((math.prod(spec.shape) for spec in self.inputs), default=0)

    def __repr__(self):
        named = (f"{name}={value!r}" for name, value in self.kwargs.items())
        return f"({', '.join([*map(repr, self.args), *named])})"


def case(*args, **kwargs):
    return Case(args, kwargs)


@dataclass(frozen=True, eq=False)
class Row:
    # The op's path under `lazulite.core`, or its line in the accuracy matrix.
    name: str
    # The same call in NumPy or PyTorch. It gets inexact operands in double precision.
    reference: Callable | None
    cases: Sequence[Case]
    dtypes: tuple = ALL
    # The dtypes that must raise a ValueError.
    refuses: tuple = ()
    # The result's dtype: a name, a function of the operands' common dtype, or a tuple of these.
    out: object = same
    fill: Callable = ordinary
    # The error allowed, in units of the last place; 0 asks for the correctly rounded result. Half
    # types compute in float32 and get one unit of their own on top, unless `stepwise` says that
    # the op is a composite which rounds after each step.
    ulps: float = 0
    stepwise: bool = False
    # Whose last place: each "element" of the result's, its "largest" element's (at least 1's), or
    # that of the sum of the magnitudes of the "terms" that are added up. A function of the
    # op's arguments can give the magnitudes instead.
    scale: str | Callable = "element"
    signed_zeros: bool = True
    # Whether the derivatives are those of the reference. Integer results have none in any case.
    differentiable: bool = True
    # If not, `vmap` must refuse it.
    mappable: bool = True
    # A function that stands in for the one at `name`.
    call: Callable | None = None
    # `canonical(mx or np, result, *args)` removes what the op is free to choose, such as a sign.
    canonical: Callable | None = None
    aliases: tuple = ()
    # The same op under its names in PyTorch. `answers` adds to them.
    counterparts: tuple = ()

    # Whether the reference is in PyTorch, which makes the row a line of the accuracy matrix. Then
    # any `ulps` but 0 stands for `PYTORCH_ULPS`, and the fields below apply.
    pytorch: bool = False
    # The checks of the kernel library's list that it answers.
    checks: tuple = ()
    # The augmented assignment that is its in-place form, if it has one.
    update: str | None = None
    # For a random op, `verify(result, *args)` asserts its distribution, in place of a reference.
    verify: Callable | None = None
    # Why a dtype that PyTorch runs it in cannot be run here.
    lacks: tuple = ()

    def in_pytorch(self, checks, reference, cases, dtypes, exact, listed=True, **changes):
        """This op as a line of the matrix. The first check names it, even if not `listed`."""
        names = tuple(checks.split())
        fields = {
            "pytorch": True,
            "name": names[0],
            "reference": reference,
            "cases": cases,
            "dtypes": dtypes,
            "checks": names if listed else (),
            "call": self.function(mx),
            "ulps": 0 if exact else PYTORCH_ULPS["float32"],
            "refuses": (),
            "aliases": (),
            "counterparts": (),
        }
        return replace(self, **fields | changes)

    def answers(self, checks, reference, cases, dtypes=FLOATS, *, exact=None, **changes):
        """Also compares the op with PyTorch: exactly, if it is correctly rounded."""
        exact = self.ulps <= 0.5 if exact is None else exact
        counterpart = self.in_pytorch(checks, reference, cases, dtypes, exact, **changes)
        return replace(self, counterparts=(*self.counterparts, counterpart))

    def function(self, library):
        if self.pytorch:
            return on_new_handles(self.call)
        return self.call or operator.attrgetter(self.name)(library)

    def dtypes_of(self, case):
        """The dtypes that `case` runs on, the most usual one first."""
        dtypes = [dtype for dtype in self.dtypes if dtype in case.dtypes]
        return sorted(dtypes, key=lambda dtype: (dtype != "float32", dtype != "int32"))

    @property
    def valid_cases(self):
        return [case for case in self.cases if not case.error and self.dtypes_of(case)]


def on_new_handles(function):
    """An assignment in `function` then leaves the caller's arrays as they were."""

    def renew(leaf):
        return leaf.astype(leaf.dtype) if isinstance(leaf, mx.array) else leaf

    return lambda *args, **kwargs: function(*map_leaves(renew, args), **map_leaves(renew, kwargs))


class Sample:
    """A case of a row, with values drawn for one dtype. A `layout` of None mixes them."""

    def __init__(self, row, case, dtype, layout="contiguous", seed=0):
        self.row, self.case, self.dtype = row, case, dtype
        self.rng = np.random.default_rng(zlib.crc32(f"{row.name}{case}{dtype}{seed}".encode()))
        self.dtypes = [spec.dtype or dtype for spec in case.inputs]
        self.layouts = [layout or LAYOUTS[self.rng.integers(len(LAYOUTS))] for _ in case.inputs]
        self.values = [
            draw(spec, spec.fill or row.fill, dtype, layout, self.rng)
            for spec, dtype, layout in zip(case.inputs, self.dtypes, self.layouts, strict=True)
        ]

    def __repr__(self):
        return f"{self.row.name}{self.case} on {self.dtype}, {'/'.join(self.layouts)}"

    @cached_property
    def common_dtype(self):
        pairs = zip(self.case.inputs, self.dtypes, strict=True)
        common = reduce(promote, [dtype for spec, dtype in pairs if spec.operand] or [self.dtype])
        scalars = [leaf.value for leaf in leaves(self.case.args) if isinstance(leaf, Scalar)]
        return reduce(promote_weak, scalars, common)

    @cached_property
    def free(self):
        """The places of the inputs that have derivatives."""
        pairs = enumerate(zip(self.case.inputs, self.dtypes, strict=True))
        return [i for i, (spec, dtype) in pairs if spec.operand and dtype in INEXACT]

    def with_free(self, inputs, free):
        replaced = dict(zip(self.free, free, strict=True))
        return [replaced.get(i, each) for i, each in enumerate(inputs)]

    def directions(self, like, dtypes):
        """Random tangents or cotangents shaped like those given, in NumPy and as arrays."""
        pairs = zip(like, dtypes, strict=True)
        values = [rounded(between(-1, 1)(self.rng, x.shape, d), d) for x, d in pairs]
        return values, [to_array(mx, x, d) for x, d in zip(values, dtypes, strict=True)]

    def out_dtypes(self, count):
        out = self.case.out or self.row.out
        rules = out[:count] if isinstance(out, tuple) else [out] * count
        return [rule if isinstance(rule, str) else rule(self.common_dtype) for rule in rules]

    def arrays(self, library):
        inputs = zip(self.values, self.dtypes, self.layouts, strict=True)
        return [to_array(library, *each) for each in inputs]

    def run(self, library, arrays, function=None, **options):
        """The results of the op, or of another `function`, as a list."""
        function = function or self.row.function(library)
        dtype = partial(getattr, library)
        return self._call(library, function, arrays, lambda x: x, dtype, options)

    def error(self, library):
        """What building or evaluating the results raises, if anything."""
        arrays = self.arrays(library)
        try:
            library.eval(self.run(library, arrays))
        except Exception as error:
            return error
        return None

    def reference(self, values=None, function=None):
        """A NumPy reference's results for other `values`, or for the sample's once promoted."""
        function = function or self.row.reference
        dtype = self.common_dtype
        if dtype in EXACT and self.out_dtypes(1)[0] in INEXACT and self.row.ulps:
            dtype = "float32"
        if values is None:
            values = [
                rounded(each, dtype) if spec.operand else each
                for spec, each in zip(self.case.inputs, self.values, strict=True)
            ]
        results = self._call(np, function, values, lambda x: rounded(x, dtype), str, {})
        return [np.asarray(result) for result in results]

    def _call(self, library, function, arrays, scalar, dtype, options):
        arrays = iter(arrays)

        def substitute(leaf):
            if isinstance(leaf, Input):
                return next(arrays)
            if isinstance(leaf, Type):
                return dtype(leaf.name or self.dtype)
            return scalar(leaf.value) if isinstance(leaf, Scalar) else leaf

        args, kwargs = map_leaves(substitute, (self.case.args, self.case.kwargs))
        result = function(*args, **kwargs, **options)
        if self.row.canonical:
            result = self.row.canonical(library, result, *args, **kwargs)
        return leaves(result)


def samples(row):
    """Each valid case in its first dtype in every layout, and once in each other dtype."""
    for number, case in enumerate(row.valid_cases):
        main, *others = row.dtypes_of(case)
        layouts = LAYOUTS
        if row.pytorch and row.scale == "largest":
            # Broadcasting repeats values. Attention to equal keys, for one, has a gradient that is
            # zero only by cancellation, and then there is no largest element to go by.
            layouts = tuple(each for each in LAYOUTS if each != "broadcast")
        elif not row.pytorch and case.size >= LARGE:
            others, layouts = others[number % 4 :: 4], ("contiguous", "transposed")
        has_layout = any(spec.shape for spec in case.inputs)
        yield from (Sample(row, case, main, each) for each in layouts[: None if has_layout else 1])
        for turn, dtype in enumerate(others, start=number):
            yield Sample(row, case, dtype, layouts[turn % len(layouts)] if row.pytorch else None)


def bad_samples(row):
    """The calls that must fail, each with its error."""
    for case in row.cases:
        if case.error:
            yield Sample(row, case, row.dtypes_of(case)[0]), case.error
    for dtype in row.refuses:
        yield Sample(row, row.cases[0], dtype), ValueError
