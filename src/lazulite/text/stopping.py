"""Stop strings in text that arrives in pieces."""

from collections.abc import Callable, Iterator, Sequence


class StopStrings:
    """Passes text on up to the first stop string, holding back what may yet become one.

    `may_end`, which is given all the text before a stop string, can rule that it does not count.
    """

    def __init__(self, stops: Sequence[str], may_end: Callable[[str], bool] | None = None) -> None:
        if not all(stops):
            raise ValueError("A stop string cannot be empty.")
        self.found: str | None = None
        self._stops, self._may_end = stops, may_end
        self._passed = self._held = ""

    def add(self, piece: str) -> str:
        """The text that is now known to come before any stop string."""
        if not self._stops:
            return piece
        if self.found:
            return ""
        text = self._held + piece
        # The one that ends first wins, so that it does not matter how the text was cut up.
        for end, at in sorted(self._matches(text, len(self._held))):
            if self._may_end is None or self._may_end(self._passed + text[:at]):
                self.found, self._held = text[at:end], ""
                return text[:at]
        safe = next(at for at in range(len(text) + 1) if self._may_begin(text[at:]))
        self._passed, self._held = self._passed + text[:safe], text[safe:]
        return text[:safe]

    def finish(self) -> str:
        """The text that was held back, once no more will come."""
        held, self._held = self._held, ""
        return held

    def _matches(self, text: str, seen: int) -> Iterator[tuple[int, int]]:
        """The end and the start of each stop string that ends past the first `seen` characters."""
        for stop in self._stops:
            at = max(seen - len(stop), -1)
            while (at := text.find(stop, at + 1)) >= 0:
                yield at + len(stop), at

    def _may_begin(self, tail: str) -> bool:
        return not tail or any(stop.startswith(tail) for stop in self._stops)
