"""Losses with PyTorch's class weights, ignored targets and means. Classes lie along `axis`."""

import lazulite.core as mx
from lazulite import nn
from lazulite._native import as_array
from lazulite.core.kit.arguments import normalize_axis
from lazulite.core.kit.op import StreamOrDevice, op
from lazulite.nn.losses import Reduction
from lazulite.ops._common import (
    float_dtype,
    from_zero,
    integers,
    require_choice,
    require_shape,
    wide,
    widened,
)

__all__ = ["cross_entropy", "multi_margin_loss", "nll_loss", "soft_margin_loss"]


def _reduced(
    name: str, losses: mx.array, reduction: Reduction, total_weight: mx.array | None = None
) -> mx.array:
    require_choice(name, "a reduction", reduction, ("none", "mean", "sum"))
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    return losses.mean() if total_weight is None else losses.sum() / total_weight


def _scores_and_weights(
    name: str, scores: mx.array, class_weights: mx.array | None, axis: int, dtype: mx.Dtype
) -> tuple[mx.array, mx.array]:
    """The scores with their classes last, and a weight for each class."""
    scores = as_array(scores)
    scores = scores.astype(dtype).moveaxis(normalize_axis(name, axis, scores.ndim), -1)
    weights = wide(mx.ones(scores.shape[-1]) if class_weights is None else class_weights, dtype)
    require_shape(name, "class weights", weights, scores.shape[-1:])
    return scores, weights


def _classes(
    name: str, targets: mx.array, scores: mx.array, ignore_index: int | None
) -> tuple[mx.array, mx.array]:
    """The targets, with class 0 for the ignored ones, and which of them count."""
    targets = integers(name, "targets", targets)
    require_shape(name, "targets", targets, scores.shape[:-1])
    counts = mx.array(True) if ignore_index is None else targets != ignore_index
    return from_zero(mx.where(counts, targets, 0), scores.shape[-1]), counts


def _pick(scores: mx.array, classes: mx.array) -> mx.array:
    return mx.take_along_axis(scores, classes[..., None], -1).squeeze(-1)


@op
def nll_loss(
    log_probabilities: mx.array,
    targets: mx.array,
    class_weights: mx.array | None = None,
    *,
    axis: int = -1,
    ignore_index: int | None = -100,
    reduction: Reduction = "mean",
    stream: StreamOrDevice = None,
) -> mx.array:
    """Minus the log-probability of each target class, times that class's weight.

    Targets equal to `ignore_index` lose nothing. The mean divides by the weights of the others.
    """
    dtype = float_dtype("nll_loss", log_probabilities)
    scores, weights = _scores_and_weights("nll_loss", log_probabilities, class_weights, axis, dtype)
    classes, counts = _classes("nll_loss", targets, scores, ignore_index)
    shares = mx.where(counts, weights[classes], 0)
    losses = mx.where(counts, -_pick(scores, classes), 0) * shares
    return _reduced("nll_loss", losses, reduction, shares.sum()).astype(dtype)


@op
def cross_entropy(
    logits: mx.array,
    targets: mx.array,
    class_weights: mx.array | None = None,
    *,
    axis: int = -1,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    reduction: Reduction = "mean",
    stream: StreamOrDevice = None,
) -> mx.array:
    """`nll_loss` of `log_softmax(logits)`, with a share `label_smoothing` spread evenly.

    Floating `targets` are probabilities, shaped like `logits`; their mean is over the examples.
    """
    name, targets = "cross_entropy", as_array(targets)
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"[{name}] Expected a label_smoothing in [0, 1], not {label_smoothing}.")
    dtype = float_dtype(name, logits, targets)
    scores, weights = _scores_and_weights(name, logits, class_weights, axis, dtype)
    floor = label_smoothing / max(weights.size, 1)

    def expected_loss(probabilities: mx.array | float) -> mx.array:
        return -mx.sum(probabilities * weights * nn.log_softmax(wide(scores, dtype)), -1)

    if targets.dtype.kind == "f":
        require_shape(name, "probabilities", targets, as_array(logits).shape)
        smoothed = (1 - label_smoothing) * wide(targets, dtype).moveaxis(axis, -1) + floor
        return _reduced(name, expected_loss(smoothed), reduction).astype(dtype)

    classes, counts = _classes(name, targets, scores, ignore_index)
    shares = mx.where(counts, weights[classes], 0)
    losses = mx.fast.cross_entropy(scores, classes)
    losses = mx.where(counts, losses, 0) * shares
    if label_smoothing:
        losses = (1 - label_smoothing) * losses + mx.where(counts, expected_loss(floor), 0)
    return _reduced(name, losses, reduction, shares.sum()).astype(dtype)


@op
def multi_margin_loss(
    scores: mx.array,
    targets: mx.array,
    class_weights: mx.array | None = None,
    *,
    axis: int = -1,
    p: int = 1,
    margin: float = 1.0,
    reduction: Reduction = "mean",
    stream: StreamOrDevice = None,
) -> mx.array:
    """How far the target's score is from leading each other by `margin`, to the power `p`.

    An example's loss is the sum of that over the number of classes, times the target's weight.
    """
    name = "multi_margin_loss"
    require_choice(name, "a power", p, (1, 2))
    dtype = float_dtype(name, scores)
    scores, weights = _scores_and_weights(name, scores, class_weights, axis, dtype)
    scores, (classes, _) = wide(scores, dtype), _classes(name, targets, scores, None)
    shortfall = nn.relu(margin + scores - _pick(scores, classes)[..., None])
    shortfall = mx.where(classes[..., None] == mx.arange(weights.size), 0, shortfall)
    losses = mx.mean(shortfall if p == 1 else mx.square(shortfall), -1) * weights[classes]
    return _reduced(name, losses, reduction).astype(dtype)


@op
def soft_margin_loss(
    scores: mx.array,
    targets: mx.array,
    *,
    reduction: Reduction = "mean",
    stream: StreamOrDevice = None,
) -> mx.array:
    """`log(1 + exp(-targets * scores))`, for `targets` of 1 or -1."""
    dtype, (scores, targets) = widened("soft_margin_loss", scores, targets)
    require_shape("soft_margin_loss", "targets", targets, scores.shape)
    return _reduced("soft_margin_loss", nn.softplus(-targets * scores), reduction).astype(dtype)
