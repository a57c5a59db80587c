"""BPE tokenizers in the form of tokenizer.json, built from other forms."""

import base64
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lazulite.formats.checkpoint import TokenizerData
from lazulite.formats.settings import Settings
from lazulite.formats.splittings import SPLITTINGS, Splitting
from lazulite.formats.tokenizer_config import AddedToken, SpaceRule
from lazulite.formats.tokenizer_json import Frame, tokenizer_json

# Byte-level vocabularies spell the printable bytes as themselves, and the others from U+0100 up.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
LETTER_OF_BYTE = {byte: 256 + index for index, byte in enumerate(_UNPRINTABLE)}

_LONGEST_TOKEN = 1024  # Finding its merges takes time in the square of its length.


def possible_merges(tokens: Sequence[str]) -> list[tuple[str, str]]:
    """Every pair of `tokens` that spells another, in the order of the tokens that they spell."""
    known = set(tokens)
    return [
        (name[:cut], name[cut:])
        for name in tokens
        for cut in range(1, len(name))
        if name[:cut] in known and name[cut:] in known
    ]


def byte_pair_stages(
    tokens: Sequence[str], merges: list[tuple[str, str]], splitting: Splitting
) -> dict[str, Any]:
    """The stages of `tokenizer_json` for a vocabulary that merges pairs."""
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in splitting.patterns
    ]
    stages: dict[str, Any] = {
        "normalizer": {"type": "NFC"} if splitting.normalizes else None,
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [*splits, byte_level | {"use_regex": False}],
        },
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "ignore_merges": splitting.whole_words,
            "vocab": {name: token for token, name in enumerate(tokens)},
            "merges": merges,
        },
    }
    if not splitting.byte_level:
        marking, stages["decoder"] = marked_spaces("first" if splitting.space_first else "never")
        stages["pre_tokenizer"]["pretokenizers"] = [marking, *splits]
        stages["model"]["byte_fallback"] = True
    return stages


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
    stages = byte_pair_stages(tokens + specials, merges, SPLITTINGS["llama-bpe"])
    contents = tokenizer_json(tokens + specials, added, Frame(leading=len(tokens)), **stages)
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
