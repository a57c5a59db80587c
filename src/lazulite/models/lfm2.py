"""Liquid AI's LFM2. Most layers have a short convolution, and keep only its last inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import lazulite.core as mx
from lazulite import nn
from lazulite.formats import Settings, Tensor
from lazulite.formats.settings import names
from lazulite.models.base import LanguageModel
from lazulite.models.decoder import Decoder
from lazulite.models.layers.attention import join_heads, split_heads
from lazulite.models.layers.convolution import ShortConvolution
from lazulite.models.layers.feed_forward import gated
from lazulite.models.layers.norms import LayerInputNorm
from lazulite.models.layers.rope import Rope
from lazulite.models.layers.sizes import FULL, Sizes, layer_types
from lazulite.models.spelling import Rule
from lazulite.models.spelling.gguf import GGUFSpelling, refuse_biases, require_full_width
from lazulite.models.spelling.multimodal import Wrapper
from lazulite.models.spelling.recurrences import (
    kv_heads_by_layer,
    refuse_one_tap,
    taps_in_gguf,
    taps_in_mlx,
)
from lazulite.models.state import BlockState, KVCache, RecurrentState

CONVOLUTION = "conv"


@dataclass(frozen=True)
class LiquidConfig(Sizes):
    """The sizes and options that LFM2 shares with LFM3, named as in config.json."""

    layer_types: tuple[str, ...]
    conv_L_cache: int
    conv_bias: bool
    rms_norm_eps: float
    tie_word_embeddings: bool


@dataclass(frozen=True)
class Lfm2Config(LiquidConfig):
    """Its `intermediate_size` is the adjusted one."""

    rope: Rope

    @classmethod
    def from_settings(cls, config: Settings) -> Self:
        """Read config.json."""
        sizes = Sizes.read(config)
        layers = range(sizes.num_hidden_layers)
        attending = config.get("full_attn_idxs", list(layers))
        if not isinstance(attending, list) or any(type(index) is not int for index in attending):
            raise config.error("full_attn_idxs", "it must be a list of layers' numbers")
        kinds = [FULL if layer in attending else CONVOLUTION for layer in layers]
        may_tie = config.flag("tie_embedding", True)
        return cls(
            **vars(sizes) | {"intermediate_size": _adjusted(config, sizes.intermediate_size)},
            layer_types=layer_types(config, kinds, FULL, CONVOLUTION),
            conv_L_cache=config.integer("conv_L_cache", 3, most=256),
            conv_bias=config.flag("conv_bias", False),
            rope=Rope.from_settings(_rope_settings(config), sizes.head_dim, long=True),
            rms_norm_eps=config.number("norm_eps", 1e-5),
            tie_word_embeddings=config.flag("tie_word_embeddings", True) and may_tie,
        )


def _adjusted(config: Settings, intermediate_size: int) -> int:
    """The width of the feed-forward network. Two thirds make up for its third matrix."""
    width = config.integer("block_ff_dim", intermediate_size, most=2**20)
    multiplier = config.number("block_ffn_dim_multiplier", 1, most=64)
    multiple = config.integer("block_multiple_of", 256, most=2**20)
    if not config.flag("block_auto_adjust_ff_dim", True):
        return width
    width = 2 * width // 3
    # A null turns off the rounding too, which leaving the setting out does not.
    if config.values.get("block_ffn_dim_multiplier", 1) is not None:
        width = int(multiplier * width)
        width += -width % multiple
    if not width:
        raise ValueError(f"{config.origin} implies a feed-forward network of no width.")
    return width


def _rope_settings(config: Settings) -> Settings:
    theta = config.number("theta", 1_000_000)
    settings = config.with_defaults({"rope_theta": theta})
    # transformers 4 would go by the one, and transformers 5 by the other.
    if "theta" in config and Rope.parameters(settings)[2] != theta:
        raise config.error("theta", "rope_theta differs from it. Remove the one that is wrong")
    return settings


class Attention(nn.Module):
    """Causal self-attention, with a norm on each head's queries and keys."""

    def __init__(self, config: Lfm2Config) -> None:
        super().__init__()
        dims, head_dim = config.hidden_size, config.head_dim
        self.head_dim, self.rope = head_dim, config.rope
        self.q_proj = nn.Linear(dims, config.num_attention_heads * head_dim, bias=False)
        self.k_proj = nn.Linear(dims, config.num_key_value_heads * head_dim, bias=False)
        self.v_proj = nn.Linear(dims, config.num_key_value_heads * head_dim, bias=False)
        self.out_proj = nn.Linear(config.num_attention_heads * head_dim, dims, bias=False)
        self.q_layernorm = nn.RMSNorm(head_dim, eps=config.rms_norm_eps)
        self.k_layernorm = nn.RMSNorm(head_dim, eps=config.rms_norm_eps)

    def make_cache(self) -> KVCache:
        return KVCache()

    def __call__(self, x: mx.array, cache: KVCache) -> mx.array:
        queries = split_heads(self.q_proj(x), self.head_dim)  # (batch, heads, length, head_dim)
        keys = split_heads(self.k_proj(x), self.head_dim)
        values = split_heads(self.v_proj(x), self.head_dim)
        queries = self.rope(self.q_layernorm(queries), cache.offset)
        keys = self.rope(self.k_layernorm(keys), cache.offset)
        scale = self.rope.score_scale * self.head_dim**-0.5
        return self.out_proj(join_heads(cache.attend(queries, keys, values, scale=scale)))


