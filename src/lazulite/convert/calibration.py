"""Quantizing a model so that it computes on a text what the dense model does, a block at a time.

Each block runs once, on all of the text. When a layer is called, its matrix is rounded for the
inputs that it was given, and then computes as rounded. So each layer is calibrated on what it will
get from the quantized layers before it.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import lazulite.core as mx
from lazulite import nn
from lazulite.convert.feedback import DAMPING, Feedback, round_with_feedback
from lazulite.convert.grids import AnyScheme, joined, quantize_matrix
from lazulite.convert.journal import Journal
from lazulite.convert.moments import feedback_for
from lazulite.convert.streaming import FEWEST_TOKENS, StreamedModel, intercepted
from lazulite.formats import Packed
from lazulite.formats.matrices import Reordered
from lazulite.models.layers.experts import ExpertLinear
from lazulite.utils import tree_flatten

TOKENS = 16_384
_FEWEST_FOR_AN_EXPERT = 64  # From fewer tokens, even the sizes of its inputs are partly chance.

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
        state = model.embed(windows)
        mx.eval(state)
    done = 0
    if journal is not None:
        done, state = journal.resume(state, (windows.tolist(), sorted(schemes.items())))
        yield from journal.matrices(done, schemes, orders or {})

    for index, prefix in list(enumerate(paths.blocks))[done:]:
        with streamed.block(index) as block:
            run = _Run(f"{prefix}.", schemes, orders or {})
            try:
                state = run.through(block, state)
            except OverflowError:
                raise ValueError(
                    f"The activations of layer {index} are not finite on the calibration text. "
                    "If the model computes in float16, try bfloat16 or float32."
                ) from None
        if journal is not None:
            journal.record(index, run.matrices, state)
        yield from run.matrices.items()

    if streamed.model.generates and (name := f"{paths.output}.weight") in schemes:
        yield from _output_matrix(streamed, state, name, schemes[name])


def _output_matrix(
    streamed: StreamedModel, state: mx.array, name: str, scheme: AnyScheme
) -> Iterator[tuple[str, Packed]]:
    """Nothing, if `head` does not call its layer."""
    heard = []

    def listen(_: str, layer: nn.Module, x: mx.array) -> mx.array:
        heard.append(x)
        return mx.zeros((*x.shape[:-1], len(layer.weight)))

    with streamed.ends() as model, intercepted(model, [name.removesuffix(".weight")], listen):
        model.head(state)
        for x in heard[:1]:
            # A tied matrix is also looked up, and there no error makes up for another.
            is_tied = streamed.paths.output == streamed.paths.embedding
            feedback = feedback_for(x, 1.0 if is_tied else DAMPING)
            yield name, round_with_feedback(streamed.weight(name), feedback, scheme)


@dataclass
class _Run:
    """One block's turn, which fills `matrices`."""

    prefix: str
    schemes: Mapping[str, AnyScheme]
    orders: Mapping[str, mx.array]
    matrices: dict[str, Packed] = field(default_factory=dict)
    # The last call's input, which layers such as those for queries, keys and values share.
    _shared: tuple[mx.array, Feedback] | None = None

    def through(self, block: nn.Module, state: Any) -> Any:
        """The block's output."""
        paths = [
            path
            for path, layer in block.named_modules()
            if type(layer) in (nn.Linear, ExpertLinear) and self._name(path) in self.schemes
        ]
        with intercepted(block, paths, self._call):
            state = block(state, block.make_cache())
        self._shared = None
        if not all(mx.isfinite(leaf).all() for _, leaf in tree_flatten(state)):
            raise OverflowError
        return state

    def _name(self, path: str) -> str:
        return f"{self.prefix}{path}.weight"

    def _call(self, path: str, layer: nn.Module, *inputs: mx.array) -> mx.array:
        name = self._name(path)
        if name not in self.matrices:
            w = layer.weight
            self.matrices[name] = self._round(w, self.schemes[name], self.orders.get(name), *inputs)
            layer.weight = self.matrices[name].dense(w.dtype)
        y: mx.array = layer(*inputs)
        return y

    def _round(
        self, w: mx.array, scheme: AnyScheme, order: mx.array | None, x: mx.array, *chosen: mx.array
    ) -> Packed:
        if order is not None:
            w, x = mx.take(w, order, -1), mx.take(x, order, -1)
            return Reordered(self._round(w, scheme, None, x, *chosen), order)
        if chosen:
            return _round_experts(w, scheme, x, *chosen)
        if self._shared is None or self._shared[0] is not x:
            self._shared = x, feedback_for(x)
        return round_with_feedback(w, self._shared[1], scheme)


def _round_experts(w: mx.array, scheme: AnyScheme, x: mx.array, chosen: mx.array) -> Packed:
    """Each expert on the tokens that were routed to it."""
    rows = x.flatten(0, -2)
    places: list[list[int]] = [[] for _ in range(len(w))]
    for place, expert in enumerate(chosen.flatten().tolist()):
        places[expert].append(place * len(rows) // chosen.size)

    def rounded(expert: int) -> Packed:
        if len(places[expert]) < _FEWEST_FOR_AN_EXPERT:
            return quantize_matrix(w[expert], scheme)
        feedback = feedback_for(rows[mx.array(places[expert])])
        return round_with_feedback(w[expert], feedback, scheme)

    return joined([rounded(expert) for expert in range(len(w))], mx.stack)
