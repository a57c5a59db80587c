"""Rounding that keeps each layer's outputs on a sample of text, rather than each weight's value.

A matrix is rounded a column at a time, and the columns still to come make up for the error so far,
as far as their inputs correlate with those of the rounded ones. This is the method of GPTQ (Frantar
and others, 2022).
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import lazulite.core as mx
from lazulite import nn
from lazulite.convert.grids import Grid, Scheme, fit_grid
from lazulite.convert.quantization import Packed, pack, quantize_matrix
from lazulite.models import Llama
from lazulite.utils import tree_unflatten

TOKENS = 16_384
_FEWEST_TOKENS = 512
_WINDOW = 512
_DAMPING = 0.01  # of the mean energy of a column
_LONGEST = 8  # times the median length of an input

_log = logging.getLogger(__name__)


def calibrate(
    model: Llama, tokens: Sequence[int], schemes: Mapping[str, Scheme]
) -> Iterator[tuple[str, Packed]]:
    """Quantize each matrix that `schemes` names, a block of the dense `model` at a time."""
    windows = _windows(tokens, model.context_length)
    states = [model.model.embed_tokens(window).astype(mx.float32) for window in windows]
    count = sum(window.size for window in windows)
    weights = {f"{path}.weight": m.weight for path, m in model.named_modules() if "weight" in m}
    remaining = dict(schemes)

    for index, block in enumerate(model.model.layers):
        for paths, moments in _advance(block, states).items():
            names = [f"model.layers.{index}.{path}.weight" for path in paths]
            if not mx.isfinite(moments).all():
                raise ValueError(
                    f"The activations of layer {index} are not finite on the calibration text. "
                    "If the model computes in float16, try bfloat16 or float32."
                )
            feedback = plan_feedback(moments, count)
            for name in names:
                if scheme := remaining.pop(name, None):
                    yield name, round_with_feedback(weights[name], feedback, scheme)

    # What is left is the embedding and the output matrix.
    for name, scheme in remaining.items():
        yield name, quantize_matrix(weights[name], scheme)


def _windows(tokens: Sequence[int], context_length: int) -> list[mx.array]:
    """Windows of shape (1, length), spread evenly over the text."""
    if len(tokens) < _FEWEST_TOKENS:
        raise ValueError(
            f"The calibration text has {len(tokens):,} tokens, but needs {_FEWEST_TOKENS}. "
            f"Use a longer one: up to {TOKENS:,} tokens are read."
        )
    if len(tokens) < TOKENS // 4:
        _log.warning(
            "The calibration text has only %d tokens. One of %d would lose less.",
            len(tokens),
            TOKENS,
        )
    length = min(_WINDOW, context_length)
    count = min(len(tokens), TOKENS) // length
    starts = [index * len(tokens) // count for index in range(count)]
    return [mx.array([list(tokens[start : start + length])]) for start in starts]


class _Listener(nn.Module):
    """Stands in for a layer, and keeps what it was last given."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer
        self.heard: tuple[mx.array, ...] = ()

    def __call__(self, x: mx.array) -> mx.array:
        self.heard = (x,)
        y: mx.array = self.layer(x)
        return y


def _advance(block: nn.Module, states: list[mx.array]) -> dict[tuple[str, ...], mx.array]:
    """Take `states` through `block`, and sum `x.T @ x` over the inputs x of its linear layers.

    Each key holds the paths of the layers that share one input.
    """
    layers = [(path, m) for path, m in block.named_modules() if isinstance(m, nn.Linear)]
    listeners = {path: _Listener(layer) for path, layer in layers}
    block.update_modules(tree_unflatten(list(listeners.items())))
    moments: dict[tuple[str, ...], mx.array] = {}
    try:
        for index, state in enumerate(states):
            states[index] = block(state)
            sharers: dict[int, tuple[str, ...]] = {}
            for path, listener in listeners.items():
                sharers[id(listener.heard[0])] = (*sharers.get(id(listener.heard[0]), ()), path)
            for paths in sharers.values():
                x = _tamed(listeners[paths[0]].heard[0][0].astype(mx.float32))
                moments[paths] = moments.get(paths, 0) + x.T @ x
            mx.eval(states[index], moments)
    finally:
        block.update_modules(tree_unflatten(layers))
    return moments


