"""Choosing the next token from a model's logits."""

import math
import os
from collections import Counter
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from numbers import Integral, Real
from typing import NamedTuple, Protocol, Self, TypeAlias

import lazulite.core as mx
from lazulite.engine.logprobs import best_tokens
from lazulite.engine.rules import Referee, Rules
from lazulite.formats import Settings

# Below this, dividing the logits could overflow, and only the best token has a chance anyway.
_COLDEST = 1e-6
_TRANSFORMERS_TOP_K = 50
# Any logit can take this much many times over without overflowing.
_LARGEST_BIAS = 1e20

# Yields the arrays whose values it needs next, and returns a token.
Choice: TypeAlias = Generator[tuple[mx.array, ...], None, int]


class Mask(Protocol):
    """Says which tokens may come next in one reply, as a grammar does."""

    @property
    def is_finished(self) -> bool:
        """Whether the reply is whole, and nothing more can follow."""

    def allowed(self, size: int) -> mx.array:
        """For each of `size` tokens, whether it may come next. It may raise ValueError."""

    def accept(self, token: int) -> None:
        """Note that `token` came next. It may raise ValueError."""

    def forced(self) -> list[int]:
        """The next tokens, as far as there is no choice."""

    def count_allowed(self, tokens: list[int]) -> int:
        """How many of these could come next, one after the other."""


@dataclass(frozen=True)
class Sampling:
    """How tokens are chosen. The steps apply in this order, and each default changes nothing.

    Attributes:
        repetition_penalty: Above 1, makes the tokens of the prompt and the output less likely.
        presence_penalty: Is taken from the logit of each token that the output has.
        frequency_penalty: The same, for each time that the output has it.
        logit_bias: What to add to the logits of these token ids. -inf bans a token.
        temp: Divides the logits. At 0 the best token is taken, and the steps below do not apply.
        top_k: Keeps this many of the best tokens.
        top_p: Keeps the fewest of the best tokens whose probabilities add up to this.
        min_p: Keeps the tokens that are at least this fraction as likely as the best.
        rules: The model's bans, biases and limits, which apply before all of these.
    """

    repetition_penalty: float = 1.0
    temp: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    rules: Rules = field(default=Rules(), repr=False)
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        for name in ("repetition_penalty", "temp", "top_k", "top_p", "min_p"):
            value = getattr(self, name)
            if not isinstance(value, Real) or not math.isfinite(value) or value < 0:
                raise ValueError(f"{name} must be a number that is 0 or more, not {value!r}.")
            if name in ("top_p", "min_p") and float(value) > 1:
                raise ValueError(f"{name} must be from 0 to 1, not {value}.")
        if not isinstance(self.top_k, Integral):
            raise ValueError(f"top_k must be a whole number, not {self.top_k}.")
        if self.repetition_penalty == 0:
            raise ValueError("repetition_penalty must be above 0. At 1 it changes nothing.")
        for name in ("presence_penalty", "frequency_penalty"):
            if not _is_bias(value := getattr(self, name)):
                raise ValueError(f"{name} must be a finite number, not {value!r}.")
        if not isinstance(self.logit_bias, Mapping):
            raise ValueError("logit_bias must map token ids to numbers.")
        for token, bias in self.logit_bias.items():
            is_id = isinstance(token, Integral) and int(token) >= 0
            if not is_id or not (_is_bias(bias) or bias == -math.inf):
                raise ValueError(
                    f"logit_bias must map token ids to numbers, not {token!r} to {bias!r}."
                )

    @classmethod
    def from_settings(cls, config: Settings) -> Self:
        """What a generation_config.json suggests."""
        sampled = config.flag("do_sample", "temperature" in config)
        usual_top_k = _TRANSFORMERS_TOP_K if config.flag("do_sample", False) else 0
        # Some files turn top-k off with -1.
        has_top_k = config.get("top_k", usual_top_k) not in (0, -1)
        return cls(
            repetition_penalty=config.number("repetition_penalty", 1.0),
            temp=config.number("temperature", 1.0, zero=True) if sampled else 0.0,
            top_k=config.integer("top_k", usual_top_k) if has_top_k else 0,
            top_p=config.number("top_p", 1.0, zero=True, most=1),
            min_p=config.number("min_p", 0.0, zero=True, most=1),
            rules=Rules.from_settings(config),
        )


