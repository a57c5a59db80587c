"""What a conversion does to each tensor. It holds one at a time, and lets go of its pages."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self, TypeAlias

import lazulite.core as mx
from lazulite.convert.fusing import Fuser
from lazulite.convert.quantization import Scheme, Shapes, choose_schemes, quantize_matrix
from lazulite.core.io import blocks
from lazulite.formats import Checkpoint, Minifloats, Packed, Quantized, Tensor, expanded
from lazulite.formats.matrices import Reordered
from lazulite.models import LanguageModel
from lazulite.models.loading import load_weights, prevailing_dtype
from lazulite.models.packed_layers import can_pack

Layout: TypeAlias = Literal["mlx", "gguf"]
Progress: TypeAlias = Callable[[int, int], None]

# Quantizing takes many times the memory of its input, so it is done on this many values at once.
_BLOCK = 2**20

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
    calibration: Sequence[int] | None = None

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
        for name, tensor in self._converted(model, checkpoint, schemes):
            mx.eval(tensor if isinstance(tensor, mx.array) else tensor.parts)
            yield name, tensor
            checkpoint.release()
            done += tensor.size
            if progress:
                progress(done, total)
        if self.fuser is not None:
            dense = self.dtype.name if self.dtype else "rounding"
            self.fuser.require_kept("this quantization" if self.preset else dense)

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
    ) -> dict[str, Scheme]:
        if self.preset is None:
            return {}
        paths = model.paths()
        schemes = choose_schemes(
            matrices,
            self.preset,
            embedding=paths.embedding and f"{paths.embedding}.weight",
            output=paths.output and f"{paths.output}.weight",
            bits=self.bits,
            group_size=self.group_size,
            symmetric=self.layout == "gguf",
        )
        if self.bits is None and self.group_size is None:
            schemes = {n: s for n, s in schemes.items() if not self._stays(n, checkpoint)}
        if any(
            not isinstance(tensor := checkpoint.tensors[name], mx.array)
            and not _has(_in_mlx_layout(tensor), scheme)
            for name, scheme in schemes.items()
        ):
            _log.warning(
                "%s is quantized already. Starting from its unquantized original would lose less.",
                checkpoint.path,
            )
        return schemes

    def _stays(self, name: str, checkpoint: Checkpoint) -> bool:
        """A preset leaves 4-bit floats alone: their models are trained so, and they are small."""
        tensor = _in_mlx_layout(checkpoint.tensors[name])
        is_float4 = isinstance(tensor, Minifloats) and tensor.layout.bits == 4
        return is_float4 and not self._obstacle(tensor) and name not in (self.fuser or ())

    def _converted(
        self, model: LanguageModel, checkpoint: Checkpoint, schemes: dict[str, Scheme]
    ) -> Iterator[tuple[str, Tensor]]:
        tensors = checkpoint.tensors
        dtype = self.dtype or prevailing_dtype(tensors)
        if self.calibration is not None:
            yield from self._calibrated(model, checkpoint, schemes, dtype, self.calibration)

        moved: Counter[str] = Counter()
        for name in list(tensors):
            tensor, scheme = tensors.pop(name), schemes.get(name)
            if name.endswith(model.float32_weights):
                yield name, tensor
                continue
            if self.fuser is not None and name in self.fuser:
                yield name, self._fused(self.fuser, name, _in_mlx_layout(tensor), scheme, dtype)
                continue
            if scheme is not None or (self.layout == "mlx" and not self.dequantize):
                tensor = _in_mlx_layout(tensor)
            if scheme is None and not self.dequantize and (obstacle := self._obstacle(tensor)):
                if tensor.shape[-1] % self._eight_bits().group_size:
                    tensor = expanded(tensor, dtype)
                else:
                    scheme = self._eight_bits()
                    moved[obstacle] += 1
            yield name, self._converted_tensor(name, tensor, scheme, dtype)
        for obstacle, count in moved.items():
            _log.warning(
                "%d matrices were quantized again, to 8 bits, because %s.", count, obstacle
            )

    def _calibrated(
        self,
        model: LanguageModel,
        checkpoint: Checkpoint,
        schemes: dict[str, Scheme],
        dtype: mx.Dtype,
        tokens: Sequence[int],
    ) -> Iterator[tuple[str, Tensor]]:
        """The matrices of `schemes`, which leave `checkpoint.tensors`."""
        from lazulite.convert.calibration import calibrate

        dense: dict[str, Tensor] = {}
        for name, tensor in checkpoint.tensors.items():
            if self.fuser is not None and name in self.fuser:
                dense[name] = self.fuser.rounded(name, self.fuser.exact(name, tensor), dtype)
            else:
                dense[name] = expanded(tensor, dtype) if name in schemes else tensor
        model = load_weights(model.fresh(), replace(checkpoint, tensors=dense), dtype)
        for name, parts in calibrate(model, tokens, schemes):
            tensor = checkpoint.tensors.pop(name)
            stored = Quantized(*parts, schemes[name].group_size, schemes[name].bits)
            if self.fuser is not None and name in self.fuser:
                self.fuser.note_stored(name, tensor, stored)
            yield name, stored

    def _fused(
        self, fuser: Fuser, name: str, tensor: Tensor, scheme: Scheme | None, dtype: mx.Dtype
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
            stored = self._converted_tensor(name, moved, scheme, dtype)
        else:
            # Rounded to the nearest half-precision values first, it would be the old matrix.
            rounded = exact if scheme.symmetric else fuser.rounded(name, exact, dtype)
            stored = _quantized(rounded, scheme, dtype)
        fuser.note_stored(name, tensor, stored)
        return stored

    def _narrowest(
        self, fuser: Fuser, name: str, tensor: Tensor, exact: mx.array, dtype: mx.Dtype
    ) -> Tensor | None:
        """The fused matrix in the fewest bits that hold its update, unless `dtype` has too few."""
        scheme = self._eight_bits()
        fits = exact.shape[-1] % scheme.group_size == 0
        if isinstance(tensor, Packed) and fits and not self.dequantize:
            quantized = _quantized(exact, scheme, dtype)
            if fuser.is_held(name, exact, quantized):
                return quantized
        dense = _cast(name, exact, dtype)
        return dense if fuser.is_held(name, exact, dense) else None

    def _converted_tensor(
        self, name: str, tensor: Tensor, scheme: Scheme | None, dtype: mx.Dtype
    ) -> Tensor:
        if scheme is not None and not _has(tensor, scheme):
            return _quantized(tensor, scheme, dtype)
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

    def _eight_bits(self) -> Scheme:
        return Scheme(8, 32, symmetric=self.layout == "gguf")


def _in_mlx_layout(tensor: Tensor) -> Tensor:
    """The same values in one of MLX's layouts, if one holds them."""
    if isinstance(tensor, mx.array):
        return tensor
    return blocks.in_mlx_layout(tensor.multipliable() or tensor)


