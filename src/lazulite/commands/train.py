"""`lazulite train`."""

import click

from lazulite.commands.shared import debug_option


@click.group(
    commands=[],
    epilog="""\b
Example:
  lazulite train llama --data plays.txt --out plays
""",
)
@debug_option
def train() -> None:
    """Train a model on your own data."""
