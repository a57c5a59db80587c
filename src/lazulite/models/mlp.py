"""The multilayer perceptron."""

from collections.abc import Sequence
from itertools import pairwise

import lazulite.core as mx
from lazulite import nn


class MLP(nn.Module):
    """Linear layers, with a ReLU and dropout after each but the last."""

    def __init__(
        self, input_dims: int, hidden_dims: Sequence[int], output_dims: int, dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.layers = [
            nn.Linear(*dims) for dims in pairwise([input_dims, *hidden_dims, output_dims])
        ]
        self.dropout = nn.Dropout(dropout)

    def __call__(self, x: mx.array) -> mx.array:
        for layer in self.layers[:-1]:
            x = self.dropout(nn.relu(layer(x)))
        return self.layers[-1](x)
