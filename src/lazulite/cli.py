"""The command line. Each command is in `lazulite.commands`, and imports the library as it runs."""

import sys
import traceback
from typing import Any

import click

from lazulite import __version__
from lazulite.commands.chat import chat
from lazulite.commands.convert import convert
from lazulite.commands.doctor import doctor
from lazulite.commands.downloads import list_downloads, pull, remove
from lazulite.commands.embed import embed, rerank
from lazulite.commands.evaluate import evaluate
from lazulite.commands.flags import debug_option
from lazulite.commands.generate import generate
from lazulite.commands.help import Group
from lazulite.commands.inspect import inspect
from lazulite.commands.predict import predict
from lazulite.commands.reporting import describe, start_reporting
from lazulite.commands.serve import serve
from lazulite.commands.streams import discard_stderr_if_broken, guarded_stdout, inert
from lazulite.commands.train import train


class _Lazulite(Group):
    """Turns whatever ends a command early into a short message and an exit code."""

    def main(self, *arguments: Any, **options: Any) -> Any:
        with guarded_stdout():
            try:
                return super().main(*arguments, **options)
            except OSError as error:  # --help and --version print before any command runs.
                click.ClickException(describe(error)).show()
                sys.exit(1)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            result = super().invoke(ctx)
            click.echo(nl=False)  # It flushes, and a failure to do so is the command's.
            return result
        except click.UsageError as error:
            if (message := inert(error.format_message())) != error.format_message():
                raise click.UsageError(message, error.ctx) from None
            raise
        except (click.ClickException, click.exceptions.Exit):
            raise
        except BrokenPipeError:
            # The reader has all that it wanted.
            discard_stderr_if_broken()
            ctx.exit(0)
        except KeyboardInterrupt:
            click.echo(err=True)
            ctx.exit(130)
        except Exception as error:
            if ctx.meta.get("debug"):
                click.echo(inert(traceback.format_exc()), err=True, nl=False)
            raise click.ClickException(describe(error)) from error


@click.group(
    "lazulite",
    cls=_Lazulite,
    commands=[
        generate,
        chat,
        serve,
        embed,
        rerank,
        convert,
        inspect,
        train,
        evaluate,
        predict,
        pull,
        list_downloads,
        remove,
        doctor,
    ],
    guesses={
        "download": "lazulite pull MODEL",
        "server": "lazulite serve --model MODEL",
        "ls": "lazulite list",
        "rm": "lazulite remove MODEL",
        "quantize": "lazulite convert MODEL DEST --quantize q4",
        "export": "lazulite convert MODEL NAME.gguf",
        "fuse": "lazulite convert MODEL DEST --adapter-path ADAPTER",
        **dict.fromkeys(
            ["lora", "finetune", "fine-tune"],
            "lazulite train llama --model MODEL --lora --data FILE --out ADAPTER",
        ),
    },
    context_settings={
        "help_option_names": ["-h", "--help"],
        "show_default": True,
        "max_content_width": 100,
    },
    epilog="""\b
Example:
  lazulite generate --model HuggingFaceTB/SmolLM2-135M-Instruct --prompt "Why is the sky blue?"
""",
)
@click.version_option(__version__, message="%(prog)s %(version)s", prog_name="lazulite")
@debug_option
@click.pass_context
def main(ctx: click.Context) -> None:
    """Run and train language models on a fast, lazy array core."""
    start_reporting(ctx)
