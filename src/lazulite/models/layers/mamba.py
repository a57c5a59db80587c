"""Mamba-2's mixer: a state space model, whose steps depend on its input (Dao and Gu, 2024)."""

import math
from dataclasses import dataclass

import lazulite.core as mx
from lazulite import nn
from lazulite.models.layers.convolution import ShortConvolution
from lazulite.models.layers.feed_forward import Activation, gated
from lazulite.models.layers.norms import widened
from lazulite.models.state import RecurrentState


def initial_decay(heads: int) -> tuple[mx.array, mx.array]:
    """`A_log` and `dt_bias` over the paper's range: heads remember up to a thousand positions."""
    steps = mx.exp(mx.linspace(math.log(0.001), math.log(0.1), heads))
    return mx.log(mx.linspace(1, 16, heads)), mx.log(mx.expm1(steps))


@dataclass(frozen=True)
class MambaSizes:
    """Each of a head's features has a state of `state_dim`. A group of heads shares B and C."""

    heads: int
    head_dim: int
    state_dim: int
    groups: int
    conv_width: int

    @property
    def inner_dims(self) -> int:
        """The features of all the heads."""
        return self.heads * self.head_dim

    @property
    def channels(self) -> int:
        """Those features, B and C together."""
        return self.inner_dims + 2 * self.groups * self.state_dim


class GroupedNorm(nn.Module):
    """RMSNorm of each of `groups` equal runs of features, in float32."""

    def __init__(self, dims: int, groups: int, eps: float) -> None:
        super().__init__()
        self.weight, self.groups, self.eps = mx.ones((dims,)), groups, eps

    def __call__(self, x: mx.array) -> mx.array:
        return normalized_in_groups(x, self.groups, self.eps) * self.weight


def normalized_in_groups(x: mx.array, groups: int, eps: float) -> mx.array:
    """`x` in float32, with a root mean square of 1 in each of `groups` equal runs of features."""
    return mx.fast.rms_norm(mx.unflatten(widened(x), -1, (groups, -1)), None, eps).flatten(-2)


class Mamba2(nn.Module):
    """A convolution and the selective scan, whose output is gated and then normalized.

    Args:
        activation: Follows the convolution.
        bias, conv_bias: Whether the two projections have biases, and whether the convolution does.
        step_limits: The least and the greatest step in time.
    """

    def __init__(
        self,
        dims: int,
        sizes: MambaSizes,
        eps: float,
        *,
        activation: Activation = nn.silu,
        bias: bool = False,
        conv_bias: bool = True,
        step_limits: tuple[float, float] = (0, math.inf),
    ) -> None:
        super().__init__()
        self.sizes, self.activation = sizes, activation
        self.least_step, self.greatest_step = step_limits
        self.in_proj = nn.Linear(dims, sizes.inner_dims + sizes.channels + sizes.heads, bias=bias)
        self.conv1d = ShortConvolution(sizes.channels, sizes.conv_width, conv_bias)
        self.A_log, self.dt_bias = initial_decay(sizes.heads)
        self.D = mx.ones((sizes.heads,))
        self.norm = GroupedNorm(sizes.inner_dims, sizes.groups, eps)
        self.out_proj = nn.Linear(sizes.inner_dims, dims, bias=bias)

    def make_cache(self) -> tuple[RecurrentState, RecurrentState]:
        """The convolution's last inputs, and the states of the heads."""
        shape = (self.sizes.heads, self.sizes.head_dim, self.sizes.state_dim)
        return self.conv1d.make_cache(), RecurrentState(shape)

    def __call__(self, x: mx.array, cache: tuple[RecurrentState, RecurrentState]) -> mx.array:
        sizes, inner = self.sizes, self.sizes.inner_dims
        projected = widened(self.in_proj(x))
        gate, features, steps = mx.split(projected, [inner, inner + sizes.channels], axis=-1)
        features = self.activation(self.conv1d(features, cache[0]))
        inputs, maps = mx.split(features, [inner], axis=-1)
        inputs = mx.unflatten(inputs, -1, (sizes.heads, sizes.head_dim))
        b, c = mx.unstack(mx.unflatten(maps, -1, (2, sizes.groups, sizes.state_dim)), axis=2)
        steps = mx.clip(nn.softplus(steps + self.dt_bias), self.least_step, self.greatest_step)

        y = cache[1].scan(self._scan, inputs, steps, b, c).flatten(-2)
        y = self.norm(gated(nn.silu, gate, y, training=self.training))
        return self.out_proj(y.astype(x.dtype))

    def _scan(self, state: mx.array, *inputs: mx.array) -> tuple[mx.array, mx.array]:
        x, steps, b, c = inputs
        rates = -mx.exp(widened(self.A_log))
        y, state = mx.fast.selective_scan(x, steps, rates, b, c, self.D, state)
        return y, state
