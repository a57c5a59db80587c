"""Elementwise functions of one array, casts, and the special functions."""

import numpy as np
import scipy.special

import lazulite.core as mx
from lazulite import ops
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
    real_floating,
    real_part,
    rounded,
)
from ops.inputs import Scalar, Type, X, between, nonzero, off_corners, special, sprinkled, tied
from ops.pytorch import COMMON, INTS, entry, exact, normwise, torch
from ops.rows import Row, case

RANK_9 = (2, 1, 2, 3, 1, 2, 2, 1, 2)
SPECIAL = case(X(64, fill=special)).on(REAL).edge()
SHAPES = [(3, 13), (), (0, 3)]
ONE = [*(case(X(*shape)) for shape in SHAPES), case(X(1100)), SPECIAL]

# All elementwise ops share one interpreter, so a few rows try its edges for the rest.
EDGES = [(n,) for n in (1, 7, 8, 9, 31, 32, 33, 255, 256, 257, 511, 513, 1023, 1025, 2049, 4097)]
EDGES += [(3, 1025), (1025, 3), (67, 65), RANK_9, (150_001,), (389, 401)]

positive, unit = between(0.1, 9), between(-0.95, 0.95)


def unary(name, reference=None, more=(), **options):
    return Row(name, reference or getattr(np, name), [*ONE, *more], **options)


def maths(name, reference=None, ulps=3, **options):
    """A function whose result is inexact."""
    return unary(name, reference, out=floating, ulps=ulps, **options)


def keeping_exact(function):
    return lambda a, *args: a if a.dtype.kind == "b" else function(a, *args)


def sigmoid(a):
    return np.where(a.real < 0, np.exp(a) / (1 + np.exp(a)), 1 / (1 + np.exp(-a)))


def rounding(a, decimals=0):
    return np.round(a * 1.0, decimals) if decimals < 0 else keeping_exact(np.round)(a, decimals)


def astype(a, dtype):
    return rounded(a if dtype in COMPLEX + BOOL else a.real, dtype)


def nan_to_num(a, nan=0, posinf=None, neginf=None):
    return np.nan_to_num(a, nan=nan, posinf=posinf, neginf=neginf)


REAL_ONLY = {"dtypes": REAL, "refuses": COMPLEX}


# For the comparison with PyTorch.

NEAR_ZERO, NEAR_ONE = between(0.01, 8), between(-0.99, 0.99)


def shapes(*args, fill=None):
    return [case(X(*shape, fill=fill), *args) for shape in [*SHAPES, (2, 3, 4, 11)]]


EVERYWHERE = [*shapes(), SPECIAL]


def bessel(checks, call, reference, **options):
    # float16 overflows from 13 on; the series change at 9, and in float64 at 19.
    wide = [case(X(300, fill=between(-top, top))).on("float32", "float64") for top in (25, 85)]
    return entry(checks, call, reference, [*shapes(fill=between(-12, 12)), *wide], **options)


def between_poles(rng, shape, dtype):
    return rng.uniform(0.1, 0.9, shape) - rng.integers(1, 8, shape)


def digamma(x):
    """With SciPy's derivative, since PyTorch's has ten digits."""
    slope = torch.as_tensor(scipy.special.polygamma(1, x.numpy(force=True)))
    return torch.digamma(x.detach()) + slope * (x - x.detach())


def copy(x, y):
    x[...] = y
    return x


def points(*args):
    return [case(X(*shape, fill=off_corners), *args) for shape in [(5, 33), (2, 3, 4, 5), (0, 3)]]


