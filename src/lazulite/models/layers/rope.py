"""Rotary position embeddings, and the ways in which models stretch them over longer contexts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import lazulite.core as mx
from lazulite.formats import Settings
from lazulite.models.layers.sizes import FULL

_PARTIAL = "partial_rotary_factor"
# The sections of multimodal RoPE tell an image's rows from its columns, and are alike in a text.
_COMMON = {"rope_type", "type", "rope_theta", _PARTIAL, "mrope_section", "mrope_interleaved"}
_ORIGINAL = "original_max_position_embeddings"
_STRETCHED = {"factor", _ORIGINAL}
_YARN = {"beta_fast", "beta_slow", "truncate", "finetuned"}
_MAGNITUDE = {"attention_factor", "attn_factor", "mscale", "mscale_all_dim"}
_FACTORS = ("short_factor", "long_factor")
_SETTINGS = {
    "default": _COMMON,
    "linear": _COMMON | _STRETCHED,
    "proportional": _COMMON | {"factor"},
    "dynamic": _COMMON | _STRETCHED,
    "llama3": _COMMON | _STRETCHED | {"low_freq_factor", "high_freq_factor"},
    "yarn": _COMMON | _STRETCHED | _YARN | _MAGNITUDE,
    "longrope": _COMMON | _STRETCHED | {*_FACTORS, "attention_factor"},
}


@dataclass(frozen=True)
class Rope:
    """Turns pair i of a head's features by `frequencies[i]` radians for each position.

    It serves `context_length` positions, and attention scores are multiplied by `score_scale`.
    A head may have more features than it turns. Only the turned ones are multiplied by `gain`.

    With LongRoPE, a sequence of more than `short_context` tokens has `long_frequencies` at all its
    positions. A call that ends past that position gets them, so a caller that reads such a sequence
    in pieces adds `short_context` to each offset, which changes no distance.
    """

    frequencies: tuple[float, ...]
    context_length: int
    traditional: bool = False
    score_scale: float = 1.0
    gain: float = 1.0
    long_frequencies: tuple[float, ...] = ()
    short_context: int = 0

    @classmethod
    def from_settings(
        cls, config: Settings, head_dim: int, *, partial: bool = False, long: bool = False
    ) -> Self:
        """The embedding that a model's config.json describes.

        `partial` allows a `partial_rotary_factor`, the share of each head's features that turn.
        `long` allows LongRoPE, for a model that gives the result's `short_context` as its own.
        """
        scaling, kind, theta = cls.parameters(config)
        if kind == "longrope" and not long:
            raise scaling.error(_kind_key(scaling), "this family does not support LongRoPE")
        stating = scaling if _PARTIAL in scaling else config
        share = stating.number(_PARTIAL, config.number(_PARTIAL, 1, most=1), most=1)
        if share != 1 and not partial and kind != "proportional":
            raise stating.error(_PARTIAL, "this family rotates whole heads")
        dims = head_dim if kind == "proportional" else int(head_dim * share)
        if not dims:
            raise stating.error(_PARTIAL, f"that is none of a head's {head_dim} features")
        frequencies = tuple(theta ** (-i / dims) for i in range(0, dims, 2))
        rope = cls(frequencies, _stated_context(config))
        if kind == "proportional":
            return rope._first(int(share * dims // 2), scaling.number("factor", 1))
        if kind == "linear":
            return rope._slowed([1.0] * len(rope.frequencies), scaling.number("factor"))
        if kind == "llama3":
            return rope._llama3(scaling)
        if kind == "yarn":
            return rope._yarn(scaling, theta, head_dim)
        if kind == "longrope":
            return rope._long(scaling, head_dim)
        # Dynamic scaling changes nothing within the context that the model was trained on.
        return rope

    @staticmethod
    def parameters(config: Settings) -> tuple[Settings, str, float]:
        """The settings of the scaling, as transformers spells them, its kind, and theta."""
        key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
        scaling = config.section(key)
        theta = config.section("rope_parameters").number(
            "rope_theta", config.number("rope_theta", 10_000.0)
        )
        kind = _checked_kind(config, scaling)
        if kind in ("llama3", "yarn", "longrope"):
            context = _stated_context(config)
            # As in transformers, a value at the top level wins.
            original = config.integer(_ORIGINAL, scaling.integer(_ORIGINAL, context))
            scaling = replace(scaling, values={**scaling.values, _ORIGINAL: original})
        if "attn_factor" in scaling:
            magnitude = _magnitude(scaling, scaling.number("factor", context / original))
            scaling = replace(scaling, values={**scaling.values, "attention_factor": magnitude})
        return scaling, kind, scaling.number("rope_theta", theta)

    @property
    def dims(self) -> int:
        """How many of a head's first features it pairs."""
        return 2 * len(self.frequencies)

    def __call__(self, x: mx.array, offset: int | mx.array = 0) -> mx.array:
        """Rotate `x` (batch, heads, length, head_dim), whose first position is `offset`."""
        short, long = self._positions_per_radian
        is_long = self.short_context and offset + x.shape[2] > self.short_context
        if isinstance(is_long, mx.array):
            both = self._turned(x, offset, long), self._turned(x, offset, short)
            x = mx.where(is_long[..., None, None, None], *both)
        else:
            x = self._turned(x, offset, long if is_long else short)
        return x if self.gain == 1 else (x * self._gains(x.shape[-1])).astype(x.dtype)

    def _turned(self, x: mx.array, offset: int | mx.array, periods: mx.array) -> mx.array:
        return mx.fast.rope(
            x,
            self.dims,
            traditional=self.traditional,
            base=None,
            scale=1.0,
            offset=offset,
            freqs=periods,
        )

    def _gains(self, head_dim: int) -> mx.array:
        return mx.where(mx.arange(head_dim) < self.dims, self.gain, 1.0)

    @cached_property
    def _positions_per_radian(self) -> list[mx.array]:
        return [
            mx.array([1 / f if f else math.inf for f in frequencies], mx.float32)
            for frequencies in (self.frequencies, self.long_frequencies)
        ]

    def _first(self, pairs: int, factor: float) -> Self:
        """The first `pairs` turning `factor` times slower, and the others not at all."""
        frequencies = (f / factor * (pair < pairs) for pair, f in enumerate(self.frequencies))
        return replace(self, frequencies=tuple(frequencies))

    def _magnified(self, gain: float, head_dim: int) -> Self:
        """If that is the whole head, scaling the scores does the same at no cost."""
        whole = self.dims == head_dim
        return replace(self, score_scale=gain**2) if whole else replace(self, gain=gain)

    def _slowed(self, shares: list[float], factor: float) -> Self:
        """Each pair turning `factor` times slower (share 1), as before (share 0), or in between."""
        frequencies = tuple(
            frequency * (1 + min(max(share, 0), 1) * (1 / factor - 1))
            for frequency, share in zip(self.frequencies, shares, strict=True)
        )
        return replace(self, frequencies=frequencies)

    def _llama3(self, scaling: Settings) -> Self:
        """Pairs that turned few times in the original context slow down, and the others stay."""
        original = scaling.integer(_ORIGINAL)
        low, high = scaling.number("low_freq_factor"), scaling.number("high_freq_factor")
        if high <= low:
            raise scaling.error("high_freq_factor", "it must be above low_freq_factor")
        turns = [original * frequency / math.tau for frequency in self.frequencies]
        return self._slowed([(high - n) / (high - low) for n in turns], scaling.number("factor"))

    def _yarn(self, scaling: Settings, theta: float, head_dim: int) -> Self:
        """Like LLaMA 3's, but the blend is linear in the pair's index, and scores are sharpened."""
        if theta <= 1:
            raise ValueError(f"{scaling.origin} asks for YaRN, which needs a rope_theta above 1.")
        original = scaling.integer(_ORIGINAL)
        factor = scaling.number("factor", self.context_length / original)
        pairs = len(self.frequencies)

        def pair_with(turns: float) -> float:
            return pairs * math.log(original / (turns * math.tau), theta)

        first = pair_with(scaling.number("beta_fast", 32))
        last = pair_with(scaling.number("beta_slow", 1))
        if scaling.flag("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        shares = [(pair - first) / (last - first or 0.001) for pair in range(pairs)]

        return replace(
            self._slowed(shares, factor)._magnified(_magnitude(scaling, factor), head_dim),
            context_length=max(self.context_length, int(factor * original)),
        )

    def _long(self, scaling: Settings, head_dim: int) -> Self:
        """Each pair has a factor of its own for the original context, and another beyond it."""
        original = scaling.integer(_ORIGINAL)
        if original == 1:
            raise scaling.error(_ORIGINAL, "LongRoPE needs more")
        factor = scaling.number("factor", self.context_length / original)
        usual = math.sqrt(1 + math.log(max(factor, 1), original))
        short, long = (self._each_slowed(scaling, name) for name in _FACTORS)
        return replace(
            self._magnified(scaling.number("attention_factor", usual), head_dim),
            frequencies=short,
            long_frequencies=long,
            short_context=original if original < self.context_length else 0,
        )

    def _each_slowed(self, scaling: Settings, name: str) -> tuple[float, ...]:
        factors, pairs = scaling.get(name), len(self.frequencies)
        is_valid = isinstance(factors, list) and len(factors) == pairs
        if not is_valid or not all(type(f) in (int, float) and 1e-15 < f < 1e15 for f in factors):
            raise scaling.error(name, f"it must be a list of {pairs} numbers above 0")
        return tuple(f / factor for f, factor in zip(self.frequencies, factors, strict=True))


def yarn_gain(factor: float, strength: float = 1.0) -> float:
    """What YaRN usually multiplies queries and keys by, when it stretches by `factor`."""
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def with_plain_rope(config: Settings) -> dict[str, Any]:
    """The values of `config` with `rope_theta` and `rope_scaling`, which all programs look at."""
    scaling, kind, theta = Rope.parameters(config)
    values = {
        k: v for k, v in config.values.items() if k not in ("rope_parameters", "rope_scaling")
    }
    values["rope_theta"] = theta
    if _PARTIAL in scaling:
        values[_PARTIAL] = scaling.get(_PARTIAL)
    own = {k: v for k, v in scaling.values.items() if k != "rope_theta"}
    if kind == "longrope":
        # Phi's own code and transformers 4 take no other entries.
        own = {k: v for k, v in own.items() if k not in (*values, "rope_type")} | {"type": kind}
    if kind != "default":
        values["rope_scaling"] = own
    return values


def settings_by_kind(
    config: Settings, defaults: Mapping[str, Mapping[str, Any]]
) -> dict[str, Settings]:
    """The RoPE of each kind of layer, as a model with only that kind would state it.

    `defaults` has the parameters of each kind, such as its `rope_theta`, for a config.json that
    does not give them under `rope_parameters`. An older `rope_scaling` is that of full attention.
    """
    stated = config.section("rope_parameters")
    stated.refuse_unknown(defaults, {}, f"it must be under {' or '.join(defaults)}")
    parameters = {
        kind: {**usual, **stated.section(kind).values} for kind, usual in defaults.items()
    }
    parameters[FULL] |= config.section("rope_scaling").values
    for values in parameters.values():
        # transformers does not look for it under a kind of layer, so its models are cut.
        values.pop("truncate", None)
    context = {"max_position_embeddings": _stated_context(config)}
    return {
        kind: Settings(config.origin, {**context, "rope_parameters": values})
        for kind, values in parameters.items()
    }


def ropes_of(settings: Mapping[str, Settings], head_dim: int) -> dict[str, Rope]:
    """The RoPEs for the result of `settings_by_kind`. Only full attention may have LongRoPE."""
    return {
        kind: Rope.from_settings(own, head_dim, long=kind == FULL) for kind, own in settings.items()
    }


def _stated_context(config: Settings) -> int:
    return config.integer("max_position_embeddings", config.integer("max_sequence_length", 2048))


def _magnitude(scaling: Settings, factor: float) -> float:
    """What YaRN multiplies queries and keys by.

    transformers' `attention_factor` is that number itself. `attn_factor`, of YaRN's own code and
    of vLLM, multiplies the usual one.
    """
    usual = yarn_gain(factor)
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        usual = yarn_gain(factor, scaling.number("mscale"))
        usual /= yarn_gain(factor, scaling.number("mscale_all_dim"))
    return scaling.number("attention_factor", usual * scaling.number("attn_factor", 1))


def _kind_key(scaling: Settings) -> str:
    return "rope_type" if "rope_type" in scaling else "type"


def _checked_kind(config: Settings, scaling: Settings) -> str:
    key = _kind_key(scaling)
    kind = scaling.text(key, "default")
    # The first releases of Phi-3 had these names for it.
    if kind in ("su", "yarn") and "long_factor" in scaling:
        kind = "longrope"
    if kind not in _SETTINGS:
        raise scaling.error(key, f"the supported RoPE types are {', '.join(_SETTINGS)}")
    for name in scaling.values:
        if name in scaling and name not in _SETTINGS[kind]:
            raise scaling.error(name, f"{kind} RoPE has no such setting")
    if config.flag("rope_interleaved", False):
        raise config.error("rope_interleaved", "that layout is not supported")
    return kind
