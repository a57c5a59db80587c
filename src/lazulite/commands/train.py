"""`lazulite train`."""

import click

from lazulite.commands.shared import debug_option
from lazulite.commands.train_llama import llama


@click.group(
    commands=[llama],
    epilog="""\b
Example:
  lazulite train llama --data plays.txt --out plays
""",
)
@debug_option
def train() -> None:
    """Train a model on your own data."""
