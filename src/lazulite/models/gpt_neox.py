"""GPT-NeoX and Pythia. A block's two layers usually work side by side, on the same input."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import lazulite.core as mx
from lazulite import nn
from lazulite.formats import Settings, Tensor
from lazulite.models.base import LanguageModel
from lazulite.models.decoder import Decoder
from lazulite.models.layers.feed_forward import Activation, UngatedFeedForward, read_activation
from lazulite.models.layers.fused_attention import FusedAttention
from lazulite.models.layers.norms import CentredInputNorm
from lazulite.models.layers.rope import Rope
from lazulite.models.layers.sizes import Sizes
from lazulite.models.spelling import Dropped, Permuted, Renamed, Rule, Tensors
from lazulite.models.spelling.gguf import GGUFSpelling
from lazulite.models.state import KVCache

# For each of RoPE's settings, the older name and its default.
_ROTARY = {"rope_theta": ("rotary_emb_base", 10_000), "partial_rotary_factor": ("rotary_pct", 0.25)}


@dataclass(frozen=True)
class GPTNeoXConfig(Sizes):
    """A model's sizes and options, named as in config.json."""

    rope: Rope
    layer_norm_eps: float
    activation: Activation
    attention_bias: bool
    use_parallel_residual: bool
    tie_word_embeddings: bool

    @classmethod
    def from_settings(cls, config: Settings) -> Self:
        """Read config.json."""
        sizes = Sizes.read(config)
        if sizes.num_key_value_heads != sizes.num_attention_heads:
            raise config.error("num_key_value_heads", "each of GPT-NeoX's heads has its own keys")
        return cls(
            **vars(sizes),
            rope=Rope.from_settings(config, sizes.head_dim, partial=True, long=True),
            layer_norm_eps=config.number("layer_norm_eps"),
            activation=read_activation(config, default="gelu"),
            attention_bias=config.flag("attention_bias", True),
            use_parallel_residual=config.flag("use_parallel_residual", True),
            tie_word_embeddings=config.flag("tie_word_embeddings", False),
        )


class Attention(FusedAttention):
    """Each head's query, key and value lie side by side."""

    def split(self, heads: mx.array) -> list[mx.array]:
        return [heads[:, part::3] for part in range(3)]


class Block(nn.Module):
    """Attention and the feed-forward network, each after a LayerNorm."""

    def __init__(self, config: GPTNeoXConfig) -> None:
        super().__init__()
        dims, eps = config.hidden_size, config.layer_norm_eps
        self.is_parallel = config.use_parallel_residual
        self.input_layernorm = CentredInputNorm(dims, eps)
        self.attention = Attention(
            config, config.rope, ("query_key_value", "dense"), bias=config.attention_bias
        )
        self.post_attention_layernorm = CentredInputNorm(dims, eps)
        self.mlp = UngatedFeedForward(
            dims, config.intermediate_size, config.activation, ("dense_h_to_4h", "dense_4h_to_h")
        )

    def make_cache(self) -> KVCache:
        return self.attention.make_cache()

    def __call__(self, x: mx.array, cache: KVCache) -> mx.array:
        attended = x + self.attention(self.input_layernorm(x), cache)
        source = x if self.is_parallel else attended
        return attended + self.mlp(self.post_attention_layernorm(source))


class DenseRenamed(Renamed):
    """Leaves a quantized matrix under the model's name, which is the one that mlx-lm wants."""

    def write(self, tensors: Tensors) -> Tensors:
        for named in tensors:
            yield from super().write([named]) if isinstance(named[1], mx.array) else [named]


