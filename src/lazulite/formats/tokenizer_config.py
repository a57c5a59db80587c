"""What the settings of tokenizer_config.json mean, as transformers 5 reads them."""

from typing import Any, Literal, NamedTuple, TypeAlias

from lazulite.formats.settings import Settings

# Where a space is put before text: also after each added token, only at the start, or nowhere.
SpaceRule: TypeAlias = Literal["always", "first", "never"]

GENERIC_CLASS = "PreTrainedTokenizerFast"
SENTENCEPIECE_CLASS = "LlamaTokenizer"
SPACE_MARKING_CLASSES = (SENTENCEPIECE_CLASS, "CodeLlamaTokenizer")
BYTE_LEVEL_CLASSES = (
    *("GPT2Tokenizer", "GPTNeoXTokenizer", "Qwen2Tokenizer", "Qwen3_5Tokenizer"),
    "RobertaTokenizer",
)
WORD_PIECE_CLASS, UNIGRAM_CLASS = "BertTokenizer", "XLMRobertaTokenizer"
# The settings of WordPiece's class, with the fields of the normalizer that they overrule.
CASING = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
USUAL_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token")

_MOST_TOKENS = 2**22
_SENTENCEPIECE_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_ONE_TOKEN = dict.fromkeys(_SENTENCEPIECE_TOKENS, "<|endoftext|>")
_END_AND_PAD = dict.fromkeys(("eos_token", "pad_token"), "<|endoftext|>")
_FOR_PAIRS = dict(_SENTENCEPIECE_TOKENS, sep_token="</s>", pad_token="<pad>", mask_token="<mask>")
_TOKENS_OF_CLASS = {
    **dict.fromkeys(SPACE_MARKING_CLASSES, _SENTENCEPIECE_TOKENS),
    "GPT2Tokenizer": _ONE_TOKEN,
    "GPTNeoXTokenizer": {**_ONE_TOKEN, "pad_token": "<|padding|>"},
    **dict.fromkeys(("Qwen2Tokenizer", "Qwen3_5Tokenizer"), _END_AND_PAD),
    **dict.fromkeys((UNIGRAM_CLASS, "RobertaTokenizer"), _FOR_PAIRS),
    WORD_PIECE_CLASS: {
        f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")
    },
}
_TOKEN_GROUPS = (
    "additional_special_tokens",
    "extra_special_tokens",
    "model_specific_special_tokens",
)
_HONOURED = {
    *_TOKEN_GROUPS,
    *("tokenizer_class", "added_tokens_decoder", "chat_template", "add_bos_token"),
    *("add_eos_token", "add_prefix_space", "legacy", "split_special_tokens", "fix_mistral_regex"),
    "clean_up_tokenization_spaces",
}
_HARMLESS = {
    # Padding, truncation and the form of a batch, which are the caller's to choose.
    *("model_max_length", "max_len", "max_length", "stride", "truncation", "truncation_side"),
    *("truncation_strategy", "padding", "padding_side", "pad_to_multiple_of", "pad_token_type_id"),
    *("model_input_names", "return_tensors", "return_token_type_ids", "return_attention_mask"),
    *("trim_offsets", "add_special_tokens"),
    # How the tokenizer was loaded before it was saved.
    *("name_or_path", "special_tokens_map_file", "tokenizer_file", "vocab_file", "merges_file"),
    *("backend", "is_local", "local_files_only", "from_slow", "use_fast", "trust_remote_code"),
    *("revision", "cache_dir", "device_map", "dtype", "torch_dtype", "verbose", "files_loaded"),
    *("processor_class", "transformers_version", "model_type", "vocab_size", "unsloth_fixed"),
    *("use_auth_token", "tokenizer_padding", "tokenizer_truncation"),
    # Code that comes with a model never runs, and its tokenizer.json says what the code does.
    *("auto_map", "pretokenize_regex"),
    # Read only by the tokenizers of transformers 4 that were written in Python.
    *("errors", "spaces_between_special_tokens", "use_default_system_prompt", "suffix_first"),
    *("do_basic_tokenize", "never_split"),
    # For parsing a reply, or for options that a caller turns on.
    *("response_schema", "response_template", "tool_parser_type", "chat_control_tokens"),
}


class AddedToken(NamedTuple):
    """A token that is matched whole before text is split. The fields are tokenizer.json's."""

    content: str
    special: bool = True
    normalized: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


