"""Attention with FlashAttention's options, and rotary encoding from tables."""

import math
from dataclasses import dataclass
from typing import TypedDict, Unpack

import lazulite.core as mx
from lazulite.core.kit.op import StreamOrDevice, op
from lazulite.ops import _sampling
from lazulite.ops._activations import safe_softmax
from lazulite.ops._common import (
    float_dtype,
    integers,
    require_shape,
    wide,
    widened,
    within,
)

__all__ = ["attention", "attention_with_lse", "rotary_embedding"]


class Options(TypedDict, total=False):
    """What every form of attention takes. `attention` describes them."""

    scale: float | None
    causal: bool
    window: tuple[int | None, int | None] | None
    alibi_slopes: mx.array | None
    softcap: float | None
    dropout: float
    key: mx.array | None


@dataclass
class _Attention:
    """One call, checked. Biases and masks broadcast to (batch, heads, queries, keys)."""

    name: str
    q: mx.array
    k: mx.array
    v: mx.array
    mask: mx.array | None
    lengths: mx.array | None
    scale: float | None = None
    causal: bool = False
    window: tuple[int | None, int | None] | None = None
    alibi_slopes: mx.array | None = None
    softcap: float | None = None
    dropout: float = 0.0
    key: mx.array | None = None

    def __post_init__(self) -> None:
        name, q, k, v = self.name, self.q, self.k, self.v
        if not (
            q.ndim == k.ndim == v.ndim == 4
            and k.shape[:3] == v.shape[:3]
            and (q.shape[0], q.shape[3]) == (k.shape[0], k.shape[3])
            and k.shape[1]
            and q.shape[1] % k.shape[1] == 0
        ):
            raise ValueError(
                f"[{name}] Expected q (B, H, Tq, D), k (B, Hkv, Tk, D) and v (B, Hkv, Tk, Dv), "
                f"where Hkv divides H, but received {q.shape}, {k.shape} and {v.shape}."
            )
        self.dtype = float_dtype(name, q, k, v)
        self.factor = max(q.shape[3], 1) ** -0.5 if self.scale is None else self.scale
        self.left, self.right = self.window or (None, None)
        if min(self.left or 0, self.right or 0) < 0:
            raise ValueError(f"[{name}] A window's sides are None or counts, not {self.window}.")
        if self.causal:
            self.right = 0
        if self.softcap is not None and not self.softcap > 0:
            raise ValueError(f"[{name}] Expected a positive softcap or None, not {self.softcap}.")
        if self.lengths is not None:
            self.lengths = within(integers(name, "lengths", self.lengths), k.shape[2])
            require_shape(name, "lengths", self.lengths, q.shape[:1])
        slopes = self.alibi_slopes
        if slopes is not None and slopes.shape != q.shape[1:2]:
            require_shape(name, "ALiBi slopes", slopes, q.shape[:2])

    def _key_counts(self) -> mx.array | int:
        return self.k.shape[2] if self.lengths is None else self.lengths[:, None, None, None]

    def _lags(self) -> mx.array:
        """How far each key lies behind each query, when the last of each line up."""
        queries, keys = self.q.shape[2], self.k.shape[2]
        return mx.arange(-queries, 0)[:, None] + self._key_counts() - mx.arange(keys)

    def _bias(self, left: int | None, right: int | None) -> mx.array | None:
        """What the mask, ALiBi and these sides of a window add to the scores."""
        terms, conditions = [], []
        if self.alibi_slopes is not None:
            slopes = wide(self.alibi_slopes, self.dtype)
            terms.append(-slopes[..., None, None] * mx.abs(self._lags()))
        if self.mask is not None and self.mask.dtype is mx.bool_:
            conditions.append(self.mask)
        elif self.mask is not None:
            terms.append(wide(self.mask, self.dtype))
        if left is not None:
            conditions.append(self._lags() <= left)
        if right is not None:
            conditions.append(self._lags() >= -right)
        if not terms and not conditions:
            return None
        bias = sum(terms, wide(0, self.dtype))
        for condition in conditions:
            bias = mx.where(condition, bias, -math.inf)
        return bias

    def fused(self) -> mx.array:
        """By the kernel, which has causal and symmetric windows of its own."""
        left, right = self.left, self.right
        window_size = -1
        if left is not None and right in (0, left):
            window_size, left, right = left + 1, None, 0 if right == 0 else None
        is_plainly_causal = right == 0 and self.mask is None and self.alibi_slopes is None
        bias = None if is_plainly_causal else self._bias(left, right)
        # The kernel takes no bias that is wider than the queries.
        q = self.q.astype(self.dtype if bias is None else bias.dtype)
        return mx.fast.scaled_dot_product_attention(
            q,
            self.k.astype(q.dtype),
            self.v.astype(q.dtype),
            scale=self.factor,
            window_size=window_size,
            mask="causal" if is_plainly_causal else bias,
            length=self.lengths,
            softcap=self.softcap,
        ).astype(self.dtype)

    def unfused(self) -> tuple[mx.array, mx.array]:
        """The result and the scores, which are stored."""
        q, k, v = (wide(x, self.dtype) for x in (self.q, self.k, self.v))
        counted = mx.arange(k.shape[2])[None] < self._key_counts()
        if self.lengths is not None:  # What lies past the end may be NaN.
            k, v = (mx.where(counted.mT, x, 0) for x in (k, v))
        by_key_head = (k.shape[1], q.shape[1] // k.shape[1])
        scores = (mx.unflatten(q, 1, by_key_head) @ k[:, :, None].mT).flatten(1, 2) * self.factor
        if self.softcap is not None:
            scores = self.softcap * mx.tanh(scores / self.softcap)
        if (bias := self._bias(self.left, self.right)) is not None:
            scores = scores + mx.broadcast_to(bias, scores.shape)
        scores = mx.where(counted, scores, -math.inf)
        weights = _sampling.dropout(safe_softmax(scores), self.dropout, key=self.key)
        result = (mx.unflatten(weights, 1, by_key_head) @ v[:, :, None]).flatten(1, 2)
        return result.astype(self.dtype), scores


def _known(name: str, options: Options) -> Options:
    for option in options:
        if option not in Options.__annotations__:
            known = ", ".join(Options.__annotations__)
            raise TypeError(f"[{name}] There is no option {option!r}; there are {known}.")
    return options


def attend(
    name: str,
    q: mx.array,
    k: mx.array,
    v: mx.array,
    mask: mx.array | None,
    lengths: mx.array | None,
    options: Options,
) -> mx.array:
    """`attention`, with errors that name the op `name`."""
    call = _Attention(name, q, k, v, mask, lengths, **_known(name, options))
    return call.unfused()[0] if call.dropout else call.fused()


@op
def attention(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    *,
    mask: mx.array | None = None,
    lengths: mx.array | None = None,
    stream: StreamOrDevice = None,
    **options: Unpack[Options],
) -> mx.array:
    """Attention of `q` (B, H, Tq, D) to `k` (B, Hkv, Tk, D) and `v` (B, Hkv, Tk, Dv).

    The last query lines up with the last key that counts, and one that sees no key gives zeros.
    It runs in the fused kernel, except with a soft cap or dropout, which store the scores.

    Args:
        mask: Boolean or additive; it broadcasts to (B, H, Tq, Tk).
        lengths: How many of the keys count, (B,).
        scale: Multiplies the scores; by default `D ** -0.5`.
        causal: Whether queries see no later keys.
        window: How many keys a query sees (before, after) its own; None is no limit.
        alibi_slopes: (H,) or (B, H). Each score loses the slope times the distance to its key.
        softcap: Scores become `softcap * tanh(scores / softcap)`, before any bias.
        dropout: The probability that a weight is dropped, drawn from `key`.
    """
    return attend("attention", q, k, v, mask, lengths, options)


@op
def attention_with_lse(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    *,
    mask: mx.array | None = None,
    lengths: mx.array | None = None,
    stream: StreamOrDevice = None,
    **options: Unpack[Options],
) -> tuple[mx.array, mx.array]:
    """`attention`, and the `logsumexp` of each query's scores, (B, H, Tq) in float32 or wider.

    The softmax of these weighs the results for separate runs of keys into that for all of them.
    """
    name = "attention_with_lse"
    result, scores = _Attention(name, q, k, v, mask, lengths, **_known(name, options)).unfused()
    sees_nothing = mx.all(scores == -math.inf, -1)
    totals = mx.logsumexp(mx.where(sees_nothing[..., None], 0, scores), -1)
    return result, mx.where(sees_nothing, -math.inf, totals)


@op
def rotary_embedding(
    x: mx.array,
    cos: mx.array,
    sin: mx.array,
    *,
    interleaved: bool = False,
    stream: StreamOrDevice = None,
) -> mx.array:
    """Turns the first pairs of features of `x` by angles whose `cos` and `sin` are given.

    The tables have one element for each pair on their last axis, and broadcast against `x` on the
    others. A pair is two neighbours if `interleaved`, and otherwise features i and i + pairs.
    """
    dtype, (x,) = widened("rotary_embedding", x)
    cos, sin = wide(cos, dtype), wide(sin, dtype)
    require_shape("rotary_embedding", "sines", sin, cos.shape)
    if not (x.ndim and cos.ndim) or 2 * cos.shape[-1] > x.shape[-1]:
        raise ValueError(f"[rotary_embedding] The tables {cos.shape} do not fit in {x.shape}.")
    pairs, pair_axis = cos.shape[-1], -1 if interleaved else -2
    paired = mx.unflatten(x[..., : 2 * pairs], -1, (pairs, 2) if interleaved else (2, pairs))
    a, b = mx.unstack(paired, axis=pair_axis)
    turned = mx.stack([a * cos - b * sin, a * sin + b * cos], pair_axis).flatten(-2)
    return mx.concatenate([turned, x[..., 2 * pairs :]], -1).astype(dtype)
