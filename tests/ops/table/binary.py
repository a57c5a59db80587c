"""Elementwise functions of several arrays and numbers, and type promotion."""

import numpy as np

import lazulite.core as mx
from lazulite import ops
from ops.dtypes import (
    ALL,
    BOOL,
    COMPLEX,
    EXACT,
    FLOATS,
    FULL,
    HALVES,
    INEXACT,
    REAL,
    SIGNED,
    floating,
)
from ops.inputs import (
    Mask,
    Scalar,
    X,
    between,
    distinct,
    nonzero,
    ordinary,
    special,
    sprinkled,
    tied,
)
from ops.pytorch import COMMON, INTS, entry, exact, normwise, summing, torch
from ops.rows import Row, case
from ops.table.unary import EDGES, REAL_ONLY

SPECIAL_PAIRS = case(X(64, 1, fill=special), X(64, fill=special)).on(REAL).edge()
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


def binary(name, reference=None, more=(), **options):
    return Row(name, reference or getattr(np, name), [*TWO, *more], **options)


def comparison(name, more=()):
    return binary(name, more=[TIES, *more], out="bool_")


def bitwise(name, reference=None, **options):
    return binary(name, reference, dtypes=EXACT, refuses=INEXACT, **options)


def shift(name, **options):
    out = lambda dtype: "uint8" if dtype == "bool_" else dtype  # noqa: E731
    return bitwise(name, out=out, aliases=(f"bitwise_{name}",), fill=between(0, 7), **options)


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


CLOSE = [
    case(X(40, fill=tied), X(40, fill=tied)),
    case(X(5, 8), X(8), rtol=0.25, atol=0.5).on(FULL, COMPLEX, SIGNED),
    case(X(5), X(5), atol=20),
    case(X(0), X(0)),
    case(X(64, fill=special), X(64, fill=special)).on(REAL),
    case(X(64, fill=special), X(64, fill=special), equal_nan=True).on(REAL),
    case(X(3), X(4)).raises(),
]


# For the comparison with PyTorch.

PAIRS = [((5, 33), (5, 33)), ((3, 1, 9), (4, 9)), ((), ()), ((0, 3), (3,))]
FLOAT_PAIRS = SPECIAL_PAIRS.on(FLOATS)
ODD = sprinkled(np.nan, np.inf, -np.inf)
BITS = INTS + BOOL
POSITIVE, SHIFTS, BYTES = between(0.25, 4), between(0, 7), between(-128, 127)
NO_COMPLEX32 = tuple((dtype, "there is no complex type of half precision") for dtype in HALVES)


def pairs(left=None, right=None):
    return [case(X(*a, fill=left), X(*b, fill=right)) for a, b in PAIRS]


def with_numbers(*numbers, fill=None):
    cases = [case(X(5, 33, fill=fill), Scalar(number)) for number in numbers]
    return cases + [case(Scalar(n), X(5, 33, fill=fill)) for n in numbers]


def on_numbers(function):
    """PyTorch wants a tensor for one of two numbers."""
    return lambda a, b: function(torch.as_tensor(a), b)


TWO_NUMBERS = [case(7, -2).gives("int32"), case(-7.5, 0.625).gives("float32")]
WITH_NUMBERS = [*pairs(), FLOAT_PAIRS, *with_numbers(3, -0.375)]
QUOTIENTS = pairs(left=between(-40, 40), right=nonzero)
COMPARED = [*pairs(left=tied, right=tied), FLOAT_PAIRS, *with_numbers(0, 1, fill=tied)]
MASKS = [*pairs(), *(each.on(INTS) for each in with_numbers(0x5A, -3))]
APART = [*pairs(left=distinct(0, 2), right=distinct(1, 2)), FLOAT_PAIRS]
NEAR = [
    case(X(5, 33, fill=tied), X(33, fill=tied), 1e-5, 1e-8),
    case(X(5, 33), X(5, 33), 0.25, 0.5),
    case(X(9), X(9), 0.0, 8.0),
    case(X(64, 1, fill=special), X(64, fill=special), 0.0, 0.0).on(FLOATS),
    case(X(64, fill=special), X(64, fill=special), 1e-5, 1e-8, equal_nan=True),
]


def each_form(name):
    return " ".join(name + end for end in ("", "_", "_scalar", "_scalar_", "_scalar_tensor"))


