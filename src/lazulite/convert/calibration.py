"""Rounding that keeps each layer's outputs on a sample of text, rather than each weight's value.

A matrix is rounded a column at a time, and the columns still to come make up for the error so far,
as far as their inputs correlate with those of the rounded ones. This is the method of GPTQ (Frantar
and others, 2022).
"""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import lazulite.core as mx
from lazulite import nn
from lazulite.convert.grids import Grid, Scheme, fit_grid
from lazulite.convert.quantization import Packed, pack, quantize_matrix
from lazulite.models import LanguageModel
from lazulite.models.layers.experts import ExpertLinear
from lazulite.utils import tree_unflatten

TOKENS = 16_384
_FEWEST_TOKENS = 512
_FEWEST_FOR_AN_EXPERT = 64  # From fewer tokens, even the sizes of its inputs are partly chance.
_WINDOW = 512
_DAMPING = 0.01  # of the mean energy of a column
_LONGEST = 8  # times the median length of an input

_log = logging.getLogger(__name__)


def calibrate(
    model: LanguageModel, tokens: Sequence[int], schemes: Mapping[str, Scheme]
) -> Iterator[tuple[str, Packed]]:
    """Quantize each matrix that `schemes` names, a block of the dense `model` at a time."""
    states = [model.embed(window) for window in _windows(tokens, model.context_length)]
    weights = {f"{path}.weight": m.weight for path, m in model.named_modules() if "weight" in m}
    remaining = dict(schemes)

    for index, (prefix, block) in enumerate(zip(model.paths().blocks, model.blocks, strict=True)):
        for paths, moments in _advance(block, states).items():
            if not all(mx.isfinite(each.products).all() for each in moments.values()):
                raise ValueError(
                    f"The activations of layer {index} are not finite on the calibration text. "
                    "If the model computes in float16, try bfloat16 or float32."
                )
            names = [name for path in paths if (name := f"{prefix}.{path}.weight") in remaining]
            sharers = [(weights[name], remaining.pop(name)) for name in names]
            if sharers:
                yield from zip(names, _rounded(sharers, moments), strict=True)

    # What is left lies outside the blocks, as the embedding does, or was never called.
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


@dataclass
class _Moments:
    """The sum of `x.T @ x` over `count` inputs x."""

    products: mx.array
    count: int


# By the expert that was given the inputs. A linear layer has those of expert 0 alone.
_ByExpert: TypeAlias = dict[int, _Moments]


class _Listener(nn.Module):
    """Stands in for a layer, and reports what it is given."""

    def __init__(self, layer: nn.Module, report: Callable[[tuple[mx.array, ...]], None]) -> None:
        super().__init__()
        self.layer, self.report = layer, report

    def __call__(self, *inputs: mx.array) -> mx.array:
        self.report(inputs)
        y: mx.array = self.layer(*inputs)
        return y


def _advance(block: nn.Module, states: list[mx.array]) -> dict[tuple[str, ...], _ByExpert]:
    """Take `states` through `block`, and sum up the inputs of its linear layers and its experts.

    Each key holds the paths of the layers that share their inputs.
    """
    layers = {p: m for p, m in block.named_modules() if type(m) in (nn.Linear, ExpertLinear)}
    calls: dict[str, list[tuple[mx.array, ...]]] = {path: [] for path in layers}
    listeners = {path: _Listener(layer, calls[path].append) for path, layer in layers.items()}
    block.update_modules(tree_unflatten(listeners))
    moments: dict[tuple[str, ...], _ByExpert] = {}
    try:
        for index, state in enumerate(states):
            states[index] = block(state, block.make_cache())
            mx.eval(states[index])
            for paths in _sharers(calls):
                for inputs in calls[paths[0]]:
                    _add_inputs(moments.setdefault(paths, {}), *inputs)
            for heard in calls.values():
                heard.clear()
    finally:
        block.update_modules(tree_unflatten(layers))
    return moments


def _sharers(calls: Mapping[str, list[tuple[mx.array, ...]]]) -> list[tuple[str, ...]]:
    """The paths, grouped by the very arrays that their layers were called with."""
    groups: dict[tuple[int, ...], tuple[str, ...]] = {}
    for path, heard in calls.items():
        key = tuple(id(array) for inputs in heard for array in inputs)
        groups[key] = (*groups.get(key, ()), path)
    return list(groups.values())


def _add_inputs(moments: _ByExpert, x: mx.array, chosen: mx.array | None = None) -> None:
    """Count one call of a linear layer, or of experts with their `chosen` indices."""
    if chosen is not None:
        x = mx.broadcast_to(x, (*chosen.shape, x.shape[-1]))
    x = _tamed(x.reshape(-1, x.shape[-1]).astype(mx.float32))
    for expert, rows in ({0: x} if chosen is None else _by_expert(x, chosen)).items():
        sums = moments.setdefault(expert, _Moments(mx.array(0.0), 0))
        sums.products += rows.T @ rows
        sums.count += len(rows)
        mx.eval(sums.products)


def _by_expert(x: mx.array, chosen: mx.array) -> dict[int, mx.array]:
    places: dict[int, list[int]] = {}
    for place, expert in enumerate(chosen.flatten().tolist()):
        places.setdefault(expert, []).append(place)
    return {expert: x[mx.array(own)] for expert, own in places.items()}


def _rounded(sharers: Sequence[tuple[mx.array, Scheme]], moments: _ByExpert) -> list[Packed]:
    """Quantize matrices, or stacks of experts, whose inputs had these `moments`."""
    first, _ = sharers[0]
    if first.ndim == 2:
        feedback = plan_feedback(moments[0].products, moments[0].count)
        return [round_with_feedback(w, feedback, scheme) for w, scheme in sharers]

    def of_expert(expert: int) -> list[Packed]:
        own = [(w[expert], scheme) for w, scheme in sharers]
        if expert in moments and moments[expert].count >= _FEWEST_FOR_AN_EXPERT:
            return _rounded(own, {0: moments[expert]})
        return [quantize_matrix(w, scheme) for w, scheme in own]

    return [_stacked(experts) for experts in zip(*map(of_expert, range(len(first))), strict=True)]


def _stacked(matrices: Sequence[Packed]) -> Packed:
    words, scales, biases = (mx.stack(parts) for parts in zip(*matrices, strict=True))
    return words, scales, biases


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
