"""Reading and writing by index."""

import operator

import numpy as np

import lazulite.core as mx
from lazulite import ops
from ops.dtypes import BOOL, INEXACT, INTEGERS, NUMBERS, REAL
from ops.inputs import Given, Index, Input, Mask, Place, X, nonzero, sprinkled, tied, whole_axes
from ops.pytorch import COMMON, F, entry, exact, summing, torch
from ops.rows import BadIndex, Row, case
from ops.table.unary import RANK_9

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


def setitem(a, index, value):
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

    def call(a, index, value):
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


# For the comparison with PyTorch.


def Once(size, *shape, axis=-1):
    """Indices that do not repeat along `axis`, since PyTorch leaves open which write stays."""

    @whole_axes(len(shape))
    def fill(rng, shape, dtype):
        lines = rng.random([size if i == axis % len(shape) else n for i, n in enumerate(shape)])
        return lines.argsort(axis).take(np.arange(shape[axis]), axis)

    return Input(shape, "int32", fill, operand=False)


def write(x, index, values):
    x[index] = values
    return x


def written(x, index, values):
    return write(x.clone(), index, values)


def accumulated(x, index, values):
    places = torch.arange(x.numel()).reshape(x.shape)[index]
    flat = x.flatten().index_add(0, places.flatten(), values.expand(places.shape).flatten())
    return flat.reshape(x.shape)


def scattering(reduce):
    def scatter(x, indices, values, axis):
        corner = values[tuple(map(slice, indices.shape))]
        return x.scatter_reduce(axis, indices, corner, reduce)

    return scatter


def scatters(indices):
    return [
        case(X(6, 9), indices(9, 6, 5, axis=1), X(6, 5), 1),
        case(X(6, 4, 5), indices(6, 3, 2, 4, axis=0), X(4, 4, 5), 0),
        case(X(4, 5), indices(5, 0, 2, axis=-1), X(4, 5), -1),
        case(X(4, 5), Given([[5]]), X(1, 1), 1).raises(BadIndex),
        case(X(4, 5), Place(5, 5, 2), X(5, 2), 1).raises(),
        case(X(4, 5), Place(5, 4, 2), X(4, 1), 1).raises(),
    ]


def repeated(size, *shape, axis):
    return Place(size, *shape)


def embedding(weight, indices, padding_index=None, scale_grad_by_freq=False):
    return F.embedding(indices, weight, padding_index, scale_grad_by_freq=scale_grad_by_freq)


