"""Views, and ops that move values without changing them."""

import numpy as np

import lazulite.core as mx
from lazulite import ops
from ops.dtypes import ALL, REAL
from ops.inputs import Given, Type, X, special
from ops.pytorch import COMMON, F, exact, torch
from ops.rows import BadIndex, Row, case
from ops.table.unary import RANK_9


def numpy(name, *cases, **options):
    """An op that NumPy has under the same name."""
    return Row(name, getattr(np, name), cases, **options)


def flatten(a, start_axis=0, end_axis=-1):
    if a.ndim == 0:
        return a.reshape(1)
    start, stop = start_axis % a.ndim, end_axis % a.ndim + 1
    return a.reshape(*a.shape[:start], np.prod(a.shape[start:stop]), *a.shape[stop:])


def unflatten(a, axis, shape):
    axis %= a.ndim
    return a.reshape(*a.shape[:axis], *shape, *a.shape[axis + 1 :])


def as_strided(a, shape=None, strides=None, offset=0):
    shape = a.shape if shape is None else shape
    if strides is None:
        strides = [np.prod(shape[axis + 1 :], dtype=int) for axis in range(len(shape))]
    return a.ravel()[offset + np.tensordot(strides, np.indices(shape), 1)]


def pad(a, pad_width, mode="constant", constant_values=0):
    options = {"constant_values": constant_values} if mode == "constant" else {}
    return np.pad(a, pad_width, mode, **options)


def bytes_as(source):
    def reference(a, dtype):
        stored = np.array(a, "float32" if source == "bfloat16" else source, order="C")
        if source == "bfloat16":
            stored = (stored.view(np.uint32) >> 16).astype(np.uint16)
        return stored.view(dtype)

    return reference


UNCHANGED = [case(X(3, 13)), case(X()), case(X(0, 2)), case(X(64, fill=special)).on(REAL).edge()]
RANKS = [case(X(2, 3)), case(X()), case(X(3)), case(X(2, 1, 3, 2)), case(X(), X(4))]
TRIANGLES = [
    case(X(4, 4)),
    case(X(3, 5), 1),
    case(X(2, 5, 3), k=-2),
    case(X(3, 3), 9),
    case(X(8, 8, fill=special)).on(REAL).edge(),
    case(X(3)).raises(),
]


# For the comparison with PyTorch.

OFFSETS = (0, 2, -1)
MATRICES = [case(X(*shape), k) for shape in [(6, 9), (2, 5, 3)] for k in (0, 2, -1, 40)]


def parts(*shapes):
    return [X(*shape) for shape in shapes]


def pad_in_pytorch(x, widths, mode="constant", value=None):
    """PyTorch lists the last axis first, and all but constant padding leave two axes in front."""
    theirs = {"edge": "replicate", "wrap": "circular"}.get(mode, mode)
    padded = widths if mode == "constant" else widths[2:]
    return F.pad(x, [n for pair in reversed(padded) for n in pair], theirs, value)


def padded(mode, *sizes_and_widths):
    """Cases with a batch and channels in front, from each spatial axis's (size, before, after)."""
    return [
        case(X(2, 3, *(size for size, *_ in axes)), [(0, 0)] * 2 + [a[1:] for a in axes], mode)
        for axes in sizes_and_widths
    ]


LINES = [[(9, 2, 3)], [(5, 0, 4)], [(2, 1, 1)]]
PLANES = [[(5, 1, 2), (6, 3, 0)], [(4, 3, 3), (3, 2, 2)], [(3, 0, 0), (4, 0, 0)]]


