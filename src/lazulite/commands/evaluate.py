"""`lazulite evaluate`."""

from collections.abc import Iterable
from typing import Any

import click

from lazulite.commands.flags import (
    compute_options,
    json_option,
    max_damage_option,
    model_option,
    use_hardware,
)
from lazulite.commands.help import Command
from lazulite.commands.reporting import peak_memory_mb, print_json
from lazulite.commands.train_llama import reading_options
from lazulite.commands.train_tables import notation_options


@click.command(
    cls=Command,
    epilog="""\b
Examples:
  lazulite evaluate --model HuggingFaceTB/SmolLM2-135M-Instruct --data book.txt --max-tokens 4096
  lazulite evaluate --model ./my-model --adapter-path adapter --data test.jsonl --json
  lazulite evaluate --model small.gguf --reference ./my-model --data book.txt
  lazulite evaluate --model prices --data sold.csv
""",
)
@model_option
@click.option("--data", required=True, metavar="PATH", help="What to score the model on.")
@click.option("--adapter-path", metavar="PATH", help="A LoRA adapter to use with the model.")
@click.option(
    "--reference",
    metavar="MODEL",
    help="Also measure KL divergence and top-1 agreement against this model.",
)
@click.option("--reference-adapter-path", metavar="PATH", help="A LoRA adapter for the reference.")
@click.option(
    "--context",
    "--max-seq-length",
    "context",
    type=click.IntRange(2, 2**31 - 1),
    metavar="N",
    show_default="the longest row; for text 512",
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
@max_damage_option("Past it, the weights get more bits.")
@click.option(
    "--target", metavar="COLUMN", show_default="as in training", help="A table's true values."
)
@notation_options
@compute_options
@json_option
def evaluate(
    model: str, data: str, threads: int | None, device: str, as_json: bool, **flags: Any
) -> None:
    """Measure how well a model predicts data.

    A language model gets its perplexity on a plain text, or on the answers in a JSONL file. A
    regression or an MLP gets its errors, or its log-loss, accuracy, F1, AUC and confusion matrix.
    """
    use_hardware(threads, device)

    from lazulite.train import evaluate_llama, evaluate_table
    from lazulite.train.tables.predictor import is_table_model

    table_flags = {name: flags.pop(name) for name in ("target", "decimal", "date_order")}
    if is_table_model(model):
        _refuse([*flags, "activation_bits"], f"is for language models, and {model} predicts rows")
        scores = evaluate_table(model, data, **table_flags)
        text = _table_scores(scores)
    else:
        _refuse(table_flags, f"is for a regression or an MLP, and {model} holds neither")
        scores = evaluate_llama(model, data, **flags)
        text = (
            f"Perplexity {scores['perplexity']:.4f} (loss {scores['loss']:.4f}) "
            f"on {scores['tokens']:,} tokens."
        )
        if "kl_divergence" in scores:
            text += (
                f"\nKL divergence {scores['kl_divergence']:.5f} and top-1 agreement "
                f"{scores['top1_agreement']:.2%} with the reference, whose perplexity is "
                f"{scores['reference_perplexity']:.4f}."
            )
    if as_json:
        print_json({**scores, "peak_memory_mb": round(peak_memory_mb(), 1)})
    else:
        click.echo(text)


def _refuse(flags: Iterable[str], reason: str) -> None:
    ctx = click.get_current_context()
    for name in flags:
        if ctx.get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE:
            raise click.UsageError(f"--{name.replace('_', '-')} {reason}.")


def _table_scores(scores: dict[str, Any]) -> str:
    from lazulite.train.tables.scores import aligned, describe_confusion

    figures = [[name, f"{value:.6g}"] for name, value in scores.items() if isinstance(value, float)]
    parts = aligned([["rows", f"{scores['rows']:,}"], *figures]), describe_confusion(scores)
    return "\n\n".join(filter(None, parts))
