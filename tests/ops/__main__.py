"""Prints the accuracy matrix: `python tests/ops`. It needs PyTorch."""

import re
import sys
from pathlib import Path

import click

sys.path.insert(0, str(Path(__file__).parents[1]))

from ops import report
from ops.measuring import measure
from ops.table import MATRIX, NOT_APPLICABLE


@click.command()
@click.argument("pattern", default="")
@click.option("--spellings", is_flag=True, help="List what to write for each check; run nothing.")
def main(pattern, spellings):
    """Check the operators against PyTorch. PATTERN picks them by family, name or check."""

    def is_wanted(*names):
        return any(re.search(pattern, name) for name in names)

    chosen = {
        family: picked
        for family, rows in MATRIX.items()
        if (picked := [row for row in rows if is_wanted(family, row.name, *row.checks)])
    }
    reasons = {check: why for check, why in NOT_APPLICABLE.items() if is_wanted(check)}
    if not chosen and not (spellings and reasons):
        raise click.UsageError(f"No operator matches {pattern!r}.")
    if spellings:
        click.echo(report.spellings([row for rows in chosen.values() for row in rows], reasons))
        return
    measured = {family: {row: measure(row) for row in rows} for family, rows in chosen.items()}
    click.echo(report.matrix(measured))
    sys.exit(any(m.failures.errors for family in measured.values() for m in family.values()))


main()
