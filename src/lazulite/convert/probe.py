"""What a trained model predicts on some text, kept so that other models can be compared with it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import lazulite.core as mx
from lazulite.convert.streaming import StreamedModel
from lazulite.models import LanguageModel

_BEST = 32  # tokens that are told apart at each position; all others count as one
_LOGITS_AT_ONCE = 64  # positions
_LEAST_SHARE = 1e-6  # Smaller remainders are the rounding errors of a sum.


class Example(NamedTuple):
    """A sequence, and the positions in it whose predictions count."""

    tokens: Sequence[int]
    places: Sequence[int]


@dataclass(frozen=True)
class Probe:
    """Some examples, and the trained model's predictions on them.

    Attributes:
        inputs: The examples (count, length), padded at their ends.
        places: The positions that count, in the flattened `inputs`.
        best: The likeliest tokens at each of those.
        log_shares: Their log-probabilities.
        effect: The `divergence` of the model as it was before its training.
    """

    inputs: mx.array
    places: mx.array
    best: mx.array
    log_shares: mx.array
    effect: float = 0.0

    @classmethod
    def of(cls, trained: LanguageModel | StreamedModel, examples: Sequence[Example]) -> Self:
        """The predictions of `trained`. Its `effect` is still to be measured, by `against`."""
        length = max(len(example.tokens) for example in examples)
        inputs = mx.array([[*tokens, *[0] * (length - len(tokens))] for tokens, _ in examples])
        places = mx.array([i * length + p for i, each in enumerate(examples) for p in each.places])
        best, log_shares = [], []
        for _, predicted in _predictions(trained, inputs, places):
            count = min(_BEST, predicted.shape[-1])
            best.append(mx.contiguous(mx.argpartition(-predicted, count - 1, -1)[:, :count]))
            log_shares.append(mx.take_along_axis(predicted, best[-1], -1))
            mx.eval(best[-1], log_shares[-1])
        return cls(inputs, places, mx.concatenate(best), mx.concatenate(log_shares))

    def against(self, untrained: LanguageModel | StreamedModel) -> Self:
        """This probe with its `effect`."""
        return replace(self, effect=self.divergence(untrained))

    def divergence(self, model: LanguageModel | StreamedModel) -> float:
        """The mean KL divergence of `model` from the trained one, in nats."""
        total = 0.0
        for part, predicted in _predictions(model, self.inputs, self.places):
            wanted = _with_the_rest(self.log_shares[part])
            found = _with_the_rest(mx.take_along_axis(predicted, self.best[part], -1))
            total += float((mx.exp(wanted) * (wanted - found)).sum())
        return total / len(self.places)


def _with_the_rest(log_shares: mx.array) -> mx.array:
    rest = 1 - mx.exp(log_shares).sum(-1, keepdims=True)
    return mx.concatenate([log_shares, mx.log(mx.maximum(rest, _LEAST_SHARE))], -1)


def _predictions(
    model: LanguageModel | StreamedModel, inputs: mx.array, places: mx.array
) -> Iterator[tuple[slice, mx.array]]:
    """The log-probabilities at a few of the `places` at a time."""
    if isinstance(model, LanguageModel):
        yield from _heads(model, model.run_blocks(model.embed(inputs)), places)
        return
    with model.ends() as ends:
        x = ends.embed(inputs)
        mx.eval(x)
    for index in range(len(model.paths.blocks)):
        with model.block(index) as block:
            x = block(x, block.make_cache())
            mx.eval(x)
    with model.ends() as ends:
        yield from _heads(ends, x, places)


def _heads(model: LanguageModel, x: mx.array, places: mx.array) -> Iterator[tuple[slice, mx.array]]:
    states = x.flatten(0, 1)[places]
    for start in range(0, len(states), _LOGITS_AT_ONCE):
        part = slice(start, start + _LOGITS_AT_ONCE)
        logits = model.head(states[None, part])[0].astype(mx.float32)
        yield part, logits - mx.logsumexp(logits, -1, keepdims=True)
