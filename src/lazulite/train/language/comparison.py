"""How far a model's predictions are from those of a reference, such as its unquantized original."""

import math
from collections.abc import Iterable
from typing import Any

import lazulite.core as mx
from lazulite.formats.sources import Source
from lazulite.models import LanguageModel
from lazulite.text import Tokenizer
from lazulite.train.language.loss import final_states
from lazulite.train.task import Batch

_LOGITS_AT_ONCE = 64  # Positions. Each takes several arrays of the vocabulary's size.


def require_same_vocabulary(tokenizer: Tokenizer, reference: Tokenizer, name: Source) -> None:
    """Raise unless the ids mean the same in both. Either may have added tokens past the other's."""
    shorter, longer = sorted((tokenizer, reference), key=lambda words: words.vocab_size)
    added = set(longer.added_tokens.values())
    for token in range(longer.vocab_size):
        spelling = longer.token_bytes(token)
        if token < shorter.vocab_size:
            differs = spelling != shorter.token_bytes(token)
        else:
            # GGUF names the spare rows of an embedding too.
            differs = token not in added and spelling not in (b"", b"[PAD%d]" % token)
        if differs:
            raise ValueError(
                f"{name} has another vocabulary than the model, from token {token:,} on, so their "
                "predictions cannot be compared. Choose a reference with the same tokenizer."
            )


def compare(
    model: LanguageModel, reference: LanguageModel, batches: Iterable[Batch]
) -> dict[str, Any]:
    """The scores of `model` on the counted targets, and how it differs from `reference` there."""
    # An embedding may be padded with rows that no token has.
    size = min(model.config.vocab_size, reference.config.vocab_size)
    sums, tokens = [0.0] * 4, 0
    for inputs, targets, counted, *places in batches:
        states = [final_states(each, inputs, *places) for each in (model, reference)]
        for start in range(0, len(targets), _LOGITS_AT_ONCE):
            part = slice(start, start + _LOGITS_AT_ONCE)
            own, wanted = (
                each.head(x[None, part])[0].astype(mx.float32)
                for each, x in zip((model, reference), states, strict=True)
            )
            figures = [
                mx.fast.cross_entropy(own, targets[part]),
                mx.fast.cross_entropy(wanted, targets[part]),
                _kl_divergence(wanted[:, :size], own[:, :size]),
                own.argmax(-1) == wanted.argmax(-1),
            ]
            totals = mx.where(counted[part], mx.stack(figures), 0).sum(-1).tolist()
            sums = [before + total for before, total in zip(sums, totals, strict=True)]
        tokens += int(counted.sum())
    loss, reference_loss, divergence, agreement = (total / tokens for total in sums)
    return {
        "perplexity": math.exp(min(loss, 700)),
        "loss": loss,
        "tokens": tokens,
        "reference_perplexity": math.exp(min(reference_loss, 700)),
        "kl_divergence": max(divergence, 0.0),
        "top1_agreement": agreement,
    }


def _kl_divergence(wanted: mx.array, own: mx.array) -> mx.array:
    wanted, own = (x - mx.logsumexp(x, -1, keepdims=True) for x in (wanted, own))
    shares = mx.exp(wanted)
    return mx.where(shares == 0, 0, shares * (wanted - own)).sum(-1)
