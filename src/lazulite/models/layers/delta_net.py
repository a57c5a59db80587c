"""The gated delta net: linear attention, whose state is a matrix for each head (Yang, 2024)."""

from dataclasses import dataclass
from typing import Self

import lazulite.core as mx
from lazulite import nn
from lazulite.formats import Settings
from lazulite.models.layers.convolution import ShortConvolution
from lazulite.models.layers.feed_forward import Activation, gated
from lazulite.models.layers.mamba import initial_decay
from lazulite.models.layers.norms import widened
from lazulite.models.spelling import Permuted
from lazulite.models.state import RecurrentState

# Added to the squared length of a query or a key.
_LENGTH_EPS = 1e-6


@dataclass(frozen=True)
class DeltaNetSizes:
    """Each key head serves several value heads.

    They are neighbours, as in transformers, unless they are `tiled`. Then value head h has key head
    `h % key_heads`, as in llama.cpp.
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    tiled: bool = False

    @classmethod
    def read(cls, config: Settings) -> Self:
        """From config.json. `linear_value_heads_tiled` comes from reading a GGUF file."""
        sizes = cls(
            key_heads=config.integer("linear_num_key_heads", most=2**12),
            value_heads=config.integer("linear_num_value_heads", most=2**12),
            key_dim=config.integer("linear_key_head_dim", most=2**12),
            value_dim=config.integer("linear_value_head_dim", most=2**12),
            conv_width=config.integer("linear_conv_kernel_dim", most=256),
            tiled=config.flag("linear_value_heads_tiled", False),
        )
        if sizes.value_heads % sizes.key_heads:
            reason = f"it must be a multiple of the {sizes.key_heads} key heads"
            raise config.error("linear_num_value_heads", reason)
        if sizes.tiled and sizes.key_dim != sizes.value_dim:
            raise config.error("linear_value_heads_tiled", "keys and values differ in size")
        return sizes

    @property
    def channels(self) -> int:
        """The features of the queries, the keys and the values together."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    def other_order(self, layer: str) -> Permuted:
        """The rule for a file in which each `layer` has its value heads the other way."""
        shape = (self.key_heads, -1) if self.tiled else (-1, self.key_heads)
        values = mx.arange(self.value_heads).reshape(shape).T.flatten()
        every = mx.concatenate([mx.arange(2 * self.key_heads), 2 * self.key_heads + values])
        of_values = ("in_proj_z.weight", "in_proj_a.weight", "in_proj_b.weight", "A_log", "dt_bias")
        rows = {f"{layer}.{name}": values for name in of_values}
        rows |= {f"{layer}.{name}.weight": every for name in ("in_proj_qkv", "conv1d")}
        return Permuted(rows, columns={f"{layer}.out_proj.weight": values})


class GatedDeltaNet(nn.Module):
    """Each position lets the state decay, corrects what it holds for a key, and queries it.

    Args:
        eps: That of the norm on each head's output.
        activation: Follows the convolution of the queries, keys and values.
        gate: The activation of the gate on the output.
    """

    def __init__(
        self,
        dims: int,
        sizes: DeltaNetSizes,
        eps: float,
        *,
        activation: Activation = nn.silu,
        gate: Activation = nn.silu,
    ) -> None:
        super().__init__()
        self.sizes, self.activation, self.gate = sizes, activation, gate
        heads, outputs = sizes.value_heads, sizes.value_heads * sizes.value_dim
        self.in_proj_qkv = nn.Linear(dims, sizes.channels, bias=False)
        self.in_proj_z = nn.Linear(dims, outputs, bias=False)
        self.in_proj_a = nn.Linear(dims, heads, bias=False)
        self.in_proj_b = nn.Linear(dims, heads, bias=False)
        self.conv1d = ShortConvolution(sizes.channels, sizes.conv_width)
        self.A_log, self.dt_bias = initial_decay(heads)
        # This spares dividing the queries by the root of their size, which the norm would undo.
        self.norm = nn.RMSNorm(sizes.value_dim, eps=eps * sizes.key_dim)
        self.out_proj = nn.Linear(outputs, dims, bias=False)

    def make_cache(self) -> tuple[RecurrentState, RecurrentState]:
        """The convolution's last inputs, and the matrices."""
        shape = (self.sizes.value_heads, self.sizes.value_dim, self.sizes.key_dim)
        return self.conv1d.make_cache(), RecurrentState(shape)

    def __call__(self, x: mx.array, cache: tuple[RecurrentState, RecurrentState]) -> mx.array:
        sizes = self.sizes
        projections = (self.in_proj_qkv, self.in_proj_z, self.in_proj_a, self.in_proj_b)
        features, gate, step, rate = (widened(projection(x)) for projection in projections)
        features = self.activation(self.conv1d(features, cache[0]))
        matching, values = mx.split(features, [2 * sizes.key_heads * sizes.key_dim], axis=-1)
        queries, keys = self._queries_and_keys(matching)  # (batch, length, heads, key_dim)
        values = mx.unflatten(values, -1, (sizes.value_heads, sizes.value_dim))

        decay = mx.exp(-mx.exp(widened(self.A_log)) * nn.softplus(step + self.dt_bias))
        y = cache[1].scan(_delta_rule, queries, keys, values, decay, mx.sigmoid(rate))
        y = gated(self.gate, gate, self.norm(y).flatten(-2), training=self.training)
        return self.out_proj(y.astype(x.dtype))

    def _queries_and_keys(self, features: mx.array) -> tuple[mx.array, ...]:
        """Each of length 1. The op pairs neighbouring heads, so tiled ones get a copy each."""
        heads, dims = self.sizes.key_heads, self.sizes.key_dim
        shrink = mx.full((dims,), dims**-0.5, features.dtype)
        both = mx.unflatten(features, -1, (2, heads, dims))
        both = mx.fast.rms_norm(both, shrink, _LENGTH_EPS / dims)
        if self.sizes.tiled:
            both = mx.tile(both, (self.sizes.value_heads // heads, 1))
        return mx.unstack(both, axis=2)


def _delta_rule(state: mx.array, *inputs: mx.array) -> tuple[mx.array, mx.array]:
    queries, keys, values, decay, rate = inputs
    y, state = mx.fast.gated_delta_update(queries, keys, values, decay, rate, state)
    return y, state
