"""Functions that steer the transforms: rules of one's own, checkpoints and dependencies."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, ParamSpec, Self, TypeVar, overload

from lazulite import _native as native
from lazulite._native import OutOfRangeError, array, is_traced, rebuild_tree
from lazulite.core.transforms.building import (
    batch_size,
    broadcast_to,
    convert,
    fresh_handle,
    move_axis,
    or_zeros,
    unbroadcast,
)
from lazulite.core.transforms.functions import arrays_of, entries_at_arrays, skeleton, wraps
from lazulite.core.transforms.registry import RECOMPUTED, TRANSPARENT, Overrides, Tangents
from lazulite.utils import leaves, tree_map

P = ParamSpec("P")
R = TypeVar("R")


class custom_function(Generic[P, R]):
    """Wrap a function so that it can be given its own vjp, jvp and vmap rules.

    A transform without a rule goes through the function's body. A rule sees the arguments alone,
    so it treats any array that the function captures as a constant.
    """

    def __init__(self, f: Callable[P, R]) -> None:
        wraps("custom_function", f)(self)
        self._function = f
        self._rules: dict[str, Callable[..., Any]] = {}

    def vjp(self, f: Callable[..., Any]) -> Self:
        """Set the rule `f(primals, cotangents, outputs)`, which returns the primals' cotangents.

        `primals` is the lone positional argument, or a tuple of them; keyword arguments are passed
        on. The result has the structure of `primals`, with None for zero.
        """
        self._rules["vjp"] = f
        return self

    def jvp(self, f: Callable[..., Any]) -> Self:
        """Set the rule `f(primals, tangents)`, which returns the outputs' tangents.

        The tangent of an argument that is not being differentiated is None.
        """
        self._rules["jvp"] = f
        return self

    def vmap(self, f: Callable[..., Any]) -> Self:
        """Set the rule `f(inputs, axes)`, which returns the outputs and their batch axes.

        The axis of an input or output that has no batch is None.
        """
        self._rules["vmap"] = f
        return self

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        inputs = [fresh_handle(a) for a in arrays_of((args, kwargs))]
        arguments = skeleton((args, kwargs))
        result = self._function(*args, **kwargs)
        outputs = arrays_of(result)
        if not self._rules or not outputs or not any(map(is_traced, inputs + outputs)):
            return result
        call = _Call(dict(self._rules), arguments, result)
        overrides = Overrides(**{mode: getattr(call, mode) for mode in self._rules})
        return rebuild_tree(result, native.custom(overrides, outputs, inputs))


class _Call:
    """One call of a custom function, which translates between its rules' trees and flat lists."""

    def __init__(self, rules: dict[str, Callable[..., Any]], arguments: Any, result: Any) -> None:
        self._rules = rules
        self._arguments = arguments
        self._result = skeleton(result)
        self._types = [(a.shape, a.dtype) for a in arrays_of(result)]

    def _primals(self, inputs: list[array], mode: str) -> tuple[Any, dict[str, Any]]:
        args, kwargs = rebuild_tree(self._arguments, [fresh_handle(a) for a in inputs])
        if kwargs and mode != "vjp":
            raise ValueError(
                f"[custom_function] A {mode} rule takes positional arguments only, but the call "
                f"named {list(kwargs)}."
            )
        return args[0] if len(args) == 1 else args, kwargs

    def vjp(
        self, inputs: list[array], cotangents: Tangents, outputs: list[array], needed: list[bool]
    ) -> Tangents:
        primals, kwargs = self._primals(inputs, "vjp")
        seeds = [fresh_handle(or_zeros(*pair)) for pair in zip(cotangents, outputs, strict=True)]
        trees = (rebuild_tree(self._result, arrays) for arrays in (seeds, outputs))
        found = _entries("vjp", primals, self._rules["vjp"](primals, *trees, **kwargs))
        if any(needed[len(found) :]):
            raise ValueError(
                f"[custom_function] The vjp rule returned {len(found)} cotangents for "
                f"{len(inputs)} arrays, and one of the others is needed."
            )
        results: list[array | None] = [None] * len(inputs)
        for i, (cotangent, primal) in enumerate(zip(found, inputs, strict=False)):
            if needed[i] and cotangent is not None:
                shape = _common_shape("vjp", cotangent, primal.shape)
                results[i] = unbroadcast(broadcast_to(cotangent, shape), primal)
        return results

    def jvp(self, inputs: list[array], tangents: Tangents) -> Tangents:
        primals, _ = self._primals(inputs, "jvp")
        seeds = (None if tangent is None else fresh_handle(tangent) for tangent in tangents)
        answer = self._rules["jvp"](primals, _at_arrays(primals, seeds))
        return [
            None if tangent is None else convert(_expanded("jvp", tangent, shape), dtype)
            for tangent, (shape, dtype) in zip(
                self._for_outputs("jvp", answer), self._types, strict=True
            )
        ]

    def vmap(self, inputs: list[array], batched: list[bool]) -> list[array]:
        primals, _ = self._primals(inputs, "vmap")
        in_axes = (0 if has_batch else None for has_batch in batched)
        answer = self._rules["vmap"](primals, _at_arrays(primals, in_axes))
        if not isinstance(answer, tuple) or len(answer) != 2:
            raise ValueError("[custom_function] A vmap rule must return (outputs, axes).")
        outputs = self._for_outputs("vmap", answer[0])
        axes = entries_at_arrays(self._result, answer[1], spread=True)
        if axes is None or any(output is None for output in outputs):
            raise ValueError("[custom_function] A vmap rule must give each output, and its axis.")
        size = batch_size(inputs, batched)
        results = []
        for output, axis, (shape, dtype) in zip(outputs, axes, self._types, strict=True):
            if axis is not None:
                if not -output.ndim <= axis < output.ndim:
                    raise OutOfRangeError(
                        f"[custom_function] The vmap rule gave axis {axis} to shape {output.shape}."
                    )
                output, shape = move_axis(output, axis % output.ndim, 0), (size, *shape)
            results.append(convert(_expanded("vmap", output, shape), dtype))
        return results

    def _for_outputs(self, mode: str, answer: Any) -> list[Any]:
        found = _entries(mode, self._result, answer)
        if len(found) != len(self._types):
            raise ValueError(
                f"[custom_function] The {mode} rule returned {len(found)} arrays for "
                f"{len(self._types)} outputs."
            )
        return found


