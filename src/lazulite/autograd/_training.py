"""Modules and optimizers, trained by backward passes."""

from typing import Any, TypeVar

import lazulite.core as mx
from lazulite import _native as native
from lazulite._native import array
from lazulite.autograd import _leaves
from lazulite.autograd._modes import no_grad
from lazulite.core.transforms.functions import arrays_of
from lazulite.nn import Module
from lazulite.optimizers import Optimizer
from lazulite.utils import tree_flatten, tree_map, tree_map_with_path

_Model = TypeVar("_Model", bound=Module)


def track(model: _Model) -> _Model:
    """Make leaves of the model's trainable parameters and of no others, and return the model.

    Call it again after whatever replaces or freezes parameters. Those that are leaves already keep
    their gradients, and one array in two places becomes one leaf.
    """
    leaves: dict[int, array] = {}

    def as_leaf(path: str, parameter: array) -> array:
        if _leaves.is_tracked_leaf(parameter):
            return parameter
        if not mx.issubdtype(parameter.dtype, mx.inexact):
            raise _leaves.ArgumentError(
                f"[track] '{path}' holds {parameter.dtype.name}, which has no gradient. Freeze it."
            )
        if id(parameter) not in leaves:
            leaves[id(parameter)] = _leaves.leaf(parameter)
        return leaves[id(parameter)]

    trainable = tree_map_with_path(as_leaf, model.trainable_parameters())
    return untrack(model).update(trainable)


def untrack(model: _Model) -> _Model:
    """Make ordinary arrays of the model's parameters, and return the model."""
    constants: dict[int, array] = {}
    return model.apply(
        lambda a: constants.setdefault(id(a), native.detached(a)) if native.is_tracked(a) else a
    )


def gradients(model: Any) -> Any:
    """The `.grad` of each trainable parameter, in the tree that `nn.value_and_grad` would give.

    `model` is a tracked module, or a tree of leaves. Zeros stand in for a gradient that is None.
    """

    def gradient(leaf: array) -> array:
        found = _leaves.gradient_of(leaf)
        return mx.zeros(leaf.shape, leaf.dtype) if found is None else +found

    return tree_map(gradient, _trained_leaves("gradients", model))


def zero_grad(model: Any) -> None:
    """Set the `.grad` of every array in a module or a tree to None."""
    for a in arrays_of(model):
        _leaves.set_gradient(a, None)


def step(optimizer: Optimizer, model: Any, grads: Any = None) -> None:
    """Take one step of `optimizer`, in place, so that the parameters stay the same leaves.

    `model` is a tracked module, or a tree of leaves. `grads` defaults to `gradients(model)`; give
    it to clip or average them first. The new parameters and the optimizer's state are computed.
    """
    leaves = _trained_leaves("step", model)
    with no_grad():
        updated = optimizer.apply_gradients(
            gradients(leaves) if grads is None else grads, tree_map(native.detached, leaves)
        )
        tree_map(lambda value, leaf: _leaves.update(leaf, value), updated, leaves)
    mx.eval(model, optimizer.state)


def _trained_leaves(name: str, model: Any) -> Any:
    tree = model.trainable_parameters() if isinstance(model, Module) else model
    for path, entry in tree_flatten(tree):
        if not (isinstance(entry, array) and _leaves.is_tracked_leaf(entry)):
            raise RuntimeError(
                f"[{name}] '{path}' is not a tracked leaf. Call `autograd.track(model)`, also "
                "after anything that replaces parameters, as `optimizer.update` does."
            )
    return tree
