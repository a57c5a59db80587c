"""Gemma 4's text models.

Beside the sum over the layers, a block is handed an input of its own for each token, and the last
blocks attend to the keys and values of earlier ones. Both travel from block to block in a `Stream`.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

import lazulite.core as mx
from lazulite import nn
from lazulite.formats import Settings
from lazulite.models.base import Paths
from lazulite.models.gemma import Gemma
from lazulite.models.gemma4_config import Gemma4Config, rope_settings
from lazulite.models.gemma4_gguf import Gemma4InGGUF
from lazulite.models.layers.attention import join_heads, split_heads
from lazulite.models.layers.experts import Experts, Router, top_experts
from lazulite.models.layers.feed_forward import FeedForward, gated
from lazulite.models.layers.norms import LayerInputNorm, widened
from lazulite.models.layers.sizes import FULL, SLIDING
from lazulite.models.spelling import Dropped, Rule
from lazulite.models.spelling.experts import each_expert, fused_experts
from lazulite.models.spelling.multimodal import Wrapper
from lazulite.models.state import KVCache, RingCache, SharedCache

_EXPERTS = "experts.switch_glu"


class Stream(NamedTuple):
    """What one block hands to the next.

    Attributes:
        x: The sum over the layers so far, (batch, length, dims).
        inputs: Those of the blocks that are still to come, each (batch, length, input_dims).
        shared: The keys and values that later blocks attend to, by the kind of layer.
    """

    x: mx.array
    inputs: tuple[mx.array, ...]
    shared: dict[str, tuple[mx.array, mx.array]]


class Attention(nn.Module):
    """Queries, keys and values are all normalized, and the scores are not scaled down."""

    def __init__(self, config: Gemma4Config, layer: int) -> None:
        super().__init__()
        kind, dims = config.layer_types[layer], config.hidden_size
        self.window = config.window_of(kind)
        head_dim, kv_heads = config.heads[kind]
        self.head_dim, self.rope, self.eps = head_dim, config.ropes[kind], config.rms_norm_eps
        linear = partial(nn.Linear, bias=config.attention_bias)
        self.q_proj = linear(dims, config.num_attention_heads * head_dim)
        self.q_norm = nn.RMSNorm(head_dim, self.eps)
        if layer not in config.sources:
            self.k_proj = linear(dims, kv_heads * head_dim)
            self.k_norm = nn.RMSNorm(head_dim, self.eps)
            if kind == SLIDING or not config.attention_k_eq_v:
                self.v_proj = linear(dims, kv_heads * head_dim)
        self.o_proj = linear(config.num_attention_heads * head_dim, dims)

    def keys_and_values(self, x: mx.array, offset: int | mx.array) -> tuple[mx.array, mx.array]:
        """Each of shape (batch, heads, length, head_dim)."""
        keys = split_heads(self.k_proj(x), self.head_dim)
        values = split_heads(self.v_proj(x), self.head_dim) if "v_proj" in self else keys
        return self.rope(self.k_norm(keys), offset), mx.fast.rms_norm(values, None, self.eps)

    def __call__(self, x: mx.array, keys: mx.array, values: mx.array, cache: KVCache) -> mx.array:
        queries = self.rope(self.q_norm(split_heads(self.q_proj(x), self.head_dim)), cache.offset)
        attended = cache.attend(
            queries, keys, values, scale=self.rope.score_scale, window=self.window
        )
        return self.o_proj(join_heads(attended))


class ScaledRouter(nn.Module):
    """The experts that score highest, weighted by the softmax of their scores and by a factor."""

    def __init__(self, config: Gemma4Config) -> None:
        super().__init__()
        self.count, self.eps = config.top_k_experts, config.rms_norm_eps
        self.proj = Router(config.hidden_size, config.num_experts)
        self.scale = mx.ones((config.hidden_size,))
        self.per_expert_scale = mx.ones((config.num_experts,))

    def __call__(self, x: mx.array) -> tuple[mx.array, mx.array]:
        x = mx.fast.rms_norm(x, self.scale, self.eps) * x.shape[-1] ** -0.5
        chosen, scores = top_experts(self.proj(x), self.count)  # (batch, length, k)
        return chosen, mx.softmax(scores, axis=-1) * self.per_expert_scale[chosen]


class OutputNorm(nn.RMSNorm):
    """Hands a layer's output to the sum over the layers, in the type of that sum."""

    def __call__(self, x: mx.array) -> mx.array:
        return super().__call__(widened(x))