ROWS = [
    unary("abs", out=real_part, ulps=1).answers(
        "abs abs_ absolute", torch.abs, EVERYWHERE, COMMON, exact=True
    ),
    unary("negative", dtypes=NUMBERS, refuses=BOOL).answers(
        "neg neg_", torch.neg, EVERYWHERE, COMMON
    ),
    unary("positive", lambda a: a),
    unary("sign", keeping_exact(np.sign), ulps=1, signed_zeros=False).answers(
        "sgn_", torch.sgn, shapes(), COMMON, exact=True
    ),
    unary("floor", **REAL_ONLY).answers("floor_", torch.floor, EVERYWHERE),
    unary("ceil", **REAL_ONLY).answers("ceil ceil_ ceil_out", torch.ceil, EVERYWHERE),
    unary("trunc", **REAL_ONLY),
    unary("round", rounding, [case(X(30, fill=between(-99, 99)), -1).on(INTEGERS, FULL)]),
    Row("round", rounding, [case(X(6), 2), case(X(30), decimals=1)], EXACT + FULL, ulps=1),
    unary("rint", lambda a: a if a.dtype.kind in "bui" else np.rint(a)),
    unary("square", ulps=0.5),
    unary("conjugate", keeping_exact(np.conjugate), aliases=("conj",)),
    unary("real", out=real_part),
    unary("imag", out=real_part),
    maths("reciprocal", fill=nonzero, ulps=0.5).answers(
        "reciprocal reciprocal_", torch.reciprocal, EVERYWHERE
    ),
    maths("sqrt", fill=positive, ulps=0.5).answers(
        "sqrt sqrt_", torch.sqrt, EVERYWHERE, fill=NEAR_ZERO, exact=False
    ),
    maths("rsqrt", lambda a: 1 / np.sqrt(a), fill=positive, ulps=2).answers(
        "rsqrt rsqrt_", torch.rsqrt, EVERYWHERE, fill=NEAR_ZERO
    ),
    maths("exp", more=[case(X(*shape)) for shape in EDGES]).answers(
        "exp exp_ exp_out", torch.exp, EVERYWHERE
    ),
    maths("expm1"),
    maths("log", fill=positive).answers("log", torch.log, EVERYWHERE, fill=NEAR_ZERO),
    maths("log2", fill=positive),
    maths("log10", fill=positive),
    maths("log1p", fill=between(-0.9, 4)).answers("log1p_", torch.log1p, EVERYWHERE),
    maths("sin").answers("sin sin_", torch.sin, EVERYWHERE),
    maths("cos").answers("cos cos_", torch.cos, EVERYWHERE),
    maths("tan", fill=between(-1.4, 1.4), ulps=4).answers(
        "tan tan_", torch.tan, EVERYWHERE, fill=between(-1.5, 1.5)
    ),
    maths("arcsin", fill=unit, aliases=("asin",)),
    maths("arccos", fill=unit, aliases=("acos",)).answers(
        "acos", torch.acos, EVERYWHERE, fill=NEAR_ONE
    ),
    maths("arctan", aliases=("atan",)).answers("atan atan_", torch.atan, EVERYWHERE),
    maths("sinh").answers("sinh_", torch.sinh, EVERYWHERE),
    maths("cosh"),
    maths("tanh").answers("tanh tanh_ tanh_backward", torch.tanh, points()),
    maths("arcsinh", aliases=("asinh",)).answers(
        "arcsinh arcsinh_ arcsinh_out asinh_", torch.asinh, EVERYWHERE
    ),
    maths("arccosh", fill=between(1.1, 9), aliases=("acosh",)),
    maths("arctanh", fill=unit, aliases=("atanh",)).answers(
        "arctanh_", torch.atanh, EVERYWHERE, fill=NEAR_ONE
    ),
    maths("erf", scipy.special.erf, **REAL_ONLY).answers("erf erf_", torch.erf, EVERYWHERE),
    maths(
        "erfinv", lambda a: np.copysign(scipy.special.erfinv(a), a), fill=unit, ulps=4, **REAL_ONLY
    ),
    maths("sigmoid", sigmoid, fill=between(-2.5, 2.5)).answers(
        "sigmoid sigmoid_ sigmoid_backward", torch.sigmoid, points()
    ),
    maths("degrees", lambda a: a * (180 / np.pi), ulps=1, stepwise=True),
    maths("radians", lambda a: a * (np.pi / 180), ulps=1, stepwise=True),
    unary("isnan", out="bool_").answers("isnan", torch.isnan, EVERYWHERE),
    unary("isinf", out="bool_").answers("isinf", torch.isinf, EVERYWHERE),
    unary("isfinite", out="bool_").answers("isfinite", torch.isfinite, EVERYWHERE, COMMON),
    unary("isposinf", dtypes=REAL, out="bool_"),
    unary("isneginf", dtypes=REAL, out="bool_"),
    unary("logical_not", fill=tied, out="bool_").answers(
        "logical_not", torch.logical_not, EVERYWHERE, COMMON + BOOL
    ),
    unary("bitwise_invert", dtypes=EXACT, refuses=INEXACT).answers(
        "bitwisenot bitwisenot_", torch.bitwise_not, EVERYWHERE, INTS + BOOL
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
    ).answers(
        "nan_to_num",
        torch.nan_to_num,
        [case(X(50), 1.0, 2.0, -2.0), case(X(64, fill=special), 0.5, 999.0, -999.0).edge()],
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
    ).answers(
        "to_dtype to_copy_dtype_cast",
        torch.Tensor.to,
        [
            case(X(5, 33, fill=off_corners), Type(to)).gives(to).edge()
            for to in (*FLOATS, *INTS, *BOOL)
        ]
        + [case(X(5, 33), Type("float64")).gives("float64")],
        COMMON + BOOL,
        call=lambda x, dtype: x.astype(dtype),
    ),
    Row("astype", lambda a, dtype: a, [case(X(7), Type("float32"))], FULL, out="float32"),
    entry("exp2 exp2_", ops.exp2, torch.exp2, EVERYWHERE),
    entry(
        "angle",
        ops.angle,
        torch.angle,
        [*shapes(), case(X(40, fill=sprinkled(np.nan, np.inf, -np.inf))).on(COMMON).edge()],
        COMMON + COMPLEX,
        out=real_floating,
    ),
    bessel("i0 i0_", ops.i0, torch.i0),
    bessel("special_i1", ops.i1, torch.special.i1),
    bessel("special_i0e special_i0e_out", ops.i0e, torch.special.i0e),
    bessel("special_i1e", ops.i1e, torch.special.i1e, listed=False),
    # Beside its zeros, PyTorch's digamma is only accurate in absolute terms.
    normwise(
        "digamma_",
        ops.digamma,
        digamma,
        [
            *shapes(fill=between(0.1, 12)),
            case(X(200, fill=between(10, 1000))),
            case(X(200, fill=between_poles)),
        ],
    ),
    normwise(
        "logit logit_",
        ops.logit,
        torch.logit,
        [
            *shapes(fill=between(0.01, 0.99)),
            case(X(200, fill=between(-0.2, 1.2)), 0.1),
            case(X(64, fill=special), 1e-6).on("float32", "float16", "bfloat16").edge(),
            case(X(3), 0.7).raises(),
        ],
    ),
    exact("alias_copy", lambda x: mx.array(x), torch.alias_copy, shapes(), COMMON),
    exact(
        "copy_inplace_same_dtype copy_inplace_broadcast copy_inplace_dtype_fallback "
        "copy_inplace_mixed_dtype_triton",
        copy,
        lambda x, y: x.clone().copy_(y),
        [
            case(X(5, 33), X(5, 33)),
            case(X(5, 33), X(33)),
            case(X(5, 33), X(5, 33, dtype="int16")),
            case(X(5, 33), X(5, 33, dtype="float16")).on("float32", "float64"),
        ],
        COMMON,
    ),
    exact(
        "fill_ fill fill_out zero_ zero zero_out",
        copy,
        torch.fill,
        [*shapes(Scalar(0)), *shapes(Scalar(9)), case(X(4, 3), Scalar(0.3)).on(FLOATS)],
        COMMON,
    ),
]
