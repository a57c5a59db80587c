"""OLMo 3. Its norms follow the layers, and most layers see a sliding window."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import lazulite.core as mx
from lazulite import nn
from lazulite.formats import Settings, Tensor
from lazulite.models.base import LanguageModel
from lazulite.models.decoder import Decoder, DecoderConfig
from lazulite.models.layers.attention import join_heads, split_heads
from lazulite.models.layers.feed_forward import require_activation
from lazulite.models.layers.norms import widened
from lazulite.models.layers.rope import Rope, ropes_of, settings_by_kind, with_plain_rope
from lazulite.models.layers.sizes import FULL, SLIDING, layer_types, periodic
from lazulite.models.spelling.gguf import (
    DECODER_NAMES,
    GGUFSpelling,
    refuse_biases,
    require_full_width,
)
from lazulite.models.spelling.gguf_windows import (
    WINDOW_KEY,
    read_kinds,
    read_window,
    sliding_pattern,
)
from lazulite.models.state import KVCache

_USUAL_PERIOD = 4


@dataclass(frozen=True)
class Olmo3Config(DecoderConfig):
    """A model's sizes and options, named as in config.json."""

    layer_types: tuple[str, ...]
    ropes: Mapping[str, Rope]
    sliding_window: int

    @classmethod
    def from_settings(cls, config: Settings) -> Self:
        """Read config.json."""
        usual = DecoderConfig.read(config)
        implied = periodic(_USUAL_PERIOD, usual.num_hidden_layers)
        return cls(
            **vars(usual),
            layer_types=layer_types(config, implied, FULL, SLIDING),
            ropes=ropes_of(_rope_settings(config), usual.head_dim),
            sliding_window=config.integer("sliding_window"),
        )


def _rope_settings(config: Settings) -> dict[str, Settings]:
    theta = {"rope_theta": config.number("rope_theta")}
    return settings_by_kind(config, {FULL: theta, SLIDING: theta})


class AcrossHeads(nn.RMSNorm):
    """One norm over all the heads of (batch, heads, length, head_dim)."""

    def __call__(self, x: mx.array) -> mx.array:
        return split_heads(super().__call__(join_heads(x)), x.shape[-1])


class Block(nn.Module):
    """Attention and then the feed-forward network, each normalized before it is added."""

    def __init__(self, config: Olmo3Config, kind: str) -> None:
        super().__init__()
        dims, head_dim, eps = config.hidden_size, config.head_dim, config.rms_norm_eps
        window = config.sliding_window if kind == SLIDING else 0
        self.self_attn = config.attention(config.ropes[kind], window=window)
        self.self_attn.q_norm = AcrossHeads(config.num_attention_heads * head_dim, eps)
        self.self_attn.k_norm = AcrossHeads(config.num_key_value_heads * head_dim, eps)
        self.post_attention_layernorm = nn.RMSNorm(dims, eps)
        self.mlp = config.feed_forward()
        self.post_feedforward_layernorm = nn.RMSNorm(dims, eps)

    def make_cache(self) -> KVCache:
        return self.self_attn.make_cache()

    def __call__(self, x: mx.array, cache: KVCache) -> mx.array:
        dtype = self.post_attention_layernorm.weight.dtype
        x = x + self.post_attention_layernorm(widened(self.self_attn(x.astype(dtype), cache)))
        return x + self.post_feedforward_layernorm(widened(self.mlp(x.astype(dtype))))


class Olmo3InGGUF(GGUFSpelling):
    """The architecture is that of OLMo 2, which is OLMo 3 without windows."""

    architectures: ClassVar = {"olmo2": "olmo3"}
    names: ClassVar = DECODER_NAMES | {
        "model.layers.{}.post_attention_layernorm": "blk.{}.post_attention_norm",
        "model.layers.{}.post_feedforward_layernorm": "blk.{}.post_ffw_norm",
    }
    needs_output = True

    def read_settings(self, keys: Settings, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        config = super().read_settings(keys, tensors)
        kinds = read_kinds(keys, _USUAL_PERIOD)
        local = {"rope_theta": keys.number("rope.freq_base_swa", config["rope_theta"])}
        if not (window := read_window(keys)):
            return config | {"layer_types": [FULL] * len(kinds)}
        return config | window | {"layer_types": kinds, "rope_parameters": {SLIDING: local}}

    def write_settings(self, model: LanguageModel) -> dict[str, Any]:
        config, settings = model.config, model.settings
        require_activation(settings, "silu")
        require_full_width(model)
        refuse_biases(model, "attention_bias", "mlp_bias")
        keys = super().write_settings(model)
        if SLIDING not in config.layer_types:
            return keys
        _, scaling, theta = Rope.parameters(_rope_settings(settings)[SLIDING])
        if scaling != "default" or theta != keys["rope.freq_base"]:
            raise settings.error(
                "rope_parameters", "llama.cpp gives the sliding layers the others' theta, unscaled"
            )
        return keys | {WINDOW_KEY: config.sliding_window} | sliding_pattern(model)

    def rope_settings(self, model: LanguageModel) -> Settings:
        return _rope_settings(model.settings)[FULL]


class Olmo3(Decoder):
    """A language model of OLMo 3's architecture."""

    model_types = ("olmo3",)
    architecture = "Olmo3ForCausalLM"
    defaults: ClassVar = {
        "vocab_size": 50_304,
        "hidden_size": 4096,
        "intermediate_size": 11_008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 2048,
        "rope_theta": 5e5,
        "rms_norm_eps": 1e-5,
        "sliding_window": 4096,
    }
    gguf = Olmo3InGGUF()

    config: Olmo3Config

    def __init__(self, settings: Settings) -> None:
        config = Olmo3Config.from_settings(settings)
        super().__init__(config, (Block(config, kind) for kind in config.layer_types))

    def stored_settings(self) -> dict[str, Any]:
        """RoPE in both spellings: mlx-lm reads one, and transformers 5 misreads a lone theta."""
        by_kind = _rope_settings(self.settings)
        parameters = {kind: rope.get("rope_parameters") for kind, rope in by_kind.items()}
        plain = with_plain_rope(by_kind[FULL])
        return super().stored_settings() | plain | {"rope_parameters": parameters}