class Block(nn.Module):
    """Attention, the feed-forward network beside any experts, and then the block's own input."""

    def __init__(self, config: Gemma4Config, layer: int) -> None:
        super().__init__()
        dims, self.activation = config.hidden_size, config.activation
        self.kind = config.layer_types[layer]
        self.is_source = layer in config.sources.values()
        self.is_last = layer == config.num_hidden_layers - 1
        before = partial(LayerInputNorm, dims, config.rms_norm_eps)
        after = partial(OutputNorm, dims, config.rms_norm_eps)

        self.input_layernorm, self.post_attention_layernorm = before(), after()
        self.self_attn = Attention(config, layer)
        self.pre_feedforward_layernorm, self.post_feedforward_layernorm = before(), after()
        self.mlp = FeedForward(dims, config.width_of(layer), activation=self.activation)
        if config.num_experts:
            self.router, self.experts = ScaledRouter(config), nn.Module()
            self.experts.switch_glu = Experts(
                config.num_experts, dims, config.moe_intermediate_size, activation=self.activation
            )
            self.pre_feedforward_layernorm_2 = before()
            self.post_feedforward_layernorm_1, self.post_feedforward_layernorm_2 = after(), after()
        if input_dims := config.hidden_size_per_layer_input:
            self.per_layer_input_gate = nn.Linear(dims, input_dims, bias=False)
            self.per_layer_projection = nn.Linear(input_dims, dims, bias=False)
            self.post_per_layer_input_norm = after()
        self.layer_scalar = mx.ones((1,))
        self.freeze(recurse=False, keys="layer_scalar")

    def _statistics(self) -> tuple[str, ...]:
        return ("layer_scalar",)

    def make_cache(self) -> KVCache:
        window = self.self_attn.window
        return RingCache(window) if window else KVCache()

    def __call__(self, stream: Stream, cache: KVCache) -> Stream | mx.array:
        x, inputs, shared = stream
        normed = self.input_layernorm(x)
        if "k_proj" in self.self_attn:
            keys, values = self.self_attn.keys_and_values(normed, cache.offset)
        else:
            keys, values = shared[self.kind]
        if self.is_source:
            shared = shared | {self.kind: (keys, values)}
        x = x + self.post_attention_layernorm(self.self_attn(normed, keys, values, cache))
        x = x + self.post_feedforward_layernorm(self._feed_forward(x))
        if inputs:
            gate = self.per_layer_input_gate(x.astype(normed.dtype))
            own = gated(self.activation, gate, inputs[0], training=self.training)
            x = x + self.post_per_layer_input_norm(self.per_layer_projection(own))
        x = x * self.layer_scalar
        return x if self.is_last else Stream(x, inputs[1:], shared)

    def _feed_forward(self, x: mx.array) -> mx.array:
        y = self.mlp(self.pre_feedforward_layernorm(x))
        if "router" not in self:
            return y
        routed = self.experts.switch_glu(self.pre_feedforward_layernorm_2(x), *self.router(x))
        return self.post_feedforward_layernorm_1(y) + self.post_feedforward_layernorm_2(routed)


