"""Which tokens each step computes. It hands out tokens and pages, and knows no model."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

from lazulite.engine.memory import Memory, Owned, Sequence, shared_length
from lazulite.engine.pages import PAGE, Pool, pages_for, ring_pages
from lazulite.engine.request import FinishReason, Request

_SHORT_ROW = 512  # positions
# Each token of a prompt that is scored has a row of logits as long as the vocabulary.
_MOST_SCORED = 128
# How far before the end of a prompt a recurrent state is kept. The next turn's template may spell
# the start of the reply differently, and the next prompt may have another question at its end.
_SNAPSHOT_DISTANCES = (16, 128, 1024)


@dataclass
class Counters:
    """What an engine has done since it was made.

    Attributes:
        steps: Passes over the model.
        prompt_tokens, cached_tokens: Tokens of prompts that it had to read, and that it held.
        generated_tokens: Tokens of replies.
        guessed_tokens, accepted_tokens: Guesses that it verified, and those that were right.
        preemptions: How often a request went back to the queue for lack of memory.
    """

    steps: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    guessed_tokens: int = 0
    accepted_tokens: int = 0
    preemptions: int = 0


@dataclass(eq=False)
class Row:
    """A request under way.

    Attributes:
        sequence: What the model has read of `tokens`.
        tokens: The prompt and the reply so far.
        limit: The most tokens that there may be.
        snapshots: The lengths at which to keep the sequence for later prompts.
        shared: How many of its first positions were those of another row, as it started.
        has_replied: Whether it has gained a token since it started.
    """

    request: Request
    sequence: Sequence
    tokens: list[int]
    limit: int
    snapshots: set[int] = field(default_factory=set)
    shared: int = 0
    has_replied: bool = False

    @property
    def length(self) -> int:
        """How many tokens the model has read."""
        return len(self.sequence.tokens)

    @property
    def unread(self) -> int:
        """How many it must read before the last, whose logits give the next token."""
        return len(self.tokens) - 1 - self.length

    @property
    def is_replying(self) -> bool:
        """Whether its next span gives a token. That may first read again what came of guesses."""
        return self.has_replied or not self.unread

    @property
    def is_reusable(self) -> bool:
        """Whether its state follows from its tokens alone."""
        return self.request.encoded is None


Guesses: TypeAlias = dict[Row, list[int]]


@dataclass(frozen=True)
class Span:
    """The tokens of a row that one step computes, with logits for all of them or for none."""

    row: Row
    start: int
    tokens: list[int]
    wants_logits: bool

    @property
    def end(self) -> int:
        """The position after its last."""
        return self.start + len(self.tokens)

    @property
    def is_reply(self) -> bool:
        """Whether it has the row's last token, which any others follow as guesses."""
        return self.end >= len(self.row.tokens)


