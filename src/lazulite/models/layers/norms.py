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
