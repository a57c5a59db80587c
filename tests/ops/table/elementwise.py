"""Elementwise functions, casts and operators."""

import operator
from dataclasses import replace

import numpy as np
import scipy.special

from ops.dtypes import (
    ALL,
    BOOL,
    COMPLEX,
    EXACT,
    FLOATS,
    FULL,
    INEXACT,
    INTEGERS,
    NUMBERS,
    REAL,
    SIGNED,
    floating,
    real_part,
    rounded,
)
from ops.inputs import Mask, Scalar, Type, X, between, nonzero, special, sprinkled, tied
from ops.rows import Row, case

RANK_9 = (2, 1, 2, 3, 1, 2, 2, 1, 2)
SPECIAL = case(X(64, fill=special)).on(REAL).edge()
SPECIAL_PAIRS = case(X(64, 1, fill=special), X(64, fill=special)).on(REAL).edge()
ONE = [case(X(3, 13)), case(X()), case(X(0, 3)), case(X(1100)), SPECIAL]
TWO = [
    case(X(3, 13), X(3, 13)),
    case(X(), X()),
    case(X(2, 1, 5), X(3, 1)),
    case(X(0, 3), X(3)),
    case(X(1100), X()),
    case(X(9), Scalar(3)),
    case(Scalar(2), X(9)),
    case(X(2, 3), X(2)).raises(),
    SPECIAL_PAIRS,
]
TIES = case(X(40, fill=tied), X(40, fill=tied)).edge()
WEAK = [case(X(9), Scalar(value)) for value in (True, 0.1, 2 - 1j)]
MIXED = [case(X(9), X(9, dtype=other)) for other in ALL]

# All elementwise ops share one interpreter, so a few rows try its edges for the rest.
EDGES = [(n,) for n in (1, 7, 8, 9, 31, 32, 33, 255, 256, 257, 511, 513, 1023, 1025, 2049, 4097)]
EDGES += [(3, 1025), (1025, 3), (67, 65), RANK_9, (150_001,), (389, 401)]

positive, unit = between(0.1, 9), between(-0.95, 0.95)


def unary(name, reference=None, more=(), **options):
    return Row(name, reference or getattr(np, name), [*ONE, *more], **options)


def maths(name, reference=None, ulps=3, **options):
    """A function whose result is inexact."""
    return unary(name, reference, out=floating, ulps=ulps, **options)


def binary(name, reference=None, more=(), **options):
    return Row(name, reference or getattr(np, name), [*TWO, *more], **options)


def comparison(name, more=()):
    return binary(name, more=[TIES, *more], out="bool_")


def bitwise(name, reference=None, **options):
    return binary(name, reference, dtypes=EXACT, refuses=INEXACT, **options)


def shift(name, **options):
    out = lambda dtype: "uint8" if dtype == "bool_" else dtype  # noqa: E731
    return bitwise(name, out=out, aliases=(f"bitwise_{name}",), fill=between(0, 7), **options)


def keeping_exact(function):
    return lambda a, *args: a if a.dtype.kind == "b" else function(a, *args)


def power(a, b):
    if a.dtype.kind in "fc":
        return a**b
    # NumPy refuses negative powers. But for those of 1 and -1, they are fractions, and cut to 0.
    whole = a ** np.where(b < 0, b % 2, b).astype(b.dtype)
    return np.where((b < 0) & (np.abs(a) != 1), 0, whole)


def remainder(a, b):
    # With `a // 0` being 0, this keeps `a == a // b * b + a % b`.
    return a % b if a.dtype.kind == "f" else np.where(b == 0, a, a % b)


def logaddexp(a, b):
    return np.log(np.exp(a) + np.exp(b)) if a.dtype.kind == "c" else np.logaddexp(a, b)


def logaddexp_scale(a, b):
    """Near its zeros, the result is only as accurate as the larger argument."""
    return np.maximum(np.abs(logaddexp(a, b)), np.abs(np.maximum(a, b)))


def sigmoid(a):
    return np.where(a.real < 0, np.exp(a) / (1 + np.exp(a)), 1 / (1 + np.exp(-a)))


def rounding(a, decimals=0):
    return np.round(a * 1.0, decimals) if decimals < 0 else keeping_exact(np.round)(a, decimals)


def astype(a, dtype):
    return rounded(a if dtype in COMPLEX + BOOL else a.real, dtype)


def nan_to_num(a, nan=0, posinf=None, neginf=None):
    return np.nan_to_num(a, nan=nan, posinf=posinf, neginf=neginf)


REAL_ONLY = {"dtypes": REAL, "refuses": COMPLEX}
CLOSE = [
    case(X(40, fill=tied), X(40, fill=tied)),
    case(X(5, 8), X(8), rtol=0.25, atol=0.5).on(FULL, COMPLEX, SIGNED),
    case(X(5), X(5), atol=20),
    case(X(0), X(0)),
    case(X(64, fill=special), X(64, fill=special)).on(REAL),
    case(X(64, fill=special), X(64, fill=special), equal_nan=True).on(REAL),
    case(X(3), X(4)).raises(),
]

