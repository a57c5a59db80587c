"""What model servers fuse: fp8 blocks, routing to experts, penalties, and RWKV's steps."""

import numpy as np

from lazulite import ops
from ops.inputs import Given, Index, Input, Mask, Type, X, between, tied
from ops.pytorch import F, entry, exact, normwise, summing, torch
from ops.rows import BadIndex, case


def tiles(x, block):
    """The slices of each block of a matrix, by rows of blocks."""
    rows, columns = (1, block) if isinstance(block, int) else block
    return [
        [np.s_[i : i + rows, j : j + columns] for j in range(0, x.shape[1], columns)]
        for i in range(0, x.shape[0], rows)
    ]


def spread(scales, x, block):
    result = torch.zeros(x.shape)
    for i, row in enumerate(tiles(x, block)):
        for j, tile in enumerate(row):
            result[tile] = scales[i, j]
    return result


def quantize(x, block, power_of_two=False):
    from torch import float8_e4m3fn, uint8

    x = x.float().double()
    ranges = torch.tensor([[x[tile].abs().max() for tile in row] for row in tiles(x, block)])
    scales = (ranges.clamp(min=np.float32(1e-10)) / 448).float().double()
    if power_of_two:
        scales = 2 ** scales.log2().ceil()
    return (x / spread(scales, x, block)).float().to(float8_e4m3fn).view(uint8), scales


def dequantize(codes, scales, block, _=None):
    from torch import float8_e4m3fn

    return codes.byte().view(float8_e4m3fn).double() * spread(scales, codes, block)


def fp8_matmul(x, x_scales, w, w_scales, block, _):
    return dequantize(x, x_scales, block[1]) @ dequantize(w, w_scales, block).T


def Codes(*shape):
    numbers = [code for code in range(256) if code % 128 != 127]
    return Input(shape, "uint8", lambda rng, shape, _: rng.choice(numbers, shape), operand=False)


def Scales(*shape):
    return X(*shape, fill=between(0.005, 0.02))


def best(x, k):
    return x.sort(dim=-1, descending=True, stable=True).indices[..., :k]


def route(logits, k, scoring="softmax", bias=None, groups=1, top_groups=1, **options):
    scores = {"softmax": logits.softmax(-1), "sigmoid": logits.sigmoid(), None: logits}[scoring]
    merit = (scores if bias is None else scores + bias).unflatten(-1, (groups, -1))
    ratings = merit.amax(-1) if bias is None else merit.topk(2).values.sum(-1)
    dropped = torch.ones_like(ratings, dtype=bool).scatter(-1, best(ratings, top_groups), 0)
    chosen = best(merit.masked_fill(dropped[..., None], -np.inf).flatten(-2), k)
    weights = scores.gather(-1, chosen)
    if options.get("renormalize"):
        weights = weights / weights.sum(-1, keepdim=True)
    return weights * options.get("scale", 1), chosen


