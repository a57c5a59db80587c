"""Layers whose weights are quantized, and the function that puts them into a model."""

import math
from collections.abc import Callable
from typing import Any, Self

import lazulite.core as mx
from lazulite.core.ops.block_types import BLOCK_TYPES, block_type
from lazulite.core.ops.packing import AnyLayout, Layout, check_packed
from lazulite.core.ops.rounding import Rounding
from lazulite.nn._checks import require_positive
from lazulite.nn.layers.base import Module
from lazulite.utils import tree_map_with_path


class _Packed(Module):
    """A matrix in the layout of `mx.quantize`, or in the blocks of a GGUF type."""

    weight: mx.array
    scales: Any  # An array, or None for blocks.
    biases: Any  # An array in the affine mode, and None in the others.
    group_size: int
    bits: Any  # For blocks, a float that counts their scales too.
    mode = "affine"
    # A model file may store its scales in a dtype that says nothing about how the model computes.
    _scales_promote = True
    _activation_bits = 16

    @classmethod
    def _bare(cls, bias: mx.array | None) -> Self:
        """A layer with no matrix yet."""
        packed = cls.__new__(cls)
        Module.__init__(packed)
        if bias is not None:
            packed.bias = bias
        return packed

    @classmethod
    def _like(cls, layer: Module) -> Self:
        return cls._bare(layer.get("bias")).train(layer.training)

    def _hold_blocks(self, blocks: mx.array, mode: str) -> Self:
        name = type(self).__name__
        kind = block_type(name, mode, blocks)
        if blocks.ndim != 2:
            raise ValueError(f"[{name}] Expected one matrix of blocks, not shape {blocks.shape}.")
        if "bias" in self and self.bias.shape != blocks.shape[:1]:
            raise ValueError(
                f"[{name}] A bias of shape {self.bias.shape} does not fit {len(blocks)} outputs."
            )
        self.weight, self.scales, self.biases = blocks, None, None
        self.group_size, self.bits, self.mode = kind.group_size, kind.bits, mode
        return self.freeze()

    def _quantize(self, w: mx.array, group_size: int | None, bits: int | None, mode: str) -> Self:
        self.group_size, self.bits, self.mode = Layout.read(
            type(self).__name__, group_size, bits, mode
        )
        self.weight, self.scales, *biases = mx.quantize(w, group_size, bits, mode)
        self.biases = biases[0] if biases else None
        if "bias" in self:  # It comes last among the parameters.
            self["bias"] = self.pop("bias")
        return self.freeze()

    def _layout(self) -> AnyLayout:
        return BLOCK_TYPES.get(self.mode) or Layout(self.group_size, self.bits, self.mode)

    def _parts(self) -> list[mx.array]:
        return [part for part in (self.weight, self.scales, self.biases) if part is not None]

    def _shape(self) -> tuple[int, int]:
        return self.weight.shape[0], self._layout().columns(self.weight.shape[1])

    def _layout_repr(self) -> str:
        return f"group_size={self.group_size}, bits={self.bits}, mode={self.mode}"

    def _statistics(self) -> tuple[str, ...]:
        return ("weight",) if self.mode == "affine" or self.scales is None else ("weight", "scales")

    def _multiply(self, x: mx.array) -> mx.array:
        if self.mode == "affine" and self._scales_promote and x.dtype is not self.scales.dtype:
            x = x.astype(mx.result_type(x, self.scales))
        rounding = Rounding.of_layer(self._activation_bits)
        return self._layout().multiply(x, self._parts(), transpose=True, rounding=rounding)


