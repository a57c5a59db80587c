"""Batches of token examples, and the loss of predicting their next tokens."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

import lazulite.core as mx
from lazulite import nn
from lazulite.models import LanguageModel
from lazulite.train.language.data import TARGET, TOKEN, Words
from lazulite.train.task import Batch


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
    model: LanguageModel,
    inputs: mx.array,
    targets: mx.array,
    counted: mx.array,
    places: mx.array | None = None,
    *,
    recompute: bool = False,
) -> tuple[mx.array, mx.array]:
    """The sum of the counted targets' losses, and their number."""
    states = final_states(model, inputs, places, recompute=recompute)
    return summed_loss(model, states, targets, counted), counted.sum()


def final_states(
    model: LanguageModel,
    inputs: mx.array,
    places: mx.array | None = None,
    *,
    recompute: bool = False,
) -> mx.array:
    """The last block's output (positions, dims), at all or some `places` of the flattened batch.

    The head, often the largest layer, then runs only there. With `recompute`, the backward pass
    computes each block again.
    """
    x = model.embed(inputs)
    for block in model.blocks:
        run = partial(_from_the_start, block)
        x = (nn.utils.checkpoint(block, run) if recompute else run)(x)
    states: mx.array = x.flatten(0, 1)
    return states if places is None else states[places]


def summed_loss(
    model: LanguageModel, states: mx.array, targets: mx.array, counted: mx.array
) -> mx.array:
    """The cross-entropy of the head's predictions from `states`, over the counted targets."""
    logits = model.head(states[None]).squeeze(0)
    return mx.where(counted, mx.fast.cross_entropy(logits, targets), 0).sum()


def _from_the_start(block: nn.Module, x: mx.array) -> mx.array:
    y: mx.array = block(x, block.make_cache())
    return y


def _rounded_up(length: int) -> int:
    """One of few lengths: a multiple of 8, with four of them to each doubling."""
    step = max(8, 2 ** (length.bit_length() - 3))
    return -(-length // step) * step
