"""GPT-2: learned positions, LayerNorm, and biases everywhere."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import lazulite.core as mx
from lazulite import nn
from lazulite.formats import Settings, Tensor
from lazulite.models.base import LanguageModel
from lazulite.models.decoder import Decoder
from lazulite.models.layers.feed_forward import (
    Activation,
    UngatedFeedForward,
    read_activation,
    require_activation,
)
from lazulite.models.layers.fused_attention import FusedAttention
from lazulite.models.layers.norms import CentredInputNorm
from lazulite.models.layers.sizes import Sizes
from lazulite.models.spelling import Dropped, Renamed, Rule, Tensors
from lazulite.models.spelling.gguf import GGUFSpelling
from lazulite.models.state import KVCache

# GPT-2's name for each size, and its default. transformers takes the usual name too.
_SIZES = {
    "hidden_size": ("n_embd", 768),
    "num_hidden_layers": ("n_layer", 12),
    "num_attention_heads": ("n_head", 12),
    "max_position_embeddings": ("n_positions", 1024),
}


@dataclass(frozen=True)
class GPT2Config(Sizes):
    """A model's sizes under their usual names, and its options under those of config.json."""

    max_position_embeddings: int
    layer_norm_epsilon: float
    activation: Activation
    scale_attn_weights: bool
    scale_attn_by_inverse_layer_idx: bool
    tie_word_embeddings: bool

    @classmethod
    def from_settings(cls, config: Settings) -> Self:
        """Read config.json."""

        def size(usual: str, most: int) -> int:
            name, default = _SIZES[usual]
            return config.integer(usual, config.integer(name, default, most=most), most=most)

        dims, heads = size("hidden_size", 2**16), size("num_attention_heads", 2**16)
        if dims % heads:
            raise config.error("n_head", f"it must divide the width, {dims}")
        return cls(
            vocab_size=config.integer("vocab_size", most=2**22),
            hidden_size=dims,
            intermediate_size=config.integer("n_inner", 4 * dims, most=2**20),
            num_hidden_layers=size("num_hidden_layers", 1024),
            num_attention_heads=heads,
            num_key_value_heads=heads,
            head_dim=dims // heads,
            max_position_embeddings=size("max_position_embeddings", 2**22),
            layer_norm_epsilon=config.number("layer_norm_epsilon"),
            activation=read_activation(config, "activation_function", "gelu_new"),
            scale_attn_weights=config.flag("scale_attn_weights", True),
            scale_attn_by_inverse_layer_idx=config.flag("scale_attn_by_inverse_layer_idx", False),
            tie_word_embeddings=config.flag("tie_word_embeddings", True),
        )


class Positions(nn.Module):
    """Adds a row for each position. It is no `nn.Embedding`, so it is never quantized."""

    def __init__(self, count: int, dims: int) -> None:
        super().__init__()
        self.weight = 0.02 * mx.random.normal((count, dims))

    def __call__(self, x: mx.array, offset: int | mx.array) -> mx.array:
        length, count = x.shape[1], self.weight.shape[0]
        if isinstance(offset, mx.array):
            return x + self.weight[offset[..., None] + mx.arange(length)]
        if offset + length > count:
            raise ValueError(f"The model has {count:,} positions, and got {offset + length:,}.")
        return x + self.weight[offset : offset + length]


class Block(nn.Module):
    """Attention and then the feed-forward network, each after a LayerNorm.

    The first block adds the positions, since only a block's cache tells where a sequence stands.
    """

    def __init__(self, config: GPT2Config, index: int) -> None:
        super().__init__()
        dims, eps = config.hidden_size, config.layer_norm_epsilon
        scale = config.head_dim**-0.5 if config.scale_attn_weights else 1.0
        if config.scale_attn_by_inverse_layer_idx:
            scale /= index + 1
        if index == 0:
            self.wpe = Positions(config.max_position_embeddings, dims)
        self.ln_1 = CentredInputNorm(dims, eps)
        self.attn = FusedAttention(config, None, ("c_attn", "c_proj"), scale=scale, bias=True)
        self.ln_2 = CentredInputNorm(dims, eps)
        self.mlp = UngatedFeedForward(
            dims, config.intermediate_size, config.activation, ("c_fc", "c_proj")
        )

    def make_cache(self) -> KVCache:
        return self.attn.make_cache()

    def __call__(self, x: mx.array, cache: KVCache) -> mx.array:
        if "wpe" in self:
            x = self.wpe(x, cache.offset)
        x = x + self.attn(self.ln_1(x), cache)
        return x + self.mlp(self.ln_2(x))


