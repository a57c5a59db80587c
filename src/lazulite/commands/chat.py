"""`lazulite chat`."""

import sys
from typing import Any

import click

from lazulite.commands.flags import model_option
from lazulite.commands.help import Command
from lazulite.commands.prompting import Request, prompting_options
from lazulite.commands.reporting import describe, note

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
@click.option("--no-history", is_flag=True, help="Keep no file of what is typed at the prompt.")
def chat(no_history: bool, **flags: Any) -> None:
    """Talk with a model.

    Each line, or each paste, is a turn, and the model reads only what is new. When the context
    fills, it stops reading the oldest turns. /help lists the commands, and Ctrl-D leaves.
    """
    request = Request(**flags)
    if request.messages == "-":
        raise click.UsageError("The turns come from stdin, so --messages needs a file.")
    opening = request.opening_messages()

    from lazulite.commands.chat_input import piped_lines, turns, typed_lines
    from lazulite.commands.chat_session import FAREWELLS, Session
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
    session = Session(request, conversation, tokenizer)

    is_typed = sys.stdin is not None and sys.stdin.isatty()
    lines = piped_lines()
    if is_typed:
        note("/help lists the commands, and Ctrl-D leaves.")
        lines = typed_lines([*session.commands, FAREWELLS[0]], keeps_history=not no_history)
    for turn in turns(lines):
        if turn.strip() in FAREWELLS:
            return
        try:
            session.take(turn, is_typed=is_typed)
        except KeyboardInterrupt:
            if not is_typed:
                raise
            click.echo()
        except (ValueError, OSError) as error:
            if not is_typed or isinstance(error, BrokenPipeError):
                raise
            click.echo(f"Error: {describe(error)}", err=True)
