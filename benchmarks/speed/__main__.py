"""Measure the machine's limits, and race Lazulite against llama.cpp, PyTorch, JAX and NumPy.

    python benchmarks/speed                                      # the whole table
    python benchmarks/speed decode prompt --models 135M --types q4
    python benchmarks/speed --json results.json --chart chart.svg

The sides take turns, and each figure is a median. It needs the `benchmark` extra.
files.py, in this folder, races published GGUF files of a larger model.
"""

import argparse
import importlib
import json
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path

from measuring import CACHE, Settings, limit_threads

# A row's module is imported only if it is run, since each needs other peers.
ROWS = {
    **dict.fromkeys(("decode", "context", "prompt", "batch", "large"), "generation"),
    **dict.fromkeys(("crowded", "start"), "generation"),
    **dict.fromkeys(("mlp", "lora", "fine-tune"), "training"),
    **dict.fromkeys(("small-ops", "gradients"), "small_ops"),
}
PACKAGES = ("lazulite", "llama-cpp-python", "torch", "peft", "jax", "numpy")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "benchmarks/speed", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    sizes, types = ["135M", "360M"], ["q4", "q8", "bfloat16"]
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)} (all)")
    add("--models", nargs="+", choices=sizes, default=sizes, help="sizes of SmolLM2 (both)")
    add("--types", nargs="+", choices=types, default=types, help="of the weights (all)")
    add("--rounds", type=int, default=3, help="turns that each side takes (%(default)s)")
    add("--threads", type=int, default=2, help="for each side (%(default)s)")
    add("--activation-bits", type=int, choices=(8, 16), default=8, help="as in `generate` (8)")
    add("--cache", type=Path, default=CACHE, help="keeps converted models (%(default)s)")
    other = "race another build in place of the peers: its interpreter, and its source folder"
    add("--beside", nargs=2, metavar=("PYTHON", "CHECKOUT"), help=other)
    add("--details", action="store_true", help="list every side and every small op")
    add("--json", type=Path, metavar="FILE", help="write all the results")
    add("--chart", type=Path, metavar="FILE", help="draw the ratios, as .svg or .png")
    options = parser.parse_args()
    if unknown := set(options.rows) - ROWS.keys():
        parser.error(f"there is no row {min(unknown)!r}; choose from {', '.join(ROWS)}")
    if min(options.rounds, options.threads) < 1:
        parser.error("--rounds and --threads must be 1 or more")
    return options


def main() -> None:
    options = parse_options()
    limit_threads(options.threads)

    import beside
    import machine
    import report

    import lazulite.core as mx

    mx.set_num_threads(options.threads)
    mx.set_quantized_activation_bits(options.activation_bits)
    chosen = {"rounds": options.rounds, "activation bits": options.activation_bits}
    about = machine.describe(chosen, PACKAGES)
    print(report.caption(about), end="\n\n")

    cache = options.cache.expanduser()
    settings = Settings(options.models, options.types, options.rounds, options.threads, cache)
    rows = [(ROWS[name], name.replace("-", "_")) for name in options.rows or ROWS]
    peers = nullcontext()
    if options.beside:
        peers = beside.other_build(*options.beside, rows, settings, options.activation_bits)
    results = []
    print(report.HEADER, flush=True)
    with peers:
        for module, function in rows:
            mx.clear_cache()
            for result in getattr(importlib.import_module(module), function)(settings):
                results.append(beside.retitled(result) if options.beside else result)
                print(report.table_row(results[-1]), flush=True)
                if options.json:
                    record = {"about": about, "results": [asdict(result) for result in results]}
                    options.json.write_text(json.dumps(record, indent=1) + "\n")
    for result in results if options.details else ():
        print(f"\n{result.work}", *(f"{k}: {v}" for k, v in result.details.items()), sep="\n  ")
    if options.chart:
        report.draw_chart(results, options.chart)


if __name__ == "__main__":
    main()
