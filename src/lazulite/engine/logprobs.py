"""How likely the model found a token, and which others it found most likely."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

import lazulite.core as mx

MOST_LOGPROBS = 128
_CHUNK = 64


@dataclass(frozen=True)
class Logprobs:
    """Natural logarithms of the model's own probabilities, before any sampling setting or mask.

    Attributes:
        token: The token at this place.
        logprob: Its log-probability.
        top: The most likely tokens with theirs, the best first.
    """

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...]


def check_logprobs(name: str, count: int | None) -> None:
    """Raise unless this many of the best tokens can be reported."""
    is_count = isinstance(count, Integral) and not isinstance(count, bool)
    if count is not None and not (is_count and 0 <= count <= MOST_LOGPROBS):
        raise ValueError(f"{name} must be from 0 to {MOST_LOGPROBS}, not {count!r}.")


def scored(logits: mx.array, tokens: Sequence[int], count: int) -> list[Logprobs]:
    """Each token under its row of `logits` (tokens, vocab_size), with the `count` best."""
    logits = logits.astype(mx.float32)
    chosen = mx.array(tokens, mx.uint32)[:, None]
    if count:
        chosen = mx.concatenate([chosen, best_tokens(logits, count)], axis=-1)
    values = mx.take_along_axis(logits, chosen, -1) - mx.logsumexp(logits, -1, keepdims=True)
    found = []
    for ids, logprobs in zip(chosen.tolist(), values.tolist(), strict=True):
        own, *best = zip(ids, logprobs, strict=True)
        found.append(Logprobs(*own, tuple(sorted(best, key=lambda pair: (-pair[1], pair[0])))))
    return found


def best_tokens(scores: mx.array, count: int) -> mx.array:
    """The places of the `count` highest scores of each row of (rows, size), in no order."""
    rows, size = scores.shape
    chunks = size // _CHUNK
    if 4 * count > chunks:
        return mx.argpartition(-scores, min(count, size) - 1, axis=-1)[:, :count]
    # They lie in the chunks with the highest maxima, and a maximum is far quicker to find.
    highest = scores[:, : chunks * _CHUNK].reshape(rows, _CHUNK, chunks).max(axis=1)
    within = mx.arange(0, chunks * _CHUNK, chunks, dtype=mx.uint32)
    places = (best_tokens(highest, count)[..., None] + within).flatten(1)
    if rest := size % _CHUNK:
        last = mx.broadcast_to(mx.arange(size - rest, size, dtype=mx.uint32), (rows, rest))
        places = mx.concatenate([places, last], axis=-1)
    among = best_tokens(mx.take_along_axis(scores, places, -1), count)
    return mx.take_along_axis(places, among, -1)
