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
        y = cache.scan(self._step, x)
        return (y + self.bias if "bias" in self else y).astype(x.dtype)

    def _step(self, past: mx.array, x: mx.array) -> tuple[mx.array, mx.array]:
        length = x.shape[1]
        seen = mx.concatenate([past, x], axis=1)  # (batch, width - 1 + length, dims)
        # A sum in a fixed order has the same bits wherever the sequence is cut.
        first, *others = (
            tap * seen[:, shift : shift + length]
            for shift, tap in enumerate(mx.unstack(self.weight[:, 0], axis=1))
        )
        return sum(others, first), seen[:, length:]