def check_settings(config: Settings) -> None:
    """Refuses a setting that is turned on, unless it is honoured or known to change nothing."""
    own = CASING if class_name(config) == WORD_PIECE_CLASS else ()
    for key, value in config.values.items():
        is_known = key in _HONOURED or key in own or key in _HARMLESS or key.startswith("_")
        is_token = key.endswith("_token_id") or (
            key.endswith("_token") and isinstance(value, str | dict)
        )
        if value and not is_known and not is_token:
            raise config.error(
                key, "that is not supported. Remove it if the model does not need it"
            )


def class_name(config: Settings) -> str:
    """The class that transformers loads the tokenizer with."""
    stated = config.text("tokenizer_class", "")
    if stated in ("", GENERIC_CLASS, "TokenizersBackend"):
        return GENERIC_CLASS
    return stated.removesuffix("Fast")


def class_space_rule(config: Settings, name: str, adds_space: bool = True) -> SpaceRule:
    """The rule of one of `SPACE_MARKING_CLASSES`."""
    if not config.flag("add_prefix_space", adds_space):
        return "never"
    return "always" if name == SENTENCEPIECE_CLASS and config.flag("legacy", False) else "first"


def default_tokens(name: str, *, is_json: bool = True) -> dict[str, str]:
    """The named tokens that a class has unless the settings give others, or null."""
    return _TOKENS_OF_CLASS.get(name, {}) if is_json else _SENTENCEPIECE_TOKENS


def named_tokens(config: Settings) -> dict[str, AddedToken]:
    """The tokens that a chat template knows by a name, such as bos_token or eot_token."""
    groups = [config.section(key) for key in _TOKEN_GROUPS if isinstance(config.get(key), dict)]
    keys = [
        key
        for key, value in config.values.items()
        if key in USUAL_TOKENS or (key.endswith("_token") and isinstance(value, str | dict))
    ]
    places = [(config, key) for key in keys] + [(g, key) for g in groups for key in g.values]
    return {key: _token(place, key) for place, key in places if place.get(key, "") != ""}


def unnamed_tokens(config: Settings) -> list[AddedToken]:
    """The special tokens that the settings only list."""
    tokens = []
    for key in _TOKEN_GROUPS:
        if not isinstance(listed := config.get(key, []), list | dict):
            raise config.error(key, "it must be a list of tokens")
        if isinstance(listed, list):
            tokens += [_token(Settings(config.origin, {key: entry}), key) for entry in listed]
    return tokens


def added_tokens(config: Settings) -> dict[int, AddedToken]:
    """The tokens of added_tokens_decoder, in the order of their ids."""
    table = config.section("added_tokens_decoder")
    for key in table.values:
        if not (key.isdecimal() and len(key) < 10 and int(key) < _MOST_TOKENS):
            raise ValueError(f"{table.origin} has {key!r} where a token id belongs.")
    return {int(key): _entry(table.section(key), False) for key in sorted(table.values, key=int)}


def chat_templates(config: Settings) -> dict[str, str]:
    """Each template's source by its name. A lone template is named "default"."""
    stated = config.get("chat_template")
    if isinstance(stated, dict):
        return {name: config.section("chat_template").text(name) for name in stated}
    if not isinstance(stated, list):
        return {"default": source} if (source := config.text("chat_template", "")) else {}
    entries = [Settings(config.origin, {"chat_template": entry}) for entry in stated]
    sections = [entry.section("chat_template") for entry in entries]
    return {section.text("name"): section.text("template") for section in sections}


def chat_template_setting(templates: dict[str, str]) -> Any:
    """The value of chat_template that holds `templates`."""
    if templates.keys() <= {"default"}:
        return templates.get("default")
    return [{"name": name, "template": source} for name, source in templates.items()]


def _token(config: Settings, key: str) -> AddedToken:
    if isinstance(config.get(key), dict):
        return _entry(config.section(key), True)._replace(special=True)
    return AddedToken(config.text(key))


def _entry(entry: Settings, special: bool) -> AddedToken:
    special = entry.flag("special", special)
    return AddedToken(
        entry.text("content"),
        special,
        entry.flag("normalized", not special),
        *(entry.flag(name, False) for name in ("lstrip", "rstrip", "single_word")),
    )