def _at_arrays(tree: Any, values: Iterator[Any]) -> Any:
    """A tree like `tree`, with `values` in place of its arrays, and None for each other leaf."""
    return tree_map(lambda leaf: next(values) if isinstance(leaf, array) else None, tree)


def _entries(mode: str, tree: Any, answer: Any) -> list[Any]:
    """A rule's answer for each array of `tree`: by place if it has that structure, or in order."""
    found = entries_at_arrays(tree, answer, spread=False)
    if found is None:
        found = leaves(answer)
    for entry in found:
        if entry is not None and not isinstance(entry, array):
            raise ValueError(
                f"[custom_function] A {mode} rule must return arrays, but returned "
                f"{type(entry).__name__}."
            )
    return found


def _common_shape(mode: str, answer: array, shape: tuple[int, ...]) -> tuple[int, ...]:
    try:
        return (answer == native.broadcast(array(False), shape)).shape
    except ValueError:
        raise _wrong_shape(mode, answer, shape) from None


def _expanded(mode: str, answer: array, shape: tuple[int, ...]) -> array:
    if _common_shape(mode, answer, shape) != shape:
        raise _wrong_shape(mode, answer, shape)
    return broadcast_to(answer, shape)


def _wrong_shape(mode: str, answer: array, shape: tuple[int, ...]) -> ValueError:
    return ValueError(
        f"[custom_function] Expected shape {shape} from the {mode} rule, but it returned "
        f"{answer.shape}."
    )


def checkpoint(fun: Callable[P, R]) -> Callable[P, R]:
    """Return a function like `fun` whose gradient computes its intermediate values again.

    That trades time for memory: only the arguments are kept for the backward pass. The graph is
    replayed, not the Python code, so random draws repeat and captured arrays get their gradients.
    """

    @wraps("checkpoint", fun)
    def checkpointed(*args: P.args, **kwargs: P.kwargs) -> R:
        entries = [native.identity(a) for a in arrays_of((args, kwargs))]
        inner_args, inner_kwargs = rebuild_tree((args, kwargs), list(map(fresh_handle, entries)))
        result = fun(*inner_args, **inner_kwargs)
        outputs = arrays_of(result)
        if not entries or not any(map(is_traced, outputs)):
            return result
        return rebuild_tree(result, native.custom(RECOMPUTED, outputs, entries))

    return checkpointed


@overload
def depends(inputs: array, dependencies: array | Sequence[array]) -> array: ...
@overload
def depends(inputs: Sequence[array], dependencies: array | Sequence[array]) -> list[array]: ...
def depends(
    inputs: array | Sequence[array], dependencies: array | Sequence[array]
) -> array | list[array]:
    """Return `inputs` in a form whose evaluation also evaluates `dependencies`."""
    values = _listed("inputs", inputs)
    awaited = _listed("dependencies", dependencies)
    outputs = native.custom(TRANSPARENT, values, awaited) if values else []
    return outputs[0] if isinstance(inputs, array) else outputs


def _listed(parameter: str, value: array | Sequence[array]) -> list[array]:
    if isinstance(value, array):
        return [value]
    if not isinstance(value, Sequence) or not all(isinstance(a, array) for a in value):
        raise TypeError(f"[depends] {parameter} must be an array or a sequence of arrays.")
    return list(value)
