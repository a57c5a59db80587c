"""`lazulite predict`."""

from typing import Any

import click

from lazulite.commands.flags import compute_options, json_option, use_hardware
from lazulite.commands.help import Command
from lazulite.commands.reporting import note, print_json
from lazulite.commands.train_tables import columns_option, notation_options


@click.command(
    cls=Command,
    epilog="""\b
Example:
  lazulite predict --model prices --data new-houses.csv --out estimates.csv
""",
)
@click.option(
    "--model", required=True, metavar="DIR", help="From `train regression` or `train mlp`."
)
@click.option(
    "--data", required=True, metavar="PATH", help="Rows of the kind that the model was trained on."
)
@click.option("--out", metavar="FILE", show_default="stdout", help="The CSV file to write.")
@columns_option("--id", "ids", "More columns to copy into the output.")
@notation_options
@compute_options
@json_option
def predict(threads: int | None, device: str, as_json: bool, **flags: Any) -> None:
    """Predict a number or a class for each row of a table.

    The output has a row for each, with its id columns and the probability of each class.
    """
    from lazulite.train import tables
    from lazulite.train.tables.table import counted

    use_hardware(threads, device)
    if flags["out"] == "-":
        flags["out"] = None
    result = tables.predict(**flags)
    if flags["out"] is not None:
        note(f"Wrote {counted(len(result.predictions), 'row')} to {flags['out']}.")
    if as_json:
        print_json({name: value for name, value in vars(result).items() if value is not None})
    elif flags["out"] is None:
        # As bytes, so that no locale changes an id.
        click.echo(result.to_csv().encode(), nl=False)
