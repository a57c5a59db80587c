"""How GGUF spells DeepSeek-V3."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import lazulite.core as mx
from lazulite.formats import Settings, Tensor
from lazulite.models.base import LanguageModel
from lazulite.models.layers.feed_forward import require_activation
from lazulite.models.layers.latent_attention import SplitByHead
from lazulite.models.layers.rope import Rope, yarn_gain
from lazulite.models.spelling import Dropped, Permuted, Rule
from lazulite.models.spelling.experts import gguf_expert_names, other_gguf_experts
from lazulite.models.spelling.gguf import DECODER_NAMES, GGUFSpelling, refuse_biases

_KEY_LENGTH, _VALUE_LENGTH = "attention.key_length", "attention.value_length"
_GAIN, _LOG_GAIN = "rope.scaling.attn_factor", "rope.scaling.yarn_log_multiplier"
_SIGMOID = 2
# A file may leave these out. They are then 0.
_COUNTS = {
    "first_k_dense_replace": "leading_dense_block_count",
    "n_shared_experts": "expert_shared_count",
}
_GROUPS = {"n_group": "expert_group_count", "topk_group": "expert_group_used_count"}
_NAMES = {
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_a_layernorm": "attn_q_a_norm",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    "self_attn.embed_q": "attn_k_b",
    "self_attn.unembed_out": "attn_v_b",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    **{f"mlp.shared_experts.{role}_proj": f"ffn_{role}_shexp" for role in ("gate", "up", "down")},
}


class DeepseekInGGUF(GGUFSpelling):
    """Newer files have the two stacks that the model has, and older ones a folder's one matrix."""

    architectures: ClassVar = {"deepseek2": "deepseek_v3"}
    keys: ClassVar = {
        "n_routed_experts": "expert_count",
        "num_experts_per_tok": "expert_used_count",
        "moe_intermediate_size": "expert_feed_forward_length",
    }
    names: ClassVar = {
        **DECODER_NAMES,
        **gguf_expert_names(),
        **{f"model.layers.{{}}.{own}": f"blk.{{}}.{theirs}" for own, theirs in _NAMES.items()},
    }
    float32 = ("mlp.gate.weight",)
    without_lora = (
        *(f"attn_{end}" for end in ("q", "q_a", "q_b", "kv_a_mqa", "k_b", "v_b")),
        "output",
    )

    def read_settings(self, keys: Settings, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        # Without this key, only the routers' biases tell a model from DeepSeek-V2.
        has_biases = any(name.endswith(".exp_probs_b.bias") for name in tensors)
        if keys.get("expert_gating_func", _SIGMOID if has_biases else None) != _SIGMOID:
            raise keys.error("expert_gating_func", "only DeepSeek-V3's sigmoid (2) is supported")
        rotary, extra = keys.integer("rope.dimension_count"), _count(keys, "nextn_predict_layers")
        key_dims, value_dims = (
            keys.integer(f"{key}_mla", keys.integer(key)) for key in (_KEY_LENGTH, _VALUE_LENGTH)
        )
        plain = {_KEY_LENGTH: rotary, _VALUE_LENGTH: rotary, _GAIN: None, _LOG_GAIN: None}
        config = super().read_settings(replace(keys, values={**keys.values, **plain}), tensors)
        if "rope_scaling" in config:
            config["rope_scaling"] |= _read_gains(keys, config["rope_scaling"])
        elif keys.number(_GAIN, 1) != 1:
            raise keys.error(_GAIN, "that is only supported with YaRN")
        return config | {
            "num_hidden_layers": config["num_hidden_layers"] - extra,
            "num_nextn_predict_layers": extra,
            "q_lora_rank": _count(keys, "attention.q_lora_rank"),
            "kv_lora_rank": keys.integer("attention.kv_lora_rank"),
            "qk_nope_head_dim": key_dims - rotary,
            "qk_rope_head_dim": rotary,
            "v_head_dim": value_dims,
            **{name: _count(keys, key) for name, key in _COUNTS.items()},
            **{name: _count(keys, key) or 1 for name, key in _GROUPS.items()},
            "norm_topk_prob": keys.flag("expert_weights_norm", False),
            "routed_scaling_factor": keys.number("expert_weights_scale", 0, zero=True) or 1.0,
        }

    def write_settings(self, model: LanguageModel) -> dict[str, Any]:
        config = model.config
        _require_llama_cpp_s_layout(model)
        # llama.cpp aborts on groups that are all kept, or of one expert each. Those are as none.
        groups = _GROUPS if config.topk_group < config.n_group < config.n_routed_experts else {}
        return super().write_settings(model) | {
            "attention.head_count_kv": 1,
            "attention.q_lora_rank": config.latent.q_lora_rank,
            "attention.kv_lora_rank": config.latent.kv_lora_rank,
            **{key: getattr(config, name) for name, key in (_COUNTS | groups).items()},
            "expert_gating_func": _SIGMOID,
            "expert_weights_norm": config.norm_topk_prob,
            "expert_weights_scale": config.routed_scaling_factor,
        }

    def metadata_of(self, model: LanguageModel) -> dict[str, Any]:
        """These keys mean other things than usual, so they are set once RoPE has been checked."""
        metadata, latent = super().metadata_of(model), model.config.latent
        prefix = f"{self.architecture(model)}."
        keys = {
            _KEY_LENGTH: latent.kv_lora_rank + latent.qk_rope_head_dim,
            _VALUE_LENGTH: latent.kv_lora_rank,
            f"{_KEY_LENGTH}_mla": latent.qk_head_dim,
            f"{_VALUE_LENGTH}_mla": latent.v_head_dim,
            **_gain_keys(model, metadata.get(f"{prefix}rope.scaling.factor", 1)),
        }
        return metadata | {prefix + key: value for key, value in keys.items()}

    def rules(self, model: LanguageModel) -> Sequence[Rule]:
        """llama.cpp's RoPE always pairs neighbouring features."""
        if model.config.rope.traditional:
            return ()
        heads, _, rank, plain, rotary, _ = model.config.latent
        halves = mx.arange(rotary).reshape(-1, 2).T.flatten()

        def after(still: int) -> mx.array:
            return mx.concatenate([mx.arange(still), still + halves])

        queries = (after(plain) + (plain + rotary) * mx.arange(heads)[:, None]).flatten()
        rows = dict.fromkeys(("q_proj.weight", "q_b_proj.weight"), queries)
        return [Permuted(rows | {"kv_a_proj_with_mqa.weight": after(rank)}, {})]

    def other_spellings(self, model: LanguageModel) -> Sequence[Rule]:
        return [
            Dropped(*(f"blk.{layer}" for layer in model.prediction_layers)),
            SplitByHead("attn_kv_b", "attn_k_b", "attn_v_b", model.config.latent),
            *other_gguf_experts(),
        ]


def _count(keys: Settings, key: str) -> int:
    return keys.integer(key) if keys.get(key) else 0


def _gain_keys(model: LanguageModel, factor: float) -> dict[str, float]:
    """llama.cpp scales the rotary features by the first, and all by it times `1 + second * log`."""
    rotary, overall = model.config.rope.score_scale**0.5, model.config.score_gain**0.5
    if factor == 1 and rotary == 1:
        return {}
    if factor <= 1 or Rope.parameters(model.settings)[1] != "yarn":
        raise ValueError(
            f"llama.cpp cannot scale RoPE as {model.settings.origin} does in a model with latent "
            "attention. Convert to a folder instead."
        )
    # A second of exactly 0 would mean that there is none.
    return {_GAIN: rotary, _LOG_GAIN: (overall / rotary - 1) / math.log(factor) or 1e-12}


def _read_gains(keys: Settings, scaling: Mapping[str, Any]) -> dict[str, float]:
    """The settings of YaRN that say the same as the keys of `_gain_keys`."""
    rotary, slope, factor = keys.number(_GAIN, 1), keys.get(_LOG_GAIN), scaling.get("factor", 1)
    if not slope and rotary == 1:
        return {}
    if type(slope) is not float or scaling.get("rope_type") != "yarn" or factor <= 1:
        raise keys.error(_LOG_GAIN, "it must be a number, for YaRN with a factor above 1")
    overall = rotary * yarn_gain(factor, 10 * slope)
    strength = abs(round((overall - 1) / (yarn_gain(factor) - 1), 5))
    if overall < 1 and strength:
        raise keys.error(_LOG_GAIN, "scores cannot be scaled down")
    gains = {"mscale": strength, "mscale_all_dim": strength} if strength else {}
    return gains if gains and rotary == 1 else gains | {"attention_factor": rotary}


def _require_llama_cpp_s_layout(model: LanguageModel) -> None:
    config, settings = model.config, model.settings
    require_activation(settings, "silu")
    refuse_biases(model, "attention_bias")
    layers = config.num_hidden_layers
    if not config.n_shared_experts and config.first_k_dense_replace < layers:
        raise settings.error("n_shared_experts", "llama.cpp's DeepSeek needs one or more")
    is_lite = layers in (26, 27) or (layers, config.vocab_size) == (48, 128_256)
    if is_lite and config.latent.q_lora_rank:
        raise settings.error("q_lora_rank", f"llama.cpp has none in a model of {layers} layers")
