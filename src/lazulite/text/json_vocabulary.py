"""A tokenizer.json, run by the tokenizers library under the settings that lie beside it."""

import contextlib
import json
import re
from collections.abc import Iterable
from typing import Any

import tokenizers

from lazulite.formats import (
    Settings,
    TokenizerData,
    byte_pairs,
    splittings,
    tokenizer_config,
    tokenizer_json,
)
from lazulite.formats.tokenizer_config import AddedToken
from lazulite.text.library_errors import hiding_panics

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_BYTE_OF_LETTER = {letter: byte for byte, letter in byte_pairs.LETTER_OF_BYTE.items()}
_SMALLEST_TEKKEN = 100_001
_LONG_TEXT = 10_000  # characters
_PLACEHOLDER = 2**32 - 1
_EMPTY = {"model": {"type": "BPE", "vocab": {}, "merges": []}, "added_tokens": []}


class JsonVocabulary:
    """A `Vocabulary`. Its post-processor alone says which tokens surround a text."""

    def __init__(self, data: TokenizerData) -> None:
        name = tokenizer_config.class_name(data.config)
        with hiding_panics():
            library = _load(data)
            is_byte_level = "ByteLevel" in repr(library.pre_tokenizer) + repr(library.decoder)
            # Such files are mislabelled, and transformers too leaves them as they are.
            if name in tokenizer_config.SPACE_MARKING_CLASSES and is_byte_level:
                name = tokenizer_config.GENERIC_CLASS
            self._library = library = _configured(library, data, name)
            self.named = self._add_tokens(data, name)
            self.leading, self.trailing = self._surrounding()
        library.encode_special_tokens = data.config.flag("split_special_tokens", False)
        is_bpe = isinstance(library.model, tokenizers.models.BPE)
        if not is_bpe and data.config.flag("clean_up_tokenization_spaces", False):
            raise data.config.error(
                "clean_up_tokenization_spaces", "text is always decoded as its tokens spell it"
            )

        self.added = {
            token: AddedToken(*(getattr(entry, field) for field in AddedToken._fields))
            for token, entry in library.get_added_tokens_decoder().items()
        }
        self.size: int = max(library.get_vocab_size(False), max(self.added, default=-1) + 1)
        self._byte_level = "ByteLevel" in repr(library.decoder)
        self._byte_fallback = "ByteFallback" in repr(library.decoder)
        self._marks_spaces = "▁" in repr(library.decoder)
        self._decoder = type(library.decoder)
        self._guard = contextlib.nullcontext if _is_usual(library) else hiding_panics

    def encode(self, text: str) -> list[int]:
        with self._guard():
            if len(text) > _LONG_TEXT:  # Only the calls for batches let other threads run.
                return list(
                    self._library.encode_batch_fast([text], add_special_tokens=False)[0].ids
                )
            return list(self._library.encode(text, add_special_tokens=False).ids)

    def find(self, name: str) -> int | None:
        token: int | None = self._library.token_to_id(name)
        return token

    def name(self, token: int) -> str:
        if token in self.added:
            return self.added[token].content
        return self._library.id_to_token(token) or ""

    def spell(self, token: int, first: bool) -> bytes:
        name = self.name(token)
        if token in self.added:
            # Some vocabularies list their runs of spaces among the added tokens.
            is_marked = self._marks_spaces and not self.added[token].special
            return (name.replace("▁", " ") if is_marked else name).encode()
        if self._byte_level:
            return name.translate(_BYTE_OF_LETTER).encode("latin-1", errors="replace")
        if self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(name)):
            return bytes.fromhex(byte[1])
        if self._decoder is tokenizers.decoders.Metaspace and self._marks_spaces and not first:
            return name.replace("▁", " ").encode()
        if self._decoder is tokenizers.decoders.WordPiece:
            # Its decoder would also take the spaces away from punctuation.
            prefix = tokenizer_json.CONTINUATION
            return (name if first else f" {name}".removeprefix(f" {prefix}")).encode()
        with self._guard():
            text: str = self._library.decode([token])
            if not first:
                # Decoders treat the start of a text apart, so see what it adds after another token.
                text = self._library.decode([token, token])[len(text) :]
        return text.encode()

    def around_pair(self) -> list[tuple[int | None, int]]:
        """The tokens of a pair of texts with their types. None stands for each text in turn."""
        whole = self._library.post_process(_placeholder(), _placeholder(type_id=1))
        parts = zip(whole.ids, whole.type_ids, strict=True)
        return [(None if token == _PLACEHOLDER else token, kind) for token, kind in parts]

    def description(self) -> dict[str, Any]:
        """The parsed tokenizer.json that needs no settings to do as this one does."""
        return dict(json.loads(self._library.to_str()))

    def _add_tokens(self, data: TokenizerData, name: str) -> dict[str, int]:
        """Adds the tokens that only the settings have, and returns those with names."""
        library, config = self._library, data.config
        present = library.get_added_tokens_decoder()
        # added_tokens.json gives only the text, and so overrules nothing.
        stated = config.section("added_tokens_decoder").values
        self._add(
            entry
            for token, entry in tokenizer_config.added_tokens(config).items()
            if token not in present or len(stated.get(str(token), ())) > 1
        )
        named = {
            key: AddedToken(content)
            for key, content in tokenizer_config.default_tokens(name).items()
            if key not in config.values and self.find(content) is not None
        }
        named |= tokenizer_config.named_tokens(config)
        known = {entry.content for entry in library.get_added_tokens_decoder().values()}
        special = [*named.values(), *tokenizer_config.unnamed_tokens(config)]
        self._add(entry for entry in special if entry.content not in known)
        ids = {key: self.find(entry.content) for key, entry in named.items()}
        return {key: token for key, token in ids.items() if token is not None}

    def _add(self, entries: Iterable[AddedToken]) -> None:
        self._library.add_tokens([tokenizers.AddedToken(**entry._asdict()) for entry in entries])

    def _surrounding(self) -> tuple[list[int], list[int]]:
        whole = self._library.post_process(_placeholder())
        at = whole.ids.index(_PLACEHOLDER) if _PLACEHOLDER in whole.ids else len(whole.ids)
        return whole.ids[:at], whole.ids[at + 1 :]


