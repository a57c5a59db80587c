"""The fused ops written in plain primitives, with the arguments of their native builders.

These define what the kernels compute, and serve the transforms that have no kernel.
"""

from lazulite import _native as native
from lazulite._native import array
from lazulite.core.transforms.building import iota, ops, sum_over, take_along, where, widen


def norm(x: array, weight: array | None, bias: array | None, eps: float, centered: bool) -> array:
    """Layer norm if `centered`, and otherwise RMS norm."""
    y = widen(x)
    if centered:
        y = y - sum_over(y, -1) / x.shape[-1]
    y = y * ops["rsqrt"](sum_over(y * y, -1) / x.shape[-1] + eps)
    y = y if weight is None else y * weight
    return native.cast(y if bias is None else y + bias, x.dtype)


def rope(
    x: array, positions: array, frequencies: array, dims: int, traditional: bool, scale: float
) -> array:
    wide, half = widen(x), dims // 2
    starts = native.reshape(positions, (positions.size, *[1] * (x.ndim - 1)))
    steps = native.cast(starts + iota(x.shape[-2], 1), wide.dtype)
    angles = steps * scale * native.cast(frequencies, wide.dtype)  # (B, ..., T, dims / 2)
    cos, sin = ops["cos"](angles), ops["sin"](angles)
    if traditional:
        first, second = wide[..., 0:dims:2], wide[..., 1:dims:2]
    else:
        first, second = wide[..., :half], wide[..., half:dims]
    turned = [first * cos - second * sin, first * sin + second * cos]
    if traditional:
        turned = [native.flatten(native.concatenate([a[..., None] for a in turned], -1), -2, -1)]
    return native.cast(native.concatenate([*turned, wide[..., dims:]], -1), x.dtype)


def attention(
    q: array,
    k: array,
    v: array,
    mask: array | None,
    sinks: array | None,
    length: array | None,
    scale: float,
    causal: bool,
    window: int,
    softcap: float,
) -> array:
    batch, heads, queries, _ = q.shape
    key_heads, keys = k.shape[1:3]
    hidden = -float("inf")

    def grouped_product(a: array, b: array) -> array:
        groups = native.unflatten(a, 1, (key_heads, heads // key_heads))
        return native.flatten(groups @ b[:, :, None], 1, 2)

    count = array(keys) if length is None else native.cast(length, native.int32)
    count = native.reshape(count, (count.size, 1, 1, 1))
    wide_k, wide_v = widen(k), widen(v)
    if length is not None:  # What lies past the length may be anything, even NaN.
        wide_k, wide_v = (where(iota(keys, 1) < count, a, 0) for a in (wide_k, wide_v))

    scores = grouped_product(widen(q), wide_k.swapaxes(-1, -2)) * scale  # (B, H, Tq, Tk)
    if softcap:
        scores = softcap * ops["tanh"](scores / softcap)
    if mask is not None:
        scores = where(mask, scores, hidden) if mask.dtype is native.bool_ else scores + mask
    distance = count - queries + iota(queries, 1) - iota(keys)
    visible = iota(keys) < count
    if causal:
        visible = visible & (distance >= 0)
    if window:
        visible = visible & (abs(distance) < window)
    scores = where(visible, scores, hidden)
    if sinks is not None:
        column = native.broadcast(sinks[:, None, None], (batch, heads, queries, 1))
        scores = native.concatenate([scores, column], -1)

    blind = native.reduce("all", scores == hidden, -1, True)
    weights = where(blind, 0, native.softmax(where(blind, 0, scores)))
    return native.cast(grouped_product(weights[..., :keys], wide_v), q.dtype)


def cross_entropy(logits: array, targets: array) -> array:
    logits = widen(logits)
    logits = logits - native.stop_gradient(native.reduce("max", logits, -1, True))
    chosen = take_along(logits, targets[..., None], logits.ndim - 1)
    return native.squeeze(native.logsumexp(logits) - chosen, [-1])
