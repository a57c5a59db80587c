"""Measure what 8-bit activations do to the perplexity of a 4-bit model.

    python benchmarks/activations.py MODEL TEXT_FILE

The mode applies only to products of a few rows, so the text goes through the cache in short pieces.
"""

import argparse
import math
from pathlib import Path

import lazulite
import lazulite.core as mx

WINDOW, PIECE = 512, 5


def perplexity(model, tokens: list[int]) -> float:
    losses = []
    for first in range(0, len(tokens) - 1, WINDOW):
        window, cache = mx.array(tokens[first : first + WINDOW]), model.make_cache()
        inputs, targets = window[:-1], window[1:]
        for start in range(0, len(inputs), PIECE):
            logits = model(inputs[None, start : start + PIECE], cache)[0]
            losses += mx.fast.cross_entropy(logits, targets[start : start + PIECE]).tolist()
    return math.exp(sum(losses) / len(losses))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a model that is quantized to 4 bits")
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--tokens", type=int, default=2048, help="how many to score (%(default)s)")
    options = parser.parse_args()
    model, tokenizer = lazulite.load(options.model)
    tokens = tokenizer.encode(options.text.read_text("utf-8"))[: options.tokens]
    figures = {}
    for bits in (16, 8):
        mx.set_quantized_activation_bits(bits)
        figures[bits] = perplexity(model, tokens)
        print(f"{bits} bits: {figures[bits]:.3f} ({figures[bits] / figures[16] - 1:+.2%})")


if __name__ == "__main__":
    main()
