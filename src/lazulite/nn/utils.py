"""Transforms of functions that use a module's parameters, and their gradients across processes."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import lazulite.core as mx
from lazulite.core.kit.precision import widen
from lazulite.core.transforms.claims import Claim
from lazulite.nn._clipping import clip_by_norm
from lazulite.nn.layers.base import Module
from lazulite.utils import leaves, tree_map

__all__ = ["average_gradients", "checkpoint", "clip_grad_norm_sharded", "value_and_grad"]

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def value_and_grad(
    model: Module, fn: Callable[_Arguments, _Result]
) -> Callable[_Arguments, tuple[_Result, dict[str, Any]]]:
    """Makes `fn` also return its gradient, a tree like `model.trainable_parameters()`.

    `fn` returns a scalar, or a tuple that starts with one. Threads that share the model take
    turns at `fn`.
    """

    def with_parameters(parameters: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        model.update(parameters)
        return fn(*args, **kwargs)

    differentiated: Callable[..., Any] = mx.value_and_grad(with_parameters)

    @functools.wraps(fn, updated=())
    def wrapper(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Any:
        with Claim(model):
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
        with Claim(module):
            return checkpointed(module.trainable_parameters(), *args, **kwargs)

    return wrapper


def average_gradients(
    gradients: Any,
    group: mx.distributed.Group | None = None,
    all_reduce_size: int = 32 * 2**20,
    communication_stream: mx.Stream | None = None,
) -> Any:
    """The mean of every process's tree of gradients. The trees must be alike.

    Arrays of one type travel together, in messages of about `all_reduce_size` bytes; at 0, each
    travels alone.
    """
    group = group or mx.distributed.init()
    if group.size() == 1:
        return gradients
    arrays = leaves(gradients)
    means: dict[int, mx.array] = {}
    for members in _messages(arrays, all_reduce_size):
        joined = widen(mx.concatenate([arrays[index].reshape(-1) for index in members]))
        total = mx.distributed.all_sum(joined, group=group, stream=communication_stream)
        mean = total / group.size()
        if mx.issubdtype(dtype := arrays[members[0]].dtype, mx.inexact):
            mean = mean.astype(dtype)
        start = 0
        for index in members:
            means[index] = mean[start : start + arrays[index].size].reshape(arrays[index].shape)
            start += arrays[index].size
    in_order = (means[index] for index in range(len(arrays)))
    return tree_map(lambda _: next(in_order), gradients)


def clip_grad_norm_sharded(
    gradients: Any, max_norm: float, group: mx.distributed.Group | None = None
) -> tuple[Any, mx.array]:
    """`optimizers.clip_grad_norm` for gradients of which each process holds a shard.

    It returns this process's clipped shard, and the norm of the whole.
    """
    return clip_by_norm(
        "clip_grad_norm_sharded", gradients, max_norm, group or mx.distributed.init()
    )


def _messages(arrays: list[mx.array], limit: int) -> list[list[int]]:
    """The indices of the arrays that make up each message."""
    messages: list[list[int]] = []
    filling: dict[mx.Dtype, tuple[list[int], int]] = {}
    for index, leaf in enumerate(arrays):
        members, size = filling.get(leaf.dtype, ([], limit))
        if size >= limit:
            members, size = [], 0
            messages.append(members)
        members.append(index)
        filling[leaf.dtype] = members, size + leaf.nbytes
    return messages
