"""Keeping text as text in a prompt, even where it spells a control token."""

import re
import secrets
from collections.abc import Collection, Mapping
from itertools import pairwise
from typing import Any

from lazulite.text.tokenizer import Tokenizer

# Tokenizers start a new word here anyway, so a cut seldom changes the tokens.
_OPENING = re.compile(r"[\W_]+(?=[^\W_])|.", re.DOTALL)


class LiteralText:
    """Puts a seam into each of the `names` in a text, and then encodes the two sides apart.

    The seam is a secret word, which passes through a chat template unchanged.
    """

    def __init__(self, tokenizer: Tokenizer, names: Collection[str]) -> None:
        self._tokenizer = tokenizer
        self._seam = f"q{secrets.token_hex(12)}q"
        self._cuts: dict[str, int] = {}
        for name in names:
            if len(name) > 1 and (opening := _OPENING.match(name)):
                self._cuts[name] = opening.end()
        self._lengths = sorted({len(name) for name in self._cuts})
        # Some vocabularies have thousands of names, which one pattern would try in turn.
        starts = sorted({re.escape(name[:2]) for name in self._cuts})
        self._starts = re.compile(f"(?={'|'.join(starts) or '(?!)'})")

    def protected(self, value: Any, allowed: Collection[str] = ()) -> Any:
        """A JSON value with seams in all its strings, but for the `allowed` names."""
        if isinstance(value, Mapping):
            return {self.protected(k): self.protected(v, allowed) for k, v in value.items()}
        if isinstance(value, list):
            return [self.protected(item, allowed) for item in value]
        if not isinstance(value, str):
            return value
        cuts = {
            match.start() + self._cuts[name]
            for match in self._starts.finditer(value)
            for name in (value[match.start() : match.start() + n] for n in self._lengths)
            if name in self._cuts and name not in allowed
        }
        edges = [0, *sorted(cuts), len(value)]
        return self._seam.join(value[start:end] for start, end in pairwise(edges))

    def encode(self, text: str) -> list[int]:
        """The tokens of a text that was made from protected values."""
        first, *others = text.split(self._seam)
        tokens = self._tokenizer.encode(first, add_special_tokens=False)
        for piece in others:
            tokens += self.continuation(piece)
        return tokens

    def continuation(self, text: str) -> list[int]:
        """The tokens of a text, without the space that some tokenizers put before one."""
        anchor = self._tokenizer.encode("\n", add_special_tokens=False)
        tokens = self._tokenizer.encode("\n" + text, add_special_tokens=False)
        if tokens[: len(anchor)] == anchor:
            return tokens[len(anchor) :]
        return self._tokenizer.encode(text, add_special_tokens=False)
