"""Batches of token examples, and the loss of predicting their next tokens."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import lazulite.core as mx
from lazulite import nn
from lazulite.models import Llama
from lazulite.train.language.data import TARGET, TOKEN, Examples, Words
from lazulite.train.task import Batch

_SCORED_TOGETHER = 1024  # Tokens. Their logits take 4 bytes for each word of the vocabulary.


def collate(examples: Sequence[Words], context: int) -> Batch:
    """The arguments of `next_token_loss`. Padding is told by length, never by token."""
    length = min(_rounded_up(max(map(len, examples)) - 1), context)
    words = np.zeros((len(examples), length + 1), np.uint32)
    for row, example in zip(words, examples, strict=True):
        row[: len(example)] = example
    inputs, following = words[:, :-1] & TOKEN, words[:, 1:].ravel()
    counted = following >= TARGET
    # A coarse count, since each pair of it and `length` is a shape to compile.
    kept = max(32, 2 ** math.ceil(math.log2(max(counted.sum(), 1))))
    if kept >= len(following):
        return mx.array(inputs), mx.array(following & TOKEN), mx.array(counted)
    places = np.argsort(~counted, kind="stable")[:kept].astype(np.int32)
    return tuple(map(mx.array, (inputs, following[places] & TOKEN, counted[places], places)))


def next_token_loss(
    model: Llama,
    inputs: mx.array,
    targets: mx.array,
    counted: mx.array,
    places: mx.array | None = None,
    *,
    recompute: bool = False,
) -> tuple[mx.array, mx.array]:
    """The sum of the counted targets' losses, and their number.

    The output layer, often the largest, runs only at `places` of the flattened batch.
    """
    decoder, blocks = model.model, model.model.layers
    try:
        if recompute:
            decoder["layers"] = [nn.utils.checkpoint(block) for block in blocks]
        x = decoder(inputs).flatten(0, 1)  # (batch * length, hidden_size)
    finally:
        decoder["layers"] = blocks
    output = decoder.embed_tokens.as_linear if model.config.tie_word_embeddings else model.lm_head
    losses = mx.fast.cross_entropy(output(x if places is None else x[places]), targets)
    return mx.where(counted, losses, 0).sum(), counted.sum()


def score(
    model: Llama, examples: Examples, limit: int | None, group: mx.distributed.Group | None = None
) -> dict[str, Any]:
    """The loss on all the examples, or on `limit` evenly spaced ones. `group` shares the work."""
    count = min(len(examples), limit or len(examples))
    chosen = np.arange(count) * len(examples) // count
    if group is not None:
        chosen = chosen[group.rank() :: group.size()]
    # Like lengths go together, so that there is little padding.
    waiting = sorted(chosen.tolist(), key=lambda index: len(examples.example(index, None)))
    total, tokens = 0.0, 0.0
    while waiting:
        size = max(1, _SCORED_TOGETHER // (len(examples.example(waiting[-1], None)) - 1))
        batch = collate([examples.example(i, None) for i in waiting[-size:]], examples.context)
        losses, counted = next_token_loss(model, *batch)
        total, tokens = total + float(losses), tokens + float(counted)
        del waiting[-size:]
    if group is not None:
        totals = mx.array([total, tokens], mx.float64)
        total, tokens = mx.distributed.all_sum(totals, group=group).tolist()
    loss = total / tokens
    metrics = {"loss": loss, "perplexity": math.exp(min(loss, 700)), "tokens": int(tokens)}
    if examples.characters_per_target:
        metrics["bits_per_character"] = loss / math.log(2) / examples.characters_per_target
    return metrics


def _rounded_up(length: int) -> int:
    """One of few lengths: a multiple of 8, with four of them to each doubling."""
    step = max(8, 2 ** (length.bit_length() - 3))
    return -(-length // step) * step
