"""`lazulite train regression` and `lazulite train mlp`."""

from collections.abc import Mapping
from typing import Any

import click

from lazulite.commands.flags import COUNT, FRACTION, POSITIVE, Decorator, Number, options
from lazulite.commands.help import Command
from lazulite.commands.training import (
    TRAINING_SECTIONS,
    report_training,
    start_training,
    training_options,
)

_DATA = "A CSV file, an npz file, or a folder of IDX files."
_MOST_COEFFICIENTS = 200


def _class_weights(ctx: click.Context, param: click.Parameter, text: str | None) -> Any:
    if text is None or text.strip().lower() == "balanced":
        return text and "balanced"
    pairs = [pair.rpartition("=") for pair in text.split(",")]
    if not all(label for label, _, _ in pairs):
        raise click.BadParameter(f"{text!r} is neither balanced, nor of the form yes=5,no=1.")
    return {label: POSITIVE(weight, param, ctx) for label, _, weight in pairs}


def _widths(ctx: click.Context, param: click.Parameter, text: str) -> list[int]:
    return [COUNT(width, param, ctx) for width in text.replace(",", " ").split()]


def columns_option(flag: str, name: str, meaning: str) -> Decorator:
    """A flag that names columns, with commas between them or by being repeated."""
    return click.option(flag, name, multiple=True, metavar="COLUMNS", help=meaning)


notation_options = options(
    click.option(
        "--decimal",
        type=click.Choice([".", ","]),
        show_default="as the table shows",
        help="A table's decimal mark.",
    ),
    click.option(
        "--date-order",
        type=click.Choice(["dmy", "mdy", "ymd"], case_sensitive=False),
        show_default="as the table shows",
        help="How to read a table's 01/02/2024.",
    ),
)
_data_options = options(
    click.option(
        "--target",
        metavar="COLUMN",
        show_default="one named target, label, class or y",
        help="The column to predict.",
    ),
    click.option(
        "--task",
        type=click.Choice(["classification", "regression"]),
        show_default="as the target looks",
        help="Whether the target is a class or a number.",
    ),
    columns_option("--id", "ids", "Columns to leave out of the model, and keep in predictions."),
    columns_option("--ignore", "ignore", "Columns to leave out."),
    columns_option("--categorical", "categorical", "Columns whose values are only labels."),
    notation_options,
    click.option(
        "--class-weights",
        "--class-weight",
        "class_weights",
        metavar="WEIGHTS",
        callback=_class_weights,
        show_default="1 each",
        help="What a row of each class counts for: balanced, or as in yes=5,no=1.",
    ),
)


@click.command(
    cls=Command,
    sections={"--data": "Data and model"} | TRAINING_SECTIONS,
    epilog="""\b
Examples:
  lazulite train regression --data houses.csv --target price --out prices
  lazulite train regression --data patients.csv --target ill --l2 0.001 --out risk
  lazulite train regression --out synthetic
""",
)
@click.option("--data", metavar="PATH", show_default="a synthetic problem", help=_DATA)
@_data_options
@click.option(
    "--l2",
    type=Number(min=0),
    metavar="N",
    show_default="0 for a number, 1 / (2 * rows) for classes",
    help="Add this times the squared weights of the scaled columns to the mean loss.",
)
@training_options(
    steps="until solved; 2000 with an --optimizer",
    epochs="as many as --steps take",
    batch_size="all rows",
    optimizer="an exact solver; adam with --batch-size",
    learning_rate="1; 0.05 with an --optimizer",
    schedule="constant; cosine with an --optimizer",
    eval_every="2; a tenth of the run with an --optimizer",
    log_every="1",
    keep_best="keep-last",
)
def regression(**flags: Any) -> None:
    """Fit linear regression, or logistic for classes.

    The coefficients are printed in the columns' own units.
    """
    as_json = start_training(flags)
    from lazulite.train.tables import train_regression

    summary = train_regression(**flags)
    details = [_confusion(summary), _coefficients(summary)]
    if (distance := summary.get("distance_to_true_weights")) is not None:
        details.append(f"\nDistance to the true weights: {distance:.3g}")
    report_training(summary, flags["out"], as_json, "\n".join(filter(None, details)))


@click.command(
    cls=Command,
    sections={"--data": "Data and model"} | TRAINING_SECTIONS,
    epilog="""\b
Examples:
  lazulite train mlp --data penguins.csv --target species --out penguins
  lazulite train mlp --data /usr/share/datasets/fashion-mnist --out fashion --plot curves.png
""",
)
@click.option("--data", required=True, metavar="PATH", help=_DATA)
@_data_options
@click.option(
    "--hidden-dims",
    "--hidden",
    "hidden_dims",
    default="256,128",
    metavar="N,N",
    callback=_widths,
    help="The width of each hidden layer.",
)
@click.option(
    "--dropout", type=FRACTION, default=0.1, metavar="N", help="The share of units to drop."
)
@training_options(
    steps="10 epochs, and at least 1000",
    epochs="as many as --steps take",
    batch_size="128; 32 for under 2000 rows",
    learning_rate="0.002",
    eval_every="an epoch, and at least 50",
)
def mlp(**flags: Any) -> None:
    """Train a multilayer perceptron on a table or on images."""
    as_json = start_training(flags)
    from lazulite.train.tables import train_mlp

    summary = train_mlp(**flags)
    report_training(summary, flags["out"], as_json, _confusion(summary))


def _confusion(summary: Mapping[str, Any]) -> str:
    from lazulite.train.tables.scores import describe_confusion

    scores = {name[4:]: value for name, value in summary.items() if name.startswith("val_")}
    matrix = describe_confusion(scores)
    return matrix and f"\n{matrix}"


def _coefficients(summary: Mapping[str, Any]) -> str:
    from lazulite.train.tables.scores import aligned

    intercepts, slopes = summary["intercept"], summary["coefficients"]
    if not isinstance(intercepts, dict):
        title = f"log-odds of {summary['classes'][1]}" if "classes" in summary else "coefficient"
        intercepts, slopes = {title: intercepts}, {title: slopes}
    names = list(next(iter(slopes.values())))
    if len(names) > _MOST_COEFFICIENTS:
        return f"\n--json lists the coefficients of the {len(names):,} features."
    rows = [["", *intercepts], ["(intercept)", *(f"{value:.6g}" for value in intercepts.values())]]
    rows += [[name, *(f"{each[name]:.6g}" for each in slopes.values())] for name in names]
    return f"\n{aligned(rows)}"
