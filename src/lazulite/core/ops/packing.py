"""How a quantized matrix is laid out: packed codes, with a scale for each group along a row."""

from collections.abc import Sequence
from operator import index
from typing import NamedTuple, Self, TypeAlias

from lazulite import _native
from lazulite._native import ArgumentError, Dtype, array, as_array, float32, uint8, uint32
from lazulite._native import pack_bits as pack_bits
from lazulite._native import unpack_bits as unpack_bits
from lazulite.core.kit.precision import accumulation_dtype
from lazulite.core.ops.block_types import BLOCK_TYPES, BlockType
from lazulite.core.ops.elementwise import abs, maximum, minimum, rint, where
from lazulite.core.ops.minifloats import BLOCK_FORMATS, NVFP4_RANGE
from lazulite.core.ops.rounding import Rounding

BITS = (2, 3, 4, 5, 6, 8)  # those that the kernels multiply
GROUP_SIZES = (32, 64, 128)
_SMALLEST_SCALE = 1e-7


def read_layout(
    name: str, group_size: int | None, bits: int | None, mode: str, widths: Sequence[int] = BITS
) -> tuple[int, int]:
    """The group size and the bits, with their defaults, once they are known to be supported."""
    if mode in BLOCK_FORMATS:
        fixed = BLOCK_FORMATS[mode].group_size, BLOCK_FORMATS[mode].element.bits
        if group_size not in (None, fixed[0]) or bits not in (None, fixed[1]):
            raise ValueError(
                f"[{name}] The mode {mode!r} has {fixed[1]} bits in groups of {fixed[0]}, but "
                f"bits={bits} and group_size={group_size}."
            )
        return fixed
    modes = ", ".join(BLOCK_FORMATS)
    if mode in BLOCK_TYPES:
        raise ValueError(
            f"[{name}] Weights in GGUF's {mode} can be read and multiplied by, but not made. "
            f"Quantize with one of affine, {modes}, or take blocks from `mx.load_blocks`."
        )
    if mode != "affine":
        raise ValueError(
            f"[{name}] The mode must be one of affine, {modes}, not {mode!r}. Weights from a GGUF "
            f"file may also have one of {', '.join(BLOCK_TYPES)}."
        )
    group_size = 64 if group_size is None else index(group_size)
    bits = 4 if bits is None else index(bits)
    if group_size not in GROUP_SIZES:
        raise ValueError(f"[{name}] The group size must be 32, 64 or 128, not {group_size}.")
    if bits not in widths:
        choices = ", ".join(map(str, widths[:-1]))
        raise ValueError(f"[{name}] bits must be {choices} or {widths[-1]}, not {bits}.")
    return group_size, bits


def check_packed(
    name: str, words: array, scales: array, biases: array | None, group_size: int, bits: int
) -> None:
    """Refuses arrays that do not make up one quantized matrix, or a batch of them."""
    if words.dtype is not uint32:
        raise ValueError(f"[{name}] The weights must be packed in uint32, but are {words.dtype}.")
    _require_matrix(name, words)
    if biases is not None:
        _require_float(name, scales, "scales")
        _require_float(name, biases, "biases")
    elif scales.dtype is not uint8:
        raise ValueError(f"[{name}] The scales must be uint8 in this mode, not {scales.dtype}.")
    groups, spare = divmod(words.shape[-1] * 32, group_size * bits)
    wanted = (*words.shape[:-1], groups)
    if spare or scales.shape != wanted or (biases is not None and biases.shape != wanted):
        others = "" if biases is None else f" and biases of shape {biases.shape}"
        raise ValueError(
            f"[{name}] Weights of shape {words.shape} do not match scales of shape {scales.shape}"
            f"{others}, for {bits} bits in groups of {group_size}."
        )


def _require_matrix(name: str, w: array) -> None:
    if w.ndim < 2:
        raise ValueError(f"[{name}] The weights need two axes or more, but have shape {w.shape}.")