ROWS = [
    Row(
        "contiguous",
        lambda a, allow_col_major=False: a,
        [
            *UNCHANGED,
            case(X(3, 4), allow_col_major=True),
            *(case(X(*shape)) for shape in [(67, 65), (17, 9, 31), RANK_9, (389, 401)]),
        ],
    ).answers("contiguous", torch.Tensor.contiguous, [*UNCHANGED, case(X(2, 3, 4, 5))], COMMON),
    Row("stop_gradient", lambda a: a, UNCHANGED, differentiable=False),
    Row(
        "depends",
        lambda inputs, dependencies: inputs,
        [case([X(3), X(2, 2)], [X(4)]), case(X(3), X())],
    ),
    numpy(
        "reshape",
        case(X(3, 4), (2, 6)),
        case(X(2, 3, 4), (4, -1)),
        case(X(2, 3, 4), (2, 3, 2, 2)),
        case(X(), (1, 1)),
        case(X(1, 1), ()),
        case(X(0, 3), (3, 0, 5)),
        case(X(*RANK_9), (-1, 4)),
        case(X(6), (4, 2)).raises(),
        case(X(6), (-1, -1)).raises(),
        case(X(6), (-1, 4)).raises(),
        case(X(0), (-1, 0)).raises(),
    ),
    Row(
        "flatten",
        flatten,
        [
            case(X(2, 3, 4)),
            case(X(2, 3, 4), 1),
            case(X(2, 3, 4), 0, -2),
            case(X()),
            case(X(2, 0, 3), 1),
            case(X(2, 3, 4), 2, 1).raises(),
        ],
    ),
    Row(
        "unflatten",
        unflatten,
        [
            case(X(2, 6), 1, (2, 3)),
            case(X(6, 2), -2, (-1, 2)),
            case(X(6), 0, (4, 2)).raises(),
            case(X(6), 1, (3, 2)).raises(BadIndex),
        ],
    ),
    numpy(
        "squeeze",
        case(X(1, 3, 1)),
        case(X(1, 3, 1), -1),
        case(X(1, 3, 1, 1), (0, 2)),
        case(X()),
        case(X(1, 3), 1).raises(),
        case(X(1, 3), 2).raises(BadIndex),
    ),
    numpy(
        "expand_dims",
        case(X(2, 3), 1),
        case(X(2, 3), -1),
        case(X(2, 3), (3, 0)),
        case(X(), 0),
        case(X(2), 2).raises(BadIndex),
        case(X(2), (0, 0)).raises(),
    ),
    numpy("atleast_1d", *RANKS),
    numpy("atleast_2d", *RANKS),
    numpy("atleast_3d", *RANKS),
    numpy(
        "transpose",
        case(X(2, 3, 4)),
        case(X(2, 3, 4), (1, -1, 0)),
        case(X()),
        case(X(*RANK_9), (8, 0, 7, 1, 6, 2, 5, 3, 4)),
        case(X(2, 3), (0, 0)).raises(),
        case(X(2, 3), (0,)).raises(),
        case(X(2, 3), (0, 2)).raises(BadIndex),
        aliases=("permute_dims",),
    ),
    numpy("matrix_transpose", case(X(2, 3, 4)), case(X(2, 3)), case(X(3)).raises()),
    Row("array.T", np.transpose, [case(X(2, 3, 4)), case(X())], call=lambda x: x.T).answers(
        "t_copy t_copy_out", torch.t_copy, [case(X(3, 9)), case(X(9)), case(X())]
    ),
    Row("array.mT", np.matrix_transpose, [case(X(2, 3, 4))], call=lambda a: a.mT),
    numpy(
        "swapaxes",
        case(X(2, 3, 4), 0, -1),
        case(X(2, 3), 1, 1),
        case(X(2, 3), 0, 2).raises(BadIndex),
    ),
    numpy(
        "moveaxis",
        case(X(2, 3, 4), 0, -1),
        case(X(2, 3, 4), 2, 0),
        case(X(2, 3), 0, 2).raises(BadIndex),
    ),
    numpy(
        "broadcast_to",
        case(X(3, 1), (2, 3, 4)),
        case(X(), (5,)),
        case(X(1), (0,)),
        case(X(3), (3,)),
        case(X(3), (2,)).raises(),
        case(X(2, 3), (3,)).raises(),
    ),
    numpy("broadcast_arrays", case(X(3, 1), X(4), X()), case(X(2), X(3)).raises()),
    numpy(
        "flip",
        case(X(3, 4)),
        case(X(3, 4), -1),
        case(X(2, 3, 4), (0, 2)),
        case(X()),
        case(X(0, 2)),
        case(X(3), 1).raises(BadIndex),
    ).answers(
        "flip_general flip_with_non_dense_input",
        torch.flip,
        [case(X(3, 4, 5), axes) for axes in [(0,), (-1, 1), (0, 1, 2)]],
        COMMON,
    ),
    numpy(
        "roll",
        case(X(3, 4), 5),
        case(X(3, 4), -1, 1),
        case(X(3, 4), (1, 9), (0, -1)),
        case(X(3, 4), 1, (0, 1)),
        case(X(0, 2), 1, 0),
        case(X(3), 1, 1).raises(BadIndex),
    ),
    numpy(
        "concatenate",
        case([X(2, 3), X(4, 3)]),
        case([X(2, 3), X(2, 0), X(2, 9), X(2, 1)], -1),
        case([X(2, 3), X(4)], None),
        case([X(3)]),
        case([X(3), X(2, dtype="int8"), X(2, dtype="float16")]),
        case([X(389, 201), X(389, 199)], 1),
        case([X(2, 3), X(2, 4)]).raises(),
        case([X(2, 3), X(3)]).raises(),
        case([X(2), X(2)], 1).raises(BadIndex),
        case([]).raises(),
        aliases=("concat",),
    ).answers(
        "cat cat_empty_tensor",
        torch.cat,
        [
            case(parts((2, 9), (5, 9), (1, 9)), 0),
            case(parts((3, 4, 2), (3, 4, 5)), -1),
            case(parts((3, 0), (3, 4), (3, 0)), 1),
            case(parts((0, 3), (0, 3)), 0),
        ],
        COMMON,
    ),
    numpy(
        "stack",
        case([X(2, 3), X(2, 3)]),
        case([X(2, 3), X(2, 3), X(2, 3)], -1),
        case([X(), X()]),
        case([X(2), X(3)]).raises(),
        case([X(2), X(2)], 2).raises(BadIndex),
        case([]).raises(),
    ).answers(
        "stack",
        torch.stack,
        [case(parts((3, 5), (3, 5), (3, 5)), axis) for axis in (0, 1, -1)],
        COMMON,
    ),
    Row(
        "unstack",
        lambda a, axis=0: list(np.moveaxis(a, axis, 0)),
        [case(X(3, 4)), case(X(2, 3, 2), axis=-2), case(X(3), axis=1).raises(BadIndex)],
    ),
    Row("array.__iter__", list, [case(X(3, 4)), case(X(2))], call=lambda a: list(a)),
    numpy(
        "split",
        case(X(6, 2), 3),
        case(X(2, 7), [2, 3], -1),
        case(X(5), [0, 2, 9]),
        case(X(5), [-2]),
        case(X(5), 2).raises(),
        case(X(4), 2, 1).raises(BadIndex),
    ),
    numpy(
        "repeat",
        case(X(2, 3), 2),
        case(X(2, 3), 3, 0),
        case(X(2, 3), 2, -1),
        case(X(2, 3), 0, 1),
        case(X(3), -1).raises(),
        case(X(3), 2, 1).raises(BadIndex),
    ).answers(
        "repeat_interleave_self_int repeat_interleave_self_int_non_contiguous",
        torch.repeat_interleave,
        [case(X(3, 5), count, axis) for count, axis in [(2, 0), (7, -1), (3, None), (0, 1)]],
        COMMON,
    ),
    numpy(
        "tile",
        case(X(2, 3), 2),
        case(X(2, 3), (2, 1, 2)),
        case(X(2, 1, 3), (2, 2)),
        case(X(), 3),
        case(X(3), 0),
    )
    .answers(
        "tile",
        torch.tile,
        [case(X(3, 5), reps) for reps in [(2,), (2, 3), (2, 1, 2), (0, 2)]],
        COMMON,
    )
    .answers("repeat", torch.Tensor.repeat, [case(X(3, 5), r) for r in [(2, 3), (2, 1, 2)]]),
    Row(
        "pad",
        pad,
        [
            case(X(3, 4), 1),
            case(X(3, 4), (2, 0), constant_values=1),
            case(X(2, 3), [(0, 1), (2, 3)], constant_values=X()),
            case(X(0, 2), 1),
            *(
                case(X(3, 4), widths, mode)
                for mode in ("edge", "reflect", "symmetric")
                for widths in ([(1, 2), (0, 3)], (7, 5))
            ),
            case(X(3), -1).raises(),
            case(X(3), 1, "circular").raises(),
        ],
    )
    .answers("reflection_pad1d reflection_pad1d_out", pad_in_pytorch, padded("reflect", *LINES))
    .answers(
        "reflection_pad2d reflection_pad2d_list_padding reflection_pad2d_empty_padding "
        "reflection_pad2d_3d_input",
        lambda x, widths, mode: F.pad(x, [*widths[-1], *widths[-2]], mode),
        [*padded("reflect", *PLANES), case(X(3, 4, 5), [(0, 0), (1, 2), (2, 1)], "reflect")],
    )
    .answers("replication_pad1d replication_pad1d_out", pad_in_pytorch, padded("edge", *LINES))
    .answers(
        "replication_pad3d",
        pad_in_pytorch,
        padded("edge", [(3, 1, 2), (4, 0, 1), (2, 2, 2)], [(1, 1, 1)] * 3),
    ),
    numpy(
        "meshgrid",
        case(X(2), X(3)),
        case(X(2), X(3), X(4), indexing="ij"),
        case(X(2), X(3), X(4), sparse=True),
        case(X(3)),
        case(X(2), X(3), indexing="yx").raises(),
    ),
    numpy("tril", *TRIANGLES).answers("tril", torch.tril, MATRICES, COMMON),
    numpy("triu", *TRIANGLES).answers(
        "triu triu_ triu_noncontiguous triu_inplace_noncontiguous", torch.triu, MATRICES, COMMON
    ),
    numpy(
        "diag",
        case(X(4)),
        case(X(3), -2),
        case(X(3, 5)),
        case(X(3, 5), k=3),
        case(X(2, 2, 2)).raises(),
    ).answers(
        "diag",
        torch.diag,
        [case(X(*shape), k) for shape in [(9,), (6, 9)] for k in OFFSETS],
        COMMON,
        call=lambda x, k: mx.diag(x, k=k),
    ),
    numpy(
        "diagonal",
        case(X(4, 4)),
        case(X(3, 5), -1),
        case(X(3, 2, 4), 1, 2, 0),
        case(X(3, 3), 5),
        case(X(3, 3), 0, 1, 1).raises(),
        case(X(3, 3), 0, 0, 2).raises(BadIndex),
    ).answers(
        "diagonal_backward",
        torch.diagonal,
        [case(X(4, 5, 6), k, *axes) for k in OFFSETS for axes in [(0, 1), (2, 0)]],
    ),
    Row(
        "as_strided",
        as_strided,
        [
            case(X(3, 4), (5, 3), (2, 1)),
            case(X(12), (2, 3), (0, -2), 7),
            case(X(12), (2, 5), offset=1),
            case(X(3, 4)),
            case(X(12), (5, 3), (3, 1)).raises(),
            case(X(12), (3,), (-1,)).raises(),
        ],
    ),
    *(
        Row(
            "view",
            bytes_as(source),
            [case(X(3, 8), Type(to)).gives(to) for to in ("uint8", "int16", "uint32", "int64")],
            (source,),
        )
        for source in ALL
    ),
    Row(
        "view",
        bytes_as("int32"),
        [
            case(X(3, 2), Type("float32")).gives("float32"),
            case(X(2, 3), Type("int64")).raises(),
            case(X(), Type("int8")).raises(),
        ],
        ("int32",),
    ),
    exact(
        "hstack exception_hstack",
        ops.hstack,
        torch.hstack,
        [
            case(parts((3, 5), (3, 2))),
            case(parts((9,), (), (3,))),
            case(parts((2, 3, 4), (2, 1, 4))),
            case(parts((3, 5), (4, 5))).raises(),
            case(parts((3,), (3, 1))).raises(),
            case([]).raises(),
        ],
        COMMON,
    ),
    exact(
        "vstack",
        ops.vstack,
        torch.vstack,
        [case(parts((3, 9), (9,))), case(parts((), ())), case(parts((2, 3, 4), (1, 3, 4)))],
        COMMON,
    ),
    exact(
        "repeat_interleave_self_tensor",
        ops.repeat,
        lambda x, repeats, axis, size=None: x.repeat_interleave(repeats, axis, output_size=size),
        [
            case(X(4, 5), Given([2, 0, 3, 1]), 0, size=6),
            case(X(3, 4), Given([0, 5, 1, 0]), -1).eager(),
            case(X(3, 4), Given([2]), None).eager(),
            case(X(2), Given([1, -1]), 0).raises(),
            case(X(2), Given([1, 1, 1]), 0).raises(),
            case(X(2), Given([1, 1]), 0, size=3).raises(BadIndex),
        ],
        COMMON,
    ),
    exact(
        "repeat_interleave_tensor",
        lambda repeats: ops.repeat(mx.arange(len(repeats)), repeats),
        torch.repeat_interleave,
        [case(Given(repeats)).eager() for repeats in ([2, 0, 3, 1], [0, 0], [9])],
        ("int32",),
    ),
    exact(
        "diag_embed",
        ops.diag_embed,
        torch.diag_embed,
        [
            *(case(X(2, 3, 4), k, *axes) for k in OFFSETS for axes in [(), (0, 2), (3, 1)]),
            case(X(0), 2),
            case(X(3), 0, 1, -1).raises(),
        ],
        COMMON,
    ),
    exact(
        "unfold_backward",
        ops.sliding_window_view,
        lambda x, size, axis, step: x.unfold(axis, size, step),
        [
            *(case(X(4, 9, 3), size, 1, step) for size, step in [(3, 1), (4, 2), (2, 3), (9, 1)]),
            case(X(3), 4, 0, 1).raises(),
        ],
    ),
    exact(
        "pad",
        ops.pad,
        pad_in_pytorch,
        [
            case(X(4, 5), [(1, 2), (3, 0)], "constant", 2.5),
            case(X(4, 5, 6), [(0, 0), (-1, 2), (-2, -1)]),
            *padded("wrap", *LINES, *PLANES),
            *padded("edge", [(9, -2, 3)]),
            case(X(4), [(-3, -2)]).raises(),
            case(X(4, 4), [(1, 1)]).raises(),
        ],
    ),
]
