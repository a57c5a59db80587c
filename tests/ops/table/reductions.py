"""Reductions, scans and softmax."""

import numpy as np
import scipy.special

import lazulite.core as mx
from lazulite import ops
from ops.dtypes import (
    BOOL,
    EXACT,
    FLOATS,
    FULL,
    HALVES,
    INEXACT,
    REAL,
    counted,
    floating,
    real_floating,
    widened,
)
from ops.inputs import Type, X, between, distinct, sprinkled, tied, whole_axes
from ops.pytorch import COMMON, exact, normwise, torch
from ops.rows import BadIndex, Row, case
from ops.table.unary import RANK_9

NANS, INFINITIES = sprinkled(np.nan), sprinkled(np.inf, -np.inf)


def near_one(rng, shape, dtype):
    """Factors whose product stays in range, however many there are."""
    if dtype in EXACT:
        return between(0, 1)(rng, shape, dtype) * 2 + 1 if dtype != "bool_" else np.ones(shape)
    spread = (4 + 4 * np.prod(shape)) ** -0.5
    return np.exp(between(-spread, spread)(rng, shape, dtype)) * rng.choice([-1, 1], shape)


def mostly(value):
    """Rare exceptions, so that `all` and `any` give both answers."""
    return lambda rng, shape, dtype: (
        (rng.random(shape) < 1 / np.prod(shape, initial=1) ** 0.6) ^ value
    )


ONE_AXIS = [
    case(X(3, 13), axis=1),
    case(X(3, 13), axis=0),
    case(X(2, 5, 3), axis=-2),
    case(X(4, 5)),
    case(X(3, 1), axis=1),
    case(X(0, 3), axis=1),
    case(X(*RANK_9), axis=3),
    case(X(2, 3), axis=2).raises(BadIndex),
    case(X(2, 3), axis=-3).raises(BadIndex),
]
KEPT = [case(X(3, 4), axis=0, keepdims=True), case(X(3, 4), keepdims=True), case(X())]
AXES = [
    *ONE_AXIS,
    *KEPT,
    case(X(3, 4, 5), axis=(0, 2)),
    case(X(2, 3, 2, 3), axis=(-1, 1), keepdims=True),
    case(X(3, 4), axis=()),
    case(X(2, 3), axis=(0, 0)).raises(),
]
EMPTY = [case(X(0)), case(X(3, 0), axis=1)]
NOT_EMPTY = [each.raises() for each in EMPTY]
ODD = [
    case(X(9, 35, fill=fill), axis=axis).on(REAL).edge()
    for fill in (NANS, INFINITIES)
    for axis in (0, 1)
]
# Around the vector widths and block sizes, and large enough for threads.
WIDTHS = [case(X(2, n), axis=1) for n in (7, 8, 33, 65, 257, 1025)]
WIDTHS += [case(X(n, 70 - n), axis=0) for n in (3, 37, 61)]
LARGE = [
    case(X(150_001)),
    case(X(389, 401), axis=0),
    case(X(389, 401), axis=1),
    case(X(40_003, 3), axis=0),
    case(X(40_003, 3), axis=1),
    case(X(3, 40_003), axis=0),
    case(X(5, 131, 203), axis=1),
]
KERNEL = [*WIDTHS, *LARGE]
LONG_HALVES = [case(X(4500, 1, fill=between(1, 2)), axis=0).on(HALVES)]
TIES = [case(X(9, 70, fill=tied), axis=axis).edge() for axis in (0, 1, None)]
ZERO_FACTORS = case(X(9, 4, fill=tied), axis=1)
SCANS = [
    *ONE_AXIS,
    *EMPTY,
    case(X()),
    *(
        case(X(3, 11), axis=axis, reverse=reverse, inclusive=inclusive)
        for axis, reverse, inclusive in [(1, True, True), (0, False, False), (1, True, False)]
    ),
]


def along(axis, *cases):
    return [each for each in cases if each.kwargs.get("axis") == axis]


