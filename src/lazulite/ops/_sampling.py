"""Ops that draw at random, from `key` or from the global state, and a penalty on repeats."""

import lazulite.core as mx
from lazulite._native import as_array
from lazulite.core.kit.op import ScalarOrArray, StreamOrDevice, op
from lazulite.ops._common import at_least, float_dtype, wide, widened
from lazulite.ops._ordering import topk

__all__ = ["dropout", "multinomial", "repetition_penalty", "rrelu"]


@op
def dropout(
    x: mx.array, p: float = 0.5, *, key: mx.array | None = None, stream: StreamOrDevice = None
) -> mx.array:
    """Zeroes each element with probability `p`, and divides the others by `1 - p`."""
    if not 0 <= p <= 1:
        raise ValueError(f"[dropout] Expected a probability in [0, 1], but received {p}.")
    dtype, (x,) = widened("dropout", x)
    if p:
        kept = mx.random.bernoulli(1.0 - p, x.shape, key=key)
        x = mx.where(kept, x * (1 / (1 - p) if p < 1 else 0), 0)
    return x.astype(dtype)


@op
def rrelu(
    x: mx.array,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    *,
    key: mx.array | None = None,
    stream: StreamOrDevice = None,
) -> mx.array:
    """A leaky ReLU whose slopes are drawn from [lower, upper) in training, and else the middle."""
    if lower > upper:
        raise ValueError(f"[rrelu] The lower slope {lower} exceeds the upper one, {upper}.")
    dtype, (x,) = widened("rrelu", x)
    slope = mx.random.uniform(lower, upper, x.shape, key=key) if training else (lower + upper) / 2
    return mx.where(x > 0, x, slope * x).astype(dtype)


@op
def multinomial(
    weights: mx.array,
    num_samples: int,
    replacement: bool = False,
    *,
    key: mx.array | None = None,
    stream: StreamOrDevice = None,
) -> mx.array:
    """uint32 indices into the last axis, drawn one after another in proportion to `weights`.

    A weight that is not positive counts as zero, and is drawn only when no other is left.
    """
    _, (weights,) = widened("multinomial", weights)
    count = at_least("multinomial", "a num_samples", num_samples, 1)
    if not weights.ndim or weights.shape[-1] < (1 if replacement else count):
        raise ValueError(f"[multinomial] Cannot draw {count} from the weights {weights.shape}.")
    logits = mx.log(mx.where(weights > 0, mx.stop_gradient(weights), 0))
    if replacement:
        return mx.random.categorical(logits, num_samples=count, key=key)
    # Ranking under Gumbel noise has the distribution of drawing without replacement.
    return topk(logits + mx.random.gumbel(logits.shape, key=key), count)[1]


@op
def repetition_penalty(
    logits: mx.array, seen: mx.array, penalty: ScalarOrArray, *, stream: StreamOrDevice = None
) -> mx.array:
    """Where the mask `seen` is true, divides positive logits by `penalty` and multiplies the rest.

    `penalty` is a number, or one for each row of `logits`.
    """
    dtype, seen = float_dtype("repetition_penalty", logits), as_array(seen)
    if seen.dtype is not mx.bool_:
        raise ValueError(f"[repetition_penalty] Expected a boolean mask, not {seen.dtype.name}.")
    logits = wide(logits, dtype)
    factors = mx.where(seen, wide(penalty, dtype)[..., None], 1)
    return mx.where(logits > 0, logits / factors, logits * factors).astype(dtype)
