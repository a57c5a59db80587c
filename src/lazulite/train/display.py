"""What a run shows of itself: a bar on a terminal, and otherwise a line of the log now and then."""

import logging
import sys
import time
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from rich.progress import Progress

_LOGGER = logging.getLogger(__name__)
SECONDS_BETWEEN_LINES = 10
_SECONDS_BETWEEN_FRAMES = 0.2


class Display:
    """Silent unless the "lazulite" logger is at the level INFO, as it is on the command line."""

    def __init__(self, first_step: int, steps: int, unit: str) -> None:
        self._first_step, self._steps, self._unit = first_step, steps, unit
        self._started = self._shown = time.monotonic()
        self._bar: Progress | None = None

    def __enter__(self) -> Self:
        if _LOGGER.isEnabledFor(logging.INFO) and sys.stderr is not None and sys.stderr.isatty():
            from rich.console import Console
            from rich.progress import BarColumn, Progress

            self._bar = Progress(
                BarColumn(bar_width=24),
                "{task.description}",
                console=Console(stderr=True, highlight=False),
                auto_refresh=False,  # Its thread would compete with the training.
                transient=True,
                redirect_stdout=False,
            )
            self._task = self._bar.add_task("", total=self._steps, completed=self._first_step)
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.stop()

    def advance(self, step: int, loss: float, rate: float | None) -> None:
        """Note that `step` is done."""
        now = time.monotonic()
        pause = SECONDS_BETWEEN_LINES if self._bar is None else _SECONDS_BETWEEN_FRAMES
        if now - self._shown < pause:
            return
        self._shown = now
        left = (now - self._started) * (self._steps - step) / (step - self._first_step)
        parts = [f"Step {step:,}/{self._steps:,}", f"loss {loss:.4g}"]
        if rate is not None:
            parts.append(f"{rate:,.0f} {self._unit}/s")
        text = ", ".join([*parts, f"{timedelta(seconds=round(left))} left"])
        if self._bar is None:
            _LOGGER.info("%s", text)
        else:
            self._bar.update(self._task, completed=step, description=text, refresh=True)

    def validated(self, step: int, train_loss: float, metrics: dict[str, Any]) -> None:
        """Leave a line for a validation."""
        text = f"Step {step:,}: training loss {train_loss:.4g}; validation {describe(metrics)}"
        if self._bar is None:
            _LOGGER.info("%s", text)
        else:
            self._bar.console.print(text, markup=False)


def describe(metrics: dict[str, Any]) -> str:
    """The metrics that are single fractional numbers, as a phrase."""
    return ", ".join(
        f"{name.replace('_', ' ')} {value:.4g}"
        for name, value in metrics.items()
        if isinstance(value, float)
    )