def scan(accumulate, first):
    def reference(a, axis=None, reverse=False, inclusive=True, dtype=None):
        if axis is None:
            a, axis = a.ravel(), 0
        a = np.moveaxis(a, axis, 0)[:: -1 if reverse else 1]
        result = accumulate(a, axis=0)
        if not inclusive:
            result = np.concatenate([np.full_like(result[:1], first(a.dtype)), result[:-1]])
        return np.moveaxis(result[:: -1 if reverse else 1], 0, axis)

    return reference


def least(dtype):
    return -np.inf if dtype.kind == "f" else 0 if dtype.kind == "b" else np.iinfo(dtype).min


def greatest(dtype):
    return np.inf if dtype.kind == "f" else 1 if dtype.kind == "b" else np.iinfo(dtype).max


def spread(function):
    def reference(a, correction=None, **options):
        return function(a, **options) if correction is None else function(a, ddof=correction)

    return reference


MOMENTS = [
    *AXES,
    case(X(3, 13), axis=1, ddof=1),
    case(X(9), correction=2),
    case(X(4, 300, fill=whole_axes(1)(between(100, 101))), axis=1).on(FULL),
]
SHIFTED = [
    case(X(3, 40, fill=between(low, low + 9)), axis=1).on(FLOATS).edge() for low in (1000, -1000)
]
MASKED = case(X(9, 35, fill=sprinkled(-np.inf)), axis=1).on(FLOATS).edge()
SMOOTH = [*AXES, *WIDTHS, *LARGE[:3], *SHIFTED, MASKED, ODD[1].on(FLOATS)]


# For the comparison with PyTorch.

WITH_NAN = sprinkled(np.nan, fill=tied)
SHAPES_AND_AXES = [((5, 33), 1), ((5, 33), 0), ((4, 3, 5), -2)]


def constant(value):
    return lambda rng, shape, dtype: np.full(shape, value)


def whole(fill=None):
    return [case(X(*shape, fill=fill)) for shape in [(5, 33), (1,), (2, 3, 4)]]


def each_axis(*args, fill=None, **options):
    return [case(X(*shape, fill=fill), *args, axis, **options) for shape, axis in SHAPES_AND_AXES]


def with_ties(cases):
    """The cases, and the same again with equal values and with NaN."""
    return cases + [
        case(X(*each.args[0].shape, fill=fill), *each.args[1:], **each.kwargs).edge()
        for each in cases
        for fill in (tied, WITH_NAN)
    ]


def ordered(checks, call, reference, cases, *more):
    return exact(checks, call, reference, [*with_ties(cases), *more], COMMON, fill=distinct())


def mostly_true(rng, shape, dtype):
    return rng.random(shape) < 0.9


LONG = [case(X(3, 20_011), 1), case(X(20_011, 3), 0)]
SEVERAL = [case(X(4, 3, 5), (0, 2), True), case(X(4, 3, 5), (1, 2))]
EVERY_WAY = [*whole(), case(X(0)), *each_axis(), *SEVERAL]
LINES = [case(X(5, 33), -1), case(X(7, 3, 4), 0), case(X(3, 4099), 1)]


