"""Sorting, selecting and searching."""

import numpy as np

from ops.dtypes import FLOATS, REAL, floating, rounded, same
from ops.inputs import X, ordinary, special, tied, whole_axes
from ops.rows import BadIndex, Row, case
from ops.table.reductions import AXES, NANS, NOT_EMPTY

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
]