class Sampler:
    """Chooses the tokens that follow `prompt`, with the random numbers of `seed`."""

    def __init__(
        self,
        sampling: Sampling,
        prompt: Sequence[int],
        seed: int | None,
        end_tokens: Collection[int] = (),
        mask: Mask | None = None,
    ) -> None:
        rules = sampling.rules
        if refusal := rules.sampling_refusal if sampling.temp >= _COLDEST else rules.refusal:
            raise ValueError(refusal)
        self._sampling, self.mask = sampling, mask
        self._referee = Referee(rules, prompt, end_tokens)
        self._key = mx.random.key(checked_seed(seed))
        self._unmarked = list(prompt)
        self._seen: mx.array | None = None
        self._counts: Counter[int] = Counter()
        self._biases = {int(token): float(bias) for token, bias in sampling.logit_bias.items()}

    def choose(self, logits: mx.array) -> Choice:
        """The next token, given the logits (vocab_size,) that follow those accepted so far."""
        own = logits
        logits = self._penalized(self._referee(logits.astype(mx.float32)))
        if self._biases:
            tokens, biases = mx.array(list(self._biases)), mx.array(list(self._biases.values()))
            logits = logits.at[tokens].add(biases)
        if self.mask:
            logits = mx.where(self.mask.allowed(logits.size), logits, -math.inf)
        token = mx.argmax(logits)
        best = logits[token]
        yield token, best
        if float(best) == -math.inf and math.isfinite(float(own.max())):
            raise ValueError("No token can come next: the grammar and the bans rule out them all.")
        if not math.isfinite(float(best)):
            raise ValueError(
                f"The model's logits hold {float(best)}. Its weights are damaged, "
                "or it overflows in float16 and needs the dtype bfloat16 or float32. "
                "With quantized weights, float32 also needs --kv-bits 32."
            )
        if self._sampling.temp < _COLDEST or self._sampling.top_k == 1:
            return int(token)
        return (yield from self._draw(logits, best))

    def accept(self, token: int) -> None:
        """Note that `token` came next."""
        if self.mask:
            self.mask.accept(token)
        self._unmarked = [token]
        self._referee.add(token)
        sampling = self._sampling
        if sampling.presence_penalty or sampling.frequency_penalty:
            self._counts[token] += 1
            penalty = sampling.presence_penalty + sampling.frequency_penalty * self._counts[token]
            self._biases[token] = float(sampling.logit_bias.get(token, 0) - penalty)

    def _penalized(self, logits: mx.array) -> mx.array:
        penalty = self._sampling.repetition_penalty
        if penalty == 1:
            return logits
        if self._seen is None:
            self._seen = mx.zeros(logits.shape, mx.bool_)
        self._seen[mx.array(self._unmarked, mx.int32)] = True
        lowered = mx.where(logits < 0, logits * penalty, logits / penalty)
        return mx.where(self._seen, lowered, logits)

    def _draw(self, logits: mx.array, best: mx.array) -> Choice:
        """A token that passes the filters."""
        sampling, top_p = self._sampling, self._sampling.top_p
        top_k = sampling.top_k if sampling.top_k < logits.size else 0
        floor = mx.array(math.log(sampling.min_p)) if sampling.min_p else None
        shortlist, probabilities, draw = _first_draw(top_k, top_p < 1)(
            logits, best, mx.array(float(sampling.temp)), floor, self._key
        )
        # Rather than sort the vocabulary, draw and then ask whether top-p would have kept that
        # token. If not, it would drop every worse one too, so the next draw is among the better.
        while True:
            self._key = draw.key
            yield (draw.choice,) if draw.mass is None else (draw.choice, draw.mass)
            if draw.mass is None or float(draw.mass) < top_p or float(draw.mass) == 0:
                return int(draw.choice if shortlist is None else shortlist[draw.choice])
            draw = _drawn(draw.better, probabilities, draw.key)


class _Draw(NamedTuple):
    """A choice, the next key, and for top-p the scores and the mass of the better tokens."""

    choice: mx.array
    key: mx.array
    better: mx.array
    mass: mx.array | None


def _drawn(scores: mx.array, probabilities: mx.array | None, key: mx.array) -> _Draw:
    following, key = mx.random.split(key)
    choice = mx.random.categorical(scores[None], key=key)[0]
    if probabilities is None:
        return _Draw(choice, following, scores, None)
    earlier, score = mx.arange(scores.size, dtype=choice.dtype) < choice, scores[choice]
    is_better = mx.where(earlier, scores >= score, scores > score)
    mass = mx.sum(mx.where(is_better, probabilities, 0))
    return _Draw(choice, following, mx.where(is_better, scores, -math.inf), mass)


@lru_cache(16)
def _first_draw(
    top_k: int, has_top_p: bool
) -> Callable[..., tuple[mx.array | None, mx.array | None, _Draw]]:
    """From logits to the tokens that top-k keeps, their probabilities, and a draw among them."""

    def draw(
        logits: mx.array, best: mx.array, temp: mx.array, floor: mx.array | None, key: mx.array
    ) -> tuple[mx.array | None, mx.array | None, _Draw]:
        # Sorted, since each device partitions in its own order and a seed should mean one text.
        shortlist = mx.sort(best_tokens(logits[None], top_k)[0]) if top_k else None
        scores = ((logits if shortlist is None else logits[shortlist]) - best) / temp
        probabilities = mx.softmax(scores) if has_top_p else None
        if floor is not None:
            scores = mx.where(scores >= floor, scores, -math.inf)
        return shortlist, probabilities, _drawn(scores, probabilities, key)

    # On a shortlist, building the ops takes longer than running them.
    return mx.compile(draw) if top_k else draw


def choose(samplers: Sequence[Sampler], logits: Sequence[mx.array]) -> list[int | ValueError]:
    """Each sampler's token from its row of the logits, or why it has none.

    They go in rounds, each of which is one evaluation for all that are still drawing.
    """
    drawing = {row: sampler.choose(logits[row]) for row, sampler in enumerate(samplers)}
    chosen: dict[int, int | ValueError] = {}
    while True:
        needed = []
        for row, choice in drawing.items():
            try:
                needed.append(next(choice))
            except StopIteration as end:
                chosen[row] = end.value
            except ValueError as error:
                chosen[row] = error
        if not needed:
            return [chosen[row] for row in range(len(samplers))]
        drawing = {row: choice for row, choice in drawing.items() if row not in chosen}
        mx.eval(needed)


def _is_bias(value: object) -> bool:
    return isinstance(value, Real) and abs(float(value)) < _LARGEST_BIAS


def checked_seed(seed: int | None) -> int:
    """`seed`, or a random one for None."""
    if seed is None:
        return int.from_bytes(os.urandom(8))
    if not isinstance(seed, Integral) or not 0 <= seed < 2**64:
        raise ValueError(f"seed must be a whole number from 0 to 2**64 - 1, not {seed!r}.")
    return int(seed)
