"""The keys that a GGUF file may have. Any other might change the model's output, and is refused."""

from collections.abc import Collection, Mapping
from typing import Any

from lazulite.formats.settings import Settings

SIZE_KEYS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
}
_MODEL_KEYS = {
    *SIZE_KEYS.values(),
    *(f"attention.{name}" for name in ("head_count_kv", "key_length", "value_length")),
    *("attention.layer_norm_rms_epsilon", "attention.sliding_window", "expert_count"),
    *("attention.sliding_window_pattern", "rope.dimension_count", "rope.freq_base"),
    *("rope.scale_linear", "rope.scaling.type", "rope.scaling.factor", "rope.scaling.attn_factor"),
    *("rope.scaling.original_context_length", "rope.scaling.yarn_attn_factor"),
    # Converters write these, and llama.cpp does not use them for these architectures.
    *("vocab_size", "tensor_data_layout", "use_parallel_residual", "rope.scaling.finetuned"),
    *("attention.layer_norm_epsilon", "expert_used_count"),
}
_NEUTRAL_MODEL_VALUES = {
    "attention.causal": True,
    "rope.scaling.yarn_beta_fast": 32,
    "rope.scaling.yarn_beta_slow": 1,
    "rope.scaling.yarn_ext_factor": 1,
    "rope.scaling.yarn_truncate": True,
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "pooling_type"), 0),
    **dict.fromkeys(("attention.max_alibi_bias", "attention.clamp_kqv", "attention.scale"), 0),
    **dict.fromkeys(("nextn_predict_layers", "rope.scaling.yarn_log_multiplier"), 0),
}
_TOKENIZER_KEYS = {
    *("model", "pre", "tokens", "token_type", "scores", "merges", "add_bos_token"),
    *("add_eos_token", "add_space_prefix", "normalizer.nfc", "metaspace.prepend_scheme"),
    *("suppress_tokens", "token_type_count", "clean_spaces", "added_tokens"),
}
_NEUTRAL_TOKENIZER_VALUES = dict.fromkeys(
    (
        *("add_sep_token", "remove_extra_whitespaces", "dna_auto_tags", "add_unknown_token"),
        *("normalizer.lowercase", "normalizer.strip_accents"),
    ),
    False,
)
_SAMPLING_KEYS = {
    *("temp", "top_k", "top_p", "min_p", "penalty_repeat", "penalty_last_n"),
    *("xtc_threshold", "mirostat_tau", "mirostat_eta"),
}
_NEUTRAL_SAMPLING_VALUES = {"xtc_probability": 0, "mirostat": 0}
# These describe the file and how it was made.
_DESCRIPTIONS = ("general", "split", "quantize", "training")


def check_model_keys(metadata: Settings, architecture: str) -> None:
    """Refuses a key of the model or of its sampling that is not known to be handled or harmless."""
    _check(metadata, f"{architecture}.", _MODEL_KEYS, _NEUTRAL_MODEL_VALUES)
    _check(metadata, "general.sampling.", _SAMPLING_KEYS, _NEUTRAL_SAMPLING_VALUES)
    for key, value in metadata.values.items():
        # Publishers leave notes under names of their own, but settings are numbers.
        is_note = isinstance(value, str)
        if not is_note and key.partition(".")[0] not in (architecture, "tokenizer", *_DESCRIPTIONS):
            raise metadata.error(key, "that is not supported")


def check_tokenizer_keys(metadata: Settings) -> None:
    """The same for the tokenizer. The id of a token with a role changes nothing by itself."""
    prefix = "tokenizer.ggml."
    roles = {key.removeprefix(prefix) for key in metadata.values if key.endswith("_token_id")}
    _check(metadata, prefix, _TOKENIZER_KEYS | roles, _NEUTRAL_TOKENIZER_VALUES)


def as_written(value: Any) -> Any:
    """The short decimal behind a float32: 1e-05 for 9.99999974e-06."""
    return float(f"{value:.7g}") if isinstance(value, float) else value


def _check(
    metadata: Settings, prefix: str, known: Collection[str], neutral: Mapping[str, Any]
) -> None:
    for key, value in metadata.values.items():
        name = key.removeprefix(prefix)
        if name != key and name not in known and value != neutral.get(name):
            raise metadata.error(key, "that is not supported")