def _tamed(x: mx.array) -> mx.array:
    """The rows of `x`, of which the longest are shortened to a few times the median length.

    At a window's first position some activations are huge. Left as they are they would drown all
    others; left out, their columns would look idle and be handed the errors of the rest.
    """
    lengths = mx.sqrt(mx.square(x).sum(-1, keepdims=True))
    return x * mx.minimum(1, _LONGEST * mx.median(lengths) / (lengths + 1e-20))


class Feedback(NamedTuple):
    """How the columns of the matrices that share an input make up for each other's errors."""

    order: mx.array
    """The columns in the order of their rounding: those with the largest inputs go first."""
    shares: mx.array
    """Entry (i, j), for i > j, is the share of the jth column's error that the ith takes on."""
    importance: mx.array
    """For each column, in the matrix's own order, the cost of the error that no other makes up."""


def plan_feedback(moments: mx.array, count: int) -> Feedback:
    """Factor `moments`, the sum of `x.T @ x` over `count` inputs."""
    energy = moments.diagonal()
    # Correlations from few samples are partly chance, so they are trusted only so far.
    ridge = energy * (len(energy) / count) + (_DAMPING * energy.mean() + 1e-20)
    backwards = mx.argsort(energy)
    damped = (moments + mx.diag(ridge))[backwards][:, backwards]
    # As damped = factor.T @ factor, the squared error of the outputs is that of factor @ errors, in
    # which row i involves only the columns up to the ith.
    factor = mx.linalg.cholesky(damped, upper=True)[::-1, ::-1]
    order, pivots = backwards[::-1], factor.diagonal()
    feedback = Feedback(order, factor / pivots[:, None], mx.square(pivots)[mx.argsort(order)])
    mx.eval(feedback)
    return feedback


def round_with_feedback(w: mx.array, feedback: Feedback, scheme: Scheme) -> Packed:
    """Quantize `w` on grids that are fitted beforehand, so that columns can go in any order."""
    columns = mx.contiguous(w.T.astype(mx.float32))
    by_group = (-1, scheme.group_size, len(w))
    importance = feedback.importance.reshape(-1, scheme.group_size, 1)
    grid = fit_grid(columns.reshape(by_group), importance, scheme, w.dtype)
    scales, biases = grid.scales.astype(mx.float32), grid.biases.astype(mx.float32)
    columns = columns[feedback.order]
    groups: list[int] = (feedback.order // scheme.group_size).tolist()
    grids = [Grid(s, b, grid.lowest, grid.highest) for s, b in zip(scales, biases, strict=True)]
    codes: list[mx.array] = []

    def round_from(first: int, targets: mx.array) -> mx.array:
        """Round as many columns as `targets` has, and return their errors."""
        if len(targets) == 1:
            own = grids[groups[first]]
            codes.append(own.codes(targets))
            return columns[first] - (codes[-1] * own.scales + own.biases)
        # Halving turns nearly all of the feedback into large matrix products.
        half = len(targets) // 2
        middle, end = first + half, first + len(targets)
        errors = round_from(first, targets[:half])
        rest = targets[half:] + feedback.shares[middle:end, first:middle] @ errors
        return mx.concatenate([errors, round_from(middle, rest)])

    round_from(0, columns)
    in_place = mx.concatenate(codes)[mx.argsort(feedback.order)]
    packed = pack(in_place.T, grid.scales[:, 0].T, grid.biases[:, 0].T, scheme.bits)
    mx.eval(packed)
    return packed