class QuantizedLinear(_Packed):
    """A `Linear` whose matrix is `weight`, `scales` and `biases`, as `mx.quantize` returns them.

    It starts frozen. `unfreeze` lets all but the packed `weight` be trained.
    """

    bias: mx.array

    def __init__(
        self,
        input_dims: int,
        output_dims: int,
        bias: bool = True,
        group_size: int | None = None,
        bits: int | None = None,
        mode: str = "affine",
    ) -> None:
        super().__init__()
        require_positive(self, input_dims=input_dims)
        if bias:
            self.bias = mx.zeros((output_dims,))
        bound = math.sqrt(1 / input_dims)
        weight = mx.random.uniform(-bound, bound, (output_dims, input_dims))
        self._quantize(weight, group_size, bits, mode)

    @classmethod
    def from_linear(
        cls,
        linear_layer: Module,
        group_size: int | None = None,
        bits: int | None = None,
        mode: str = "affine",
    ) -> Self:
        """The layer with the weight of `linear_layer` quantized, and its bias as it is."""
        return cls._like(linear_layer)._quantize(linear_layer.weight, group_size, bits, mode)

    @classmethod
    def from_blocks(cls, blocks: mx.array, mode: str, bias: mx.array | None = None) -> Self:
        """The layer whose `weight` is these blocks of a GGUF type, as `mx.load_blocks` gives."""
        return cls._bare(bias)._hold_blocks(blocks, mode)

    def _extra_repr(self) -> str:
        output_dims, input_dims = self._shape()
        sizes = f"input_dims={input_dims}, output_dims={output_dims}"
        return f"{sizes}, bias={'bias' in self}, {self._layout_repr()}"

    def __call__(self, x: mx.array) -> mx.array:
        y = self._multiply(x)
        return y + self.bias if "bias" in self else y


class QuantizedEmbedding(_Packed):
    """An `Embedding` whose table is quantized. Only the rows that are looked up are expanded."""

    def __init__(
        self,
        num_embeddings: int,
        dims: int,
        group_size: int | None = None,
        bits: int | None = None,
        mode: str = "affine",
    ) -> None:
        super().__init__()
        require_positive(self, dims=dims)
        weight = mx.random.normal((num_embeddings, dims), scale=math.sqrt(1 / dims))
        self._quantize(weight, group_size, bits, mode)

    @classmethod
    def from_embedding(
        cls,
        embedding_layer: Module,
        group_size: int | None = None,
        bits: int | None = None,
        mode: str = "affine",
    ) -> Self:
        """The layer with the table of `embedding_layer` quantized."""
        return cls._like(embedding_layer)._quantize(embedding_layer.weight, group_size, bits, mode)

    @classmethod
    def from_blocks(cls, blocks: mx.array, mode: str) -> Self:
        """The layer whose `weight` is these blocks of a GGUF type. Its vectors are float32."""
        return cls._bare(None)._hold_blocks(blocks, mode)

    @property
    def num_embeddings(self) -> int:
        """How many vectors the table holds."""
        return self._shape()[0]

    @property
    def dims(self) -> int:
        """The size of each vector."""
        return self._shape()[1]

    def _extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.dims}, {self._layout_repr()}"

    def __call__(self, x: mx.array) -> mx.array:
        rows = self._layout().decode([part[x] for part in self._parts()])
        if self.scales is None:
            return rows
        return rows.astype(self.scales.dtype if self.mode == "affine" else mx.bfloat16)

    def as_linear(self, x: mx.array) -> mx.array:
        """Scores `x` against every vector: the output layer of a model with tied weights."""
        return self._multiply(x)


