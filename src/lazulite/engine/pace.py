"""What it costs to verify guesses, in units of a step that has none."""

from collections import deque

import lazulite.core as mx
from lazulite.core.transforms.functions import arrays_of
from lazulite.models.base import LanguageModel

# Timings drift with the length of the context and the load of the machine.
_FRESH_STEPS = 48
_LEAST_SURCHARGE = 0.25


class Ratio:
    """The median of a few recent measurements, which returns to `usual` if there are no more."""

    def __init__(self, usual: float) -> None:
        self.value = self._usual = usual
        self._recent = deque([usual, usual], maxlen=7)

    def record(self, measured: float) -> None:
        """Take in one measurement."""
        self._recent.append(measured)
        self.value = sorted(self._recent)[len(self._recent) // 2]

    def fade(self) -> None:
        """Doubt a high value, since it prevents the very steps that would correct it."""
        if self.value > self._usual:
            self.record(self._usual)


class Pace:
    """Starts from a typical CPU's costs, and corrects them by the clock.

    It ignores the clock for a model whose rounding depends on the width of a step, so that the
    same request takes the same steps and gets the same reply each time.
    """

    def __init__(self, model: LanguageModel, draft_model: LanguageModel | None) -> None:
        self._is_timed = _rounds_alike_at_any_width(model)
        self._surcharge = Ratio(1.0)
        self._draft = Ratio(0.05 + _nbytes(draft_model) / (_nbytes(model) or 1))
        # The latest steps with no guesses: their rows, their seconds, and the steps since.
        self._rows, self._plain, self._age = 0, deque[float](maxlen=3), 0
        self._steps = 0

    def of_step(self, rows: int, tokens: int) -> float:
        """A step of this many tokens in all."""
        return 1 + max(self._surcharge.value, _LEAST_SURCHARGE) * _usual_extra(rows, tokens)

    def of_drafting(self, count: int) -> float:
        """Having the draft model guess `count` tokens for each row."""
        return count * self._draft.value

    def needs_plain_step(self) -> bool:
        """Whether it has nothing recent to compare a step with."""
        return self._is_timed and (not self._plain or self._age >= _FRESH_STEPS)

    def record_step(self, rows: int, tokens: int, seconds: float) -> None:
        """Take in the time of a step."""
        if not self._is_timed:
            return
        if tokens > rows:
            self._age += 1
            if rows == self._rows:
                self._surcharge.record(
                    (seconds / min(self._plain) - 1) / _usual_extra(rows, tokens)
                )
            return
        if rows != self._rows or self._age >= _FRESH_STEPS:
            self._plain.clear()
        self._plain.append(seconds)
        self._rows, self._age, self._steps = rows, 0, self._steps + 1
        if self._steps % _FRESH_STEPS == 0:
            self._surcharge.fade()

    def record_drafting(self, rows: int, count: int, seconds: float) -> None:
        """Take in the time that the draft model took."""
        if rows == self._rows:
            self._draft.record(seconds / count / min(self._plain))


def _usual_extra(rows: int, tokens: int) -> float:
    """The weights are read once, whatever the width, and each token adds arithmetic."""

    def cost(width: int) -> float:
        return 1.0 if width == 1 else 1.05 + 0.12 * width

    return cost(tokens) / cost(rows) - 1


def _nbytes(model: LanguageModel | None) -> int:
    return sum(array.nbytes for array in arrays_of(model))


def _rounds_alike_at_any_width(model: LanguageModel) -> bool:
    packed = (mx.uint8, mx.uint32, mx.bfloat16)
    is_packed = any(array.ndim > 1 and array.dtype in packed for array in arrays_of(model))
    return is_packed and mx.default_device().type == mx.cpu
