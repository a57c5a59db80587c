"""What the model has computed about each sequence, and the prefixes that are kept for reuse."""

import operator
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import compress, count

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
        adapter: The name of the adapter with which it was computed.
        shift: What RoPE adds to its positions. That tells LongRoPE to take its long factors.
    """

    pages: list[Pages]
    tokens: list[int] = field(default_factory=list)
    owned: Owned = ()
    adapter: str | None = None
    shift: int = 0

    def extend(self, tokens: list[int], owned: Owned) -> None:
        """Note that the model has read these tokens too, and left it with these arrays."""
        self.tokens += tokens
        self.owned = owned

    def begins_with(self, prefix: "Sequence") -> bool:
        """Whether it has passed through the state of `prefix`."""
        length = len(prefix.tokens)
        is_alike = (self.adapter, self.shift) == (prefix.adapter, prefix.shift)
        if not is_alike or self.tokens[length - 1 : length] != prefix.tokens[-1:]:
            return False
        return self.tokens[:length] == prefix.tokens

    def can_fork(self, length: int) -> bool:
        """Whether the state after its first `length` tokens can still be had."""
        if self.owned and length != len(self.tokens):
            return False
        return all(pages.can_fork(length) for pages in self.pages)

    def fork(self, length: int) -> "Sequence":
        """That state, which takes no memory of its own until one of the two goes on."""
        pages = [pages.fork(length) for pages in self.pages]
        return Sequence(pages, self.tokens[:length], self.owned, self.adapter, self.shift)

    def free(self) -> None:
        """Give back its pages."""
        for pages in self.pages:
            pages.free()


def shared_length(first: list[int], second: list[int]) -> int:
    """How many tokens the two begin with alike."""
    differences = compress(count(), map(operator.ne, first, second))
    return next(differences, min(len(first), len(second)))


class Memory:
    """A pool for each of the model's `windows`, and up to `max_prefixes` sequences to start from.

    A prefix stays until a running sequence needs its pages. The pools grow for its sake only if
    they have `limits`, in pages for each window.
    """

    def __init__(
        self,
        windows: Iterable[int],
        *,
        is_recurrent: bool,
        max_prefixes: int,
        limits: Mapping[int, int] | None = None,
    ) -> None:
        self.pools = [Pool(window, limits[window] if limits else None) for window in windows]
        self.is_recurrent = is_recurrent
        self.needs_snapshots = is_recurrent or any(pool.window for pool in self.pools)
        self.prefixes: list[Sequence] = []  # The least recently used first.
        self._max_prefixes = max_prefixes
        self._used_at: dict[Sequence, int] = {}
        self._clock = 0

    def start(
        self,
        tokens: list[int],
        running: Iterable[Sequence],
        adapter: str | None = None,
        shift: int = 0,
    ) -> tuple[Sequence, int]:
        """The longest start of `tokens` that can be reused, and the longest that was ever read."""
        shared = {
            held: shared_length(held.tokens, tokens)
            for held in (*running, *self.prefixes)
            if (held.adapter, held.shift) == (adapter, shift)
        }
        seen = max(shared.values(), default=0)
        usable = [held for held, length in shared.items() if length and held.can_fork(length)]
        if not usable:
            pages = [Pages(pool) for pool in self.pools]
            return Sequence(pages, adapter=adapter, shift=shift), seen
        source = max(reversed(usable), key=shared.__getitem__)
        sequence = source.fork(shared[source])
        if source in self.prefixes:
            self.prefixes.remove(source)
            self._remember(source)
            if not self.needs_snapshots and sequence.begins_with(source):
                self._forget(source)
        return sequence, seen

    def keep(self, sequence: Sequence) -> None:
        """Remember the sequence as it is now."""
        for prefix in list(self.prefixes):
            # A model that can go back to any position needs only the longer of two sequences.
            is_same = len(prefix.tokens) == len(sequence.tokens)
            if (is_same or not self.needs_snapshots) and sequence.begins_with(prefix):
                self._forget(prefix)
        if sequence.tokens:
            self._remember(sequence.fork(len(sequence.tokens)))
        if len(self.prefixes) > self._max_prefixes:
            self._forget(self._least_useful())

    def make_room(
        self, sequence: Sequence, end: int, planned: int, running: Collection[Sequence]
    ) -> bool:
        """Let `sequence` be written up to `end`, if the limits allow that.

        If it takes pages, it takes them up to `planned`.
        """
        for pages in sequence.pages:
            pages.slide(len(sequence.tokens))
            length = end
            if pages.lacking(end):
                length = max(end, min(planned, pages.pool.window or planned))
                # A running sequence's own snapshots share their pages with it, but for a window.
                spared = running if self.needs_snapshots else ()
                if not self._free_for(pages, length, spared) and pages.pool.limit is not None:
                    length = end
                    if not self._free_for(pages, end, ()):
                        return False
            pages.reserve(length)
        return True

    def _free_for(self, pages: Pages, length: int, spared: Collection[Sequence]) -> bool:
        """Forget prefixes, but for those of `spared`, until `pages` can reach this length."""
        for prefix in list(self.prefixes):
            if pages.lacking(length) <= pages.pool.spare_pages:
                break
            if not any(sequence.begins_with(prefix) for sequence in spared):
                self._forget(prefix)
        return pages.lacking(length) <= pages.pool.spare_pages

    def _least_useful(self) -> Sequence:
        """Of the older snapshots, that which saves the fewest tokens for its age.

        A long conversation so keeps some early ones, for a template that rewrites old turns.
        """
        if not self.needs_snapshots:
            return self.prefixes[0]

        def worth(prefix: Sequence) -> float:
            earlier = [p for p in self.prefixes if p is not prefix and prefix.begins_with(p)]
            saved = len(prefix.tokens) - max((len(p.tokens) for p in earlier), default=0)
            return saved / (self._clock - self._used_at[prefix])

        return min(self.prefixes[: len(self.prefixes) // 2 or 1], key=worth)

    def _remember(self, prefix: Sequence) -> None:
        self.prefixes.append(prefix)
        self._used_at[prefix] = self._clock
        self._clock += 1

    def _forget(self, prefix: Sequence) -> None:
        self.prefixes.remove(prefix)
        del self._used_at[prefix]
        prefix.free()