class Scheduler:
    """Runs up to `max_rows` requests at a time, in the order of their arrival.

    A step has the next token of each row that is replying, and as much of the prompts as makes it
    `step_tokens` in all. If the pools run out of pages, the youngest row goes back to the queue.
    A row that grows past a `short_context` is read again, as LongRoPE needs.
    """

    def __init__(
        self,
        memory: Memory,
        context: int,
        *,
        max_rows: int,
        step_tokens: int,
        counters: Counters | None = None,
        short_context: int = 0,
    ) -> None:
        self.memory, self.counters = memory, counters or Counters()
        self.waiting: deque[Request] = deque()
        self.rows: list[Row] = []
        self._context, self._max_rows, self._step_tokens = context, max_rows, step_tokens
        self._short_context = short_context
        self._reply_room = min(max(1024 // max_rows, 2 * PAGE), _SHORT_ROW)
        # After a preemption, nothing starts until some row has ended.
        self._is_crowded = False

    def schedule(self, guess: Callable[[list[Row]], Guesses] | None = None) -> list[Span]:
        """The next step, with room made for it. Replies come first, and spans with no logits last.

        A step that reads a prompt has no time to spare, so only others ask for guesses.
        """
        for row in [row for row in self.rows if row.sequence.shift != self._shift(row.request)]:
            self._release(row)
            self._admit(row.request)
        replying = sum(row.is_replying for row in self.rows)
        # However many rows reply, prompts must move too.
        budget = max(self._step_tokens - replying, self._step_tokens // 4, 1)
        while self._can_admit(budget):
            self._admit(self.waiting[0])
            self.waiting.popleft()

        only_replies = self.rows and all(row.is_replying for row in self.rows)
        guesses = guess(self.rows) if guess and only_replies else {}
        while not self._make_room(spans := self._spans(budget, guesses)):
            if not guesses:
                self._preempt(self.rows[-1])
            guesses = {}
        return spans

    def advance(self, span: Span, owned: Owned, end: int | None = None) -> None:
        """Note that the span left its row with these arrays, and was right up to `end`."""
        row, end = span.row, span.end if end is None else end
        # A recurrent state has taken in the wrong guesses too, so the row keeps its old one.
        if end == span.end or not self.memory.is_recurrent:
            row.sequence.extend(row.tokens[row.length : end], owned)
        if row.length in row.snapshots:
            row.snapshots.remove(row.length)
            self.memory.keep(row.sequence)

    def extend(self, row: Row, token: int) -> FinishReason | None:
        """Add a token to the row's reply. Return why that must now be finished, if it must."""
        row.tokens.append(token)
        row.request.tokens.append(token)
        row.has_replied = True
        self.counters.generated_tokens += 1
        mask = row.request.sampler.mask
        if token in row.request.stop_tokens or (mask and mask.is_finished):
            return "stop"
        return "length" if len(row.tokens) == row.limit else None

    def finish(self, request: Request, reason: FinishReason) -> None:
        """End a request that is running or waiting. What it has computed stays as a prefix."""
        if row := next((row for row in self.rows if row.request is request), None):
            self._release(row)
            self._is_crowded = False
        elif request in self.waiting:
            self.waiting.remove(request)
        else:
            return
        request.finish_reason = reason

    def _spans(self, budget: int, guesses: Guesses) -> list[Span]:
        replies, pieces = [], []
        for row in self.rows:
            if row.is_replying:
                tokens = row.tokens[row.length :] + guesses.get(row, [])
                if len(row.tokens) <= self._short_context:
                    del tokens[self._short_context - row.length :]
                replies.append(Span(row, row.length, tokens, True))
            elif budget > 0:
                pieces.append(piece := self._piece(row, budget))
                # One piece that is scored is all that a step has memory for.
                budget = 0 if piece.wants_logits else budget - len(piece.tokens)
        # Recurrent layers take the leading spans of one token together.
        replies.sort(key=lambda span: len(span.tokens))
        return replies + sorted(pieces, key=lambda span: not span.wants_logits)

    def _piece(self, row: Row, budget: int) -> Span:
        is_scored = row.request.needs_prompt_logits
        count = min(row.unread, budget, _MOST_SCORED if is_scored else budget)
        end = min([row.length + count, *(at for at in row.snapshots if at > row.length)])
        return Span(row, row.length, row.tokens[row.length : end], is_scored)

    def _make_room(self, spans: list[Span]) -> bool:
        running = [row.sequence for row in self.rows]
        return all(
            self.memory.make_room(span.row.sequence, span.end, self._planned(span.row), running)
            for span in spans
        )

    def _preempt(self, row: Row) -> None:
        self._release(row)
        self.waiting.appendleft(row.request)
        self._is_crowded = True
        self.counters.preemptions += 1

    def _release(self, row: Row) -> None:
        self.rows.remove(row)
        if row.is_reusable:
            self.memory.keep(row.sequence)
        row.sequence.free()

    def _planned(self, row: Row) -> int:
        """The length to take pages for. Most replies end long before a high limit."""
        length = len(row.tokens)
        if row.limit - length < self._reply_room:
            return row.limit
        room = max(length // 4, 2 * len(row.request.tokens), _SHORT_ROW - length)
        return length + min(room, self._reply_room)

    def _can_admit(self, budget: int) -> bool:
        if not self.waiting or not self.rows:
            return bool(self.waiting)
        if len(self.rows) == self._max_rows or self._is_crowded:
            return False
        if sum(row.unread for row in self.rows if not row.is_replying) >= budget:
            return False
        request = self.waiting[0]
        has_room = all(self._has_room(pool, request) for pool in self.memory.pools)
        return has_room and not self._awaits_a_prefix(request)

    def _has_room(self, pool: Pool, request: Request) -> bool:
        """Whether the pool can hold the request's text beside the rows, and a little more."""
        if pool.limit is None:
            return True

        def pages(length: int, shared: int) -> int:
            if pool.window:
                return min(pages_for(length), ring_pages(pool.window, self._step_tokens))
            return pages_for(length) - shared // PAGE

        taken = sum(pages(self._planned(row), row.shared) for row in self.rows)
        length = len(request.prompt) + len(request.tokens) + PAGE
        return taken + pages(length, self._shared_with_rows(request)) <= pool.limit

    def _shared_with_rows(self, request: Request) -> int:
        tokens = _reusable_tokens(request)
        return max((shared_length(row.tokens, tokens) for row in self._peers(request)), default=0)

    def _peers(self, request: Request) -> list[Row]:
        """The rows whose state the request could start from."""
        way = request.adapter, self._shift(request)
        alike = (row for row in self.rows if (row.sequence.adapter, row.sequence.shift) == way)
        return [row for row in alike if row.is_reusable]

    def _shift(self, request: Request) -> int:
        is_long = len(request.prompt) + len(request.tokens) > self._short_context
        return self._short_context if is_long else 0

    def _awaits_a_prefix(self, request: Request) -> bool:
        """Whether a row is yet to read a page or more that this prompt shares. It will keep it."""
        for row in self._peers(request):
            if row.unread >= PAGE and not row.is_replying:
                shared = shared_length(row.tokens[:-1], _reusable_tokens(request))
                if shared >= row.length + PAGE:
                    if self.memory.needs_snapshots:
                        row.snapshots.add(shared)
                    return True
        return False

    def _admit(self, request: Request) -> None:
        prompt = request.prompt
        running = [row.sequence for row in self._peers(request)]
        sequence, seen = self.memory.start(
            _reusable_tokens(request), running, request.adapter, self._shift(request)
        )
        limit = min(len(prompt) + (request.max_tokens or self._context), self._context)
        row = Row(request, sequence, prompt + request.tokens, limit)
        row.shared = min(self._shared_with_rows(request), row.length)
        if self.memory.needs_snapshots and row.is_reusable:
            row.snapshots = self._snapshots(row, seen)
        if request.started_at is None:
            request.cached_tokens, request.started_at = row.length, time.perf_counter()
            self.counters.cached_tokens += row.length
            self.counters.prompt_tokens += len(prompt) - row.length
        self.rows.append(row)

    def _snapshots(self, row: Row, seen: int) -> set[int]:
        # Where two prompts have parted, a third is likely to.
        lengths = {seen} if seen >= row.length + PAGE else set()
        if row.request.snapshot:
            end = len(row.request.prompt)
            lengths.add(end - 1)
            if self.memory.is_recurrent:
                # Each costs a step, so it has to save at least half of its distance.
                lengths |= {end - d for d in _SNAPSHOT_DISTANCES if end - d >= row.length + d // 2}
        return {length for length in lengths if length > row.length}


def _reusable_tokens(request: Request) -> list[int]:
    """The start of its text for which the request needs no logits, and may take another's state."""
    if request.encoded is not None:
        return []
    if request.needs_prompt_logits:
        return request.prompt[: len(request.prompt_logprobs)]
    return (request.prompt + request.tokens)[:-1]
