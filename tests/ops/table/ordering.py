"""Sorting, selecting, searching and counting."""

import numpy as np

from lazulite import ops
from ops.dtypes import FLOATS, REAL, floating, rounded, same
from ops.inputs import Given, Index, X, between, distinct, ordinary, special, tied, whole_axes
from ops.pytorch import COMMON, exact, normwise, summing, torch
from ops.rows import BadIndex, Row, case
from ops.table.reductions import AXES, NANS, NOT_EMPTY, WITH_NAN, each_axis, ordered

SORTS = [
    case(X(3, 13)),
    case(X(13, 3), axis=0),
    case(X(2, 5, 3), axis=1),
    case(X(3, 4), axis=None),
    case(X(3, 1)),
    case(X(0, 3)),
    case(X(3, 0)),
    case(X(2, 300, fill=tied)).edge(),
    case(X(2, 128, fill=special)).on(REAL).edge(),
    case(X(40_003)),
    case(X(203, 211), axis=0),
    case(X(2, 3), axis=2).raises(BadIndex),
]
SELECTIONS = [
    case(X(3, 13), 4),
    case(X(13, 3), 12, axis=0),
    case(X(2, 5, 3), 1, axis=1),
    case(X(3, 4), 5, axis=None),
    case(X(2, 300, fill=tied), 150).edge(),
    case(X(9, 35, fill=NANS), 33).on(REAL).edge(),
    case(X(40_003), 50),
    case(X(5), 6).raises(),
    case(X(2, 3), 1, axis=2).raises(BadIndex),
]
PARTITIONS = [*SELECTIONS, case(X(9), -2), case(X(9), 0)]


def sorted_sides(xp, result, a, kth, axis=-1):
    """The order on each side of the k-th element is free."""
    axis = 0 if axis is None else axis
    kth %= result.shape[axis]
    sides = xp.split(result, [kth, kth + 1], axis)
    return xp.concatenate([xp.sort(side, axis) for side in sides], axis)


def picked_sides(xp, indices, a, kth, axis=-1):
    picked = sorted_sides(xp, xp.take_along_axis(a, indices, axis), a, kth, axis)
    return xp.sort(indices, 0 if axis is None else axis), picked


def topk(a, k, axis=-1):
    ordered = np.sort(a, axis)
    size = ordered.shape[axis or 0]
    return ordered.take(range(size - k, size), axis)


@whole_axes(1)
def ascending(rng, shape, dtype):
    return np.sort(rounded(ordinary(rng, shape, dtype), dtype))


def unique(a, size, return_index=False, return_inverse=False, return_counts=False, fill_value=None):
    values, index, inverse, counts = np.unique(a, True, True, True)

    def fit(x, filler):
        return np.concatenate([x, np.full(size, filler, x.dtype)])[:size]

    extras = fit(index, index[0]), np.minimum(inverse, size - 1), fit(counts, 0)
    wanted = return_index, return_inverse, return_counts
    values = fit(values, values[0] if fill_value is None else fill_value)
    return values, *(extra for extra, keep in zip(extras, wanted, strict=True) if keep)


# For the comparison with PyTorch.


def start_of_sort(x, k, axis, largest=True):
    return [each.narrow(axis, 0, k) for each in x.sort(dim=axis, descending=largest, stable=True)]


def quantile(x, q, axis=None, keepdims=False, method="linear"):
    return torch.quantile(x, torch.as_tensor(q), axis, keepdims, interpolation=method)


def bincount(x, weights=None, minlength=0, length=0):
    if weights is None:
        return torch.bincount(x, None, max(minlength, length))
    bins = len(torch.bincount(x, None, max(minlength, length)))
    return torch.zeros(bins).index_add(0, x, weights)  # `torch.bincount` has no derivative.


def first_occurrences(x, **options):
    """`torch.unique` has no derivative, so the values are read from where they first occur."""
    found = x.flatten()[np.unique(x.numpy(force=True), return_index=True)[1]]
    return (found, *torch.unique(x.detach(), **options)[1:]) if any(options.values()) else found


def Bins(*shape):
    return Index(20, *shape, dtype="uint8")


METHODS = ("linear", "lower", "higher", "nearest", "midpoint")


