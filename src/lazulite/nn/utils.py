"""Transforms of functions that use a module's parameters; averaging and clipping of gradients."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import lazulite.core as mx
from lazulite.core.kit.precision import widen
from lazulite.core.transforms.claims import Claim
from lazulite.nn.layers.base import Module
from lazulite.utils import tree_flatten, tree_map

__all__ = ["average_gradients", "checkpoint", "clip_grad_norm_sharded", "value_and_grad"]

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_EPS = 1e-6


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
    arrays = [leaf for _, leaf in tree_flatten(gradients)]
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


def clip_by_norm(
    name: str, grads: Any, max_norm: float | mx.array, group: mx.distributed.Group | None
) -> tuple[Any, mx.array]:
    """The clipped tree and its norm, which with a `group` is that of all its processes' trees."""
    if not isinstance(max_norm, mx.array) and max_norm < 0:
        raise ValueError(f"[{name}] 'max_norm' must be zero or more, not {max_norm}.")
    arrays = [leaf for _, leaf in tree_flatten(grads) if leaf.size]
    if not arrays:
        return grads, mx.array(0.0)

    # Everything is computed in units in which the largest value is about one.
    unit = _inverse_magnitude(arrays, group)
    squares = mx.sum(mx.stack([mx.sum(mx.square(leaf * unit)) for leaf in arrays]))
    if group is not None:
        squares = mx.distributed.all_sum(squares, group=group)
    is_zero = squares == 0  # The square root has no derivative there.
    norm = mx.where(is_zero, 0, mx.sqrt(mx.where(is_zero, 1, squares)))
    divisor = norm + _EPS * unit

    limit = mx.array(max_norm, unit.dtype)
    within = limit / divisor * unit >= 1
    # Two factors, since their product can underflow. An infinite limit is kept out of the branch
    # that is not taken, whose derivative would be NaN.
    first = mx.where(within, 1, unit)
    second = mx.where(within, 1, mx.where(within, 0, limit) / divisor)

    def scale(gradient: mx.array) -> mx.array:
        scaled = gradient * first * second
        return (
            scaled.astype(gradient.dtype) if mx.issubdtype(gradient.dtype, mx.inexact) else scaled
        )

    return tree_map(scale, grads), norm / unit


def _inverse_magnitude(arrays: list[mx.array], group: mx.distributed.Group | None) -> mx.array:
    """A power of two, so exact as a factor, that brings the largest value near one."""
    largest = mx.max(mx.stack([widen(mx.max(mx.abs(mx.stop_gradient(g)))) for g in arrays]))
    if group is not None:
        largest = mx.distributed.all_max(largest, group=group)
    exponent = mx.floor(mx.log2(largest))
    # The factor must be a normal number, and its square, which second derivatives meet, finite.
    lowest, highest = (-500, 1022) if exponent.dtype == mx.float64 else (-60, 126)
    return 2.0 ** -mx.clip(exponent, lowest, highest)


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
