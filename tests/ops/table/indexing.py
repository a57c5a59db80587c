"""Reading and writing by index."""

import numpy as np

from ops.dtypes import INEXACT, INTEGERS, NUMBERS, REAL
from ops.inputs import Given, Index, Mask, X, nonzero, sprinkled, tied
from ops.rows import BadIndex, Row, case
from ops.table.elementwise import RANK_9

at = np.s_

# Indices into an array of shape (4, 5, 3), each with the shape of a value that can be written.
BASIC = [
    (at[1:3], (2, 5, 3)),
    (at[-1], (3,)),
    (at[2, -2, 0], ()),
    (at[::-1, 1::2], (2, 1)),
    (at[..., 1], (4, 5)),
    (at[None, 3:0:-2, ..., None, :2], (5, 1, 2)),
    (at[-9:9, 7:], (3,)),
    (at[9:-9:-3, 0], (2, 3)),
    (at[...], (5, 1)),
    (at[np.int64(1), np.uint8(2) :], (3, 3)),
]
ADVANCED = [
    (at[Index(4, 6)], (6, 5, 3)),
    (at[Index(4)], (5, 3)),
    (at[:, Index(5, 2, 3)], (2, 3, 3)),
    (at[..., Index(3, 4)], ()),
    (at[Index(4, 2, 1), Index(5, 3)], (2, 3, 3)),
    (at[Index(4, 6), 1:4, Index(3, 6)], (6, 3)),
    (at[1, ::-2, Index(3, 2)], (2, 3)),
    (at[::2, Index(5, 2), -1], (2, 2)),
    (at[Index(4, 2), None, Index(5, 2)], (2, 1, 3)),
    (at[None, ..., Index(5, 7), Index(3, 7)], (4, 7)),
    (at[Index(4, 0)], (5, 3)),
    (at[[3, 0, 3], 1], (3, 3)),
]
MASKS = [
    at[Mask(4, 5, 3)],
    at[Mask(4)],
    at[:, Mask(5, 3)],
    at[1:, Mask(5), None, ::2],
    at[Given([True, False, True, False], "bool_"), :, Index(3, 2)],
]
BAD = [
    (at[4], BadIndex),
    (at[:, -6], BadIndex),
    (at[Given([0, 4])], BadIndex),
    (at[..., Given([-4])], BadIndex),
    (at[Given([2**32], "int64")], BadIndex),
    (at[Given([2**64 - 1], "uint64")], BadIndex),
    (at[0, 0, 0, 0], ValueError),
    (at[..., 0, ...], ValueError),
    (at[::0], ValueError),
    (at[Index(4, 2), Index(5, 3)], ValueError),
    (at[Given([0.5], "float32")], ValueError),
    (at[Mask(3)], ValueError),
]
BAD_WRITES = [
    *(case(X(4, 5, 3), index, X()).raises(error) for index, error in BAD),
    case(X(4, 5), at[1], X(4)).raises(),
    case(X(4, 5), at[Index(4, 2)], X(3, 5)).raises(),
]
WRITES = [
    *(case(X(4, 5, 3), index, X(*shape)) for index, shape in BASIC + ADVANCED),
    case(X(4, 5), at[Index(4, 3)], 1),
    case(X(), at[...], X()),
]
LARGE_WRITE = case(X(389, 201), at[Index(389, 300)], X(300, 201))


def assign(a, index, value):
    a = np.array(a)
    a[index] = value
    return a


def setitem(mx, a, index, value):
    target = a[...]
    target[index] = value
    return target


def update(method, ufunc, more=(), **options):
    def reference(a, index, value):
        a = np.array(a)
        positions = np.arange(a.size).reshape(a.shape)[index]
        flat = a.ravel()
        ufunc.at(flat, np.ravel(positions), np.broadcast_to(value, np.shape(positions)).ravel())
        return flat.reshape(a.shape)

    def call(mx, a, index, value):
        return getattr(a.at[index], method)(value)

    cases = [*WRITES[::3], BAD_WRITES[2], *more] if not more else [*WRITES, *BAD_WRITES, *more]
    return Row(f"array.at.{method}", reference, cases, call=call, **options)


def put_along_axis(a, indices, values, axis=None):
    result = np.array(a.ravel() if axis is None else a)
    np.put_along_axis(result, indices, values, axis or 0)
    return result.reshape(a.shape)


def window(a, starts, axes, sizes):
    start = dict(zip([axis % a.ndim for axis in axes], starts, strict=True))
    return tuple(slice(start.get(i, 0), start.get(i, 0) + size) for i, size in enumerate(sizes))


ROUNDED = {"ulps": 4, "stepwise": True, "scale": "largest"}
NAN_UPDATES = case(X(9), at[Index(9, 30)], X(30, fill=sprinkled(np.nan))).edge()

