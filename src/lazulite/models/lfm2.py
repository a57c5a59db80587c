"""Liquid AI's LFM2. Most layers have a short convolution, and keep only its last inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import lazulite.core as mx
from lazulite import nn
from lazulite.formats import Settings, Tensor
from lazulite.formats.settings import names
from lazulite.models.base import LanguageModel
from lazulite.models.gguf_spelling import GGUFSpelling
from lazulite.models.layers.attention import join_heads, split_heads
from lazulite.models.layers.convolution import ShortConvolution
from lazulite.models.layers.feed_forward import gated
from lazulite.models.layers.norms import LayerInputNorm, widened
from lazulite.models.layers.rope import Rope, with_plain_rope
from lazulite.models.layers.sizes import Sizes, layer_types
from lazulite.models.spelling import Changed, Rule
from lazulite.models.state import KVCache, RecurrentState

_ATTENTION, _CONVOLUTION = "full_attention", "conv"
# Those of transformers.
_DEFAULTS = {
    "vocab_size": 65_536,
    "hidden_size": 2560,
    "intermediate_size": 12_288,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}


@dataclass(frozen=True)
class Lfm2Config(Sizes):
    """A model's sizes and options, named as in config.json. `intermediate_size` is adjusted."""

    layer_types: tuple[str, ...]
    conv_L_cache: int
    conv_bias: bool
    rope: Rope
    rms_norm_eps: float
    tie_word_embeddings: bool

    @classmethod
    def from_settings(cls, config: Settings) -> Self:
        """Read config.json."""
        sizes = Sizes.read(config.with_defaults(_DEFAULTS))
        layers = range(sizes.num_hidden_layers)
        attending = config.get("full_attn_idxs", list(layers))
        if not isinstance(attending, list) or any(type(index) is not int for index in attending):
            raise config.error("full_attn_idxs", "it must be a list of layers' numbers")
        kinds = [_ATTENTION if layer in attending else _CONVOLUTION for layer in layers]
        may_tie = config.flag("tie_embedding", True)
        return cls(
            **vars(sizes) | {"intermediate_size": _adjusted(config, sizes.intermediate_size)},
            layer_types=layer_types(config, kinds, _ATTENTION, _CONVOLUTION),
            conv_L_cache=config.integer("conv_L_cache", 3, most=256),
            conv_bias=config.flag("conv_bias", False),
            rope=Rope.from_settings(_rope_settings(config), sizes.head_dim),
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
    settings = config.with_defaults({"rope_theta": theta, "max_position_embeddings": 128_000})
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

    def __init__(self, config: Lfm2Config) -> None:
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
    """Attention or a convolution, and then the feed-forward network."""

    def __init__(self, config: Lfm2Config, kind: str) -> None:
        super().__init__()
        dims, eps = config.hidden_size, config.rms_norm_eps
        self.operator_norm = LayerInputNorm(dims, eps=eps)
        if kind == _ATTENTION:
            self.self_attn = Attention(config)
        else:
            self.conv = GatedConvolution(config)
        self.ffn_norm = LayerInputNorm(dims, eps=eps)
        self.feed_forward = FeedForward(dims, config.intermediate_size)

    def make_cache(self) -> KVCache | RecurrentState:
        return self.conv.make_cache() if "conv" in self else KVCache()

    def __call__(self, x: mx.array, cache: KVCache | RecurrentState) -> mx.array:
        if isinstance(cache, KVCache):
            x = x + self.self_attn(self.operator_norm(x), cache)
        else:
            x = x + self.conv(self.operator_norm(x), cache)
        return x + self.feed_forward(self.ffn_norm(x))


class Decoder(nn.Module):
    """All but the output matrix, under the names that checkpoints give them."""

    def __init__(self, config: Lfm2Config) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = [Block(config, kind) for kind in config.layer_types]
        # Despite its name, it follows the last block.
        self.embedding_norm = nn.RMSNorm(config.hidden_size, eps=config.rms_norm_eps)


class Lfm2InGGUF(GGUFSpelling):
    """A block with no heads of keys is a convolution, whose taps are a matrix."""

    architectures: ClassVar = {"lfm2": "lfm2"}
    keys: ClassVar = {"conv_L_cache": "shortconv.l_cache"}
    float32 = ("conv.conv.weight",)

    def read_settings(self, keys: Settings, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        config = super().read_settings(keys, tensors)
        config["norm_eps"] = config.pop("rms_norm_eps")
        if isinstance(heads := keys.get("attention.head_count_kv"), list):
            config["layer_types"] = [_ATTENTION if count else _CONVOLUTION for count in heads]
        return config | {"block_auto_adjust_ff_dim": False}

    def write_settings(self, model: LanguageModel) -> dict[str, Any]:
        config, settings = model.config, model.settings
        if config.conv_bias:
            raise settings.error("conv_bias", "llama.cpp's LFM2 has no such biases")
        if config.conv_L_cache == 1:
            raise settings.error("conv_L_cache", "llama.cpp needs 2 or more")
        if config.num_attention_heads * config.head_dim != config.hidden_size:
            raise settings.error("head_dim", "llama.cpp needs the heads to add up to hidden_size")
        if len(set(config.layer_types)) == 1:
            raise ValueError(
                f"llama.cpp's LFM2 needs layers of both kinds, but all those of {settings.origin} "
                f"are {config.layer_types[0]}. Convert to a folder instead."
            )
        heads = [config.num_key_value_heads * (kind == _ATTENTION) for kind in config.layer_types]
        return super().write_settings(model) | {"attention.head_count_kv": heads}

    def rope_settings(self, model: LanguageModel) -> Settings:
        return _rope_settings(model.settings)

    def rules(self, model: LanguageModel) -> Sequence[Rule]:
        return [Changed("conv.conv.weight", lambda taps: taps[:, None], lambda taps: taps[:, 0])]


class Lfm2(LanguageModel):
    """A language model of LFM2's architecture."""

    model_types = ("lfm2",)
    # Left by Liquid AI's training code. They restate other settings, or do not change the logits.
    harmless_settings = names("""
        block_dim conv_dim conv_dim_out num_heads block_norm_eps *_init_scale *_use_xavier_init
        block__name_mlp *sequence_parallel_norm_across_tp *ffn_te_autocast *ffn_use_quantized_params
    """)
    neutral_settings: ClassVar = {"block_use_swiglu": True, "use_pos_enc": True}
    tied_weights = ("lm_head", "model.embed_tokens")
    gguf = Lfm2InGGUF()

    config: Lfm2Config

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.config = config = Lfm2Config.from_settings(settings)
        self.model = Decoder(config)
        if not config.tie_word_embeddings:
            self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)

    def embed(self, tokens: mx.array) -> mx.array:
        return widened(self.model.embed_tokens(tokens))

    @property
    def blocks(self) -> list[Block]:
        return self.model.layers

    def head(self, x: mx.array) -> mx.array:
        output = self.lm_head if "lm_head" in self else self.model.embed_tokens.as_linear
        return output(self.model.embedding_norm(x))

    @property
    def context_length(self) -> int:
        """The most tokens that a sequence may have."""
        return self.config.rope.context_length

    def other_spellings(self) -> Sequence[Rule]:
        """mlx-lm has the taps as (dims, width, 1)."""

        def upright(taps: mx.array) -> mx.array:
            return taps.swapaxes(1, 2) if taps.shape[2:] == (1,) else taps

        return [Changed("conv.conv.weight", upright, upright)]

    def stored_settings(self) -> dict[str, Any]:
        """With the settings that mlx-lm has no defaults for, and each thing said in one way."""
        config = self.config
        stored = Settings(self.settings.origin, super().stored_settings())
        values = with_plain_rope(_rope_settings(stored))
        for name in ("theta", "tie_embedding", "full_attn_idxs"):
            values.pop(name, None)
        return {
            "architectures": ["Lfm2ForCausalLM"],
            **values,
            **{name: getattr(config, name) for name in (*_DEFAULTS, "conv_L_cache", "conv_bias")},
            "layer_types": list(config.layer_types),
            "norm_eps": config.rms_norm_eps,
            "block_dim": config.hidden_size,
            "block_ff_dim": config.intermediate_size,
            "block_auto_adjust_ff_dim": False,
            "block_ffn_dim_multiplier": 1.0,
            "block_multiple_of": 256,
        }