class QQLinear(Module):
    """A `Linear` with no bias that quantizes its input as well as its weight, as `mx.qqmm` does.

    While it trains, `weight` is dense and has a gradient. `eval` packs it and adds `scales`, and
    `train` expands it again, to bfloat16.
    """

    weight: mx.array
    scales: mx.array

    def __init__(
        self,
        input_dims: int,
        output_dims: int,
        group_size: int | None = None,
        bits: int | None = None,
        mode: str = "nvfp4",
    ) -> None:
        super().__init__()
        require_positive(self, input_dims=input_dims)
        self.group_size, self.bits, self.mode = Layout.read("QQLinear", group_size, bits, mode)
        if mode == "affine" or input_dims % self.group_size:
            raise ValueError(
                "[QQLinear] Expected nvfp4, mxfp4 or mxfp8, with groups that divide the input, but "
                f"received {mode} in groups of {self.group_size} for {input_dims} inputs."
            )
        bound = math.sqrt(1 / input_dims)
        self.weight = mx.random.uniform(-bound, bound, (output_dims, input_dims))

    @classmethod
    def from_linear(
        cls,
        linear_layer: Module,
        group_size: int | None = None,
        bits: int | None = None,
        mode: str = "nvfp4",
    ) -> Self:
        """The layer with the weight and the training mode of `linear_layer`."""
        if "bias" in linear_layer:
            raise NotImplementedError("[QQLinear] The layer has a bias, which is not supported.")
        output_dims, input_dims = linear_layer.weight.shape
        layer = cls(input_dims, output_dims, group_size, bits, mode)
        layer.weight = linear_layer.weight
        return layer.train(linear_layer.training)

    @property
    def _quantized(self) -> bool:
        return "scales" in self

    def quantize(self) -> None:
        """Packs the weight, unless it is packed."""
        if not self._quantized:
            self.weight, self.scales = mx.quantize(self.weight, mode=self.mode)

    def dequantize(self) -> None:
        """Expands the weight, if it is packed."""
        if self._quantized:
            self.weight = mx.dequantize(self.weight, self.pop("scales"), mode=self.mode)

    def _set_training_mode(self, mode: bool) -> None:
        super()._set_training_mode(mode)
        (self.dequantize if mode else self.quantize)()

    def _extra_repr(self) -> str:
        output_dims, width = self.weight.shape
        return (
            f"input_dims={width * 32 // self.bits if self._quantized else width}, "
            f"output_dims={output_dims}, group_size={self.group_size}, bits={self.bits}, "
            f"mode={self.mode}"
        )

    def __call__(self, x: mx.array) -> mx.array:
        return mx.qqmm(x, self.weight, self.get("scales"), mode=self.mode)


def quantize(
    model: Module,
    group_size: int | None = None,
    bits: int | None = None,
    *,
    mode: str = "affine",
    quantize_input: bool = False,
    class_predicate: Callable[[str, Module], bool | dict[str, Any]] | None = None,
) -> None:
    """Replaces each leaf module of `model` that has a `to_quantized` method with its result.

    `class_predicate(path, module)` picks the modules instead, and may answer with a dict of
    arguments for `to_quantized`. If one module cannot be quantized, none is replaced. With
    `quantize_input`, linear layers become `QQLinear`.
    """
    Layout.read("quantize", group_size, bits, mode)
    common: dict[str, Any] = {"group_size": group_size, "bits": bits, "mode": mode}
    if quantize_input:  # A module of one's own need not know this argument.
        common["quantize_input"] = True

    def replacement(path: str, module: Module) -> Any:
        is_able = hasattr(module, "to_quantized")
        choice = class_predicate(path, module) if class_predicate else is_able
        if not choice:
            return module
        if not is_able:
            raise ValueError(
                f"[quantize] {path} is a {type(module).__name__}, which has no `to_quantized`."
            )
        arguments = dict(choice) if isinstance(choice, dict) else common
        if not arguments.get("quantize_input", True):
            del arguments["quantize_input"]
        try:
            return module.to_quantized(**arguments)
        except ValueError as error:
            raise ValueError(f"{error} The layer is {path}.") from None

    leaves = model.leaf_modules()
    model.update_modules(tree_map_with_path(replacement, leaves, is_leaf=Module.is_module))


def with_packed_weight(
    layer: Module,
    weight: mx.array,
    scales: mx.array,
    biases: mx.array | None,
    group_size: int,
    bits: int,
    mode: str = "affine",
) -> QuantizedLinear | QuantizedEmbedding:
    """A linear layer or an embedding, with a matrix that is quantized already in place of its own.

    Products have the dtype of their input, whatever the scales' is.
    """
    kind = _twin(layer)
    check_packed(kind.__name__, weight, scales, biases, group_size, bits)
    packed = kind._like(layer)
    packed.weight, packed.scales, packed.biases = weight, scales, biases
    packed.group_size, packed.bits, packed.mode = group_size, bits, mode
    packed._scales_promote = False
    return packed.freeze()


def with_blocks(layer: Module, blocks: mx.array, mode: str) -> QuantizedLinear | QuantizedEmbedding:
    """A linear layer or an embedding, with the blocks of a GGUF type in place of its matrix."""
    return _twin(layer)._like(layer)._hold_blocks(blocks, mode)


def _twin(layer: Module) -> type[QuantizedLinear] | type[QuantizedEmbedding]:
    return QuantizedEmbedding if hasattr(layer, "as_linear") else QuantizedLinear
