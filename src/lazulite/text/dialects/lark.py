"""Writing a grammar in llguidance's Lark, in which special tokens are not text."""

import json
import re
from collections.abc import Mapping, Sequence

ANY_TEXT = "/(?s:.*)/"
NOTHING = '""'


class Lark:
    """A grammar's definitions so far. Its methods return expressions to use in more of them."""

    def __init__(self, special: Mapping[str, int]) -> None:
        self._special = special
        self._names = re.compile(f"({'|'.join(map(re.escape, special)) or '(?!)'})")
        self._definitions: dict[str, str] = {}

    def source(self, start: str) -> str:
        """The whole grammar."""
        lines = [f"{name}: {body}" for body, name in self._definitions.items()]
        return "\n".join([f"start: {start}", *lines])

    def rule(self, body: str) -> str:
        """A name for `body`."""
        return self._definitions.setdefault(body, f"rule_{len(self._definitions)}")

    def terminal(self, body: str) -> str:
        """A name for `body`, which is matched as one regular expression."""
        return self._definitions.setdefault(f"({body})", f"TEXT_{len(self._definitions)}")

    def literal(self, text: str) -> str:
        """Exactly this, with the names of special tokens as those tokens."""
        parts = self._parts(text)
        spelt = [f"<[{self._special[p]}]>" if p in self._special else quoted(p) for p in parts]
        return " ".join(spelt) or NOTHING

    def without(self, marker: str, shape: str = ANY_TEXT) -> str:
        """Text of that shape which does not hold `marker`, for use in a terminal."""
        first = self._parts(marker)[0]
        if first in self._special:
            return shape
        return f"({shape} & ~({ANY_TEXT} {quoted(first.strip())} {ANY_TEXT}))"

    def not_starting(self, marker: str) -> str:
        """Text that does not begin with `marker`, for use in a terminal."""
        return f"({ANY_TEXT} & ~(/\\s*/ {quoted(marker.strip())} {ANY_TEXT}))"

    def until(self, closer: str, shape: str = ANY_TEXT) -> str:
        """Text of that shape, and then `closer`."""
        first, *others = self._parts(closer)
        if first in self._special:
            return f"{self.terminal(shape)} {self.literal(closer)}"
        # The lexer never goes back, so the text must be one terminal with what ends it.
        text = self.terminal(f"{self.without(first, shape)} {quoted(first)}")
        return f"{text} {self.literal(''.join(others))}" if others else text

    def some_of(self, items: Sequence[tuple[str, bool]], separator: str) -> str:
        """Items in this order, between separators. Each comes with whether it is required."""
        first = later = NOTHING
        for body, is_required in reversed(items):
            item = self.rule(body)
            first = self.rule(f"{item} {later}" + ("" if is_required else f" | {first}"))
            following = f"({self.literal(separator)} {item})" + ("" if is_required else "?")
            later = self.rule(f"{following} {later}")
        return first

    def _parts(self, text: str) -> list[str]:
        return [part for part in self._names.split(text) if part]


def quoted(text: str) -> str:
    """Exactly this text."""
    return json.dumps(text, ensure_ascii=False)
