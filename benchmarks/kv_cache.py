"""Measure what a narrower KV cache does to a model's predictions.

python benchmarks/kv_cache.py MODEL TEXT_FILE

The text is cut into windows. The engine reads the start of each as a prompt, and is then made to
reply with the rest, whose logits are compared with those from a float32 cache.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lazulite
import lazulite.core as mx
from lazulite.engine import Engine, Request
from lazulite.models import LanguageModel


def dictated(window: list[int], scored: int, logits: list[mx.array]) -> Request:
    """A request whose reply is the window's end. It adds each token's logits to the list."""
    request = Request(window[:-scored], max_tokens=scored)

    def choose(row: mx.array) -> Iterator[Any]:
        logits.append(row)
        yield (row,)
        return window[len(request.prompt) + len(request.tokens)]

    request.sampler.choose = choose
    return request


def log_probabilities(
    model: LanguageModel, windows: list[list[int]], scored: int, bits: int
) -> mx.array:
    """Of the last `scored` tokens of each window, as (tokens, vocabulary)."""
    engine = Engine(model, kv_bits=bits)
    of_windows: list[list[mx.array]] = [[] for _ in windows]
    for window, logits in zip(windows, of_windows, strict=True):
        engine.add(dictated(window, scored, logits))
    while engine.busy:
        engine.step()
    stacked = mx.stack([row for logits in of_windows for row in logits])
    return stacked - mx.logsumexp(stacked, axis=-1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--windows", type=int, default=4, help="how many (%(default)s)")
    parser.add_argument("--length", type=int, default=1024, help="tokens in each (%(default)s)")
    parser.add_argument("--scored", type=int, default=256, help="how many of those (%(default)s)")
    options = parser.parse_args()
    model, tokenizer = lazulite.load(options.model, dtype="float32")
    tokens, length = tokenizer.encode(options.text.read_text("utf-8")), options.length
    if len(tokens) < options.windows * length:
        parser.error(f"The text has only {len(tokens)} tokens.")
    windows = [tokens[n * length : (n + 1) * length] for n in range(options.windows)]
    targets = mx.array([[token] for window in windows for token in window[-options.scored :]])
    figures = {}
    for bits in (32, 16, 8):
        found = figures[bits] = log_probabilities(model, windows, options.scored, bits)
        exact = figures[32]
        perplexity = mx.exp(-mx.take_along_axis(found, targets, axis=-1).mean()).item()
        divergence = (mx.exp(exact) * (exact - found)).sum(axis=-1).mean().item()
        same = (found.argmax(axis=-1) == exact.argmax(axis=-1)).mean().item()
        print(
            f"{bits} bits: perplexity {perplexity:.3f}, KL {divergence:.1e}, same best {same:.1%}"
        )


if __name__ == "__main__":
    main()