ROWS = [
    Row(
        "array.__getitem__",
        lambda a, index: a[index],
        [
            *(case(X(4, 5, 3), index) for index, _ in BASIC + ADVANCED),
            *(case(X(4, 5, 3), index).eager() for index in MASKS),
            *(case(X(4, 5, 3), index).raises(error) for index, error in BAD),
            *(case(X(9, 2), at[Index(9, 5, dtype=dtype)]).on("float32") for dtype in INTEGERS),
            case(X(), at[None, ...]),
            case(X(*RANK_9), at[::-1, 0, ..., Index(2, 3), :, 1:]),
            case(X(389, 201), at[Index(389, 700)]),
            case(X(389, 201), at[:, Index(201, 300)]),
        ],
        call=lambda mx, a, index: a[index],
    ),
    Row(
        "array.__setitem__",
        assign,
        [
            *WRITES,
            *BAD_WRITES,
            LARGE_WRITE,
            case(X(4, 5), at[1], X(1, 1, 5)),
            case(X(389, 401), at[1:, ::2], X(388, 201)),
            *(case(X(4, 5, 3), index, X()) for index in MASKS[:2]),
            case(X(4, 3), at[Given([True, False, True, True], "bool_")], X(3, 3)),
        ],
        call=setitem,
    ),
    update("add", np.add, [LARGE_WRITE], dtypes=NUMBERS, **ROUNDED),
    update("subtract", np.subtract, dtypes=NUMBERS, **ROUNDED),
    update("multiply", np.multiply, [case(X(5), at[Index(5, 9)], X(9, fill=tied))], **ROUNDED),
    update("divide", np.divide, dtypes=INEXACT, fill=nonzero, **ROUNDED),
    update("maximum", np.maximum, [NAN_UPDATES], dtypes=REAL),
    update("minimum", np.minimum, [NAN_UPDATES], dtypes=REAL),
    Row(
        "take",
        np.take,
        [
            case(X(4, 5), Index(20, 2, 3)),
            case(X(4, 5), Index(4, 6), 0),
            case(X(2, 5, 3), Index(5, 2, 2), -2),
            case(X(4, 5), Index(5), 1),
            case(X(4, 5), -2, 1),
            case(X(4, 5), 7),
            case(X(4, 5), Index(5, 0), 1),
            case(X(4), Given([4])).raises(BadIndex),
            case(X(4), Index(4, 2), 1).raises(BadIndex),
            case(X(0), Given([0])).raises(),
        ],
    ),
    Row(
        "take_along_axis",
        np.take_along_axis,
        [
            case(X(4, 5), Index(5, 4, 7), 1),
            case(X(4, 5), Index(4, 2, 1), 0),
            case(X(1, 5, 3), Index(5, 2, 2, 3), -2),
            case(X(4, 5), Index(20, 6), None),
            case(X(4, 5), Index(5, 4), 1).raises(),
            case(X(1, 2), Given([[2]]), 1).raises(BadIndex),
        ],
    ),
    Row(
        "put_along_axis",
        put_along_axis,
        [
            case(X(4, 5), Index(5, 4, 3), X(4, 3), 1),
            case(X(4, 5), Index(4, 2, 1), X(), 0),
            case(X(2, 5, 3), Index(5, 2, 2, 3), X(2, 1), -2),
            case(X(4, 5), Index(20, 6), X(6), None),
            case(X(1, 2), Given([[2]]), X(), 1).raises(BadIndex),
        ],
    ),
    Row(
        "slice",
        lambda a, *where: a[window(a, *where)],
        [
            case(X(6, 5), Index(3, 2, dtype="uint32"), (0, 1), (2, 3)),
            case(X(6, 5), Given([3]), (-1,), (6, 2)),
            case(X(6, 5), Given([4]), (1,), (6, 2)).raises(BadIndex),
            case(X(6, 5), Given([1, 1]), (1,), (6, 2)).raises(),
        ],
    ),
    Row(
        "slice_update",
        lambda a, new, starts, axes: assign(a, window(a, starts, axes, new.shape), new),
        [
            case(X(6, 5), X(2, 3), Index(3, 2, dtype="uint32"), (0, 1)),
            case(X(2, 6, 5), X(2, 1, 5), Given([5]), (1,)),
            case(X(6, 5), X(6, 2), Given([4]), (1,)).raises(BadIndex),
        ],
    ),
    Row(
        "nonzero",
        np.nonzero,
        [case(X(*shape)).eager() for shape in [(3, 5), (9,), (2, 3, 2), (0, 2), (203, 211)]],
        out="int32",
        fill=tied,
    ),
]
