"""Normalisations, losses and dropout."""

import numpy as np

import lazulite.core as mx
from lazulite import nn, ops
from ops.inputs import Given, Input, Place, X, between, distinct
from ops.pytorch import KEY, F, channels_first, entry, normwise, torch
from ops.rows import BadIndex, case

REDUCTIONS = ("mean", "sum", "none")


def Fixed(*shape, fill):
    """Floats that get no gradient."""
    return Input(shape, None, fill, operand=False)


def Signs(*shape):
    return Fixed(*shape, fill=lambda rng, shape, dtype: rng.choice([-1, 1], shape))


def batch_norm(x, mean, variance, weight, bias, training):
    mean, variance = mean.clone(), variance.clone()
    return channels_first(F.batch_norm)(x, mean, variance, weight, bias, training), mean, variance


def statistics(channels):
    return Fixed(channels, fill=between(-1, 1)), Fixed(channels, fill=between(0.5, 2))


def by_class(loss):
    def reference(x, targets, weights=None, axis=-1, **options):
        if targets.is_floating_point():
            targets = targets.movedim(axis, 1)
        return loss(x.movedim(axis, 1).contiguous(), targets, weight=weights, **options)

    return reference


def classifications(*space, **options):
    weights = Fixed(7, fill=between(0.2, 2))
    x, targets = X(9, *space, 7), Place(7, 9, *space)
    return [
        *(case(x, targets, weights, ignore_index=1, reduction=r, **options) for r in REDUCTIONS),
        case(X(9, 7, *space), targets, axis=1, **options),
    ]


BAD_TARGETS = [
    *(case(X(2, 3), Given([0, bad])).raises(BadIndex) for bad in (3, -1)),
    case(X(2, 3), Given([0])).raises(),
    case(X(2, 3), Given([0, 1]), reduction="batchmean").raises(),
]
IGNORED = case(X(4, 9), Given([2, -100, 0, -100]))


def kept_by_dropout(x, p):
    return torch.from_numpy(np.array(mx.random.bernoulli(1.0 - p, tuple(x.shape), key=KEY)))


def nll_loss(checks, cases):
    return entry(checks, ops.nll_loss, by_class(F.nll_loss), cases, fill=between(-6, 0))


ROWS = [
    normwise(
        "skip_layernorm",
        lambda x, residual, weight, bias: mx.fast.layer_norm(x + residual, weight, bias, 1e-5),
        lambda x, residual, weight, bias: F.layer_norm(x + residual, x.shape[-1:], weight, bias),
        [case(X(5, 33), X(5, 33), X(33), X(33))],
    ),
    normwise(
        "fused_add_rms_norm",
        lambda x, residual, weight: (mx.fast.rms_norm(h := x + residual, weight, 1e-5), h),
        lambda x, residual, weight: (F.rms_norm(h := x + residual, h.shape[-1:], weight, 1e-5), h),
        [case(X(5, 33), X(5, 33), X(33))],
    ),
    normwise(
        "groupnorm groupnorm_backward",
        ops.group_norm,
        channels_first(F.group_norm),
        [
            case(X(2, 4, 5, 12), 3, X(12), X(12)),
            case(X(3, 9, 8), 1),
            case(X(4, 32), 2, X(32)),
            case(X(2, 4, 9), 2).raises(),
            case(X(2, 4, 8), 2, X(4)).raises(),
        ],
        fill=distinct(),
    ),
    normwise(
        "instancenorm",
        lambda x, weight, bias: ops.group_norm(x, x.shape[-1], weight, bias),
        channels_first(lambda x, weight, bias: F.instance_norm(x, weight=weight, bias=bias)),
        [case(X(2, 4, 5, 9), X(9), X(9)), case(X(2, 17, 3), None, None)],
        fill=distinct(),
    ),
    normwise(
        "batch_norm batch_norm_backward",
        ops.batch_norm,
        batch_norm,
        [
            *(case(X(3, 4, 5, 9), *statistics(9), X(9), X(9), each) for each in (True, False)),
            case(X(17, 9), *statistics(9), None, None, True),
            case(X(1, 9), *statistics(9), None, None, True).raises(),
        ],
        fill=distinct(),
    ),
    entry(
        "weightnorm weightnorm_interface weightnorm_interface_backward",
        ops.weight_norm,
        lambda v, g, axis: torch._weight_norm(v, g, -1 if axis is None else axis),
        [
            case(X(9, 4, 5), X(9, 1, 1), 0),
            case(X(5, 9), X(1, 9), 1),
            case(X(5, 9), X(), None),
            case(X(5, 9), X(9), 0).raises(),
        ],
    ),
    entry(
        "normalize",
        ops.normalize,
        F.normalize,
        [case(X(5, 33), 2, -1), case(X(9, 5), 1, 0)],
        listed=False,
    ),
    entry(
        "dropout dropout_backward",
        lambda x, p: ops.dropout(x, p, key=KEY),
        lambda x, p: x * kept_by_dropout(x, p) / (1 - p if p < 1 else 1),
        [*(case(X(5, 33), p) for p in (0.3, 0.9, 0, 1)), case(X(3), 1.5).raises()],
    ),
    nll_loss("nll_loss", [*classifications(), IGNORED, *BAD_TARGETS]),
    nll_loss("nll_loss2d", classifications(3, 4)),
    nll_loss("nll_loss_nd", classifications(2, 3, 2)),
    normwise(
        "cross_entropy_loss_indices",
        ops.cross_entropy,
        by_class(F.cross_entropy),
        [*classifications(), *classifications(3, label_smoothing=0.1), IGNORED, *BAD_TARGETS],
    ),
    normwise(
        "cross_entropy_loss_probabilities",
        ops.cross_entropy,
        by_class(F.cross_entropy),
        [
            case(
                X(9, 7, 3),
                X(9, 7, 3, fill=between(0, 0.3)),
                Fixed(7, fill=between(0.2, 2)),
                axis=1,
                label_smoothing=smoothing,
                reduction=reduction,
            )
            for smoothing, reduction in zip((0, 0.1, 1), REDUCTIONS, strict=True)
        ],
    ),
    entry(
        "mse_loss",
        nn.losses.mse_loss,
        F.mse_loss,
        [case(X(5, 33), X(5, 33), reduction=r) for r in REDUCTIONS],
    ),
    normwise(
        "margin_ranking_loss",
        nn.losses.margin_ranking_loss,
        F.margin_ranking_loss,
        [
            case(X(99, fill=distinct(0, 2)), X(99, fill=distinct(1, 2)), Signs(99), m, reduction=r)
            for m, r in zip((0, 0.5, 0), REDUCTIONS, strict=True)
        ],
    ),
    entry(
        "soft_margin_loss",
        ops.soft_margin_loss,
        F.soft_margin_loss,
        [case(X(5, 33), Signs(5, 33), reduction=r) for r in REDUCTIONS],
    ),
    normwise(
        "multi_margin_loss",
        ops.multi_margin_loss,
        by_class(F.multi_margin_loss),
        [
            case(X(9, 7), Place(7, 9), Fixed(7, fill=between(0.2, 2)), p=p, margin=0.7, reduction=r)
            for p, r in zip((1, 2, 1), REDUCTIONS, strict=True)
        ],
        listed=False,
    ),
]