def promotion(name, call, reference, *promotions):
    """Each of `promotions` is the operands' dtypes, then the result's as PyTorch gives it."""
    cases = [
        case(*(X(5, 9, dtype=dtype, fill=POSITIVE) for dtype in dtypes)).gives(out).edge()
        for *dtypes, out in map(str.split, promotions)
    ]
    return entry(f"type_promotion_{name}", call, reference, cases, ("float32",))


ROWS = [
    binary("add", more=[*WEAK, *MIXED, *(case(X(*s), X(*s)) for s in EDGES)], ulps=0.5)
    .answers(
        "add add_ add_tensor_scalar add_tensor_scalar_ add_scalar_tensor",
        torch.add,
        WITH_NUMBERS,
        COMMON,
        update="+=",
        call=lambda x, y: x + y,
    )
    .answers("add_scalar_scalar", on_numbers(torch.add), TWO_NUMBERS, ("float32",)),
    binary("subtract", lambda a, b: a ^ b if a.dtype == bool else a - b, WEAK, ulps=0.5)
    .answers(
        "sub sub_ sub_tensor_scalar sub_tensor_scalar_ sub_scalar_tensor",
        torch.sub,
        WITH_NUMBERS,
        COMMON,
        update="-=",
        call=lambda x, y: x - y,
    )
    .answers("sub_scalar_scalar", on_numbers(torch.sub), TWO_NUMBERS, ("float32",)),
    binary("multiply", more=[*WEAK, case(X(389, 1), X(401))], ulps=0.5)
    .answers(
        "mul mul_ mul_tensor_scalar mul_tensor_scalar_ mul_scalar_tensor",
        torch.mul,
        WITH_NUMBERS,
        COMMON,
        update="*=",
        call=lambda x, y: x * y,
    )
    .answers(
        "mul_complex",
        torch.mul,
        pairs(),
        COMPLEX,
        lacks=NO_COMPLEX32,
        exact=False,
        call=lambda x, y: x * y,
    )
    .answers("mul_scalar_scalar", on_numbers(torch.mul), TWO_NUMBERS, ("float32",)),
    binary("divide", more=WEAK, out=floating, fill=nonzero, ulps=0.5)
    .answers(
        "div_tensor_tensor div_tensor_tensor_ div_tensor_scalar div_tensor_scalar_ "
        "div_scalar_tensor",
        on_numbers(torch.div),
        [*pairs(), FLOAT_PAIRS, *with_numbers(3, -0.999)],
        COMMON,
        update="/=",
        exact=False,
        call=lambda x, y: x / y,
    )
    .answers(
        "div_scalar_scalar",
        on_numbers(torch.div),
        [each.gives("float32") for each in TWO_NUMBERS],
        ("float32",),
    ),
    # Quotients that use every bit take two roundings, here as in NumPy.
    binary("floor_divide", dtypes=REAL, fill=nonzero, ulps=2)
    .answers(
        "floor_divide_float floor_divide_float_ floor_divide_int floor_divide_int_",
        lambda x, y: torch.div(x, y, rounding_mode="floor"),
        QUOTIENTS,
        COMMON,
        update="//=",
        exact=True,
        call=lambda x, y: x // y,
    )
    .answers(
        "floor_divide_scalar_scalar",
        on_numbers(torch.floor_divide),
        TWO_NUMBERS,
        ("float32",),
        exact=True,
    ),
    binary("remainder", remainder, fill=nonzero, ulps=0.5, **REAL_ONLY).answers(
        "remainder remainder_",
        torch.remainder,
        QUOTIENTS,
        COMMON,
        update="%=",
        exact=False,
        call=lambda x, y: x % y,
    ),
    binary("divmod", lambda a, b: (a // b, remainder(a, b)), fill=nonzero, ulps=2, **REAL_ONLY),
    binary(
        "power",
        power,
        [case(X(20, fill=nonzero), Scalar(n)).on(SIGNED, INEXACT) for n in (0, 1, 2, 3, -1)],
        fill=between(0.2, 3),
        ulps=3,
        aliases=("pow",),
    ).answers(
        "pow pow_ pow_tensor_scalar pow_tensor_scalar_ pow_scalar_tensor",
        torch.pow,
        [*pairs(left=POSITIVE), *with_numbers(2, 3, 0.75, fill=POSITIVE)],
        fill=ordinary,
        update="**=",
        call=lambda x, y: x**y,
    ),
    binary("maximum", more=[TIES, *MIXED[::3]], signed_zeros=False).answers(
        "maximum", torch.maximum, APART, COMMON
    ),
    binary("minimum", more=[TIES], signed_zeros=False).answers(
        "minimum", torch.minimum, APART, COMMON
    ),
    # The exponential magnifies the rounding of `a - b`, in the cases where it matters by up to 8.
    binary(
        "logaddexp", logaddexp, out=floating, fill=between(0.1, 1.5), ulps=8, scale=logaddexp_scale
    ).answers(
        "logaddexp logaddexp_out",
        torch.logaddexp,
        pairs(left=POSITIVE),
        scale="largest",
        fill=ordinary,
    ),
    binary("arctan2", out=floating, ulps=4, aliases=("atan2",), **REAL_ONLY),
    comparison("equal", MIXED[::3]).answers(
        "eq eq_scalar", on_numbers(torch.eq), COMPARED, COMMON, call=lambda x, y: x == y
    ),
    comparison("not_equal").answers(
        "ne ne_scalar", on_numbers(torch.ne), COMPARED, COMMON, call=lambda x, y: x != y
    ),
    comparison("less", [*WEAK, *(case(X(*shape), X(*shape)) for shape in EDGES[::2])]).answers(
        "lt lt_scalar", on_numbers(torch.lt), COMPARED, COMMON, call=lambda x, y: x < y
    ),
    comparison("less_equal").answers(
        "le le_scalar", on_numbers(torch.le), COMPARED, COMMON, call=lambda x, y: x <= y
    ),
    comparison("greater").answers(
        "gt gt_scalar", on_numbers(torch.gt), COMPARED, COMMON, call=lambda x, y: x > y
    ),
    comparison("greater_equal").answers(
        "ge ge_scalar", on_numbers(torch.ge), COMPARED, COMMON, call=lambda x, y: x >= y
    ),
    binary("logical_and", fill=tied, out="bool_").answers(
        "logical_and logical_and_", torch.logical_and, pairs(), COMMON + BOOL
    ),
    binary("logical_or", fill=tied, out="bool_").answers(
        "logical_or logical_or_", torch.logical_or, pairs(), COMMON + BOOL
    ),
    binary("logical_xor", fill=tied, out="bool_").answers(
        "logical_xor", torch.logical_xor, pairs(), COMMON + BOOL
    ),
    bitwise("bitwise_and").answers(
        each_form("bitwiseand"),
        torch.bitwise_and,
        MASKS,
        BITS,
        fill=BYTES,
        update="&=",
        call=lambda x, y: x & y,
    ),
    bitwise("bitwise_or").answers(
        each_form("bitwiseor"),
        torch.bitwise_or,
        MASKS,
        BITS,
        fill=BYTES,
        update="|=",
        call=lambda x, y: x | y,
    ),
    bitwise("bitwise_xor"),
    shift("left_shift").answers(
        "bitwise_left_shift bitwise_left_shift_",
        torch.bitwise_left_shift,
        pairs(left=BYTES, right=SHIFTS),
        ("int8", "uint8", *INTS),
        update="<<=",
        call=lambda x, y: x << y,
    ),
    shift("right_shift").answers(
        "bitwise_right_shift bitwise_right_shift_",
        torch.bitwise_right_shift,
        pairs(left=BYTES, right=SHIFTS),
        ("int8", "uint8", *INTS),
        update=">>=",
        call=lambda x, y: x >> y,
    ),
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
    ).answers(
        "where_self where_self_out where_scalar_self where_scalar_other",
        torch.where,
        [
            case(Mask(5, 33), X(5, 33), X(5, 33)),
            case(Mask(5, 1), X(9), X(2, 5, 9)),
            case(Mask(5, 33), Scalar(3), X(5, 33)),
            case(Mask(5, 33), X(5, 33), Scalar(-2)),
        ],
        COMMON,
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
    ).answers(
        "clamp clamp_ clamp_min clamp_min_ clamp_tensor clamp_tensor_",
        torch.clamp,
        [
            *(case(X(5, 33), *limits) for limits in [(-1, 2), (1, None), (None, 1), (2, -1)]),
            case(*(X(5, 33, fill=distinct(part, 3)) for part in range(3))),
            case(X(40, fill=ODD), -1, 2).edge(),
        ],
        COMMON,
        fill=distinct(),
    ),
    Row("isclose", lambda a, b, **k: np.isclose(a * 1.0, b * 1.0, **k), CLOSE, out="bool_").answers(
        "isclose", torch.isclose, NEAR, COMMON
    ),
    Row(
        "allclose", lambda a, b, **k: np.allclose(a * 1.0, b * 1.0, **k), CLOSE, out="bool_"
    ).answers("allclose", torch.allclose, NEAR, COMMON),
    Row(
        "array_equal",
        np.array_equal,
        [case(X(3), X(3)), case(X(3), X(1, 3)), CLOSE[3], CLOSE[4], CLOSE[5]],
        out="bool_",
    ).answers(
        "equal",
        torch.equal,
        [*pairs(), *(case(X(n, fill=special), X(n, fill=special)) for n in (9, 64))],
        COMMON,
    ),
    normwise(
        "add_with_alpha",
        lambda x, y, alpha: x + alpha * y,
        lambda x, y, alpha: torch.add(x, y, alpha=alpha),
        [case(X(5, 33), X(5, 33), alpha) for alpha in (0.001, -0.999, 100.001, -111.999)],
        listed=False,
    ),
    exact(
        "trunc_div trunc_div_",
        ops.trunc_divide,
        lambda x, y: torch.div(x, y, rounding_mode="trunc"),
        QUOTIENTS,
        COMMON,
    ),
    exact(
        "trunc_divide_scalar_scalar",
        ops.trunc_divide,
        on_numbers(lambda a, b: a.div(b, rounding_mode="trunc")),
        TWO_NUMBERS,
        ("float32",),
    ),
    exact("fmin fmin_out", ops.fmin, torch.fmin, APART, COMMON),
    exact("fmax", ops.fmax, torch.fmax, APART, COMMON, listed=False),
    exact(
        "masked_fill masked_fill_",
        lambda x, mask, value: mx.where(mask, value, x),
        torch.masked_fill,
        [case(X(5, 33), Mask(*shape), v) for shape in [(5, 33), (33,)] for v in (0.3, -np.inf)],
    ),
    entry("hypot", ops.hypot, torch.hypot, [*pairs(), FLOAT_PAIRS]),
    entry(
        "polar",
        ops.polar,
        torch.polar,
        pairs(left=POSITIVE),
        (*HALVES, "float32"),
        out="complex64",
    ),
    normwise(
        "lerp lerp_",
        ops.lerp,
        torch.lerp,
        [
            case(X(5, 33), X(5, 33), X(5, 33, fill=between(-0.5, 1.5))),
            *(case(X(5, 33), X(33), weight) for weight in (0, 0.3, 1, 1.7)),
        ],
    ),
    summing(
        "addcmul addcmul_out_broadcast",
        lambda x, a, b, value: x + value * a * b,
        lambda x, a, b, value: torch.addcmul(x, a, b, value=value),
        [case(X(5, 33), X(5, 33), X(5, 33), 0.3), case(X(9), X(5, 1), X(2, 5, 9), 2)],
    ),
    summing(
        "addcdiv",
        lambda x, a, b, value: x + value * a / b,
        lambda x, a, b, value: torch.addcdiv(x, a, b, value=value),
        [case(X(5, 33), X(5, 33), X(5, 33, fill=nonzero), 0.3)],
    ),
    promotion(
        "default",
        mx.add,
        torch.add,
        "int64 float16 float16",
        "int32 bfloat16 bfloat16",
        "float16 bfloat16 float32",
        "float32 float64 float64",
        "uint8 int8 int16",
        "bool_ int16 int16",
    ),
    promotion(
        "no_opmath",
        lambda x, y: mx.where(x > 2, x, y),
        lambda x, y: torch.where(x > 2, x, y),
        "int64 float16 float16",
        "bfloat16 float32 float32",
    ),
    promotion("int_to_float", mx.sin, torch.sin, "int64 float32", "bool_ float32"),
    promotion("always_bool", mx.equal, torch.eq, "int64 float16 bool_"),
    promotion("complex_to_long", mx.abs, torch.abs, "complex64 float32", "int64 int64"),
    # A bool and a Python int give the default integer, which is int32 here and int64 there.
    promotion("bool_to_long", lambda x: x**2, lambda x: x**2, "bool_ int32", "float16 float16"),
]
