"""`lazulite generate`."""

from typing import Any

import click

from lazulite.commands.prompting import (
    Request,
    Text,
    model_option,
    print_reply,
    prompting_options,
    read_stdin,
)
from lazulite.commands.shared import json_option, note, peak_memory_mb, print_json


@click.command(
    epilog="""\b
Examples:
  lazulite generate --model HuggingFaceTB/SmolLM2-135M-Instruct --prompt "Why is the sky blue?"
  lazulite generate --model ./my-model --prompt - --temp 0.7 --seed 1 --json < question.txt
"""
)
@model_option
@click.option("--prompt", "-p", type=Text(), help="What to ask, or to continue; - reads stdin.")
@prompting_options
@json_option
def generate(prompt: str | None, as_json: bool, **flags: Any) -> None:
    """Answer a prompt, or continue a text.

    The prompt goes through the model's chat template, if it has one. The text streams to stdout,
    and statistics go to stderr.
    """
    request = Request(**flags)
    if (prompt is None) == (request.messages is None):
        raise click.UsageError("Give either --prompt or --messages.")
    if prompt == "-":
        # The last line's end comes from `echo` or the editor, and is not meant for the model.
        prompt = read_stdin().removesuffix("\n")
        if not prompt:
            raise ValueError("--prompt - reads the prompt from stdin, which is empty.")
    messages = request.opening_messages()
    if prompt is not None:
        messages.append({"role": "user", "content": prompt})

    from lazulite.text import stream_generate

    model, tokenizer = request.load()
    templated = request.needs_template or tokenizer.chat_template is not None
    if prompt is not None and (request.ignore_chat_template or not templated):
        tokens = tokenizer.encode(prompt)
    else:
        tokens = tokenizer.apply_chat_template(messages, **request.chat_template_config)
    stream = stream_generate(model, tokenizer, tokens, **request.options)

    if as_json:
        pieces = list(stream)
        last = pieces[-1]
        print_json(
            {
                "text": "".join(piece.text for piece in pieces),
                "tokens": [piece.token for piece in pieces],
                "prompt_tokens": last.prompt_tokens,
                "prompt_tps": round(last.prompt_tps, 3),
                "generation_tps": round(last.generation_tps, 3),
                "finish_reason": last.finish_reason,
                "peak_memory_mb": round(peak_memory_mb(), 1),
            }
        )
        return
    last = print_reply(stream)
    request.note_ending(last)
    note(
        f"Prompt: {last.prompt_tokens} tokens, {last.prompt_tps:.0f}/s. "
        f"Reply: {last.generation_tokens} tokens, {last.generation_tps:.1f}/s. "
        f"Peak memory: {peak_memory_mb():.0f} MB."
    )
