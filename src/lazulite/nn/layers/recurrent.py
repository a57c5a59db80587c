"""Recurrent layers over ([batch], steps, input_size).

Each returns its state after every step, as ([batch], steps, hidden_size), and starts from zeros
unless a state is given. Parameters start uniform within 1 / sqrt(hidden_size) of zero.
"""

import math
from collections.abc import Callable

import lazulite.core as mx
from lazulite.nn._checks import require_positive
from lazulite.nn.layers.activations import tanh
from lazulite.nn.layers.base import Module


class _Recurrent(Module):
    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        require_positive(self, hidden_size=hidden_size)
        self.hidden_size = hidden_size

    def _uniform(self, *shape: int) -> mx.array:
        bound = 1 / math.sqrt(self.hidden_size)
        return mx.random.uniform(-bound, bound, shape)

    def _project(self, x: mx.array, weight: mx.array, bias: mx.array | None) -> list[mx.array]:
        """The input's share of each step, from one product over the whole sequence."""
        if x.ndim < 2 or x.shape[-2] == 0:
            raise ValueError(
                f"[{type(self).__name__}] The input must be ([batch], steps, features) with at "
                f"least one step, but has shape {x.shape}."
            )
        y = x @ weight.T
        return list(mx.moveaxis(y if bias is None else y + bias, -2, 0))


class RNN(_Recurrent):
    """Elman's layer: `h = nonlinearity(x @ Wxh.T + h @ Whh.T + bias)`, by default with `tanh`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: Callable[[mx.array], mx.array] | None = None,
    ) -> None:
        super().__init__(hidden_size)
        self.nonlinearity = tanh if nonlinearity is None else nonlinearity
        if not callable(self.nonlinearity):
            raise ValueError(f"[RNN] The nonlinearity must be callable, not {nonlinearity!r}.")
        self.Wxh = self._uniform(hidden_size, input_size)
        self.Whh = self._uniform(hidden_size, hidden_size)
        self.bias = self._uniform(hidden_size) if bias else None

    def _extra_repr(self) -> str:
        return (
            f"input_dims={self.Wxh.shape[-1]}, hidden_size={self.hidden_size}, "
            f"nonlinearity={self.nonlinearity}, bias={self.bias is not None}"
        )

    def __call__(self, x: mx.array, hidden: mx.array | None = None) -> mx.array:
        recurrent = self.Whh.T
        states = []
        for step in self._project(x, self.Wxh, self.bias):
            hidden = self.nonlinearity(step if hidden is None else step + hidden @ recurrent)
            states.append(hidden)
        return mx.stack(states, axis=-2)


class GRU(_Recurrent):
    """A gated recurrent unit, as in PyTorch. Rows of `Wx`, `Wh` and `b` go reset, update, new.

    `bhn` is the bias of the state's share of the new value, which the reset gate scales.
    """

    def __init__(self, input_size: int, hidden_size: int, bias: bool = True) -> None:
        super().__init__(hidden_size)
        self.Wx = self._uniform(3 * hidden_size, input_size)
        self.Wh = self._uniform(3 * hidden_size, hidden_size)
        self.b = self._uniform(3 * hidden_size) if bias else None
        self.bhn = self._uniform(hidden_size) if bias else None

    def _extra_repr(self) -> str:
        return (
            f"input_dims={self.Wx.shape[-1]}, hidden_size={self.hidden_size}, "
            f"bias={self.b is not None}"
        )

    def __call__(self, x: mx.array, hidden: mx.array | None = None) -> mx.array:
        steps = self._project(x, self.Wx, self.b)
        recurrent = self.Wh.T
        if hidden is None:
            hidden = mx.zeros((self.hidden_size,), steps[0].dtype)
        states = []
        for step in steps:
            x_reset, x_update, x_new = mx.split(step, 3, -1)
            h_reset, h_update, h_new = mx.split(hidden @ recurrent, 3, -1)
            if self.bhn is not None:
                h_new = h_new + self.bhn
            update = mx.sigmoid(x_update + h_update)
            new = mx.tanh(x_new + mx.sigmoid(x_reset + h_reset) * h_new)
            hidden = (1 - update) * new + update * hidden
            states.append(hidden)
        return mx.stack(states, axis=-2)


class LSTM(_Recurrent):
    """A long short-term memory. Rows of `Wx`, `Wh` and `bias` go input, forget, new, output.

    It returns the hidden states and the cell states.
    """

    def __init__(self, input_size: int, hidden_size: int, bias: bool = True) -> None:
        super().__init__(hidden_size)
        self.Wx = self._uniform(4 * hidden_size, input_size)
        self.Wh = self._uniform(4 * hidden_size, hidden_size)
        self.bias = self._uniform(4 * hidden_size) if bias else None

    def _extra_repr(self) -> str:
        return (
            f"input_dims={self.Wx.shape[-1]}, hidden_size={self.hidden_size}, "
            f"bias={self.bias is not None}"
        )

    def __call__(
        self, x: mx.array, hidden: mx.array | None = None, cell: mx.array | None = None
    ) -> tuple[mx.array, mx.array]:
        recurrent = self.Wh.T
        states, cells = [], []
        for step in self._project(x, self.Wx, self.bias):
            gates = step if hidden is None else step + hidden @ recurrent
            admit, forget, new, output = mx.split(gates, 4, -1)
            added = mx.sigmoid(admit) * mx.tanh(new)
            cell = added if cell is None else mx.sigmoid(forget) * cell + added
            hidden = mx.sigmoid(output) * mx.tanh(cell)
            states.append(hidden)
            cells.append(cell)
        return mx.stack(states, axis=-2), mx.stack(cells, axis=-2)
