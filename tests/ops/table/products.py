"""Matrix products, contractions and convolutions."""

import operator

import numpy as np

import lazulite.core as mx
from lazulite import ops
from ops.dtypes import COMPLEX, EXACT, FLOATS, INEXACT, widened
from ops.inputs import X, sprinkled
from ops.pytorch import COMMON, summing, torch
from ops.rows import Row, case


def product(name, reference, cases, dtypes=INEXACT, ulps=4, **options):
    return Row(name, reference, cases, dtypes, ulps=ulps, scale="terms", **options)


def convolution(
    x, weight, stride=1, padding=0, kernel_dilation=1, input_dilation=1, groups=1, flip=False
):
    """The definition: spread and pad the input, then add up what each tap of the kernel sees."""
    rank = x.ndim - 2
    low, high = padding if np.ndim(padding) == 2 else (padding, padding)
    stride, low, high, dilation, spacing = (
        np.broadcast_to(each, rank) for each in (stride, low, high, kernel_dilation, input_dilation)
    )
    for axis in range(rank):
        x = np.moveaxis(x, axis + 1, 0)
        places = low[axis] + np.arange(len(x)) * spacing[axis]
        spread = np.zeros((places[-1] + 1 + high[axis], *x.shape[1:]))
        inside = (places >= 0) & (places < len(spread))
        spread[places[inside]] = x[inside]
        x = np.moveaxis(spread, 0, axis + 1)
    if flip:
        weight = np.flip(weight, tuple(range(1, rank + 1)))
    taps = weight.shape[1:-1]
    sizes = (x.shape[1:-1] - dilation * (np.array(taps) - 1) - 1) // stride + 1
    result = 0
    for tap in np.ndindex(taps):
        starts = dilation * tap
        seen = x[:, *map(slice, starts, starts + (sizes - 1) * stride + 1, stride)]
        pairs = zip(np.split(seen, groups, -1), np.split(weight[:, *tap], groups), strict=True)
        result = result + np.concatenate([part @ kernel.T for part, kernel in pairs], -1)
    return result


def forward(x, weight, stride=1, padding=0, dilation=1, groups=1):
    return convolution(x, weight, stride, padding, dilation, 1, groups)


def transposed(x, weight, stride=1, padding=0, dilation=1, output_padding=0, groups=1):
    low = np.multiply(dilation, np.array(weight.shape[1:-1]) - 1) - padding
    return convolution(x, weight, 1, (low, low + output_padding), dilation, stride, groups, True)


def imatmul(a, b):
    return operator.imatmul(a[...], b)


def tensordot(a, b, axes=2):
    return np.tensordot(a, b, axes)


# Rows, inner size and columns around the edges of register tiles and cache blocks.
TILES = [(1, 67, 35), (35, 67, 1), (2, 33, 17), (5, 9, 15), (6, 8, 16), (7, 1, 17), (13, 31, 49)]
BLOCKS = [(150, 531, 131), (1, 1031, 517), (517, 1031, 1), (4, 1031, 259), (301, 19, 1043)]
MATMULS = [
    case(X(3, 4), X(4, 5)),
    case(X(4), X(4)),
    case(X(4), X(2, 4, 3)),
    case(X(2, 3, 4), X(4)),
    case(X(2, 3, 4), X(4, 2)),
    case(X(2, 1, 3, 4), X(3, 4, 2)),
    case(X(3, 0), X(0, 2)),
    case(X(0, 3), X(3, 2)),
    case(X(0, 2, 3), X(3, 2)),
    case(X(3, 4), X(4, 2, dtype="int8")),
    case(X(3, 4), X(4, 2, dtype="float32")),
    case(X(9, 17, fill=sprinkled(np.nan, np.inf)), X(17, 19)).on(FLOATS).edge(),
    *(case(X(m, k), X(k, n)).edge() for m, k, n in TILES + BLOCKS),
    case(X(37, 19, 23), X(37, 23, 29)),
    case(X(3, 4), X(5, 2)).raises(),
    case(X(2, 3, 4), X(3, 4, 2)).raises(),
    case(X(), X(3)).raises(),
]


# For the comparison with PyTorch.

SCALED = [(1, 1), (0.5, 0.25), (100.001, 0.001), (1, 0)]


