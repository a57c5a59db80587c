"""`lazulite generate`."""

from __future__ import annotations

import gc
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from lazulite.commands.flags import json_option, model_option
from lazulite.commands.help import Command
from lazulite.commands.prompting import (
    Request,
    Text,
    prompting_options,
    read_stdin,
)
from lazulite.commands.replies import logprobs_fields, print_reply
from lazulite.commands.reporting import note, peak_memory_mb, print_json

if TYPE_CHECKING:
    from lazulite.text import Piece, Tokenizer
    from lazulite.text.messages import Message


@click.command(
    cls=Command,
    epilog="""\b
Examples:
  lazulite generate --model HuggingFaceTB/SmolLM2-135M-Instruct --prompt "Why is the sky blue?"
  lazulite generate --model ./my-model --prompt - --temp 0.7 --seed 1 --json < question.txt
  lazulite generate --model ./my-model --prompts-file questions.txt --json > answers.json
""",
)
@model_option
@click.option("--prompt", "-p", type=Text(), help="What to ask, or to continue; - reads stdin.")
@click.option(
    "--prompts-file",
    type=click.Path(allow_dash=True, readable=False),
    metavar="FILE",
    help="Many prompts to answer together: a line of text or of JSON for each.",
)
@click.option(
    "--batch-size",
    type=click.IntRange(1, 1024),
    default=16,
    metavar="N",
    help="How many prompts of --prompts-file advance together.",
)
@prompting_options
@json_option
def generate(
    prompt: str | None, prompts_file: str | None, batch_size: int, as_json: bool, **flags: Any
) -> None:
    """Answer a prompt, or continue a text.

    The prompt goes through the model's chat template, if it has one. The text streams to stdout,
    and statistics go to stderr.
    """
    request = Request(**flags)
    if [prompt, request.messages, prompts_file].count(None) != 2:
        raise click.UsageError("Give either --prompt or --messages, or else --prompts-file.")
    if prompts_file is not None:
        if request.logprobs is not None and not as_json:
            raise click.UsageError("With --prompts-file, --logprobs needs --json.")
        return _answer_many(request, prompts_file, batch_size, as_json)
    if prompt == "-":
        # The last line's end comes from `echo` or the editor, and is not meant for the model.
        prompt = read_stdin().removesuffix("\n")
        if not prompt:
            raise ValueError("--prompt - reads the prompt from stdin, which is empty.")
    _answer_one(request, prompt, as_json)


@contextmanager
def _starting_up() -> Iterator[None]:
    """Modules and vocabularies are many objects and no garbage, so the collector passes them by."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        click.get_current_context().call_on_close(gc.unfreeze)
        gc.enable()


def _answer_one(request: Request, prompt: str | None, as_json: bool) -> None:
    with _starting_up():
        opening = request.opening_messages()

        from lazulite.text import stream_generate

        model, tokenizer = request.load()
        tokens = _tokens(request, tokenizer, opening, [] if prompt is None else prompt)
    stream = stream_generate(model, tokenizer, tokens, **request.options)
    if as_json:
        pieces = list(stream)
        figures = {
            "prompt_tps": round(pieces[-1].prompt_tps, 3),
            "generation_tps": round(pieces[-1].generation_tps, 3),
            "peak_memory_mb": round(peak_memory_mb(), 1),
        }
        return print_json(_fields(pieces, tokenizer) | figures)
    last = print_reply(stream, tokenizer)
    request.note_ending(last)
    note(
        f"Prompt: {last.prompt_tokens} tokens, {last.prompt_tps:.0f}/s. "
        f"Reply: {last.generation_tokens} tokens, {last.generation_tps:.1f}/s. "
        f"Peak memory: {peak_memory_mb():.0f} MB."
    )


def _answer_many(request: Request, path: str, batch_size: int, as_json: bool) -> None:
    from lazulite.text import read_prompts, stream_batch
    from lazulite.text.prompts import parse_prompts

    prompts = parse_prompts(read_stdin(), "stdin") if path == "-" else read_prompts(path)
    opening = request.opening_messages()
    for number, prompt in enumerate(prompts, 1):
        if isinstance(prompt, str):
            continue
        if request.ignore_chat_template:
            raise ValueError(
                f"Prompt {number} is a conversation. Leave out --ignore-chat-template."
            )
        if opening and prompt[0]["role"] == "system":
            raise ValueError(f"Prompt {number} has a system message. Leave out --system-prompt.")
    model, tokenizer = request.load()
    tokens = [_tokens(request, tokenizer, opening, prompt) for prompt in prompts]

    started = time.perf_counter()
    under_way: dict[int, list[Piece]] = {}
    finished: dict[int, dict[str, Any]] = {}
    printed = 0
    stream = stream_batch(model, tokenizer, tokens, batch_size=batch_size, **request.options)
    for index, piece in stream:
        under_way.setdefault(index, []).append(piece)
        if piece.finish_reason:
            finished[index] = _fields(under_way.pop(index), tokenizer)
        while not as_json and printed in finished:
            note(f"Reply {printed + 1} of {len(prompts)}:")
            print(finished[printed]["text"], flush=True)
            printed += 1

    results = [finished[index] for index in range(len(prompts))]
    count = sum(len(result["tokens"]) for result in results)
    rate, memory = count / (time.perf_counter() - started), peak_memory_mb()
    if as_json:
        figures = {"generation_tps": round(rate, 3), "peak_memory_mb": round(memory, 1)}
        return print_json({"results": results} | figures)
    if cut := sum(result["finish_reason"] == "length" for result in results):
        note(f"{cut} of {len(results)} stopped at --max-tokens or at the model's own limit.")
    note(f"Replies: {count} tokens, {rate:.1f}/s. Peak memory: {memory:.0f} MB.")


def _tokens(
    request: Request, tokenizer: Tokenizer, opening: list[Message], prompt: str | list[Message]
) -> list[int]:
    from lazulite.text.messages import variables_of

    if isinstance(prompt, str):
        templated = request.needs_template or tokenizer.chat_template is not None
        if request.ignore_chat_template or not templated:
            return tokenizer.encode_prompt(prompt)
        prompt = [{"role": "user", "content": prompt}]
    variables = variables_of(opening) | variables_of(prompt) | request.chat_template_config
    return tokenizer.apply_chat_template([*opening, *prompt], **variables)


def _fields(pieces: Sequence[Piece], tokenizer: Tokenizer) -> dict[str, Any]:
    scored = [logprobs_fields(piece.logprobs, tokenizer) for piece in pieces if piece.logprobs]
    return {
        "text": "".join(piece.text for piece in pieces),
        "tokens": [piece.token for piece in pieces],
        "prompt_tokens": pieces[-1].prompt_tokens,
        "finish_reason": pieces[-1].finish_reason,
        "accepted_tokens": pieces[-1].accepted_tokens,
    } | ({"logprobs": scored} if scored else {})
