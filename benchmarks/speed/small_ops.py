"""Operations on small float32 arrays, where the cost of a call is most of the time.

Each case is an expression that is timed in a bare loop. Ours includes `mx.eval`.
"""

import statistics
import timeit
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from measuring import OURS, Result, Settings, Side, against_best, in_turns
from numpy.lib.stride_tricks import sliding_window_view

import lazulite.core as mx
from lazulite import nn

_SECONDS_A_TURN = 0.004
_VECTORS = {
    "add": ("a + b", "a + b"),
    "subtract": ("a - b", "a - b"),
    "multiply": ("a * b", "a * b"),
    "divide": ("a / b", "a / b"),
    "chain": ("nn.relu((a * 2 + 1) / 3)", "np.maximum((a * 2 + 1) / 3, 0)"),
    "relu": ("nn.relu(a)", "np.maximum(a, 0)"),
    "sigmoid": ("mx.sigmoid(a)", "1 / (1 + np.exp(-a))"),
    "tanh": ("mx.tanh(a)", "np.tanh(a)"),
    "exp": ("mx.exp(a)", "np.exp(a)"),
    "log": ("mx.log(b)", "np.log(b)"),
    "sum": ("a.sum()", "a.sum()"),
    "mean": ("a.mean()", "a.mean()"),
}
_MATRICES = {"matmul": "a @ b", "sum over axis 1": "a.sum(1)", "mean over axis 0": "a.mean(0)"}


class Case(NamedTuple):
    """Two expressions with the same value, of `a` and a positive `b` of these shapes."""

    name: str
    ours: str
    numpy: str
    a: tuple[int, ...]
    b: tuple[int, ...]


def _convolve(images: np.ndarray, filters: np.ndarray) -> np.ndarray:
    padded = np.pad(images, ((0, 0), (1, 1), (1, 1), (0, 0)))
    windows = sliding_window_view(padded, (3, 3), axis=(1, 2))
    return np.tensordot(windows, filters, ((4, 5, 3), (1, 2, 3)))


def _windows(images: np.ndarray) -> np.ndarray:
    count, height, width, channels = images.shape
    return images.reshape(count, height // 2, 2, width // 2, 2, channels)


def _regress(x, y):
    """Ten steps of gradient descent on a line, in whichever library `x` and `y` are from."""
    slope = intercept = 0.0
    for _ in range(10):
        error = x * slope + intercept - y
        slope = slope - 0.1 * (error * x).mean()
        intercept = intercept - 0.1 * error.mean()
    return slope + intercept


_NAMES = {
    "mx": mx,
    "nn": nn,
    "np": np,
    "convolve": _convolve,
    "windows": _windows,
    "regress": _regress,
    "max_pool": nn.MaxPool2d(2),
    "mean_pool": nn.AvgPool2d(2),
}


def _cases() -> Iterator[Case]:
    for name, expressions in _VECTORS.items():
        for size in (1, 8, 32, 128, 1024, 4096, 16384):
            yield Case(name, *expressions, (size,), (size,))
    for name, expression in _MATRICES.items():
        for side in (16, 64, 128, 256):
            yield Case(name, expression, expression, (side, side), (side, side))
    for shapes in (((1, 8, 8, 1), (1, 3, 3, 1)), ((4, 16, 16, 3), (8, 3, 3, 3))):
        yield Case("conv2d", "mx.conv2d(a, b, padding=1)", "convolve(a, b)", *shapes)
    for kind in ("max", "mean"):
        for shape in ((1, 16, 16, 1), (4, 32, 32, 3)):
            yield Case(f"{kind} pool", f"{kind}_pool(a)", f"windows(a).{kind}((2, 4))", shape, (1,))
    yield Case("regression", "regress(a, b)", "regress(a, b)", (32,), (32,))


def _looped(statement, names: dict | None = None) -> Side:
    """A side that repeats `statement` for a few milliseconds, and returns its calls a second."""
    timer = timeit.Timer(statement, globals=names)
    timer.timeit(3)
    count = max(3, int(_SECONDS_A_TURN * 10 / timer.timeit(10)))

    def side() -> float:
        timer.timeit(3)  # Wakes the threads and warms the caches.
        return count / timer.timeit(count)

    return side


def _race(case: Case, rounds: int) -> dict[str, float]:
    random = np.random.default_rng(0)
    a, b = random.standard_normal(case.a, np.float32), random.random(case.b, np.float32) + 0.5
    theirs, ours = _NAMES | {"a": a, "b": b}, _NAMES | {"a": mx.array(a), "b": mx.array(b)}
    np.testing.assert_allclose(eval(case.ours, ours), eval(case.numpy, theirs), 1e-4, 1e-4)
    sides = {OURS: _looped(f"mx.eval({case.ours})", ours), "NumPy": _looped(case.numpy, theirs)}
    # A BLAS's threads spin for a while after a call, and would take a core from the next turn.
    uses_threads = case.name in ("matmul", "conv2d") and a.size > 64 * 16
    return in_turns(sides, rounds, pause=0.15 if uses_threads else 0)


def small_ops(settings: Settings) -> Iterator[Result]:
    """103 small operations against NumPy"""
    rates = {
        f"{case.name} {'x'.join(map(str, case.a))}": _race(case, 2 * settings.rounds + 1)
        for case in _cases()
    }
    ratios = {name: sides[OURS] / sides["NumPy"] for name, sides in rates.items()}
    wins, worst = sum(ratio > 1 for ratio in ratios.values()), min(ratios, key=ratios.get)
    means = {
        name: statistics.geometric_mean(sides[name] for sides in rates.values()) / 1000
        for name in (OURS, "NumPy")
    }
    result = against_best(f"{len(rates)} small ops, geometric mean", "calls/ms", means)
    yield replace(
        result,
        goal="1.3x, 80 wins, none under 0.6x",
        met=result.ratio >= 1.3 and wins >= 80 and ratios[worst] >= 0.6,
        remark=f"{wins} wins; the worst is {worst}, {ratios[worst]:.2f}x",
        details={
            name: f"{1e6 / sides[OURS]:.2f} us against {1e6 / sides['NumPy']:.2f}, "
            f"{ratios[name]:.2f}x"
            for name, sides in rates.items()
        },
    )


def gradients(settings: Settings) -> Iterator[Result]:
    """small gradients against PyTorch and jitted JAX"""
    import jax
    import torch

    functions = {
        "a sum of squares": lambda library, x: (x * x).sum(),
        "an elementwise chain": lambda library, x: (library.tanh(x * 2 + 1) / 3).sum(),
    }

    def sides(function, data: np.ndarray) -> dict[str, Side]:
        ours, jitted = (
            mx.compile(mx.grad(partial(function, mx))),
            jax.jit(jax.grad(partial(function, jax.numpy))),
        )
        x, y, z = mx.array(data), jax.numpy.array(data), torch.tensor(data, requires_grad=True)
        return {
            OURS: _looped(lambda: mx.eval(ours(x))),
            "jitted JAX": _looped(lambda: jitted(y).block_until_ready()),
            "PyTorch": _looped(lambda: torch.autograd.grad(function(torch, z), z)),
        }

    for name, function in functions.items():
        rates = [
            in_turns(sides(function, np.linspace(-1, 1, size, dtype=np.float32)), settings.rounds)
            for size in (1, 128, 1024)
        ]
        means = {side: statistics.geometric_mean(r[side] for r in rates) / 1e3 for side in rates[0]}
        yield against_best(f"Compiled gradient of {name}", "calls/ms", means)