ROWS = [
    product("matmul", np.matmul, MATMULS, refuses=EXACT),
    product("array.__matmul__", np.matmul, MATMULS[:2], call=lambda a, b: a @ b)
    .answers(
        "mm",
        torch.mm,
        [case(X(m, k), X(k, n)) for m, k, n in [(5, 33, 9), (1, 1, 1), (3, 0, 2), (70, 257, 45)]],
    )
    .answers(
        "bmm bmm_out bmm_non_contiguous",
        torch.bmm,
        [case(X(3, 5, 17), X(3, 17, 9)), case(X(4, 30, 130), X(4, 130, 21))],
    )
    .answers("mv", torch.mv, [case(X(9, 33), X(33)), case(X(40, 999), X(999))]),
    product("array.__imatmul__", np.matmul, [case(X(3, 4), X(4, 4))], call=imatmul),
    Row(
        "addmm",
        lambda c, a, b, alpha=1, beta=1: alpha * (a @ b) + beta * c,
        [
            case(X(3, 5), X(3, 4), X(4, 5)),
            case(X(5), X(2, 3, 4), X(4, 5), 0.5, -2.0),
            case(X(), X(4), X(4), beta=0.25),
            case(X(3, 2), X(3, 0), X(0, 2), beta=2.0),
            case(X(4), X(3, 4), X(4, 5)).raises(),
        ],
        INEXACT,
        ulps=3,
        stepwise=True,
        scale="largest",
    )
    .answers(
        "addmm addmm_out",
        lambda c, a, b, alpha, beta: torch.addmm(c, a, b, alpha=alpha, beta=beta),
        [case(X(*c), X(5, 17), X(17, 9), *s) for c in [(5, 9), (9,)] for s in SCALED],
        scale="terms",
    )
    .answers(
        "baddbmm baddbmm_backward",
        lambda c, a, b, alpha, beta: torch.baddbmm(c, a, b, alpha=alpha, beta=beta),
        [case(X(3, 5, 9), X(3, 5, 17), X(3, 17, 9), *s) for s in SCALED],
        scale="terms",
    )
    .answers(
        "addmv addmv_out",
        lambda c, a, v, alpha, beta: torch.addmv(c, a, v, alpha=alpha, beta=beta),
        [case(X(9), X(9, 17), X(17), *s) for s in SCALED],
        scale="terms",
    ),
    product(
        "inner",
        np.inner,
        [case(X(5), X(5)), case(X(2, 5), X(3, 2, 5)), case(X(), X(3)), case(X(2), X(3)).raises()],
    ),
    Row(
        "outer", np.outer, [case(X(3), X(5)), case(X(2, 2), X()), case(X(0), X(2))], ulps=0.5
    ).answers("outer", torch.outer, [case(X(9), X(33))], COMMON),
    Row(
        "kron",
        np.kron,
        [case(X(2, 3), X(3, 2)), case(X(3), X(2, 1, 2)), case(X(3), X(4))],
        ulps=0.5,
    ).answers(
        "kron",
        torch.kron,
        [case(X(*a), X(*b)) for a, b in [((3, 4), (2, 5)), ((9,), (2, 2, 3)), ((2, 3, 2), (9,))]],
        COMMON,
    ),
    product(
        "vecdot",
        np.vecdot,
        [
            case(X(3, 5), X(3, 5)),
            case(X(4, 3), X(4, 1), axis=0),
            case(X(2, 5), X(5)),
            case(X(2), X(3)).raises(),
        ],
        ("int32", "uint64", *INEXACT),
        out=widened,
        ulps=2,
        stepwise=True,
    ).answers("dot_tensor_tensor", torch.dot, [case(X(n), X(n)) for n in (33, 1, 4099)]),
    product(
        "tensordot",
        tensordot,
        [
            case(X(2, 3, 4), X(3, 4, 2)),
            case(X(2, 3), X(3, 2), 1),
            case(X(2), X(3), 0),
            case(X(2, 3, 4), X(4, 5, 2), [[0, -1], [2, 0]]),
            case(X(2, 3), X(2, 3), 1).raises(),
        ],
    ),
    product(
        "einsum",
        np.einsum,
        [
            case("ij,jk->ik", X(3, 4), X(4, 5)),
            case("kj,ji", X(3, 4), X(4, 5)),
            case("bhqd,bhkd->bhqk", X(2, 2, 3, 4), X(2, 2, 5, 4)),
            case("...ij,...j->...i", X(2, 1, 3, 4), X(3, 4)),
            case("ii", X(4, 4)),
            case("iji->ji", X(3, 2, 3)),
            case("ijk->kj", X(2, 3, 4)),
            case("i,j->ij", X(3), X(4)),
            case("ij,ij->i", X(3, 4), X(1, 4)),
            case(",i->i", X(), X(3)),
            case("ab, bc, cd, d -> a", X(2, 3), X(3, 4), X(4, 2), X(2)),
            case("iij,jk,kl->il", X(2, 2, 3), X(3, 4), X(4, 2)),
            case("ij,jk->ik", X(3, 4), X(5, 2)).raises(),
            case("ij->k", X(3, 4)).raises(),
            case("ij->ii", X(3, 3)).raises(),
            case("ij,jk", X(3, 4)).raises(),
            case("ijk", X(3, 4)).raises(),
        ],
        stepwise=True,
    ),
    product(
        "convolve",
        np.convolve,
        [
            *(
                case(X(m), X(n), mode)
                for m, n in [(9, 4), (3, 8), (5, 5)]
                for mode in ("full", "same", "valid")
            ),
            case(X(2, 3), X(3)).raises(),
            case(X(3), X(3), "wide").raises(),
        ],
        FLOATS,
    ),
    product(
        "conv1d",
        forward,
        [
            case(X(2, 9, 3), X(4, 3, 3)),
            case(X(1, 11, 2), X(3, 3, 2), 2, 3, 2),
            case(X(2, 7, 4), X(6, 2, 2), stride=3, groups=2),
            case(X(1, 9, 5), X(5, 4, 1), padding=3, groups=5),
            case(X(0, 5, 2), X(3, 2, 2)),
            case(X(2, 531, 19), X(35, 5, 19), padding=2),
            case(X(1, 5, 2), X(3, 2, 3)).raises(),
            case(X(1, 5, 4), X(3, 2, 2), groups=2).raises(),
            case(X(1, 5, 2), X(3, 2, 2), stride=0).raises(),
            case(X(5, 2), X(3, 2, 2)).raises(),
        ],
        FLOATS,
        refuses=EXACT,
    ),
    product(
        "conv2d",
        forward,
        [
            case(X(2, 5, 6, 2), X(3, 3, 2, 2)),
            case(X(1, 7, 6, 2), X(2, 2, 3, 2), (2, 1), (1, 2), (2, 1)),
            case(X(1, 5, 5, 4), X(6, 3, 3, 2), 2, 1, groups=2),
            case(X(2, 3, 3, 5), X(4, 1, 1, 5)),
            case(X(2, 29, 31, 17), X(35, 3, 3, 17), padding=1),
            case(X(2, 29, 31, 18), X(18, 3, 3, 1), padding=1, groups=18),
        ],
        FLOATS,
    ),
    product(
        "conv3d",
        forward,
        [
            case(X(1, 4, 3, 5, 2), X(3, 2, 2, 3, 2)),
            case(X(2, 5, 4, 5, 1), X(2, 2, 3, 2, 1), (2, 1, 2), (0, 1, 1), (1, 1, 2)),
            case(X(1, 3, 3, 3, 4), X(2, 2, 2, 2, 2), groups=2),
        ],
        FLOATS,
    ),
    product(
        "conv_transpose1d",
        transposed,
        [
            case(X(2, 5, 3), X(4, 3, 3)),
            case(X(1, 5, 2), X(3, 3, 2), 3, 1, 2, 2),
            case(X(1, 6, 2), X(3, 2, 2), 2, 3),
            case(X(1, 4, 4), X(6, 3, 2), 2, groups=2),
        ],
        FLOATS,
    ),
    product(
        "conv_transpose2d",
        transposed,
        [
            case(X(2, 3, 4, 2), X(3, 2, 3, 2)),
            case(X(1, 3, 4, 2), X(2, 3, 2, 2), (2, 3), (1, 0), (1, 2), (1, 2)),
            case(X(2, 17, 19, 9), X(11, 4, 4, 9), 2, 1),
        ],
        FLOATS,
    ),
    product(
        "conv_transpose3d",
        transposed,
        [
            case(X(1, 2, 3, 2, 2), X(3, 2, 2, 2, 2)),
            case(X(1, 3, 2, 3, 1), X(2, 2, 3, 2, 1), 2, (0, 1, 0), 1, (1, 0, 1)),
        ],
        FLOATS,
    ),
    product(
        "conv_general",
        convolution,
        [
            case(X(2, 6, 2), X(3, 3, 2), flip=True),
            case(X(1, 5, 2), X(3, 2, 2), 2, ([0], [3]), 2, 3),
            case(X(1, 4, 5, 4), X(2, 2, 3, 2), (1, 2), ([1, 0], [0, 2]), (2, 1), (2, 1), 2, True),
            case(X(1, 9, 2), X(2, 2, 2), padding=([-1], [-2])),
            case(X(1, 5, 2), X(3, 2, 2), stride=(1, 1)).raises(),
        ],
        FLOATS,
    ),
    summing(
        "vdot",
        ops.vdot,
        torch.vdot,
        [*(case(X(n), X(n)) for n in (33, 1, 4099)), case(X(2), X(3)).raises()],
        FLOATS + COMPLEX,
    ),
    summing(
        "addr",
        lambda c, u, v, alpha, beta: mx.addmm(c, u[:, None], v[None], alpha, beta),
        lambda c, u, v, alpha, beta: torch.addr(c, u, v, alpha=alpha, beta=beta),
        [case(X(9, 17), X(9), X(17), *s) for s in SCALED],
    ),
]
