"""DeepSeek-V3 and R1: latent attention, and many small experts beside some that all tokens use."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import lazulite.core as mx
from lazulite import nn
from lazulite.formats import Settings
from lazulite.models.decoder import Block, Decoder
from lazulite.models.deepseek_gguf import DeepseekInGGUF
from lazulite.models.layers.experts import Experts, Router, top_experts
from lazulite.models.layers.feed_forward import Activation, FeedForward, read_activation
from lazulite.models.layers.latent_attention import LatentAttention, LatentSizes, SplitByHead
from lazulite.models.layers.rope import Rope, yarn_gain
from lazulite.models.layers.sizes import Sizes
from lazulite.models.spelling import Dropped, Rule
from lazulite.models.spelling.experts import each_expert, fused_experts

# Published files have the first name, and transformers has both.
_PREDICTION_LAYERS = ("num_nextn_predict_layers", "num_mtp_layers")


@dataclass(frozen=True)
class DeepseekV3Config(Sizes):
    """A model's sizes and options, named as in config.json. `head_dim` is what RoPE turns.

    `score_gain` multiplies the scores of attention, beside the gain of `rope` on its own features.
    """

    latent: LatentSizes
    rope: Rope
    score_gain: float
    first_k_dense_replace: int
    moe_intermediate_size: int
    n_routed_experts: int
    n_shared_experts: int
    n_group: int
    topk_group: int
    num_experts_per_tok: int
    norm_topk_prob: bool
    routed_scaling_factor: float
    activation: Activation
    rms_norm_eps: float
    attention_bias: bool
    tie_word_embeddings: bool

    @classmethod
    def from_settings(cls, config: Settings) -> Self:
        """Read config.json."""
        heads = config.integer("num_attention_heads", most=2**12)
        widths = (config.integer(name, most=2**12) for name in LatentSizes._fields[2:])
        latent = LatentSizes(heads, _count(config, "q_lora_rank", 1536, most=2**16), *widths)
        if latent.qk_rope_head_dim % 2:
            raise config.error("qk_rope_head_dim", "it must be even")
        implied = {"head_dim": latent.qk_rope_head_dim, "num_key_value_heads": heads}
        rope = Rope.from_settings(config, latent.qk_rope_head_dim, long=True)
        return cls(
            **vars(Sizes.read(replace(config, values={**config.values, **implied}))),
            latent=latent,
            rope=replace(rope, traditional=_is_on(config, "rope_interleave")),
            score_gain=_score_gain(config),
            first_k_dense_replace=_count(config, "first_k_dense_replace", 3),
            moe_intermediate_size=config.integer("moe_intermediate_size", most=2**20),
            n_shared_experts=_count(config, "n_shared_experts", 1),
            **_read_routing(config),
            norm_topk_prob=_is_on(config, "norm_topk_prob"),
            routed_scaling_factor=config.number("routed_scaling_factor"),
            activation=read_activation(config),
            rms_norm_eps=config.number("rms_norm_eps"),
            attention_bias=config.flag("attention_bias", False),
            tie_word_embeddings=config.flag("tie_word_embeddings", False),
        )


def _count(config: Settings, name: str, usual: int, most: int = 2**12) -> int:
    """A number for which null, like 0, means none."""
    if config.get(name) in (None, 0) and name in config.values:
        return 0
    return config.integer(name, usual, most=most)


def _is_on(config: Settings, name: str) -> bool:
    """A flag that is on if it is left out, and off if it is null."""
    return config.flag(name, name not in config.values)


def _score_gain(config: Settings) -> float:
    scaling, _, _ = Rope.parameters(config)
    strength = scaling.number("mscale_all_dim", 0, zero=True)
    return yarn_gain(scaling.number("factor"), strength) ** 2 if strength else 1.0


def _read_routing(config: Settings) -> dict[str, Any]:
    usual = config.integer("n_routed_experts", 256, most=2**12)
    experts = config.integer("num_local_experts", usual, most=2**12)
    groups = config.integer("n_group")
    if experts % groups:
        raise config.error("n_group", f"it must divide the {experts} experts")
    kept = config.integer("topk_group", most=groups)
    chosen = config.integer("num_experts_per_tok", most=kept * experts // groups)
    return {
        "n_routed_experts": experts,
        "n_group": groups,
        "topk_group": kept,
        "num_experts_per_tok": chosen,
    }


class Gate(Router):
    """Chooses each token's experts from its best groups, and weights them by a sigmoid.

    A bias, which training set so as to balance their load, bears on the choice alone.
    """

    def __init__(self, config: DeepseekV3Config) -> None:
        super().__init__(config.hidden_size, config.n_routed_experts)
        self.config = config
        self.e_score_correction_bias = mx.zeros((config.n_routed_experts,))
        self.freeze(keys="e_score_correction_bias")

    def _statistics(self) -> tuple[str, ...]:
        return ("e_score_correction_bias",)

    def route(self, x: mx.array) -> tuple[mx.array, mx.array]:
        """The experts of each token and their weights, (..., k)."""
        config, scores = self.config, mx.sigmoid(self(x))
        ranks = self._in_best_groups(mx.stop_gradient(scores) + self.e_score_correction_bias)
        chosen, _ = top_experts(ranks, config.num_experts_per_tok)
        weights = mx.take_along_axis(scores, chosen, axis=-1)
        if config.norm_topk_prob:
            weights = weights / (weights.sum(-1, keepdims=True) + 1e-20)
        return chosen, weights * config.routed_scaling_factor

    def _in_best_groups(self, ranks: mx.array) -> mx.array:
        """`ranks`, with -inf outside the groups whose best two experts add up to most."""
        if self.config.topk_group == self.config.n_group:
            return ranks
        grouped = mx.unflatten(ranks, -1, (self.config.n_group, -1))
        merits = mx.sort(grouped, axis=-1)[..., -2:].sum(-1)
        places = mx.argsort(mx.argsort(-merits, axis=-1), axis=-1)
        return mx.where(places[..., None] < self.config.topk_group, grouped, -mx.inf).flatten(-2)


class Mixture(nn.Module):
    """The chosen experts, and the shared ones as one wider network."""

    def __init__(self, config: DeepseekV3Config) -> None:
        super().__init__()
        dims, width = config.hidden_size, config.moe_intermediate_size
        self.gate = Gate(config)
        self.switch_mlp = Experts(
            config.n_routed_experts, dims, width, activation=config.activation
        )
        if shared := config.n_shared_experts:
            self.shared_experts = FeedForward(dims, shared * width, activation=config.activation)

    def __call__(self, x: mx.array) -> mx.array:
        y = self.switch_mlp(x, *self.gate.route(x))
        return y + self.shared_experts(x) if "shared_experts" in self else y


def _block(config: DeepseekV3Config, layer: int) -> Block:
    dims = config.hidden_size
    attention = LatentAttention(
        dims, config.latent, config.rope, gain=config.score_gain, bias=config.attention_bias
    )
    mlp = (
        FeedForward(dims, config.intermediate_size, activation=config.activation)
        if layer < config.first_k_dense_replace
        else Mixture(config)
    )
    return Block(dims, config.rms_norm_eps, attention, mlp)


class DeepseekV3(Decoder):
    """A language model of DeepSeek-V3's architecture."""

    model_types = ("deepseek_v3",)
    architecture = "DeepseekV3ForCausalLM"
    published_code = ("modeling_deepseek.DeepseekV3ForCausalLM",)
    defaults: ClassVar = {
        "vocab_size": 129_280,
        "hidden_size": 7168,
        "intermediate_size": 18_432,
        "moe_intermediate_size": 2048,
        "num_hidden_layers": 61,
        "num_attention_heads": 128,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "n_group": 8,
        "topk_group": 4,
        "num_experts_per_tok": 8,
        "routed_scaling_factor": 2.5,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-6,
    }
    # They follow from other settings, or concern training on many machines.
    harmless_settings = ("qk_head_dim", "aux_loss_alpha", "seq_aux", "ep_size")
    neutral_settings: ClassVar = {
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "moe_layer_freq": 1,
    }
    stated_settings = (
        "first_k_dense_replace",
        "n_routed_experts",
        "n_shared_experts",
        "norm_topk_prob",
    )
    float32_weights = ("e_score_correction_bias",)
    gguf = DeepseekInGGUF()  # as "deepseek2"

    config: DeepseekV3Config

    def __init__(self, settings: Settings) -> None:
        config = DeepseekV3Config.from_settings(settings)
        super().__init__(config, (_block(config, n) for n in range(config.num_hidden_layers)))
        # They follow the last block, and guess further tokens. Generation does not use them.
        extra = max(_count(settings, name, 1) for name in _PREDICTION_LAYERS)
        self.prediction_layers = range(len(self.blocks), len(self.blocks) + extra)

    def spelling(self) -> Sequence[Rule]:
        """Dense matrices bear the published names, and quantized ones keep those of mlx-lm."""
        return [
            SplitByHead("kv_b_proj", "embed_q", "unembed_out", self.config.latent),
            *each_expert(),
        ]

    def other_spellings(self) -> Sequence[Rule]:
        """What generation does not use, and the names that transformers 5 has in memory."""
        empty = [] if self.config.n_shared_experts else ["shared_experts"]
        return [
            Dropped(*(f"model.layers.{layer}" for layer in self.prediction_layers), *empty),
            *fused_experts(),
        ]

    def stored_settings(self) -> dict[str, Any]:
        """In full: mlx-lm and llama.cpp have other defaults."""
        config, stored = self.config, super().stored_settings()
        for alias in ("num_local_experts", *_PREDICTION_LAYERS):
            stored.pop(alias, None)
        return {
            **stored,
            **self.neutral_settings,
            "q_lora_rank": config.latent.q_lora_rank or None,
            "num_nextn_predict_layers": 0,
        }