def _placeholder(type_id: int = 0) -> tokenizers.Encoding:
    """A text of one token, which is no vocabulary's."""
    text = tokenizers.Encoding()
    text.pad(1, pad_id=_PLACEHOLDER, pad_type_id=type_id)
    return text


def _load(data: TokenizerData) -> tokenizers.Tokenizer:
    if isinstance(data.contents, dict) and data.contents["model"]["type"] == "BPE":
        # The library raises a bare Exception. Its reader of JSON mends or names the fault.
        with contextlib.suppress(Exception):
            return _assembled(data.contents)
    serialized = data.serialized
    try:
        _check_prefix(serialized)
        return tokenizers.Tokenizer.from_buffer(serialized)
    except ValueError as error:
        cause = str(error).removeprefix("Cannot instantiate Tokenizer from buffer: ")
        raise ValueError(
            f"{data.path} is not a valid tokenizer: {cause}. Download it again."
        ) from None


def _assembled(parsed: dict[str, Any]) -> tokenizers.Tokenizer:
    """Handing the library a vocabulary takes a quarter of the time of writing and parsing it."""
    library = tokenizers.Tokenizer.from_str(json.dumps(parsed | _EMPTY))
    library.model = tokenizers.models.BPE(**_without("type", parsed["model"]))
    library.add_tokens([tokenizers.AddedToken(**_without("id", t)) for t in parsed["added_tokens"]])
    return library


def _without(key: str, fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name != key}


def _check_prefix(serialized: bytes) -> None:
    """The library aborts the process if it cuts a character in two as it takes off this prefix."""
    if not re.search(rb'"continuing_subword_prefix"\s*:\s*"[^"]', serialized):
        return
    model = json.loads(serialized)["model"]
    for merge in model.get("merges", []):
        right = (merge.split(" ") if isinstance(merge, str) else merge)[-1]
        if not right.startswith(model["continuing_subword_prefix"]):
            raise ValueError(f"the merge {merge!r:.60} lacks the continuing_subword_prefix")


