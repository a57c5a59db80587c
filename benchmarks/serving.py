"""The server against llama.cpp's llama-server on the same GGUF file, and against itself.

python benchmarks/serving.py --llama-server PATH [ROW ...]
"""

import argparse
import contextlib
import http.client
import inspect
import itertools
import json
import os
import shutil
import socket
import statistics
import subprocess
import sys
import textwrap
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).with_name("speed")))

from measuring import CACHE, in_turns, limit_threads, turns

CLIENTS, LONG_PROMPT = 8, 2000
TOPICS = ("tides", "glass", "chess", "bread", "comets", "bees", "maps", "rust")
SCHEMA = {
    "type": "array",
    "minItems": 20,
    "items": {
        "type": "object",
        "properties": {"fact": {"type": "string"}, "year": {"type": "integer"}},
        "required": ["fact", "year"],
        "additionalProperties": False,
    },
}
_numbers = itertools.count(1)


class Timing(NamedTuple):
    """One streamed reply. The times are seconds since it was asked for."""

    text: str
    tokens: int
    first: float
    last: float

    @property
    def rate(self) -> float:
        return (self.tokens - 1) / (self.last - self.first)


class Row(NamedTuple):
    work: str
    ours: float
    against: str
    theirs: float
    goal: float
    is_time: bool = False

    def __str__(self) -> str:
        ratio = self.ours / self.theirs
        is_met = ratio <= self.goal if self.is_time else ratio >= self.goal
        shown = "{:.3f} s" if self.is_time else "{:.1f} tok/s"
        cells = [self.work, shown.format(self.ours), f"{self.against}: {shown.format(self.theirs)}"]
        goal = f"{'at most' if self.is_time else 'at least'} {self.goal}"
        return f"| {' | '.join(cells)} | {ratio:.2f} | {goal}: {'met' if is_met else 'MISSED'} |"


def asking(text: str) -> list[dict[str, str]]:
    """A number comes first, so that no cache has seen the prompt."""
    return [{"role": "user", "content": f"Task {next(_numbers)}. {text}"}]


def essay(topic: str) -> list[dict[str, str]]:
    return asking(f"Write a long essay on {topic}, for readers who know nothing of the subject.")


def stream(port: int, messages: list[dict[str, str]], tokens: int, **fields: Any) -> Timing:
    body = {"messages": messages, "max_tokens": tokens, "temperature": 0, "stream": True}
    body |= {"stream_options": {"include_usage": True}, **fields}
    started, times, text, count = time.perf_counter(), [], "", 0
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(body))
        response = connection.getresponse()
        if response.status != 200:
            raise RuntimeError(response.read().decode())
        for line in response:
            if not line.startswith(b"data: {"):
                continue
            chunk = json.loads(line[6:])
            count = (chunk.get("usage") or {}).get("completion_tokens", count)
            for choice in chunk["choices"]:
                if choice["delta"].get("content") or choice["finish_reason"]:
                    times.append(time.perf_counter() - started)
                    text += choice["delta"].get("content") or ""
    return Timing(text, count, times[0], times[-1])


