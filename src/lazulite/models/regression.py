"""Linear and logistic regression."""

import lazulite.core as mx
from lazulite import nn


class Regression(nn.Module):
    """`x @ weight.T + bias`: a value, the log-odds of two classes, or a logit for each of more."""

    def __init__(self, input_dims: int, output_dims: int = 1) -> None:
        super().__init__()
        self.weight = mx.zeros((output_dims, input_dims))
        self.bias = mx.zeros((output_dims,))

    def __call__(self, x: mx.array) -> mx.array:
        return x @ self.weight.T + self.bias
