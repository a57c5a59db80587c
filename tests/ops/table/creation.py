"""Arrays made from shapes and numbers."""

import numpy as np

import lazulite.core as mx
from lazulite import ops
from ops.dtypes import BOOL, FLOATS, INTEGERS, NUMBERS, REAL
from ops.inputs import Type, X
from ops.pytorch import COMMON, entry, torch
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


# For the comparison with PyTorch.


def dtype_last(function):
    return lambda *args: function(*args[:-1], dtype=args[-1])


EVERY = COMMON + BOOL


ROWS = [
    Row("zeros", untyped(np.zeros), FILLED, aliases=("empty",)).answers(
        "zeros", torch.zeros, FILLED[:3], EVERY
    ),
    Row("ones", untyped(np.ones), FILLED).answers("ones", torch.ones, FILLED[:3], EVERY),
    Row("zeros_like", untyped(np.zeros_like), LIKE, aliases=("empty_like",)).answers(
        "zeros_like", torch.zeros_like, LIKE[:3], EVERY
    ),
    Row("ones_like", untyped(np.ones_like), LIKE).answers(
        "ones_like", torch.ones_like, LIKE[:3], EVERY
    ),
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
    ).answers(
        "full", dtype_last(torch.full), [case((3, 5), v, Type()) for v in (3, 2.6, 0)], EVERY
    ),
    Row(
        "full_like",
        untyped(np.full_like),
        [case(X(3, 5), X(5)), case(X(3, 5), 1), case(X(3), 0.1).on(FLOATS)],
    ).answers(
        "full_like",
        torch.full_like,
        [case(X(3, 5), 3), case(X(), 0), *(case(X(4), v).on(FLOATS) for v in (np.pi, -np.inf))],
        EVERY,
    ),
    Row("eye", untyped(eye), [*BANDS, case(-1).raises()]).answers(
        "eye",
        dtype_last(torch.eye),
        [case(n, m, Type()) for n, m in [(5, 5), (3, 7), (7, 3), (0, 2)]],
        EVERY,
        call=lambda n, m, dtype: mx.eye(n, m, dtype=dtype),
    ),
    Row("identity", untyped(np.identity), [typed(4), typed(1), default("float32", 9)]),
    Row("tri", untyped(tri), BANDS),
    # The list has two checks of this name: one among the constructors, one among the special ops.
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
    ).answers(
        "arange arange arange_start",
        dtype_last(torch.arange),
        [
            *(case(*each, Type()) for each in [(0, 99, 1), (3, 1000, 7), (20, -20, -3), (2, 2, 1)]),
            case(-1, 2.05, 0.1, Type()).on(FLOATS),
        ],
        COMMON,
        scale="largest",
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
    ).answers(
        "linspace",
        dtype_last(torch.linspace),
        [case(*each, Type()) for each in [(0, 1, 11), (-3, 256, 999), (8, 2, 4), (2, 5, 1)]],
        call=lambda start, stop, num, dtype: mx.linspace(start, stop, num, dtype=dtype),
    ),
    *(
        Row(name, getattr(np, name), WINDOWS, ulps=4, scale="largest")
        for name in ("bartlett", "blackman", "hamming", "hanning")
    ),
    entry(
        "logspace",
        ops.logspace,
        dtype_last(torch.logspace),
        [
            *(case(*each, Type()) for each in [(0, 3, 7, 10), (-4, 12, 99, 2), (2, 5, 1, 1.2)]),
            case(0, 1, -1, 10, Type()).raises(),
        ],
    ),
]
