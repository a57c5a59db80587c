"""Compilation: a function is traced once into a native plan, which later calls replay."""

import enum
import numbers
import os
import sys
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from typing import Any, NamedTuple, ParamSpec, Self, TypeVar

from lazulite import _native as native
from lazulite._native import (
    Plan,
    Trace,
    array,
    flatten_tree,
    peek_shape,
    rebuild_tree,
    refill_tree,
    value_id,
)
from lazulite.core.kit.host import anchored_to
from lazulite.core.kit.sizes import ShapelessTrace, fix_sizes
from lazulite.core.transforms.assumptions import Assumptions
from lazulite.core.transforms.building import fresh_handle
from lazulite.core.transforms.claims import Claim
from lazulite.core.transforms.functions import arrays_of, skeleton, wraps
from lazulite.core.transforms.loans import Snapshot
from lazulite.core.transforms.walks import current_stream
from lazulite.utils import leaves

P = ParamSpec("P")
R = TypeVar("R")
_Arguments = tuple[tuple[Any, ...], dict[str, Any]]

# A plan is chosen by the values of these, so none of them may be able to change.
_CONSTANTS = (
    *(type(None), numbers.Number, str, bytes, enum.Enum),
    *(native.Dtype, native.Device, native.Stream),
)

# Pickles that version 0.1 wrote look for `Compiled` under this name.
sys.modules["lazulite.core._transforms.compiling"] = sys.modules[__name__]

_enabled = not {"LAZULITE_DISABLE_COMPILE", "MLX_DISABLE_COMPILE"} & os.environ.keys()


def enable_compile() -> None:
    """Let compiled functions use their plans, whatever `LAZULITE_DISABLE_COMPILE` says."""
    global _enabled
    _enabled = True


def disable_compile() -> None:
    """Make compiled functions run their Python code on each call, as is handy for debugging."""
    global _enabled
    _enabled = False


def compile(
    fun: Callable[P, R], inputs: object = None, outputs: object = None, shapeless: bool = False
) -> Callable[P, R]:
    """Return a function that records `fun` once, and replays the optimised graph on later calls.

    The arguments are trees of arrays and constants. `fun` is recorded again for each new structure,
    dtype, shape or constant. With `shapeless`, a new shape of the same rank reuses the recording,
    unless `fun` read the shape of an array.

    Arrays that `fun` captures are constants, unless they are in `inputs`: a list or dict that is
    read on each call. The arrays that `fun` stores in `outputs` are written on each call.
    """
    return Compiled(fun, inputs, outputs, shapeless)


class _Recording(NamedTuple):
    plan: Plan
    result: Any  # The skeleton of what the function returns.
    returned: int  # How many of the plan's outputs it returns; the others are state.
    state_key: Hashable  # The structure in which the function left `outputs`.
    fixes_sizes: bool
    assumptions: Assumptions | None  # None if there are none, which spares each call the checks.


class _State:
    """The `inputs` or the `outputs` of a compiled function."""

    def __init__(self, parameter: str, tree: object) -> None:
        _require_replaceable(parameter, tree)
        self.given = tree
        self.find_per_thread_parts()

    def find_per_thread_parts(self) -> None:
        """Such a part, as `random.state` is, is a leaf whose `tree()` holds its arrays."""
        self._parts = [leaf for leaf in leaves(self.given) if hasattr(leaf, "tree")]

    def tree(self) -> list[object]:
        return [self.given, *[part.tree() for part in self._parts]]


