"""Quantizing a model so that it computes on a text what the dense model does, a block at a time.

Each block runs once, on a batch that holds the text twice: as the dense model sees it, and as the
model that is quantized so far does. When a layer is called, its matrix is first refitted by least
squares, to give the dense outputs from the second half's inputs. It is then rounded with feedback,
and computes the second half as rounded. So each layer makes up for those before it.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import lazulite.core as mx
from lazulite import nn
from lazulite.convert.feedback import round_with_feedback
from lazulite.convert.grids import AnyScheme, joined, quantize_matrix
from lazulite.convert.journal import Journal
from lazulite.convert.moments import Inputs
from lazulite.convert.streaming import FEWEST_TOKENS, StreamedModel, intercepted
from lazulite.formats import Packed
from lazulite.formats.matrices import Reordered
from lazulite.models.layers.experts import ExpertLinear
from lazulite.utils import tree_flatten

TOKENS = 16_384
_FEWEST_FOR_AN_EXPERT = 64  # From fewer tokens, even the sizes of its inputs are partly chance.
_PROBE = 16  # tokens
_REFIT = _DRIFT = _HEAD = True

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Calibration:
    """A text's tokens, and where to keep finished blocks so that a stopped run can go on."""

    tokens: Sequence[int]
    journal: Journal | None = None

    def __post_init__(self) -> None:
        count = len(self.tokens)
        if count < FEWEST_TOKENS:
            raise ValueError(
                f"The calibration text has {count:,} tokens, but needs {FEWEST_TOKENS}. "
                f"Use a longer one: up to {TOKENS:,} tokens are read."
            )
        if count < TOKENS // 4:
            _log.warning(
                "The calibration text has only %d tokens. One of %d would lose less.", count, TOKENS
            )


def calibrate(
    streamed: StreamedModel,
    calibration: Calibration,
    schemes: Mapping[str, AnyScheme],
    orders: Mapping[str, mx.array] | None = None,
) -> Iterator[tuple[str, Packed]]:
    """Quantize those matrices of `schemes` that multiply something. Tables for lookup are left.

    A matrix that is in `orders` is stored with its columns in that order.
    """
    windows, journal, paths = (
        streamed.windows(calibration.tokens, TOKENS),
        calibration.journal,
        streamed.paths,
    )
    with streamed.ends() as model:
        probe = model.embed(windows[:1, :_PROBE])
        state = model.embed(mx.concatenate([windows, windows]))
        mx.eval(probe, state)
    done = 0
    if journal is not None:
        done, state = journal.resume(state, (windows.tolist(), sorted(schemes.items())))
        yield from journal.matrices(done, schemes, orders or {})

    for index, prefix in list(enumerate(paths.blocks))[done:]:
        with streamed.block(index) as block:
            run = _Run(f"{prefix}.", len(windows), schemes, orders or {})
            try:
                state = run.through(block, state, probe)
            except OverflowError:
                raise ValueError(
                    f"The activations of layer {index} are not finite on the calibration text. "
                    "If the model computes in float16, try bfloat16 or float32."
                ) from None
        if journal is not None:
            journal.record(index, run.matrices, state)
        yield from run.matrices.items()

    if _HEAD and streamed.model.generates and (name := f"{paths.output}.weight") in schemes:
        yield from _output_matrix(streamed, state[len(windows) :], name, schemes[name])


def _output_matrix(
    streamed: StreamedModel, state: mx.array, name: str, scheme: AnyScheme
) -> Iterator[tuple[str, Packed]]:
    """It is not refitted, since it may be the embedding too."""
    heard = []

    def listen(_: str, layer: nn.Module, x: mx.array) -> mx.array:
        heard.append(x)
        return mx.zeros((*x.shape[:-1], len(layer.weight)))

    with streamed.ends() as model, intercepted(model, [name.removesuffix(".weight")], listen):
        model.head(state)
        for x in heard[:1]:
            feedback = Inputs(x.flatten(0, -2)).feedback
            yield name, round_with_feedback(streamed.weight(name), feedback, scheme)


