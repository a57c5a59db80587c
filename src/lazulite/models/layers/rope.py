"""Rotary position embeddings, and the ways in which models stretch them over longer contexts."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import lazulite.core as mx
from lazulite.formats import Settings

_COMMON = {"rope_type", "type", "rope_theta", "partial_rotary_factor"}
_ORIGINAL = "original_max_position_embeddings"
_STRETCHED = {"factor", _ORIGINAL}
_YARN = {"beta_fast", "beta_slow", "truncate", "finetuned"}
_MAGNITUDE = {"attention_factor", "attn_factor", "mscale", "mscale_all_dim"}
_SETTINGS = {
    "default": _COMMON,
    "linear": _COMMON | _STRETCHED,
    "dynamic": _COMMON | _STRETCHED,
    "llama3": _COMMON | _STRETCHED | {"low_freq_factor", "high_freq_factor"},
    "yarn": _COMMON | _STRETCHED | _YARN | _MAGNITUDE,
}


@dataclass(frozen=True)
class Rope:
    """Turns pair i of a head's features by `frequencies[i]` radians for each position.

    It serves `context_length` positions, and attention scores are multiplied by `score_scale`.
    """

    frequencies: tuple[float, ...]
    context_length: int
    traditional: bool = False
    score_scale: float = 1.0

    @classmethod
    def from_settings(cls, config: Settings, head_dim: int) -> Self:
        """The embedding that a model's config.json describes."""
        scaling, kind, theta = cls.parameters(config)
        frequencies = tuple(theta ** (-i / head_dim) for i in range(0, head_dim, 2))
        rope = cls(frequencies, _stated_context(config))
        if kind == "linear":
            return rope._slowed([1.0] * len(rope.frequencies), scaling.number("factor"))
        if kind == "llama3":
            return rope._llama3(scaling)
        if kind == "yarn":
            return rope._yarn(scaling, theta)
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
        if kind in ("llama3", "yarn"):
            context = _stated_context(config)
            # As in transformers, a value at the top level wins.
            original = config.integer(_ORIGINAL, scaling.integer(_ORIGINAL, context))
            scaling = replace(scaling, values={**scaling.values, _ORIGINAL: original})
        if "attn_factor" in scaling:
            magnitude = _magnitude(scaling, scaling.number("factor", context / original))
            scaling = replace(scaling, values={**scaling.values, "attention_factor": magnitude})
        return scaling, kind, scaling.number("rope_theta", theta)

    def __call__(self, x: mx.array, offset: int | mx.array = 0) -> mx.array:
        """Rotate `x` (batch, heads, length, head_dim), whose first position is `offset`."""
        return mx.fast.rope(
            x,
            x.shape[-1],
            traditional=self.traditional,
            base=None,
            scale=1.0,
            offset=offset,
            freqs=self._positions_per_radian,
        )

    @cached_property
    def _positions_per_radian(self) -> mx.array:
        return mx.array([1 / frequency for frequency in self.frequencies], mx.float32)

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

    def _yarn(self, scaling: Settings, theta: float) -> Self:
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
            self._slowed(shares, factor),
            context_length=max(self.context_length, int(factor * original)),
            score_scale=_magnitude(scaling, factor) ** 2,
        )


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
    if kind != "default":
        values["rope_scaling"] = {k: v for k, v in scaling.values.items() if k != "rope_theta"}
    return values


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


def _checked_kind(config: Settings, scaling: Settings) -> str:
    key = "rope_type" if "rope_type" in scaling else "type"
    kind = scaling.text(key, "default")
    if kind not in _SETTINGS:
        raise scaling.error(key, f"the supported RoPE types are {', '.join(_SETTINGS)}")
    for name in scaling.values:
        if name in scaling and name not in _SETTINGS[kind]:
            raise scaling.error(name, f"{kind} RoPE has no such setting")
    for settings in (config, scaling):
        if settings.number("partial_rotary_factor", 1) != 1:
            raise settings.error("partial_rotary_factor", "only whole heads can be rotated")
    if config.flag("rope_interleaved", False):
        raise config.error("rope_interleaved", "that layout is not supported")
    return kind
