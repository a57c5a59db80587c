"""Which tokens each step computes. It hands out tokens and pages, and knows no model."""

import time
from collections import deque
from dataclasses import dataclass, field

from lazulite.engine.memory import Memory, Owned, Sequence, shared_length
from lazulite.engine.pages import PAGE
from lazulite.engine.request import FinishReason, Request

_SHORT_ROW = 512  # positions


@dataclass(eq=False)
class Row:
    """A request under way.

    Attributes:
        sequence: What the model has read of `tokens`.
        tokens: The prompt and the reply so far.
        limit: The most tokens that there may be.
        snapshots: The lengths at which to keep the sequence for later prompts.
    """

    request: Request
    sequence: Sequence
    tokens: list[int]
    limit: int
    snapshots: set[int] = field(default_factory=set)

    @property
    def length(self) -> int:
        """How many tokens the model has read."""
        return len(self.sequence.tokens)

    @property
    def unread(self) -> int:
        """How many it must read before the last, whose logits give the next token."""
        return len(self.tokens) - 1 - self.length

    @property
    def is_reusable(self) -> bool:
        """Whether its state follows from its tokens alone."""
        return self.request.encoded is None


@dataclass(frozen=True)
class Span:
    """The positions of a row that one step computes."""

    row: Row
    start: int
    end: int

    @property
    def wants_logits(self) -> bool:
        """Whether a new token follows it. Such a span is one token long."""
        return self.end == len(self.row.tokens)


class Scheduler:
    """Runs up to `max_rows` requests at a time, in the order of their arrival.

    A step has the next token of each row that is replying, and as much of the prompts as makes it
    `step_tokens` in all.
    """

    def __init__(self, memory: Memory, context: int, *, max_rows: int, step_tokens: int) -> None:
        self.memory = memory
        self.waiting: deque[Request] = deque()
        self.rows: list[Row] = []
        self._context, self._max_rows, self._step_tokens = context, max_rows, step_tokens
        self._reply_room = min(max(1024 // max_rows, 2 * PAGE), _SHORT_ROW)

    def schedule(self) -> list[Span]:
        """The next step, with room made for it. Those spans that want logits come first."""
        replying = sum(not row.unread for row in self.rows)
        # However many rows reply, prompts must move too.
        budget = max(self._step_tokens - replying, self._step_tokens // 4, 1)
        while self._can_admit(budget):
            self._admit(self.waiting[0])
            self.waiting.popleft()

        spans = [Span(row, row.length, row.length + 1) for row in self.rows if not row.unread]
        for row in self.rows:
            if count := min(row.unread, budget):
                end = min([row.length + count, *(at for at in row.snapshots if at > row.length)])
                spans.append(Span(row, row.length, end))
                budget -= end - row.length
        running = [row.sequence for row in self.rows]
        for span in spans:
            self.memory.make_room(span.row.sequence, span.end, self._planned(span.row), running)
        return spans

    def advance(self, span: Span, owned: Owned) -> None:
        """Note that the span was computed, and left its row with these arrays."""
        row, sequence = span.row, span.row.sequence
        sequence.tokens[span.start :], sequence.owned = row.tokens[span.start : span.end], owned
        if span.end in row.snapshots:
            self.memory.keep(sequence)

    def extend(self, row: Row, token: int) -> None:
        """Add a token to the row's reply, which that may end."""
        row.tokens.append(token)
        row.request.tokens.append(token)
        if token in row.request.stop_tokens:
            self.finish(row.request, "stop")
        elif len(row.tokens) == row.limit:
            self.finish(row.request, "length")

    def finish(self, request: Request, reason: FinishReason) -> None:
        """End a request that is running or waiting. What it has computed stays as a prefix."""
        if row := next((row for row in self.rows if row.request is request), None):
            self.rows.remove(row)
            if row.is_reusable:
                self.memory.keep(row.sequence)
            row.sequence.free()
        elif request in self.waiting:
            self.waiting.remove(request)
        else:
            return
        request.finish_reason = reason

    def _planned(self, row: Row) -> int:
        """The length to take pages for. Most replies end long before a high limit."""
        length = len(row.tokens)
        if row.limit - length < self._reply_room:
            return row.limit
        room = max(length // 4, 2 * len(row.request.tokens), _SHORT_ROW - length)
        return length + min(room, self._reply_room)

    def _can_admit(self, budget: int) -> bool:
        if not self.waiting or len(self.rows) == self._max_rows:
            return False
        if sum(row.unread for row in self.rows) >= budget:
            return False
        return self.waiting[0].encoded is not None or not self._awaits_a_prefix(self.waiting[0])

    def _awaits_a_prefix(self, request: Request) -> bool:
        """Whether a row is yet to read a page or more that this prompt shares. It will keep it."""
        for row in self.rows:
            if row.is_reusable and row.unread >= PAGE:
                shared = shared_length(row.tokens[:-1], request.prompt[:-1])
                if shared >= row.length + PAGE:
                    if self.memory.needs_snapshots:
                        row.snapshots.add(shared)
                    return True
        return False

    def _admit(self, request: Request) -> None:
        prompt = request.prompt
        running = [row.sequence for row in self.rows if row.is_reusable]
        sequence, seen = self.memory.start(prompt[:-1] if request.encoded is None else [], running)
        limit = min(len(prompt) + (request.max_tokens or self._context), self._context)
        row = Row(request, sequence, list(prompt), limit)
        if self.memory.needs_snapshots and row.is_reusable:
            # Where two prompts have parted, a third is likely to.
            if seen >= row.length + PAGE:
                row.snapshots.add(seen)
            if request.snapshot:
                row.snapshots.add(len(prompt) - 1)
        request.cached_tokens, request.started_at = row.length, time.perf_counter()
        self.rows.append(row)
