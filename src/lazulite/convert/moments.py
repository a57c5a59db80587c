"""What a layer's inputs on the calibration text say about how to round its matrix."""

from functools import cached_property

import lazulite.core as mx
from lazulite.convert.feedback import Feedback, plan_feedback

_LONGEST = 8  # times the median length of a row
_ROWS_AT_ONCE = 2048
# From this width on, the ridge of `plan_feedback` dwarfs the rounding of bfloat16 products.
_WIDE = 512


class Inputs:
    """The rows `x` that a layer is given in the quantized model, and `dense` in the dense one."""

    def __init__(self, x: mx.array, dense: mx.array | None = None) -> None:
        self.x, self.dense = x, dense
        self._dtype = mx.bfloat16 if x.shape[-1] >= _WIDE else mx.float32
        self._factors = _taming(x)
        self._tamed = (x * self._factors).astype(self._dtype)

    @cached_property
    def feedback(self) -> Feedback:
        """The plan for rounding any matrix with these inputs."""
        return plan_feedback(_moments(self._tamed), len(self.x))

    def regression(self, wanted: mx.array) -> mx.array:
        """The matrix `m` with which `x @ m` comes near `wanted`, on other text too."""
        tamed = (wanted * mx.minimum(self._factors, _taming(wanted))).astype(self._dtype)
        # With few rows for each column, much of what a regression finds is chance.
        trust = 1 / (1 + _DOUBT * self.x.shape[1] / len(self.x))
        return trust * self.feedback.solve(_products(self._tamed, tamed))

    @cached_property
    def repair(self) -> mx.array:
        """The regression of what the inputs have lost."""
        assert self.dense is not None
        return self.regression(self.dense - self.x)


_DOUBT = 1.0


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
