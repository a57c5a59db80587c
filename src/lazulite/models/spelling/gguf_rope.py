"""How GGUF says that RoPE is stretched: in keys, and in a tensor of factors."""

import math
from typing import Any

import lazulite.core as mx
from lazulite.formats import Settings, Tensor
from lazulite.formats.gguf.keys import ROPE_FACTORS, as_written
from lazulite.models.layers.rope import Rope, yarn_gain

# What a pair is slowed down by, if it does not turn at all.
_STILL = 1e30


def read_rope(keys: Settings, head_dim: int, factors: Tensor | None) -> dict[str, Any]:
    """The settings of config.json that say the same as `keys` and the tensor of `factors`."""
    config: dict[str, Any] = {
        "max_position_embeddings": keys.integer("context_length"),
        "rope_theta": keys.number("rope.freq_base", 10_000.0),
    }
    dims = keys.integer("rope.dimension_count", head_dim, most=head_dim)
    if dims != head_dim:
        # The product with the head's size is rounded down.
        share = dims / head_dim
        is_exact = int(head_dim * share) == dims
        config["partial_rotary_factor"] = share if is_exact else math.nextafter(share, 1)
    scaling = _scaling(keys, config | {"head_dim": dims}, factors)
    return config | {"rope_scaling": scaling} if scaling else config


def rope_keys(settings: Settings, head_dim: int) -> dict[str, Any]:
    """The keys for the RoPE that `settings` describe, but for what `rope_factors` says."""
    scaling, kind, theta = Rope.parameters(settings)
    rope = _rope(settings, head_dim)
    keys: dict[str, Any] = {"rope.dimension_count": rope.dims, "rope.freq_base": theta}
    if kind == "linear":
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": scaling.number("factor")}
    elif kind == "yarn":
        trained = settings.integer("max_position_embeddings", rope.context_length)
        original = scaling.integer("original_max_position_embeddings", trained)
        factor = scaling.number("factor", trained / original)
        keys |= {
            "rope.scaling.type": kind,
            "rope.scaling.factor": factor,
            "rope.scaling.original_context_length": original,
            "rope.scaling.attn_factor": rope.gain * rope.score_scale**0.5 / yarn_gain(factor),
        }
    return keys


def rope_factors(settings: Settings, head_dim: int) -> mx.array | None:
    """The `slowdowns` of the kind of scaling that has no keys."""
    return slowdowns(settings, head_dim) if Rope.parameters(settings)[1] == "llama3" else None


def slowdowns(settings: Settings, head_dim: int) -> mx.array:
    """How many times slower each pair turns than it would without any scaling."""
    theta, rope = Rope.parameters(settings)[2], _rope(settings, head_dim)
    pairs = enumerate(rope.frequencies)
    return mx.array([theta ** (-2 * i / rope.dims) / own if own else _STILL for i, own in pairs])


def read_proportional(keys: Settings, factors: Tensor | None, pairs: int) -> dict[str, Any]:
    """The proportional RoPE whose pairs are slowed down by `factors`."""
    values = factors.reshape(-1).tolist() if isinstance(factors, mx.array) else []
    turning = [value for value in values if value < _STILL / 2]
    if len(values) != pairs or len(set(turning)) != 1 or values[: len(turning)] != turning:
        raise ValueError(f"{keys.origin} lacks a {ROPE_FACTORS} that describes proportional RoPE.")
    share = len(turning) / pairs
    # The number of pairs that turn is rounded down.
    if int(share * pairs) < len(turning):
        share = (len(turning) + 0.5) / pairs
    rope = {"rope_type": "proportional", "partial_rotary_factor": share}
    return rope if turning[0] == 1 else rope | {"factor": as_written(turning[0])}


def require_same_rope(
    settings: Settings, head_dim: int, keys: Settings, factors: mx.array | None
) -> None:
    """Raise unless a file with `keys` and `factors` has the RoPE that `settings` describe."""
    said = Settings(keys.origin, read_rope(keys, head_dim, factors))
    ours, theirs = (
        (*rope.frequencies, rope.score_scale, rope.gain, rope.short_context)
        for rope in (_rope(settings, head_dim), _rope(said, head_dim))
    )
    if not all(math.isclose(a, b, rel_tol=1e-4) for a, b in zip(ours, theirs, strict=True)):
        raise ValueError(
            f"GGUF cannot describe the {Rope.parameters(settings)[1]} RoPE of {settings.origin}. "
            "Convert to a folder instead."
        )


