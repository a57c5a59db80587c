"""Attention, and the encoder and decoder of the original transformer.

Inputs are (batch, steps, dims). A mask is additive or boolean and broadcasts to (batch, heads,
queries, keys); or it is "causal", or `None`.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import lazulite.core as mx
from lazulite.nn._checks import require_positive
from lazulite.nn.layers.activations import relu
from lazulite.nn.layers.base import Module
from lazulite.nn.layers.dropout import Dropout
from lazulite.nn.layers.linear import Linear
from lazulite.nn.layers.normalization import LayerNorm
from lazulite.nn.utils import checkpoint as checkpointed

_Mask: TypeAlias = mx.array | str | None
_Function: TypeAlias = Callable[[mx.array], mx.array]


class MultiHeadAttention(Module):
    """Scaled dot-product attention between linear projections of its inputs.

    Sizes that are not given are `dims`, but values come in with the keys' size. Queries and keys
    are projected to `dims`, values to `value_dims`, and the result to `value_output_dims`.
    """

    def __init__(
        self,
        dims: int,
        num_heads: int,
        query_input_dims: int | None = None,
        key_input_dims: int | None = None,
        value_input_dims: int | None = None,
        value_dims: int | None = None,
        value_output_dims: int | None = None,
        bias: bool = False,
    ) -> None:
        super().__init__()
        require_positive(self, num_heads=num_heads)
        key_input_dims = key_input_dims or dims
        value_dims = value_dims or dims
        for size in (dims, value_dims):
            if size % num_heads:
                raise ValueError(
                    f"[MultiHeadAttention] {size} features are not divisible by {num_heads} heads."
                )
        self.num_heads = num_heads
        self.query_proj = Linear(query_input_dims or dims, dims, bias)
        self.key_proj = Linear(key_input_dims, dims, bias)
        self.value_proj = Linear(value_input_dims or key_input_dims, value_dims, bias)
        self.out_proj = Linear(value_dims, value_output_dims or dims, bias)

    def _split_heads(self, x: mx.array) -> mx.array:
        if x.ndim != 3:
            raise ValueError(
                "[MultiHeadAttention] Inputs must have 3 dimensions, (batch, steps, features), "
                f"not {x.ndim}."
            )
        return mx.unflatten(x, -1, (self.num_heads, -1)).swapaxes(1, 2)

    def __call__(
        self, queries: mx.array, keys: mx.array, values: mx.array, mask: _Mask = None
    ) -> mx.array:
        q = self._split_heads(self.query_proj(queries))  # (batch, heads, steps, head_dims)
        k = self._split_heads(self.key_proj(keys))
        v = self._split_heads(self.value_proj(values))
        y = mx.fast.scaled_dot_product_attention(q, k, v, scale=q.shape[-1] ** -0.5, mask=mask)
        return self.out_proj(mx.flatten(y.swapaxes(1, 2), -2))

    @staticmethod
    def create_additive_causal_mask(N: int, dtype: mx.Dtype = mx.float32) -> mx.array:
        """(N, N): zero where a step may look, and the type's lowest number at later steps."""
        steps = mx.arange(N)
        return (steps[:, None] < steps).astype(dtype) * mx.finfo(dtype).min


class _Layer(Module):
    norm_first: bool

    def _residual(self, x: mx.array, norm: LayerNorm, branch: _Function) -> mx.array:
        return x + branch(norm(x)) if self.norm_first else norm(x + branch(x))


class TransformerEncoderLayer(_Layer):
    """Self-attention, then an MLP, each with a residual connection. See `Transformer`."""

    def __init__(
        self,
        dims: int,
        num_heads: int,
        mlp_dims: int | None = None,
        dropout: float = 0.0,
        activation: _Function = relu,
        norm_first: bool = True,
    ) -> None:
        super().__init__()
        mlp_dims = mlp_dims or 4 * dims
        self.attention = MultiHeadAttention(dims, num_heads)
        self.ln1 = LayerNorm(dims)
        self.ln2 = LayerNorm(dims)
        self.linear1 = Linear(dims, mlp_dims)
        self.linear2 = Linear(mlp_dims, dims)
        self.dropout1 = Dropout(dropout)
        self.dropout2 = Dropout(dropout)
        self.activation = activation
        self.norm_first = norm_first

    def _mlp(self, x: mx.array) -> mx.array:
        return self.linear2(self.dropout2(self.activation(self.linear1(x))))

    def __call__(self, x: mx.array, mask: _Mask) -> mx.array:
        x = self._residual(x, self.ln1, lambda y: self.dropout1(self.attention(y, y, y, mask)))
        return self._residual(x, self.ln2, self._mlp)


