"""`lazulite chat`."""

import codecs
import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import click

from lazulite.commands.flags import model_option
from lazulite.commands.help import Command
from lazulite.commands.prompting import (
    Request,
    print_reply,
    prompting_options,
)
from lazulite.commands.reporting import describe, note

_HELP = (
    "/reset starts afresh, and /exit or Ctrl-D leaves. Ctrl-C stops a reply. "
    "End a line with \\ to go on in the next."
)
# Under --ignore-chat-template the model continues one running text, a turn to a paragraph.
_PLAIN_TEMPLATE = (
    "{{ bos_token if bos else '' }}{% for m in messages %}{{ m.content }}"
    "{{ '\\n' if m.role == 'assistant' else '' }}{% endfor %}"
)


@click.command(
    cls=Command,
    epilog="""\b
Example:
  lazulite chat --model HuggingFaceTB/SmolLM2-360M-Instruct --system-prompt "Answer briefly."
""",
)
@model_option
@prompting_options
def chat(**flags: Any) -> None:
    """Talk with a model.

    Each line is a turn, and the model reads only what is new. /reset starts afresh, and /exit or
    Ctrl-D leaves.
    """
    request = Request(**flags)
    if request.messages == "-":
        raise click.UsageError("The turns come from stdin, so --messages needs a file.")
    opening = request.opening_messages()

    from lazulite.text import Chat

    model, tokenizer = request.load()
    variables = request.chat_template_config
    if request.ignore_chat_template:
        tokenizer.chat_template = _PLAIN_TEMPLATE
        variables = {"bos": bool(tokenizer.encode_prompt(""))}
    elif tokenizer.chat_template is None:
        raise ValueError(
            f"{request.model} has no chat template. Choose an instruction-tuned model, "
            "or add --ignore-chat-template to have this one continue your text."
        )
    conversation = Chat(model, tokenizer, opening, template_variables=variables, **request.options)

    interactive = sys.stdin is not None and sys.stdin.isatty()
    if interactive:
        note(_HELP)
    for turn in _turns(_typed_lines() if interactive else _piped_lines()):
        command = turn.strip()
        if command in ("/exit", "/quit"):
            return
        if command == "/reset":
            conversation.messages = list(opening)
        elif command == "/help":
            note(_HELP)
        elif command:
            try:
                request.note_ending(print_reply(conversation.stream(turn), tokenizer))
            except KeyboardInterrupt:
                if not interactive:
                    raise
                click.echo()
            except ValueError as error:
                if not interactive:
                    raise
                click.echo(f"Error: {describe(error)} /reset starts afresh.", err=True)


def _turns(lines: Iterator[str]) -> Iterator[str]:
    begun = ""
    for line in lines:
        if line.endswith("\\"):
            begun += line[:-1] + "\n"
        else:
            yield begun + line
            begun = ""
    if begun:
        yield begun.removesuffix("\n")


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (gives `input` editing and history)
    while True:
        try:
            if sys.stdout.isatty():
                yield input("> ")
            else:
                click.echo("> ", nl=False, err=True)
                yield input()
        except EOFError:
            click.echo(err=True)
            return


def _piped_lines() -> Iterator[str]:
    from lazulite.files.text import decode_text

    # A program at the other end may wait for each reply, so lines are taken as they come.
    for line in sys.stdin.buffer if sys.stdin is not None else ():
        if b"\0" in line or line.startswith(codecs.BOM_UTF16_LE):
            # In UTF-16 a newline byte does not end a line.
            line += sys.stdin.buffer.read()
        yield from decode_text(line, "stdin").removesuffix("\n").split("\n")
