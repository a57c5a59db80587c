"""Stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopStrings:
    """Passes text on up to the first stop string, holding back what may yet become one."""

    def __init__(self, stops: Sequence[str]) -> None:
        if not all(stops):
            raise ValueError("A stop string cannot be empty.")
        self.found = False
        self._stops = stops
        self._held = ""

    def add(self, piece: str) -> str:
        """The text that is now known to come before any stop string."""
        if not self._stops:
            return piece
        if self.found:
            return ""
        text = self._held + piece
        # The one that ends first wins, so that it does not matter how the text was cut up.
        matches = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if matches:
            self.found, self._held = True, ""
            return text[: min(matches)[1]]
        safe = next(at for at in range(len(text) + 1) if self._may_begin(text[at:]))
        self._held = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        """The text that was held back, once no more will come."""
        held, self._held = self._held, ""
        return held

    def _may_begin(self, tail: str) -> bool:
        return not tail or any(stop.startswith(tail) for stop in self._stops)
