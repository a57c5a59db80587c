"""Granite 3's mixtures of experts. Each token goes through a few of a block's small networks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import lazulite.core as mx
from lazulite import nn
from lazulite.formats import Settings, Tensor
from lazulite.models.base import LanguageModel
from lazulite.models.gguf_spelling import GGUFSpelling
from lazulite.models.layers.attention import Attention, interleaved
from lazulite.models.layers.experts import Experts, Router, top_experts
from lazulite.models.layers.norms import LayerInputNorm, widened
from lazulite.models.layers.rope import Rope, with_plain_rope
from lazulite.models.layers.sizes import Sizes
from lazulite.models.spelling import Joined, Renamed, Rule
from lazulite.models.state import KVCache

# Those of transformers.
_DEFAULTS = {
    "vocab_size": 32_000,
    "hidden_size": 4096,
    "intermediate_size": 11_008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}


@dataclass(frozen=True)
class GraniteMoeConfig(Sizes):
    """A model's sizes and options, named as in config.json. `intermediate_size` is an expert's."""

    num_local_experts: int
    num_experts_per_tok: int
    embedding_multiplier: float
    attention_multiplier: float
    residual_multiplier: float
    logits_scaling: float
    rope: Rope
    rms_norm_eps: float
    attention_bias: bool
    tie_word_embeddings: bool

    @classmethod
    def from_settings(cls, config: Settings) -> Self:
        """Read config.json."""
        config = config.with_defaults(_DEFAULTS)
        sizes = Sizes.read(config)
        if config.text("hidden_act", "silu") not in ("silu", "swish"):
            raise config.error("hidden_act", "only silu is supported")
        experts = config.integer("num_local_experts", most=2**12)
        return cls(
            **vars(sizes),
            num_local_experts=experts,
            num_experts_per_tok=config.integer("num_experts_per_tok", most=experts),
            embedding_multiplier=config.number("embedding_multiplier", 1),
            attention_multiplier=config.number("attention_multiplier", 1),
            residual_multiplier=config.number("residual_multiplier", 1),
            logits_scaling=config.number("logits_scaling", 1),
            rope=Rope.from_settings(config, sizes.head_dim),
            rms_norm_eps=config.number("rms_norm_eps", 1e-6),
            attention_bias=config.flag("attention_bias", False),
            tie_word_embeddings=config.flag("tie_word_embeddings", False),
        )


class Mixture(nn.Module):
    """The experts that score highest, weighted by the softmax of their scores alone."""

    def __init__(self, config: GraniteMoeConfig) -> None:
        super().__init__()
        dims, experts = config.hidden_size, config.num_local_experts
        self.experts_per_token = config.num_experts_per_tok
        self.router = Router(dims, experts)
        self.switch_mlp = Experts(experts, dims, config.intermediate_size)

    def __call__(self, x: mx.array) -> mx.array:
        chosen, scores = top_experts(self.router(x), self.experts_per_token)  # (batch, length, k)
        return self.switch_mlp(x, chosen, mx.softmax(scores, axis=-1))


class Block(nn.Module):
    """Attention and then the experts, each scaled and added to what it was given."""

    def __init__(self, config: GraniteMoeConfig) -> None:
        super().__init__()
        dims, eps = config.hidden_size, config.rms_norm_eps
        self.scale = config.residual_multiplier
        self.input_layernorm = LayerInputNorm(dims, eps=eps)
        self.self_attn = Attention(
            dims,
            config.num_attention_heads,
            config.num_key_value_heads,
            config.head_dim,
            config.rope,
            scale=config.attention_multiplier,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
        )
        self.post_attention_layernorm = LayerInputNorm(dims, eps=eps)
        self.block_sparse_moe = Mixture(config)

    def make_cache(self) -> KVCache:
        return self.self_attn.make_cache()

    def __call__(self, x: mx.array, cache: KVCache) -> mx.array:
        x = x + self.scale * widened(self.self_attn(self.input_layernorm(x), cache))
        return x + self.scale * widened(self.block_sparse_moe(self.post_attention_layernorm(x)))


class Decoder(nn.Module):
    """All but the output matrix. The experts bear mlx-lm's names, so that it reads our folders."""

    def __init__(self, config: GraniteMoeConfig) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = [Block(config) for _ in range(config.num_hidden_layers)]
        self.norm = nn.RMSNorm(config.hidden_size, eps=config.rms_norm_eps)