ROWS = [
    Row("sort", lambda a, axis=-1: np.sort(a, axis, "stable"), SORTS),
    Row("argsort", lambda a, axis=-1: np.argsort(a, axis, "stable"), SORTS, out="uint32"),
    Row("partition", np.partition, PARTITIONS, canonical=sorted_sides, signed_zeros=False),
    Row(
        "argpartition",
        np.argpartition,
        PARTITIONS,
        out=("uint32", same),
        canonical=picked_sides,
        signed_zeros=False,
    ),
    Row(
        "topk",
        topk,
        [*SELECTIONS, case(X(5), 5), case(X(5), 0)],
        canonical=lambda xp, result, a, k, axis=-1: xp.sort(result, axis or 0),
        signed_zeros=False,
    ),
    Row(
        "median",
        np.median,
        [*AXES, *NOT_EMPTY, case(X(9, 35, fill=NANS), axis=1).on(FLOATS).edge()],
        REAL,
        out=floating,
        ulps=1,
        signed_zeros=False,
    ),
    Row(
        "searchsorted",
        np.searchsorted,
        [
            *(case(X(n, fill=ascending), X(3, 5)) for n in (13, 16, 1, 0)),
            case(X(13, fill=ascending), X(20), side="right"),
            case(X(300, fill=ascending), X()),
            case(X(9, fill=ascending), X(64, fill=special)),
            case(X(2, 3), X(3)).raises(),
            case(X(3), X(3), side="middle").raises(),
        ],
        REAL,
        out="uint32",
    ),
    Row(
        "unique",
        unique,
        [
            case(X(7), 7),
            case(X(4, 5, fill=tied), 8, True, True, True).edge(),
            case(X(4, 5, fill=tied), 2, True, True, True).edge(),
            case(X(20, fill=tied), 8, fill_value=1).edge(),
            case(X(3), -1).raises(),
        ],
        REAL,
        out=(same, "uint32", "uint32", "int32"),
        signed_zeros=False,
    ),
    ordered(
        "sort",
        ops.sort,
        lambda x, axis, descending=False: x.sort(dim=axis, descending=descending, stable=True),
        each_axis() + each_axis(descending=True),
        case(X(0, 3), 0, descending=True),
    ),
    ordered(
        "topk",
        ops.topk,
        start_of_sort,
        [*each_axis(2), *each_axis(3, largest=False), case(X(2, 203, 3), 5, 1)],
        case(X(4, 3), 0, 1),
        case(X(4, 3), 4, 1).raises(),
    ),
    normwise(
        "quantile_without_dim quantile_dim",
        ops.quantile,
        quantile,
        [
            *(case(X(5, 33), [0, 0.3, 0.5, 0.77, 1], 1, method=method) for method in METHODS),
            *(case(X(6, 9), [0.1, 0.5, 0.7], 0, True, method) for method in METHODS),
            case(X(4, 3, 5), [0.2, 0.9], None, True),
            case(X(12, 9), 0.25, 0),
            case(X(9, 33), X(3, fill=between(0.1, 0.9)), 0).edge(),
            case(X(9, 9, fill=WITH_NAN), [0.1, 0.9], 1).edge(),
            case(X(4), 1.5).raises(),
            case(X(4), Given([-0.1], "float32")).raises(BadIndex),
            case(X(0), 0.5).raises(),
        ],
        fill=distinct(),
    ),
    summing(
        "bincount_base bincount_weighted bincount_minlength",
        ops.bincount,
        bincount,
        [
            case(Bins(99), X(99), length=24),
            case(Bins(99), X(99)).eager(),
            *(case(Bins(99), None, least).on("float32").eager() for least in (0, 40)),
            case(Bins(0), None, 3).on("float32"),
            case(Given([1, -1])).raises(),
            case(Given([1, -1]), length=3).raises(BadIndex),
            case(X(3)).raises(),
        ],
    ),
    exact(
        "isin",
        ops.isin,
        torch.isin,
        [
            *(case(X(5, 33), X(count)) for count in (60, 3, 0)),
            case(X(5, 33), X(4, 9), invert=True),
            case(X(5, 33, fill=WITH_NAN), X(20, fill=WITH_NAN)),
            case(X(5, 33, fill=tied), 1),
            case(1, X(20, fill=tied)),
        ],
        COMMON,
        fill=lambda rng, shape, dtype: rng.integers(-50, 50, shape),
    ),
    exact(
        "unique",
        ops.unique,
        first_occurrences,
        [
            case(X(*shape, fill=tied), return_inverse=extra, return_counts=extra).eager()
            for shape in [(5, 33), (1,), (0,)]
            for extra in (False, True)
        ],
        COMMON,
    ),
]
