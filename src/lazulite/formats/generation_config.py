"""The settings of generation_config.json, by what they mean for a reply."""

from pathlib import Path

from lazulite.formats.settings import Settings, names, read_settings

GENERATION_CONFIG = "generation_config.json"

HONOURED = names("""
    do_sample temperature top_k top_p min_p repetition_penalty
    sequence_bias bad_words_ids suppress_tokens begin_suppress_tokens no_repeat_ngram_size
    min_length min_new_tokens max_length max_new_tokens stop_strings
""")
# These choose how transformers computes a reply and what it returns with it, or tune a search
# that one of the settings below would have to turn on.
HARMLESS = names("""
    _* *_version bos_token_id eos_token_id pad_token_id decoder_start_token_id
    use_cache cache_implementation cache_config max_cache_len compile_config disable_compile
    continuous_batching_config prefill_chunk_size low_memory attn_implementation trust_remote_code
    output_attentions output_hidden_states output_scores output_logits return_dict_in_generate
    num_return_sequences renormalize_logits remove_invalid_values chat_format max_window_size
    is_assistant num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold
    assistant_early_exit assistant_lookbehind target_lookbehind prompt_lookup_num_tokens
    assistant_ensemble_weight max_matching_ngram_size use_mtp speculation_type
    early_stopping length_penalty diversity_penalty num_beam_groups
""")
# What is not supported, with the value at which it is off.
OFF = {
    **dict.fromkeys(["num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"], 1),
    **dict.fromkeys(["epsilon_cutoff", "eta_cutoff", "penalty_alpha"], 0),
    **dict.fromkeys(["encoder_no_repeat_ngram_size", "presence_penalty", "frequency_penalty"], 0),
    "token_healing": False,
}
# Older folders keep these in config.json.
INHERITED = HONOURED.union(
    OFF, names("forced_bos_token_id forced_eos_token_id exponential_decay_length_penalty")
)
_OLD_DEFAULT_LENGTH = 20


def read_generation_config(folder: Path, config: Settings) -> Settings:
    """The folder's generation_config.json or, as in transformers, what `config` has of one."""
    if (folder / GENERATION_CONFIG).exists():
        return read_settings(folder / GENERATION_CONFIG)
    values = {name: config.get(name) for name in sorted(INHERITED) if name in config}
    # transformers once wrote all its defaults into config.json.
    if values.get("max_length") == _OLD_DEFAULT_LENGTH:
        del values["max_length"]
    return Settings(config.origin, {"do_sample": False} | values if values else {})
