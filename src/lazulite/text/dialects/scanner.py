"""Reading text that arrives in pieces, with parsers that read as if it were all there.

A parser is a generator, which yields when it needs more text.
"""

import re
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import TypeAlias, TypeVar

_T = TypeVar("_T")
Parsing: TypeAlias = Generator[None, None, _T]
Sink: TypeAlias = Callable[[str], None]

_SPACE = re.compile(r"\s*")
# A special token is read as a lone surrogate. No decoded text has one, so none can pass for it.
_FIRST_MARK = 0xD800
_MARKS = re.compile("[\ud800-\udfff]")


class MalformedError(Exception):
    """The text is not what the parser expects."""


def unmarked(text: str) -> str:
    """The text without its special tokens."""
    return _MARKS.sub("", text)


class Scanner:
    """A position in a growing text, in which the `special` tokens may stand too.

    Attributes:
        at: How much has been read. A parser may set it back.
        ended: Whether no more text will come.
    """

    def __init__(self, special: Mapping[str, int]) -> None:
        self.text, self.at, self.ended = "", 0, False
        self._marks = {name: chr(_FIRST_MARK + n) for n, name in enumerate(special)}
        self._mark_of_token = {token: self._marks[name] for name, token in special.items()}

    def add(self, text: str, token: int | None = None) -> None:
        """Append text, and then `token` if it is one of the special ones."""
        self.text += text if token is None else text + self._mark_of_token.get(token, "")

    def marked(self, literal: str) -> str:
        """A literal as it stands in the text."""
        for name, mark in self._marks.items():
            literal = literal.replace(name, mark)
        return literal

    def peek(self) -> Parsing[str]:
        """The next character, or nothing at the end."""
        while self.at == len(self.text) and not self.ended:
            yield
        return self.text[self.at : self.at + 1]

    def take(self) -> Parsing[str]:
        """Read one character."""
        if not (character := (yield from self.peek())):
            raise MalformedError
        self.at += 1
        return character

    def run(self, pattern: re.Pattern[str], sink: Sink | None = None) -> Parsing[str]:
        """Read all that matches `pattern`, which is a starred class of characters."""
        start = self.at
        while (yield from self.peek()):
            match = pattern.match(self.text, self.at)
            assert match is not None
            self.at = match.end()
            if sink is not None:
                sink(match[0])
            if self.at < len(self.text):
                break
        return self.text[start : self.at]

    def after_space(self) -> Parsing[str]:
        """Read whitespace, and return the character that follows it."""
        yield from self.run(_SPACE)
        return (yield from self.peek())

    def skip(self, literal: str) -> Parsing[bool]:
        """Read as much of `literal` as is there, however it is spaced. Was that all of it?"""
        for character in "".join(self.marked(literal).split()):
            start = self.at
            if (yield from self.after_space()) != character:
                self.at = start
                return False
            self.at += 1
        return True

    def accept(self, literal: str) -> Parsing[bool]:
        """Read `literal` if all of it comes next."""
        start = self.at
        if not (found := (yield from self.skip(literal))):
            self.at = start
        return found

    def expect(self, literal: str) -> Parsing[None]:
        """Read `literal`, which must come next."""
        if not (yield from self.skip(literal)):
            raise MalformedError

    def until(self, literals: Sequence[str], sink: Sink) -> Parsing[str]:
        """Pass on the text before the first of `literals`, and return that one, or nothing."""
        wanted = {self.marked(literal): literal for literal in literals}
        beginnings = tuple(text[:n] for text in wanted for n in range(1, len(text)))
        while True:
            rest = self.text[self.at :]
            found = [(rest.index(text), text) for text in wanted if text in rest]
            if found:
                length, text = min(found)
            else:
                undecided = () if self.ended else filter(rest.endswith, beginnings)
                length, text = len(rest) - max(map(len, undecided), default=0), ""
            self.at += length
            sink(rest[:length])
            if found or self.ended:
                return wanted.get(text, "")
            yield

    def before(self, *literals: str) -> Parsing[str]:
        """The text up to the first of `literals`, which is read too."""
        pieces: list[str] = []
        if not (found := (yield from self.until(literals, pieces.append))):
            raise MalformedError
        yield from self.expect(found)
        return "".join(pieces)