class TransformerDecoderLayer(_Layer):
    """Self-attention, attention to `memory`, then an MLP. See `Transformer`."""

    def __init__(
        self,
        dims: int,
        num_heads: int,
        mlp_dims: int | None = None,
        dropout: float = 0.0,
        activation: _Function = relu,
        norm_first: bool = True,
    ) -> None:
        super().__init__()
        mlp_dims = mlp_dims or 4 * dims
        self.self_attention = MultiHeadAttention(dims, num_heads)
        self.cross_attention = MultiHeadAttention(dims, num_heads)
        self.ln1 = LayerNorm(dims)
        self.ln2 = LayerNorm(dims)
        self.ln3 = LayerNorm(dims)
        self.linear1 = Linear(dims, mlp_dims)
        self.linear2 = Linear(mlp_dims, dims)
        self.dropout1 = Dropout(dropout)
        self.dropout2 = Dropout(dropout)
        self.dropout3 = Dropout(dropout)
        self.activation = activation
        self.norm_first = norm_first

    def _mlp(self, x: mx.array) -> mx.array:
        return self.linear2(self.dropout3(self.activation(self.linear1(x))))

    def __call__(
        self, x: mx.array, memory: mx.array, x_mask: _Mask, memory_mask: _Mask
    ) -> mx.array:
        def attend_to_self(y: mx.array) -> mx.array:
            return self.dropout1(self.self_attention(y, y, y, x_mask))

        def attend_to_memory(y: mx.array) -> mx.array:
            return self.dropout2(self.cross_attention(y, memory, memory, memory_mask))

        x = self._residual(x, self.ln1, attend_to_self)
        x = self._residual(x, self.ln2, attend_to_memory)
        return self._residual(x, self.ln3, self._mlp)


class _Stack(Module):
    def __init__(self, layers: list[Module], dims: int, checkpoint: bool) -> None:
        super().__init__()
        self.layers = layers
        self.ln = LayerNorm(dims)
        self.checkpoint = checkpoint

    def _run(self, x: mx.array, *context: _Mask) -> mx.array:
        for layer in self.layers:
            x = (checkpointed(layer) if self.checkpoint else layer)(x, *context)
        return self.ln(x)


class TransformerEncoder(_Stack):
    """A stack of `TransformerEncoderLayer`s, and a last layer norm."""

    def __init__(
        self,
        num_layers: int,
        dims: int,
        num_heads: int,
        mlp_dims: int | None = None,
        dropout: float = 0.0,
        activation: _Function = relu,
        norm_first: bool = True,
        checkpoint: bool = False,
    ) -> None:
        settings = (dims, num_heads, mlp_dims, dropout, activation, norm_first)
        super().__init__(
            [TransformerEncoderLayer(*settings) for _ in range(num_layers)], dims, checkpoint
        )

    def __call__(self, x: mx.array, mask: _Mask) -> mx.array:
        return self._run(x, mask)


class TransformerDecoder(_Stack):
    """A stack of `TransformerDecoderLayer`s, and a last layer norm."""

    def __init__(
        self,
        num_layers: int,
        dims: int,
        num_heads: int,
        mlp_dims: int | None = None,
        dropout: float = 0.0,
        activation: _Function = relu,
        norm_first: bool = True,
        checkpoint: bool = False,
    ) -> None:
        settings = (dims, num_heads, mlp_dims, dropout, activation, norm_first)
        super().__init__(
            [TransformerDecoderLayer(*settings) for _ in range(num_layers)], dims, checkpoint
        )

    def __call__(
        self, x: mx.array, memory: mx.array, x_mask: _Mask, memory_mask: _Mask
    ) -> mx.array:
        return self._run(x, memory, x_mask, memory_mask)


class Transformer(Module):
    """An encoder of `src`, and a decoder of `tgt` that attends to its result.

    `mlp_dims` is `4 * dims` unless given. Dropout follows each attention and activation. Norms
    come before each branch if `norm_first`, and otherwise after its sum. With `checkpoint`, each
    layer is computed again in the backward pass, which saves memory.
    """

    def __init__(
        self,
        dims: int = 512,
        num_heads: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        mlp_dims: int | None = None,
        dropout: float = 0.0,
        activation: _Function = relu,
        custom_encoder: Any | None = None,
        custom_decoder: Any | None = None,
        norm_first: bool = True,
        checkpoint: bool = False,
    ) -> None:
        super().__init__()
        settings = (dims, num_heads, mlp_dims, dropout, activation, norm_first, checkpoint)
        if custom_encoder is None:
            custom_encoder = TransformerEncoder(num_encoder_layers, *settings)
        if custom_decoder is None:
            custom_decoder = TransformerDecoder(num_decoder_layers, *settings)
        self.encoder: Callable[..., mx.array] = custom_encoder
        self.decoder: Callable[..., mx.array] = custom_decoder

    def __call__(
        self, src: mx.array, tgt: mx.array, src_mask: _Mask, tgt_mask: _Mask, memory_mask: _Mask
    ) -> mx.array:
        return self.decoder(tgt, self.encoder(src, src_mask), tgt_mask, memory_mask)
