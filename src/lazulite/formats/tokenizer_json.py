"""Tokenizers in the form of a parsed tokenizer.json: what all have, and WordPiece and Unigram."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from lazulite.formats.tokenizer_config import AddedToken

WORD_PIECE_SPLIT = {"type": "BertPreTokenizer"}
CONTINUATION = "##"
_LONGEST_WORD = 100


class Frame(NamedTuple):
    """The tokens before and after each text, and another between the two texts of a pair.

    `second_type` is the token type of a pair's second text.
    """

    leading: int | None = None
    trailing: int | None = None
    between: int | None = None
    second_type: int = 0


def tokenizer_json(
    tokens: Sequence[str], added: Mapping[int, AddedToken], frame: Frame, **stages: Any
) -> dict[str, Any]:
    """A tokenizer with these `stages`: its model, normalizer, pre_tokenizer and decoder."""
    return {
        "version": "1.0",
        "added_tokens": [{"id": token, **entry._asdict()} for token, entry in added.items()],
        "post_processor": _post_processor(tokens, frame),
        **stages,
    }


def word_piece_normalizer(lowercase: bool, strip_accents: bool | None) -> dict[str, Any]:
    """With None, accents are stripped where text is lower-cased."""
    fixed = {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True}
    return {**fixed, "strip_accents": strip_accents, "lowercase": lowercase}


def word_piece_stages(tokens: Sequence[str], unknown: str, normalizer: Any) -> dict[str, Any]:
    """A vocabulary that cuts each word into the longest tokens that it begins with."""
    model = {
        "type": "WordPiece",
        "unk_token": unknown,
        "continuing_subword_prefix": CONTINUATION,
        "max_input_chars_per_word": _LONGEST_WORD,
        "vocab": {name: token for token, name in enumerate(tokens)},
    }
    decoder = {"type": "WordPiece", "prefix": CONTINUATION, "cleanup": False}
    return {
        "model": model,
        "normalizer": normalizer,
        "pre_tokenizer": WORD_PIECE_SPLIT,
        "decoder": decoder,
    }


def unigram_stages(
    pieces: Sequence[tuple[str, float]],
    unknown: int,
    replacements: bytes,
    *,
    space_prefix: bool,
    joins_spaces: bool,
) -> dict[str, Any]:
    """sentencepiece's unigram model. `replacements` is its compiled table of characters."""
    table = {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(replacements).decode()}
    normalizers: list[dict[str, Any]] = [table] if replacements else []
    if space_prefix and not joins_spaces:
        # Metaspace would put none before a text that begins with one.
        normalizers.append({"type": "Prepend", "prepend": "▁"})
    return {
        "model": {"type": "Unigram", "unk_id": unknown, "vocab": pieces, "byte_fallback": False},
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": unigram_split(space_prefix, joins_spaces),
        "decoder": _metaspace(space_prefix),
    }


def unigram_split(space_prefix: bool, joins_spaces: bool) -> dict[str, Any]:
    """With `joins_spaces`, a run of spaces counts as one, and those around a text as none."""
    words = [{"type": "WhitespaceSplit"}] if joins_spaces else []
    return {"type": "Sequence", "pretokenizers": [*words, _metaspace(space_prefix)]}


def _metaspace(space_prefix: bool) -> dict[str, Any]:
    scheme = "always" if space_prefix else "never"
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": True}


def _post_processor(tokens: Sequence[str], frame: Frame) -> dict[str, Any] | None:
    def special(token: int | None, kind: int) -> list[dict[str, Any]]:
        return [] if token is None else [{"SpecialToken": {"id": tokens[token], "type_id": kind}}]

    def text(name: str, before: int | None, kind: int) -> list[dict[str, Any]]:
        own = {"Sequence": {"id": name, "type_id": kind}}
        return [*special(before, kind), own, *special(frame.trailing, kind)]

    used = {tokens[t]: t for t in (frame.leading, frame.trailing, frame.between) if t is not None}
    table = {name: {"id": name, "ids": [token], "tokens": [name]} for name, token in used.items()}
    single = text("A", frame.leading, 0)
    pair = single + text("B", frame.between, frame.second_type)
    processor = {"single": single, "pair": pair, "special_tokens": table}
    return {"type": "TemplateProcessing", **processor} if used else None
