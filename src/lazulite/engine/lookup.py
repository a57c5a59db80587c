"""Guesses that a text goes on as it did where its last tokens came before."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

_MATCH_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16)
# A match this long means that the reply is copying. After an edit, it resumes within `_NEAR`.
_COPYING = 8
_NEAR = 64
# How often a match of 1, 2-3, 4-7, 8-15 and more tokens goes on, until the text has shown that.
_USUAL_CHANCES = (0.15, 0.3, 0.5, 0.72, 0.9)
_USUAL_CHANCES_NEAR = (0.5, 0.6, 0.7, 0.8, 0.9)
_WEIGHT_OF_USUAL = 4
_KEPT = 0.97


@dataclass
class Odds:
    """How often guesses of one kind have been right of late."""

    usual: float
    hits: float = 0.0
    tries: float = 0.0

    @property
    def chance(self) -> float:
        """That the next one is."""
        return (self.hits + _WEIGHT_OF_USUAL * self.usual) / (self.tries + _WEIGHT_OF_USUAL)

    def record(self, is_hit: bool) -> None:
        """Count one more guess."""
        self.hits, self.tries = _KEPT * self.hits + is_hit, _KEPT * self.tries + 1


class Lookup:
    """Follows a text that starts with `prompt`.

    It scores its guess of every token, verified or not, so it learns its odds at no cost.
    """

    def __init__(self, prompt: Sequence[int]) -> None:
        # A character for each token, since strings are searched at the speed of C.
        self._text = "".join(map(_character, prompt))
        # The text ends with the `_matched` tokens before `_next`.
        self._next = self._matched = 0
        self._copied_to = -_NEAR - 1
        self._odds = [list(map(Odds, usual)) for usual in (_USUAL_CHANCES, _USUAL_CHANCES_NEAR)]

    def follow(self, tokens: Sequence[int]) -> None:
        """Catch up with the whole text."""
        for character in map(_character, tokens[len(self._text) :]):
            if self._matched:
                is_hit = self._text[self._next] == character
                self._odds_after(self._matched).record(is_hit)
                self._next, self._matched = self._next + 1, self._matched + 1 if is_hit else 0
            self._text += character
            self._find_longer_match()
            if self._matched >= _COPYING:
                self._copied_to = self._next

    def guesses(self) -> Iterator[tuple[int, float]]:
        """The tokens to come, each with its chance if those before it are right."""
        if not self._matched:
            return
        # A match that runs into the end of the text is a repetition, which may go on.
        period, matched = len(self._text) - self._next, self._matched
        while True:
            token = ord(self._text[self._next + (matched - self._matched) % period])
            yield token, self._odds_after(matched).chance
            matched += 1

    def _odds_after(self, matched: int) -> Odds:
        odds = self._odds[0 <= self._next - self._copied_to <= _NEAR]
        return odds[min(matched.bit_length(), len(odds)) - 1]

    def _find_longer_match(self) -> None:
        text, last = self._text, len(self._text) - 1
        near = max(self._copied_to, 0), min(max(self._copied_to + _NEAR, 0), last)
        for length in _MATCH_LENGTHS:
            if length <= self._matched:
                continue
            ending = text[-length:]
            if (at := text.find(ending, *near)) < 0 and (at := text.rfind(ending, 0, last)) < 0:
                return
            self._next, self._matched = at + length, length


def _character(token: int) -> str:
    return chr(min(token, sys.maxunicode))
