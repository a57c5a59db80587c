"""The backward pass."""

import os
import threading
from collections.abc import Sequence
from typing import Any

import lazulite.core as mx
from lazulite import _native as native
from lazulite._native import array
from lazulite.autograd._leaves import ArgumentError, add_to_gradient, owner_of
from lazulite.autograd._modes import enable_grad
from lazulite.core.transforms import walks
from lazulite.core.transforms.building import or_zeros

# Passes on several threads may share a history or a leaf. They build their graphs in turn.
_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def backward(
    y: array | Sequence[array],
    cotangent: array | Sequence[array | None] | None = None,
    retain_graph: bool = False,
) -> None:
    """Add the product of `cotangent` with the Jacobian of `y` to the `.grad` of each leaf.

    `y` is a tracked array, or a list of them with a list of cotangents. An array of one element
    needs no cotangent. The pass computes `y` and the gradients, and frees the history of `y`
    unless `retain_graph` is true.
    """
    outputs, seeds = _paired(y, cotangent)
    with _lock, enable_grad():
        leaves, terms = _differentiate(outputs, seeds, retain_graph)
    # Nothing else holds the history now, so evaluation releases it as it goes. If that fails, no
    # gradient has changed.
    _compute(outputs + terms)
    with _lock:
        totals = list(map(add_to_gradient, leaves, terms))
    _compute(totals)


def _compute(arrays: list[array]) -> None:
    """Those of an enclosing transform may have no data."""
    mx.eval([a for a in arrays if not native.trace_id(a)])


def _differentiate(
    outputs: list[array], seeds: list[array], retain_graph: bool
) -> tuple[list[array], list[array]]:
    """The leaves behind `outputs`, and the pending term for each."""
    sources, leaves = [], []
    for value in native.leaves_behind(outputs):
        if (owner := owner_of(value)) is not None:
            sources.append(value)
            leaves.append(owner)
    start = native.next_value_id()
    terms = list(map(or_zeros, walks.backward(outputs, seeds, sources), sources))
    # A leaf's number is the id of its first value, so this compares two times.
    if any(native.trace_id(a) > native.leaf_number(b) for a, b in zip(terms, sources, strict=True)):
        raise RuntimeError(
            "[backward] Inside a transform such as `compile` or `vmap`, a backward pass cannot add "
            "to a leaf from outside it. Call `backward` on the function's result instead."
        )
    # The rules were recorded as any op is, so that they run just as they do under `grad`.
    native.free_history(terms, start)
    if not retain_graph:
        native.free_history(outputs)
    return leaves, terms


def _paired(y: Any, cotangent: Any) -> tuple[list[array], list[array]]:
    if not isinstance(y, list | tuple):
        y, cotangent = [y], [cotangent]
    elif cotangent is None:
        cotangent = [None] * len(y)
    if not isinstance(cotangent, list | tuple) or len(cotangent) != len(y):
        raise ArgumentError(f"[backward] A list of {len(y)} arrays needs as many cotangents.")
    seeds = [_seed(*pair) for pair in zip(y, cotangent, strict=True)]
    # Fresh handles, which another thread cannot update during the pass.
    return [+output for output in y], seeds


def _seed(output: object, cotangent: object) -> array:
    if not isinstance(output, array):
        raise TypeError(f"[backward] Expected an array, but received {type(output).__name__}.")
    if not native.is_tracked(output):
        raise RuntimeError(
            "[backward] The array is not tracked: it does not derive from a leaf, or was made "
            "inside `no_grad()`. Make leaves with `autograd.leaf` or `autograd.track`."
        )
    if cotangent is None:
        if output.size != 1:
            raise ArgumentError(
                f"[backward] An array of shape {output.shape} needs a cotangent of that shape. "
                "Give one, or reduce the array with `sum` or `mean`."
            )
        return mx.ones(output.shape, output.dtype)
    seed = native.detached(native.as_array(cotangent, output.dtype))
    if seed.shape != output.shape:
        raise ArgumentError(
            f"[backward] The cotangent must have shape {output.shape}, but has {seed.shape}."
        )
    return seed.astype(output.dtype)
