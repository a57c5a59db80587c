"""`lazulite train`."""

import click

from lazulite.commands.flags import debug_option
from lazulite.commands.help import Group
from lazulite.commands.train_llama import llama
from lazulite.commands.train_tables import mlp, regression


@click.group(
    cls=Group,
    context_settings={"ignore_unknown_options": True},
    commands=[regression, mlp, llama],
    aliases={"lm": "llama"},
    epilog="""\b
Examples:
  lazulite train regression --data houses.csv --target price --out prices
  lazulite train llama --data plays.txt --out plays
  lazulite train lm --model ./my-model --lora --data answers.jsonl --out adapter
""",
)
@debug_option
def train() -> None:
    """Train a model on your own data.

    `llama` trains a language model of any family, and is also called `lm`.
    """