FUNCTIONS = [
    unary("abs", out=real_part, ulps=1),
    unary("negative", dtypes=NUMBERS, refuses=BOOL),
    unary("positive", lambda a: a),
    unary("sign", keeping_exact(np.sign), ulps=1, signed_zeros=False),
    unary("floor", **REAL_ONLY),
    unary("ceil", **REAL_ONLY),
    unary("trunc", **REAL_ONLY),
    unary("round", rounding, [case(X(30, fill=between(-99, 99)), -1).on(INTEGERS, FULL)]),
    Row("round", rounding, [case(X(6), 2), case(X(30), decimals=1)], EXACT + FULL, ulps=1),
    unary("rint", lambda a: a if a.dtype.kind in "bui" else np.rint(a)),
    unary("square", ulps=0.5),
    unary("conjugate", keeping_exact(np.conjugate), aliases=("conj",)),
    unary("real", out=real_part),
    unary("imag", out=real_part),
    maths("reciprocal", fill=nonzero, ulps=0.5),
    maths("sqrt", fill=positive, ulps=0.5),
    maths("rsqrt", lambda a: 1 / np.sqrt(a), fill=positive, ulps=2),
    maths("exp", more=[case(X(*shape)) for shape in EDGES]),
    maths("expm1"),
    maths("log", fill=positive),
    maths("log2", fill=positive),
    maths("log10", fill=positive),
    maths("log1p", fill=between(-0.9, 4)),
    maths("sin"),
    maths("cos"),
    maths("tan", fill=between(-1.4, 1.4), ulps=4),
    maths("arcsin", fill=unit, aliases=("asin",)),
    maths("arccos", fill=unit, aliases=("acos",)),
    maths("arctan", aliases=("atan",)),
    maths("sinh"),
    maths("cosh"),
    maths("tanh"),
    maths("arcsinh", aliases=("asinh",)),
    maths("arccosh", fill=between(1.1, 9), aliases=("acosh",)),
    maths("arctanh", fill=unit, aliases=("atanh",)),
    maths("erf", scipy.special.erf, **REAL_ONLY),
    maths(
        "erfinv", lambda a: np.copysign(scipy.special.erfinv(a), a), fill=unit, ulps=4, **REAL_ONLY
    ),
    maths("sigmoid", sigmoid, fill=between(-2.5, 2.5)),
    maths("degrees", lambda a: a * (180 / np.pi), ulps=1, stepwise=True),
    maths("radians", lambda a: a * (np.pi / 180), ulps=1, stepwise=True),
    unary("isnan", out="bool_"),
    unary("isinf", out="bool_"),
    unary("isfinite", out="bool_"),
    unary("isposinf", dtypes=REAL, out="bool_"),
    unary("isneginf", dtypes=REAL, out="bool_"),
    unary("logical_not", fill=tied, out="bool_"),
    unary("bitwise_invert", dtypes=EXACT, refuses=INEXACT),
    binary("add", more=[*WEAK, *MIXED, *(case(X(*s), X(*s)) for s in EDGES)], ulps=0.5),
    binary("subtract", lambda a, b: a ^ b if a.dtype == bool else a - b, WEAK, ulps=0.5),
    binary("multiply", more=[*WEAK, case(X(389, 1), X(401))], ulps=0.5),
    binary("divide", more=WEAK, out=floating, fill=nonzero, ulps=0.5),
    # Quotients that use every bit take two roundings, here as in NumPy.
    binary("floor_divide", dtypes=REAL, fill=nonzero, ulps=2),
    binary("remainder", remainder, fill=nonzero, ulps=0.5, **REAL_ONLY),
    binary("divmod", lambda a, b: (a // b, remainder(a, b)), fill=nonzero, ulps=2, **REAL_ONLY),
    binary(
        "power",
        power,
        [case(X(20, fill=nonzero), Scalar(n)).on(SIGNED, INEXACT) for n in (0, 1, 2, 3, -1)],
        fill=between(0.2, 3),
        ulps=3,
        aliases=("pow",),
    ),
    binary("maximum", more=[TIES, *MIXED[::3]], signed_zeros=False),
    binary("minimum", more=[TIES], signed_zeros=False),
    # The exponential magnifies the rounding of `a - b`, in the cases where it matters by up to 8.
    binary(
        "logaddexp", logaddexp, out=floating, fill=between(0.1, 1.5), ulps=8, scale=logaddexp_scale
    ),
    binary("arctan2", out=floating, ulps=4, aliases=("atan2",), **REAL_ONLY),
    comparison("equal", MIXED[::3]),
    comparison("not_equal"),
    comparison("less", [*WEAK, *(case(X(*shape), X(*shape)) for shape in EDGES[::2])]),
    comparison("less_equal"),
    comparison("greater"),
    comparison("greater_equal"),
    binary("logical_and", fill=tied, out="bool_"),
    binary("logical_or", fill=tied, out="bool_"),
    binary("logical_xor", fill=tied, out="bool_"),
    bitwise("bitwise_and"),
    bitwise("bitwise_or"),
    bitwise("bitwise_xor"),
    shift("left_shift"),
    shift("right_shift"),
    Row(
        "where",
        np.where,
        [
            *(case(Mask(*shape), X(*shape), X(*shape)) for shape in [(3, 13), (), *EDGES[::3]]),
            case(Mask(4, 1), X(2, 1, 3), X()),
            case(Mask(9), X(9), Scalar(0.5)),
            case(Mask(9), X(9), X(9, dtype="int8")),
            case(Mask(64), X(64, fill=special), Scalar(1)).on(REAL).edge(),
            case(Mask(3, 4)).gives("int32").on("float32").eager(),
            case(Mask(3), X(4), X(4)).raises(),
        ],
    ),
    Row(
        "clip",
        np.clip,
        [
            case(X(3, 13), X(13, fill=between(-3, 0)), X(3, 1, fill=between(1, 3))),
            case(X(20), Scalar(1), Scalar(2)),
            case(X(20), None, Scalar(1.5)),
            case(X(20), Scalar(1), None),
            case(X(64, fill=special), Scalar(1), Scalar(2)).edge(),
            case(X(3), None, None).raises(),
        ],
        REAL,
    ),
    Row(
        "nan_to_num",
        nan_to_num,
        [
            case(X(3, 5)),
            case(X(64, fill=special), 1.5, 7.0, -7.0).edge(),
            # The reference's bounds are float64's, which round to infinity in the others.
            case(X(64, fill=special)).on("float64").edge(),
            case(X(20, fill=sprinkled(np.nan))).edge(),
        ],
        REAL,
    ),
    Row("isclose", lambda a, b, **k: np.isclose(a * 1.0, b * 1.0, **k), CLOSE, out="bool_"),
    Row("allclose", lambda a, b, **k: np.allclose(a * 1.0, b * 1.0, **k), CLOSE, out="bool_"),
    Row(
        "array_equal",
        np.array_equal,
        [case(X(3), X(3)), case(X(3), X(1, 3)), CLOSE[3], CLOSE[4], CLOSE[5]],
        out="bool_",
    ),
    Row(
        "astype",
        astype,
        [
            *(case(X(3, 13, fill=between(0, 100)), Type(to)).gives(to).edge() for to in ALL),
            *(case(X(64, fill=special), Type(to)).on(REAL).gives(to).edge() for to in FLOATS),
            *(case(X(64, fill=special), Type(to)).on(EXACT).gives(to) for to in EXACT),
            *(case(X(37), Type(to)).on(FLOATS).gives(to) for to in SIGNED),
            case(X(64, fill=special), Type("bool_")).on(FLOATS).gives("bool_"),
            case(X(150_001), Type("float16")).gives("float16"),
        ],
    ),
    Row("astype", lambda a, dtype: a, [case(X(7), Type("float32"))], FULL, out="float32"),
]


def like(name, method, call, swap=False):
    """An operator has the row of its function, with the plain cases alone."""
    row = next(row for row in FUNCTIONS if row.name == name)
    cases = [ONE[0]] if row.cases[0] is ONE[0] else [TWO[6]] if swap else [TWO[2], TWO[5]]
    return replace(
        row,
        name=f"array.{method}",
        cases=cases,
        call=lambda mx, *args: call(*args),
        refuses=(),
        aliases=(),
    )


def in_place(name, method):
    def call(a, b):
        target = a[...]
        result = getattr(operator, method)(target, b)
        assert result is target
        return result

    row = like(name, method, call)
    dtypes = INEXACT if name == "divide" else tuple(d for d in row.dtypes if d != "bool_")
    return replace(row, cases=[TWO[0], TWO[5]], dtypes=dtypes)


ARITHMETIC = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "truediv": "divide",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "power",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "left_shift",
    "rshift": "right_shift",
}
OTHERS = {
    "neg": "negative",
    "pos": "positive",
    "abs": "abs",
    "invert": "bitwise_invert",
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
}
ROWS = [
    *FUNCTIONS,
    *(
        like(name, f"__{short}__", getattr(operator, f"__{short}__"))
        for short, name in (ARITHMETIC | OTHERS).items()
    ),
    *(
        like(name, f"__r{short}__", getattr(operator, f"__{short}__"), swap=True)
        for short, name in ARITHMETIC.items()
    ),
    *(in_place(name, f"__i{short}__") for short, name in ARITHMETIC.items()),
]
