"""`lazulite evaluate`."""

from typing import Any

import click

from lazulite.commands.shared import (
    compute_options,
    json_option,
    peak_memory_mb,
    print_json,
    use_hardware,
)
from lazulite.commands.train_llama import reading_options


@click.command(
    epilog="""\b
Examples:
  lazulite evaluate --model HuggingFaceTB/SmolLM2-135M-Instruct --data book.txt --max-tokens 4096
  lazulite evaluate --model ./my-model --adapter-path adapter --data test.jsonl --json
"""
)
@click.option(
    "--model", required=True, metavar="MODEL", help="A Hugging Face name, a folder or a file."
)
@click.option("--data", required=True, metavar="PATH", help="What to score the model on.")
@click.option("--adapter-path", metavar="DIR", help="A LoRA adapter to use with the model.")
@click.option(
    "--context",
    "--max-seq-length",
    "context",
    type=click.IntRange(2, 2**31 - 1),
    metavar="N",
    show_default="512 for text, 2048 for JSONL",
    help="The most tokens that the model reads at once.",
)
@click.option(
    "--max-tokens",
    type=click.IntRange(2, 2**63 - 1),
    metavar="N",
    show_default="all",
    help="Score only the start of a plain text.",
)
@reading_options
@compute_options
@json_option
def evaluate(
    model: str, data: str, threads: int | None, device: str, as_json: bool, **flags: Any
) -> None:
    """Measure how well a model predicts data.

    A language model gets its perplexity on a plain text, or on the answers in a JSONL file.
    """
    use_hardware(threads, device)

    from lazulite.train import evaluate_llama

    scores = evaluate_llama(model, data, **flags)
    if as_json:
        print_json({**scores, "peak_memory_mb": round(peak_memory_mb(), 1)})
    else:
        click.echo(
            f"Perplexity {scores['perplexity']:.4f} (loss {scores['loss']:.4f}) "
            f"on {scores['tokens']:,} tokens."
        )