class AsPublished(Renamed):
    """Published files begin their names with "transformer" or nothing, and transpose the matrices.

    A name that begins with "model" is mlx-lm's and ours. Quantized matrices are written so.
    """

    def __init__(self) -> None:
        super().__init__("transformer", "model")

    def read(self, tensors: Tensors) -> Tensors:
        for name, tensor in tensors:
            if not name.startswith(("model.", "lm_head")):
                name, tensor = f"model.{name.removeprefix('transformer.')}", _turned(name, tensor)
            yield name, tensor

    def write(self, tensors: Tensors) -> Tensors:
        for name, tensor in tensors:
            if isinstance(tensor, mx.array):
                name, tensor = name.removeprefix("model."), _turned(name, tensor)
            yield name, tensor


def _turned(name: str, tensor: Tensor) -> Tensor:
    is_matrix = name.endswith(("c_attn.weight", "c_proj.weight", "c_fc.weight"))
    return mx.contiguous(tensor.T) if is_matrix and isinstance(tensor, mx.array) else tensor


class GPT2InGGUF(GGUFSpelling):
    """No key says which activation it has, or how scores are scaled."""

    architectures: ClassVar = {"gpt2": "gpt2"}
    names: ClassVar = {
        "model.wte": "token_embd",
        "model.ln_f": "output_norm",
        "lm_head": "output",
        "model.h.{}.wpe": "position_embd",
        "model.h.{}.ln_1": "blk.{}.attn_norm",
        "model.h.{}.attn.c_attn": "blk.{}.attn_qkv",
        "model.h.{}.attn.c_proj": "blk.{}.attn_output",
        "model.h.{}.ln_2": "blk.{}.ffn_norm",
        "model.h.{}.mlp.c_fc": "blk.{}.ffn_up",
        "model.h.{}.mlp.c_proj": "blk.{}.ffn_down",
    }
    float32 = ("wpe.weight",)
    epsilon = ("layer_norm_epsilon", "attention.layer_norm_epsilon")

    def read_settings(self, keys: Settings, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        usual = super().read_settings(keys, tensors)
        same = ("model_type", "vocab_size", "layer_norm_epsilon", "tie_word_embeddings")
        # llama.cpp's converter states four times the width, whatever the matrices have.
        bias = tensors.get("blk.0.ffn_up.bias")
        return {
            **{name: usual[name] for name in same},
            **{own: usual[name] for name, (own, _) in _SIZES.items()},
            "n_inner": usual["intermediate_size"] if bias is None else bias.size,
        }

    def write_settings(self, model: LanguageModel) -> dict[str, Any]:
        config, settings = model.config, model.settings
        require_activation(settings, "gelu_new", "activation_function")
        if not config.scale_attn_weights:
            raise settings.error("scale_attn_weights", "llama.cpp always scales the scores")
        if config.scale_attn_by_inverse_layer_idx:
            name = "scale_attn_by_inverse_layer_idx"
            raise settings.error(name, "llama.cpp scales all layers' scores alike")
        keys = super().write_settings(model)
        return {key: value for key, value in keys.items() if not key.startswith("rope.")}


class GPT2(Decoder):
    """A language model of GPT-2's architecture. Its parameters bear mlx-lm's names."""

    model_types = ("gpt2",)
    architecture = "GPT2LMHeadModel"
    defaults: ClassVar = {"vocab_size": 50_257, "layer_norm_epsilon": 1e-5}
    embedding_name, layers_name, norm_name = "wte", "h", "ln_f"
    # Scores are float32 in any case, and the summary is a head for classifying.
    harmless_settings = ("n_ctx", "reorder_and_upcast_attn", "summary_*", "predict_special_tokens")
    neutral_settings: ClassVar = {"n_special": 0}
    tied_weights = ("lm_head", "model.wte")
    tied_aliases: ClassVar = {"wte": "model.wte", "transformer.wte": "model.wte"}
    gguf = GPT2InGGUF()

    config: GPT2Config

    def __init__(self, settings: Settings) -> None:
        config = GPT2Config.from_settings(settings)
        blocks = (Block(config, index) for index in range(config.num_hidden_layers))
        super().__init__(
            config, blocks, nn.LayerNorm(config.hidden_size, config.layer_norm_epsilon)
        )

    @property
    def context_length(self) -> int:
        """The most tokens that a sequence may have."""
        return self.config.max_position_embeddings

    def spelling(self) -> Sequence[Rule]:
        # Older files hold the causal mask.
        masks = Dropped("attn.bias", "attn.masked_bias")
        return [masks, AsPublished(), Renamed("model.wpe", "model.h.0.wpe")]

    def stored_settings(self) -> dict[str, Any]:
        """With the sizes under its own names, and the `n_ctx` that other programs still want."""
        stored = {"architectures": [self.architecture], **LanguageModel.stored_settings(self)}
        sizes = {own: getattr(self.config, name) for name, (own, _) in _SIZES.items()}
        return stored | sizes | {"n_ctx": self.context_length}
