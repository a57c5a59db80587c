"""Arrays made from shapes and numbers."""

import numpy as np

from ops.dtypes import FLOATS, INTEGERS, NUMBERS, REAL
from ops.inputs import Type, X
from ops.rows import Row, case


def untyped(function):
    """The reference works in double precision, whatever dtype is asked for."""
    return lambda *args, dtype=None, **kwargs: function(*args, **kwargs)


def typed(*args, **kwargs):
    return case(*args, dtype=Type(), **kwargs)


def default(dtype, *args, **kwargs):
    return case(*args, **kwargs).on(dtype)


def eye(n, m=None, k=0):
    return np.eye(n, m, k)


def tri(n, m=None, k=0):
    return np.tri(n, m, k)


FILLED = [
    *(typed(shape) for shape in [(3, 13), (), (0, 2), 5, [2, 3]]),
    default("float32", (389, 401)),
    case((2, -1)).raises(),
]
LIKE = [case(X(3, 13)), case(X()), case(X(0, 2)), case(X(4), dtype=Type("int8")).gives("int8")]
BANDS = [
    typed(4),
    typed(3, 5),
    typed(5, 3, -1),
    typed(3, 4, k=2),
    typed(3, 3, 7),
    default("float32", 70),
]
WINDOWS = [default("float32", size) for size in (8, 1, 2, 9, 257, 0)]

ROWS = [
    Row("zeros", untyped(np.zeros), FILLED, aliases=("empty",)),
    Row("ones", untyped(np.ones), FILLED),
    Row("zeros_like", untyped(np.zeros_like), LIKE, aliases=("empty_like",)),
    Row("ones_like", untyped(np.ones_like), LIKE),
    Row(
        "full",
        untyped(np.full),
        [
            case((3, 5), X(5)),
            case((2, 3), X()),
            typed((3, 13), 1),
            typed((), 0.1).on(FLOATS),
            default("int32", 4, 7),
            default("float32", (0, 2), -np.inf),
            default("bool_", 3, True),
            case((2, 3), X(2)).raises(),
        ],
    ),
    Row(
        "full_like",
        untyped(np.full_like),
        [case(X(3, 5), X(5)), case(X(3, 5), 1), case(X(3), 0.1).on(FLOATS)],
    ),
    Row("eye", untyped(eye), [*BANDS, case(-1).raises()]),
    Row("identity", untyped(np.identity), [typed(4), typed(1), default("float32", 9)]),
    Row("tri", untyped(tri), BANDS),
    Row(
        "arange",
        untyped(np.arange),
        [
            typed(37),
            typed(3, 100, 7),
            typed(9, 2, -2),
            typed(5, 2),
            typed(0.25, 9, 0.5).on(FLOATS),
            typed(0, 1, 0.1).on(FLOATS),
            typed(5000).on(FLOATS),
            typed(2**53 + 1, 2**53 + 5).on("int64", "uint64"),
            default("int32", -3, 4),
            default("int32", 150_001),
            default("float32", 0.0, 3000, 0.1),
            case(0, np.inf).raises(),
            case(0, 1, np.nan).raises(),
        ],
        INTEGERS + FLOATS,
        refuses=("bool_",),
        ulps=1,
    ),
    Row(
        "linspace",
        untyped(np.linspace),
        [
            typed(0, 8, 5),
            typed(0.1, -7.3, 33).on(FLOATS),
            typed(1, 2, 7, endpoint=False).on(FLOATS),
            typed(3, 9, 1).on(NUMBERS),
            typed(3, 9, 0),
            default("float32", -1, 1),
            case(0, 1, -1).raises(),
        ],
        REAL,
        ulps=2,
        scale="largest",
    ),
    *(
        Row(name, getattr(np, name), WINDOWS, ulps=4, scale="largest")
        for name in ("bartlett", "blackman", "hamming", "hanning")
    ),
]
