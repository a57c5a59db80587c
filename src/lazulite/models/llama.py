"""LLaMA 1, 2 and 3, the models that share their architecture, and Mistral, Qwen 2 and Qwen 3."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

import lazulite.core as mx
from lazulite import nn
from lazulite.formats import Checkpoint, Settings, Tensor, TokenizerData
from lazulite.formats.settings import names
from lazulite.formats.tokenizer_config import GENERIC_CLASS
from lazulite.models.base import LanguageModel
from lazulite.models.gguf_rope import rope_factors
from lazulite.models.gguf_spelling import GGUFSpelling
from lazulite.models.layers.attention import Attention, interleaved
from lazulite.models.layers.feed_forward import FeedForward
from lazulite.models.layers.norms import LayerInputNorm, widened
from lazulite.models.layers.rope import Rope, with_plain_rope
from lazulite.models.layers.sizes import Sizes
from lazulite.models.spelling import Rule
from lazulite.models.state import KVCache
from lazulite.utils import tree_flatten

# The tensors show these, and are checked.
_RESTATED = names("""
    bias use_bias *qkv_bias attention_out_bias o_proj_bias lm_head_bias kv_channels
    num_key_value_groups num_kv_heads shared_input_output_embedding *_vocab_size
    pad_vocab_size_multiple make_vocab_size_divisible_by multiple_of ffn_dim_multiplier
    num_experts num_local_experts num_nextn_predict_layers
""")
# Left by other programs or other relatives, and read by neither transformers nor mlx-lm.
_LEFT_OVER = names("""
    model_max_length max_model_len max_seq_len max_seq_length seq_length n_positions n_ctx
    layer_norm_eps layer_norm_epsilon dual_chunk_attention_config is_llama_config
    sliding_window use_sliding_window max_window_layers original_max_position_embeddings
""")


@dataclass(frozen=True)
class LlamaConfig(Sizes):
    """A model's sizes and options, named as in config.json.

    LLaMA's relatives add biases to queries, keys and values (Qwen 2), normalize each head's queries
    and keys (Qwen 3), or have a layer see only the last `sliding_windows[layer]` positions.
    """

    rope: Rope
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    qkv_bias: bool = False
    qk_norm: bool = False
    sliding_windows: tuple[int, ...] = ()

    @classmethod
    def from_settings(cls, config: Settings) -> Self:
        """Read config.json."""
        family = config.text("model_type", "llama")
        sizes = Sizes.read(config.with_defaults({"head_dim": 128} if family == "qwen3" else {}))
        if config.text("hidden_act", "silu") not in ("silu", "swish"):
            raise config.error("hidden_act", "only silu is supported")
        rope, layers = Rope.from_settings(config, sizes.head_dim), sizes.num_hidden_layers
        return cls(
            **vars(sizes),
            rope=rope,
            rms_norm_eps=config.number("rms_norm_eps", 1e-6),
            attention_bias=config.flag("attention_bias", False),
            mlp_bias=config.flag("mlp_bias", False),
            tie_word_embeddings=config.flag("tie_word_embeddings", False),
            qkv_bias=family == "qwen2",
            qk_norm=family == "qwen3",
            sliding_windows=_sliding_windows(config, family, layers, rope.context_length),
        )


def _sliding_windows(config: Settings, family: str, layers: int, context: int) -> tuple[int, ...]:
    """Each layer's window, with 0 for none; or nothing, if no layer has one."""
    is_qwen, first = family.startswith("qwen"), 0
    if is_qwen and config.get("max_window_layers") != 0:
        first = config.integer("max_window_layers", 28)
    full, sliding = "full_attention", "sliding_attention"
    kinds = config.get("layer_types", [full if n < first else sliding for n in range(layers)])
    if not isinstance(kinds, list) or any(kind not in (full, sliding) for kind in kinds):
        raise config.error("layer_types", f"only {full} and {sliding} are supported")

    if is_qwen and not config.flag("use_sliding_window", False):
        if sliding in config.get("layer_types", ()):
            raise config.error("layer_types", "use_sliding_window is not true")
        return ()
    # Mistral's window is turned off by a null, and not by leaving it out.
    unstated = 4096 if family != "llama" and "sliding_window" not in config.values else context
    window = config.integer("sliding_window", unstated)
    if window >= context:
        return ()
    if family == "llama":
        raise config.error("sliding_window", "LLaMA attends to its whole context")
    if len(kinds) != layers:
        raise config.error("layer_types", f"the model has {layers} layers")
    return tuple(window if kind == sliding else 0 for kind in kinds)