def _configured(
    library: tokenizers.Tokenizer, data: TokenizerData, name: str
) -> tokenizers.Tokenizer:
    """The tokenizer with the steps that the settings or their class `name` change."""
    config, is_bpe = data.config, isinstance(library.model, tokenizers.models.BPE)
    if name in tokenizer_config.SPACE_MARKING_CLASSES and is_bpe:
        # Added tokens are normalized as a file loads, so it must be loaded again.
        parsed = json.loads(library.to_str())
        rule = tokenizer_config.class_space_rule(config, name)
        parsed["normalizer"] = None
        parsed["pre_tokenizer"], parsed["decoder"] = byte_pairs.marked_spaces(rule)
        parsed["model"]["byte_fallback"] = True
        library = tokenizers.Tokenizer.from_str(json.dumps(parsed))
    elif name in tokenizer_config.BYTE_LEVEL_CLASSES and "add_prefix_space" in config:
        for step in _pre_tokenizers(library):
            if isinstance(step, tokenizers.pre_tokenizers.ByteLevel):
                step.add_prefix_space = config.flag("add_prefix_space", False)
    elif name == tokenizer_config.WORD_PIECE_CLASS:
        _set_casing(library.normalizer, config)
    elif name == tokenizer_config.UNIGRAM_CLASS:
        split = tokenizer_json.unigram_split(config.flag("add_prefix_space", True), True)
        library.pre_tokenizer = _stage("pre_tokenizer", split)
    elif data.cuts_as_tekken and library.get_vocab_size(False) >= _SMALLEST_TEKKEN:
        words = tokenizers.pre_tokenizers.Split(tokenizers.Regex(splittings.TEKKEN), "isolated")
        steps = [words, *_pre_tokenizers(library)[1:]]
        library.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(steps)

    # Files saved after training often keep these, which would cut, pad or vary a prompt unseen.
    library.no_truncation()
    library.no_padding()
    if is_bpe:
        library.model.dropout = None
    return library


def _set_casing(normalizer: Any, config: Settings) -> None:
    """WordPiece's settings overrule its normalizer."""
    for key, attribute in tokenizer_config.CASING.items():
        if key in config and hasattr(normalizer, attribute):
            setattr(normalizer, attribute, config.flag(key, True))


def _stage(name: str, parsed: dict[str, Any]) -> Any:
    return getattr(tokenizers.Tokenizer.from_str(json.dumps({name: parsed, **_EMPTY})), name)


def _is_usual(library: tokenizers.Tokenizer) -> bool:
    """Whether it has only the steps of well-known models. Others can panic on some texts."""
    if any(entry.lstrip for entry in library.get_added_tokens_decoder().values()):
        return False
    stages = {name: getattr(library, name) for name in ("normalizer", "pre_tokenizer", "decoder")}
    parsed = {
        name: json.loads("null" if stage is None else stage.__getstate__())
        for name, stage in stages.items()
    }
    normalizers, splits, decoders = (splittings.steps(parsed, name) for name in stages)
    if [step["type"] for step in decoders] == ["ByteLevel"]:
        has_name = splittings.splitting_name(parsed | {"model": {}}) is not None
        return has_name and normalizers in ([], [{"type": "NFC"}])
    if splits == [tokenizer_json.WORD_PIECE_SPLIT]:
        return [step["type"] for step in normalizers] == ["BertNormalizer"]
    usual = byte_pairs.marked_spaces("first")[1]["decoders"]
    return decoders in (usual, usual[:-1]) and all(
        map(splittings.only_marks_spaces, normalizers + splits)
    )


def _pre_tokenizers(library: tokenizers.Tokenizer) -> list[Any]:
    outer: Any = library.pre_tokenizer
    return list(outer) if type(outer).__name__ == "Sequence" else [outer]
