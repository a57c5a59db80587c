"""The machine's limits, as the best that either NumPy's BLAS or our own kernels reach."""

import platform
import re
from collections.abc import Iterable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from measuring import Side, in_turns, rate

import lazulite.core as mx

_FAR_BEYOND_THE_CACHES = (65536, 4096)  # 1 GiB of float32
_SQUARE = 2048


def describe(chosen: Mapping[str, Any], packages: Iterable[str]) -> dict[str, Any]:
    """What a table was measured on, with the `chosen` options and the packages' versions."""
    installed = {p.name.replace("_", "-"): p.version for p in metadata.distributions()}
    return {
        "processor": f"{processor_name()} ({mx.instruction_set()})",
        "threads": mx.get_num_threads(),
        **chosen,
        "read GB/s": round(read_bandwidth(), 1),
        "float32 GFLOP/s": round(arithmetic_rate()),
    } | {name: installed[name] for name in packages if name in installed}


def processor_name() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return name[1] if name else platform.machine()


def memory_readers() -> dict[str, Side]:
    """Ways to read memory once through, each of which returns its GB/s."""
    matrix = mx.ones(_FAR_BEYOND_THE_CACHES)
    vector = mx.ones(matrix.shape[1])
    same_matrix, same_vector = np.asarray(matrix), np.asarray(vector)
    readers = {
        "sum": lambda: mx.eval(matrix.sum()),
        "product": lambda: mx.eval(vector @ matrix.T),
        "NumPy's product": lambda: same_matrix @ same_vector,
    }
    return {name: _best_of_three(read, matrix.nbytes / 1e9) for name, read in readers.items()}


def read_bandwidth() -> float:
    """GB/s."""
    return max(in_turns(memory_readers(), rounds=3).values())


def arithmetic_rate() -> float:
    """GFLOP/s in a large float32 product."""
    matrix = mx.random.uniform(shape=(_SQUARE, _SQUARE))
    same = np.asarray(matrix)
    products = {"ours": lambda: mx.eval(matrix @ matrix), "NumPy's": lambda: same @ same}
    sides = {name: _best_of_three(run, 2 * _SQUARE**3 / 1e9) for name, run in products.items()}
    return max(in_turns(sides, rounds=3).values())


def _best_of_three(work, amount: float) -> Side:
    return lambda: max(rate(work, amount) for _ in range(3))
