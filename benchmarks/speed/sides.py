"""What each side does in a race of generation, in this process or in a new one."""

import os
import random
import re
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from llama_peer import Peer
from measuring import rate

import lazulite
import lazulite.core as mx
from lazulite.text import PromptCache

# Random prompts get replies that repeat themselves, which speculation would hurry through.
GREEDY = {"temp": 0, "ignore_eos": True, "speculate": "off"}
_QUESTION = "Why is the sky blue?"

# What a user of llama-cpp-python would write to get a streamed answer.
_PEER_PROGRAM = """
import sys, llama_cpp
path, threads, question, count = sys.argv[1], int(sys.argv[2]), sys.argv[3], int(sys.argv[4])
model = llama_cpp.Llama(path, n_threads=threads, n_threads_batch=threads, verbose=False)
messages = [{"role": "user", "content": question}]
for chunk in model.create_chat_completion(messages, temperature=0, max_tokens=count, stream=True):
    print(chunk["choices"][0]["delta"].get("content", ""), end="", flush=True)
from lazulite.commands.reporting import peak_memory_mb
print(f"Peak memory: {peak_memory_mb():.0f} MB.", file=sys.stderr)
"""


class Process(NamedTuple):
    first_token_seconds: float
    peak_mb: float


def random_tokens(count: int, seed: int = 0) -> list[int]:
    return random.Random(seed).choices(range(100, 32000), k=count)


def require_agreement(
    model, tokenizer, peers: Iterable[Peer], least_correlation: float, sequences: int = 1
) -> None:
    """A comparison means something only if both sides run the same model."""
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": _QUESTION}])
    ours = np.array(model(mx.array([prompt]))[0, -1].astype(mx.float32))
    for peer in peers:
        peer.rewind()
        correlation = np.corrcoef(ours, peer.read([prompt] * sequences)[-1])[0, 1]
        if not correlation > least_correlation:
            sys.exit(
                f"The two sides' logits correlate at {correlation:.4f}, "
                f"and must at {least_correlation}."
            )


def decode_rate(model, tokenizer, prompt: list[int], steps: int, cache: PromptCache) -> float:
    pieces = lazulite.stream_generate(
        model, tokenizer, prompt, max_tokens=steps + 1, cache=cache, **GREEDY
    )
    next(pieces)
    return rate(lambda: list(pieces), steps)


def our_process(
    model: str | Path, threads: int, count: int, flags: Sequence[str] = ("--prompt", _QUESTION)
) -> Process:
    """`lazulite generate`, for up to `count` tokens."""
    command = ["-m", "lazulite", "generate", "--model", model, "--threads", threads]
    return _run_python(*command, "--max-tokens", count, *flags)


def peer_process(path: Path, threads: int, count: int) -> Process:
    return _run_python("-c", _PEER_PROGRAM, path, threads, _QUESTION, count)


def _run_python(*arguments: object) -> Process:
    command = [sys.executable, *map(str, arguments)]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        os.read(process.stdout.fileno(), 1)
        seconds = time.perf_counter() - started
        errors = process.communicate()[1].decode()
    if process.returncode:
        sys.exit(errors)
    return Process(seconds, float(re.search(r"Peak memory: (\d+) MB", errors)[1]))
