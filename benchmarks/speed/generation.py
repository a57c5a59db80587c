"""Generation against llama.cpp, which runs with flash attention both on and off."""

import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import product

import machine
import models
from llama_peer import Peer, Setup
from measuring import OURS, Result, Settings, Side, against_best, in_turns, rate, turns
from sides import GREEDY, decode_rate, our_process, peer_process, random_tokens, require_agreement

import lazulite
import lazulite.core as mx
from lazulite.text import PromptCache

STEPS = 96
_DECODE_GOALS = {"q4": 1.5, "q8": 1.25, "bfloat16": 1.2}
# The two sides quantize differently, so their logits differ more than rounding would make them.
_LEAST_CORRELATION = {"q4": 0.85, "q8": 0.99, "bfloat16": 0.999}


class Match:
    """One model, loaded on each side and warmed up."""

    def __init__(
        self, settings: Settings, size: str, kind: str, context: int, sequences: int = 1
    ) -> None:
        self.model, self.tokenizer = models.load(size, kind, settings.cache)
        self._rounds = settings.rounds
        path = models.gguf_file(size, kind, settings.cache)
        self.peers = {
            f"llama.cpp {models.GGUF_TYPES[kind]}{', flash' * flash}": Peer(
                path, settings.threads, Setup(flash), context, sequences
            )
            for flash in (True, False)
        }
        least = _LEAST_CORRELATION[kind]
        require_agreement(self.model, self.tokenizer, self.peers.values(), least, sequences)

    def run(
        self,
        work: str,
        ours: Callable[[], float],
        theirs: Callable[[Peer], float],
        goal: float | None = None,
        limits: Mapping[str, Side] | None = None,
    ) -> Result:
        """`limits` take turns with the sides, and go into the details without being peers."""
        sides = {OURS: ours} | {name: partial(theirs, peer) for name, peer in self.peers.items()}
        rates = in_turns(sides | dict(limits or {}), self._rounds)
        result = against_best(work, "tokens/s", {name: rates[name] for name in sides}, goal)
        return replace(result, details=rates)

    def decode(
        self,
        work: str,
        prompt: list[int],
        goal: float | None,
        limits: Mapping[str, Side] | None = None,
    ) -> Result:
        """The steps after `prompt`, which each side reads only once."""
        cache = PromptCache(self.model)
        for peer in self.peers.values():
            peer.rewind()
            peer.read([prompt[:-1]])

        def theirs(peer: Peer) -> float:
            peer.rewind(len(prompt) - 1)
            return rate(partial(peer.decode, peer.read([prompt[-1:]]), STEPS), STEPS)

        ours = partial(decode_rate, self.model, self.tokenizer, prompt, STEPS, cache)
        return self.run(work, ours, theirs, goal, limits)


def decode(settings: Settings) -> Iterator[Result]:
    """96 tokens after a prompt of 8"""
    # On a shared machine the bandwidth moves from minute to minute, so it takes turns as well.
    readers = machine.memory_readers()
    for kind, size in product(settings.types, settings.models):
        match = Match(settings, size, kind, context=256)
        result = match.decode(
            f"Decode, {kind}, {size}", random_tokens(8), _DECODE_GOALS[kind], readers
        )
        bandwidth = max(result.details[name] for name in readers)
        share = result.ours * models.bytes_per_token(match.model) / 1e9 / bandwidth
        if kind != "q4":
            result = replace(result, goal=f"{result.goal} or 85%", met=result.met or share >= 0.85)
        yield replace(result, remark=f"{share:.0%} of {bandwidth:.0f} GB/s")


def context(settings: Settings) -> Iterator[Result]:
    """96 tokens after 2,048 (q4) and after 512 (bfloat16), on 135M"""
    for kind, length, goal in (("q4", 2048, 1.5), ("bfloat16", 512, None)):
        if kind in settings.types:
            match = Match(settings, "135M", kind, context=length + STEPS)
            yield match.decode(
                f"Decode after {length:,}, {kind}, 135M", random_tokens(length), goal
            )


