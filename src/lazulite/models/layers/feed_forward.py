"""The gated feed-forward network."""

from collections.abc import Callable
from typing import TypeAlias

import lazulite.core as mx
from lazulite import nn

Activation: TypeAlias = Callable[[mx.array], mx.array]


def gated(activation: Activation, gate: mx.array, up: mx.array, *, training: bool) -> mx.array:
    """`activation(gate) * up`."""

    def product(gate: mx.array, up: mx.array) -> mx.array:
        return activation(gate) * up

    # The backward pass computes it again, which costs less than keeping its steps.
    return (mx.checkpoint(product) if training else product)(gate, up)


class FeedForward(nn.Module):
    """A gated two-layer network, applied to each position."""

    def __init__(
        self, dims: int, hidden_dims: int, *, activation: Activation = nn.silu, bias: bool = False
    ) -> None:
        super().__init__()
        self.activation = activation
        self.gate_proj = nn.Linear(dims, hidden_dims, bias=bias)
        self.up_proj = nn.Linear(dims, hidden_dims, bias=bias)
        self.down_proj = nn.Linear(hidden_dims, dims, bias=bias)

    def __call__(self, x: mx.array) -> mx.array:
        gate, up = self.gate_proj(x), self.up_proj(x)
        return self.down_proj(gated(self.activation, gate, up, training=self.training))
