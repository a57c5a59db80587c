"""The keys that a GGUF file may have. Any other might change the model's output, and is refused."""

from collections.abc import Collection, Mapping
from typing import Any

from lazulite.formats.settings import Settings

ROPE_FACTORS = "rope_freqs.weight"
SIZE_KEYS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
}
_TOKENIZER_KEYS = {
    *("model", "pre", "tokens", "token_type", "scores", "merges", "add_bos_token"),
    *("add_eos_token", "add_space_prefix", "normalizer.nfc", "metaspace.prepend_scheme"),
    *("suppress_tokens", "token_type_count", "clean_spaces", "added_tokens"),
    "add_sep_token",
}
_NEUTRAL_TOKENIZER_VALUES = dict.fromkeys(
    (
        *("remove_extra_whitespaces", "dna_auto_tags", "add_unknown_token"),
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


def model_keys(metadata: Settings) -> Settings:
    """The keys of the file's architecture, without that prefix. Its family knows what they mean.

    A key of sampling, or of no known group, is refused here unless it is handled or harmless.
    """
    architecture = metadata.text("general.architecture")
    _check(metadata, "general.sampling.", _SAMPLING_KEYS, _NEUTRAL_SAMPLING_VALUES)
    for key, value in metadata.values.items():
        # Publishers leave notes under names of their own, but settings are numbers.
        is_note = isinstance(value, str)
        if not is_note and key.partition(".")[0] not in (architecture, "tokenizer", *_DESCRIPTIONS):
            raise metadata.error(key, "that is not supported")
    prefix = f"{architecture}."
    own = {key: value for key, value in metadata.values.items() if key.startswith(prefix)}
    values = {key.removeprefix(prefix): as_written(value) for key, value in own.items()}
    return Settings(metadata.origin, values, prefix)


def check_tokenizer_keys(metadata: Settings, own: Collection[str]) -> None:
    """The same for a tokenizer whose kind has its `own` keys too.

    The id of a token with a role changes nothing by itself.
    """
    prefix = "tokenizer.ggml."
    roles = {key.removeprefix(prefix) for key in metadata.values if key.endswith("_token_id")}
    _check(metadata, prefix, {*_TOKENIZER_KEYS, *own, *roles}, _NEUTRAL_TOKENIZER_VALUES)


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
