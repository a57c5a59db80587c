"""What a layer's inputs on the calibration text say about how to round its matrix."""

import lazulite.core as mx
from lazulite.convert.feedback import DAMPING, Feedback, plan_feedback

_LONGEST = 8  # times the median length of a row
_ROWS_AT_ONCE = 2048
# From this width on, the ridge of `plan_feedback` dwarfs the rounding of bfloat16 products.
_WIDE = 512


def feedback_for(x: mx.array, damping: float = DAMPING) -> Feedback:
    """The plan for rounding any matrix whose inputs are the vectors of `x`.

    It raises `OverflowError` if they are not finite.
    """
    x = x.flatten(0, -2)
    tamed = (x * _taming(x)).astype(mx.bfloat16 if x.shape[1] >= _WIDE else mx.float32)
    return plan_feedback(_moments(tamed), len(x), damping)


def _taming(x: mx.array) -> mx.array:
    """For each row, the factor that shortens it to at most a few times the median length.

    At a window's first position some activations are huge. Left as they are they would drown all
    others; left out, their columns would look idle and be handed the errors of the rest.
    """
    pieces = (piece.astype(mx.float32) for piece in _pieces(x))
    lengths = mx.sqrt(mx.concatenate([mx.square(p).sum(-1, keepdims=True) for p in pieces]))
    factors = mx.minimum(1, _LONGEST * mx.median(lengths) / (lengths + 1e-20))
    if not mx.isfinite(lengths).all():
        raise OverflowError
    return factors


def _pieces(x: mx.array) -> list[mx.array]:
    return [x[start : start + _ROWS_AT_ONCE] for start in range(0, len(x), _ROWS_AT_ONCE)]


def _products(a: mx.array, b: mx.array) -> mx.array:
    """`a.T @ b`, in float32."""
    total = mx.array(0.0)
    for left, right in zip(_pieces(a), _pieces(b), strict=True):
        total = total + left.T @ right
        mx.eval(total)
    return total


def _moments(x: mx.array) -> mx.array:
    """`x.T @ x`, of whose mirrored parts only one is computed."""
    if x.shape[1] <= _WIDE:
        return _products(x, x)
    left, right = mx.split(x, [x.shape[1] // 2], 1)
    across = _products(left, right)
    top, bottom = [_moments(left), across], [across.T, _moments(right)]
    moments = mx.concatenate([mx.concatenate(top, 1), mx.concatenate(bottom, 1)])
    mx.eval(moments)
    return moments
