"""Feed-forward networks, and the activations that config.json may name."""

from collections.abc import Callable
from typing import TypeAlias

import lazulite.core as mx
from lazulite import nn
from lazulite.formats import Settings

Activation: TypeAlias = Callable[[mx.array], mx.array]

_TANH_GELUS = ("gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new", "gelu_fast", "gelu_accurate")
# By the names of transformers. Names that mean the same share one function.
_ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(("silu", "swish"), nn.silu),
    **dict.fromkeys(("gelu", "gelu_python"), nn.gelu),
    **dict.fromkeys(_TANH_GELUS, nn.gelu_approx),
    "gelu_10": lambda x: mx.clip(nn.gelu(x), -10, 10),
    "quick_gelu": nn.gelu_fast_approx,
    "relu": nn.relu,
    "relu2": nn.relu2,
    "relu6": nn.relu6,
    "leaky_relu": nn.leaky_relu,
    "hardswish": nn.hardswish,
    "mish": nn.mish,
    "sigmoid": nn.sigmoid,
    "tanh": nn.tanh,
    "sqrtsoftplus": lambda x: mx.sqrt(nn.softplus(x)),
    "laplace": lambda x: 0.5 + 0.5 * mx.erf((x - 0.707107) / (0.282095 * 2**0.5)),
    "linear": lambda x: x,
}


def read_activation(config: Settings, key: str = "hidden_act", default: str = "silu") -> Activation:
    """The function that the setting `key` names."""
    if (name := config.text(key, default)) not in _ACTIVATIONS:
        raise config.error(key, f"the supported activations are {', '.join(sorted(_ACTIVATIONS))}")
    return _ACTIVATIONS[name]


def require_activation(config: Settings, only: str, key: str = "hidden_act") -> None:
    """Raise unless the setting `key`, if it is given, means the `only` one that llama.cpp has."""
    if read_activation(config, key, only) is not _ACTIVATIONS[only]:
        raise config.error(key, f"llama.cpp would use {only}. Convert to a folder instead")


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


class UngatedFeedForward(nn.Module):
    """Two linear layers with biases, which bear these `names`, and an activation between them."""

    def __init__(
        self, dims: int, hidden_dims: int, activation: Activation, names: tuple[str, str]
    ) -> None:
        super().__init__()
        self.activation, (self._up, self._down) = activation, names
        setattr(self, self._up, nn.Linear(dims, hidden_dims))
        setattr(self, self._down, nn.Linear(hidden_dims, dims))

    def __call__(self, x: mx.array) -> mx.array:
        activation = mx.checkpoint(self.activation) if self.training else self.activation
        y: mx.array = self[self._down](activation(self[self._up](x)))
        return y
