"""Mixtures of experts: stacks of matrices, of which each token uses the few chosen for it."""

import math
from collections.abc import Sequence

import lazulite.core as mx
from lazulite import nn
from lazulite.core.ops.block_types import BLOCK_TYPES, block_type
from lazulite.core.ops.packing import AnyLayout, Layout
from lazulite.core.ops.rounding import Rounding
from lazulite.models.layers.feed_forward import Activation, gated

_PARTS = ("weight", "scales", "biases")


class Router(nn.Module):
    """Scores the experts for each token, in float32.

    It is no `nn.Linear`, so it is neither quantized nor adapted: it is small, and a slight change
    of its scores would send a token to other experts.
    """

    def __init__(self, dims: int, experts: int, bias: bool = False) -> None:
        super().__init__()
        self.weight = mx.random.uniform(-(dims**-0.5), dims**-0.5, (experts, dims))
        if bias:
            self.bias = mx.zeros((experts,))

    def __call__(self, x: mx.array) -> mx.array:
        x = x.astype(mx.float32)
        # In these forms, float32 terms are added in the same order for any number of tokens.
        if len(self.weight) == 1:
            scores = (x * self.weight).sum(-1, keepdims=True)
        else:
            scores = x @ mx.contiguous(self.weight.T)
        return scores + self.bias if "bias" in self else scores


def expert_products(x: mx.array, weight: mx.array, chosen: mx.array) -> mx.array:
    """`x[..., i, :] @ weight[chosen[..., i]].T`, as one product for each expert in use."""
    return mx.gather_mm(x[..., None, :], weight.swapaxes(1, 2), rhs_indices=chosen).squeeze(-2)


class ExpertLinear(nn.Module):
    """A linear layer for each expert, with `weight` of shape (experts, output_dims, input_dims).

    It is called with `chosen` (..., k), the experts of each token, and with `x` of shape
    (..., k, input_dims), or (..., 1, input_dims) if they share it. It gives (..., k, output_dims).
    """

    def __init__(self, experts: int, input_dims: int, output_dims: int, bias: bool = False) -> None:
        super().__init__()
        bound = math.sqrt(1 / input_dims)
        self.weight = mx.random.uniform(-bound, bound, (experts, output_dims, input_dims))
        if bias:
            self.bias = mx.random.uniform(-bound, bound, (experts, output_dims))

    def _extra_repr(self) -> str:
        experts, output_dims, input_dims = self.weight.shape
        return f"{experts=}, {input_dims=}, {output_dims=}, bias={'bias' in self}"

    def __call__(self, x: mx.array, chosen: mx.array) -> mx.array:
        y = expert_products(x, self.weight, chosen)
        return y + self.bias[chosen] if "bias" in self else y

    def to_quantized(
        self, group_size: int | None = None, bits: int | None = None, mode: str = "affine"
    ) -> "QuantizedExpertLinear":
        """The layer with its matrices quantized, for `nn.quantize`."""
        layout = Layout.read("ExpertLinear", group_size, bits, mode)
        return QuantizedExpertLinear(self, layout, mx.quantize(self.weight, *layout))

    def with_packed_weight(
        self,
        weight: mx.array,
        scales: mx.array,
        biases: mx.array | None,
        group_size: int,
        bits: int,
        mode: str = "affine",
    ) -> "QuantizedExpertLinear":
        """The layer with matrices that are quantized already in place of its own."""
        layout = Layout(group_size, bits, mode)
        parts = layout.parts("ExpertLinear", weight, scales, biases)
        return QuantizedExpertLinear(self, layout, parts)

    def with_blocks(self, blocks: mx.array, mode: str) -> "QuantizedExpertLinear":
        """The layer with the blocks of a GGUF type, a matrix for each expert, as its `weight`."""
        return QuantizedExpertLinear(self, block_type("ExpertLinear", mode, blocks), (blocks,))


class QuantizedExpertLinear(nn.Module):
    """An `ExpertLinear` with packed matrices in place of those of `layer`. It starts frozen."""

    _activation_bits = 16

    def __init__(self, layer: nn.Module, layout: AnyLayout, parts: Sequence[mx.array]) -> None:
        super().__init__()
        layout.check("QuantizedExpertLinear", parts)
        shape = (*parts[0].shape[:-1], layout.columns(parts[0].shape[-1]))
        if shape != layer.weight.shape:
            raise ValueError(
                f"[QuantizedExpertLinear] The packed matrices stand for the shape {shape}, but "
                f"the layer's have {layer.weight.shape}."
            )
        for name, part in zip(_PARTS, parts, strict=False):
            setattr(self, name, part)
        self.group_size, self.bits, self.mode = layout.group_size, layout.bits, layout.mode
        if "bias" in layer:
            self.bias = layer.bias
        self.train(layer.training).freeze()

    def _layout(self) -> AnyLayout:
        return BLOCK_TYPES.get(self.mode) or Layout(self.group_size, int(self.bits), self.mode)

    def _statistics(self) -> tuple[str, ...]:
        return ("weight", "scales") if "scales" in self and self.mode != "affine" else ("weight",)

    def _extra_repr(self) -> str:
        experts, output_dims, width = self.weight.shape
        return (
            f"{experts=}, input_dims={self._layout().columns(width)}, {output_dims=}, "
            f"bias={'bias' in self}, group_size={self.group_size}, bits={self.bits}, "
            f"mode={self.mode}"
        )

    def __call__(self, x: mx.array, chosen: mx.array) -> mx.array:
        parts = [self[name] for name in _PARTS if name in self]
        rounding = Rounding.of_layer(self._activation_bits)
        y = self._layout().multiply(x, parts, chosen, transpose=True, rounding=rounding)
        return y + self.bias[chosen] if "bias" in self else y


def top_experts(scores: mx.array, count: int) -> tuple[mx.array, mx.array]:
    """The `count` experts that score highest for each token, best first, and their scores."""
    chosen = mx.stop_gradient(mx.argsort(-scores, axis=-1)[..., :count])
    return chosen, mx.take_along_axis(scores, chosen, axis=-1)


def mixed(outputs: mx.array, weights: mx.array) -> mx.array:
    """The sum of the experts' `outputs` (..., k, dims), each times its weight (..., k)."""
    # Unlike a reduction, a product adds in the same order for any number of tokens.
    return (weights[..., None, :] @ outputs).squeeze(-2).astype(outputs.dtype)


class Experts(nn.Module):
    """Gated feed-forward networks, of which each token takes a weighted few.

    It is called with `x` (..., dims), and with `chosen` and `weights` (..., k) from the family's
    own routing rule.
    """

    def __init__(
        self,
        experts: int,
        dims: int,
        hidden_dims: int,
        *,
        activation: Activation = nn.silu,
        bias: bool = False,
    ) -> None:
        super().__init__()
        self.activation = activation
        self.gate_proj = ExpertLinear(experts, dims, hidden_dims, bias)
        self.up_proj = ExpertLinear(experts, dims, hidden_dims, bias)
        self.down_proj = ExpertLinear(experts, hidden_dims, dims, bias)

    def __call__(self, x: mx.array, chosen: mx.array, weights: mx.array) -> mx.array:
        x = x[..., None, :]
        gate, up = self.gate_proj(x, chosen), self.up_proj(x, chosen)  # (..., k, hidden_dims)
        return mixed(self.down_proj(self.hidden(gate, up), chosen), weights)

    def hidden(self, gate: mx.array, up: mx.array) -> mx.array:
        """What the last layer is given. A subclass may combine the two otherwise."""
        return gated(self.activation, gate, up, training=self.training)
