"""Norms, and the type of the sum over the layers that they read."""

import lazulite.core as mx
from lazulite import nn


def widened(x: mx.array) -> mx.array:
    """Embeddings in the type of the sum over the layers, which would lose too much in a half."""
    return x if x.dtype == mx.float64 else x.astype(mx.float32)


class LayerInputNorm(nn.RMSNorm):
    """Hands the float32 sum of the layers so far to the next, in the type of the weights."""

    def __call__(self, x: mx.array) -> mx.array:
        return super().__call__(x).astype(self.weight.dtype)


class OffsetNorm(nn.Module):
    """RMSNorm with a gain of `1 + weight`, which a half type would round.

    It computes in float32. Its result stays so if it is `wide`, or takes the type of the weights.
    """

    def __init__(self, dims: int, eps: float, wide: bool = False) -> None:
        super().__init__()
        self.weight, self.eps, self.wide = mx.zeros((dims,)), eps, wide

    def __call__(self, x: mx.array) -> mx.array:
        y = mx.fast.rms_norm(widened(x), 1 + widened(self.weight), self.eps)
        return y if self.wide else y.astype(self.weight.dtype)


class CentredInputNorm(nn.LayerNorm):
    """`LayerInputNorm` for the families that have LayerNorm."""

    def __call__(self, x: mx.array) -> mx.array:
        return super().__call__(x).astype(self.weight.dtype)
