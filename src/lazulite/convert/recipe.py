"""What a conversion does to each tensor. It holds one at a time, and lets go of its pages."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, Self, TypeAlias

import lazulite.core as mx
from lazulite.convert.budget import Budget
from lazulite.convert.calibration import Calibration, calibrate
from lazulite.convert.fusing import Fuser
from lazulite.convert.gguf_layout import GGUFLayout
from lazulite.convert.grids import AnyScheme, Scheme, quantize_matrix
from lazulite.convert.presets import MIXTURES, mixture_named
from lazulite.convert.quantization import PRESETS, Shapes, choose_schemes
from lazulite.convert.streaming import StreamedModel
from lazulite.core.io import blocks
from lazulite.core.ops.block_types import BLOCK_TYPES
from lazulite.formats import Blocks, Checkpoint, Minifloats, Packed, Quantized, Tensor, expanded
from lazulite.formats.matrices import Reordered
from lazulite.models import LanguageModel
from lazulite.models.loading import prevailing_dtype
from lazulite.models.packed_layers import can_pack

Layout: TypeAlias = Literal["mlx", "gguf"]
Progress: TypeAlias = Callable[[int, int], None]

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Recipe:
    """The options of `convert`, and the `layout` in which quantized matrices must be stored."""

    layout: Layout = "mlx"
    dtype: mx.Dtype | None = None
    preset: str | None = None
    bits: int | None = None
    group_size: int | None = None
    dequantize: bool = False
    # The ends of the names of matrices that the layout cannot hold quantized.
    unquantized: tuple[str, ...] = ()
    fuser: Fuser | None = None
    calibration: Calibration | None = None
    # It chooses the schemes in place of the `preset`, which must still be given.
    budget: Budget | None = None
    # An importance matrix, by GGUF's names.
    importance: Mapping[str, mx.array] | None = None

    def __post_init__(self) -> None:
        if self.preset is None:
            return
        mixture, is_plain = mixture_named(self.preset), self.preset.lower() in PRESETS
        if not is_plain and self.layout != "gguf":
            raise ValueError(
                f"{mixture} is one of llama.cpp's presets, which only a .gguf file holds. "
                "Write one, or choose q4 or q8."
            )
        if not is_plain and self._is_uniform:
            raise ValueError(f"{mixture} sets the bits and the groups itself.")
        if self.layout == "gguf" and (
            self.bits not in (None, 4, 8) or self.group_size not in (None, 32)
        ):
            raise ValueError(
                "In a GGUF file, the bits can be set only to 4 or 8, and the groups to 32. "
                "Choose one of llama.cpp's presets, such as Q5_K_M, or write a folder."
            )

    @property
    def file_type(self) -> int | None:
        """GGUF's number for the preset, if the file will be one of llama.cpp's mixtures."""
        if self.preset is None or self._is_uniform or self.budget is not None:
            return None
        return MIXTURES[mixture_named(self.preset)][0]

    @property
    def _is_uniform(self) -> bool:
        return self.bits is not None or self.group_size is not None

    def wide_enough_for(self, checkpoint: Checkpoint) -> Self:
        """This recipe, in float32 if no type was chosen and the model's would lose the adapter.

        All tensors are widened, since every program computes a model in one type.
        """
        if self.fuser is None or self.dtype is not None or self.preset is not None:
            return self
        dtype = prevailing_dtype(checkpoint.tensors)
        if dtype.size >= mx.float32.size:
            return replace(self, dtype=dtype)
        for name, tensor in checkpoint.tensors.items():
            if name in self.fuser:
                exact = self.fuser.exact(name, tensor)
                if self._narrowest(self.fuser, name, tensor, exact, dtype) is None:
                    _log.info(
                        "Writing float32, since %s would round the adapter's update away.",
                        dtype.name,
                    )
                    return replace(self, dtype=mx.float32)
                checkpoint.release()
        return self

    def apply(
        self, model: LanguageModel, checkpoint: Checkpoint, progress: Progress | None = None
    ) -> Iterator[tuple[str, Tensor]]:
        """The converted tensors, evaluated. It empties `checkpoint.tensors` as it goes.

        `model` is the checkpoint's, and needs no weights: its layers tell what may be quantized.
        """
        matrices = self._matrices(model, checkpoint)
        self._expand_others(checkpoint, matrices)
        schemes = self._schemes(model, checkpoint, matrices)
        done, total = 0, sum(tensor.size for tensor in checkpoint.tensors.values())
        if progress:
            progress(done, total)
        for name, tensor in self._converted(model, checkpoint, matrices, schemes):
            mx.eval(tensor if isinstance(tensor, mx.array) else tensor.parts)
            yield name, tensor
            checkpoint.release()
            done += tensor.size
            if progress:
                progress(done, total)

    def _matrices(self, model: LanguageModel, checkpoint: Checkpoint) -> Shapes:
        """The weights that may be quantized. A router or a convolution's kernel is not one."""
        packable = {f"{path}.weight" for path, layer in model.named_modules() if can_pack(layer)}
        return {
            name: tensor.shape
            for name, tensor in checkpoint.tensors.items()
            if name in packable and not name.endswith(self.unquantized)
        }

    def _expand_others(self, checkpoint: Checkpoint, matrices: Shapes) -> None:
        """Other programs quantize more, as mlx-lm does routers."""
        tensors = checkpoint.tensors
        for name, tensor in tensors.items():
            if not isinstance(tensor, mx.array) and name not in matrices:
                tensors[name] = tensor.dense(self.dtype or prevailing_dtype(tensors))

    def _schemes(
        self, model: LanguageModel, checkpoint: Checkpoint, matrices: Shapes
    ) -> Mapping[str, AnyScheme]:
        if self.preset is None:
            return {}
        staying = {n for n in matrices if not self._is_uniform and self._stays(n, checkpoint)}
        if self.budget is None:
            preset = self._preset(self.preset.lower(), model, matrices)
            schemes = {name: scheme for name, scheme in preset.items() if name not in staying}
        else:
            free = {name: shape for name, shape in matrices.items() if name not in staying}
            schemes = self._within(self.budget, model, checkpoint, free)
        if any(
            not isinstance(tensor := checkpoint.tensors[name], mx.array)
            and not (_has(tensor, scheme) or _has(_in_mlx_layout(tensor), scheme))
            for name, scheme in schemes.items()
        ):
            _log.warning(
                "%s is quantized already. Starting from its unquantized original would lose less.",
                checkpoint.path,
            )
        return schemes

    def _preset(
        self, preset: str, model: LanguageModel, matrices: Shapes
    ) -> Mapping[str, AnyScheme]:
        paths = model.paths()
        output = paths.output and f"{paths.output}.weight"
        if self.layout == "gguf" and not self._is_uniform:
            is_informed = self.calibration is not None or self.importance is not None
            return GGUFLayout(model, matrices).types(mixture_named(preset), is_informed=is_informed)
        schemes = choose_schemes(
            matrices,
            preset,
            embedding=paths.embedding and f"{paths.embedding}.weight",
            output=output,
            bits=self.bits,
            group_size=32 if self.layout == "gguf" else self.group_size,
        )
        if self.layout == "mlx":
            return schemes
        return {n: BLOCK_TYPES[f"Q{8 if n == output else s.bits}_0"] for n, s in schemes.items()}

    def _within(
        self, budget: Budget, model: LanguageModel, checkpoint: Checkpoint, matrices: Shapes
    ) -> dict[str, AnyScheme]:
        dtype = self.dtype or prevailing_dtype(checkpoint.tensors)
        stored = {
            name: expanded(tensor, dtype)
            if name in matrices or (self.dtype and isinstance(tensor, mx.array))
            else tensor
            for name, tensor in checkpoint.tensors.items()
        }
        stored |= {n: t for n, t in checkpoint.tensors.items() if n.endswith(model.float32_weights)}
        _log.info("Measuring how much each matrix's errors matter.")
        return budget.spend(
            *(self._streamed(model, checkpoint, dtype), stored, matrices, dtype),
            GGUFLayout(model, matrices) if self.layout == "gguf" else None,
            is_informed=self.calibration is not None or self.importance is not None,
        )

    def _stays(self, name: str, checkpoint: Checkpoint) -> bool:
        """A preset leaves 4-bit floats alone: their models are trained so, and they are small."""
        tensor = _in_mlx_layout(checkpoint.tensors[name])
        is_float4 = isinstance(tensor, Minifloats) and tensor.layout.bits == 4
        return is_float4 and not self._obstacle(tensor) and name not in (self.fuser or ())

    def _converted(
        self,
        model: LanguageModel,
        checkpoint: Checkpoint,
        matrices: Shapes,
        schemes: Mapping[str, AnyScheme],
    ) -> Iterator[tuple[str, Tensor]]:
        tensors = checkpoint.tensors
        dtype = self.dtype or prevailing_dtype(tensors)
        orders = GGUFLayout(model, matrices).orders() if self.layout == "gguf" else {}
        importance = {}
        if self.importance is not None:
            importance = GGUFLayout(model, matrices).importance(self.importance)
        if self.calibration is not None:
            streamed = self._streamed(model, checkpoint, dtype)
            for name, stored in calibrate(streamed, self.calibration, schemes, orders):
                source = tensors.pop(name)
                if self.fuser is not None and name in self.fuser:
                    self.fuser.note_stored(name, _in_mlx_layout(source), _in_mlx_layout(stored))
                yield name, stored

        moved: Counter[str] = Counter()
        for name in list(tensors):
            tensor, scheme = tensors.pop(name), schemes.get(name)
            quantize = partial(_quantized, dtype, importance.get(name), orders.get(name))
            if name.endswith(model.float32_weights):
                yield name, tensor
                continue
            if self.fuser is not None and name in self.fuser:
                tensor = _in_mlx_layout(tensor)
                yield name, self._fused(self.fuser, name, tensor, scheme, dtype, quantize)
                continue
            if self.layout == "mlx" and not self.dequantize:
                tensor = _in_mlx_layout(tensor)
            if scheme is None and not self.dequantize and (obstacle := self._obstacle(tensor)):
                if tensor.shape[-1] % self._eight_bits().group_size:
                    tensor = expanded(tensor, dtype)
                else:
                    scheme = self._eight_bits()
                    moved[obstacle] += 1
            if scheme is None or _has(tensor, scheme):
                yield name, self._retyped(name, tensor, dtype)
            else:
                yield name, quantize(tensor, scheme)
        for obstacle, count in moved.items():
            _log.warning(
                "%d matrices were quantized again, to 8 bits, because %s.", count, obstacle
            )

    def _streamed(
        self, model: LanguageModel, checkpoint: Checkpoint, dtype: mx.Dtype
    ) -> StreamedModel:
        """The dense model, with the adapter if there is one."""

        def weight(name: str) -> mx.array:
            tensor = checkpoint.tensors[name]
            if self.fuser is not None and name in self.fuser:
                return self.fuser.rounded(name, self.fuser.exact(name, tensor), dtype)
            return expanded(tensor, mx.float32 if name.endswith(model.float32_weights) else dtype)

        return StreamedModel(model, weight, checkpoint.release)

    def _fused(
        self,
        fuser: Fuser,
        name: str,
        tensor: Tensor,
        scheme: AnyScheme | None,
        dtype: mx.Dtype,
        quantize: Callable[[Tensor, AnyScheme], Packed],
    ) -> Tensor:
        exact = fuser.exact(name, tensor)
        stored: Tensor | None
        if scheme is None:
            stored = self._narrowest(fuser, name, tensor, exact, dtype)
            if stored is None:
                stored = fuser.rounded(name, exact, dtype)
        elif (
            isinstance(tensor, Quantized)
            and _has(tensor, scheme)
            and fuser.is_below_step(name, tensor)
        ):
            moved = fuser.under_same_scales(name, tensor)
            stored = self._retyped(name, moved, dtype)
        else:
            stored = quantize(exact, scheme)
        fuser.note_stored(name, tensor, _in_mlx_layout(stored))
        return stored

    def _narrowest(
        self, fuser: Fuser, name: str, tensor: Tensor, exact: mx.array, dtype: mx.Dtype
    ) -> Tensor | None:
        """The fused matrix in the fewest bits that hold its update, unless `dtype` has too few."""
        scheme = self._eight_bits()
        fits = exact.shape[-1] % scheme.group_size == 0
        if isinstance(tensor, Packed) and fits and not self.dequantize:
            quantized = quantize_matrix(exact, scheme, dtype=dtype)
            if fuser.is_held(name, exact, quantized):
                return quantized
        dense = _cast(name, exact, dtype)
        return dense if fuser.is_held(name, exact, dense) else None

    def _retyped(self, name: str, tensor: Tensor, dtype: mx.Dtype) -> Tensor:
        """A tensor that needs no new codes."""
        if isinstance(tensor, mx.array):
            return _cast(name, tensor, self.dtype or tensor.dtype)
        if self.dequantize:
            return _cast(name, tensor.dense(), dtype)
        if self.dtype is None or self.layout == "gguf" or not isinstance(tensor, Quantized):
            return tensor
        return replace(
            tensor, scales=tensor.scales.astype(dtype), biases=tensor.biases.astype(dtype)
        )

    def _obstacle(self, tensor: Tensor) -> str | None:
        """Why the layout cannot hold a tensor as it is."""
        if isinstance(tensor, mx.array):
            return None
        if self.layout == "gguf":
            return None if blocks.as_blocks(tensor) else "no GGUF type holds them exactly"
        if isinstance(tensor, Quantized):
            return None if tensor.multipliable() else f"MLX has no groups of {tensor.group_size}"
        if isinstance(tensor, Minifloats):
            return None if tensor.factors is None else "MLX's layers have no scales for whole rows"
        kind = "act-order" if isinstance(tensor, Reordered) else tensor.type_name
        return f"MLX has no layout for {kind}"

    def _eight_bits(self) -> AnyScheme:
        return BLOCK_TYPES["Q8_0"] if self.layout == "gguf" else Scheme(8, 32)