class GraniteMoeInGGUF(GGUFSpelling):
    """Queries and keys are reordered, as LLaMA's are."""

    architectures: ClassVar = {"granitemoe": "granitemoe"}
    keys: ClassVar = {
        "num_local_experts": "expert_count",
        "num_experts_per_tok": "expert_used_count",
        "logits_scaling": "logit_scale",
    }
    names: ClassVar = {
        f"model.layers.{{}}.block_sparse_moe.{own}": f"blk.{{}}.{theirs}"
        for own, theirs in [
            ("router", "ffn_gate_inp"),
            ("switch_mlp.gate_proj", "ffn_gate_exps"),
            ("switch_mlp.up_proj", "ffn_up_exps"),
            ("switch_mlp.down_proj", "ffn_down_exps"),
        ]
    }
    float32 = ("router.weight",)
    neutral_keys: ClassVar = {"expert_shared_feed_forward_length": 0}

    def read_settings(self, keys: Settings, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        if not keys.flag("rope.scaling.finetuned", True):
            raise keys.error("rope.scaling.finetuned", "Granite without RoPE is not supported")
        config = super().read_settings(keys, tensors)
        # A scale of 0 is one that is not given.
        return config | {
            "embedding_multiplier": keys.number("embedding_scale", 0, zero=True) or 1.0,
            "residual_multiplier": keys.number("residual_scale", 0, zero=True) or 1.0,
            "attention_multiplier": keys.number("attention.scale", 0, zero=True)
            or config["head_dim"] ** -0.5,
            "attention_bias": "blk.0.attn_output.bias" in tensors,
        }

    def write_settings(self, model: LanguageModel) -> dict[str, Any]:
        return super().write_settings(model) | {
            "embedding_scale": model.config.embedding_multiplier,
            "residual_scale": model.config.residual_multiplier,
            "attention.scale": model.config.attention_multiplier,
        }

    def rules(self, model: LanguageModel) -> Sequence[Rule]:
        return [interleaved(model)]


class GraniteMoe(LanguageModel):
    """A language model of Granite MoE's architecture."""

    model_types = ("granitemoe",)
    harmless_settings = ("router_aux_loss_coef",)
    tied_weights = ("lm_head", "model.embed_tokens")
    gguf = GraniteMoeInGGUF()

    config: GraniteMoeConfig

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.config = config = GraniteMoeConfig.from_settings(settings)
        self.model = Decoder(config)
        if not config.tie_word_embeddings:
            self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)

    def embed(self, tokens: mx.array) -> mx.array:
        return widened(self.model.embed_tokens(tokens)) * self.config.embedding_multiplier

    @property
    def blocks(self) -> list[Block]:
        return self.model.layers

    def head(self, x: mx.array) -> mx.array:
        output = self.lm_head if "lm_head" in self else self.model.embed_tokens.as_linear
        return output(self.model.norm(x)) / self.config.logits_scaling

    @property
    def context_length(self) -> int:
        """The most tokens that a sequence may have."""
        return self.config.rope.context_length

    def spelling(self) -> Sequence[Rule]:
        return [
            Renamed("router.layer", "router"),
            Joined("input_linear", ("switch_mlp.gate_proj", "switch_mlp.up_proj")),
            # Unlike Renamed, this leaves a quantized matrix under the name that mlx-lm wants.
            Joined("output_linear", ("switch_mlp.down_proj",)),
        ]

    def other_spellings(self) -> Sequence[Rule]:
        """The names that transformers 5 has in memory, and saves if it is told to."""
        return [
            Renamed("experts.gate_up_proj", "input_linear.weight"),
            Renamed("experts.down_proj", "output_linear.weight"),
        ]

    def stored_settings(self) -> dict[str, Any]:
        stored = with_plain_rope(Settings(self.settings.origin, super().stored_settings()))
        # mlx-lm has no defaults for these.
        stated = {name: value for name, value in vars(self.config).items() if name != "rope"}
        return {"architectures": ["GraniteMoeForCausalLM"], **stored, **stated}
