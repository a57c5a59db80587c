"""What all rows share: their settings, their results, and the way in which sides take turns."""

import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

OURS = "Lazulite"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "lazulite/benchmarks")

Side = Callable[[], float]
"""Does the work once, and returns its rate."""


@dataclass(frozen=True)
class Settings:
    """The command's options."""

    models: list[str]
    types: list[str]
    rounds: int
    threads: int
    cache: Path


@dataclass(frozen=True)
class Result:
    """One line of the table. `ratio` is above 1 where we are ahead."""

    work: str
    unit: str
    ours: float
    peer: str
    theirs: float
    ratio: float
    goal: str = ""
    met: bool | None = None
    remark: str = ""
    details: Mapping[str, Any] = field(default_factory=dict)


def limit_threads(count: int) -> None:
    """Libraries read these as they load, here and in the processes that this one starts."""
    for library in ("OMP", "OPENBLAS", "MKL"):
        os.environ[f"{library}_NUM_THREADS"] = str(count)
    # JAX has no such setting, and counts the cores that it may use.
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:count])


def against_best(
    work: str, unit: str, rates: Mapping[str, float], goal: float | None = None
) -> Result:
    """Our rate against the highest of the others."""
    peer = max((name for name in rates if name != OURS), key=rates.__getitem__)
    ratio = rates[OURS] / rates[peer]
    aim = {} if goal is None else {"goal": f"{goal}x", "met": ratio >= goal}
    return Result(work, unit, rates[OURS], peer, rates[peer], ratio, **aim, details=rates)


def turns(sides: Mapping[str, Callable[[], Any]], rounds: int, pause: float) -> dict[str, list]:
    """What each side returned in each round. The order rotates, so that none always goes first."""
    names = list(sides)
    figures = {name: [] for name in names}
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            if pause:
                time.sleep(pause)  # Lets the other side's threads stop spinning.
            figures[name].append(sides[name]())
    return figures


def in_turns(sides: Mapping[str, Side], rounds: int, pause: float = 0.1) -> dict[str, float]:
    """The median rate of each side."""
    return {name: statistics.median(rates) for name, rates in turns(sides, rounds, pause).items()}


def rate(work: Callable[[], object], amount: float) -> float:
    """`amount` over the seconds that `work` takes."""
    started = time.perf_counter()
    work()
    return amount / (time.perf_counter() - started)


@contextmanager
def separate_process(prepare: Callable[..., Side], *arguments: Any) -> Iterator[Callable[[], Any]]:
    """Runs the side that `prepare` returns in a new process, so that its memory is its own.

    Each call gives the rate, and that process's peak memory in MB.
    """
    context = multiprocessing.get_context("spawn")
    near, far = context.Pipe()
    process = context.Process(target=_serve, args=(far, prepare, arguments))
    process.start()
    far.close()

    def take_turn() -> Any:
        near.send(None)
        return near.recv()

    try:
        near.recv()
        yield take_turn
    finally:
        process.terminate()
        process.join()


def _serve(connection: Connection, prepare: Callable[..., Side], arguments: tuple) -> None:
    from lazulite.commands.reporting import peak_memory_mb

    side = prepare(*arguments)
    connection.send(None)
    while True:
        connection.recv()
        connection.send((side(), peak_memory_mb()))