def _has(matrix: Tensor, scheme: Scheme) -> bool:
    if not isinstance(matrix, Quantized) or matrix.layout != (scheme.group_size, scheme.bits):
        return False
    return not scheme.symmetric or blocks.exact_type(matrix) == f"Q{scheme.bits}_0"


def _cast(name: str, tensor: mx.array, dtype: mx.Dtype) -> mx.array:
    cast = tensor.astype(dtype)
    if dtype == mx.float16 != tensor.dtype and (mx.isinf(cast) & mx.isfinite(tensor)).any():
        raise ValueError(f"{name} has values too large for float16. Use bfloat16 or float32.")
    return cast


def _quantized(matrix: Tensor, scheme: Scheme, dtype: mx.Dtype) -> Quantized:
    """The matrix under `scheme`, with scales of `dtype`; or of float16, if it is one for GGUF."""
    dtype = mx.float32 if scheme.symmetric else dtype
    rows = matrix.shape[0]  # or experts
    step = max(_BLOCK * rows // matrix.size, 1)
    pieces = []
    for start in range(0, rows, step):
        pieces.append(quantize_matrix(expanded(matrix[start : start + step], dtype), scheme))
        mx.eval(pieces[-1])
    weight, scales, biases = (mx.concatenate(parts) for parts in zip(*pieces, strict=True))
    return Quantized(weight, scales, biases, scheme.group_size, scheme.bits)