def _require_float(name: str, a: array, role: str) -> None:
    if a.dtype.kind != "f":
        raise ValueError(
            f"[{name}] The {role} must be of a real floating type, not {a.dtype.name}."
        )


def require_activations(name: str, x: array) -> None:
    if x.dtype.kind != "f" or x.itemsize > 4:
        raise ValueError(
            f"[{name}] The activations must be float32, float16 or bfloat16, not {x.dtype.name}."
        )


def _in_groups(a: array, group_size: int, dtype: Dtype = float32) -> array:
    return _native.unflatten(_native.cast(a, dtype), -1, (-1 if a.shape[-1] else 0, group_size))


def expand(words: array, scales: array, biases: array, group_size: int, bits: int) -> array:
    """Packed weights in float32 or wider, unchecked. Any rank and groups of 16 will do."""
    codes = _in_groups(unpack_bits(words, bits), group_size)
    return _native.flatten(codes * scales[..., None] + biases[..., None], -2, -1)


def _encode_affine(groups: array, bits: int) -> tuple[array, array, array]:
    top = 2**bits - 1
    low, high = (_native.reduce(extreme, groups, -1, False) for extreme in ("min", "max"))
    step = maximum((high - low) / top, _SMALLEST_SCALE)
    if bits == 1:
        scales, biases = step, low
    else:
        # The grid starts at the value of greatest magnitude, and is stretched to pass through zero.
        rises = abs(low) > abs(high)
        start, step = where(rises, low, high), where(rises, step, -step)
        steps_from_zero = rint(start / step)
        is_tiny = steps_from_zero == 0
        scales = where(is_tiny, step, start / where(is_tiny, 1, steps_from_zero))
        biases = where(is_tiny, 0, start)
    codes = minimum(maximum(rint((groups - biases[..., None]) / scales[..., None]), 0), top)
    return _native.cast(codes, uint8), scales, biases


