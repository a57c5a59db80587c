"""Vectorisation: a function of one example becomes a function of a batch."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

from lazulite import _native as native
from lazulite._native import OutOfRangeError, array, rebuild_tree
from lazulite.core.kit.op import ArgumentError
from lazulite.core.transforms.building import fresh_handle, move_axis
from lazulite.core.transforms.functions import arrays_of, entries_at_arrays, skeleton, wraps
from lazulite.core.transforms.walks import map_over_batch
from lazulite.utils import BRANCHES, children, leaves

P = ParamSpec("P")
R = TypeVar("R")


def vmap(fun: Callable[P, R], in_axes: object = 0, out_axes: object = 0) -> Callable[P, R]:
    """Return a function that applies `fun` to each slice along an axis, without a loop.

    `in_axes` says which axis of each argument to map, and `out_axes` where that axis goes in each
    result. Each is an int, None for no axis, or a tree of them that matches the top levels of the
    arguments or results; a lone argument is that tree itself. `fun` runs once, on arrays that have
    no values.
    """

    @wraps("vmap", fun)
    def vectorized(*args: P.args, **kwargs: P.kwargs) -> Any:
        if kwargs:
            raise TypeError(f"[vmap] Arguments must be positional, but {list(kwargs)} are named.")
        inputs = arrays_of(args)
        axes = _axes_of("in_axes", args[0] if len(args) == 1 else args, in_axes)
        batches = [_batch_first(a, axis) for a, axis in zip(inputs, axes, strict=True)]
        batched = [axis is not None for axis in axes]
        size = _common_size([a for a, has in zip(batches, batched, strict=True) if has])
        result: Any = None

        def on_example(example: list[array]) -> Sequence[array]:
            nonlocal result
            result = fun(*rebuild_tree(args, example), **kwargs)
            return arrays_of(result)

        outputs, has_batch = map_over_batch(on_example, batches, batched)
        places = zip(outputs, has_batch, _axes_of("out_axes", result, out_axes), strict=True)
        return rebuild_tree(result, [_place_batch(*place, size) for place in places])

    return vectorized


def _axes_of(parameter: str, tree: Any, axes: Any) -> list[int | None]:
    """The mapped axis of each array in `tree`."""
    for axis in leaves(axes):
        if axis is not None and not hasattr(axis, "__index__"):
            raise ValueError(f"[vmap] {parameter} may hold ints and None, but holds {axis!r}.")
    template = skeleton(tree)
    found = entries_at_arrays(template, axes, spread=True)
    if found is None and isinstance(tree, array):  # Its axis may be in a tuple of one.
        template = (template,)
        found = entries_at_arrays(template, axes, spread=True)
    if found is None:
        role = "arguments" if parameter == "in_axes" else "results"
        raise ValueError(f"[vmap] {parameter} {axes!r} does not match the structure of the {role}.")
    _require_arrays(parameter, template, axes)
    return [None if axis is None else operator.index(axis) for axis in found]


def _require_arrays(parameter: str, tree: Any, axes: Any) -> None:
    if isinstance(axes, BRANCHES):
        if isinstance(axes, list) != isinstance(tree, list):
            raise ValueError(
                f"[vmap] {parameter} has a {type(axes).__name__} where the arrays are in a "
                f"{type(tree).__name__}. Give it the same structure."
            )
        for key, child in children(axes):
            _require_arrays(parameter, tree[key], child)
    elif axes is not None:
        for leaf in leaves(tree):
            if not isinstance(leaf, array):
                raise ValueError(
                    f"[vmap] Only arrays have an axis to map, but {parameter} gives one to "
                    f"{type(leaf).__name__}. Make it an array, or give it the axis None."
                )


def _checked_axis(parameter: str, axis: int, shape: tuple[int, ...]) -> int:
    if not -len(shape) <= axis < len(shape):
        raise OutOfRangeError(f"[vmap] {parameter} holds {axis}, which shape {shape} lacks.")
    return axis % len(shape)


def _batch_first(a: array, axis: int | None) -> array:
    if axis is None:
        return a
    return move_axis(fresh_handle(a), _checked_axis("in_axes", axis, a.shape), 0)


def _common_size(batches: list[array]) -> int:
    sizes = sorted({batch.shape[0] for batch in batches})
    if not sizes:
        raise ArgumentError("[vmap] At least one array must be mapped, but in_axes maps none.")
    if len(sizes) > 1:
        raise ValueError(f"[vmap] The mapped axes must have one size, but have sizes {sizes}.")
    return sizes[0]


def _place_batch(output: array, has_batch: bool, axis: int | None, size: int) -> array:
    if axis is None:
        if has_batch:
            raise ArgumentError("[vmap] out_axes is None for a result that varies along the batch.")
        return fresh_handle(output)
    batch = fresh_handle(output) if has_batch else native.broadcast(output, (size, *output.shape))
    return move_axis(batch, 0, _checked_axis("out_axes", axis, batch.shape))
