"""What all optimizers share: their state, their schedules, and the walk over the parameters."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import lazulite.core as mx
from lazulite.core.transforms.assumptions import assume
from lazulite.core.transforms.claims import Claim
from lazulite.nn.layers.base import Module
from lazulite.optimizers.schedulers import Schedule
from lazulite.utils import BRANCHES, tree_flatten, tree_map, tree_map_with_path

Rate: TypeAlias = float | mx.array | Schedule
State: TypeAlias = dict[str, Any]

_Value = TypeVar("_Value")


class OptimizerState(dict[Hashable, Any]):
    """A dict that makes a nested `OptimizerState` for a missing key, as early MLX used."""

    def __missing__(self, key: Hashable) -> "OptimizerState":
        self[key] = nested = OptimizerState()
        return nested

    def get(self, key: Hashable, default: Any = None) -> Any:
        """The value of `key`. If there is none, `default` is stored, unless it is `None`."""
        return super().get(key) if default is None else self.setdefault(key, default)


class Optimizer:
    """The base class of optimizers, which define `init_single` and `apply_single`.

    `schedulers` maps names in the state to schedules that set them before each step.
    """

    def __init__(self, schedulers: dict[str, Schedule] | None = None) -> None:
        self._state: State = {"step": mx.array(0, mx.uint64)}
        self._schedulers = dict(schedulers or {})
        self._shared: dict[Hashable, Any] | None = None

    @property
    def state(self) -> State:
        """The live state: "step", "learning_rate", and a tree with a dict for each parameter."""
        return self._state

    @state.setter
    def state(self, state: State) -> None:
        self._state = state

    @property
    def step(self) -> mx.array:
        """How many steps have been taken."""
        return self._setting("step")

    @property
    def learning_rate(self) -> mx.array:
        """The rate of the latest step. A schedule, which can also be assigned, sets the next."""
        return self._setting("learning_rate")

    @learning_rate.setter
    def learning_rate(self, learning_rate: Rate) -> None:
        self._maybe_schedule("learning_rate", learning_rate)

    def _setting(self, name: str) -> mx.array:
        if name not in self._state:
            raise KeyError(f"[{type(self).__name__}] The optimizer's state has no '{name}'.")
        value: mx.array = self._state[name]
        return value

    def _maybe_schedule(self, name: str, param: Rate) -> None:
        """Keeps a setting in the state, where it can change without compiling again."""
        if callable(param):
            self._schedulers[name] = param
            param = param(self.step)
        self._state[name] = _as_setting(param)

    def _once_a_step(self, compute: Callable[[], _Value]) -> _Value:
        """Shares the result of a method among all the parameters of a step."""
        if self._shared is None:
            return compute()
        if compute not in self._shared:
            self._shared[compute] = compute()
        value: _Value = self._shared[compute]
        return value

    def init_single(self, parameter: mx.array, state: State) -> None:
        """Fills the empty `state` of one parameter."""

    def apply_single(self, gradient: mx.array, parameter: mx.array, state: State) -> mx.array:
        """Returns one parameter's next value, and updates its `state`."""
        raise NotImplementedError(f"[{type(self).__name__}] Optimizers must define apply_single.")

    def init(self, parameters: Any) -> None:
        """Makes the state of those parameters that have none. A step does so by itself."""
        self._visit(lambda *_: None, parameters, parameters)

    def apply_gradients(self, gradients: Any, parameters: Any) -> Any:
        """Takes a step, and returns new parameters in a tree like `gradients`.

        `parameters` may hold more than `gradients`, so it can be the model itself.
        """
        assume(self, _constant_names(self))
        step = self.step
        for name, schedule in self._schedulers.items():
            self._state[name] = _as_setting(schedule(step))
        self._state["step"] = step + 1
        self._shared = {}
        try:
            return self._visit(self.apply_single, gradients, parameters)
        finally:
            self._shared = None

    def update(self, model: Module, gradients: Any) -> None:
        """Takes a step, and puts the new parameters in `model`."""
        with Claim(model, self._state):
            model.update(self.apply_gradients(gradients, model))

    def _visit(self, apply: Callable[..., Any], gradients: Any, parameters: Any) -> Any:
        if not isinstance(gradients, dict):
            return self._visit(apply, {"tree": gradients}, {"tree": parameters})["tree"]
        for name in gradients:
            if isinstance(self._state.get(name), mx.array):
                raise ValueError(
                    f"[{type(self).__name__}] The optimizer's state has its own '{name}', so no "
                    "parameter or submodule at the top level may have that name."
                )

        def visit(gradient: mx.array, parameter: mx.array, state: State) -> Any:
            if gradient.shape != parameter.shape and gradient.ndim:
                raise ValueError(
                    f"[{type(self).__name__}] A parameter of shape {parameter.shape} was given a "
                    f"gradient of shape {gradient.shape}."
                )
            if not state:
                self.init_single(parameter, state)
            return apply(gradient, parameter, state)

        return tree_map(visit, gradients, parameters, _StatePlace(self._state, gradients))


