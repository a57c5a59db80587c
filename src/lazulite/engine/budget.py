"""How a limit on memory is divided among pages, recurrent states and snapshots."""

import bisect
from dataclasses import dataclass, replace

from lazulite.engine.pages import PAGE, pages_for, ring_pages

_PREFIXES_PER_ROW = 4
_FEWEST_PREFIXES = 8
# A step holds a row's old state until it has made the new one.
_STATES_PER_ROW = 2


@dataclass(frozen=True)
class Footprint:
    """The bytes of one page for each window, and of one sequence's recurrent states."""

    page_bytes: dict[int, int]
    state_bytes: int

    def of_row(self, length: int) -> int:
        """About what a running sequence of this length takes."""
        pages = sum(
            size * pages_for(min(length, window or length))
            for window, size in self.page_bytes.items()
        )
        return pages + _STATES_PER_ROW * self.state_bytes


@dataclass(frozen=True)
class Budget:
    """The most rows, kept prefixes, tokens in a sequence, and pages for each window."""

    rows: int
    prefixes: int
    context: int
    pages: dict[int, int] | None = None

    @classmethod
    def usual(cls, rows: int, context: int) -> "Budget":
        """With no limit on memory."""
        return cls(rows, max(_PREFIXES_PER_ROW * rows, _FEWEST_PREFIXES), context)

    def within(self, nbytes: int, footprint: Footprint, step_tokens: int) -> "Budget":
        """As much of it as fits. Pools never shrink, so each has its share from the start."""
        least = footprint.of_row(PAGE)
        if nbytes < least:
            raise ValueError(
                f"A memory limit of {nbytes:,} bytes cannot hold one short request to this model, "
                f"which takes {least:,}. Raise --max-memory."
            )
        rows, prefixes = self.rows, self.prefixes
        if footprint.state_bytes:
            share = (nbytes - least) // (2 if footprint.page_bytes else 1)
            states = _STATES_PER_ROW + share // footprint.state_bytes
            rows = min(rows, max(states // (_STATES_PER_ROW + 1), 1))
            prefixes = min(prefixes, states - _STATES_PER_ROW * rows)
            nbytes -= (_STATES_PER_ROW * rows + prefixes) * footprint.state_bytes

        def capped(pages: int) -> dict[int, int]:
            return {
                window: min(pages, (rows + prefixes) * ring_pages(window, step_tokens))
                if window
                else pages
                for window in footprint.page_bytes
            }

        def size(pages: int) -> int:
            return sum(footprint.page_bytes[w] * count for w, count in capped(pages).items())

        enough = (rows + prefixes) * (pages_for(self.context) + 1)
        pages = capped(bisect.bisect(range(1, enough + 1), nbytes, key=size))
        lengths = [
            count * PAGE
            for window, count in pages.items()
            if not window or count < ring_pages(window, step_tokens)
        ]
        context = min([self.context, *lengths])
        return replace(self, rows=rows, prefixes=prefixes, context=context, pages=pages)