class GatedConvolution(nn.Module):
    """A short convolution between two gates, which both depend on the present position."""

    def __init__(self, config: LiquidConfig) -> None:
        super().__init__()
        dims, bias = config.hidden_size, config.conv_bias
        self.in_proj = nn.Linear(dims, 3 * dims, bias=bias)
        self.conv = ShortConvolution(dims, config.conv_L_cache, bias)
        self.out_proj = nn.Linear(dims, dims, bias=bias)

    def make_cache(self) -> RecurrentState:
        return self.conv.make_cache()

    def __call__(self, x: mx.array, cache: RecurrentState) -> mx.array:
        input_gate, output_gate, x = mx.split(self.in_proj(x), 3, axis=-1)
        return self.out_proj(output_gate * self.conv(input_gate * x, cache))


class FeedForward(nn.Module):
    """The usual gated network, under Meta's names."""

    def __init__(self, dims: int, hidden_dims: int) -> None:
        super().__init__()
        self.w1 = nn.Linear(dims, hidden_dims, bias=False)
        self.w3 = nn.Linear(dims, hidden_dims, bias=False)
        self.w2 = nn.Linear(hidden_dims, dims, bias=False)

    def __call__(self, x: mx.array) -> mx.array:
        return self.w2(gated(nn.silu, self.w1(x), self.w3(x), training=self.training))


class Block(nn.Module):
    """The given `attention` or else a convolution, and then the feed-forward network."""

    def __init__(self, config: LiquidConfig, attention: nn.Module | None) -> None:
        super().__init__()
        dims, eps = config.hidden_size, config.rms_norm_eps
        self.operator_norm = LayerInputNorm(dims, eps=eps)
        if attention is None:
            self.conv = GatedConvolution(config)
        else:
            self.self_attn = attention
        self.ffn_norm = LayerInputNorm(dims, eps=eps)
        self.feed_forward = FeedForward(dims, config.intermediate_size)

    @property
    def operator(self) -> nn.Module:
        return self.conv if "conv" in self else self.self_attn

    def make_cache(self) -> BlockState:
        cache: BlockState = self.operator.make_cache()
        return cache

    def __call__(self, x: mx.array, cache: BlockState) -> mx.array:
        mixed: mx.array = self.operator(self.operator_norm(x), cache)
        x = x + mixed
        return x + self.feed_forward(self.ffn_norm(x))


class LiquidInGGUF(GGUFSpelling):
    """A block with no heads of keys is a convolution, whose taps are a matrix."""

    keys: ClassVar = {"conv_L_cache": "shortconv.l_cache"}
    float32 = ("conv.conv.weight",)

    def read_settings(self, keys: Settings, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        config = super().read_settings(keys, tensors)
        config["norm_eps"] = config.pop("rms_norm_eps")
        if isinstance(heads := keys.get("attention.head_count_kv"), list):
            config["layer_types"] = [FULL if count else CONVOLUTION for count in heads]
        return config

    def write_settings(self, model: LanguageModel) -> dict[str, Any]:
        refuse_biases(model, "conv_bias")
        refuse_one_tap(model, "conv_L_cache")
        heads = kv_heads_by_layer(model, CONVOLUTION)
        return super().write_settings(model) | {"attention.head_count_kv": heads}

    def rules(self, model: LanguageModel) -> Sequence[Rule]:
        return [taps_in_gguf()]


class Lfm2InGGUF(LiquidInGGUF):
    """The width of the feed-forward network is the adjusted one."""

    architectures: ClassVar = {"lfm2": "lfm2"}

    def read_settings(self, keys: Settings, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        return super().read_settings(keys, tensors) | {"block_auto_adjust_ff_dim": False}

    def write_settings(self, model: LanguageModel) -> dict[str, Any]:
        require_full_width(model)
        return super().write_settings(model)

    def rope_settings(self, model: LanguageModel) -> Settings:
        return _rope_settings(model.settings)


class Lfm2(Decoder):
    """A language model of LFM2's architecture."""

    model_types = ("lfm2",)
    wrappers = (Wrapper("lfm2_vl", "lfm2"),)
    architecture = "Lfm2ForCausalLM"
    defaults: ClassVar = {
        "vocab_size": 65_536,
        "hidden_size": 2560,
        "intermediate_size": 12_288,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 128_000,
    }
    # Despite its name, it follows the last block.
    norm_name = "embedding_norm"
    # Left by Liquid AI's training code. They restate other settings, or do not change the logits.
    harmless_settings = names("""
        block_dim conv_dim conv_dim_out num_heads block_norm_eps *_init_scale *_use_xavier_init
        block__name_mlp *sequence_parallel_norm_across_tp *ffn_te_autocast *ffn_use_quantized_params
    """)
    neutral_settings: ClassVar = {"block_use_swiglu": True, "use_pos_enc": True}
    stated_settings = ("layer_types", "conv_L_cache", "conv_bias")
    gguf = Lfm2InGGUF()

    config: Lfm2Config

    def __init__(self, settings: Settings) -> None:
        config = Lfm2Config.from_settings(settings)
        attentions = (Attention(config) if kind == FULL else None for kind in config.layer_types)
        super().__init__(config, (Block(config, attention) for attention in attentions))

    def other_spellings(self) -> Sequence[Rule]:
        return [taps_in_mlx()]

    def stored_settings(self) -> dict[str, Any]:
        """With the settings that mlx-lm has no defaults for, and each thing said in one way."""
        config, restated = self.config, ("theta", "tie_embedding", "full_attn_idxs")
        return {
            **{k: v for k, v in super().stored_settings().items() if k not in restated},
            "rope_theta": Rope.parameters(_rope_settings(self.settings))[2],
            "norm_eps": config.rms_norm_eps,
            "block_dim": config.hidden_size,
            "block_ff_dim": config.intermediate_size,
            "block_auto_adjust_ff_dim": False,
            "block_ffn_dim_multiplier": 1.0,
            "block_multiple_of": 256,
        }
