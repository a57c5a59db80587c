"""Norms and the cross product."""

import math

from lazulite import _native
from lazulite._native import array, float32, float64, uint32, uint64
from lazulite.core.kit.arguments import normalize_axes, normalize_axis, slice_axis
from lazulite.core.kit.op import Axes, StreamOrDevice, op
from lazulite.core.linalg._matrices import check_array
from lazulite.core.linalg._spectral import svd
from lazulite.core.ops.creation import zeros_like
from lazulite.core.ops.elementwise import (
    abs,
    imag,
    isfinite,
    maximum,
    minimum,
    real,
    sqrt,
    square,
    where,
)

_Axes = tuple[int, ...]

# For each float: its bits, those of its exponent, and the largest power of two by which to scale.
# That stops short of the dtype's range, as a cotangent is multiplied by it before it is divided.
_SCALING = {
    float32: (uint32, 0x7F800000, 2.0**100),
    float64: (uint64, 0x7FF0000000000000, 2.0**900),
}


def _reduce(name: str, a: array, axes: _Axes) -> array:
    return _native.reduce(name, a, axes, True)


def _euclidean(a: array, axes: _Axes) -> array:
    """A norm scales with its argument, so dividing by a constant changes no derivative. Where the
    constant is a power of two, it changes no rounding either."""
    parts = [real(a), imag(a)] if a.dtype.kind == "c" else [a]
    if not a.size:
        return _reduce("sum", parts[0], axes)
    bits, exponent, limit = _SCALING[parts[0].dtype]
    peak = _reduce("max", abs(_native.stop_gradient(a)), axes)
    power_of_two = _native.view(_native.view(peak, bits) & array(exponent, bits), peak.dtype)
    scale = minimum(maximum(power_of_two, 1 / limit), limit)
    first, *others = (square(part / scale) for part in parts)
    total = _reduce("sum", sum(others, first), axes)
    # As in PyTorch, the gradient at the origin is zero.
    origin = total == 0
    return where(origin, 0, sqrt(where(origin, 1, total))) * scale


def _vector_norm(a: array, order: float, axes: _Axes) -> array:
    if order == 2:
        return _euclidean(a, axes)
    sizes = abs(a)
    if order == 0:
        return _reduce("sum", (sizes != 0).astype(sizes.dtype), axes)
    if order == 1:
        return _reduce("sum", sizes, axes)
    dominant = "max" if order > 0 else "min"
    if math.isinf(order):
        return _reduce(dominant, sizes, axes)
    if not a.size:
        return _reduce("sum", sizes, axes) ** (1 / order)
    peak = _reduce(dominant, _native.stop_gradient(sizes), axes)
    # If the dominant size is 0, inf or NaN, so is the norm.
    ordinary = isfinite(peak) & (peak > 0)
    counted = ordinary & (sizes > 0)
    ratios = where(counted, sizes / where(ordinary, peak, 1), 1)
    total = _reduce("sum", where(counted, ratios**order, 0), axes)
    return where(ordinary, total, 1) ** (1 / order) * peak


def _matrix_norm(a: array, order: float | str, axes: _Axes) -> array:
    rows, columns = axes
    if order in ("fro", "f"):
        return _euclidean(a, axes)
    if order in (1, -1, math.inf, -math.inf):
        summed, compared = (rows, columns) if order in (1, -1) else (columns, rows)
        dominant = "max" if order in (1, math.inf) else "min"
        return _reduce(dominant, _reduce("sum", abs(a), (summed,)), (compared,))
    if order not in (2, -2, "nuc"):
        raise ValueError(
            '[linalg.norm] The order of a matrix norm must be ±1, ±2, ±inf, "fro" or "nuc", '
            f"got {order!r}."
        )
    matrices = a.transpose(*(axis for axis in range(a.ndim) if axis not in axes), rows, columns)
    name = "sum" if order == "nuc" else "max" if order == 2 else "min"
    result = _native.reduce(name, svd(matrices, compute_uv=False), -1, False)
    return _native.expand_dims(result, sorted(axes))


@op
def norm(
    a: array,
    /,
    ord: float | str | None = None,
    axis: Axes = None,
    keepdims: bool = False,
    *,
    stream: StreamOrDevice = None,
) -> array:
    """A vector norm over one axis, or a matrix norm over two; by default over all of `a`.

    Without `ord` it is the root of the sum of squares, and with `axis=None` then of any rank. For
    vectors, `ord` is any p, ±inf (the extreme magnitudes) or 0 (the count of nonzeros). For
    matrices it is "fro", "nuc", ±2 (the extreme singular values), ±1 (the extreme column sums) or
    ±inf (the extreme row sums).

    The result is real, and overflows only if the norm itself is out of range.
    """
    check_array("norm", a)
    axes = normalize_axes("linalg.norm", axis, a.ndim)
    wide = a.astype(_native.promote_types(a.dtype, float32))
    if ord is None and (axis is None or len(axes) <= 2):
        result = _euclidean(wide, axes)
    elif ord is not None and len(axes) == 2:
        result = _matrix_norm(wide, ord, axes)
    elif ord is None or len(axes) != 1:
        raise ValueError(f"[linalg.norm] Expected one axis or two, got {axes} of shape {a.shape}.")
    elif isinstance(ord, str):
        raise ValueError(f"[linalg.norm] The order of a vector norm must be a number, got {ord!r}.")
    else:
        result = _vector_norm(wide, float(ord), axes)
    if a.dtype.kind == "f":
        result = result.astype(a.dtype)
    return result if keepdims else _native.squeeze(result, axes)


@op
def cross(a: array, b: array, axis: int = -1, *, stream: StreamOrDevice = None) -> array:
    """The cross product of 3-vectors along `axis`. A 2-vector has 0 as its third component."""
    (a0, a1, a2), (b0, b1, b2) = _components(a, axis), _components(b, axis)
    if axis >= 0 and a.ndim != b.ndim:
        raise ValueError(
            f"[linalg.cross] Axis {axis} is not the same axis of the shapes {a.shape} and "
            f"{b.shape} once they broadcast. Count it from the end."
        )
    return _native.concatenate([a1 * b2 - a2 * b1, a2 * b0 - a0 * b2, a0 * b1 - a1 * b0], axis)


def _components(a: array, axis: int) -> list[array]:
    check_array("cross", a)
    axis = normalize_axis("linalg.cross", axis, a.ndim)
    if a.shape[axis] not in (2, 3):
        raise ValueError(f"[linalg.cross] Axis {axis} must have size 2 or 3, got shape {a.shape}.")
    components = [slice_axis(a, axis, slice(i, i + 1)) for i in range(a.shape[axis])]
    return components if len(components) == 3 else [*components, zeros_like(components[0])]
