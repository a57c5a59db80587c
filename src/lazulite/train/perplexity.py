"""How well a language model predicts a text."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import lazulite.core as mx
from lazulite.models import Llama

DEFAULT_CONTEXT = 512
_POSITIONS_AT_ONCE = 512  # bounds the memory that logits take


class Perplexity(NamedTuple):
    """The score of a text."""

    perplexity: float
    loss: float
    """The mean cross-entropy, in nats."""
    tokens: int
    """How many tokens were scored."""


def perplexity(
    model: Llama,
    tokens: Sequence[int],
    context: int | None = None,
    max_tokens: int | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> Perplexity:
    """Score `tokens` in windows that do not overlap. The first token of a window is not scored.

    Args:
        model: The language model.
        tokens: A text, tokenized with no chat template.
        context: The length of a window; the last may be shorter. The default is 512, or the
            model's limit if that is less.
        max_tokens: How many tokens to take from the start; all, by default.
        progress: Called after each window, with the tokens read so far and their total.
    """
    if context is None:
        context = min(DEFAULT_CONTEXT, model.context_length)
    if not 2 <= context <= model.context_length:
        raise ValueError(
            f"The context must be from 2 to the model's {model.context_length:,} tokens, "
            f"not {context:,}."
        )
    if max_tokens is not None and max_tokens < 2:
        raise ValueError(f"Perplexity needs at least 2 tokens, but max_tokens is {max_tokens}.")
    tokens = tokens[:max_tokens]
    if len(tokens) < 2:
        raise ValueError(f"Perplexity needs at least 2 tokens, but the text has {len(tokens)}.")

    total, scored = 0.0, 0
    for start in range(0, len(tokens), context):
        window = tokens[start : start + context]
        total += sum(_summed_losses(model, mx.array([list(window)])))
        scored += len(window) - 1
        if progress:
            progress(start + len(window), len(tokens))
    loss = total / scored
    return Perplexity(math.inf if loss > 700 else math.exp(loss), loss, scored)


def _summed_losses(model: Llama, window: mx.array) -> Iterator[float]:
    inputs, targets = window[:, :-1], window[:, 1:]
    cache = model.make_cache() if inputs.size > _POSITIONS_AT_ONCE else None
    for start in range(0, inputs.size, _POSITIONS_AT_ONCE):
        part = slice(start, start + _POSITIONS_AT_ONCE)
        losses = mx.fast.cross_entropy(model(inputs[:, part], cache), targets[:, part])
        yield losses.sum().item()
