"""From texts, and pairs of them, to the tokens that a model can take."""

import os
from collections.abc import Sequence
from operator import index as as_index
from pathlib import Path
from typing import NamedTuple

from lazulite.files.text import parse_json, read_text
from lazulite.formats import TokenizerData, tokenizer_config
from lazulite.text.json_vocabulary import JsonVocabulary
from lazulite.text.library_errors import blaming, require_characters
from lazulite.text.vocabulary import open_vocabulary

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")


class Encoded(NamedTuple):
    """A text or a pair as the model takes it.

    Attributes:
        tokens: With the special tokens around it.
        cut: How many tokens were dropped to make it fit.
        types: For a pair, which text each token is in, if the model is told.
        unpooled: How many of the first tokens are a prompt that the pooling leaves out.
    """

    tokens: list[int]
    cut: int = 0
    types: list[int] | None = None
    unpooled: int = 0


class TooLong(ValueError):
    """Text number `index`, from 0, has `length` tokens, and the model takes `limit`."""

    def __init__(self, index: int, length: int, limit: int) -> None:
        super().__init__(index, length, limit)
        self.index, self.length, self.limit = index, length, limit

    def __str__(self) -> str:
        return (
            f"Text {self.index + 1:,} needs {self.length:,} tokens, but the model takes "
            f"{self.limit:,}. Split it, or ask for it to be truncated."
        )


class Reader:
    """A tokenizer with a model's limits. It cuts a text only if it is asked to."""

    def __init__(
        self, data: TokenizerData, vocab_size: int, max_length: int, lowercases: bool
    ) -> None:
        with blaming(data.path):
            self._vocabulary = vocabulary = open_vocabulary(data)
        self._path, self._vocab_size, self.max_length = data.path, vocab_size, max_length
        self._lowercases = lowercases and vocabulary.encode("A") != vocabulary.encode("a")
        self._keeps_end = data.config.text("truncation_side", "right") == "left"
        is_word_piece = (
            tokenizer_config.class_name(data.config) == tokenizer_config.WORD_PIECE_CLASS
        )
        names = data.config.get("model_input_names", ["token_type_ids"] * is_word_piece)
        self._tells_types = "token_type_ids" in str(names)

    def text(self, text: str | Sequence[int], index: int, truncate: bool) -> Encoded:
        """Token ids are taken as they are, with no special tokens added."""
        if isinstance(text, str):
            before, after = self._vocabulary.leading, self._vocabulary.trailing
            tokens = self._encode(text, index)
        else:
            before, after, tokens = (), (), self._given(text, index)
        room = self._room(len(before) + len(after), len(tokens), index, truncate)
        whole = [*before, *self._shortened(tokens, room), *after]
        if not whole:
            raise ValueError(f"Text {index + 1:,} is empty, and the model adds no token to it.")
        return Encoded(whole, max(len(tokens) - room, 0))

    def pairs(self, query: str, texts: Sequence[str], truncate: bool) -> list[Encoded]:
        """`query` with each text. The longer of the two is cut first."""
        if not isinstance(self._vocabulary, JsonVocabulary):
            raise ValueError(
                f"{self._path} does not say how texts are paired. Use a tokenizer.json."
            )
        with blaming(self._path):
            layout = self._vocabulary.around_pair()
        if [token for token, _ in layout].count(None) != 2:
            raise ValueError(f"{self._path} has a post_processor that does not pair two texts.")
        first, pairs = self._encode(query, None), []
        for index, text in enumerate(texts):
            second = self._encode(text, index)
            length = len(first) + len(second)
            room = self._room(len(layout) - 2, length, index, truncate)
            parts = map(self._shortened, (first, second), _shares(len(first), len(second), room))
            runs = [(next(parts) if token is None else [token], kind) for token, kind in layout]
            tokens = [token for run, _ in runs for token in run]
            types = [kind for run, kind in runs for _ in run] if self._tells_types else None
            pairs.append(Encoded(tokens, max(length - room, 0), types))
        return pairs

    def prompt_length(self, prompt: str) -> int:
        """How many of a text's first tokens come from `prompt`, or before it."""
        return len(self._vocabulary.leading) + len(self._encode(prompt, None))

    def _encode(self, text: str, index: int | None) -> list[int]:
        name = "The query or prompt" if index is None else f"Text {index + 1:,}"
        if not isinstance(text, str):
            raise ValueError(f"{name} must be a string, not {type(text).__name__}.")
        require_characters(text, name)
        with blaming(self._path):
            tokens = self._vocabulary.encode(text.lower() if self._lowercases else text)
        if (largest := max(tokens, default=0)) >= self._vocab_size:
            raise ValueError(
                f"{name} holds {self._vocabulary.name(largest)!r}, which the model has no "
                "embedding for. Check that the tokenizer is this model's."
            )
        return tokens

    def _given(self, text: Sequence[int], index: int) -> list[int]:
        try:
            tokens = [as_index(token) for token in text]
        except TypeError:
            tokens = [-1]
        if isinstance(text, bytes) or not all(0 <= token < self._vocab_size for token in tokens):
            raise ValueError(
                f"Text {index + 1:,} must be a string, or a list of token ids from 0 to "
                f"{self._vocab_size - 1:,}."
            )
        return tokens

    def _room(self, special: int, length: int, index: int, truncate: bool) -> int:
        """How many tokens fit beside the `special` ones."""
        room = self.max_length - special
        if length > room and (not truncate or room < 1):
            raise TooLong(index, special + length, self.max_length)
        return room

    def _shortened(self, tokens: list[int], count: int) -> list[int]:
        return tokens[max(len(tokens) - count, 0) :] if self._keeps_end else tokens[:count]


def _shares(first: int, second: int, room: int) -> tuple[int, int]:
    """The shorter text keeps up to half of the room, and the other gets the rest."""
    shorter = min(first, second, room // 2)
    return (shorter, room - shorter) if first <= second else (room - shorter, shorter)


def read_texts(path: str | os.PathLike[str]) -> list[str]:
    """The texts in a file, one on each line. A blank line between others is an empty text.

    A .json or .jsonl file holds strings, or objects with "text".
    """
    return parse_texts(read_text(Path(path).expanduser()), os.fspath(path))


def parse_texts(contents: str, origin: str) -> list[str]:
    """The same for what a file holds. The suffix of `origin` tells its layout."""
    if not contents.strip():
        raise ValueError(f"{origin} holds no texts. Write one on each line.")
    if Path(origin).suffix.lower() not in _JSON_SUFFIXES:
        # Blank lines at the end are no texts.
        return contents.split("\n")[: contents.rstrip().count("\n") + 1]
    entries = parse_json(contents, origin)
    if len(entries) == 1 and isinstance(entries[0], list) and entries[0]:
        entries = entries[0]
    texts = []
    for number, entry in enumerate(entries, 1):
        if not isinstance(text := entry.get("text") if isinstance(entry, dict) else entry, str):
            raise ValueError(f'Entry {number:,} of {origin} must be a string or {{"text": "..."}}.')
        texts.append(text)
    return texts
