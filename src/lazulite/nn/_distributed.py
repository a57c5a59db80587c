"""Gradients across processes."""

from typing import Any

import lazulite.core as mx
from lazulite.nn._precision import widen
from lazulite.utils import tree_flatten, tree_map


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
    leaves = [leaf for _, leaf in tree_flatten(gradients)]
    means: dict[int, mx.array] = {}
    for members in _messages(leaves, all_reduce_size):
        joined = widen(mx.concatenate([leaves[index].reshape(-1) for index in members]))
        total = mx.distributed.all_sum(joined, group=group, stream=communication_stream)
        mean = total / group.size()
        if mx.issubdtype(dtype := leaves[members[0]].dtype, mx.inexact):
            mean = mean.astype(dtype)
        start = 0
        for index in members:
            means[index] = mean[start : start + leaves[index].size].reshape(leaves[index].shape)
            start += leaves[index].size
    in_order = (means[index] for index in range(len(leaves)))
    return tree_map(lambda _: next(in_order), gradients)


def _messages(leaves: list[mx.array], limit: int) -> list[list[int]]:
    """The indices of the arrays that make up each message."""
    messages: list[list[int]] = []
    filling: dict[mx.Dtype, tuple[list[int], int]] = {}
    for index, leaf in enumerate(leaves):
        members, size = filling.get(leaf.dtype, ([], limit))
        if size >= limit:
            members, size = [], 0
            messages.append(members)
        members.append(index)
        filling[leaf.dtype] = members, size + leaf.nbytes
    return messages
