"""Guesses from a small model, which follows each row with a sequence of its own."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

import lazulite.core as mx
from lazulite.engine.lookup import Odds
from lazulite.engine.memory import shared_length
from lazulite.engine.pages import PAGE
from lazulite.engine.runner import Runner
from lazulite.engine.scheduler import Guesses, Row, Span

_USUAL_CHANCE = 0.7
# A row gets this many rounds whatever they cost, and one more after each pause.
_TRIALS = 3
_PAUSE = 128  # tokens


@dataclass
class _Shadow:
    """The draft model's side of a row. `guesses` followed its sequence when they were made."""

    row: Row
    guesses: list[int] = field(default_factory=list)
    odds: Odds = field(default_factory=lambda: Odds(_USUAL_CHANCE))
    trials: int = _TRIALS


class Drafter:
    """Runs the draft model greedily, over up to `context` tokens of `vocab_size` kinds."""

    def __init__(self, runner: Runner, vocab_size: int, context: int, step_tokens: int) -> None:
        self.runner, self._memory = runner, runner.memory
        self._vocab_size, self._context, self._step_tokens = vocab_size, context, step_tokens
        self._shadows: dict[Row, _Shadow] = {}

    @property
    def nbytes(self) -> int:
        """The memory that it holds."""
        return self.runner.nbytes(shadow.row.sequence for shadow in list(self._shadows.values()))

    def follow(self, rows: Sequence[Row]) -> None:
        """Let go of the rows that have ended, and see how the last guesses did."""
        for row in [row for row in self._shadows if row not in rows]:
            sequence = self._shadows.pop(row).row.sequence
            self._memory.keep(sequence)
            sequence.free()
        for row in rows:
            if row not in self._shadows:
                sequence, _ = self._memory.start(self._known(row.tokens[:-1]), ())
                self._shadows[row] = _Shadow(Row(row.request, sequence, [], row.limit))
            shadow = self._shadows[row]
            shadow.row.tokens += self._known(row.tokens[len(shadow.row.tokens) :])
            self._settle(shadow)

    def chance(self, row: Row) -> float:
        """That a guess for this row is right, if those before it are."""
        return self._shadows[row].odds.chance

    def is_on_trial(self, row: Row) -> bool:
        """Whether too little is known of how well it guesses this row now."""
        shadow = self._shadows[row]
        return shadow.trials > 0 or shadow.row.unread >= _PAUSE

    def prepare(self, followed: Row, count: int) -> bool:
        """Read a piece of what it has missed of the row, and say whether it can guess now."""
        row = self._shadows[followed].row
        end = len(row.tokens) + count
        if end > self._context or row.unread < 0:
            return False
        if row.unread >= PAGE:
            piece = row.tokens[row.length : -1][: self._step_tokens]
            if not self._memory.make_room(row.sequence, row.length + len(piece), end, ()):
                return False
            _, [owned] = self.runner.run([Span(row, row.length, piece, False)])
            row.sequence.extend(piece, owned)
        planned = min(end + end // 4, self._context)
        return row.unread < PAGE and self._memory.make_room(row.sequence, end, planned, ())

    def guess(self, rows: Sequence[Row], count: int) -> Guesses:
        """`count` tokens for each of these rows, which are prepared."""
        ready = {row: self._shadows[row] for row in rows}
        own = [shadow.row for shadow in ready.values()]
        spans = [Span(row, row.length, row.tokens[row.length :], True) for row in own]
        rounds: list[list[int]] = []
        for _ in range(count):
            logits, owned = self.runner.run(spans)
            assert logits is not None
            best = mx.argmax(logits[:, : self._vocab_size], axis=-1).tolist()
            tokens = [best[end - 1] for end in accumulate(len(span.tokens) for span in spans)]
            if not rounds:
                for span, arrays in zip(spans, owned, strict=True):
                    span.row.sequence.extend(span.tokens, arrays)
            rounds.append(tokens)
            # The later rounds write to the same pages, but leave the sequences as they are.
            spans = [
                Span(
                    replace(row, sequence=replace(row.sequence, owned=arrays)), span.end, [t], True
                )
                for row, span, arrays, t in zip(own, spans, owned, tokens, strict=True)
            ]
        for shadow, guesses in zip(ready.values(), zip(*rounds, strict=True), strict=True):
            shadow.guesses, shadow.trials = list(guesses), shadow.trials - 1
        return {row: shadow.guesses for row, shadow in ready.items()}

    def _known(self, tokens: list[int]) -> list[int]:
        """The two models may pad their vocabularies to different sizes."""
        return [min(token, self._vocab_size - 1) for token in tokens]

    def _settle(self, shadow: _Shadow) -> None:
        row, guesses = shadow.row, shadow.guesses
        came = row.tokens[row.length :]
        right = shared_length(guesses, came)
        for index in range(min(right + 1, len(guesses), len(came))):
            shadow.odds.record(index < right)
        if guesses and came and not self._memory.is_recurrent:
            # The keys and values of all but the last guess are in its pages already.
            row.sequence.extend(came[: min(right, len(guesses) - 1, len(came) - 1)], ())
        shadow.guesses = []