class Layout(NamedTuple):
    """A way to quantize. A matrix's parts are its words, its scales and, if affine, its biases."""

    group_size: int
    bits: int
    mode: str

    @classmethod
    def read(cls, name: str, group_size: int | None, bits: int | None, mode: str) -> Self:
        return cls(*read_layout(name, group_size, bits, mode, (1, *BITS)), mode)

    def columns(self, width: int) -> int:
        """The values in a row of `width` words."""
        return width * 32 // self.bits

    def parts(
        self, name: str, words: array, scales: array | None, biases: array | None
    ) -> list[array]:
        """The arguments of an op, with biases just if the mode has them."""
        if scales is None:
            raise ArgumentError(
                f"[{name}] The {self.mode} mode needs the scales that `quantize` returned. For "
                "GGUF's blocks, give their type as the mode."
            )
        if self.mode == "affine" and biases is None:
            raise ValueError(f"[{name}] The affine mode needs the biases that `quantize` returned.")
        if self.mode != "affine" and biases is not None:
            raise ValueError(f"[{name}] The mode {self.mode!r} has no biases.")
        if biases is None:
            return [as_array(words), as_array(scales)]
        scales, biases = as_array(scales), as_array(biases)
        if scales.dtype is uint8:  # The primitive would take them for another mode's.
            _require_float(name, scales, "scales")
        if biases.dtype is not scales.dtype:
            common = _native.promote_types(scales.dtype, biases.dtype)
            scales, biases = _native.cast(scales, common), _native.cast(biases, common)
        return [as_array(words), scales, biases]

    def check(self, name: str, parts: Sequence[array]) -> None:
        biases = parts[2] if self.mode == "affine" else None
        check_packed(name, parts[0], parts[1], biases, self.group_size, self.bits)

    def boost(
        self, name: str, global_scale: array | None, batch: tuple[int, ...] | None = None
    ) -> array | None:
        """The factor that takes a matrix's greatest magnitude to the greatest that nvfp4 holds.

        There is one, or one for each matrix of a `batch`.
        """
        if global_scale is None:
            return None
        if self.mode != "nvfp4":
            raise ValueError(f"[{name}] The {self.mode} mode has no global_scale.")
        scale = as_array(global_scale)
        if scale.dtype is not float32 or not (scale.shape == batch or scale.size == 1):
            shapes = "one element" + (f" or the shape {batch}" if batch else "")
            raise ValueError(
                f"[{name}] A global scale must be float32 and have {shapes}, but is "
                f"{scale.dtype.name} of shape {scale.shape}."
            )
        scale = _native.stop_gradient(scale)
        return NVFP4_RANGE / (_native.reshape(scale, ()) if scale.size == 1 else scale)

    def encode(self, name: str, w: array, boost: array | None = None) -> tuple[array, ...]:
        """The parts of the matrices `w`. A `boost` broadcasts against the scales."""
        _require_matrix(name, w)
        _require_float(name, w, "weights")
        if w.shape[-1] % self.group_size:
            raise ValueError(
                f"[{name}] The group size {self.group_size} does not divide the last axis of "
                f"{w.shape}. Use a smaller group, or pad the rows."
            )
        groups = _in_groups(w, self.group_size, w.dtype)
        if self.mode == "affine":
            codes, *grid = _encode_affine(
                _native.cast(groups, accumulation_dtype(w.dtype)), self.bits
            )
            grid = [_native.cast(each, w.dtype) for each in grid]
        else:
            codes, *grid = BLOCK_FORMATS[self.mode].encode(groups, boost)
        return pack_bits(_native.flatten(codes, -2, -1), self.bits), *grid

    def decode(self, parts: Sequence[array], boost: array | None = None) -> array:
        """The values of `parts` of any rank, in float32 or wider, unchecked."""
        if self.mode == "affine":
            return expand(parts[0], parts[1], parts[2], self.group_size, self.bits)
        codes = _in_groups(unpack_bits(parts[0], self.bits), self.group_size, uint8)
        return _native.flatten(BLOCK_FORMATS[self.mode].decode(codes, parts[1], boost), -2, -1)

    def multiply(
        self,
        x: array,
        parts: Sequence[array],
        index: array | None = None,
        *,
        transpose: bool,
        rounding: Rounding,
    ) -> array:
        """The product of `x` and the matrix or its transpose, in the dtype of `x`.

        With an `index`, the parts are stacks, from which it chooses a matrix for each row.
        """
        words, scales, biases, bits = parts[0], parts[1], parts[-1], self.bits
        if self.mode != "affine" and biases.dtype is not uint8:
            # Bytes in the place of the biases tell the primitive that there are none.
            biases = _native.view(scales, uint8)
        if bits == 1:
            words, bits = pack_bits(unpack_bits(words, 1), 2), 2
        settings = transpose, self.group_size, bits, rounding.bits

        def multiply(rows: array) -> array:
            return _native.quantized_matmul(rows, words, scales, biases, *settings, index)

        is_rounded = transpose and self.mode not in ("mxfp8", FP8.mode)
        return rounding.product(multiply, x, self.group_size if is_rounded else None, bits)


# E4M3 codes with a float for each group. Only `multiply` takes it, for the files that have it.
FP8 = Layout(128, 8, "fp8")

AnyLayout: TypeAlias = Layout | BlockType


def read_any_layout(name: str, group_size: int | None, bits: int | None, mode: str) -> AnyLayout:
    """The layout of weights that are quantized already."""
    if (kind := BLOCK_TYPES.get(mode)) is None:
        return Layout.read(name, group_size, bits, mode)
    if group_size not in (None, kind.group_size) or bits not in (None, kind.bits):
        raise ValueError(
            f"[{name}] The mode {mode!r} has {kind.bits:g} bits a value in blocks of "
            f"{kind.group_size}, but bits={bits} and group_size={group_size}. Leave those out."
        )
    return kind