def _rope(settings: Settings, head_dim: int) -> Rope:
    """The family has refused what it does not support."""
    return Rope.from_settings(settings, head_dim, partial=True, long=True)


def _scaling(
    keys: Settings, config: dict[str, Any], factors: Tensor | None
) -> dict[str, Any] | None:
    kind = keys.text("rope.scaling.type", "linear")
    if kind not in ("none", "linear", "yarn"):
        raise keys.error("rope.scaling.type", "only linear and yarn are supported")
    given = keys.get("rope.scaling.factor") or keys.get("rope.scale_linear")
    factor = 1.0 if kind == "none" else given or 1.0
    if type(factor) not in (int, float) or not 0 < factor < math.inf:
        raise keys.error("rope.scaling.factor", "it must be a number above 0")
    gain = keys.number("rope.scaling.attn_factor", 1)
    if gain != 1 and (factors is not None or (kind == "linear" and factor != 1)):
        raise keys.error(
            "rope.scaling.attn_factor", "that is only supported with YaRN or unscaled RoPE"
        )
    if isinstance(factors, mx.array) and factor == 1 and (factors >= _STILL / 2).any():
        return read_proportional(keys, factors, config["head_dim"] // 2)
    if isinstance(factors, mx.array):
        scaling = _ramp_scaling(factors.reshape(-1).tolist(), config)
        if scaling is None or factor != 1:
            raise ValueError(
                f"{keys.origin} has a {ROPE_FACTORS} that is not LLaMA 3's frequency scaling, "
                "the only kind that is supported."
            )
        return scaling
    if kind == "yarn" and _cancels_yarn_gain(keys, "rope.scaling.yarn_attn_factor", factor):
        gain /= yarn_gain(factor)
    if gain == 1 and (factor == 1 or kind == "linear"):
        return None if factor == 1 else {"rope_type": kind, "factor": factor}
    # YaRN by a factor of 1 changes nothing, and is the only kind in config.json that has a gain.
    original = keys.integer(
        "rope.scaling.original_context_length", config["max_position_embeddings"]
    )
    scaling = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original}
    return scaling if gain == 1 else scaling | {"attention_factor": gain * yarn_gain(factor)}


def _cancels_yarn_gain(keys: Settings, key: str, factor: float) -> bool:
    """Converters fill `key` with the whole gain or with a multiple of YaRN's, and say not which.

    Three values leave no doubt: 1 and YaRN's own gain, which change nothing, and its inverse.
    """
    value, gain = keys.number(key, 1), yarn_gain(factor)
    if value == 1 or math.isclose(value, gain, rel_tol=1e-4):
        return False
    if not math.isclose(value * gain, 1, rel_tol=1e-4):
        raise keys.error(key, "that is not supported")
    return True


def _ramp_scaling(factors: list[float], config: dict[str, Any]) -> dict[str, Any] | None:
    """The settings that slow each pair down by its factor, since only they fit in config.json.

    A pair's share of the whole slowdown falls linearly from 1 to 0 as its frequency rises.
    """
    pairs = config["head_dim"] // 2
    if len(factors) != pairs or not all(1 <= factor < math.inf for factor in factors):
        return None
    most = max(factors)
    if most == 1:
        return {}
    turns = [config["rope_theta"] ** (-i / pairs) / math.tau for i in range(pairs)]
    shares = [(1 - 1 / factor) / (1 - 1 / most) for factor in factors]

    # The line through two points of the slope. Where it has fewer, its neighbours serve.
    ramps = [(1 / 8192, 4 / 8192)]
    slope = [i for i, share in enumerate(shares) if 0 < share < 1]
    ends = [(slope[0], slope[-1])] if slope else []
    for i, j in (*ends, *((i, i + 1) for i in range(pairs - 1))):
        if shares[i] != shares[j]:
            width = (turns[i] - turns[j]) / (shares[j] - shares[i])
            ramps.append((turns[i] - (1 - shares[i]) * width, turns[i] + shares[i] * width))
    ramps.append((turns[0], 2 * turns[0]))

    for low, high in ramps:
        if 0 < low < high and all(
            abs(min(max((high - n) / (high - low), 0), 1) - share) < 1e-5
            for n, share in zip(turns, shares, strict=True)
        ):
            original = max(round(1 / low), 1)
            return {
                "rope_type": "llama3",
                "factor": as_written(most),
                "low_freq_factor": round(low * original, 5),
                "high_freq_factor": round(high * original, 5),
                "original_max_position_embeddings": original,
            }
    return None
