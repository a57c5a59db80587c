"""What a model's generation_config.json says about which tokens may come, and for how long."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias

import lazulite.core as mx
from lazulite.formats import Settings
from lazulite.formats.generation_config import HARMLESS, HONOURED, OFF

Tokens: TypeAlias = tuple[int, ...]

_FILTERS = frozenset(["typical_p", "top_h", "epsilon_cutoff", "eta_cutoff"])
_COUNTS = ("no_repeat_ngram_size", "min_length", "min_new_tokens", "max_length", "max_new_tokens")


@dataclass(frozen=True)
class Rules:
    """The settings of these names, which mean what they do in transformers. A count is off at 0.

    A setting that is not supported stops only generation, so its error waits in `refusal`, or in
    `sampling_refusal` if it has no effect at temperature 0.
    """

    sequence_bias: tuple[tuple[Tokens, float], ...] = ()
    bad_words_ids: tuple[Tokens, ...] = ()
    suppress_tokens: Tokens = ()
    begin_suppress_tokens: Tokens = ()
    no_repeat_ngram_size: int = 0
    min_length: int = 0
    min_new_tokens: int = 0
    max_length: int = 0
    max_new_tokens: int = 0
    stop_strings: tuple[str, ...] = ()
    refusal: str = ""
    sampling_refusal: str = ""

    @classmethod
    def from_settings(cls, config: Settings) -> Self:
        """The rules of a generation_config.json."""
        stops = config.get("stop_strings", [])
        stops = [stops] if isinstance(stops, str) else stops
        if not isinstance(stops, list) or not all(isinstance(s, str) and s for s in stops):
            raise config.error("stop_strings", "it must be a text or a list of texts")
        counts: dict[str, Any] = {
            name: config.integer(name) for name in _COUNTS if config.get(name, 0) not in (0, -1)
        }
        # A limit on the reply takes the place of one on the whole text.
        for end in ("min", "max"):
            if f"{end}_new_tokens" in config:
                counts.pop(f"{end}_length", None)
        return cls(
            sequence_bias=tuple(_bias(config, pair) for pair in _listed(config, "sequence_bias")),
            bad_words_ids=tuple(
                _word(config, "bad_words_ids", word) for word in _listed(config, "bad_words_ids")
            ),
            suppress_tokens=_ids(config, "suppress_tokens"),
            begin_suppress_tokens=_ids(config, "begin_suppress_tokens"),
            stop_strings=tuple(stops),
            refusal=_refusal(config, HONOURED | HARMLESS | _FILTERS),
            sampling_refusal=_refusal(config, HONOURED | HARMLESS),
            **counts,
        )

    def longest_reply(self, prompt_length: int, usual: int) -> int:
        """`usual`, or fewer tokens if the model asks for that."""
        if 0 < self.max_length <= prompt_length:
            raise ValueError(
                f"The prompt has {prompt_length} tokens, but the model's max_length is "
                f"{self.max_length}, the reply included. Give --max-tokens to go past that."
            )
        stated = self.max_length - prompt_length if self.max_length else self.max_new_tokens
        return min(stated or usual, usual)


class Referee:
    """Applies `rules` to the logits of one reply, which `end_tokens` would end."""

    def __init__(self, rules: Rules, prompt: Sequence[int], end_tokens: Collection[int]) -> None:
        self._rules, self._prompt_length, self._end_tokens = rules, len(prompt), end_tokens
        # For each run of tokens, what is added to the logits that follow it.
        self._biases: defaultdict[Tokens, dict[int, float]] = defaultdict(dict)
        for word, bias in rules.sequence_bias:
            self._biases[word[:-1]][word[-1]] = bias
        for word in rules.bad_words_ids:
            if len(word) > 1 or word[0] not in end_tokens:
                self._biases[word[:-1]][word[-1]] = -math.inf
        self._biases[()] |= dict.fromkeys(rules.suppress_tokens, -math.inf)
        self._run_lengths = set(map(len, self._biases))
        if rules.no_repeat_ngram_size:
            self._run_lengths.add(rules.no_repeat_ngram_size - 1)
        self._tokens: list[int] = []
        for token in prompt:
            self.add(token)

    def add(self, token: int) -> None:
        """Note the next token of the text."""
        self._tokens.append(token)
        if 0 < (size := self._rules.no_repeat_ngram_size) <= len(self._tokens):
            self._biases[tuple(self._tokens[-size:-1])][token] = -math.inf

    def __call__(self, logits: mx.array) -> mx.array:
        """The logits for the next token, biased, and -inf for each that may not come."""
        rules, length = self._rules, len(self._tokens)
        biases: defaultdict[int, float] = defaultdict(float)
        for run in (run for run in self._run_lengths if run <= length):
            for token, bias in self._biases.get(tuple(self._tokens[length - run :]), {}).items():
                biases[token] += bias
        if length == self._prompt_length:
            biases |= dict.fromkeys(rules.begin_suppress_tokens, -math.inf)
        if length < max(rules.min_length, self._prompt_length + rules.min_new_tokens):
            biases |= dict.fromkeys(self._end_tokens, -math.inf)
        known = {token: bias for token, bias in biases.items() if 0 <= token < logits.size}
        if not known:
            return logits
        if sum(bias == -math.inf for bias in known.values()) == logits.size:
            raise ValueError("The model's generation_config.json rules out every next token.")
        return logits.at[mx.array(list(known))].add(mx.array(list(known.values())))


def _refusal(config: Settings, known: Collection[str]) -> str:
    # A token's id may be 0, but other settings are off there.
    given = {name: value for name, value in config.values.items() if value or "_id" in name}
    try:
        replace(config, values=given).refuse_unknown(known, OFF)
    except ValueError as error:
        return str(error)
    return ""


def _listed(config: Settings, name: str) -> list[Any]:
    values = config.get(name, [])
    if not isinstance(values, list):
        raise config.error(name, "it must be a list")
    return values


def _ids(config: Settings, name: str) -> Tokens:
    return _word(config, name, tokens) if (tokens := _listed(config, name)) else ()


def _word(config: Settings, name: str, tokens: object) -> Tokens:
    if not isinstance(tokens, list) or not tokens or any(type(t) is not int for t in tokens):
        raise config.error(name, "it must give tokens as a list of their ids")
    return tuple(tokens)


def _bias(config: Settings, pair: object) -> tuple[Tokens, float]:
    match pair:
        case [tokens, int() | float() as bias] if -1e30 < bias < 1e30 or bias == -math.inf:
            return _word(config, "sequence_bias", tokens), float(bias)
    raise config.error("sequence_bias", "each entry must be a list of token ids and a number")
