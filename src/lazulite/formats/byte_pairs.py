"""BPE tokenizers in the form of tokenizer.json, built from other forms."""

import base64
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lazulite.formats.checkpoint import TokenizerData
from lazulite.formats.settings import Settings
from lazulite.formats.tokenizer_config import AddedToken, SpaceRule

# Byte-level vocabularies spell the printable bytes as themselves, and the others from U+0100 up.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
LETTER_OF_BYTE = {byte: 256 + index for index, byte in enumerate(_UNPRINTABLE)}

_LONGEST_TOKEN = 1024  # Finding its merges takes time in the square of its length.

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CL100K = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@dataclass(frozen=True)
class Splitting:
    """How text is cut into words before merging: by each of `patterns` in turn.

    With `whole_words`, a word that is in the vocabulary is taken as it is. Unless `byte_level`,
    the tokens are spelled as sentencepiece's are, and `space_first` puts a space before the text.
    """

    patterns: tuple[str, ...]
    whole_words: bool = False
    normalizes: bool = False
    byte_level: bool = True
    space_first: bool = False


_DIGITS_APART = Splitting((r"\p{N}", _GPT2))
_WHOLE_WORDS = Splitting((_CL100K,), whole_words=True)
_ONE_DIGIT = Splitting((_CL100K.replace("{1,3}", ""),), normalizes=True)
_LINES = r"[^\n]+|[\n]+"
# GGUF's names for the two kinds of vocabulary.
PIECES_KIND, BYTE_PAIRS_KIND = "llama", "gpt2"
PIECES_BY_LINE = "domyn-small"
# Under llama.cpp's names. An export takes the first that fits.
SPLITTINGS = {
    "gpt-2": Splitting((_GPT2,)),
    **dict.fromkeys(("smollm", "starcoder", "refact"), _DIGITS_APART),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3", "lfm2"), _WHOLE_WORDS),
    **dict.fromkeys(("smaug-bpe", "dbrx"), Splitting((_CL100K,))),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _ONE_DIGIT),
    "tekken": Splitting((TEKKEN,), whole_words=True),
    "default": Splitting((r"[\p{P}\$\+<=>\^~\|]+", _GPT2, r"\p{N}+", "[0-9][0-9][0-9]")),
    PIECES_BY_LINE: Splitting((_LINES,), byte_level=False),
}


def steps(tokenizer: Mapping[str, Any], stage: str) -> list[dict[str, Any]]:
    """The steps of the normalizer, the pre_tokenizer or the decoder of a parsed tokenizer.json."""
    outer = tokenizer.get(stage)
    if not outer or outer["type"] != "Sequence":
        return [outer] if outer else []
    inner = outer[stage.replace("_", "") + "s"]
    return [step for part in inner for step in steps({stage: part}, stage)]


def splitting_name(tokenizer: Mapping[str, Any]) -> str | None:
    """llama.cpp's name for the way in which a byte-level tokenizer.json cuts text, if any."""
    patterns = []
    for step in steps(tokenizer, "pre_tokenizer"):
        match step:
            case {"type": "ByteLevel", "add_prefix_space": False}:
                patterns += [_GPT2] if step.get("use_regex", True) else []
            case {"type": "Digits", "individual_digits": True}:
                patterns.append(r"\p{N}")
            case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}:
                patterns.append(pattern)
            case _:
                return None
    fitting = [
        name
        for name, way in SPLITTINGS.items()
        if way.byte_level and way.patterns == tuple(patterns)
    ]
    whole_words = bool(tokenizer["model"].get("ignore_merges"))
    return min(fitting, key=lambda name: SPLITTINGS[name].whole_words != whole_words, default=None)


def only_marks_spaces(step: dict[str, Any]) -> bool:
    """Whether a normalizer's or a pre-tokenizer's step is one of a vocabulary like LLaMA's."""
    match step:
        case (
            {"type": "Prepend", "prepend": "▁"}
            | {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
            | {"type": "Replace", "pattern": {"Regex": "\\A▁"}, "content": "▁▁"}
            | {"type": "Metaspace", "replacement": "▁"}
            # It follows the marking of spaces, and so finds none.
            | {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious"}
        ):
            return True
    return step.get("pattern") == {"Regex": _LINES} and step["type"] == "Split"


def possible_merges(tokens: Sequence[str]) -> list[tuple[str, str]]:
    """Every pair of `tokens` that spells another, in the order of the tokens that they spell."""
    known = set(tokens)
    return [
        (name[:cut], name[cut:])
        for name in tokens
        for cut in range(1, len(name))
        if name[:cut] in known and name[cut:] in known
    ]


def byte_pair_json(
    tokens: Sequence[str],
    merges: list[tuple[str, str]],
    added: Mapping[int, AddedToken],
    splitting: Splitting,
    leading_token: int | None,
    trailing_token: int | None = None,
) -> dict[str, Any]:
    """A parsed tokenizer.json, which puts the leading and the trailing token around each text."""
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in splitting.patterns
    ]
    flags = ("special", "single_word", "lstrip", "rstrip", "normalized")
    tokenizer: dict[str, Any] = {
        "version": "1.0",
        "added_tokens": [
            {"id": token, "content": entry.content} | {flag: getattr(entry, flag) for flag in flags}
            for token, entry in added.items()
        ],
        "normalizer": {"type": "NFC"} if splitting.normalizes else None,
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [*splits, byte_level | {"use_regex": False}],
        },
        "post_processor": _surrounding(tokens, leading_token, trailing_token),
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "ignore_merges": splitting.whole_words,
            "vocab": {name: token for token, name in enumerate(tokens)},
            "merges": merges,
        },
    }
    if not splitting.byte_level:
        marking, tokenizer["decoder"] = marked_spaces("first" if splitting.space_first else "never")
        tokenizer["pre_tokenizer"]["pretokenizers"] = [marking, *splits]
        tokenizer["model"]["byte_fallback"] = True
    return tokenizer


