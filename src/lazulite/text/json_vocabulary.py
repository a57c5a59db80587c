"""A tokenizer.json, run by the tokenizers library under the settings that lie beside it."""

import json
import re
from collections.abc import Iterable
from typing import Any

import tokenizers

from lazulite.formats import TokenizerData, byte_pairs, tokenizer_config
from lazulite.formats.tokenizer_config import AddedToken
from lazulite.text.library_errors import hiding_panics

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_BYTE_OF_LETTER = {letter: byte for byte, letter in byte_pairs.LETTER_OF_BYTE.items()}
_SMALLEST_TEKKEN = 100_001


class JsonVocabulary:
    """A `Vocabulary`. Its post-processor alone says which tokens surround a text."""

    def __init__(self, data: TokenizerData) -> None:
        name = tokenizer_config.class_name(data.config, data.model_type)
        with hiding_panics():
            self._library = library = _load(data, name)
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

    def encode(self, text: str) -> list[int]:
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
            return name.encode()
        if self._byte_level:
            return name.translate(_BYTE_OF_LETTER).encode("latin-1", errors="replace")
        if self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(name)):
            return bytes.fromhex(byte[1])
        text: str = self._library.decode([token])
        if not first:
            # Decoders treat the start of a text apart, so see what the token adds after another.
            text = self._library.decode([token, token])[len(text) :]
        return text.encode()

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
        # A text that every vocabulary has a token for.
        text = tokenizers.Encoding()
        text.pad(1)
        whole = self._library.post_process(text)
        at = whole.attention_mask.index(0) if 0 in whole.attention_mask else len(whole.ids)
        return whole.ids[:at], whole.ids[at + 1 :]


def _load(data: TokenizerData, name: str) -> tokenizers.Tokenizer:
    """The library's tokenizer, with the steps that the settings or their class `name` change."""
    try:
        library = tokenizers.Tokenizer.from_buffer(data.serialized)
    except ValueError as error:
        cause = str(error).removeprefix("Cannot instantiate Tokenizer from buffer: ")
        raise ValueError(
            f"{data.path} is not a valid tokenizer: {cause}. Download it again."
        ) from None
    config, model = data.config, library.model
    is_bpe = isinstance(model, tokenizers.models.BPE)
    is_byte_level = "ByteLevel" in repr(library.pre_tokenizer) + repr(library.decoder)

    if name in tokenizer_config.LLAMA_CLASSES and is_bpe and not is_byte_level:
        # Added tokens are normalized as a file loads, so it must be loaded again.
        parsed = json.loads(library.to_str())
        rule = tokenizer_config.llama_space_rule(config, name)
        parsed["normalizer"] = None
        parsed["pre_tokenizer"], parsed["decoder"] = byte_pairs.marked_spaces(rule)
        parsed["model"]["byte_fallback"] = True
        library = tokenizers.Tokenizer.from_str(json.dumps(parsed))
    elif name in tokenizer_config.BYTE_LEVEL_CLASSES and "add_prefix_space" in config:
        for step in _pre_tokenizers(library):
            if isinstance(step, tokenizers.pre_tokenizers.ByteLevel):
                step.add_prefix_space = config.flag("add_prefix_space", False)
    elif (
        data.model_type == "mistral"
        and config.flag("fix_mistral_regex", False)
        and library.get_vocab_size(False) >= _SMALLEST_TEKKEN
    ):
        words = tokenizers.pre_tokenizers.Split(tokenizers.Regex(byte_pairs.TEKKEN), "isolated")
        steps = [words, *_pre_tokenizers(library)[1:]]
        library.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(steps)

    # Files saved after training often keep these, which would cut, pad or vary a prompt unseen.
    library.no_truncation()
    library.no_padding()
    if is_bpe:
        library.model.dropout = None
    return library


def _pre_tokenizers(library: tokenizers.Tokenizer) -> list[Any]:
    outer = library.pre_tokenizer
    return list(outer) if isinstance(outer, tokenizers.pre_tokenizers.Sequence) else [outer]
