"""How BPE tokenizers cut text into words before merging, and llama.cpp's name for each way."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Splitting:
    """How text is cut into words before merging: by each of `patterns` in turn.

    With `whole_words`, a word that is in the vocabulary is taken as it is. Unless `byte_level`,
    the tokens are spelled as sentencepiece's are, and `space_first` puts a space before the text.

    One that `normalizes` applies NFC first. llama.cpp never does, and runs the models of those that
    `may_normalize` without, which only changes how an accent is encoded.
    """

    patterns: tuple[str, ...]
    whole_words: bool = False
    normalizes: bool = False
    may_normalize: bool = False
    byte_level: bool = True
    space_first: bool = False


LINES = r"[^\n]+|[\n]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_SUFFIXES = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _by_letters(digits: str, letter: str = r"\p{L}", marks: str = "") -> str:
    symbols = rf" ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*"
    return "|".join((_SUFFIXES, f"{_LEAD}{letter}+", digits, symbols, _SPACES))


def _by_case(digits: str, suffix: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return "|".join((words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES))


_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CL100K = _by_letters(_THREE_DIGITS)
_O200K = _by_case(_THREE_DIGITS, f"{_SUFFIXES}?")
TEKKEN = _by_case(_DIGIT)

# DeepSeek's first tokenizer lists the letters that have a case, as an older Unicode had them.
_CASED = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af"
    "\u0370-\u0373\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1"
    "\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd"
    "\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d"
    "\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4"
    "\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec"
    "\u1ff2-\u1ff4\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128"
    "\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b"
    "\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787"
    "\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"
    "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2"
    "\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_PUNCTUATION = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"
_EASTERN = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"
_MARKED_WORDS = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}"
)

PIECES_BY_LINE = "domyn-small"
# An export takes the first name that fits.
_NAMES = {
    "gpt-2 phi-2 roberta-bpe mellum gigachat exaone4 granite-docling": Splitting((_WORDS,)),
    "olmo mpt": Splitting((_WORDS,), may_normalize=True),
    "smollm starcoder refact codeshell exaone minerva-7b": Splitting((_DIGIT, _WORDS)),
    "command-r": Splitting((_DIGIT, _WORDS), may_normalize=True),
    "llama-bpe llama3 llama-v3 lfm2 falcon3 falcon-h1": Splitting((_CL100K,), whole_words=True),
    "dbrx smaug-bpe": Splitting((_CL100K,)),
    "qwen2 deepseek-r1-qwen f2llmv2": Splitting(
        (_by_letters(_DIGIT),), normalizes=True, may_normalize=True
    ),
    "stablelm2 megrez": Splitting((_by_letters(_DIGIT),)),
    "qwen35": Splitting((_by_letters(_DIGIT, r"[\p{L}\p{M}]", r"\p{M}"),), may_normalize=True),
    "tekken pixtral": Splitting((TEKKEN,), whole_words=True),
    "gpt-4o llama4": Splitting((_O200K,)),
    "deepseek-v3": Splitting((_THREE_DIGITS, _HAN_AND_KANA, _MARKED_WORDS)),
    "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _EASTERN, _DIGIT)),
    "deepseek-llm": Splitting(
        (r"[\r\n]", rf"\s?[{_CASED}]+", _PUNCTUATION, r"\s+$", _EASTERN, r"\p{N}+")
    ),
    "falcon": Splitting((r"[\p{P}\$\+<=>\^~\|`]+", _WORDS, "[0-9][0-9][0-9]")),
    "default": Splitting((r"[\p{P}\$\+<=>\^~\|]+", _WORDS, r"\p{N}+", "[0-9][0-9][0-9]")),
    f"{PIECES_BY_LINE} gemma4": Splitting((LINES,), byte_level=False),
}
SPLITTINGS = {name: way for names, way in _NAMES.items() for name in names.split()}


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
                patterns += [_WORDS] if step.get("use_regex", True) else []
            case {"type": "Digits", "individual_digits": True}:
                patterns.append(_DIGIT)
            case {"type": "Split", "pattern": {"Regex": pattern}} if _isolates(step):
                patterns.append(pattern.replace("\r", r"\r").replace("\n", r"\n"))
            case _:
                return None
    whole_words = bool(tokenizer["model"].get("ignore_merges"))
    normalizes = {"type": "NFC"} in steps(tokenizer, "normalizer")
    faults = {
        name: (normalizes and not way.may_normalize, way.whole_words != whole_words)
        for name, way in SPLITTINGS.items()
        if way.byte_level and way.patterns == tuple(patterns)
    }
    return min(faults, key=faults.__getitem__, default=None)


def _isolates(split: Mapping[str, Any]) -> bool:
    """Removing what lies between the matches comes to the same, if they leave nothing between."""
    leaves_nothing = split["pattern"]["Regex"] in (_CL100K, _O200K, _by_letters(_DIGIT))
    keeps_matches = split["behavior"] == "Removed" and split.get("invert", False)
    return split["behavior"] == "Isolated" or (keeps_matches and leaves_nothing)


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
    return step.get("pattern") == {"Regex": LINES} and step["type"] == "Split"
