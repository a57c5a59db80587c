"""`lazulite serve`"""

import os
import re
from typing import Any

import click

from lazulite.commands.flags import (
    COUNT,
    Number,
    activation_bits_option,
    compute_options,
    dtype_option,
    kv_bits_option,
    max_damage_option,
    model_code_option,
    quantize_option,
    setting,
    speculation_options,
    tokenizer_option,
    use_hardware,
)
from lazulite.commands.help import Command

_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", re.IGNORECASE)


def _size(_: click.Context, __: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    if not (match := _SIZE.fullmatch(text.strip())):
        raise click.BadParameter(f"{text!r} is no size. Write it as 4GB, 512MiB or in bytes.")
    power = " kmgt".index((match[2] or " ").lower())
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def _named(_: click.Context, option: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    """Sources by name. A model that is given no name has its source for one."""
    sources: dict[str, str] = {}
    for text in given:
        name, sign, source = text.partition("=")
        if option.name == "models" and (not sign or os.path.exists(text)):
            name = source = text
        if not name or not source:
            raise click.BadParameter(f"{text!r} must be written as {option.metavar}.")
        if name in sources:
            raise click.BadParameter(f"{name} is given twice.")
        sources[name] = source
    return sources


@click.command(
    cls=Command,
    sections={
        "--model": "Models",
        "--host": "Access",
        "--parallel": "Limits",
        "--speculate": "Computing",
    },
    epilog="""\b
Example:
  lazulite serve --model HuggingFaceTB/SmolLM2-360M-Instruct
""",
)
@click.option(
    "--model",
    "models",
    required=True,
    multiple=True,
    metavar="[NAME=]MODEL",
    callback=_named,
    help="A Hugging Face name, a folder or a file, to generate, embed or rerank. May be repeated.",
)
@click.option(
    "--adapter",
    "adapters",
    multiple=True,
    metavar="NAME=PATH",
    callback=_named,
    help="A LoRA adapter, which a request names as its model. May be repeated.",
)
@model_code_option
@tokenizer_option
@dtype_option("The type of the weights and activations.")
@quantize_option("Quantize the weights as they load.")
@max_damage_option("Past it, the weights get more bits.")
@click.option("--host", default="127.0.0.1", help="The address to listen on.")
@click.option(
    "--port", type=click.IntRange(0, 65535), metavar="N", default=8080, help="0 takes a free one."
)
@click.option(
    "--api-key",
    envvar="LAZULITE_API_KEY",
    metavar="KEY",
    show_default="LAZULITE_API_KEY",
    help="What requests must carry. Any address but a loopback one needs it.",
)
@click.option(
    "--allow-origin",
    "allow_origins",
    multiple=True,
    metavar="ORIGIN",
    help="A web origin whose pages may call the server. May be repeated.",
)
@click.option(
    "--allow-host",
    "allow_hosts",
    multiple=True,
    metavar="NAME",
    help="A further name under which the server may be reached. May be repeated.",
)
@setting("--parallel", COUNT, "16", "The most replies that each model generates at once.")
@setting("--max-queue", click.IntRange(min=0), "256", "The most replies that wait beyond those.")
@click.option(
    "--max-memory",
    metavar="SIZE",
    callback=_size,
    show_default="half of what the weights leave",
    help="Memory for the KV caches, such as 4GB. Replies wait for it.",
)
@setting("--drain-seconds", Number(0, 86400), "60", "How long replies may go on after SIGTERM.")
@speculation_options
@activation_bits_option
@kv_bits_option
@compute_options
def serve(models: dict[str, str], threads: int | None, device: str, **flags: Any) -> None:
    """Serve models over HTTP, in OpenAI's and Anthropic's protocols.

    The chat page is at /. SIGTERM lets the replies that are under way finish.
    """
    import lazulite.serve

    use_hardware(threads, device)
    lazulite.serve.serve(models, **{name: v for name, v in flags.items() if v is not None})