@contextlib.contextmanager
def running(*command: object) -> Iterator[int]:
    """Start a server on a free port of the loopback address, and give that port once it is well."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(arguments, **quiet) as process:
        try:
            while not _is_well(port):
                if process.poll() is not None:
                    raise RuntimeError(f"This did not start: {' '.join(arguments)}")
                time.sleep(0.1)
            stream(port, essay("warming up"), 8)
            yield port
        finally:
            process.kill()


def _is_well(port: int) -> bool:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    with contextlib.suppress(OSError), contextlib.closing(connection):
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


class Race(contextlib.ExitStack):
    """The rows of the table. Each server starts when a row first needs it."""

    def __init__(self, file: Path, options: argparse.Namespace) -> None:
        super().__init__()
        self.file, self.options = file, options
        self.rounds, self.tokens = options.rounds, options.tokens

    @cached_property
    def plain(self) -> int:
        return self._ours("off")

    @cached_property
    def guessing(self) -> int:
        return self._ours("auto")

    def clients(self) -> Iterator[Row]:
        """llama-server runs with flash attention on and off, and the better figure counts."""

        def together(port: int) -> tuple[float, float]:
            started = time.perf_counter()
            with ThreadPoolExecutor(CLIENTS) as pool:
                ask = partial(stream, port, tokens=self.tokens, ignore_eos=True)
                timings = list(pool.map(ask, map(essay, TOPICS)))
            rate = sum(timing.tokens for timing in timings) / (time.perf_counter() - started)
            return rate, statistics.mean(timing.first for timing in timings)

        ports = {"ours": self.plain} | {flash: self._peer(flash) for flash in ("on", "off")}
        figures = turns({n: partial(together, p) for n, p in ports.items()}, self.rounds, 0.1)
        medians = [map(statistics.median, zip(*f, strict=True)) for f in figures.values()]
        (rate, *rates), (wait, *waits) = zip(*medians, strict=True)
        yield Row(f"{CLIENTS} clients, no speculation", rate, "llama-server", max(rates), 1.5)
        yield Row("Their wait for a first token", wait, "llama-server", min(waits), 1, is_time=True)

    def lone(self) -> Iterator[Row]:
        import lazulite
        import lazulite.core as mx
        from lazulite.text import PromptCache

        mx.set_num_threads(self.options.threads)
        model, tokenizer = lazulite.load(self.file)
        options = {"max_tokens": self.tokens, "temp": 0, "ignore_eos": True, "speculate": "off"}
        options["cache"] = PromptCache(model)

        def in_process() -> float:
            *_, last = lazulite.stream_generate(model, tokenizer, essay("ink"), **options)
            return last.generation_tps

        in_process()
        served = partial(self._rate, self.plain, essay("ink"), ignore_eos=True)
        yield self._against("One client", served, "`generate`", in_process, 0.95)

    def schema(self) -> Iterator[Row]:
        asked = asking("List facts from the history of glass in JSON, each with its year.")
        form = {"type": "json_schema", "json_schema": {"name": "facts", "schema": SCHEMA}}
        bound = partial(self._rate, self.plain, asked, response_format=form)
        free = partial(self._rate, self.plain, asked, ignore_eos=True)
        yield self._against("Under a schema", bound, "unconstrained", free, 0.9)

    def speculation(self) -> Iterator[Row]:
        code = inspect.getsource(textwrap.indent) + "\n" + inspect.getsource(textwrap.shorten)
        edit = f"```python\n{code}```\nRepeat this code, with `prefix` renamed to `margin`."
        for work, asked, goal in (
            ("Editing code", asking(edit), 1.8),
            ("Prose", essay("sleep"), 0.95),
        ):
            ours, theirs = (
                partial(self._rate, port, asked) for port in (self.guessing, self.plain)
            )
            yield self._against(f"{work}, with speculation", ours, "without", theirs, goal)

    def turns(self) -> Iterator[Row]:
        import lazulite

        _, tokenizer = lazulite.load(self.file)
        manual = (Path(__file__).parents[1] / "docs/architecture.md").read_text()
        text = tokenizer.decode(tokenizer.encode(manual)[:LONG_PROMPT])
        firsts, seconds = [], []
        for _ in range(self.rounds):
            messages = asking(f"{text}\n\nWhat is this about?")
            first = stream(self.guessing, messages, 16)
            messages.append({"role": "assistant", "content": first.text})
            messages.append({"role": "user", "content": "Say that again, in fewer words."})
            firsts.append(first.first)
            seconds.append(stream(self.guessing, messages, 2).first)
        work = f"First token of a second turn, after {LONG_PROMPT:,}"
        second, first = map(statistics.median, (seconds, firsts))
        yield Row(work, second, "the first turn", first, 0.1, is_time=True)

    def _rate(self, port: int, messages: list[dict[str, str]], **fields: Any) -> float:
        return stream(port, messages, self.tokens, **fields).rate

    def _against(self, work: str, ours: Any, name: str, theirs: Any, goal: float) -> Row:
        rates = in_turns({"ours": ours, "theirs": theirs}, self.rounds)
        return Row(work, rates["ours"], name, rates["theirs"], goal)

    def _ours(self, speculate: str) -> int:
        flags = ("--model", self.file, "--threads", self.options.threads, "--speculate", speculate)
        return self.enter_context(running(sys.executable, "-m", "lazulite", "serve", *flags))

    def _peer(self, flash: str) -> int:
        flags = ("--model", self.file, "--threads", self.options.threads, "--flash-attn", flash)
        room = ("--parallel", CLIENTS, "--ctx-size", CLIENTS * (self.tokens + 256))
        return self.enter_context(running(self.options.llama_server, *flags, *room))


ROWS = ("clients", "lone", "schema", "speculation", "turns")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    peer = os.environ.get("LLAMA_SERVER") or shutil.which("llama-server")
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)} (all)")
    add("--llama-server", default=peer, metavar="PATH", help="LLAMA_SERVER, or on the PATH")
    add("--model", type=Path, metavar="FILE", help="a GGUF file (SmolLM2-360M, made once)")
    add("--type", default="Q4_0", help="of that default file (%(default)s)")
    add("--tokens", type=int, default=128, help="in each reply (%(default)s)")
    add("--rounds", type=int, default=3, help="turns that each side takes (%(default)s)")
    add("--threads", type=int, default=2, help="for each side, and the clients (%(default)s)")
    options = parser.parse_args()
    rows = options.rows or ROWS
    if unknown := set(rows) - set(ROWS):
        parser.error(f"there is no row {min(unknown)!r}; choose from {', '.join(ROWS)}")
    if "clients" in rows and not options.llama_server:
        parser.error("the row 'clients' needs --llama-server")
    limit_threads(options.threads)

    from models import gguf_file

    file = options.model or gguf_file("360M", options.type, CACHE.expanduser())
    print(f"| {file.name}, {options.threads} threads | Lazulite | Against | Ratio | Goal |")
    print("|---|---|---|---|---|", flush=True)
    with Race(file, options) as race:
        for name in rows:
            for row in getattr(race, name)():
                print(row, flush=True)


if __name__ == "__main__":
    main()
