"""Ways to tell a model where in a sequence each step lies."""

import math

import lazulite.core as mx
from lazulite.nn.layers.base import Module


class RoPE(Module):
    """Rotary encoding of (batch, ..., steps, features): turns pairs of features by position.

    Of the first `dims` features, pair i turns by `position * scale / base**(2 * i / dims)`; or by
    `position * scale / freqs[i]`. A pair is two neighbours if `traditional`, and otherwise lies
    `dims / 2` apart. With `partial_rotary_factor`, only that fraction of the pairs turns.
    """

    def __init__(
        self,
        dims: int,
        traditional: bool = False,
        base: float = 10000,
        scale: float = 1.0,
        freqs: mx.array | None = None,
        partial_rotary_factor: float | None = None,
    ) -> None:
        super().__init__()
        if freqs is not None and freqs.shape != (dims // 2,):
            raise ValueError(f"[RoPE] 'freqs' must have shape ({dims // 2},), not {freqs.shape}.")
        if partial_rotary_factor is not None:
            if freqs is not None:
                raise ValueError("[RoPE] Pass either 'freqs' or 'partial_rotary_factor', not both.")
            if not 0 < partial_rotary_factor <= 1:
                raise ValueError(
                    "[RoPE] 'partial_rotary_factor' must be in (0, 1], "
                    f"not {partial_rotary_factor}."
                )
            turned = int(dims * partial_rotary_factor)
            freqs = mx.array(
                [base ** (i / dims) if i < turned else math.inf for i in range(0, dims, 2)]
            )
        self.dims = dims
        self.traditional = traditional
        self.base = base
        self.scale = scale
        self._freqs = freqs
        self._partial_rotary_factor = partial_rotary_factor

    def _extra_repr(self) -> str:
        settings = f"{self.dims}, traditional={self.traditional}"
        if self._partial_rotary_factor is None:
            return settings
        return f"{settings}, partial_rotary_factor={self._partial_rotary_factor}"

    def __call__(self, x: mx.array, offset: int | mx.array = 0) -> mx.array:
        """`offset` is the position of the first step: one for all, or one for each example."""
        freqs = self._freqs
        return mx.fast.rope(
            x,
            self.dims,
            traditional=self.traditional,
            base=self.base if freqs is None else None,
            scale=self.scale,
            offset=offset,
            freqs=freqs,
        )


class SinusoidalPositionalEncoding(Module):
    """Maps each position to `dims` features: sines, then cosines, or the reverse if `cos_first`.

    Frequencies fall geometrically from `max_freq` to `min_freq`, in radians, or in turns if
    `full_turns`. The result is multiplied by `scale`, by default sqrt(2 / dims).
    """

    def __init__(
        self,
        dims: int,
        min_freq: float = 0.0001,
        max_freq: float = 1,
        scale: float | None = None,
        cos_first: bool = False,
        full_turns: bool = False,
    ) -> None:
        super().__init__()
        if dims <= 0 or dims % 2:
            raise ValueError(
                f"[SinusoidalPositionalEncoding] 'dims' must be positive and even, not {dims}."
            )
        count = dims // 2
        highest = max_freq * (math.tau if full_turns else 1.0)
        ratio = (min_freq / max_freq) ** (1 / max(count - 1, 1))
        self._sigmas = mx.array([highest * ratio**i for i in range(count)])
        self.scale = math.sqrt(2 / dims) if scale is None else scale
        self.cos_first = cos_first

    def __call__(self, x: mx.array) -> mx.array:
        angles = mx.expand_dims(x, -1) * self._sigmas
        sines, cosines = mx.sin(angles), mx.cos(angles)
        halves = [cosines, sines] if self.cos_first else [sines, cosines]
        return mx.concatenate(halves, axis=-1) * self.scale


class ALiBi(Module):
    """Lowers attention scores in proportion to distance, with a slope for each head."""

    @staticmethod
    def create_alibi_slope(num_heads: int, dtype: mx.Dtype = mx.float32) -> mx.array:
        """The slopes, of shape (num_heads, 1, 1)."""
        # A geometric series for a power of two; further heads fall between its first terms.
        whole = 1 << (num_heads.bit_length() - 1)
        ranks = [i + 1 if i < whole else i - whole + 0.5 for i in range(num_heads)]
        return mx.array([2 ** (-8 * rank / whole) for rank in ranks], dtype).reshape(-1, 1, 1)

    @staticmethod
    def create_alibi_matrix(
        q_sequence_length: int,
        k_sequence_length: int,
        num_heads: int,
        offset: int = 0,
        dtype: mx.Dtype = mx.float32,
    ) -> mx.array:
        """The bias (1, num_heads, queries, keys) of queries `offset` to `q_sequence_length`."""
        queries = mx.arange(offset, q_sequence_length)[:, None]
        distances = mx.abs(queries - mx.arange(k_sequence_length))
        slopes = ALiBi.create_alibi_slope(num_heads, mx.result_type(dtype, mx.float32))
        return (-distances * slopes)[None].astype(dtype)

    def __call__(
        self, attention_scores: mx.array, offset: int = 0, mask: mx.array | None = None
    ) -> mx.array:
        """Adds the bias, and `mask`, to scores of shape (batch, heads, queries, keys)."""
        heads, queries, keys = attention_scores.shape[-3:]
        bias = self.create_alibi_matrix(
            queries + offset, keys, heads, offset, attention_scores.dtype
        )
        return attention_scores + (bias if mask is None else bias + mask)