def _in_mlx_layout(tensor: Tensor) -> Tensor:
    """The same values in one of MLX's layouts, if one holds them."""
    if isinstance(tensor, mx.array):
        return tensor
    return blocks.in_mlx_layout(tensor.multipliable() or tensor)


def _has(matrix: Tensor, scheme: AnyScheme) -> bool:
    if isinstance(scheme, Scheme):
        return isinstance(matrix, Quantized) and matrix.layout == (scheme.group_size, scheme.bits)
    if isinstance(matrix, Quantized):
        return matrix.group_size == 32 and blocks.exact_type(matrix) == scheme.mode
    return isinstance(matrix, Blocks) and matrix.layout == scheme


def _cast(name: str, tensor: mx.array, dtype: mx.Dtype) -> mx.array:
    cast = tensor.astype(dtype)
    if dtype == mx.float16 != tensor.dtype and (mx.isinf(cast) & mx.isfinite(tensor)).any():
        raise ValueError(f"{name} has values too large for float16. Use bfloat16 or float32.")
    return cast


def _quantized(
    dtype: mx.Dtype,
    importance: mx.array | None,
    order: mx.array | None,
    matrix: Tensor,
    scheme: AnyScheme,
) -> Packed:
    """The matrix under `scheme`. If the file has its columns in an `order`, groups follow that."""
    if order is None:
        return quantize_matrix(matrix, scheme, importance, dtype)
    importance = None if importance is None else importance[..., order]
    return Reordered(quantize_matrix(expanded(matrix)[..., order], scheme, importance), order)
