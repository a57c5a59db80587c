"""The fused ops of `fast`."""

import numpy as np
import scipy.special

from ops.dtypes import EXACT, FLOATS, FULL
from ops.inputs import Given, Index, Input, Mask, X, between
from ops.pytorch import F
from ops.rows import BadIndex, Row, case


def rms_norm(x, weight, eps):
    normal = x / np.sqrt(np.mean(x * x, -1, keepdims=True) + eps)
    return normal if weight is None else normal * weight


def layer_norm(x, weight, bias, eps):
    x = x - x[..., :1]  # so that a constant row is centred exactly
    return rms_norm(x - x.mean(-1, keepdims=True), weight, eps) + (0 if bias is None else bias)


def rope(x, dims, *, traditional, base, scale, offset, freqs=None):
    periods = base ** (np.arange(0, dims, 2) / dims) if freqs is None else freqs
    starts = np.reshape(offset, (-1,) + (1,) * (x.ndim - 1))
    angles = (starts + np.arange(x.shape[-2])[:, None]) * scale / periods
    first = np.s_[..., 0:dims:2] if traditional else np.s_[..., : dims // 2]
    second = np.s_[..., 1:dims:2] if traditional else np.s_[..., dims // 2 : dims]
    turned = (x[first] + 1j * x[second]) * np.exp(1j * angles)
    result = np.array(x)
    result[first], result[second] = turned.real, turned.imag
    return result


def attention(q, k, v, *, scale, mask=None, sinks=None, window_size=-1, length=None, softcap=0):
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * scale
    if softcap:
        scores = softcap * np.tanh(scores / softcap)
    count = k.shape[2] if length is None else np.reshape(length, (-1, 1, 1, 1))
    keys = np.arange(k.shape[2])
    behind = np.arange(q.shape[2])[:, None] + count - q.shape[2] - keys
    seen = keys < count
    if window_size > 0:
        seen = seen & (np.abs(behind) < window_size)
    if isinstance(mask, str):
        seen = seen & (behind >= 0)
    elif mask is not None and mask.dtype == bool:
        seen = seen & mask
    elif mask is not None:
        scores = scores + mask
    weights = np.where(seen, np.exp(scores), 0)
    total = weights.sum(-1, keepdims=True) + (0 if sinks is None else np.exp(sinks)[:, None, None])
    return weights / np.where(total == 0, 1, total) @ v


def paged_attention(q, k, v, pages, rows, positions, *, page_size, **options):
    result = np.zeros((*q.shape[:2], v.shape[2]))
    for token, (row, position) in enumerate(zip(rows, positions, strict=True)):
        page, offset = np.divmod(np.arange(position + 1), page_size)
        slots = pages[row, page] * page_size + offset
        seen = k[None, :, slots], v[None, :, slots]
        result[token] = attention(q[None, token, :, None], *seen, **options)[0, :, 0]
    return result


def cross_entropy(logits, targets):
    chosen = np.take_along_axis(logits, targets[..., None].astype(int), -1)
    return scipy.special.logsumexp(logits - chosen, -1)


def turn(x, dims, traditional=False, base=100.0, scale=1.0, offset=0, **options):
    return case(x, dims, traditional=traditional, base=base, scale=scale, offset=offset, **options)


def attend(batch, heads, kv_heads, queries, keys, width, **options):
    q, k = X(batch, heads, queries, width), X(batch, kv_heads, keys, width)
    return case(q, k, X(*k.shape), scale=width**-0.5, **options)


def paged(rows, positions, pages=((2, 0), (3, 1)), page_size=4, **options):
    floats = X(len(rows), 4, 5), X(2, 16, 5), X(2, 16, 3)
    indices = map(Given, (pages, rows, positions))
    return case(*floats, *indices, scale=0.5, page_size=page_size, **options)


def targets(classes, *shape):
    return Index(classes, *shape, dtype="uint32")


WIDTHS = [(3, 5), (9,), (2, 2, 8), (0, 4), (2, 67), (2, 1025), (131, 577)]
PERIODS = Input((3,), "float32", between(1, 50), operand=False)
FUSED = {"dtypes": FLOATS, "scale": "largest"}


ROWS = [
    Row(
        "fast.rms_norm",
        rms_norm,
        [
            *(case(X(*shape), X(shape[-1]), 1e-5) for shape in WIDTHS),
            case(X(3, 5), None, 0.5),
            case(X(3, 5), X(5, dtype="float32"), 1e-5),
            case(X(2, 40, fill=between(300, 400)), X(40), 1e-5),
            case(X(3, 5), X(4), 1e-5).raises(),
            case(X(3, 5), X(3, 5), 1e-5).raises(),
        ],
        ulps=4,
        **FUSED,
    ).answers(
        "rmsnorm",
        lambda x, weight, eps: F.rms_norm(x, x.shape[-1:], weight, eps),
        [case(X(5, 33), X(33), 1e-5), case(X(2, 3, 600), None, 1e-5)],
    ),
    Row(
        "fast.layer_norm",
        layer_norm,
        [
            *(case(X(*shape), X(shape[-1]), X(shape[-1]), 1e-5) for shape in WIDTHS),
            case(X(3, 5), None, X(5), 0.5),
            case(X(3, 5), X(5), None, 1e-5),
            case(X(3, 5), None, None, 1e-5),
            case(X(3, 5), X(5), X(4), 1e-5).raises(),
        ],
        ulps=4,
        **FUSED,
    ).answers(
        "layernorm layernorm_backward",
        lambda x, weight, bias, eps: F.layer_norm(x, x.shape[-1:], weight, bias, eps),
        [case(X(5, 33), X(33), X(33), 1e-5), case(X(2, 3, 600), None, None, 1e-5)],
    ),
    # The mean's rounding is 100 times the spread's; subtracting squares would cost 10,000 times.
    Row(
        "fast.layer_norm",
        layer_norm,
        [case(X(2, 300, fill=between(100, 101)), None, None, 1e-5)],
        ulps=512,
        **FUSED,
    ),
    Row(
        "fast.rope",
        rope,
        [
            turn(X(2, 3, 8), 8),
            turn(X(1, 2, 3, 8), 8, traditional=True, offset=5),
            turn(X(2, 2, 3, 7), 4, scale=0.25, offset=Index(9, dtype="uint32")),
            turn(X(2, 2, 1, 6), 4, traditional=True, offset=Index(9, 2, dtype="uint32")),
            turn(X(1, 4, 6), 6, base=None, freqs=PERIODS),
            turn(X(2, 9, 11, 70), 70, base=10000.0),
            turn(X(2, 9, 11, 70), 68, traditional=True),
            turn(X(3, 8), 8).raises(),
            turn(X(1, 3, 8), 10).raises(),
            turn(X(1, 3, 8), 3).raises(),
            turn(X(1, 3, 8), 8, base=None).raises(),
            turn(X(1, 3, 6), 6, freqs=PERIODS).raises(),
        ],
        ulps=16,
        **FUSED,
    ),
    Row(
        "fast.scaled_dot_product_attention",
        attention,
        [
            attend(2, 2, 2, 3, 4, 4),
            attend(1, 4, 2, 3, 5, 3, mask="causal"),
            attend(2, 2, 1, 1, 9, 8),
            attend(2, 2, 1, 3, 9, 4, mask=Mask(2, 1, 3, 9)),
            attend(1, 2, 2, 3, 4, 4, mask=X(3, 4)),
            attend(1, 4, 2, 3, 4, 4, mask=X(4, 1, 4), sinks=X(4)),
            attend(1, 2, 1, 5, 7, 4, mask="causal", window_size=3),
            attend(1, 2, 1, 5, 7, 4, window_size=2),
            attend(1, 2, 1, 3, 5, 4, mask=X(3, 5), softcap=1.5),
            attend(1, 1, 1, 2, 3, 4, mask=Given([[True, False, True], [False] * 3], "bool_")),
            attend(1, 2, 1, 2, 7, 4, mask="causal", length=Given(5)),
            attend(2, 2, 1, 1, 7, 4, length=Given([7, 2])),
            case(X(1, 2, 3, 4), X(1, 2, 5, 4), X(1, 2, 5, 7), scale=0.5),
            attend(1, 4, 2, 131, 150, 24, mask="causal"),
            attend(2, 2, 2, 67, 131, 19, mask=Mask(67, 131)),
            attend(1, 2, 1, 150, 150, 32, mask="causal", window_size=40),
            attend(1, 6, 2, 1, 1031, 64),
            attend(1, 3, 2, 2, 2, 4).raises(),
            attend(1, 2, 2, 2, 3, 4, mask="future").raises(),
            attend(1, 2, 2, 2, 3, 4, mask=Mask(2, 2)).raises(),
            attend(1, 2, 2, 2, 3, 4, window_size=0).raises(),
            case(X(2, 3, 4), X(2, 3, 4), X(2, 3, 4), scale=1.0).raises(),
        ],
        fill=between(-2, 2),
        ulps=16,
        **FUSED,
    ),
    Row(
        "fast.paged_attention",
        paged_attention,
        [
            paged([0, 1, 1, 1], [7, 2, 3, 4]),
            paged([1, 0], [6, 0], window_size=3, sinks=X(4)),
            paged([1, 0], [6, 2], softcap=1.5),
            paged([2], [0]).raises(BadIndex),
            paged([0], [8]).raises(BadIndex),
            paged([0], [5], pages=[[0, 4]]).raises(BadIndex),
            paged([0], [0], page_size=3).raises(),
        ],
        fill=between(-2, 2),
        ulps=16,
        differentiable=False,
        mappable=False,
        **FUSED,
    ),
    Row(
        "fast.cross_entropy",
        cross_entropy,
        [
            case(X(3, 5), targets(5, 3)),
            case(X(2, 3, 9), targets(9, 2, 3)),
            case(X(67), targets(67)),
            case(X(3, 40, fill=between(1e4, 1e4 + 9)), targets(40, 3)).on(FULL).edge(),
            case(X(67, 2051), targets(2051, 67)),
            case(X(3, 5), targets(5, 2)).raises(),
            case(X(1, 5), Given([5])).raises(BadIndex),
        ],
        refuses=EXACT,
        out=lambda dtype: "float64" if dtype == "float64" else "float32",
        ulps=4,
        **FUSED,
    ),
]