SLICES = [at[:, 1:7], at[::2], at[..., 1:-1:3], at[2:99, :, 3:3], at[-3:, 2::4]]
SELECTS = [at[2], at[:, -1], at[..., 0]]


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
        call=lambda x, index: x[index],
    )
    .answers(
        "index index_with_none_basic_indexing index_with_none_and_tensor index_empty_tensor "
        "index_1d_special_case index_error_too_many_indices",
        operator.getitem,
        [
            case(X(6, 9), (Index(6, 11), Index(9, 11))),
            case(X(6, 4, 5), (Index(6, 3, 1), Index(4, 2))),
            case(X(6, 4, 5), at[:, Index(4, 7)]),
            case(X(6, 4, 5), at[Index(6, 3), :, Index(5, 3)]),
            case(X(6, 4, 5), (None, Index(6, 3), None)),
            case(X(6, 9), at[None, :, None]),
            case(X(33), Index(33, 20)),
            case(X(6, 9), Index(6, 0)),
            case(X(6), (Index(6, 2), Index(6, 2))).raises(),
            case(X(6), Given([6])).raises(BadIndex),
        ],
        COMMON,
    )
    .answers(
        "masked_select index_boolean_mask",
        operator.getitem,
        [case(X(6, 9), Mask(6, 9)).eager(), case(X(9, 2, 5), Mask(9)).eager()],
        COMMON,
        call=lambda x, mask: x[mask],
    )
    .answers(
        "slice_backward select_backward select_backward_non_contiguous "
        "select_backward_small_and_edge",
        operator.getitem,
        [
            *(case(X(6, 9, 5), index) for index in SLICES + SELECTS),
            case(X(1), 0),
            case(X(1, 1), -1),
        ],
    ),
    # The broadcast layout is the one whose elements overlap.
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
    )
    .answers(
        "index_put_acc_false index_put__acc_false index_put_mixed_none_and_tensor",
        written,
        [
            case(X(9, 5), Once(9, 4), X(4, 5)),
            case(X(6, 9), (Once(6, 4), Index(9, 4)), X(4)),
            case(X(3, 9, 5), at[:, Once(9, 4)], X(4, 5)),
            case(X(6, 4, 5), at[Once(6, 3), :, Index(5, 3)], X(3, 4)),
            case(X(6, 9), Mask(6, 9), X()),
        ],
        COMMON,
        call=write,
    )
    .answers(
        "slice_scatter slice_scatter_with_self_overlapping_input select_scatter "
        "select_scatter_with_self_overlapping_input",
        written,
        [
            case(X(6, 9, 5), index, X(*np.empty((6, 9, 5))[index].shape))
            for index in SLICES + SELECTS
        ],
        call=write,
    ),
    update("add", np.add, [LARGE_WRITE], dtypes=NUMBERS, **ROUNDED).answers(
        "index_put_acc_true index_put__acc_true",
        accumulated,
        [
            case(X(6, 5), Index(6, 9), X(9, 5)),
            case(X(6, 9), (Index(6, 30), Index(9, 30)), X(30)),
            case(X(3, 4, 5), at[:, Index(4, 6)], X(6, 5)),
        ],
        COMMON,
        scale="terms",
        call=lambda x, index, values: x.at[index].add(values),
    ),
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
    ).answers(
        "index_select",
        lambda x, indices, axis: torch.index_select(x, axis, indices),
        [case(X(6, 4, 5), Place(4, 7), axis) for axis in (0, 1, -1)],
        COMMON,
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
    ).answers(
        "nonzero",
        torch.nonzero,
        [case(X(*shape)).eager() for shape in [(5, 33), (1,), (2, 3, 4)]],
        COMMON + BOOL,
        call=lambda x: mx.stack(mx.nonzero(x), -1),
    ),
    exact(
        "gather",
        ops.gather,
        lambda x, indices, axis: torch.gather(x, axis, indices),
        [
            case(X(6, 9), Place(9, 6, 12), 1),
            case(X(6, 4, 5), Place(6, 8, 1, 3), 0),
            case(X(4, 5), Place(5, 5, 2), 1).raises(),
            case(X(4, 5), X(4, 5), 1).raises(),
        ],
        COMMON,
    ),
    exact(
        "embedding embedding_backward embedding_dense_backward",
        ops.embedding,
        embedding,
        [
            case(X(11, 8), Place(11, 3, 9)),
            case(X(11, 8), Place(11, 30), 2),
            case(X(5, 8), Place(5, 30), -1, scale_grad_by_freq=True),
            case(X(9, 8), Place(9, 4000)),
            case(X(5, 8), Given([-1])).raises(BadIndex),
            case(X(5, 8), Given([1]), 5).raises(BadIndex),
        ],
    ),
    exact(
        "one_hot",
        ops.one_hot,
        F.one_hot,
        [case(Place(7, 3, 9), 7), case(Place(2, 0), 2)]
        + [case(Given([bad]), 3).raises(BadIndex) for bad in (3, -1)],
        ("int32",),
    ),
    exact(
        "scatter_src inplace_scatter_src",
        ops.scatter,
        lambda x, indices, values, axis: x.scatter(
            axis, indices, values if isinstance(values, int) else values[*map(slice, indices.shape)]
        ),
        [*scatters(Once), case(X(6, 9), Place(9, 6, 5), 7, 1)],
        COMMON,
    ),
    summing(
        "scatter_add scatter_add_ inplace_scatter_add",
        lambda x, indices, values, axis: ops.scatter(x, indices, values, axis, "add"),
        scattering("sum"),
        [*scatters(repeated), case(X(3, 4), Place(4, 3, 2000), X(3, 2000), 1)],
        COMMON,
    ),
    entry(
        "scatter_mul inplace_scatter_mul",
        lambda x, indices, values, axis: ops.scatter(x, indices, values, axis, "multiply"),
        scattering("prod"),
        scatters(repeated),
        COMMON,
    ),
    exact(
        "scatter_max",
        lambda x, indices, values, axis: ops.scatter(x, indices, values, axis, "maximum"),
        scattering("amax"),
        scatters(repeated),
        COMMON,
        listed=False,
    ),
    summing(
        "index_add index_add_",
        ops.index_add,
        lambda x, indices, values, axis, alpha: x.index_add(axis, indices, values, alpha=alpha),
        [
            case(X(6, 9), Place(6, 11), X(11, 9), 0, 1),
            case(X(2, 4, 5), Place(4, 7), X(2, 7, 5), -2, 2),
            case(X(3, 4), Place(3, 2000), X(2000, 4), 0, 1),
            case(X(6, 9), Place(6, 2), X(3, 9), 0, 1).raises(),
        ],
        COMMON,
    ),
    exact(
        "masked_scatter masked_scatter_",
        ops.masked_scatter,
        torch.masked_scatter,
        [
            case(X(6, 9), Mask(6, 9), X(60)),
            case(X(6, 9), Mask(9), X(6, 9)),
            case(X(2), Given([False, False], "bool_"), X(0)),
            case(X(2), Given([True, True], "bool_"), X(1)).raises(BadIndex),
            case(X(2), X(2), X(2)).raises(),
        ],
        COMMON,
    ),
]
