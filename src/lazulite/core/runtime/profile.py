"""Where evaluation spends its time."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from threading import Lock
from typing import NamedTuple

from lazulite import _native

__all__ = ["profile"]

_NAME_WIDTH = 44


class Cost(NamedTuple):
    """What all the runs of one primitive took. `bytes` adds up their inputs and outputs."""

    calls: int
    seconds: float
    bytes: int


@dataclass(eq=False)
class Profile:
    """The `costs` by primitive, slowest first, and the `seconds` that the whole block took.

    Both are filled in when the block ends. A fused program's name joins its ops with "+".
    """

    costs: dict[str, Cost] = field(default_factory=dict)
    seconds: float = 0.0

    def table(self, rows: int | None = 20) -> str:
        """The slowest `rows` primitives as text, with a line for the rest and one for the total."""
        lines = list(self.costs.items())
        if rows is not None and len(lines) > rows + 1:
            lines[rows:] = [(f"{len(lines) - rows} others", _total([c for _, c in lines[rows:]]))]
        total = _total(list(self.costs.values()))
        text = [f"{'primitive':{_NAME_WIDTH}}{'calls':>10}{'ms':>11}{'share':>7}{'MB':>12}"]
        for name, (calls, seconds, size) in [*lines, ("total", total)]:
            shown = name if len(name) <= _NAME_WIDTH else name[: _NAME_WIDTH - 3] + "..."
            text.append(
                f"{shown:{_NAME_WIDTH}}{calls:10,}{seconds * 1e3:11,.2f}"
                f"{seconds / (total.seconds or 1):7.1%}{size / 1e6:12,.1f}"
            )
        outside = max(self.seconds - total.seconds, 0)
        return "\n".join(
            [*text, f"{'outside the kernels':{_NAME_WIDTH + 10}}{outside * 1e3:11,.2f}"]
        )

    def __str__(self) -> str:
        return self.table()


_lock = Lock()
_running: list[Profile] = []


@contextmanager
def profile() -> Iterator[Profile]:
    """Record each primitive that any thread evaluates inside a `with` block. Blocks may nest.

    Arrays are lazy, so work counts where it is evaluated, and not where it was written.
    """
    result, started = Profile(), time.perf_counter()
    with _lock:
        _collect()
        _native.start_profile()
        _running.append(result)
    try:
        yield result
    finally:
        with _lock:
            result.seconds = time.perf_counter() - started
            _collect()
            _running.remove(result)
            if _running:
                _native.start_profile()


def _collect() -> None:
    """Stop the one native recorder, and add what it holds to each running profile."""
    entries = _native.stop_profile() if _running else []
    for running in _running:
        costs = running.costs
        for name, *figures in entries:
            cost = Cost._make(figures)
            costs[name] = _total([costs[name], cost]) if name in costs else cost
        running.costs = dict(sorted(costs.items(), key=lambda entry: -entry[1].seconds))


def _total(costs: list[Cost]) -> Cost:
    return Cost._make(sum(cost[column] for cost in costs) for column in range(len(Cost._fields)))