def prompt(settings: Settings) -> Iterator[Result]:
    """a prompt of 512, up to its first new token"""
    tokens = random_tokens(512)

    def ours(match: Match) -> float:
        reply = partial(lazulite.generate, match.model, match.tokenizer, tokens, max_tokens=1)
        return rate(reply, len(tokens))

    def theirs(peer: Peer) -> float:
        peer.rewind()
        return rate(partial(peer.read, [tokens]), len(tokens))

    for kind, size in product(settings.types, settings.models):
        match = Match(settings, size, kind, context=len(tokens))
        yield match.run(f"Prompt of 512, {kind}, {size}", partial(ours, match), theirs, 1.3)


def batch(settings: Settings) -> Iterator[Result]:
    """eight prompts of 8 and 96 tokens after each, together, on 135M"""
    prompts = [random_tokens(8, seed) for seed in range(8)]
    match = Match(settings, "135M", "q4", context=256, sequences=len(prompts))
    count = len(prompts) * (STEPS + 1)

    def ours() -> None:
        lazulite.batch_generate(
            match.model, match.tokenizer, prompts, max_tokens=STEPS + 1, **GREEDY
        )

    def theirs(peer: Peer) -> float:
        peer.rewind()
        return rate(lambda: peer.decode(peer.read(prompts), STEPS), count)

    yield match.run("Eight prompts together, q4, 135M", partial(rate, ours, count), theirs, 1.3)


def large(settings: Settings) -> Iterator[Result]:
    """decoding with LLaMA-7B's shapes, against the memory's bandwidth"""
    model = models.random_7b()
    _, tokenizer = models.load("135M", "bfloat16", settings.cache)
    gigabytes = models.bytes_per_token(model) / 1e9
    ours = partial(decode_rate, model, tokenizer, random_tokens(8), 8, PromptCache(model))
    sides = {OURS: lambda: ours() * gigabytes} | machine.memory_readers()
    result = against_best("Decode, q4, LLaMA-7B's shapes", "GB/s", in_turns(sides, settings.rounds))
    remark = f"{result.ours / gigabytes:.1f} tokens/s"
    yield replace(result, peer="bandwidth", goal="0.75x", met=result.ratio >= 0.75, remark=remark)


def crowded(settings: Settings) -> Iterator[Result]:
    """decoding with too many threads, and beside a busy process, against decoding alone"""
    model, tokenizer = models.load("135M", "q4", settings.cache)
    alone = partial(decode_rate, model, tokenizer, random_tokens(8), STEPS, PromptCache(model))

    def with_many_threads() -> float:
        mx.set_num_threads(4 * settings.threads)
        try:
            return alone()
        finally:
            mx.set_num_threads(settings.threads)

    def beside_a_busy_process() -> float:
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
            try:
                return alone()
            finally:
                busy.kill()

    for work, ours in (
        ("with four threads a core", with_many_threads),
        ("beside a busy process", beside_a_busy_process),
    ):
        rates = in_turns({OURS: ours, "ourselves alone": alone}, settings.rounds)
        yield against_best(f"Decode {work}, q4, 135M", "tokens/s", rates)


def start(settings: Settings) -> Iterator[Result]:
    """a new process's time to its first token, and its peak memory"""
    path, peer = models.gguf_file("135M", "bfloat16", settings.cache), "llama.cpp BF16"
    sides = {
        OURS: partial(our_process, models.hub_name("135M"), settings.threads, STEPS),
        peer: partial(peer_process, path, settings.threads, STEPS),
    }
    runs = turns(sides, settings.rounds, pause=0.1)
    for column, (work, unit) in enumerate([("First token", "s"), ("Peak memory", "MB")]):
        a, b = (statistics.median(run[column] for run in runs[name]) for name in sides)
        yield Result(f"{work} of a new process, bfloat16, 135M", unit, a, peer, b, b / a)
