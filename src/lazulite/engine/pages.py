"""Which slots of the key and value buffers belong to whom. No array is touched here."""

import heapq
from collections.abc import Iterable
from typing import Self

PAGE = 16  # positions
# Each new capacity costs a copy of the buffers and a new plan, so it grows by at least this.
_GROWTH_PAGES = 16
# How far a ring can go back with no snapshot, if its window is at least as long.
_RING_SLACK = 128


def pages_for(length: int) -> int:
    """How many pages hold `length` positions."""
    return -(-length // PAGE)


def ring_pages(window: int, step_tokens: int) -> int:
    """The most pages that one sequence holds of a sliding window, with a step's tokens."""
    return pages_for(window + min(window, _RING_SLACK) + max(step_tokens, 2 * PAGE)) + 1


class Pool:
    """The pages of all the layers that see the last `window` positions, or all of them if it is 0.

    A page has the same number in each of those layers, and may have several users. The pool grows
    as pages are taken, up to `limit` of them.
    """

    def __init__(self, window: int = 0, limit: int | None = None) -> None:
        self.window, self.limit = window, limit
        # From and to. They must be made, in this order, before the next write.
        self.copies: list[tuple[int, int]] = []
        self._users: list[int] = []
        self._free: list[int] = []

    @property
    def capacity(self) -> int:
        """How many pages the buffers must have."""
        return len(self._users)

    @property
    def free_pages(self) -> int:
        """How many pages can be taken without growing."""
        return len(self._free)

    @property
    def spare_pages(self) -> int:
        """The free pages, and those that its limit has set aside for it."""
        return len(self._free) + (0 if self.limit is None else self.limit - self.capacity)

    def is_shared(self, page: int) -> bool:
        """Whether the page has several users."""
        return self._users[page] > 1

    def take(self, count: int) -> list[int]:
        """The lowest free pages, since attention reads consecutive ones fastest."""
        if (lacking := count - len(self._free)) > 0:
            added = max(lacking, self.capacity // 4, _GROWTH_PAGES)
            if self.limit is not None:
                # The memory is there for it, so it grows in fewer and larger steps. A long prompt
                # leaves room for its next turns, which would else wait for all of it to be copied.
                added = min(max(added, lacking * 3 // 2, self.capacity), self.limit - self.capacity)
            self._free += range(self.capacity, self.capacity + added)
            self._users += [0] * added
        pages = [heapq.heappop(self._free) for _ in range(count)]
        self.share(pages)
        return pages

    def share(self, pages: Iterable[int]) -> None:
        """Count one more user of each page."""
        for page in pages:
            self._users[page] += 1

    def release(self, pages: Iterable[int]) -> None:
        """Count one user less. A page with none is free."""
        for page in pages:
            self._users[page] -= 1
            if not self._users[page]:
                heapq.heappush(self._free, page)


class Pages:
    """One sequence's pages in a pool: position p lies in `table[p // PAGE]`.

    A ring gives back its oldest pages, so the entries before `first` mean nothing.
    """

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.table: list[int] = []
        self.first = 0
        # The last page came part full from another sequence, which may still write to its rest.
        self._ends_in_borrowed_page = False

    def slots(self, start: int, end: int) -> list[int]:
        """Where these positions lie in the buffers."""
        return [self.table[at // PAGE] * PAGE + at % PAGE for at in range(start, end)]

    def lacking(self, length: int) -> int:
        """How many pages `reserve` would take."""
        return max(pages_for(length) - len(self.table), 0) + self._must_copy()

    def reserve(self, length: int) -> None:
        """Make the positions that follow the sequence writable, up to `length`."""
        if self._must_copy():
            borrowed, [self.table[-1]] = self.table[-1], self.pool.take(1)
            self.pool.copies.append((borrowed, self.table[-1]))
            self.pool.release([borrowed])
        self._ends_in_borrowed_page = False
        self.table += self.pool.take(self.lacking(length))

    def slide(self, length: int) -> None:
        """Give back what the window has left behind after `length` positions."""
        first = self._first_seen(length - min(self.pool.window, _RING_SLACK))
        if first > self.first:
            self.pool.release(self.table[self.first : first])
            self.first = first

    def can_fork(self, length: int) -> bool:
        """Whether it still has all that the position after the first `length` would see."""
        return self.first <= self._first_seen(length)

    def fork(self, length: int) -> Self:
        """The first `length` positions, in pages that the two share."""
        fork = type(self)(self.pool)
        fork.table, fork.first = self.table[: pages_for(length)], self.first
        fork._ends_in_borrowed_page = length % PAGE != 0
        self.pool.share(fork.table[fork.first :])
        fork.slide(length)
        return fork

    def free(self) -> None:
        """Give back every page."""
        self.pool.release(self.table[self.first :])
        self.table, self.first, self._ends_in_borrowed_page = [], 0, False

    def _must_copy(self) -> bool:
        return self._ends_in_borrowed_page and self.pool.is_shared(self.table[-1])

    def _first_seen(self, position: int) -> int:
        return max(position + 1 - self.pool.window, 0) // PAGE if self.pool.window else 0
