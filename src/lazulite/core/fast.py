"""Fused ops for transformers. They accumulate in float32 or better."""

import functools
from operator import index

from lazulite import _native
from lazulite._native import Dtype, array, as_array, float32, float64
from lazulite.core.kit.op import StreamOrDevice, op
from lazulite.core.ops.filled import filled_length
from lazulite.core.ops.metal_kernel import metal_kernel
from lazulite.core.ops.recurrences import causal_conv1d, gated_delta_update, selective_scan

__all__ = [
    "causal_conv1d",
    "cross_entropy",
    "gated_delta_update",
    "layer_norm",
    "metal_kernel",
    "paged_attention",
    "rms_norm",
    "rope",
    "scaled_dot_product_attention",
    "selective_scan",
]

# A cap and its reciprocal must both be normal numbers of float32.
_LEAST_CAP = 1e-30


@op
def rms_norm(x: array, weight: array | None, eps: float, *, stream: StreamOrDevice = None) -> array:
    """`x / sqrt(mean(x**2) + eps) * weight` over the last axis."""
    return _native.rms_norm(x, weight, eps)


@op
def layer_norm(
    x: array, weight: array | None, bias: array | None, eps: float, *, stream: StreamOrDevice = None
) -> array:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias` over the last axis."""
    return _native.layer_norm(x, weight, bias, eps)


@op
def cross_entropy(logits: array, targets: array, *, stream: StreamOrDevice = None) -> array:
    """`logsumexp(logits) - logits[target]` over the last axis, for class indices `targets`.

    The losses have the shape of `targets`, and are float32, or float64 for float64 logits.
    """
    return _native.cross_entropy(logits, targets)


@functools.lru_cache(maxsize=64)
def _frequencies(dims: int, base: float, dtype: Dtype) -> array:
    if dims <= 0 or dims % 2:
        raise ValueError(f"[rope] Expected a positive, even number of dims, but received {dims}.")
    if not base > 0:
        raise ValueError(f"[rope] Expected a positive base, but received {base}.")
    return array([base ** (-i / dims) for i in range(0, dims, 2)], dtype)


@op
def rope(
    a: array,
    dims: int,
    *,
    traditional: bool,
    base: float | None,
    scale: float,
    offset: int | array,
    freqs: array | None = None,
    stream: StreamOrDevice = None,
) -> array:
    """Rotary position encoding of the first `dims` features of `a` (B, ..., T, D).

    Step t turns pair i by `(offset + t) * scale / freqs[i]`; give either `freqs`, or the `base` of
    `freqs[i] = base ** (2 * i / dims)`. A pair is two neighbours if `traditional`, and otherwise
    features i and i + dims / 2. `offset` is an int, or an array with one element or B.
    """
    dtype = float64 if a.dtype is float64 else float32
    if base is not None and freqs is None:
        frequencies = _frequencies(dims, base, dtype)
    elif base is None and freqs is not None:
        frequencies = 1 / _native.cast(freqs, dtype)
    else:
        raise ValueError("[rope] Expected exactly one of base and freqs; set the other to None.")
    positions = as_array(offset)
    if positions is offset and positions.shape == (1,) and a.shape[:1] != (1,):
        positions = _native.squeeze(positions, (0,))
    return _native.rope(a, positions, frequencies, dims, traditional, scale)


def _window(name: str, window_size: int) -> int:
    """The window as the kernels take it, where 0 is no limit."""
    if window_size == -1:
        return 0
    if index(window_size) <= 0:
        raise ValueError(f"[{name}] Expected a positive window_size or -1, not {window_size}.")
    return index(window_size)


def _cap(name: str, softcap: float | None) -> float:
    """The cap as the kernels take it, where 0 is none."""
    if softcap and not _LEAST_CAP <= softcap <= 1 / _LEAST_CAP:
        raise ValueError(f"[{name}] Expected a softcap from 1e-30 to 1e30, or None, not {softcap}.")
    return softcap or 0.0


def _check_promotes(what: str, extra: array, q: array, k: array, v: array) -> None:
    if extra.dtype is q.dtype:
        return
    dtype = _native.promote_types(_native.promote_types(q.dtype, k.dtype), v.dtype)
    if _native.promote_types(extra.dtype, dtype) is not dtype:
        raise ValueError(
            f"[scaled_dot_product_attention] The {extra.dtype.name} {what} would widen the "
            f"{dtype.name} result. Convert it with astype."
        )


@op
def scaled_dot_product_attention(
    q: array,
    k: array,
    v: array,
    *,
    scale: float,
    window_size: int = -1,
    mask: str | array | None = None,
    sinks: array | None = None,
    length: int | array | None = None,
    softcap: float | None = None,
    force_fused: bool = False,
    stream: StreamOrDevice = None,
) -> array:
    """`softmax(scale * q @ k.T + mask) @ v`, without storing the scores.

    `q` is (B, H, Tq, D), `k` is (B, Hkv, Tk, D) and `v` is (B, Hkv, Tk, Dv), where each of the Hkv
    heads serves H / Hkv neighbouring query heads. A query that sees no key gives zeros.

    Args:
        window_size: Only keys fewer than this many places from the query count; -1 is no limit.
        mask: "causal", or a boolean or additive array that broadcasts to (B, H, Tq, Tk).
        sinks: An extra logit (H,) for each head, which takes weight but has no value.
        length: How many of the keys count: an int, or an integer array of shape () or (B,). The
            last query lines up with the last of them, for "causal" and for the window.
        softcap: Before the mask, each score s becomes `softcap * tanh(s / softcap)`.
        force_fused: Raises on the CPU, as in MLX. The op is always fused, on either device.
    """
    if force_fused and _native.default_device().type == _native.DeviceType.cpu:
        raise ValueError(
            "[scaled_dot_product_attention] force_fused=True is for the GPU. Leave it out: the "
            "CPU's attention is always fused."
        )
    causal = False
    if isinstance(mask, str):
        if mask != "causal":
            raise ValueError(
                f"[scaled_dot_product_attention] Expected 'causal' or an array, but got {mask!r}."
            )
        causal, mask = True, None
    elif isinstance(mask, array):
        _check_promotes("mask", mask, q, k, v)
    if sinks is not None:
        _check_promotes("sinks", sinks, q, k, v)
    window = _window("scaled_dot_product_attention", window_size)
    lengths = filled_length(k) if length is None else as_array(length)
    cap = _cap("scaled_dot_product_attention", softcap)
    return _native.attention(q, k, v, mask, sinks, lengths, scale, causal, window, cap)


@op
def paged_attention(
    q: array,
    k: array,
    v: array,
    pages: array,
    rows: array,
    positions: array,
    *,
    scale: float,
    page_size: int,
    window_size: int = -1,
    sinks: array | None = None,
    softcap: float | None = None,
    stream: StreamOrDevice = None,
) -> array:
    """Causal attention for the tokens of a ragged batch, over a paged KV cache.

    `q` is (T, H, D), `k` is (Hkv, slots, D), `v` is (Hkv, slots, Dv) and the result is (T, H, Dv).
    Token t sees the keys of row `rows[t]` up to and including position `positions[t]`. Pages and
    slots that no token sees are not read. Neighbouring tokens of one row, at equal or consecutive
    positions, are computed together, and need all their values to be finite.

    `k` and `v` may both be narrower than `q`, and are widened as they are read. In uint8, each key
    or value is its codes and then four bytes, a scale and a bias in bfloat16, and stands for
    `codes * scale + bias`. A key may instead be two such runs, of D - Dv and of Dv codes, so that
    `v` can be a view of the second, as in latent attention.

    A token's result has the same bits whatever the other tokens, its pages and the number of
    threads are. The op has no derivative, and `vmap` refuses it.

    Args:
        pages: The int32 page table (R, P). Position p of row r lies in slot
            `pages[r, p // page_size] * page_size + p % page_size`.
        rows: Each token's row of `pages`, as int32 (T,).
        positions: Each token's position in its row, as int32 (T,).
        page_size: The slots in a page: a power of two that divides their number.
        window_size: Only this many keys count, ending with the token's own; -1 is no limit.
        sinks: An extra logit (H,) for each head, which takes weight but has no value.
        softcap: Each score s becomes `softcap * tanh(s / softcap)`.
    """
    window, cap = _window("paged_attention", window_size), _cap("paged_attention", softcap)
    return _native.paged_attention(
        q, k, v, pages, rows, positions, sinks, scale, page_size, window, cap
    )
