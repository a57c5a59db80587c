"""Data that has been tokenized into a file, from which it is mapped."""

import json
import logging
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np
from numpy.typing import NDArray

from lazulite.files.atomic import atomic_write
from lazulite.text import Tokenizer
from lazulite.train.language.documents import Documents
from lazulite.train.language.encoding import encode_blocks, encode_row
from lazulite.train.task import digest

# A word of the file is a token, with two flags above it.
Words: TypeAlias = NDArray[np.uint32]
TARGET = np.uint32(1 << 31)
TOKEN = np.uint32((1 << 30) - 1)
_FIRST = np.uint32(1 << 30)

_LOGGER = logging.getLogger(__name__)
_SCANNED = 1 << 24
EXAMPLES_VERSION = 2


class Windows:
    """A long text as examples of `context` targets each, which follow BOS if the model has one."""

    def __init__(self, words: Words, context: int, bos: list[int], characters: int) -> None:
        self._words, self._bos = words, bos
        self._targets = len(words) - 1
        self.context = min(context, self._targets)
        self.characters_per_target = characters / max(self._targets, 1)

    def __len__(self) -> int:
        return -(-self._targets // self.context) if self._targets > 0 else 0

    @property
    def longest(self) -> int:
        """The most inputs that an example has."""
        return self.context

    def example(self, index: int, epoch: int | None) -> Words:
        """For scoring, `epoch` is None, and each token is a target in exactly one example."""
        start = index * self.context
        if epoch is not None:
            # Each pass cuts the text elsewhere: a golden-ratio step spreads the cuts evenly.
            shift = int(epoch * 0.618034 % 1 * self.context)
            start = min(start + shift, self._targets - self.context)
        window = self._words[start : start + self.context + 1] | TARGET
        window[: len(self._bos)] = self._bos
        return window


class Rows:
    """Examples of different lengths, of which none has more inputs than its `context`."""

    characters_per_target = None

    def __init__(self, words: Words, context: int) -> None:
        self._words = words
        scans = range(0, len(words), _SCANNED)
        starts = [at + np.flatnonzero(words[at : at + _SCANNED] & _FIRST) for at in scans]
        self._bounds = np.concatenate([*starts, [len(words)]])
        self.context = max(context, self.longest)

    def __len__(self) -> int:
        return len(self._bounds) - 1

    @property
    def longest(self) -> int:
        """The most inputs that an example has."""
        return int(np.diff(self._bounds).max(initial=1)) - 1

    def example(self, index: int, epoch: int | None) -> Words:
        """The same in every pass."""
        return self._words[self._bounds[index] : self._bounds[index + 1]]


Examples: TypeAlias = Windows | Rows


@dataclass
class _Summary:
    words: int = 0
    characters: int = 0
    largest_token: int = 0
    # For each kind of trouble, how many rows had it, and where the first is.
    troubles: dict[str, tuple[int, str]] = field(default_factory=dict)

    def note(self, trouble: str, place: str) -> None:
        # Rows may each have fields of their own.
        if trouble not in self.troubles and trouble.startswith("with") and len(self.troubles) > 9:
            trouble = "with yet other fields, which are not read"
        count, first = self.troubles.get(trouble, (0, place))
        self.troubles[trouble] = count + 1, first


@dataclass(frozen=True)
class Tokenization:
    """Turns documents into examples, once: a file in `cache` is named after all that made it.

    Attributes:
        context: The length of the pieces into which plain text is cut.
        limit: The length at which a row with a prompt is cut, if there is one.
        version: A resumed run names that of its first start, and so finds the same file.
    """

    tokenizer: Tokenizer
    tokenizer_digest: str
    vocab_size: int
    context: int
    mask_prompt: bool
    cache: Path
    limit: int | None = None
    version: int = EXAMPLES_VERSION

    def examples(self, documents: Documents) -> Examples:
        """The examples in `documents`. Rows that were skipped or cut are reported."""
        makings = [documents.fraction, documents.held_out, documents.seed, documents.has_rows]
        makings += [self.context, self.mask_prompt, self.version]
        makings += [self.limit or 0] if self.version > 1 else []
        key = digest(documents.digest, self.tokenizer_digest, json.dumps(makings))
        path = self.cache / f"{key.partition(':')[2]}.tokens"
        summary = _cached(path) or self._write(documents, path)
        if summary.largest_token >= self.vocab_size:
            raise ValueError(
                f"{documents.path} needs token {summary.largest_token}, but the model has only "
                f"{self.vocab_size}. Use the model's own tokenizer."
            )
        for trouble, (count, first) in summary.troubles.items():
            rows = f"1 row ({first})" if count == 1 else f"{count:,} rows (first at {first})"
            _LOGGER.warning("%s: %s %s.", documents.path, rows, trouble)
        words = np.memmap(path, "<u4", "r") if summary.words else np.empty(0, np.uint32)
        if documents.has_rows:
            return Rows(words, self.context)
        return Windows(words, self.context, self.tokenizer.encode_prompt(""), summary.characters)

    def _write(self, documents: Documents, path: Path) -> _Summary:
        self.cache.mkdir(exist_ok=True)
        summary = _Summary()
        encode = self._row_words if documents.has_rows else self._text_words
        with atomic_write(path) as file:
            for words in encode(documents, summary):
                _append(file, words, summary)
        with atomic_write(path.with_suffix(".json")) as file:
            file.write(json.dumps(asdict(summary)).encode())
        return summary

    def _text_words(self, documents: Documents, summary: _Summary) -> Iterator[Words]:
        for block, tokens in encode_blocks(self.tokenizer, documents.blocks()):
            summary.characters += len(block)
            yield np.array(tokens, np.uint32)

    def _row_words(self, documents: Documents, summary: _Summary) -> Iterator[Words]:
        most = math.inf if self.limit is None else self.limit + 1
        within = f"the context of {self.limit or 0:,} tokens"
        for place, row in documents.rows():
            try:
                examples = encode_row(self.tokenizer, row, most, self.mask_prompt)
            except ValueError as error:
                raise ValueError(f"At {place} of {documents.path}: {error}") from None
            pieces: list[Words] = []
            for example in examples:
                words = np.array(example.tokens, np.uint32) | np.array(example.is_target) * TARGET
                # Plain text can go on in another example; an answer is nothing without its prompt.
                if "text" in row:
                    starts = range(0, len(words) - 1, self.context)
                    pieces += [words[at : at + self.context + 1].copy() for at in starts]
                else:
                    pieces.append(words[: int(min(most, len(words)))])
            pieces = [piece for piece in pieces if (piece[1:] & TARGET).any()]

            cut = "text" not in row and any(example.needed > most for example in examples)
            troubles = sorted({note for example in examples for note in example.notes})
            troubles += [
                f"with {json.dumps(name):.40}, which is not read" for name in row.get("unread", ())
            ]
            if cut and pieces:
                troubles.append(f"cut short, with the end of an answer lost, at {within}")
            elif cut:
                troubles.append(f"skipped, since no answer begins within {within}")
            elif not pieces:
                troubles.append("skipped, for having no text or answer to train on")
            for trouble in troubles:
                summary.note(trouble, place)
            for piece in pieces:
                piece[0] |= _FIRST
                yield piece


def _append(file: BinaryIO, words: Words, summary: _Summary) -> None:
    file.write(words.astype("<u4").tobytes())
    summary.words += len(words)
    summary.largest_token = int((words & TOKEN).max(initial=summary.largest_token))


def _cached(path: Path) -> _Summary | None:
    try:
        fields: dict[str, Any] = json.loads(path.with_suffix(".json").read_bytes())
        summary = _Summary(**fields)
        return summary if path.stat().st_size == 4 * summary.words else None
    except (OSError, ValueError, TypeError):
        return None