class Compiled:
    """A compiled function. Its plans live as long as it does."""

    def __init__(
        self, fun: Callable[..., Any], inputs: object, outputs: object, shapeless: bool
    ) -> None:
        wraps("compile", fun)(self)
        self._fun = fun
        self._inputs = _State("inputs", inputs)
        self._outputs = _State("outputs", outputs)
        self._has_state = inputs is not None or outputs is not None
        self._shapeless = shapeless
        self._recordings: dict[Hashable, _Recording] = {}
        # What they replaced, so that switching between two modes does not record each time.
        self._former: dict[Hashable, _Recording] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not _enabled:
            return self._fun(*args, **kwargs)
        if not self._has_state:
            return self._run((args, kwargs), None, None)
        # Recording puts placeholders into the state, which no other call may see.
        with Claim(self._inputs.given, self._outputs.given):
            return self._run((args, kwargs), self._inputs.tree(), self._outputs.tree())

    # A module may hold a compiled function, and be copied or pickled as if it held a plain one.

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> str | tuple[Any, ...]:
        name: str = getattr(self, "__qualname__", "")
        if name and getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return Compiled, (self._fun, self._inputs.given, self._outputs.given, self._shapeless)

    def _find(self, key: Hashable) -> _Recording | None:
        recording = self._recordings.get(key)
        if recording is None or recording.assumptions is None or recording.assumptions.hold():
            return recording
        former = self._former.get(key)
        return former if former and former.assumptions and former.assumptions.hold() else None

    def _run(self, arguments: _Arguments, inputs: object, outputs: object) -> Any:
        arrays, tree_key = flatten_tree((arguments, inputs), not self._shapeless)
        key = (tree_key, current_stream())
        recording = self._find(key)
        if recording is None and self._shapeless:
            recording = self._find((key, *map(peek_shape, arrays)))
        if recording is None or (outputs and recording.state_key != _structure(outputs)):
            if self._has_state:
                self._inputs.find_per_thread_parts()
                self._outputs.find_per_thread_parts()
                inputs, outputs = self._inputs.tree(), self._outputs.tree()
            recording, arrays = self._record(arguments, inputs, outputs)

        if recording.fixes_sizes:
            fix_sizes()
        if recording.assumptions is not None:
            recording.assumptions.pass_on()
        results = recording.plan(arrays)
        if outputs:
            refill_tree(outputs, results[recording.returned :])
            del results[recording.returned :]
        return rebuild_tree(recording.result, results)

    def _record(
        self, arguments: _Arguments, inputs: object, outputs: object
    ) -> tuple[_Recording, list[array]]:
        """Trace the function, and return the recording with the arrays to run it on.

        `outputs` is left with its new structure, ready to be refilled.
        """
        _require_constants(arguments)
        arrays, tree_key = flatten_tree((arguments, inputs), not self._shapeless)
        arrays = [fresh_handle(a) for a in arrays]
        count = len(arrays_of(arguments))
        before = Snapshot((inputs, outputs))
        sizes = ShapelessTrace()
        try:
            with Claim(), Trace() as trace, sizes if self._shapeless else nullcontext():
                placeholders = [trace.placeholder(peek_shape(a), a.dtype) for a in arrays]
                handles = [fresh_handle(placeholder) for placeholder in placeholders]
                if inputs:
                    refill_tree(inputs, handles[count:])
                args, kwargs = rebuild_tree(arguments, handles[:count])
                with anchored_to(placeholders), Assumptions() as assumptions:
                    result = self._fun(*args, **kwargs)
                results = arrays_of((result, outputs))
                plan = Plan(placeholders, results)
                # A plan that captures another transform's values serves this call alone.
                if arrays and not plan.captures_tracers:
                    _require_no_capture(results, arrays, value_id(placeholders[0]))
            by_shape = self._shapeless and (sizes.fixes_sizes or trace.shape_was_read)
            fixes_sizes = by_shape or not self._shapeless
            returned = len(arrays_of(result))
            assumed = assumptions or None
            recording = _Recording(
                plan, skeleton(result), returned, _structure(outputs), fixes_sizes, assumed
            )
            after = Snapshot(outputs)
        finally:
            before.restore()
        after.restore_containers()

        if not plan.captures_tracers:
            key: Hashable = (tree_key, current_stream())
            if by_shape:
                key = (key, *map(peek_shape, arrays))
            replaced = self._recordings.get(key)
            if replaced and replaced.assumptions and not replaced.assumptions.hold():
                self._former[key] = replaced
            self._recordings[key] = recording
        return recording, arrays


def _structure(tree: object) -> Hashable:
    return flatten_tree(tree, False)[1]


def _require_replaceable(parameter: str, tree: object) -> None:
    if isinstance(tree, array):
        raise ValueError(
            f"[compile] The arrays of `{parameter}` must be in a list or dict, and the function "
            "must reach them through it."
        )
    for child in tree if isinstance(tree, tuple) else ():
        _require_replaceable(parameter, child)


def _require_constants(arguments: object) -> None:
    for leaf in leaves(arguments):
        if not isinstance(leaf, (array, *_CONSTANTS)):
            raise ValueError(
                "[compile] Arguments must be trees of arrays and constants (numbers, strings, "
                f"dtypes or None), but one holds {type(leaf).__name__}."
            )


def _require_no_capture(outputs: list[array], given: list[array], start: int) -> None:
    """An argument or state that is used by another name would be frozen at its first value."""
    given_ids = {value_id(a) for a in given}
    for node in native.tape(outputs, given):
        if node.output_ids[0] > start and not given_ids.isdisjoint(node.input_ids):
            raise ValueError(
                "[compile] The function uses an argument, or an array of `inputs`, through a "
                "variable of its own. Use the parameter, or read it from `inputs` on each call."
            )
