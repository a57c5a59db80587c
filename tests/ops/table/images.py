"""Resizing, pooling and pixel shuffles."""

from lazulite import ops
from ops.inputs import X, tied
from ops.pytorch import F, channels_first, exact, normwise, summing
from ops.rows import case


@channels_first
def interpolate(x, size=None, scale_factor=None, mode="nearest", **options):
    mode = {"cubic": "bicubic", "linear": ("", "bi", "tri")[x.ndim - 3] + "linear"}.get(mode, mode)
    return F.interpolate(x, size, scale_factor, mode, **options)


def resizes(space, sizes, scales, **options):
    x = X(2, *space, 3)
    cases = [case(x, size, **options) for size in sizes]
    return cases + [case(x, None, scale, **options) for scale in scales]


def both_alignments(*args, **options):
    return [c for a in (False, True) for c in resizes(*args, align_corners=a, **options)]


def pooling(kind):
    return channels_first(
        lambda x, *args, **options: getattr(F, f"{kind}_pool{x.ndim - 2}d")(x, *args, **options)
    )


def pools(**options):
    return [
        case(X(2, 7, 8, 3, fill=options.get("fill")), *args, ceil_mode=ceil_mode)
        for args in [(2,), (3, 2, 1), ((2, 3), (1, 2), (1, 0)), (2, 2, 1)]
        for ceil_mode in (False, True)
    ] + [case(X(2, 9, 3), 3, 2), case(X(1, 4, 5, 4, 2), 2, 1, 1), case(X(1, 2, 2, 1), 3).raises()]


LINE = ((9,), [20, 4, 9, 1], [2, 0.5, 1.7])
PLANE = ((6, 7), [(13, 9), (3, 4), (1, 16)], [2, (0.6, 1.7)])
VOLUME = ((3, 4, 5), [(7, 3, 8)], [2])


ROWS = [
    exact("upsample_nearest1d", ops.interpolate, interpolate, resizes(*LINE)),
    exact("upsample_nearest2d", ops.interpolate, interpolate, resizes(*PLANE)),
    exact("upsample_nearest3d", ops.interpolate, interpolate, resizes(*VOLUME)),
    exact(
        "_upsample_nearest_exact1d",
        ops.interpolate,
        interpolate,
        resizes(*LINE, mode="nearest-exact"),
    ),
    normwise(
        "upsample_linear1d",
        ops.interpolate,
        interpolate,
        [
            *both_alignments(*LINE, mode="linear"),
            case(X(2, 9, 3), mode="linear").raises(),
            case(X(2, 9, 3), None, 0.1, mode="linear").raises(),
            case(X(9, 3), 4, mode="linear").raises(),
        ],
    ),
    normwise(
        "upsample_bilinear2d",
        ops.interpolate,
        interpolate,
        resizes(*PLANE, mode="linear", antialias=True) + resizes(*VOLUME, mode="linear"),
        listed=False,
    ),
    normwise(
        "upsample_bicubic2d", ops.interpolate, interpolate, both_alignments(*PLANE, mode="cubic")
    ),
    normwise(
        "upsample_bicubic2d_aa",
        ops.interpolate,
        interpolate,
        both_alignments(*PLANE, mode="cubic", antialias=True),
    ),
    exact(
        "max_pool2d max_pool2d_backward",
        ops.max_pool,
        pooling("max"),
        [*pools(), *pools(fill=tied)[:3], case(X(2, 7, 8, 3), 3, 1, 1, 2)],
    ),
    summing(
        "avg_pool2d_forward avg_pool2d_backward",
        ops.avg_pool,
        pooling("avg"),
        [
            *pools(),
            case(X(2, 7, 8, 3), 3, 2, 1, True, False),
            case(X(2, 7, 8, 3), 3, 2, 1, divisor_override=5),
            case(X(2, 7, 8, 3), 2, 2, 2).raises(),
        ],
    ),
    exact(
        "pixel_unshuffle pixel_unshuffle_out",
        ops.pixel_unshuffle,
        channels_first(F.pixel_unshuffle),
        [case(X(2, 4, 6, 3), 2), case(X(1, 6, 3, 2), 3), case(X(1, 4, 5, 1), 2).raises()],
    ),
    exact(
        "pixel_shuffle",
        ops.pixel_shuffle,
        channels_first(F.pixel_shuffle),
        [case(X(2, 2, 3, 12), 2), case(X(1, 2, 1, 9), 3), case(X(1, 4, 5, 6), 2).raises()],
        listed=False,
    ),
]