class GPTNeoXInGGUF(GGUFSpelling):
    """llama.cpp approximates GELU in any model. A file that states no form has the exact one."""

    architectures: ClassVar = {"gptneox": "gpt_neox"}
    names: ClassVar = {
        "model.embed_in": "token_embd",
        "model.final_layer_norm": "output_norm",
        "lm_head": "output",
        "model.h.{}.input_layernorm": "blk.{}.attn_norm",
        "model.h.{}.attention.query_key_value": "blk.{}.attn_qkv",
        "model.h.{}.attention.dense": "blk.{}.attn_output",
        "model.h.{}.post_attention_layernorm": "blk.{}.ffn_norm",
        "model.h.{}.mlp.dense_h_to_4h": "blk.{}.ffn_up",
        "model.h.{}.mlp.dense_4h_to_h": "blk.{}.ffn_down",
    }
    epsilon = ("layer_norm_eps", "attention.layer_norm_epsilon")
    needs_output = partial_rope = True

    def read_settings(self, keys: Settings, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        return {
            "partial_rotary_factor": 1.0,
            **super().read_settings(keys, tensors),
            "hidden_act": keys.text("hidden_activation", "gelu"),
            "attention_bias": "blk.0.attn_qkv.bias" in tensors,
            "use_parallel_residual": keys.flag("use_parallel_residual", True),
        }

    def write_settings(self, model: LanguageModel) -> dict[str, Any]:
        config, settings = model.config, model.settings
        if config.activation not in (nn.gelu, nn.gelu_approx):
            raise settings.error("hidden_act", "llama.cpp would use gelu")
        if not config.attention_bias:
            raise settings.error("attention_bias", "llama.cpp needs those biases")
        return super().write_settings(model) | {
            "hidden_activation": "gelu" if config.activation is nn.gelu else "gelu_pytorch_tanh",
            "use_parallel_residual": config.use_parallel_residual,
        }

    def rules(self, model: LanguageModel) -> Sequence[Rule]:
        """The file has the queries of all heads, then their keys, then their values."""
        order = mx.arange(3 * model.config.num_attention_heads).reshape(3, -1).T.flatten()
        return [Permuted({f"query_key_value.{kind}": order for kind in ("weight", "bias")}, {})]


class GPTNeoX(Decoder):
    """A language model of GPT-NeoX's architecture. Its blocks bear mlx-lm's names."""

    model_types = ("gpt_neox",)
    architecture = "GPTNeoXForCausalLM"
    defaults: ClassVar = {
        "vocab_size": 50_432,
        "hidden_size": 6144,
        "intermediate_size": 24_576,
        "num_hidden_layers": 44,
        "num_attention_heads": 64,
        "max_position_embeddings": 2048,
        "layer_norm_eps": 1e-5,
    }
    embedding_name, layers_name, norm_name = "embed_in", "h", "final_layer_norm"
    harmless_settings = ("rotary_emb_base", "rotary_pct", "custom_pipelines")
    tied_weights = ("lm_head", "model.embed_in")
    tied_aliases: ClassVar = {
        "embed_out": "lm_head",
        "model.embed_out": "lm_head",
        "gpt_neox.embed_in": "model.embed_in",
    }
    gguf = GPTNeoXInGGUF()

    config: GPTNeoXConfig

    def __init__(self, settings: Settings) -> None:
        config = GPTNeoXConfig.from_settings(settings)
        blocks = (Block(config) for _ in range(config.num_hidden_layers))
        super().__init__(config, blocks, nn.LayerNorm(config.hidden_size, config.layer_norm_eps))

    @classmethod
    def build(cls, settings: Settings) -> Self:
        """As in transformers, the older names win over the usual ones at the top level."""
        values = dict(settings.values)
        for usual, (older, default) in _ROTARY.items():
            most = 1 if older == "rotary_pct" else 1e15
            values[usual] = settings.number(older, settings.number(usual, default), most=most)
        return super().build(Settings(settings.origin, values))

    def spelling(self) -> Sequence[Rule]:
        return [
            # Older files hold the causal mask.
            Dropped("attention.bias", "attention.masked_bias"),
            DenseRenamed("gpt_neox", "model"),
            DenseRenamed("model.layers", "model.h"),
            DenseRenamed("embed_out", "model.embed_out"),
            Renamed("model.embed_out", "lm_head"),
        ]

    def other_spellings(self) -> Sequence[Rule]:
        return [Renamed("model.embed_out", "lm_head")]

    def stored_settings(self) -> dict[str, Any]:
        stored = super().stored_settings()
        return stored | {older: stored[usual] for usual, (older, _) in _ROTARY.items()}
