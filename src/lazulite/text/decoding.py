"""Running a model over its cache: prompts in chunks, and then a compiled step for each token."""

from collections.abc import Sequence
from functools import partial

import lazulite.core as mx
from lazulite.models import KVCache, Llama

# Long enough to keep the matrix products efficient, and short enough to bound the activations.
CHUNK = 512

_States = list[tuple[mx.array, ...]]


def read(model: Llama, layers: Sequence[KVCache], rows: Sequence[Sequence[int]]) -> None:
    """Add rows of tokens, all of one length, to the cache."""
    step = max(CHUNK // len(rows), 1)
    for start in range(0, len(rows[0]), step):
        # Nothing asks for these logits, so they are never computed.
        model(mx.array([row[start : start + step] for row in rows]), layers)
        mx.eval([layer.state for layer in layers])


class Step:
    """A model's pass over one new token a row, compiled once for each shape of its cache.

    The weights are constants of the plan, so that a call costs nothing for them. A `Step` must
    therefore not outlive its generation, after which they may change.
    """

    def __init__(self, model: Llama) -> None:
        self._model = model
        # A model that is in training may have dropout.
        random = mx.random.state if model.training else None
        self._compiled = mx.compile(partial(_advance, model), random, random)

    def __call__(
        self, layers: Sequence[KVCache], tokens: Sequence[int], offsets: Sequence[int]
    ) -> mx.array:
        """The logits (rows, vocab_size) that follow `tokens`, each at its row's own offset."""
        inputs, length = mx.array(tokens)[:, None], max(offsets) + 1
        if length == 1 and not layers[-1].state:
            # Only the model knows the shape of its keys.
            logits = self._model(inputs, layers)[:, 0]
        else:
            if length > layers[-1].capacity:
                for layer in layers:
                    layer.reserve(length)
            offset = mx.array(offsets[0] if len(offsets) == 1 else offsets)
            logits, states = self._compiled(inputs, offset, [layer.state for layer in layers])
            # With the old buffers let go before the evaluation, the step writes over them.
            for layer, state in zip(layers, states, strict=True):
                layer.state, layer.offset = state, length
        mx.eval(logits)
        return logits


def _advance(
    model: Llama, tokens: mx.array, offset: mx.array, states: _States
) -> tuple[mx.array, _States]:
    layers = [KVCache(state, offset) for state in states]
    return model(tokens, layers)[:, 0], [layer.state for layer in layers]
