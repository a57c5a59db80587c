"""Measure what 8-bit activations do to the perplexity of a 4-bit model.

python benchmarks/activations.py MODEL TEXT_FILE
"""

import argparse
from pathlib import Path

import lazulite
import lazulite.core as mx
from lazulite.train.language.scoring import perplexity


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
        figures[bits] = perplexity(model, tokens).perplexity
        print(f"{bits} bits: {figures[bits]:.3f} ({figures[bits] / figures[16] - 1:+.2%})")


if __name__ == "__main__":
    main()
