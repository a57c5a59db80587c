"""The short causal convolution, which mixes each channel with its own recent past."""

import lazulite.core as mx
from lazulite import nn
from lazulite.models.state import RecurrentState


class ShortConvolution(nn.Module):
    """A depthwise convolution over the last `width` positions of (batch, length, dims).

    `weight` is (dims, 1, width), as in PyTorch. Its last tap weighs the present position.
    """

    def __init__(self, dims: int, width: int, bias: bool = False) -> None:
        super().__init__()
        self.weight = mx.random.uniform(-(width**-0.5), width**-0.5, (dims, 1, width))
        if bias:
            self.bias = mx.zeros((dims,))

    def make_cache(self) -> RecurrentState:
        """The inputs before the present one."""
        dims, _, width = self.weight.shape
        return RecurrentState((width - 1, dims))

    def __call__(self, x: mx.array, cache: RecurrentState) -> mx.array:
        return cache.scan(self._step, x)

    def _step(self, past: mx.array, x: mx.array) -> tuple[mx.array, mx.array]:
        y, past = mx.fast.causal_conv1d(x, self.weight.squeeze(1), self.get("bias"), past)
        return y, past
