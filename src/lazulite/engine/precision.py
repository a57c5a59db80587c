"""How the buffers hold keys and values: as the model computed them, in float16, or in 8 bits."""

import lazulite.core as mx
from lazulite.core.transforms.functions import arrays_of
from lazulite.models.base import LanguageModel

_KV_BITS = (8, 16, 32)
_LARGEST_CODE = 255
# A head's codes are followed by their scale and their bias, in bfloat16.
_TRAILER_BYTES = 4


def check_kv_bits(bits: int | None) -> None:
    """Raise unless keys and values can be kept in this many bits."""
    if bits is not None and bits not in _KV_BITS:
        raise ValueError(f"kv_bits must be 8, 16, 32 or None, not {bits!r}.")


def usual_kv_bits(model: LanguageModel) -> int | None:
    """16 if the model has quantized weights, whose error is far larger than float16's."""
    is_quantized = any(a.ndim > 1 and a.dtype in (mx.uint8, mx.uint32) for a in arrays_of(model))
    return 16 if is_quantized else None


def narrowed(x: mx.array, bits: int | None) -> mx.array:
    """Heads (..., head_dim) in at most `bits` a feature, as paged attention reads them."""
    if bits is None or 8 * x.itemsize <= bits or not mx.issubdtype(x.dtype, mx.floating):
        return x
    if x.dtype is mx.float64:
        raise ValueError(f"Keys of float64 cannot be kept in {bits} bits. Leave out kv_bits.")
    if bits == 8:
        return _coded(x.astype(mx.float32))
    halves = x.astype(mx.float16)
    # An infinite key could pass for one that is masked. As NaN, it reaches the logits.
    return halves + (halves - halves)


def widened(stored: mx.array, dtype: mx.Dtype) -> mx.array:
    """What `narrowed` has kept of heads of this dtype."""
    if stored.dtype is mx.uint8 and dtype is not mx.uint8:
        trailer = stored[..., -_TRAILER_BYTES:].view(mx.bfloat16).astype(mx.float32)
        stored = stored[..., :-_TRAILER_BYTES] * trailer[..., :1] + trailer[..., 1:]
    return stored.astype(dtype)


def _coded(x: mx.array) -> mx.array:
    bias = x.min(axis=-1, keepdims=True).astype(mx.bfloat16)
    scale = ((x.max(axis=-1, keepdims=True) - bias) / _LARGEST_CODE).astype(mx.bfloat16)
    steps = (x - bias) / mx.where(scale == 0, 1, scale)
    codes = mx.clip(mx.round(steps), 0, _LARGEST_CODE).astype(mx.uint8)
    return mx.concatenate([codes, scale.view(mx.uint8), bias.view(mx.uint8)], axis=-1)
