"""Schedules: functions from the number of steps taken to a learning rate.

The step is an array, so a schedule goes on moving inside a compiled function.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import lazulite.core as mx

Schedule: TypeAlias = Callable[[Any], Any]


def _require_steps(schedule: str, name: str, steps: int) -> None:
    if not steps > 0:
        raise ValueError(f"[{schedule}] '{name}' must be positive, not {steps}.")


def exponential_decay(init: float, decay_rate: float) -> Schedule:
    """Starts at `init`, and is multiplied by `decay_rate` at every step."""

    def schedule(step: Any) -> Any:
        return init * float(decay_rate) ** step

    return schedule


def step_decay(init: float, decay_rate: float, step_size: int) -> Schedule:
    """Starts at `init`, and is multiplied by `decay_rate` after every `step_size` steps."""
    _require_steps("step_decay", "step_size", step_size)

    def schedule(step: Any) -> Any:
        return init * float(decay_rate) ** (step // step_size)

    return schedule


def cosine_decay(init: float, decay_steps: int, end: float = 0.0) -> Schedule:
    """Follows half a cosine wave from `init` to `end` in `decay_steps` steps, and stays there."""
    _require_steps("cosine_decay", "decay_steps", decay_steps)

    def schedule(step: Any) -> mx.array:
        done = mx.minimum(step, decay_steps) / decay_steps
        return end + (init - end) * 0.5 * (1 + mx.cos(math.pi * done))

    return schedule


def linear_schedule(init: float, end: float, steps: int) -> Schedule:
    """Goes straight from `init` to `end` in `steps` steps, and stays there."""
    _require_steps("linear_schedule", "steps", steps)

    def schedule(step: Any) -> mx.array:
        done = mx.minimum(step, steps) / steps
        return init * (1 - done) + end * done

    return schedule


def join_schedules(schedules: Sequence[Schedule], boundaries: Sequence[int]) -> Schedule:
    """Moves on to the next schedule at each boundary. Each counts its steps from its own start."""
    if len(boundaries) != len(schedules) - 1:
        raise ValueError(
            "[join_schedules] There must be at least one schedule, and one boundary fewer, "
            f"not {len(schedules)} schedules and {len(boundaries)} boundaries."
        )

    def schedule(step: Any) -> Any:
        value = schedules[0](step)
        for boundary, later in zip(boundaries, schedules[1:], strict=True):
            # The step is unsigned, so it must not pass below the boundary.
            value = mx.where(step < boundary, value, later(mx.maximum(step, boundary) - boundary))
        return value

    return schedule
