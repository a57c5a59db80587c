"""Between a quantized matrix and the layer that multiplies by it as it is."""

from dataclasses import replace
from functools import partial

import lazulite.core as mx
from lazulite import nn
from lazulite.core.ops.block_types import BLOCK_TYPES
from lazulite.core.ops.minifloats import BLOCK_FORMATS
from lazulite.core.ops.packing import FP8, Layout
from lazulite.core.ops.rounding import Rounding
from lazulite.formats import Blocks, Minifloats, Packed, Quantized
from lazulite.formats.matrices import Float8, Reordered
from lazulite.models.layers.experts import ExpertLinear
from lazulite.nn.layers.quantized import with_blocks, with_packed_weight
from lazulite.utils import tree_flatten

PLAIN = (nn.Linear, nn.Embedding)
# What the layers of a loaded model round their activations to, as llama.cpp does.
_ACTIVATION_BITS = 8


class AdjustedLinear(nn.Module):
    """A quantized layer whose inputs are put in `order`, or whose outputs have `factors`.

    That holds GPTQ's act-order, and FP8 with a scale for each row, with no change to a value. FP8
    in blocks needs only its bias added.
    """

    def __init__(self, packed: nn.Module, **arrays: mx.array) -> None:
        super().__init__()
        self.packed = packed
        for name, array in arrays.items():
            setattr(self, name, array)
        self.freeze()

    def __call__(self, x: mx.array, *chosen: mx.array) -> mx.array:
        dtype = x.dtype
        if "order" in self:
            x = mx.take_along_axis(x, self.order[chosen], -1) if chosen else x[..., self.order]
        if "factors" in self:
            # Before its factors, a product may be too large for float16.
            y = self.packed(x.astype(mx.float32), *chosen) * self.factors[chosen]
        else:
            y = self.packed(x, *chosen)
        output: mx.array = y + self.bias[chosen] if "bias" in self else y
        return output.astype(dtype)


class AdjustedExperts(AdjustedLinear):
    """The same with a matrix, an order and factors for each expert."""


class _Float8Product(nn.Module):
    """FP8 in blocks, which none of MLX's modes holds."""

    def __init__(self, matrix: Float8) -> None:
        super().__init__()
        self.weight, self.scales = mx.view(mx.contiguous(matrix.codes), mx.uint32), matrix.scales

    def _statistics(self) -> tuple[str, ...]:
        return "weight", "scales"

    def __call__(self, x: mx.array, *chosen: mx.array) -> mx.array:
        parts, rounding = (self.weight, self.scales), Rounding.of_layer(_ACTIVATION_BITS)
        return FP8.multiply(x, parts, *chosen, transpose=True, rounding=rounding)


_ADJUSTED: dict[type[nn.Module], type[AdjustedLinear]] = {
    nn.Linear: AdjustedLinear,
    ExpertLinear: AdjustedExperts,
}


def can_pack(layer: nn.Module | None) -> bool:
    """Whether `layer` has a twin that multiplies by a quantized weight as it is."""
    # A subclass may compute something else, which its twin would lose.
    return type(layer) in PLAIN or hasattr(layer, "with_packed_weight")


def packed_layer(layer: nn.Module, stored: Packed, *, may_adjust: bool) -> nn.Module | None:
    """What takes the place of `layer` with the `stored` matrix as its weight, if anything can."""
    if (matrix := stored.multipliable()) is None:
        return None
    if isinstance(matrix, Reordered):
        arrays = {"order": mx.broadcast_to(matrix.order, (*matrix.shape[:-2], matrix.shape[-1]))}
        matrix = matrix.matrix
    elif isinstance(matrix, Minifloats) and matrix.factors is not None:
        arrays = {"factors": matrix.factors.squeeze(-1)}
        matrix = replace(matrix, factors=None)
    elif isinstance(matrix, Float8):
        arrays = {}
    else:
        return _twin(layer, matrix)
    if not may_adjust or type(layer) not in _ADJUSTED:
        return None
    # The bias comes after the factors.
    arrays |= {"bias": layer.pop("bias")} if "bias" in layer else {}
    return _ADJUSTED[type(layer)](_twin(layer, matrix), **arrays).train(layer.training)


def held_matrix(layer: nn.Module) -> Packed | None:
    """The matrix of a layer, if it is quantized."""
    if isinstance(layer, AdjustedLinear):
        matrix = held_matrix(layer.packed)
        if isinstance(matrix, Quantized):
            return Reordered(matrix, layer.order)
        if isinstance(matrix, Minifloats):
            return replace(matrix, factors=layer.factors[..., None])
        return matrix
    if isinstance(layer, _Float8Product):
        return Float8(mx.view(layer.weight, mx.uint8), layer.scales, FP8.group_size)
    mode = str(getattr(layer, "mode", ""))
    if "scales" in layer and "biases" in layer and hasattr(layer, "group_size"):
        return Quantized(layer.weight, layer.scales, layer.biases, layer.group_size, layer.bits)
    if "scales" in layer and mode in BLOCK_FORMATS:
        return Minifloats(layer.weight, layer.scales, Layout(layer.group_size, layer.bits, mode))
    if "weight" in layer and mode in BLOCK_TYPES:
        return Blocks(layer.weight, BLOCK_TYPES[mode])
    return None


def matrix_arrays(layer: nn.Module) -> dict[str, mx.array]:
    """The parameters of a quantized layer that make up its matrix."""
    return {name: array for name, array in tree_flatten(layer.parameters()) if name != "bias"}


def _twin(layer: nn.Module, matrix: Packed) -> nn.Module:
    if isinstance(matrix, Float8):
        return _Float8Product(matrix)
    packed: nn.Module
    pack = getattr(layer, "with_packed_weight", partial(with_packed_weight, layer))
    if isinstance(matrix, Quantized):
        packed = pack(*matrix.parts, matrix.group_size, matrix.bits)
    elif isinstance(matrix, Minifloats):
        packed = pack(matrix.weight, matrix.scales, None, *matrix.layout)
    else:
        assert isinstance(matrix, Blocks)
        hold = getattr(layer, "with_blocks", partial(with_blocks, layer))
        packed = hold(matrix.data, matrix.layout.mode)
    packed._activation_bits = _ACTIVATION_BITS
    return packed
