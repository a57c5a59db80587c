"""Time the array core against NumPy, and see how graphs scale.

    python benchmarks/arrays.py              # everything
    python benchmarks/arrays.py exp 'sum.*'  # the lines or groups that match

The two libraries take turns on the same data, and each figure is a median. A ratio is NumPy's time
over ours, so above 1 we are faster. Both sides allocate their result.
"""

import argparse
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from subprocess import check_output
from typing import Any, NamedTuple

import numpy as np
import scipy.special

import lazulite.core as mx
from lazulite import _native

SIDE = 2000  # SIDE x SIDE is four million elements
GRAPH_NODES = (10**4, 10**5, 10**6)

# Beside these composites, every row of native/graph/elementwise.def is timed.
UNARY_COMPOSITES = "round isposinf isneginf degrees radians nan_to_num reciprocal"
BINARY_COMPOSITES = "logical_xor isclose"
# The ranges of the functions that are not defined from -4 to 4.
DOMAINS = {
    **dict.fromkeys(("sqrt", "rsqrt", "reciprocal", "log", "log2", "log10", "log1p"), (0.1, 9)),
    **dict.fromkeys(("arcsin", "arccos", "arctanh", "erfinv"), (-0.99, 0.99)),
    "arccosh": (1, 9),
}
# These have nothing to compute for real numbers.
FOR_COMPLEX = ("real", "imag", "conjugate")
REDUCTIONS = "sum prod max min mean var std all any argmax argmin logsumexp"
NOT_IN_NUMPY: dict[str, Callable[..., Any]] = {
    "erf": scipy.special.erf,
    "erfinv": scipy.special.erfinv,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "logsumexp": lambda x, axis: (
        np.log(np.exp(x - (top := x.max(axis, keepdims=True))).sum(axis)) + top.squeeze(axis)
    ),
}


class Contest(NamedTuple):
    name: str
    ours: Callable[..., Any]
    numpy: Callable[..., Any]
    inputs: tuple[np.ndarray, ...]
    target: float = 1.0
    # A BLAS's threads spin for a while after a call, and would take a core from the next turn.
    pause: float = 0.0


def uniform(low: float, high: float, side: int = SIDE, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).random((side, side), np.float32) * (high - low) + low


def same_name(name: str, *inputs: np.ndarray, label: str = "", **options: Any) -> Contest:
    ours, theirs = getattr(mx, name), NOT_IN_NUMPY.get(name) or getattr(np, name)
    return Contest(name + label, partial(ours, **options), partial(theirs, **options), inputs)


def elementwise() -> Iterator[Contest]:
    a, b = uniform(0.1, 4), uniform(-4, 4, seed=1)
    integers = (a * 1000).astype(np.int32), (b + 4).astype(np.int32)
    functions = _native.elementwise_table()
    functions |= dict.fromkeys(UNARY_COMPOSITES.split(), (1, "Any"))
    functions |= dict.fromkeys(BINARY_COMPOSITES.split(), (2, "Any"))
    for name, (arity, typing) in functions.items():
        if typing in ("Bits", "Integer"):
            yield same_name(name, *integers[:arity], label=" int32")
        elif arity == 2:
            yield same_name(name, a, b)
        elif arity == 1 and name not in FOR_COMPLEX:
            yield same_name(name, uniform(*DOMAINS.get(name, (-4, 4))))
    yield same_name("where", a > 2, a, b)
    yield same_name("clip", b, a_min=-1.0, a_max=1.0)
    yield same_name("add", a, b[0], label=" row")
    yield same_name("add", a, b[:, :1].copy(), label=" column")
    for name, formula in {
        "add scalar": lambda a, b: a + 2.0,
        "add transposed": lambda a, b: a + b.T,
        "add reversed": lambda a, b: a + b[::-1, ::-1],
        "power 2": lambda a, b: a**2,
        "chain of five": lambda a, b: (a * b + 1.0) * (a - b) / a,
    }.items():
        yield Contest(name, formula, formula, (a, b))


def reductions() -> Iterator[Contest]:
    x = uniform(0.999, 1.001)
    # Neither `all` nor `any` may stop early.
    data = {"any": np.zeros_like(x) + 0}
    for name in REDUCTIONS.split():
        for axis in (None, 0, 1):
            label = "" if axis is None else f" axis {axis}"
            yield same_name(name, data.get(name, x), label=label, axis=axis)
    for name in ("sum", "max"):
        yield same_name(name, x.reshape(-1, 4), label=" short rows", axis=1)
        yield same_name(name, x.reshape(-1, 4), label=" few columns", axis=0)
    for axis in (0, 1):
        yield same_name("cumsum", x, label=f" axis {axis}", axis=axis)