def align(chosen, experts, block_size):
    chosen, places, owners = chosen.flatten().tolist(), [], []
    for expert in range(experts):
        own = [place for place, each in enumerate(chosen) if each == expert]
        own += [len(chosen)] * (-len(own) % block_size)
        places += own
        owners += [expert] * (len(own) // block_size)
    spare = (len(chosen) + experts * (block_size - 1)) // block_size - len(owners)
    padded = places + [len(chosen)] * (spare * block_size)
    return torch.tensor(padded), torch.tensor(owners + [-1] * spare), len(places)


def grouped(tokens, experts, k, groups, top_groups, fill=None, **options):
    logits = X(tokens, experts, fill=fill)
    return case(logits, k, groups=groups, top_groups=top_groups, **options)


def Bias(experts):
    return Input((experts,), "float32", between(-0.3, 0.3), operand=False)


def penalized(logits, seen, penalty):
    penalty = torch.as_tensor(penalty)[..., None]
    return torch.where(seen, torch.where(logits > 0, logits / penalty, logits * penalty), logits)


ROWS = [
    # The scales are float32 whatever the dtype, and the codes are a step function.
    exact(
        "per_token_group_quant_fp8",
        ops.quantize_fp8,
        quantize,
        [
            case(X(5, 64), 16).edge(),
            case(X(5, 40), 16, power_of_two=True).edge(),
            case(X(9, 20), (4, 8)).edge(),
            case(X(2, 8, fill=between(0, 0)), 4).edge(),
            case(X(8), (4, 4)).raises(),
        ],
        out="float32",
    ),
    entry(
        "dequantize_fp8",
        ops.dequantize_fp8,
        dequantize,
        [
            case(Codes(9, 40), Scales(9, 3), 16, Type()),
            case(Codes(9, 20), Scales(3, 3), (4, 8), Type()),
            case(Codes(9, 20), Scales(3, 2), (4, 8), Type()).raises(),
        ],
        listed=False,
    ),
    normwise(
        "w8a8_block_fp8_matmul",
        ops.fp8_matmul,
        fp8_matmul,
        [
            case(Codes(5, 40), Scales(5, 3), Codes(20, 40), Scales(3, 3), (8, 16), Type()),
            case(Codes(4, 256), Scales(4, 2), Codes(512, 256), Scales(4, 2), (128, 128), Type()),
        ],
    ),
    entry(
        "topk_softmax",
        ops.route_experts,
        route,
        [
            *(case(X(9, 16), k, renormalize=each) for k in (2, 6) for each in (False, True)),
            case(X(9, 16, fill=tied), 3),
            case(X(9, 4), 5).raises(),
        ],
    ),
    entry(
        "grouped_topk grouped_topk_large_scale grouped_topk_scaling_factor "
        "grouped_topk_single_token grouped_topk_sigmoid",
        ops.route_experts,
        route,
        [
            grouped(9, 16, 3, 4, 2, scoring="sigmoid", bias=Bias(16), renormalize=True, scale=2.5),
            grouped(9, 16, 2, 4, 1),
            grouped(1, 16, 4, 2, 1, scoring=None, bias=Bias(16), scale=0.5),
            grouped(16, 256, 8, 8, 4, scoring="sigmoid", bias=Bias(256), renormalize=True),
            grouped(9, 16, 2, 3, 1).raises(),
            grouped(9, 16, 5, 4, 1).raises(),
        ],
    ),
    summing("moe_sum", lambda x: x.sum(1), lambda x: x.sum(1), [case(X(5, k, 33)) for k in (2, 6)]),
    exact(
        "moe_align_block_size",
        ops.align_experts,
        align,
        [
            *(
                case(Index(experts, tokens, 2, dtype="uint32"), experts, block_size)
                for experts, tokens, block_size in [(4, 9, 4), (32, 3, 16), (8, 200, 32), (3, 5, 1)]
            ),
            case(Given([[0, 4]]), 4, 2).raises(BadIndex),
        ],
        ("int32",),
    ),
    entry(
        "repetition_penalty",
        ops.repetition_penalty,
        penalized,
        [
            case(X(9, 33), Mask(9, 33), X(9, fill=between(1, 2))),
            case(X(33), Mask(33), 1.3),
            case(X(3), X(3), 1.3).raises(),
        ],
    ),
    normwise(
        "rwkv_kafusion",
        lambda k, kk, a, ka: (k * (1 + (a - 1) * ka), n := ops.normalize(k * kk), n * a),
        lambda k, kk, a, ka: (k * (1 + (a - 1) * ka), n := F.normalize(k * kk, dim=-1), n * a),
        [case(X(5, 2, 16), X(2, 16), X(5, 2, 16), X(2, 16))],
    ),
    summing(
        "rwkv_mmsparsity",
        lambda k, v: k @ v,
        lambda k, v: k @ v,
        [case(X(99, fill=lambda *args: np.maximum(between(-9, 1)(*args), 0)), X(99, 17))],
    ),
]