ROWS = [
    Row(
        "sum",
        np.sum,
        [
            *AXES,
            *EMPTY,
            *ODD,
            *KERNEL,
            *LONG_HALVES,
            case(X(31, 67, 59), axis=(0, 2)),
            case(X(1_000_003, fill=between(0.1, 0.1001))).on("float32").edge(),
        ],
        out=widened,
        ulps=4,
        scale="terms",
    ).answers("sum_without_dim sum_dim", torch.sum, [*EVERY_WAY, *LONG], COMMON),
    # Each factor adds a rounding, so the bound grows with their number.
    Row(
        "prod",
        np.prod,
        [*AXES, *EMPTY, *WIDTHS[:4], ZERO_FACTORS, ODD[1]],
        out=widened,
        fill=near_one,
        ulps=16,
    ).answers(
        "prod_without_dim prod_dim",
        torch.prod,
        [case(X(2, 3, 4)), case(X(1)), *each_axis()],
        fill=between(0.7, 1.35),
    ),
    Row("prod", np.prod, KERNEL[4:], out=widened, fill=near_one, ulps=1000),
    Row(
        "mean",
        np.mean,
        [*AXES, *EMPTY, *LARGE[:3], *LONG_HALVES, ODD[1].on(FLOATS)],
        out=floating,
        ulps=4,
        scale="terms",
    ).answers(
        "mean_without_dim mean_dim mean_dim_large_k",
        torch.mean,
        [*whole(), *each_axis(), *SEVERAL, *LONG],
    ),
    Row("var", spread(np.var), MOMENTS, out=real_floating, ulps=8, scale="largest"),
    Row("std", spread(np.std), MOMENTS, out=real_floating, ulps=8, scale="largest").answers(
        "std",
        lambda x, axis, correction: torch.std(x, axis, correction=correction),
        [case(X(9, 33), axis, correction) for axis in (0, 1, None) for correction in (0, 1)],
        fill=distinct(),
        scale="element",
        call=lambda x, axis, correction: mx.std(x, axis, ddof=correction),
    ),
    Row("var", np.var, LARGE[:3], out=real_floating, ulps=8, scale="largest"),
    Row("std", np.std, LARGE[:3], out=real_floating, ulps=8, scale="largest"),
    Row("max", np.max, [*AXES, *NOT_EMPTY, *ODD, *KERNEL])
    .answers("amax", torch.amax, each_axis() + each_axis(fill=tied) + SEVERAL, COMMON)
    .answers(
        "max_without_dim max_without_dim_all_neg_inf max_without_dim_uncontiguous max_int",
        torch.max,
        [*with_ties(whole()), case(X(5, 33, fill=constant(-np.inf))).on(FLOATS)],
        COMMON,
    ),
    Row("min", np.min, [*AXES, *NOT_EMPTY, *ODD, *KERNEL]).answers(
        "min_without_dim min_without_dim_all_inf",
        torch.min,
        [*with_ties(whole()), case(X(5, 33, fill=constant(np.inf))).on(FLOATS)],
        COMMON,
    ),
    Row("minmax", lambda a, **k: (np.min(a, **k), np.max(a, **k)), [*AXES, *NOT_EMPTY]),
    Row("all", np.all, [*AXES, *EMPTY, *ODD, *KERNEL], out="bool_", fill=mostly(True)).answers(
        "all_without_dim all_dims", torch.all, EVERY_WAY, COMMON + BOOL, fill=mostly_true
    ),
    Row("any", np.any, [*AXES, *EMPTY, *ODD, *KERNEL], out="bool_", fill=mostly(False)).answers(
        "any_without_dim any_dims",
        torch.any,
        EVERY_WAY,
        COMMON + BOOL,
        fill=lambda *args: ~mostly_true(*args),
    ),
    Row("count_nonzero", np.count_nonzero, [*AXES, *EMPTY, ODD[0]], out="int32", fill=tied).answers(
        "count_nonzero",
        torch.count_nonzero,
        whole(tied) + each_axis(fill=tied),
        COMMON + BOOL,
        call=lambda x, axis=None: mx.count_nonzero(x, axis=axis),
    ),
    Row(
        "argmax", np.argmax, [*ONE_AXIS, *KEPT, *NOT_EMPTY, *ODD, *TIES, *KERNEL], out="uint32"
    ).answers("argmax", torch.argmax, with_ties(whole() + each_axis()), COMMON, fill=distinct()),
    Row(
        "argmin", np.argmin, [*ONE_AXIS, *KEPT, *NOT_EMPTY, *ODD, *TIES, *KERNEL], out="uint32"
    ).answers("argmin", torch.argmin, with_ties(whole() + each_axis()), COMMON, fill=distinct()),
    Row(
        "logsumexp",
        scipy.special.logsumexp,
        [
            *SMOOTH,
            ODD[3].on(FLOATS),
            case(X(2, 9, fill=lambda *_: np.full((2, 9), -np.inf))).on(FLOATS).edge(),
        ],
        REAL,
        out=floating,
        ulps=4,
        scale="largest",
    ),
    Row(
        "softmax",
        lambda a, axis=None, precise=False: scipy.special.softmax(a, axis),
        [*(c for c in SMOOTH if "keepdims" not in c.kwargs), case(X(3, 13), -1, precise=True)],
        FLOATS,
        ulps=16,
    ).answers("softmax softmax_backward", torch.softmax, LINES),
    Row(
        "cumsum",
        scan(np.cumsum, lambda dtype: 0),
        [
            *SCANS,
            *along(1, *ODD, *WIDTHS, *LARGE[:3]),
            case(X(150_001, fill=between(0.1, 0.1001))).on("float32").edge(),
            case(X(9), dtype=Type("float32")).on(REAL[:-1]).gives("float32"),
        ],
        out=counted,
        ulps=4,
        scale="terms",
        aliases=("cumulative_sum",),
    ).answers("cumsum", torch.cumsum, each_axis() + LONG, COMMON),
    Row(
        "cumsum", np.cumsum, along(0, *ODD, *WIDTHS, *LARGE[:3]), out=counted, ulps=4, scale="terms"
    ),
    Row("cumsum", np.cumsum, LONG_HALVES, ulps=64),
    Row(
        "cumprod",
        scan(np.cumprod, lambda dtype: 1),
        [*SCANS, *WIDTHS[:4], ZERO_FACTORS],
        fill=near_one,
        ulps=16,
        aliases=("cumulative_prod",),
    ),
    Row("cummax", scan(np.maximum.accumulate, least), [*SCANS, *ODD, *WIDTHS, LARGE[1]], REAL),
    Row("cummin", scan(np.minimum.accumulate, greatest), [*SCANS, *ODD, *WIDTHS, LARGE[2]], REAL),
    Row(
        "logcumsumexp",
        scan(np.logaddexp.accumulate, least),
        [*SCANS, *WIDTHS[:4], *SHIFTED, MASKED],
        REAL,
        out=floating,
        ulps=8,
        scale="largest",
    ),
    Row(
        "diff",
        lambda a, **k: np.diff(a, **k),
        [
            case(X(3, 13)),
            case(X(5, 3), n=2, axis=0),
            case(X(4), n=0),
            case(X(3), n=5),
            case(X(3), n=-1).raises(),
        ],
        EXACT + INEXACT,
        ulps=2,
        stepwise=True,
        scale="largest",
    ),
    Row(
        "trace",
        lambda a, dtype=None, **k: np.trace(a, **k),
        [
            case(X(4, 4)),
            case(X(3, 5), offset=1),
            case(X(3, 2, 4), offset=-1, axis1=2, axis2=0),
            case(X(3, 3), offset=5),
            case(X(3)).raises(),
        ],
        out=widened,
        ulps=2,
        scale="terms",
    ).answers("trace", torch.trace, [case(X(*s)) for s in [(9, 9), (3, 7), (0, 2)]], COMMON),
    normwise(
        "varmean",
        lambda x, axis: (mx.var(x, axis, ddof=1), mx.mean(x, axis)),
        torch.var_mean,
        each_axis(),
    ),
    ordered(
        "max_dim max_dim_big_shape",
        lambda x, axis: (x.max(axis), x.argmax(axis)),
        torch.max,
        each_axis(),
        case(X(3, 20_011, fill=tied), 1).edge(),
        case(X(20_011, 3, fill=tied), 0).edge(),
    ),
    ordered("min_dim", lambda x, axis: (x.min(axis), x.argmin(axis)), torch.min, each_axis()),
    ordered("cummax cummax_with_nan", ops.cummax, torch.cummax, each_axis()),
    ordered("cummin cummin_with_nan", ops.cummin, torch.cummin, each_axis()),
]
