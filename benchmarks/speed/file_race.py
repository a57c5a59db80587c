"""A prompt and decoding on one GGUF file, against llama.cpp with the settings that suit it best."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from llama_peer import Peer, Setup
from measuring import Side, in_turns, rate
from sides import decode_rate, random_tokens, require_agreement

import lazulite
from lazulite.text import PromptCache

PEER = "llama.cpp"
# The sides round activations differently. Two quantizations of one model correlate at about 0.92.
_LEAST_CORRELATION = 0.98
_SHORT_PROMPT = 8
# llama.cpp's flash attention takes its fast path from this many tokens on.
_TILE = 64
_PROBE_STEPS = 6


@dataclass(frozen=True)
class Sizes:
    rounds: int
    threads: int
    prompt: int
    steps: int
    depth: int = 0
    """How many tokens each side has in its cache already."""

    @property
    def context(self) -> int:
        return self.depth + max(self.prompt, _TILE) + _SHORT_PROMPT + self.steps


class Choice(NamedTuple):
    """llama.cpp's best setup for each kind of work."""

    prompt: Setup
    decode: Setup

    def __str__(self) -> str:
        if self.prompt == self.decode:
            return str(self.prompt)
        return f"prompt: {self.prompt}; decode: {self.decode}"


def best_attention(path: Path, sizes: Sizes, setups: Iterable[Setup]) -> Choice:
    """It is the same whatever the type of the weights, so one file settles it for all."""
    return _probe((_peer(path, sizes, setup) for setup in setups), sizes)


class Race:
    """Both sides on one file. `kv_bits` names our sides, and gives each the bits of its cache."""

    def __init__(
        self, path: Path, sizes: Sizes, attention: Choice, kv_bits: Mapping[str, int | None]
    ) -> None:
        self._sizes, self._seeds = sizes, itertools.count(1)
        self._model, self._tokenizer = lazulite.load(path)
        _allow_context(self._model, sizes.context)

        shallow = replace(sizes, depth=0)
        candidates = [_peer(path, shallow, Setup())]
        self.choice = attention
        if candidates[0].has_repacked:
            candidates.append(_peer(path, shallow, Setup(repack=False)))
            pairs = zip(attention, _probe(candidates, shallow), strict=True)
            self.choice = Choice(*(replace(setup, repack=best.repack) for setup, best in pairs))
        require_agreement(self._model, self._tokenizer, candidates, _LEAST_CORRELATION)
        self._peers = {setup: _peer(path, sizes, setup) for setup in set(self.choice)}

        self._caches = {name: PromptCache(self._model, kv_bits=n) for name, n in kv_bits.items()}
        for cache in self._caches.values():
            # This touches all the weights, and fills the cache.
            warm_up = self._prompt(sizes.prompt if sizes.depth else _SHORT_PROMPT)
            decode_rate(self._model, self._tokenizer, warm_up, 2, cache)

    def prompt(self) -> dict[str, float]:
        """Each side's tokens a second, up to the first new one."""
        sizes = self._sizes

        def ours(cache: PromptCache) -> float:
            prompt = self._prompt(sizes.prompt)
            reply = partial(lazulite.generate, self._model, self._tokenizer, prompt, max_tokens=1)
            return rate(partial(reply, cache=cache), sizes.prompt)

        theirs = partial(_prompt_rate, self._peers[self.choice.prompt], sizes.depth, sizes.prompt)
        return self._in_turns(ours, {PEER: theirs})

    def decode(self, others: Mapping[str, Side]) -> dict[str, float]:
        """Each side's tokens a second after a short prompt. `others` take turns with them."""
        sizes = self._sizes

        def ours(cache: PromptCache) -> float:
            prompt = self._prompt(_SHORT_PROMPT)
            return decode_rate(self._model, self._tokenizer, prompt, sizes.steps, cache)

        theirs = partial(_decode_rate, self._peers[self.choice.decode], sizes.depth, sizes.steps)
        return self._in_turns(ours, {PEER: theirs, **others})

    def _prompt(self, count: int) -> list[int]:
        """What the cache holds, and then tokens that it has not seen."""
        return random_tokens(self._sizes.depth) + random_tokens(count, next(self._seeds))

    def _in_turns(
        self, ours: Callable[[PromptCache], float], others: Mapping[str, Side]
    ) -> dict[str, float]:
        sides = {name: partial(ours, cache) for name, cache in self._caches.items()}
        return in_turns(sides | dict(others), self._sizes.rounds)


def _peer(path: Path, sizes: Sizes, setup: Setup) -> Peer:
    """One that has touched all its weights, and has its cache filled."""
    peer = Peer(path, sizes.threads, setup, sizes.context, repeatable=sizes.depth > 0)
    peer.read([random_tokens(min(sizes.depth, _TILE) or 1)])
    if sizes.depth:
        peer.repeat(sizes.depth)
    return peer


def _probe(peers: Iterable[Peer], sizes: Sizes) -> Choice:
    """A short turn for each, which spares the rounds all but the best."""
    count = min(sizes.prompt, _TILE if sizes.depth else 4 * _TILE)
    prompt, decode = {}, {}
    for peer in peers:
        prompt[peer.setup] = _prompt_rate(peer, sizes.depth, count)
        decode[peer.setup] = _decode_rate(peer, sizes.depth, min(sizes.steps, _PROBE_STEPS))
    return Choice(max(prompt, key=prompt.get), max(decode, key=decode.get))


def _prompt_rate(peer: Peer, depth: int, count: int) -> float:
    peer.rewind(depth)
    return rate(partial(peer.read, [random_tokens(count)]), count)


def _decode_rate(peer: Peer, depth: int, steps: int) -> float:
    peer.rewind(depth)
    return rate(partial(peer.decode, peer.read([random_tokens(1)]), steps), steps)


def _allow_context(model, length: int) -> None:
    """llama.cpp goes on past the length that a model was trained for, and we would stop there."""
    if model.context_length < length:
        rope = replace(model.config.rope, context_length=length)
        model.config = replace(model.config, rope=rope)
