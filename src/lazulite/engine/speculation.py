"""Which tokens to guess, and how many are worth verifying.

A guess never decides a token. The sampler draws as it always does, and where it draws the guess,
the logits of the next position are there already. So a seed gives the same reply either way.
"""

import time
from collections.abc import Sequence
from itertools import islice

from lazulite.engine.drafter import Drafter
from lazulite.engine.lookup import Lookup
from lazulite.engine.pace import Pace
from lazulite.engine.pages import PAGE
from lazulite.engine.scheduler import Guesses, Row, Span

# The tokens of a step with guesses. There are few widths, since each needs its own plan.
_WIDTHS = (2, 3, 4, 6, 8, 12, 16, 24, 32)
_MOST_GUESSES = PAGE - 1
_MOST_DRAFTED = 7
_DRAFTED_ON_TRIAL = 3
_LEAST_CHANCE = 0.1
# Chances and costs are estimates, so guessing has to promise this much more than it costs.
_LEAST_GAIN = 1.08
# In steps: tracing a plan, spread over its likely uses.
_COST_OF_A_NEW_WIDTH = 0.3
# After a wrong guess, a recurrent state goes back to the start of its span and reads it again.
_COST_OF_REREADING = 1.4


class Speculator:
    """Takes the guesses that promise the most tokens a second, or none."""

    def __init__(self, pace: Pace, drafter: Drafter | None, *, is_recurrent: bool) -> None:
        self._pace, self.drafter, self._is_recurrent = pace, drafter, is_recurrent
        self._lookups: dict[Row, Lookup] = {}
        self._used_widths: set[int] = set()

    def guess(self, rows: Sequence[Row]) -> Guesses:
        """What may follow the tokens of `rows`, which are all the rows of the next step."""
        if len(rows) >= _WIDTHS[-1] or not any(map(_room, rows)):
            return {}
        self._lookups = {row: self._lookups.get(row) or Lookup(row.request.prompt) for row in rows}
        for row, lookup in self._lookups.items():
            lookup.follow(row.tokens)
        if self.drafter:
            self.drafter.follow(rows)
        # The first token of a reply does not wait, nor does a row that has a span to read again.
        guessing = [row for row in rows if row.request.tokens and not row.unread and _room(row)]
        if not guessing or self._pace.needs_plain_step():
            return {}
        gain, guesses = self._looked_up(guessing, len(rows))
        if self.drafter and (count := self._worth_drafting(self.drafter, guessing, gain)):
            guesses = self._drafted(self.drafter, guessing, count) or guesses
        return guesses

    def record(self, spans: Sequence[Span], seconds: float) -> None:
        """Take in the time of a step that had only replies, and traced no plan."""
        self._pace.record_step(len(spans), sum(len(span.tokens) for span in spans), seconds)

    def _looked_up(self, guessing: list[Row], rows: int) -> tuple[float, Guesses]:
        """The likeliest guesses from the rows' own text, and the speed that they promise."""
        offers = [(*offer, row) for row in guessing for offer in self._offers(row)]
        offers.sort(key=lambda offer: -offer[1])
        best, count = _LEAST_GAIN, 0
        for width in _WIDTHS:
            if 0 < width - rows <= len(offers):
                expected = sum(chance for _, chance, _ in offers[: width - rows])
                novelty = 0 if width in self._used_widths else _COST_OF_A_NEW_WIDTH
                gain = (1 + expected / rows) / (self._cost(rows, width) + novelty)
                if gain > best:
                    best, count = gain, width - rows
        self._used_widths.add(rows + count)
        guesses: Guesses = {}
        for token, _, row in offers[:count]:
            guesses.setdefault(row, []).append(token)
        return best, guesses

    def _offers(self, row: Row) -> list[tuple[int, float]]:
        """The row's next tokens, each with the chance that it and all before it are right."""
        mask = row.request.sampler.mask
        forced = mask.forced()[: _room(row)] if mask else []
        offers, chance = [(token, 1.0) for token in forced], 1.0
        for index, (token, given) in enumerate(islice(self._lookups[row].guesses(), _room(row))):
            if index < len(forced):
                if token != forced[index]:
                    break
            elif (chance := chance * given) < _LEAST_CHANCE:
                break
            else:
                offers.append((token, chance))
        return offers[: mask.count_allowed([token for token, _ in offers])] if mask else offers

    def _worth_drafting(self, drafter: Drafter, guessing: list[Row], to_beat: float) -> int:
        """How many tokens the draft model should guess for each row."""
        rows, best = len(self._lookups), 0
        most = min((_WIDTHS[-1] - rows) // len(guessing), _MOST_DRAFTED)
        if to_beat == _LEAST_GAIN and any(map(drafter.is_on_trial, guessing)):
            best = min(most, _DRAFTED_ON_TRIAL)
        expected = 0.0
        for count in range(1, most + 1):
            expected += sum(drafter.chance(row) ** count for row in guessing)
            cost = self._cost(rows, rows + count * len(guessing)) + self._pace.of_drafting(count)
            if (gain := (1 + expected / rows) / cost) > to_beat:
                to_beat, best = gain, count
        return best

    def _drafted(self, drafter: Drafter, guessing: list[Row], count: int) -> Guesses:
        if not (ready := [row for row in guessing if drafter.prepare(row, count)]):
            return {}
        started, traces = time.perf_counter(), drafter.runner.traces
        drafted = drafter.guess(ready, count)
        if drafter.runner.traces == traces:
            self._pace.record_drafting(len(self._lookups), count, time.perf_counter() - started)
        guesses = {row: tokens[: _room(row)] for row, tokens in drafted.items()}
        for row, tokens in guesses.items():
            if mask := row.request.sampler.mask:
                del tokens[mask.count_allowed(tokens) :]
        return guesses

    def _cost(self, rows: int, width: int) -> float:
        extra = self._pace.of_step(rows, width) - 1
        return 1 + extra * (_COST_OF_REREADING if self._is_recurrent else 1)


def _room(row: Row) -> int:
    """The most guesses that could be of use. One more token comes after the last of them."""
    return min(row.limit - len(row.tokens) - 1, _MOST_GUESSES) if row.request.speculate else 0
