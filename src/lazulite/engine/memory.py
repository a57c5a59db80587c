"""What the model has computed about each sequence, and the prefixes that are kept for reuse."""

import bisect
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import lazulite.core as mx
from lazulite.engine.pages import Pages, Pool

Owned = tuple[tuple[mx.array, ...], ...]


@dataclass(eq=False)
class Sequence:
    """The state of all the layers after `tokens`.

    Attributes:
        pages: Its keys and values, for each pool.
        owned: The arrays of each recurrent or fixed state. They are replaced and never changed, so
            a snapshot only has to hold on to them.
    """

    pages: list[Pages]
    tokens: list[int] = field(default_factory=list)
    owned: Owned = ()

    def can_fork(self, length: int) -> bool:
        """Whether the state after its first `length` tokens can still be had."""
        if self.owned and length != len(self.tokens):
            return False
        return all(pages.can_fork(length) for pages in self.pages)

    def fork(self, length: int) -> "Sequence":
        """That state, which takes no memory of its own until one of the two goes on."""
        pages = [pages.fork(length) for pages in self.pages]
        return Sequence(pages, self.tokens[:length], self.owned)

    def free(self) -> None:
        """Give back its pages."""
        for pages in self.pages:
            pages.free()


def shared_length(first: list[int], second: list[int]) -> int:
    """How many tokens the two begin with alike."""
    ends = range(1, min(len(first), len(second)) + 1)
    return bisect.bisect(ends, False, key=lambda end: first[:end] != second[:end])


class Memory:
    """A pool for each of the model's `windows`, and up to `max_prefixes` sequences to start from.

    A prefix stays until a running sequence needs its pages: the pools do not grow for its sake.
    """

    def __init__(self, windows: Iterable[int], *, is_recurrent: bool, max_prefixes: int) -> None:
        self.pools = [Pool(window) for window in windows]
        self.needs_snapshots = is_recurrent or any(pool.window for pool in self.pools)
        self.prefixes: list[Sequence] = []  # The least recently used first.
        self._max_prefixes = max_prefixes

    def start(self, tokens: list[int], running: Iterable[Sequence]) -> tuple[Sequence, int]:
        """The longest start of `tokens` that can be reused, and the longest that was ever read."""
        shared = {held: shared_length(held.tokens, tokens) for held in (*running, *self.prefixes)}
        seen = max(shared.values(), default=0)
        usable = [held for held, length in shared.items() if length and held.can_fork(length)]
        if not usable:
            return Sequence([Pages(pool) for pool in self.pools]), seen
        source = max(reversed(usable), key=shared.__getitem__)
        sequence = source.fork(shared[source])
        if source in self.prefixes:
            self.prefixes.append(self.prefixes.pop(self.prefixes.index(source)))
            if self._supersedes(sequence, source):
                self._forget(source)
        return sequence, seen

    def keep(self, sequence: Sequence) -> None:
        """Remember the sequence as it is now."""
        for prefix in list(self.prefixes):
            if prefix.tokens == sequence.tokens or self._supersedes(sequence, prefix):
                self._forget(prefix)
        if sequence.tokens:
            self.prefixes.append(sequence.fork(len(sequence.tokens)))
        if len(self.prefixes) > self._max_prefixes:
            self._forget(self.prefixes[0])

    def make_room(
        self, sequence: Sequence, end: int, planned: int, running: Collection[Sequence]
    ) -> None:
        """Let `sequence` be written up to `end`. If that takes pages, take them up to `planned`."""
        for pages in sequence.pages:
            pages.slide(len(sequence.tokens))
            if not pages.lacking(end):
                pages.reserve(end)
                continue
            length = max(end, min(planned, pages.pool.window or planned))
            for prefix in list(self.prefixes):
                if pages.lacking(length) <= pages.pool.free_pages:
                    break
                # A running sequence's own snapshots share their pages with it, but for a window.
                if not (self.needs_snapshots and any(_begins(row, prefix) for row in running)):
                    self._forget(prefix)
            pages.reserve(length)

    def _supersedes(self, sequence: Sequence, prefix: Sequence) -> bool:
        """A model that can go back to any position needs only the longer of two sequences."""
        return not self.needs_snapshots and _begins(sequence, prefix)

    def _forget(self, prefix: Sequence) -> None:
        self.prefixes.remove(prefix)
        prefix.free()


def _begins(sequence: Sequence, prefix: Sequence) -> bool:
    return sequence.tokens[: len(prefix.tokens)] == prefix.tokens
