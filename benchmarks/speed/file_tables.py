"""The tables of files.py and families.py, as lines of Markdown that come as they are measured."""

import math
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import family_files
import machine
import models
import numpy as np
import random_blocks
from file_race import PEER, Choice, Race, Sizes, best_attention
from llama_peer import Peer, Setup
from measuring import OURS, Side, in_turns
from report import figure_text, markdown_row
from sides import our_process, peer_process

import lazulite
from lazulite.files.text import read_text
from lazulite.train.language.scoring import DEFAULT_CONTEXT, perplexity

Goals = tuple[float, float]
"""For a prompt and for decoding."""

_SIZE, _USUAL_FILE = "1.7B", "Q4_K_M"
_ENOUGH_BANDWIDTH = 0.9
_MOST_MB_OVER_THE_FILE = 200
_BANDWIDTH = f"Bandwidth ({_ENOUGH_BANDWIDTH:.0%} also meets the goal)"
_FLASH_OR_NOT = (Setup(flash=True), Setup(flash=False))
_SHORT = ": **short**"


class Tables:
    def __init__(self, sizes: Sizes, cache: Path) -> None:
        self._sizes, self._cache = sizes, cache

    def presets(self, goals: Mapping[str, Goals]) -> Iterator[str]:
        yield f"\nSmolLM2-{_SIZE}-Instruct from llama.cpp's quantizer. {self._legend()}"
        yield "A new process's peak memory is for that prompt and reply, less the file's size."
        extra = [f"MB over the file (goal {_MOST_MB_OVER_THE_FILE})", "First token, s"]
        yield from _header([*self._speed_columns(), *extra])
        for name, aims in goals.items():
            path = self._file(name)
            speeds = self._speeds(name, path, aims, self._attention)
            yield markdown_row([*speeds, self._memory(path), self._first_token(path)])

    def other_types(self, goals: Mapping[str, Goals]) -> Iterator[str]:
        yield (
            f"\nThe shapes of SmolLM2-{_SIZE}, with seeded random blocks of one type in the "
            f"layers' matrices, and the Q6_K embedding of {_USUAL_FILE}. {self._legend()}"
        )
        yield from _header(self._speed_columns())
        for name, aims in goals.items():
            template = self._file(_USUAL_FILE)
            with tempfile.TemporaryDirectory(dir=self._cache) as folder:
                path = Path(folder, f"{name}.gguf")
                random_blocks.write_like(template, path, name)
                yield markdown_row(self._speeds(name, path, aims, self._attention))

    def families(self, goals: Mapping[str, tuple[float, float, float | None]]) -> Iterator[str]:
        yield f"\n{_USUAL_FILE} from llama.cpp's quantizer. {self._legend()}"
        yield "The bandwidth counts the weights that a token uses, and not its state."
        yield "A new process's peak memory is for that prompt and reply."
        over = f"MB over the file and the state (goal {_MOST_MB_OVER_THE_FILE})"
        yield from _header([*self._speed_columns("Bandwidth"), "State, MB", over])
        for name, (prompt, decode, share) in goals.items():
            path = family_files.gguf_file(name, _USUAL_FILE, self._cache)
            attention = best_attention(path, self._sizes, _FLASH_OR_NOT)
            speeds = self._speeds(name, path, (prompt, decode), attention, share)
            state = family_files.state_bytes(path, self._sizes.prompt + self._sizes.steps)
            yield markdown_row([*speeds, f"{state / 1e6:,.0f}", self._memory(path, state)])

    def depth(self, depth: int, goals: Goals) -> Iterator[str]:
        yield f"\n{_USUAL_FILE} with {depth:,} tokens in the cache. {self._legend()}"
        yield from _header(["Our cache", *self._race_columns(), "llama.cpp's settings"])
        ours = {"The default": None, "8 bits": 8}
        setups = [Setup(flash, cache=cache) for flash in (True, False) for cache in ("F16", "Q8_0")]
        path, sizes = self._file(_USUAL_FILE), replace(self._sizes, depth=depth)
        race = Race(path, sizes, best_attention(path, sizes, setups), ours)
        prompt, decode = race.prompt(), race.decode({})
        for side in ours:
            cells = [*_against(prompt, side, goals[0]), *_against(decode, side, goals[1])]
            yield markdown_row([side, *cells, str(race.choice)])

    def perplexity(self, names: Iterable[str], text: Path, count: int) -> Iterator[str]:
        yield f"\nPerplexity of up to {count:,} tokens of {text.name}, {DEFAULT_CONTEXT} at a time."
        yield from _header(["File", OURS, PEER, "Difference"])
        for name in names:
            model, tokenizer = lazulite.load(self._file(name))
            tokens = tokenizer.encode(read_text(text))[:count]
            ours = perplexity(model, tokens, DEFAULT_CONTEXT).perplexity
            peer = Peer(self._file(name), self._sizes.threads, Setup(), DEFAULT_CONTEXT)
            starts = range(0, len(tokens) - 1, DEFAULT_CONTEXT)
            losses = [peer.losses(tokens[start : start + DEFAULT_CONTEXT]) for start in starts]
            theirs = math.exp(np.concatenate(losses).mean(dtype=np.float64))
            yield markdown_row([name, f"{ours:.3f}", f"{theirs:.3f}", f"{ours / theirs - 1:+.2%}"])

    def _file(self, name: str) -> Path:
        return models.gguf_file(_SIZE, name, self._cache)

    @cached_property
    def _readers(self) -> dict[str, Side]:
        return machine.memory_readers()

    @cached_property
    def _attention(self) -> Choice:
        return best_attention(self._file(_USUAL_FILE), self._sizes, _FLASH_OR_NOT)

    def _legend(self) -> str:
        return f"Tokens a second, {OURS} / llama.cpp; decoding is {self._sizes.steps} tokens."

    def _race_columns(self) -> list[str]:
        return [f"Prompt of {self._sizes.prompt}", "Ratio (goal)", "Decode", "Ratio (goal)"]

    def _speed_columns(self, share: str = _BANDWIDTH) -> list[str]:
        return ["File", "MB", *self._race_columns(), share, "llama.cpp's settings"]

    def _speeds(
        self,
        name: str,
        path: Path,
        goals: Goals,
        attention: Choice,
        enough: float | None = _ENOUGH_BANDWIDTH,
    ) -> list[str]:
        """Decoding also meets its goal at an `enough` share of the bandwidth."""
        race = Race(path, self._sizes, attention, {OURS: None})
        # On a shared machine the bandwidth moves from minute to minute, so it takes turns as well.
        prompt, decode = race.prompt(), race.decode(self._readers)
        size, bandwidth = path.stat().st_size, max(decode[reader] for reader in self._readers)
        share = decode[OURS] * family_files.active_bytes(path) / 1e9 / bandwidth
        return [
            name,
            f"{size / 1e6:,.0f}",
            *_against(prompt, OURS, goals[0]),
            *_against(decode, OURS, goals[1], is_met=share >= (enough or math.inf)),
            f"{share:.0%} of {bandwidth:.0f} GB/s",
            str(race.choice),
        ]

    def _memory(self, path: Path, state: int = 0) -> str:
        flags = ["--prompt", " the" * self._sizes.prompt, "--ignore-chat-template", "--ignore-eos"]
        peak = our_process(path, self._sizes.threads, self._sizes.steps, flags).peak_mb
        over = peak - (path.stat().st_size + state) / 1e6
        return f"{over:,.0f}{_SHORT * (over > _MOST_MB_OVER_THE_FILE)}"

    def _first_token(self, path: Path) -> str:
        def seconds(process) -> float:
            return process(path, self._sizes.threads, 1).first_token_seconds

        sides = {OURS: partial(seconds, our_process), PEER: partial(seconds, peer_process)}
        ours, theirs = in_turns(sides, self._sizes.rounds).values()
        return f"{ours:.2f} / {theirs:.2f}{_SHORT * (ours > theirs)}"


def _header(columns: list[str]) -> list[str]:
    return ["", markdown_row(columns), "|---" * len(columns) + "|"]


def _against(rates: Mapping[str, float], side: str, goal: float, is_met: bool = False) -> list[str]:
    ours, theirs = rates[side], rates[PEER]
    verdict = "" if is_met or ours >= goal * theirs else _SHORT
    return [
        f"{figure_text(ours)} / {figure_text(theirs)}",
        f"{ours / theirs:.2f}x ({goal}x){verdict}",
    ]