@dataclass
class _Run:
    """One block's turn. The first `windows` rows of a batch are those of the dense model."""

    prefix: str
    windows: int
    schemes: Mapping[str, AnyScheme]
    orders: Mapping[str, mx.array]
    matrices: dict[str, Packed] = field(default_factory=dict)
    # The layers whose outputs are added to the block's input, each with its factor in that sum.
    _summands: dict[str, float] = field(default_factory=dict)
    # What the quantized model's sum lacks so far.
    _drift: mx.array | None = None
    # The last call's input, which layers such as those for queries, keys and values share.
    _shared: tuple[mx.array, Inputs] | None = None

    def through(self, block: nn.Module, state: Any, probe: Any) -> Any:
        """The block's output, with `matrices` filled on the way."""
        layers = {p: m for p, m in block.named_modules() if type(m) in (nn.Linear, ExpertLinear)}
        if isinstance(state, mx.array) and _DRIFT:
            self._summands = _summands(block, list(layers), probe)
            self._drift = state[: self.windows] - state[self.windows :]
        wanted = [path for path in layers if self._name(path) in self.schemes]
        with intercepted(block, wanted, self._call):
            state = block(state, block.make_cache())
        self._shared = self._drift = None
        if not all(mx.isfinite(leaf).all() for _, leaf in tree_flatten(state)):
            raise OverflowError
        return state

    def _name(self, path: str) -> str:
        return f"{self.prefix}{path}.weight"

    def _call(self, path: str, layer: nn.Module, *inputs: mx.array) -> mx.array:
        name, w = self._name(path), layer.weight
        if any(a.ndim < 2 or len(a) != 2 * self.windows for a in inputs):
            # Its halves cannot be told apart, so it is rounded without calibration.
            unchanged: mx.array = layer(*inputs)
            return unchanged
        own = [a[self.windows :] for a in inputs]
        wanted = layer(*(a[: self.windows] for a in inputs))
        if not mx.isfinite(wanted).all():
            raise OverflowError
        if name not in self.matrices and w.ndim > 2:
            self.matrices[name] = _round_experts(w, self.schemes[name], *own)
        elif name not in self.matrices:
            heard = self._heard(inputs[0], self.orders.get(name))
            missing = None
            if path in self._summands:
                missing = wanted - layer(*own) + self._drift / self._summands[path]
            self.matrices[name] = self._round(name, w, heard, missing)
        layer.weight = self.matrices[name].dense(w.dtype)
        given = layer(*own)
        layer.weight = w
        if path in self._summands:
            self._drift += self._summands[path] * (wanted.astype(mx.float32) - given)
        outputs = mx.concatenate([wanted, given])
        mx.eval(outputs, self._drift if self._summands else [])
        return outputs

    def _heard(self, x: mx.array, order: mx.array | None) -> Inputs:
        if order is not None:
            x = mx.take(x, order, -1)
        if self._shared is None or self._shared[0] is not x:
            self._shared = None
            dense, own = mx.split(x.flatten(0, -2), 2)
            self._shared = x, Inputs(own, dense)
        return self._shared[1]

    def _round(self, name: str, w: mx.array, heard: Inputs, missing: mx.array | None) -> Packed:
        """`missing` is what the layer's outputs should gain, if not just what its inputs lost."""
        order = self.orders.get(name)
        target = (w if order is None else mx.take(w, order, -1)).astype(mx.float32)
        if not _REFIT:
            pass
        elif missing is not None:
            target += heard.regression(missing.flatten(0, -2)).T
        elif len(w) < w.shape[1] // 2:
            target += heard.regression((heard.dense - heard.x) @ target.astype(w.dtype).T).T
        else:
            target += target @ heard.repair.T
        matrix = round_with_feedback(target, heard.feedback, self.schemes[name], w.dtype)
        return matrix if order is None else Reordered(matrix, order)


def _summands(block: nn.Module, paths: Sequence[str], probe: mx.array) -> dict[str, float]:
    """The layers of whose outputs the block adds a multiple to its input, found by trying it."""
    outputs: dict[str, mx.array] = {}

    def listen(path: str, layer: nn.Module, *inputs: mx.array) -> mx.array:
        y: mx.array = layer(*inputs)
        if y.shape == probe.shape:
            outputs[path] = y.astype(mx.float32).flatten()
        return y

    with intercepted(block, paths, listen):
        result = block(probe, block.make_cache())
    if not outputs or not isinstance(result, mx.array) or result.shape != probe.shape:
        return {}
    added, terms = (result - probe).astype(mx.float32).flatten(), mx.stack(list(outputs.values()))
    if not mx.isfinite(terms).all():
        raise OverflowError
    factors = added @ mx.linalg.pinv(terms)
    noise = 0.01 * mx.linalg.norm(added)
    if not mx.linalg.norm(added - factors @ terms) < noise:
        return {}
    sizes = mx.abs(factors) * mx.linalg.norm(terms, axis=1)
    return {path: float(factors[i]) for i, path in enumerate(outputs) if sizes[i] > noise}


def _round_experts(w: mx.array, scheme: AnyScheme, x: mx.array, chosen: mx.array) -> Packed:
    """Each expert on its own tokens. None is refitted, as the two models may route differently."""
    rows = x.flatten(0, -2)
    places: list[list[int]] = [[] for _ in range(len(w))]
    for place, expert in enumerate(chosen.flatten().tolist()):
        places[expert].append(place * len(rows) // chosen.size)

    def rounded(expert: int) -> Packed:
        if len(places[expert]) < _FEWEST_FOR_AN_EXPERT:
            return quantize_matrix(w[expert], scheme)
        feedback = Inputs(rows[mx.array(places[expert])]).feedback
        return round_with_feedback(w[expert], feedback, scheme)

    return joined([rounded(expert) for expert in range(len(w))], mx.stack)
