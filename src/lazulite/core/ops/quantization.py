"""Quantizing matrices, and multiplying by them."""

from collections.abc import Sequence
from functools import partial

from lazulite import _native
from lazulite._native import (
    Dtype,
    array,
    as_array,
    bfloat16,
    float32,
    uint32,
)
from lazulite.core.kit.op import StreamOrDevice, op
from lazulite.core.ops.packing import AnyLayout, Layout, read_any_layout, require_activations
from lazulite.core.ops.rounding import Rounding, set_quantized_activation_bits
from lazulite.core.ops.routing import Product, dense_product, picked, route

__all__ = [
    "dequantize",
    "gather_qmm",
    "gather_qqmm",
    "qqmm",
    "quantize",
    "quantized_matmul",
    "set_quantized_activation_bits",
]


@op
def quantize(
    w: array,
    /,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str = "affine",
    *,
    global_scale: array | None = None,
    stream: StreamOrDevice = None,
) -> list[array]:
    """Rounds `w` to short codes, and returns them with a scale for each group along the last axis.

    The codes are packed into uint32 from the lowest bit up. In the "affine" mode a value is
    `code * scale + bias`, and the biases come third. They and the scales have the dtype of `w`;
    `group_size` is 32, 64 (the default) or 128; and `bits` is 1 to 6, or 8, and 4 by default.

    In the other modes a value is `code * scale`, and both are small floats, the scales in uint8:
    "mxfp4" has 32 E2M1 codes to an E8M0 scale, "mxfp8" 32 E4M3 codes to an E8M0 scale, and "nvfp4"
    16 E2M1 codes to an E4M3 scale. For "nvfp4", a `global_scale` of `abs(w).max()` lets the scales
    use their whole range.

    GGUF's types, which the other ops take as modes too, cannot be made here.
    """
    layout = Layout.read("quantize", group_size, bits, mode)
    return list(layout.encode("quantize", as_array(w), layout.boost("quantize", global_scale)))


@op
def dequantize(
    w: array,
    /,
    scales: array | None = None,
    biases: array | None = None,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str = "affine",
    global_scale: array | None = None,
    dtype: Dtype | None = None,
    *,
    stream: StreamOrDevice = None,
) -> array:
    """The values that the results of `quantize`, or GGUF's blocks, stand for.

    `dtype` defaults to that of the scales in the affine mode, to float32 for GGUF's types, and
    otherwise to bfloat16.
    """
    layout = read_any_layout("dequantize", group_size, bits, mode)
    boost = layout.boost("dequantize", global_scale)
    parts = layout.parts("dequantize", w, scales, biases)
    layout.check("dequantize", parts)
    if dtype is None and len(parts) == 1:
        dtype = float32
    elif dtype is None:
        dtype = parts[1].dtype if mode == "affine" else bfloat16
    elif dtype.kind != "f":
        raise ValueError(f"[dequantize] The dtype must be a real floating type, not {dtype}.")
    return _native.cast(layout.decode(parts, boost), dtype)


def _product(layout: AnyLayout, transpose: bool) -> Product:
    return partial(layout.multiply, transpose=bool(transpose), rounding=Rounding.of_op())


def _activations(x: array, parts: Sequence[array]) -> array:
    """`x` in the dtype of the product, which only the scales of the affine mode can widen."""
    x = as_array(x)
    if len(parts) < 3 or x.dtype is parts[1].dtype:
        return x
    return _native.cast(x, _native.promote_types(x.dtype, parts[1].dtype))


@op
def quantized_matmul(
    x: array,
    w: array,
    /,
    scales: array | None = None,
    biases: array | None = None,
    transpose: bool = True,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str = "affine",
    *,
    stream: StreamOrDevice = None,
) -> array:
    """`x @ dequantize(w, scales, biases).T`, with the weights left packed. Leading axes broadcast.

    With `transpose=False` the weights are not transposed. `x` has a derivative, and so have the
    `scales` and `biases` of the affine mode, whose dtypes promote with its own to the result's.

    `mode` may also name a GGUF type, such as "Q4_K". Then `w` is uint8, with the blocks of each
    row as `load_blocks` gives them, and there are no scales or biases.
    """
    layout = read_any_layout("quantized_matmul", group_size, bits, mode)
    parts = layout.parts("quantized_matmul", w, scales, biases)
    if mode != "affine":  # The affine mode's builder checks them.
        layout.check("quantized_matmul", parts)
    return _product(layout, transpose)(_activations(x, parts), parts, None)


