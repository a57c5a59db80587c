"""Choosing the next token from a model's logits."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Self

import lazulite.core as mx
from lazulite.formats import Settings

# Below this, dividing the logits could overflow, and only the best token has a chance anyway.
_COLDEST = 1e-6
_FIRST_SHORTLIST = 256


@dataclass(frozen=True)
class Sampling:
    """How tokens are chosen. The steps apply in this order, and each default changes nothing.

    Attributes:
        repetition_penalty: Above 1, makes the tokens of the prompt and the output less likely.
        temp: Divides the logits. At 0 the best token is taken, and the steps below do not apply.
        top_k: Keeps this many of the best tokens.
        top_p: Keeps the fewest of the best tokens whose probabilities add up to this.
        min_p: Keeps the tokens that are at least this fraction as likely as the best.
    """

    repetition_penalty: float = 1.0
    temp: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, Real) or not math.isfinite(value) or value < 0:
                raise ValueError(f"{name} must be a number that is 0 or more, not {value!r}.")
            if name in ("top_p", "min_p") and float(value) > 1:
                raise ValueError(f"{name} must be from 0 to 1, not {value}.")
        if not isinstance(self.top_k, Integral):
            raise ValueError(f"top_k must be a whole number, not {self.top_k}.")
        if self.repetition_penalty == 0:
            raise ValueError("repetition_penalty must be above 0. At 1 it changes nothing.")

    @classmethod
    def from_settings(cls, config: Settings) -> Self:
        """What a generation_config.json suggests."""
        sampled = config.flag("do_sample", "temperature" in config)
        top_k = config.get("top_k", 0)
        try:
            return cls(
                repetition_penalty=config.get("repetition_penalty", 1.0),
                temp=config.get("temperature", 1.0) if sampled else 0.0,
                top_k=0 if top_k == -1 else top_k,
                top_p=config.get("top_p", 1.0),
                min_p=config.get("min_p", 0.0),
            )
        except ValueError as error:
            raise ValueError(f"{config.origin}: {error}") from None


class Sampler:
    """Chooses the tokens that follow `prompt`, with random numbers of its own."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int], seed: int | None) -> None:
        if seed is None:
            seed = int.from_bytes(os.urandom(8))
        elif not isinstance(seed, Integral) or not 0 <= seed < 2**64:
            raise ValueError(f"seed must be a whole number from 0 to 2**64 - 1, not {seed!r}.")
        self._sampling = sampling
        self._key = mx.random.key(int(seed))
        self._unmarked = list(prompt)
        self._seen: mx.array | None = None

    def __call__(self, logits: mx.array) -> int:
        """The next token, given the logits (vocab_size,) that follow those chosen so far."""
        logits = self._penalized(logits.astype(mx.float32))
        token = int(mx.argmax(logits))
        best = float(logits[token])
        if not math.isfinite(best):
            raise ValueError(
                f"The model's logits hold {best}. Its weights are damaged, "
                "or it overflows in float16 and needs the dtype bfloat16 or float32."
            )
        if self._sampling.temp >= _COLDEST and self._sampling.top_k != 1:
            token = self._draw((logits - best) / self._sampling.temp)
        self._unmarked = [token]
        return token

    def _penalized(self, logits: mx.array) -> mx.array:
        penalty = self._sampling.repetition_penalty
        if penalty == 1:
            return logits
        if self._seen is None:
            self._seen = mx.zeros(logits.shape, mx.bool_)
        self._seen[mx.array(self._unmarked, mx.int32)] = True
        lowered = mx.where(logits < 0, logits * penalty, logits / penalty)
        return mx.where(self._seen, lowered, logits)

    def _draw(self, scores: mx.array) -> int:
        tokens, scores = candidates(scores, self._sampling)
        keys = mx.random.split(self._key)
        self._key = keys[0]
        choice = int(mx.random.categorical(scores[None], key=keys[1])[0])
        return choice if tokens is None else int(tokens[choice])


def candidates(scores: mx.array, sampling: Sampling) -> tuple[mx.array | None, mx.array]:
    """The tokens that pass the filters (None for all) and their scores, of which the best is 0.

    A few hundred tokens nearly always hold the probability, so the rest are not sorted.
    """
    most = min(sampling.top_k or scores.size, scores.size)
    likely = int(mx.sum(scores >= math.log(sampling.min_p))) if sampling.min_p else scores.size
    if most == likely == scores.size and sampling.top_p == 1:
        return None, scores

    if most < scores.size or sampling.top_p == 1:
        tokens = _best(scores, most if sampling.top_p < 1 else min(most, likely))
        reached = mx.cumsum(mx.softmax(scores[tokens]))
    else:
        probabilities = mx.softmax(scores)
        count = _FIRST_SHORTLIST
        while True:
            tokens = _best(scores, min(count, likely))
            reached = mx.cumsum(probabilities[tokens])
            if count >= likely or float(reached[-1]) >= sampling.top_p:
                break
            count *= 8
    if sampling.top_p < 1:
        tokens = tokens[: int(mx.sum(reached < sampling.top_p)) + 1]
    tokens = tokens[:likely]
    return tokens, scores[tokens]


def _best(scores: mx.array, count: int) -> mx.array:
    """The indices of the `count` highest scores, highest first."""
    shortlist = mx.argpartition(-scores, count - 1)[:count]
    return shortlist[mx.argsort(-scores[shortlist])]
