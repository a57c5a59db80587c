"""Race Lazulite against llama.cpp on models with experts or recurrent layers, in Q4_K_M.

    python benchmarks/speed/families.py                       # all the rows
    python benchmarks/speed/families.py granite-moe --rounds 5

Granite MoE has its published weights. The hybrids have the shapes of Qwen3.5-0.8B and LFM2-1.2B,
and seeded random weights. The sides take turns on the same file, and each figure is a median. It
needs the `benchmark` extra.
"""

import argparse

from files import add_race_options, start

# The goals for a prompt and for decoding, as ratios to llama.cpp, and the share of the read
# bandwidth that also meets the second.
GOALS = {
    "granite-moe": (3.3, 1.6, 0.85),
    "qwen3.5": (1.2, 1.2, None),
    "lfm2": (1.2, 1.2, None),
}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "models", nargs="*", metavar="MODEL", help=f"any of {', '.join(GOALS)} (all)"
    )
    add_race_options(parser)
    options = parser.parse_args()
    if unknown := set(options.models) - set(GOALS):
        parser.error(f"there is no model {min(unknown)!r}; choose from {', '.join(GOALS)}")
    return options


def main() -> None:
    options = parse_options()
    tables = start(options)
    for line in tables.families({name: GOALS[name] for name in options.models or GOALS}):
        print(line, flush=True)


if __name__ == "__main__":
    main()