def _unboosted(product: array, boost: array | None, indices: array | None) -> array:
    """A product with weights that were decoded without their global scale, put right."""
    if boost is None:
        return product
    factors = boost[..., None, None]
    if boost.ndim and indices is not None:
        factors = picked("gather_qmm", factors, indices)
    return _native.cast(product / factors, product.dtype)


@op
def gather_qmm(
    x: array,
    w: array,
    /,
    scales: array | None = None,
    biases: array | None = None,
    lhs_indices: array | None = None,
    rhs_indices: array | None = None,
    transpose: bool = True,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str = "affine",
    global_scale: array | None = None,
    *,
    sorted_indices: bool = False,
    stream: StreamOrDevice = None,
) -> array:
    """`gather_mm` with quantized matrices on the right, of which only the chosen ones are read.

    `global_scale` has an entry for each of them. The rest is as in `quantized_matmul`.
    """
    layout = read_any_layout("gather_qmm", group_size, bits, mode)
    parts = layout.parts("gather_qmm", w, scales, biases)
    layout.check("gather_qmm", parts)
    boost = layout.boost("gather_qmm", global_scale, parts[0].shape[:-2])
    x = _activations(x, parts)
    require_activations("gather_qmm", x)
    wide = x if boost is None else _native.cast(x, float32)
    multiply = _product(layout, transpose)
    product = route("gather_qmm", multiply, wide, parts, lhs_indices, rhs_indices)
    return _native.cast(_unboosted(product, boost, rhs_indices), x.dtype)


def _rounded(name: str, layout: Layout, a: array, boost: array | None) -> array:
    """`a` in float32 after a round trip through `layout`, with the derivative of `a` itself."""
    if a.ndim == 1:
        return _rounded(name, layout, a[None], boost)[0]
    boost = None if boost is None else boost[..., None, None]
    wide = _native.cast(a, float32)
    return layout.decode(layout.encode(name, a, boost), boost) + (
        wide - _native.stop_gradient(wide)
    )


def _both_quantized(
    name: str,
    layout: Layout,
    operands: tuple[array, array, array | None],
    global_scales: tuple[array | None, array | None],
    indices: tuple[array | None, array | None] = (None, None),
) -> array:
    x, w, scales = operands
    if layout.mode == "affine":
        raise ValueError(f"[{name}] The mode must be nvfp4, mxfp4 or mxfp8, not 'affine'.")
    if (global_scales[0] is None) != (global_scales[1] is None):
        raise ValueError(f"[{name}] Give both global_scale_x and global_scale_w, or neither.")
    if (w.dtype is uint32) != (scales is not None):
        raise ValueError(f"[{name}] Give scales if the weights are quantized, and only then.")
    require_activations(name, x)
    boost = layout.boost(name, global_scales[1], w.shape[:-2])
    rows = _rounded(name, layout, x, layout.boost(name, global_scales[0]))
    if scales is None:
        weights = _rounded(name, layout, w, boost).swapaxes(-1, -2)
        return _native.cast(route(name, dense_product, rows, [weights], *indices), x.dtype)
    parts = layout.parts(name, w, scales, None)
    layout.check(name, parts)
    product = route(name, _product(layout, True), rows, parts, *indices)
    return _native.cast(_unboosted(product, boost, indices[1]), x.dtype)


@op
def qqmm(
    x: array,
    w: array,
    scales: array | None = None,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str = "nvfp4",
    global_scale_x: array | None = None,
    global_scale_w: array | None = None,
    *,
    stream: StreamOrDevice = None,
) -> array:
    """`x @ w.T` after quantizing both. A `w` that is quantized already comes with its `scales`.

    Derivatives pass through the rounding as if it were not there.
    """
    layout, x, w = Layout.read("qqmm", group_size, bits, mode), as_array(x), as_array(w)
    if w.ndim != 2:
        raise ValueError(f"[qqmm] The weights must be one matrix, but have shape {w.shape}.")
    return _both_quantized("qqmm", layout, (x, w, scales), (global_scale_x, global_scale_w))


@op
def gather_qqmm(
    x: array,
    w: array,
    /,
    scales: array | None = None,
    lhs_indices: array | None = None,
    rhs_indices: array | None = None,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str = "nvfp4",
    global_scale_x: array | None = None,
    global_scale_w: array | None = None,
    *,
    sorted_indices: bool = False,
    stream: StreamOrDevice = None,
) -> array:
    """`qqmm` of the matrices that the indices pick, as they do in `gather_mm`."""
    return _both_quantized(
        "gather_qqmm",
        Layout.read("gather_qqmm", group_size, bits, mode),
        (as_array(x), as_array(w), scales),
        (global_scale_x, global_scale_w),
        (lhs_indices, rhs_indices),
    )