def copies() -> Iterator[Contest]:
    x = uniform(-100, 100)
    yield Contest("copy", lambda a: mx.full(a.shape, a), np.copy, (x,))
    yield Contest("fill", mx.ones_like, np.ones_like, (x,))
    for name, view in {
        "transposed": lambda a: a.T,
        "permuted": lambda a: a.reshape(100, 200, 200).transpose(1, 0, 2),
        "reversed": lambda a: a[::-1, ::-1],
        "every other": lambda a: a[:, ::2],
    }.items():
        yield Contest(
            f"copy {name}",
            lambda a, view=view: mx.contiguous(view(a)),
            lambda a, view=view: np.ascontiguousarray(view(a)),
            (x,),
        )
    for other in ("float16", "float64", "int32", "int8", "bool_"):
        for source, target in (("float32", other), (other, "float32")):
            yield Contest(
                f"cast {source} to {target}",
                lambda a, dtype=target: a.astype(getattr(mx, dtype)),
                lambda a, dtype=target: a.astype(getattr(np, dtype)),
                (x.astype(getattr(np, source)),),
            )
    for axis in (0, 1):
        yield Contest(
            f"concatenate axis {axis}",
            lambda a, b, axis=axis: mx.concatenate([a, b], axis),
            lambda a, b, axis=axis: np.concatenate([a, b], axis),
            (x[: SIDE // 2], x[SIDE // 2 :]),
        )


def products() -> Iterator[Contest]:
    inputs = uniform(-1, 1, 1024), uniform(-1, 1, 1024, seed=1)
    for name, product in {
        "matmul 1024": lambda a, b: a @ b,
        "matmul 1024 transposed": lambda a, b: a @ b.T,
    }.items():
        yield Contest(name, product, product, inputs, target=0.95, pause=0.15)


def race(contest: Contest, turns: int) -> tuple[float, float]:
    """Our median time and NumPy's, in seconds."""
    # Without a dtype, float64 would become float32.
    arrays = [mx.array(x, mx.float64 if x.dtype == np.float64 else None) for x in contest.inputs]
    sides = (lambda: mx.eval(contest.ours(*arrays)), lambda: contest.numpy(*contest.inputs))
    times: tuple[list[float], list[float]] = ([], [])
    for _ in range(turns):
        for side, record in zip(sides, times, strict=True):
            time.sleep(contest.pause)
            # A turn's first call wakes the threads and warms the caches, and counts only if it is
            # too slow for that to matter.
            seconds = timed(side)
            record.append(seconds if seconds > 0.03 else timed(side))
    return statistics.median(times[0]), statistics.median(times[1])


def timed(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def peak_resident_bytes() -> int:
    # On Linux, `ru_maxrss` starts from the parent's peak.
    status = Path("/proc/self/status")
    if status.exists():
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def measure_graph(nodes: int) -> None:
    """Print the seconds to build and to evaluate a chain, and the bytes that it took."""
    x = one = mx.ones((4,))
    mx.eval(x + one)
    before = peak_resident_bytes()
    start = time.perf_counter()
    for _ in range(nodes):
        x = x + one
    built = time.perf_counter()
    mx.eval(x)
    done = time.perf_counter()
    assert x[0].item() == nodes + 1
    print(built - start, done - built, peak_resident_bytes() - before)


def report_graphs() -> None:
    print(f"\n{'graphs, per node':28}{'build ns':>10}{'eval ns':>10}{'bytes':>8}")
    for nodes in GRAPH_NODES:
        # Peak memory only rises, so each chain gets a process of its own.
        command = [sys.executable, __file__, "--graph", str(nodes)]
        runs = [map(float, check_output(command).split()) for _ in range(3)]
        build, run, size = (statistics.median(each) / nodes for each in zip(*runs, strict=True))
        print(f"{f'{nodes:,} nodes':28}{build * 1e9:10.0f}{run * 1e9:10.0f}{size:8.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("patterns", nargs="*", default=[".*"], help="regular expressions")
    parser.add_argument("--turns", type=int, default=5, help="timed calls of each side")
    parser.add_argument("--graph", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.graph:
        return measure_graph(options.graph)

    def wanted(*names: str) -> bool:
        return any(re.fullmatch(pattern, name) for pattern in options.patterns for name in names)

    print(f"{mx.instruction_set()}, {mx.get_num_threads()} threads; NumPy {np.__version__}")
    misses = []
    for group in (elementwise, reductions, copies, products):
        contests = [contest for contest in group() if wanted(group.__name__, contest.name)]
        if not contests:
            continue
        print(f"\n{group.__name__:28}{'ours ms':>10}{'NumPy ms':>10}{'ratio':>8}")
        ratios = []
        for contest in contests:
            ours, theirs = race(contest, options.turns)
            ratios.append(theirs / ours)
            print(f"{contest.name:28}{ours * 1e3:10.2f}{theirs * 1e3:10.2f}{ratios[-1]:8.2f}")
            if ratios[-1] < contest.target:
                misses.append(f"{contest.name} ({ratios[-1]:.2f})")
        print(f"{'median ratio':48}{statistics.median(ratios):8.2f}")
    if wanted("graphs"):
        report_graphs()
    print("\nBelow target:", ", ".join(misses) or "none")


if __name__ == "__main__":
    main()
