"""Loss functions.

`reduction` is "none" for a loss for each example, "mean" or "sum". Half types are computed in
float32, and the result has the type of the inputs.
"""

import math
from typing import Literal, TypeAlias

import lazulite.core as mx
from lazulite.core.kit.precision import narrow, widen
from lazulite.nn.layers.activations import log_softmax, softplus

__all__ = [
    "Reduction",
    "binary_cross_entropy",
    "cosine_similarity_loss",
    "cross_entropy",
    "gaussian_nll_loss",
    "hinge_loss",
    "huber_loss",
    "kl_div_loss",
    "l1_loss",
    "log_cosh_loss",
    "margin_ranking_loss",
    "mse_loss",
    "nll_loss",
    "smooth_l1_loss",
    "triplet_loss",
]

Reduction: TypeAlias = Literal["none", "mean", "sum"]

_LOWEST_LOG = -100.0


def _reduce(name: str, loss: mx.array, reduction: Reduction, dtype: mx.Dtype) -> mx.array:
    if reduction == "mean":
        loss = mx.mean(loss)
    elif reduction == "sum":
        loss = mx.sum(loss)
    elif reduction != "none":
        raise ValueError(
            f"[{name}] The reduction must be 'none', 'mean' or 'sum', not {reduction!r}."
        )
    return narrow(loss, dtype)


def _require_shape(name: str, shape: tuple[int, ...], **arrays: mx.array) -> None:
    """Broadcasting (n,) against (n, 1) would give a plausible loss that is wrong."""
    for argument, a in arrays.items():
        if a.shape != shape:
            raise ValueError(f"[{name}] '{argument}' must have shape {shape}, not {a.shape}.")


def _weighted(
    name: str, loss: mx.array, weights: mx.array | None, reduction: Reduction, dtype: mx.Dtype
) -> mx.array:
    if weights is not None:
        _require_shape(name, loss.shape, weights=weights)
        loss, dtype = loss * weights, mx.result_type(dtype, weights.dtype)
    return _reduce(name, loss, reduction, dtype)


# Classification


def cross_entropy(
    logits: mx.array,
    targets: mx.array,
    weights: mx.array | None = None,
    axis: int = -1,
    label_smoothing: float = 0.0,
    reduction: Reduction = "none",
) -> mx.array:
    """The negative log-likelihood of `targets` under the softmax of `logits` along `axis`.

    `targets` are class indices, shaped like `logits` without `axis`; or probabilities, shaped
    like `logits`. `label_smoothing` is the share of them that is spread over all classes.
    `weights` multiply the loss of each example.
    """
    if not 0 <= label_smoothing < 1:
        raise ValueError(
            f"[cross_entropy] 'label_smoothing' must be in [0, 1), not {label_smoothing}."
        )
    if not mx.issubdtype(logits.dtype, mx.inexact):
        logits = logits.astype(mx.float32)
    dtype = logits.dtype
    if targets.ndim == logits.ndim:
        _require_shape("cross_entropy", logits.shape, targets=targets)
        dtype = mx.result_type(logits, targets)
        loss = -mx.sum(targets * log_softmax(widen(logits), axis), axis)
    else:
        classes_last = logits if axis == -1 else mx.moveaxis(logits, axis, -1)
        _require_shape("cross_entropy", classes_last.shape[:-1], targets=targets)
        loss = mx.fast.cross_entropy(classes_last, targets)
    if label_smoothing:
        uniform_loss = -mx.mean(log_softmax(widen(logits), axis), axis)
        loss = (1 - label_smoothing) * loss + label_smoothing * uniform_loss
    return _weighted("cross_entropy", loss, weights, reduction, dtype)


def binary_cross_entropy(
    inputs: mx.array,
    targets: mx.array,
    weights: mx.array | None = None,
    with_logits: bool = True,
    reduction: Reduction = "mean",
) -> mx.array:
    """The negative log-likelihood of `targets` in [0, 1].

    `inputs` are logits, or probabilities if not `with_logits`, whose logarithms stop at -100.
    """
    _require_shape("binary_cross_entropy", inputs.shape, targets=targets)
    x, y = widen(inputs), widen(targets)
    if with_logits:
        loss = y * softplus(-x) + (1 - y) * softplus(x)
    else:
        # Certainty is kept out of the logarithms, or its gradient would be NaN.
        log_yes = mx.where(x == 0, _LOWEST_LOG, mx.log(mx.where(x == 0, 1, x)))
        log_no = mx.where(x == 1, _LOWEST_LOG, mx.log1p(-mx.where(x == 1, 0, x)))
        loss = y * -mx.maximum(log_yes, _LOWEST_LOG) - (1 - y) * log_no
    dtype = mx.result_type(inputs, targets)
    return _weighted("binary_cross_entropy", loss, weights, reduction, dtype)


def nll_loss(
    inputs: mx.array, targets: mx.array, axis: int = -1, reduction: Reduction = "none"
) -> mx.array:
    """Minus the log-probabilities in `inputs` that the class indices `targets` pick on `axis`."""
    picked = mx.take_along_axis(inputs, mx.expand_dims(targets, axis), axis)
    return _reduce("nll_loss", -mx.squeeze(picked, axis), reduction, inputs.dtype)


def kl_div_loss(
    inputs: mx.array, targets: mx.array, axis: int = -1, reduction: Reduction = "none"
) -> mx.array:
    """`sum(exp(targets) * (targets - inputs))` along `axis`. Both are log-probabilities."""
    log_ratio = mx.where(targets == -math.inf, 0, widen(targets) - inputs)
    loss = mx.sum(mx.exp(widen(targets)) * log_ratio, axis)
    return _reduce("kl_div_loss", loss, reduction, mx.result_type(inputs, targets))