def marked_spaces(rule: SpaceRule) -> tuple[dict[str, Any], dict[str, Any]]:
    """The pre-tokenizer and the decoder of a vocabulary that spells a space as "▁"."""
    decoders: list[dict[str, Any]] = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if rule != "never":
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    marking = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": rule, "split": False}
    return marking, {"type": "Sequence", "decoders": decoders}


def _surrounding(
    tokens: Sequence[str], leading: int | None, trailing: int | None
) -> dict[str, Any] | None:
    names = {tokens[token]: token for token in (leading, trailing) if token is not None}

    def special(token: int | None, n: int) -> list[dict[str, Any]]:
        return [] if token is None else [{"SpecialToken": {"id": tokens[token], "type_id": n}}]

    first, second = (
        [*special(leading, n), {"Sequence": {"id": text, "type_id": n}}, *special(trailing, n)]
        for n, text in enumerate("AB")
    )
    table = {name: {"id": name, "ids": [token], "tokens": [name]} for name, token in names.items()}
    processor = {"single": first, "pair": first + second, "special_tokens": table}
    return {"type": "TemplateProcessing", **processor} if names else None


def is_tiktoken(data: bytes) -> bool:
    """Whether a tokenizer.model has LLaMA 3's form: a token in base 64 and its rank a line."""
    return re.match(rb"(\xef\xbb\xbf)?[A-Za-z0-9+/]+=* \d+\r?\n", data) is not None


def from_tiktoken(path: Path, text: str, config: Settings, *, before_3_1: bool) -> TokenizerData:
    """LLaMA 3's tokenizer. The file leaves its special tokens and its splitting to Meta's code."""
    ranks = {}
    for number, line in enumerate(text.splitlines(), 1):
        try:
            if line.strip():
                encoded, rank = line.split()
                spelling = base64.b64decode(encoded, validate=True).decode("latin-1")
                if len(spelling) > _LONGEST_TOKEN:
                    raise ValueError
                ranks[spelling.translate(LETTER_OF_BYTE)] = int(rank)
        except ValueError:
            raise ValueError(
                f"{path} has no token and rank on line {number:,}. Download it again."
            ) from None
    tokens = sorted(ranks, key=ranks.__getitem__)
    if [ranks[name] for name in tokens] != list(range(max(len(tokens), 256))):
        raise ValueError(f"{path} lacks some tokens, or repeats some. Download it again.")

    merges = possible_merges(tokens)
    specials = _tiktoken_specials(before_3_1)
    added = dict(enumerate(map(AddedToken, specials), len(tokens)))
    contents = byte_pair_json(
        tokens + specials, merges, added, _WHOLE_WORDS, leading_token=len(tokens)
    )
    stated = {key: value for key, value in config.values.items() if value is not None}
    ends = [specials.index(name) for name in _TIKTOKEN_ENDS if name in specials]
    return TokenizerData(
        path,
        "tokenizers",
        contents,
        Settings(config.origin, {"bos_token": specials[0], "eos_token": specials[1], **stated}),
        end_tokens=tuple(len(tokens) + index for index in ends),
    )


_TIKTOKEN_ENDS = ("<|end_of_text|>", "<|eom_id|>", "<|eot_id|>")


def _tiktoken_specials(before_3_1: bool) -> list[str]:
    named = {0: "begin_of_text", 1: "end_of_text", 6: "start_header_id", 7: "end_header_id"}
    named[9] = "eot_id"
    if not before_3_1:
        named |= {4: "finetune_right_pad_id", 8: "eom_id", 10: "python_tag"}
    reserved = (f"reserved_special_token_{number}" for number in range(256))
    return [f"<|{named.get(index) or next(reserved)}|>" for index in range(256)]
