"""Race Lazulite against llama.cpp on GGUF files of SmolLM2-1.7B, the same file on both sides.

    python benchmarks/speed/files.py                                  # all the tables
    python benchmarks/speed/files.py presets --types Q4_K_M --rounds 5
    python benchmarks/speed/files.py perplexity --text wikitext-2-valid.txt

The sides take turns, and each figure is a median. It needs the `benchmark` extra.
"""

import argparse
from pathlib import Path

from measuring import CACHE, limit_threads

TABLES = ("presets", "types", "depth", "perplexity")
# The goals for a prompt and for decoding, as ratios to llama.cpp.
PRESETS = {
    "Q4_K_M": (1.9, 1.3),
    "Q4_0": (1.9, 1.2),
    "Q6_K": (1.35, 1.5),
    "Q3_K_M": (2.0, 1.7),
    "IQ4_XS": (1.6, 2.0),
}
OTHER_TYPES = dict.fromkeys(
    (
        *("Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q5_K", "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS"),
        *("IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "TQ1_0", "TQ2_0", "MXFP4"),
    ),
    (1.2, 1.1),
)
_PRESET_GOALS_WITH_AVX2 = (1.4, 1.2)
_DEPTH_GOALS = (1.3, 1.3)


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be 1 or more")
    return int(text)


def add_race_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--rounds", type=count, default=3, help="turns that each side takes (%(default)s)")
    add("--threads", type=count, default=2, help="for each side (%(default)s)")
    add("--prompt", type=count, default=512, help="tokens in a prompt (%(default)s)")
    add("--steps", type=count, default=32, help="tokens to decode (%(default)s)")
    add("--cache", type=Path, default=CACHE, help="keeps the models' files (%(default)s)")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    types = [*PRESETS, *OTHER_TYPES]
    manual = Path(__file__).parents[2] / "docs/architecture.md"
    add = parser.add_argument
    add("tables", nargs="*", metavar="TABLE", help=f"any of {', '.join(TABLES)} (all)")
    add("--types", nargs="+", choices=types, default=types, metavar="TYPE", help="of files (all)")
    add_race_options(parser)
    add("--depth", type=count, default=8192, help="tokens already in the cache (%(default)s)")
    add("--text", type=Path, default=manual, help="for perplexity (docs/architecture.md)")
    add("--scored", type=count, default=2048, help="tokens of that text (%(default)s)")
    options = parser.parse_args()
    if unknown := set(options.tables) - set(TABLES):
        parser.error(f"there is no table {min(unknown)!r}; choose from {', '.join(TABLES)}")
    if not options.text.is_file():
        parser.error(f"there is no file {options.text}")
    return options


def start(options: argparse.Namespace):
    """Print what the tables are measured on, and return them. The threads are limited first."""
    limit_threads(options.threads)

    import file_tables
    import machine
    import report
    from file_race import Sizes

    import lazulite.core as mx

    mx.set_num_threads(options.threads)
    about = machine.describe({"rounds": options.rounds}, ("lazulite", "llama-cpp-python"))
    print(report.caption(about), flush=True)
    sizes = Sizes(options.rounds, options.threads, options.prompt, options.steps)
    return file_tables.Tables(sizes, options.cache.expanduser())


def main() -> None:
    options = parse_options()
    tables = start(options)

    import lazulite.core as mx

    presets = {name: goals for name, goals in PRESETS.items() if name in options.types}
    others = {name: goals for name, goals in OTHER_TYPES.items() if name in options.types}
    if mx.instruction_set() == "avx2":
        presets = dict.fromkeys(presets, _PRESET_GOALS_WITH_AVX2)
    lines = {
        "presets": presets and tables.presets(presets),
        "types": others and tables.other_types(others),
        "depth": tables.depth(options.depth, _DEPTH_GOALS),
        "perplexity": presets and tables.perplexity(presets, options.text, options.scored),
    }
    for table in options.tables or TABLES:
        for line in lines[table]:
            print(line, flush=True)


if __name__ == "__main__":
    main()