def hinge_loss(inputs: mx.array, targets: mx.array, reduction: Reduction = "none") -> mx.array:
    """`max(1 - inputs * targets, 0)`, for `targets` of 1 or -1."""
    loss = mx.maximum(1 - inputs * targets, 0)
    return _reduce("hinge_loss", loss, reduction, loss.dtype)


# Regression


def l1_loss(predictions: mx.array, targets: mx.array, reduction: Reduction = "mean") -> mx.array:
    """The absolute error."""
    _require_shape("l1_loss", predictions.shape, targets=targets)
    error = predictions - targets
    return _reduce("l1_loss", mx.abs(error), reduction, error.dtype)


def mse_loss(predictions: mx.array, targets: mx.array, reduction: Reduction = "mean") -> mx.array:
    """The squared error."""
    _require_shape("mse_loss", predictions.shape, targets=targets)
    error = predictions - targets
    return _reduce("mse_loss", mx.square(widen(error)), reduction, error.dtype)


def _huber(error: mx.array, delta: float) -> mx.array:
    size = mx.abs(widen(error))
    inner = mx.minimum(size, delta)
    return inner * (size - 0.5 * inner)


def huber_loss(
    inputs: mx.array, targets: mx.array, delta: float = 1.0, reduction: Reduction = "none"
) -> mx.array:
    """Half the squared error up to an error of `delta`, and a straight line from there."""
    error = inputs - targets
    return _reduce("huber_loss", _huber(error, delta), reduction, error.dtype)


def smooth_l1_loss(
    predictions: mx.array, targets: mx.array, beta: float = 1.0, reduction: Reduction = "mean"
) -> mx.array:
    """`huber_loss` divided by its threshold `beta`, so that its slope reaches one."""
    _require_shape("smooth_l1_loss", predictions.shape, targets=targets)
    error = predictions - targets
    loss = _huber(error, beta) / beta if beta else mx.abs(error)
    return _reduce("smooth_l1_loss", loss, reduction, error.dtype)


def log_cosh_loss(inputs: mx.array, targets: mx.array, reduction: Reduction = "none") -> mx.array:
    """`log(cosh(inputs - targets))`, which does not overflow."""
    error = inputs - targets
    wide = widen(error)
    return _reduce("log_cosh_loss", mx.logaddexp(wide, -wide) - math.log(2), reduction, error.dtype)


def gaussian_nll_loss(
    inputs: mx.array,
    targets: mx.array,
    vars: mx.array,
    full: bool = False,
    eps: float = 1e-6,
    reduction: Reduction = "mean",
) -> mx.array:
    """The negative log-likelihood of `targets`, given means `inputs` and variances `vars`.

    Variances count as at least `eps`. The constant `log(2 pi) / 2` is left out unless `full`.
    """
    _require_shape("gaussian_nll_loss", inputs.shape, targets=targets, vars=vars)
    variance = mx.maximum(widen(vars), eps)
    loss = 0.5 * (mx.log(variance) + mx.square(widen(inputs) - targets) / variance)
    if full:
        loss = loss + 0.5 * math.log(math.tau)
    return _reduce("gaussian_nll_loss", loss, reduction, mx.result_type(inputs, targets, vars))


# Similarity and ranking


def cosine_similarity_loss(
    x1: mx.array, x2: mx.array, axis: int = 1, eps: float = 1e-8, reduction: Reduction = "none"
) -> mx.array:
    """The cosine of the angle between vectors along `axis`, so 1 where they agree.

    The product of their lengths counts as at least `eps`.
    """
    a, b = widen(x1), widen(x2)
    lengths = mx.linalg.norm(a, axis=axis) * mx.linalg.norm(b, axis=axis)
    cosine = mx.sum(a * b, axis) / mx.maximum(lengths, eps)
    return _reduce("cosine_similarity_loss", cosine, reduction, mx.result_type(x1, x2))


def triplet_loss(
    anchors: mx.array,
    positives: mx.array,
    negatives: mx.array,
    axis: int = -1,
    p: int = 2,
    margin: float = 1.0,
    eps: float = 1e-6,
    reduction: Reduction = "none",
) -> mx.array:
    """How far each anchor is from being `margin` nearer to its positive than to its negative.

    A distance is `(sum(abs(difference)**p) + eps)**(1 / p)`, along `axis`.
    """

    def distance(others: mx.array) -> mx.array:
        return (mx.sum(mx.abs(widen(anchors) - others) ** p, axis) + eps) ** (1 / p)

    loss = mx.maximum(distance(positives) - distance(negatives) + margin, 0)
    return _reduce("triplet_loss", loss, reduction, mx.result_type(anchors, positives, negatives))


def margin_ranking_loss(
    inputs1: mx.array,
    inputs2: mx.array,
    targets: mx.array,
    margin: float = 0.0,
    reduction: Reduction = "none",
) -> mx.array:
    """`max(margin - targets * (inputs1 - inputs2), 0)`; a target of 1 ranks `inputs1` higher."""
    _require_shape("margin_ranking_loss", inputs1.shape, inputs2=inputs2, targets=targets)
    loss = mx.maximum(margin - targets * (inputs1 - inputs2), 0)
    return _reduce("margin_ranking_loss", loss, reduction, loss.dtype)