class Gemma4(Gemma):
    """A language model of Gemma 4's architecture."""

    model_types = ("gemma4_text",)
    architecture = "Gemma4ForCausalLM"
    defaults: ClassVar = {
        **Gemma.defaults,
        "vocab_size": 262_144,
        "num_hidden_layers": 30,
        "max_position_embeddings": 131_072,
        "sliding_window": 512,
        "vocab_size_per_layer_input": 262_144,
        "hidden_size_per_layer_input": 256,
    }
    # They are read only if the model has the parts that they describe.
    harmless_settings = (
        *("vocab_size_per_layer_input", "num_experts", "top_k_experts"),
        "moe_intermediate_size",
    )
    wrappers = (Wrapper("gemma4", "gemma4_text"),)
    gguf = Gemma4InGGUF()

    config: Gemma4Config

    def __init__(self, settings: Settings) -> None:
        config = Gemma4Config.from_settings(settings)
        layers = config.num_hidden_layers
        blocks = (Block(config, layer) for layer in range(layers))
        super().__init__(config, blocks, nn.RMSNorm(config.hidden_size, config.rms_norm_eps))
        if input_dims := config.hidden_size_per_layer_input:
            inner, width = self.model, layers * input_dims
            inner.embed_tokens_per_layer = nn.Embedding(config.vocab_size_per_layer_input, width)
            inner.per_layer_model_projection = nn.Linear(config.hidden_size, width, bias=False)
            inner.per_layer_projection_norm = nn.RMSNorm(input_dims, config.rms_norm_eps)

    def embed(self, tokens: mx.array) -> Stream:  # type: ignore[override]
        x = super().embed(tokens)
        has_inputs = self.config.hidden_size_per_layer_input
        return Stream(x, self._inputs(tokens, x) if has_inputs else (), {})

    def _inputs(self, tokens: mx.array, x: mx.array) -> tuple[mx.array, ...]:
        """Each block's own: from a table of the tokens, and from their embeddings `x`."""
        inner, input_dims = self.model, self.config.hidden_size_per_layer_input
        dtype, by_layer = inner.norm.weight.dtype, (*tokens.shape, -1, input_dims)
        looked_up = self.scaled(inner.embed_tokens_per_layer(tokens), input_dims).reshape(by_layer)
        projected = widened(inner.per_layer_model_projection(x.astype(dtype))) * x.shape[-1] ** -0.5
        both = inner.per_layer_projection_norm(projected.reshape(by_layer)) + looked_up
        return tuple(mx.unstack((both * 0.5**0.5).astype(dtype), axis=-2))

    def make_cache(self) -> list[Any]:
        """A block that shares keys would store them again, if it made its cache by itself."""
        cache: list[Any] = super().make_cache()
        for layer, source in self.config.sources.items():
            cache[layer] = SharedCache(cache[source])
        return cache

    def paths(self) -> Paths:
        """The projection to the blocks' inputs is no output, even if it has as many rows."""
        paths = super().paths()
        return paths._replace(output=paths.embedding) if "lm_head" not in self else paths

    def spelling(self) -> Sequence[Rule]:
        """Dense experts bear the published names, and quantized ones keep those of mlx-lm."""
        return fused_experts(_EXPERTS)

    def other_spellings(self) -> Sequence[Rule]:
        """Published files have unused matrices for shared keys. Quantizers split the experts."""
        unused = [
            f"layers.{layer}.self_attn.{name}"
            for layer in self.config.sources
            for name in ("k_proj", "v_proj", "k_norm", "v_norm")
        ]
        return [Dropped(*unused), *each_expert(own=_EXPERTS)]

    def stored_settings(self) -> dict[str, Any]:
        """As published files say it, and in full: mlx-lm and llama.cpp have other defaults."""
        config, stored = self.config, super().stored_settings()
        stored.pop("per_layer_config", None)
        stored.pop("rope_scaling", None)
        wide = config.heads[FULL]
        # Without attention_k_eq_v, transformers ignores num_global_key_value_heads.
        if wide.num_key_value_heads != config.num_key_value_heads and not config.attention_k_eq_v:
            full = (layer for layer, kind in enumerate(config.layer_types) if kind == FULL)
            stored["per_layer_config"] = {str(layer): wide._asdict() for layer in full}
        return stored | {
            "layer_types": list(config.layer_types),
            "global_head_dim": wide.head_dim,
            "num_global_key_value_heads": wide.num_key_value_heads,
            "num_kv_shared_layers": len(config.sources),
            "use_double_wide_mlp": config.use_double_wide_mlp,
            "final_logit_softcapping": config.final_logit_softcapping or None,
            "rope_parameters": {
                kind: {"rope_type": "default", **own.get("rope_parameters")}
                for kind, own in rope_settings(self.settings).items()
            },
        }


class Gemma4Unified(Gemma4):
    """Gemma 4 12B, which transformers keeps apart for the way in which it takes images."""

    model_types = ("gemma4_unified_text",)
    architecture = "Gemma4UnifiedForCausalLM"
    defaults: ClassVar = {
        **Gemma4.defaults,
        "max_position_embeddings": 262_144,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
    }
    wrappers = (Wrapper("gemma4_unified", "gemma4_unified_text"),)
    gguf = Gemma4.gguf
