"""What a batch costs in memory, and whether its replies are those that each prompt gives alone.

python benchmarks/batching.py MODEL [--quantize q4] [--activation-bits 8]
"""

import argparse
import random

import lazulite
import lazulite.core as mx

LONG, SHORT, NEW = 2000, 20, 32
TOPICS = [
    *("tides", "glass", "chess", "bread", "comets", "bees"),
    *("maps", "rust", "violins", "glaciers", "ink", "sleep"),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--quantize", choices=("q4", "q8"))
    parser.add_argument("--activation-bits", type=int, choices=(8, 16), default=8)
    options = parser.parse_args()
    mx.set_quantized_activation_bits(options.activation_bits)
    model, tokenizer = loaded = lazulite.load(options.model, quantize=options.quantize)

    chats = [[{"role": "user", "content": f"Write a paragraph on {topic}."}] for topic in TOPICS]
    together = lazulite.batch_generate(*loaded, chats, max_tokens=100, temp=0)
    alone = [lazulite.generate(*loaded, chat, max_tokens=100, temp=0) for chat in chats]
    differing = sum(a != b for a, b in zip(together, alone, strict=True))
    print(f"{differing} of {len(chats)} greedy replies differ between a batch and a lone run.")

    words = range(100, model.config.vocab_size)
    prompts = [random.Random(n).choices(words, k=SHORT if n else LONG) for n in range(32)]
    for name, batch in ((f"One prompt of {LONG}", prompts[:1]), (f"With 31 of {SHORT}", prompts)):
        weights = mx.get_active_memory()
        mx.reset_peak_memory()
        settings = {"batch_size": len(batch), "max_tokens": NEW, "ignore_eos": True}
        lazulite.batch_generate(model, tokenizer, batch, **settings)
        print(
            f"{name}: at most {(mx.get_peak_memory() - weights) / 1e6:.0f} MB beside the weights."
        )


if __name__ == "__main__":
    main()