class Block(nn.Module):
    """Attention and then the feed-forward network, each added to what it was given."""

    def __init__(self, config: LlamaConfig, window: int) -> None:
        super().__init__()
        dims, eps = config.hidden_size, config.rms_norm_eps
        self.input_layernorm = LayerInputNorm(dims, eps=eps)
        self.self_attn = Attention(
            dims,
            config.num_attention_heads,
            config.num_key_value_heads,
            config.head_dim,
            config.rope,
            window=window,
            qkv_bias=config.attention_bias or config.qkv_bias,
            output_bias=config.attention_bias,
            head_norm=partial(nn.RMSNorm, eps=eps) if config.qk_norm else None,
        )
        self.post_attention_layernorm = LayerInputNorm(dims, eps=eps)
        self.mlp = FeedForward(dims, config.intermediate_size, bias=config.mlp_bias)

    def make_cache(self) -> KVCache:
        return self.self_attn.make_cache()

    def __call__(self, x: mx.array, cache: KVCache) -> mx.array:
        x = x + self.self_attn(self.input_layernorm(x), cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Decoder(nn.Module):
    """All but the output matrix, under the names that checkpoints give them."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        windows = config.sliding_windows or (0,) * config.num_hidden_layers
        self.layers = [Block(config, window) for window in windows]
        self.norm = nn.RMSNorm(config.hidden_size, eps=config.rms_norm_eps)


class LlamaInGGUF(GGUFSpelling):
    """Mistral is written as LLaMA. Only that architecture reorders queries and keys."""

    architectures: ClassVar = {"llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
    # The gguf package has the same names, but importing it would delay the first token.
    names: ClassVar = {
        "model.embed_tokens": "token_embd",
        "model.norm": "output_norm",
        "lm_head": "output",
        "model.layers.{}.input_layernorm": "blk.{}.attn_norm",
        "model.layers.{}.self_attn.q_proj": "blk.{}.attn_q",
        "model.layers.{}.self_attn.k_proj": "blk.{}.attn_k",
        "model.layers.{}.self_attn.v_proj": "blk.{}.attn_v",
        "model.layers.{}.self_attn.o_proj": "blk.{}.attn_output",
        "model.layers.{}.self_attn.q_norm": "blk.{}.attn_q_norm",
        "model.layers.{}.self_attn.k_norm": "blk.{}.attn_k_norm",
        "model.layers.{}.post_attention_layernorm": "blk.{}.ffn_norm",
        "model.layers.{}.mlp.gate_proj": "blk.{}.ffn_gate",
        "model.layers.{}.mlp.up_proj": "blk.{}.ffn_up",
        "model.layers.{}.mlp.down_proj": "blk.{}.ffn_down",
    }
    harmless_keys = (
        *("use_parallel_residual", "attention.layer_norm_epsilon", "expert_used_count"),
        "attention.sliding_window_pattern",
    )

    def read_settings(self, keys: Settings, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        if keys.get("expert_count"):
            raise keys.error("expert_count", "mixtures of experts are not supported")
        config = super().read_settings(keys, tensors)
        if "blk.0.attn_output.bias" in tensors:
            config["attention_bias"] = True
        if "blk.0.ffn_up.bias" in tensors:
            config["mlp_bias"] = True
        # llama.cpp ignores a window, but the program that wrote one means it.
        if keys.get("attention.sliding_window"):
            config["sliding_window"] = keys.integer("attention.sliding_window")
            pattern = keys.get("attention.sliding_window_pattern")
            if config["model_type"] == "llama" and pattern is None:
                config["model_type"] = "mistral"
            elif config["model_type"] != "llama" and isinstance(pattern, list):
                kinds = ["sliding_attention" if slides else "full_attention" for slides in pattern]
                config |= {"use_sliding_window": True, "layer_types": kinds}
            elif pattern is not None:
                raise keys.error("attention.sliding_window_pattern", "that is not supported")
        return config

    def write_settings(self, model: LanguageModel) -> dict[str, Any]:
        config, architecture = model.config, self.architecture(model)
        if windows := [window for window in config.sliding_windows if window]:
            raise ValueError(
                f"llama.cpp ignores the sliding window of {model.settings.origin}, so its results "
                f"would differ past {min(windows):,} tokens. Convert to a folder instead, or set "
                f"max_position_embeddings to {min(windows)} to export a model with that context."
            )
        width = config.num_attention_heads * config.head_dim
        if architecture == "qwen2" and width != config.hidden_size:
            raise model.settings.error(
                "head_dim", "llama.cpp needs Qwen 2's heads to add up to hidden_size"
            )
        biases = [name for name, _ in tree_flatten(model.parameters()) if name.endswith(".bias")]
        extra = [n for n in biases if not n.endswith(("q_proj.bias", "k_proj.bias", "v_proj.bias"))]
        if architecture != "llama" and extra:
            raise ValueError(
                f"llama.cpp's {architecture} has no place for {extra[0]}. "
                "Convert to a folder instead."
            )
        return super().write_settings(model)

    def rules(self, model: LanguageModel) -> Sequence[Rule]:
        return [interleaved(model)] if self.architecture(model) == "llama" else []

    def architecture(self, model: LanguageModel) -> str:
        return (
            "llama"
            if model.settings.get("model_type") == "mistral"
            else super().architecture(model)
        )

    def rope_factors(self, model: LanguageModel) -> mx.array | None:
        has_factors = self.architecture(model) == "llama"
        return rope_factors(model.settings, model.config.head_dim) if has_factors else None


class Llama(LanguageModel):
    """A language model of LLaMA's architecture."""

    model_types = ("llama", "mistral", "qwen2", "qwen3")
    harmless_settings = _RESTATED | _LEFT_OVER
    neutral_settings: ClassVar = {
        **dict.fromkeys(["alibi", "use_alibi", "use_mrope", "use_qk_norm", "qk_layernorm"], False),
        **dict.fromkeys(["use_logn_attn", "use_dynamic_ntk"], False),
        **dict.fromkeys(["logit_scale", "scale_emb", "rope_ratio", "rotary_pct"], 1),
        "use_rope": True,
        "hidden_activation": "silu",
        "position_embedding_type": "rope",
        "rope_type": "default",
    }
    tied_weights = ("lm_head", "model.embed_tokens")
    gguf = LlamaInGGUF()

    config: LlamaConfig

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.config = config
        self.model = Decoder(config)
        if not config.tie_word_embeddings:
            self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        model = cls(LlamaConfig.from_settings(settings))
        # Only mlx-lm knows this setting, and its Qwen 3 does not.
        is_traditional = settings.flag("rope_traditional", False)
        model.stored_interleaved = is_traditional and settings.get("model_type") != "qwen3"
        return model

    def embed(self, tokens: mx.array) -> mx.array:
        return widened(self.model.embed_tokens(tokens))

    @property
    def blocks(self) -> list[Block]:
        return self.model.layers

    def head(self, x: mx.array) -> mx.array:
        output = self.lm_head if "lm_head" in self else self.model.embed_tokens.as_linear
        return output(self.model.norm(x))

    @property
    def context_length(self) -> int:
        """The most tokens that a sequence may have."""
        return self.config.rope.context_length

    def other_spellings(self) -> Sequence[Rule]:
        return [interleaved(self)] if self.stored_interleaved else []

    def stored_settings(self) -> dict[str, Any]:
        config = with_plain_rope(Settings(self.settings.origin, super().stored_settings()))
        config.pop("rope_traditional", None)
        # Programs differ in their defaults for these.
        for name in ("head_dim", "num_key_value_heads", "rms_norm_eps"):
            config[name] = getattr(self.config, name)
        config.setdefault("architectures", [f"{config['model_type'].capitalize()}ForCausalLM"])
        return config

    @classmethod
    def from_consolidated(cls, stored: Checkpoint) -> Checkpoint:
        from lazulite.models.llama_consolidated import from_consolidated

        return from_consolidated(stored)

    @classmethod
    def overrule_tokenizer(cls, data: TokenizerData) -> TokenizerData:
        family, config = data.model_type, data.config
        name = stated = config.text("tokenizer_class", "")
        if family == "mistral":
            data = replace(data, cuts_as_tekken=config.flag("fix_mistral_regex", False))
            name = stated and GENERIC_CLASS
        elif data.kind == "tokenizers" and (
            family == "qwen2" or (family == "qwen3" and not stated)
        ):
            name = "Qwen2Tokenizer"
        if name == stated:
            return data
        return replace(
            data, config=replace(config, values={**config.values, "tokenizer_class": name})
        )