def _constant_names(optimizer: Optimizer) -> Iterator[str]:
    """The attributes that a compiled step holds as constants, such as `betas`."""
    yield "_schedulers"
    for name, value in vars(optimizer).items():
        parts = value if isinstance(value, list | tuple) else (value,)
        if all(isinstance(part, int | float | str | None) for part in parts):
            yield name


def _as_setting(value: Any) -> mx.array:
    return mx.array(value if isinstance(value, mx.array) else float(value))


class _StatePlace:
    """A branch of the state, beside that of the gradients. Indexing makes or mends a child.

    A state that was saved has lost its empty branches, and has lists for dicts of digits.
    """

    __slots__ = ("gradients", "state")

    def __init__(self, state: Any, gradients: Any) -> None:
        self.state = state
        self.gradients = gradients

    def __getitem__(self, key: Any) -> Any:
        """The place of a branch, or the state itself of one parameter."""
        state, gradients = self.state, self.gradients[key]
        child = state.get(key) if isinstance(state, dict) else state[key]
        if isinstance(gradients, (list, tuple)):
            if not isinstance(child, list):
                child = state[key] = list(child or ())
            child.extend({} for _ in range(len(gradients) - len(child)))
        elif not isinstance(child, dict):
            child = state[key] = {str(index): item for index, item in enumerate(child or ())}
        return _StatePlace(child, gradients) if isinstance(gradients, BRANCHES) else child


def _pruned(tree: Any) -> Any:
    """`tree` without its empty branches, but for those that keep a list's entries in place."""
    if isinstance(tree, dict):
        return {key: kept for key, child in tree.items() if not _is_empty(kept := _pruned(child))}
    if not isinstance(tree, (list, tuple)):
        return tree
    entries = [_pruned(child) for child in tree]
    while entries and _is_empty(entries[-1]):
        entries.pop()
    return entries or {}


def _is_empty(tree: Any) -> bool:
    return isinstance(tree, dict) and not tree


def _accept_any(path: str, gradient: mx.array) -> bool:
    return True


class MultiOptimizer(Optimizer):
    """Gives each parameter to the first optimizer whose filter accepts it.

    A filter gets the parameter's path and its gradient. The last optimizer has no filter, and
    takes the rest.
    """

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        filters: Sequence[Callable[[str, mx.array], bool]] = [],
    ) -> None:
        super().__init__()
        if len(filters) != len(optimizers) - 1:
            raise ValueError(
                "[MultiOptimizer] There must be one filter fewer than optimizers, "
                f"not {len(filters)} filters and {len(optimizers)} optimizers."
            )
        self.optimizers = list(optimizers)
        self.filters = [*filters, _accept_any]

    @property
    def state(self) -> State:
        """The live state of each optimizer, in a list under "states"."""
        return {"states": [optimizer.state for optimizer in self.optimizers]}

    @state.setter
    def state(self, state: State) -> None:
        if len(state.get("states", ())) != len(self.optimizers):
            raise ValueError(
                f"[MultiOptimizer] The state must have a list of {len(self.optimizers)} 'states'."
            )
        for optimizer, part in zip(self.optimizers, state["states"], strict=True):
            optimizer.state = part

    def _setting(self, name: str) -> mx.array:
        return self.optimizers[0]._setting(name)

    def _maybe_schedule(self, name: str, param: Rate) -> None:
        for optimizer in self.optimizers:
            optimizer._maybe_schedule(name, param)

    def _split(self, tree: Any) -> list[Any]:
        """The tree of each optimizer's leaves."""
        owners = tree_map_with_path(
            lambda path, leaf: next(i for i, keep in enumerate(self.filters) if keep(path, leaf)),
            tree,
        )

        def share(index: int) -> Any:
            return _pruned(
                tree_map(lambda leaf, owner: leaf if owner == index else {}, tree, owners)
            )

        return [share(index) for index in range(len(self.optimizers))]

    def init(self, parameters: Any) -> None:
        for optimizer, part in zip(self.optimizers, self._split(parameters), strict=True):
            optimizer.init(part)

    def apply_gradients(self, gradients: Any, parameters: Any) -> Any:
        updated: dict[str, mx.array] = {}
        for optimizer, part in zip(self.optimizers, self._split(gradients), strict=True):
            tree_flatten(optimizer.apply_gradients(part, parameters), destination=updated)
        return tree_map_with_path(lambda path, _: updated[path or ""], gradients)
