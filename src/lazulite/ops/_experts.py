"""Routing of tokens in a mixture of experts. Of equal scores, the lower expert wins."""

import math
from typing import Literal

import lazulite.core as mx
from lazulite.core.kit.op import StreamOrDevice, op
from lazulite.ops._common import (
    at_least,
    integers,
    require_choice,
    require_shape,
    wide,
    widened,
)
from lazulite.ops._ordering import bincount, topk

__all__ = ["align_experts", "route_experts"]


def _within_best_groups(merit: mx.array, groups: int, kept: int, best_of: int) -> mx.array:
    """`merit`, with -inf outside the `kept` groups whose `best_of` best experts sum highest."""
    grouped = mx.unflatten(merit, -1, (groups, merit.shape[-1] // groups))
    ratings = topk(grouped, min(best_of, grouped.shape[-1]))[0].sum(-1)
    is_kept = mx.any(topk(ratings, kept)[1][..., None] == mx.arange(groups), -2)
    return mx.where(is_kept[..., None], grouped, -math.inf).flatten(-2)


@op
def route_experts(
    logits: mx.array,
    k: int,
    *,
    scoring: Literal["softmax", "sigmoid"] | None = "softmax",
    bias: mx.array | None = None,
    groups: int = 1,
    top_groups: int = 1,
    renormalize: bool = False,
    scale: float = 1.0,
    stream: StreamOrDevice = None,
) -> tuple[mx.array, mx.array]:
    """The weights and the uint32 indices of each token's `k` best experts, best first.

    Args:
        logits: (..., experts), which `scoring` turns into scores; for None they are the scores.
        bias: Added to the scores to choose the experts, but not to their weights.
        groups: Experts form this many equal runs, and are chosen from the `top_groups` best. A
            group is rated by its best expert, or with a `bias` by its best two, as in DeepSeek-V3.
        renormalize: Whether a token's weights are made to sum to one, before `scale` applies.
    """
    name = "route_experts"
    require_choice(name, "a scoring", scoring, ("softmax", "sigmoid", None))
    dtype, (scores,) = widened(name, logits)
    experts = scores.shape[-1] if scores.ndim else 0
    if not 1 <= top_groups <= groups or experts % groups:
        raise ValueError(f"[{name}] Cannot keep {top_groups} of {groups} groups of {experts}.")
    if not 1 <= k <= (available := experts // groups * top_groups):
        raise ValueError(f"[{name}] Cannot choose {k} of {available} experts.")
    if scoring == "softmax":
        scores = mx.softmax(scores, -1)
    elif scoring == "sigmoid":  # Chosen scores are near 1, where the plain derivative cancels.
        scores = mx.where(scores > 0, 1 - mx.sigmoid(-scores), mx.sigmoid(scores))

    merit = scores
    if bias is not None:
        require_shape(name, "a bias", bias, (experts,))
        merit = scores + wide(bias, dtype)
    if top_groups < groups:
        merit = _within_best_groups(merit, groups, top_groups, 1 if bias is None else 2)
    chosen = topk(mx.stop_gradient(merit), k)[1]
    weights = mx.take_along_axis(scores, chosen, -1)
    if renormalize:
        total = weights.sum(-1, keepdims=True)
        weights = weights / mx.where(total == 0, 1, total)
    return (scale * weights).astype(dtype), chosen


@op
def align_experts(
    chosen: mx.array, num_experts: int, block_size: int, *, stream: StreamOrDevice = None
) -> tuple[mx.array, mx.array, mx.array]:
    """Sorts the choices of experts into blocks that each belong to one expert.

    Returns three int32 arrays, whose shapes fit any choices: the places in the flattened `chosen`,
    by expert, with `chosen.size` as padding; each block's expert, or -1 for a block left over; and
    the length of the blocks in use.
    """
    name = "align_experts"
    chosen = integers(name, "experts", chosen).flatten()
    block_size = at_least(name, "a block_size", block_size, 1)
    counts = bincount(chosen, length=at_least(name, "a num_experts", num_experts, 1))
    padding = -counts % block_size
    ends = mx.cumsum(counts + padding)
    blocks = (chosen.size + num_experts * (block_size - 1)) // block_size

    order = mx.argsort(chosen)
    padding_before = mx.cumsum(padding, inclusive=False)
    places = mx.full(blocks * block_size, chosen.size, mx.int32)
    places[mx.arange(chosen.size) + padding_before[chosen[order]]] = order
    owners = mx.searchsorted(ends, block_size * mx.arange(blocks), "right").astype(mx.int32)
    return places, mx.where(owners < num_experts, owners, -1), ends[-1]
