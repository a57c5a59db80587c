"""What lets gradient descent solve a regression exactly, however its columns are correlated.

The weights are trained in coordinates in which the loss curves by at most 1 in every direction.
One step of size 1 then solves least squares.
"""

from typing import Any

import lazulite.core as mx
from lazulite import nn, optimizers
from lazulite.models.regression import Regression
from lazulite.train.tables.encodings import floats

_ROWS_AT_ONCE = 4096
_FLAT = 1e-14


def whitening_basis(
    inputs: mx.array, row_weights: mx.array, curvature: float, l2: float
) -> tuple[mx.array, list[int]]:
    """The inverse square root of a bound on the Hessian, for the weights and then the bias.

    Also returns the features that are linearly dependent. The basis lacks the directions that
    they leave open, so the weights stay at 0 along those.
    """
    width = inputs.shape[1]
    moments = mx.zeros((width + 1, width + 1), inputs.dtype)
    for start in range(0, len(inputs), _ROWS_AT_ONCE):
        block = slice(start, start + _ROWS_AT_ONCE)
        rows = mx.pad(inputs[block], ((0, 0), (0, 1)), constant_values=1)
        moments = moments + (rows * row_weights[block, None]).T @ rows
        mx.eval(moments)
    penalty = mx.diag(mx.array([2.0 * l2] * width + [0.0], inputs.dtype))
    values, vectors = mx.linalg.eigh(moments * (curvature / row_weights.sum()) + penalty)
    flat = int((values <= _FLAT * curvature * (width + 1)).sum())
    shares = floats(mx.square(vectors[:-1, :flat]).sum(1))
    dependent = [place for place, share in enumerate(shares) if share > 1e-6]
    return vectors[:, flat:] / mx.sqrt(values[flat:]), dependent


class Whitened(nn.Module):
    """A regression whose weights and bias are `coordinates @ basis.T`."""

    def __init__(self, basis: mx.array, outputs: int) -> None:
        super().__init__()
        self.basis = basis
        self.coordinates = mx.zeros((outputs, basis.shape[1]), basis.dtype)
        # Frozen, but in the checkpoint: another machine's eigenvectors may differ in sign.
        self.freeze(keys="basis")

    def __call__(self, x: mx.array) -> mx.array:
        return self.regression()(x)

    def regression(self) -> Regression:
        """The same model, with plain weights."""
        parameters = self.coordinates @ self.basis.T
        model = Regression(len(self.basis) - 1, len(parameters))
        model.weight, model.bias = parameters[:, :-1], parameters[:, -1]
        return model


class Nesterov(optimizers.Optimizer):
    """Accelerated gradient descent, whose momentum builds up until it points uphill."""

    def __init__(self, learning_rate: float) -> None:
        super().__init__()
        self.learning_rate = learning_rate

    def init_single(self, parameter: mx.array, state: dict[str, Any]) -> None:
        state["descended"] = parameter
        state["streak"] = mx.zeros((), parameter.dtype)

    def apply_single(
        self, gradient: mx.array, parameter: mx.array, state: dict[str, Any]
    ) -> mx.array:
        descended = parameter - self.learning_rate * gradient
        movement: mx.array = descended - state["descended"]
        streak = mx.where((gradient * movement).sum() > 0, 0, state["streak"])
        state["descended"], state["streak"] = descended, streak + 1
        return descended + streak / (streak + 3) * movement
