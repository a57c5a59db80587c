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
from lazulite.models.decoder import Block, Decoder, DecoderConfig
from lazulite.models.layers.attention import interleaved
from lazulite.models.layers.feed_forward import require_activation
from lazulite.models.layers.rope import Rope
from lazulite.models.layers.sizes import FULL, SLIDING
from lazulite.models.spelling import Rule
from lazulite.models.spelling.gguf import (
    DECODER_NAMES,
    GGUFSpelling,
    require_full_width,
)
from lazulite.models.spelling.gguf_rope import rope_factors
from lazulite.models.spelling.gguf_windows import (
    PATTERN_KEY,
    read_window,
    refuse_windows,
)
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

# Where transformers has other defaults for a relative than for LLaMA.
_DEFAULTS = {
    "mistral": {"max_position_embeddings": 131_072},
    "qwen2": {"max_position_embeddings": 32_768},
    "qwen3": {"max_position_embeddings": 32_768, "head_dim": 128},
}


@dataclass(frozen=True)
class LlamaConfig(DecoderConfig):
    """A model's sizes and options, named as in config.json.

    LLaMA's relatives add biases to queries, keys and values (Qwen 2), normalize each head's queries
    and keys (Qwen 3), or have a layer see only the last `sliding_windows[layer]` positions.
    """

    rope: Rope
    qkv_bias: bool
    qk_norm: bool
    sliding_windows: tuple[int, ...]

    @classmethod
    def from_settings(cls, config: Settings) -> Self:
        """Read config.json."""
        family = config.text("model_type", "llama")
        usual = DecoderConfig.read(config)
        rope = Rope.from_settings(config, usual.head_dim, long=True)
        return cls(
            **vars(usual),
            rope=rope,
            qkv_bias=usual.attention_bias or family == "qwen2",
            qk_norm=family == "qwen3",
            sliding_windows=_sliding_windows(
                config, family, usual.num_hidden_layers, rope.context_length
            ),
        )


def _sliding_windows(config: Settings, family: str, layers: int, context: int) -> tuple[int, ...]:
    """Each layer's window, with 0 for none; or nothing, if no layer has one."""
    is_qwen, first = family.startswith("qwen"), 0
    if is_qwen and config.get("max_window_layers") != 0:
        first = config.integer("max_window_layers", 28)
    kinds = config.get("layer_types", [FULL if n < first else SLIDING for n in range(layers)])
    if not isinstance(kinds, list) or any(kind not in (FULL, SLIDING) for kind in kinds):
        raise config.error("layer_types", f"only {FULL} and {SLIDING} are supported")

    if is_qwen and not config.flag("use_sliding_window", False):
        if SLIDING in config.get("layer_types", ()):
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
    return tuple(window if kind == SLIDING else 0 for kind in kinds)


def _block(config: LlamaConfig, window: int) -> Block:
    eps = config.rms_norm_eps
    head_norm = partial(nn.RMSNorm, eps=eps) if config.qk_norm else None
    attention = config.attention(
        config.rope, window=window, qkv_bias=config.qkv_bias, head_norm=head_norm
    )
    return Block(config.hidden_size, eps, attention, config.feed_forward())


class LlamaInGGUF(GGUFSpelling):
    """Mistral is written as LLaMA. Only that architecture reorders queries and keys."""

    architectures: ClassVar = {"llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
    names: ClassVar = DECODER_NAMES
    harmless_keys = (
        *("use_parallel_residual", "attention.layer_norm_epsilon", "expert_used_count"),
        PATTERN_KEY,
    )

    def read_settings(self, keys: Settings, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        if keys.get("expert_count"):
            raise keys.error("expert_count", "mixtures of experts are not supported")
        config = super().read_settings(keys, tensors)
        if "blk.0.attn_output.bias" in tensors:
            config["attention_bias"] = True
        if "blk.0.ffn_up.bias" in tensors:
            config["mlp_bias"] = True
        if window := read_window(keys):
            config |= window
            pattern = keys.get(PATTERN_KEY)
            if config["model_type"] == "llama" and pattern is None:
                config["model_type"] = "mistral"
            elif config["model_type"] != "llama" and isinstance(pattern, list):
                kinds = [SLIDING if slides else FULL for slides in pattern]
                config |= {"use_sliding_window": True, "layer_types": kinds}
            elif pattern is not None:
                raise keys.error(PATTERN_KEY, "that is not supported")
        return config

    def write_settings(self, model: LanguageModel) -> dict[str, Any]:
        config, architecture = model.config, self.architecture(model)
        require_activation(model.settings, "silu")
        refuse_windows(model, config.sliding_windows)
        if architecture == "qwen2":
            require_full_width(model)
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


class Llama(Decoder):
    """A language model of LLaMA's architecture."""

    model_types = ("llama", "mistral", "qwen2", "qwen3")
    architecture = "LlamaForCausalLM"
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
    gguf = LlamaInGGUF()

    config: LlamaConfig

    def __init__(self, config: LlamaConfig) -> None:
        windows = config.sliding_windows or (0,) * config.num_hidden_layers
        super().__init__(config, (_block(config, window) for window in windows))

    @classmethod
    def build(cls, settings: Settings) -> Self:
        family = settings.text("model_type", "llama")
        return super().build(settings.with_defaults(_DEFAULTS.get(family, {})))

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        model = cls(LlamaConfig.from_settings(settings))
        # Only mlx-lm knows this setting, and its Qwen 3 does not.
        is_traditional = settings.flag("rope_traditional", False)
        model.stored_interleaved = is_traditional and settings.get("model_type") != "qwen3"
        return model

    def other_spellings(self) -> Sequence[Rule]:
        return [interleaved(self)] if self.stored_interleaved else []

    def stored_settings(self) -> dict[str, Any]:
        config = super().stored_settings() | {"rms_norm_eps": self.config.rms_norm_eps}
        config.pop("rope_traditional", None)
        if "architectures" not in self.settings:
            family = self.settings.text("model_type")
            config["architectures"] = [f"{family.capitalize()}ForCausalLM"]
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
