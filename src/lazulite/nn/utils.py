"""Transforms of functions that use a module's parameters."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import lazulite.core as mx
from lazulite.nn.layers.base import Module

__all__ = ["checkpoint", "value_and_grad"]

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def value_and_grad(
    model: Module, fn: Callable[_Arguments, _Result]
) -> Callable[_Arguments, tuple[_Result, dict[str, Any]]]:
    """Makes `fn` also return its gradient, a tree like `model.trainable_parameters()`.

    `fn` returns a scalar, or a tuple that starts with one.
    """

    def with_parameters(parameters: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        model.update(parameters)
        return fn(*args, **kwargs)

    differentiated: Callable[..., Any] = mx.value_and_grad(with_parameters)

    @functools.wraps(fn, updated=())
    def wrapper(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Any:
        return differentiated(model.trainable_parameters(), *args, **kwargs)

    return wrapper


def checkpoint(module: Module, fn: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """Makes `fn`, by default `module`, save memory under differentiation.

    Its intermediate arrays are dropped, and computed again when the gradients of its arguments
    and of the module's trainable parameters need them.
    """
    function = module if fn is None else fn

    def with_parameters(parameters: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        outer = module.trainable_parameters()
        module.update(parameters)
        try:
            return function(*args, **kwargs)
        finally:
            module.update(outer)

    checkpointed = mx.checkpoint(with_parameters)

    @functools.wraps(function, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return checkpointed(module.trainable_parameters(), *args, **kwargs)

    return wrapper
