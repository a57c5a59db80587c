"""How well a model predicts examples, or a text: its mean loss and its perplexity."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import lazulite.core as mx
from lazulite.models import LanguageModel
from lazulite.train.language.data import TARGET, Examples
from lazulite.train.language.loss import collate, final_states, summed_loss
from lazulite.train.task import Batch

DEFAULT_CONTEXT = 512

_TOKENS_IN_A_BATCH = 1024
_LOGITS_AT_ONCE = 512  # Positions. Each takes 4 bytes for each token of the vocabulary.


class Score(NamedTuple):
    """A model's result on some tokens."""

    perplexity: float
    loss: float
    """The mean cross-entropy, in nats."""
    tokens: int
    """How many tokens were scored."""


def perplexity(
    model: LanguageModel,
    tokens: Sequence[int],
    context: int | None = None,
    max_tokens: int | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> Score:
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
    return _score(model, in_windows(tokens, context, progress))


def in_windows(
    tokens: Sequence[int], context: int, progress: Callable[[int, int], object] | None = None
) -> Iterator[Batch]:
    """A batch for each window of `context` tokens."""
    for start in range(0, len(tokens), context):
        window = np.array(tokens[start : start + context], np.uint32) | TARGET
        if len(window) > 1:
            yield collate([window], len(window) - 1)
        if progress:
            progress(start + len(window), len(tokens))


def score_examples(
    model: LanguageModel,
    examples: Examples,
    limit: int | None = None,
    group: mx.distributed.Group | None = None,
) -> dict[str, Any]:
    """The metrics of all the examples, or of `limit` evenly spaced ones. `group` shares them."""
    count = min(len(examples), limit or len(examples))
    chosen = np.arange(count) * len(examples) // count
    if group is not None:
        chosen = chosen[group.rank() :: group.size()]
    score = _score(model, by_length(examples, chosen.tolist()), group)
    metrics = {"loss": score.loss, "perplexity": score.perplexity, "tokens": score.tokens}
    if examples.characters_per_target:
        metrics["bits_per_character"] = score.loss / math.log(2) / examples.characters_per_target
    return metrics


def by_length(examples: Examples, chosen: Iterable[int]) -> Iterator[Batch]:
    """Batches of the `chosen` examples, of like lengths so that there is little padding."""
    waiting = sorted(chosen, key=lambda index: len(examples.example(index, None)))
    while waiting:
        size = max(1, _TOKENS_IN_A_BATCH // (len(examples.example(waiting[-1], None)) - 1))
        yield collate([examples.example(i, None) for i in waiting[-size:]], examples.context)
        del waiting[-size:]


def _score(
    model: LanguageModel, batches: Iterable[Batch], group: mx.distributed.Group | None = None
) -> Score:
    total, tokens = 0.0, 0.0
    for inputs, targets, counted, *places in batches:
        states = final_states(model, inputs, *places)
        for start in range(0, len(states), _LOGITS_AT_ONCE):
            part = slice(start, start + _LOGITS_AT_ONCE)
            total += float(summed_loss(model, states[part], targets[part], counted[part]))
        tokens += float(counted.sum())
    if group is not None:
        totals = mx.array([total, tokens], mx.float64)
        total, tokens = mx.distributed.all_sum(totals, group=group).tolist()
    loss = total / tokens
    return Score(math.exp(min(loss, 700)), loss, int(tokens))
