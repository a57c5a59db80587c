"""What `generate` and `chat` have in common."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import click

from lazulite.commands.flags import (
    POSITIVE,
    SEED,
    Decorator,
    Number,
    activation_bits_option,
    compute_options,
    dtype_option,
    kv_bits_option,
    max_damage_option,
    model_code_option,
    options,
    quantize_option,
    setting,
    speculation_options,
    tokenizer_option,
    use_hardware,
)
from lazulite.commands.progress import progress_bar
from lazulite.commands.reporting import note

if TYPE_CHECKING:
    from lazulite.models import LanguageModel
    from lazulite.text import Piece, Tokenizer
    from lazulite.text.generation import Options
    from lazulite.text.messages import Message

_USUAL_MAX_TOKENS = 512


class Text(click.types.StringParamType):
    """An argument that may hold bytes in another encoding than the locale's."""

    name = "text"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            value.encode()
        except UnicodeEncodeError:
            from lazulite.files.text import decode_text

            return decode_text(os.fsencode(value), param.opts[0] if param else "An argument")
        return value


def _json_object(_: click.Context, __: click.Parameter, text: str | None) -> dict[str, Any]:
    if text is None:
        return {}
    from lazulite.files.text import parse_object

    try:
        variables = parse_object(text, "It")
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    if "messages" in variables:
        raise click.BadParameter("It cannot set messages. Use --messages.")
    return variables


def _token_limit(context: click.Context, _: click.Parameter, limit: int) -> int | None:
    if context.get_parameter_source("max_tokens") is click.core.ParameterSource.DEFAULT:
        return None
    if limit < 1 and limit != -1:
        raise click.BadParameter(f"{limit} is neither 1 or more, nor -1 for no limit.")
    return limit


def _stop_strings(_: click.Context, __: click.Parameter, stops: tuple[str, ...]) -> tuple[str, ...]:
    if not all(stops):
        raise click.BadParameter("A stop string cannot be empty.")
    return stops


def _file_or_text(
    *marks: str,
) -> Callable[[click.Context, click.Parameter, str | None], str | None]:
    """Reads a file, unless there is none of that name and it has a mark of the text itself."""

    def read(_: click.Context, __: click.Parameter, given: str | None) -> str | None:
        if given is None or (any(mark in given for mark in marks) and not os.path.exists(given)):
            return given
        from lazulite.files.text import read_text

        return read_text(Path(given).expanduser())

    return read


def _logit_bias(_: click.Context, __: click.Parameter, pairs: tuple[str, ...]) -> dict[int, float]:
    biases = {}
    for pair in pairs:
        token, _equals, bias = pair.partition("=")
        try:
            biases[int(token)] = float(bias)
        except ValueError:
            raise click.BadParameter(f"{pair!r} is not like 198=-5.") from None
    return biases


def _sampling_option(
    flag: str, kind: click.ParamType[Any], neutral: int, meaning: str
) -> Decorator:
    return setting(flag, kind, f"the model's, or {neutral}", meaning)


prompting_options = options(
    click.option(
        "--messages",
        type=click.Path(allow_dash=True, readable=False),
        metavar="FILE",
        help='A conversation to go on from, as JSON: [{"role": "user", "content": "Hi"}].',
    ),
    click.option("--system-prompt", type=Text(), help="Instructions that open the conversation."),
    click.option(
        "--chat-template-config",
        metavar="JSON",
        callback=_json_object,
        help="Variables for the chat template, as a JSON object.",
    ),
    click.option(
        "--ignore-chat-template", is_flag=True, help="Have the model continue the text as it is."
    ),
    click.option(
        "--max-tokens",
        "-m",
        default=_USUAL_MAX_TOKENS,
        metavar="N",
        callback=_token_limit,
        help="The most tokens in a reply; -1 for no limit but the context.",
    ),
    _sampling_option("--temp", Number(min=0), 0, "Temperature; 0 always takes the best token."),
    _sampling_option(
        "--top-p", Number(0, 1), 1, "Keep the best tokens that make up this much probability."
    ),
    _sampling_option("--top-k", click.IntRange(min=0), 0, "Keep this many tokens; 0 keeps all."),
    _sampling_option(
        "--min-p", Number(0, 1), 0, "Drop tokens less likely than this fraction of the best."
    ),
    _sampling_option(
        "--repetition-penalty",
        POSITIVE,
        1,
        "Above 1, discourages the tokens that came before.",
    ),
    setting("--presence-penalty", Number(), "0", "Lowers the logit of each token in the reply."),
    setting("--frequency-penalty", Number(), "0", "The same, for each time that it came."),
    click.option(
        "--logit-bias",
        multiple=True,
        metavar="ID=BIAS",
        callback=_logit_bias,
        help="Add to the logit of a token; -inf bans it. May be repeated.",
    ),
    setting("--seed", SEED, "random", "Makes sampling repeatable."),
    click.option(
        "--stop",
        "--extra-eos-token",
        "stop",
        type=Text(),
        multiple=True,
        callback=_stop_strings,
        help="End the reply before this text. May be repeated.",
    ),
    click.option("--ignore-eos", is_flag=True, help="Go on past the model's end tokens."),
    click.option(
        "--json-schema",
        type=Text(),
        metavar="FILE_OR_JSON",
        callback=_file_or_text("{"),
        help="Hold the reply to a JSON schema.",
    ),
    click.option("--regex", type=Text(), help="Hold the reply to a regular expression."),
    click.option(
        "--grammar",
        type=Text(),
        metavar="FILE_OR_TEXT",
        callback=_file_or_text("::=", "start:", "start :"),
        help="Hold the reply to a grammar in Lark or GBNF.",
    ),
    click.option(
        "--logprobs",
        type=click.IntRange(0, 128),
        metavar="N",
        help="Report the log-probability of each token, and of the N best.",
    ),
    speculation_options,
    model_code_option,
    tokenizer_option,
    dtype_option("The type of the weights and activations."),
    quantize_option("Quantize the weights as they load. `lazulite convert` does it once for all."),
    max_damage_option("Past it, the weights get more bits."),
    activation_bits_option,
    kv_bits_option,
    click.option("--adapter-path", metavar="PATH", help="A LoRA adapter to apply."),
    compute_options,
)


@dataclass
class Request:
    """The values of `model_option` and `prompting_options`."""

    model: str
    messages: str | None
    system_prompt: str | None
    chat_template_config: dict[str, Any]
    ignore_chat_template: bool
    max_tokens: int | None
    temp: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: dict[int, float]
    seed: int | None
    stop: tuple[str, ...]
    ignore_eos: bool
    json_schema: str | None
    regex: str | None
    grammar: str | None
    logprobs: int | None
    speculate: Literal["auto", "off"]
    draft_model: str | None
    model_code: str | None
    tokenizer: str | None
    dtype: str | None
    quantize: str | None
    max_damage: float | None
    kv_bits: int | None
    adapter_path: str | None
    threads: int | None
    device: str
    _context_length: int = field(default=0, init=False)
    _draft: LanguageModel | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        if self.ignore_chat_template and self.needs_template:
            raise click.UsageError(
                "--messages, --system-prompt and --chat-template-config work through the chat "
                "template, so they cannot go with --ignore-chat-template."
            )
        if [self.json_schema, self.regex, self.grammar].count(None) < 2:
            raise click.UsageError("Give only one of --json-schema, --regex and --grammar.")
        if self.draft_model is not None and self.speculate == "off":
            raise click.UsageError("--draft-model cannot go with --speculate off.")

    @property
    def needs_template(self) -> bool:
        """Whether any flag has meaning only in a conversation."""
        return bool(self.messages or self.system_prompt is not None or self.chat_template_config)

    @property
    def options(self) -> Options:
        """The keywords for `stream_generate`, once `load` has been called."""
        options: Options = {
            "temp": self.temp,
            "top_p": self.top_p,
            "top_k": self.top_k,
            "min_p": self.min_p,
            "repetition_penalty": self.repetition_penalty,
            "seed": self.seed,
            "stop": self.stop,
            "ignore_eos": self.ignore_eos,
            "kv_bits": self.kv_bits,
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "logit_bias": self.logit_bias,
            "logprobs": self.logprobs,
            "json_schema": self.json_schema,
            "regex": self.regex,
            "grammar": self.grammar,
            "speculate": self.speculate,
            "draft_model": self._draft,
        }
        if self.max_tokens is not None:
            options["max_tokens"] = self.max_tokens
        return options

    def opening_messages(self) -> list[Message]:
        """The conversation that `--system-prompt` and `--messages` give."""
        from lazulite.text.messages import parse_messages, read_messages

        messages: list[Message] = []
        if self.messages == "-":
            messages = parse_messages(read_stdin(), "stdin")
        elif self.messages is not None:
            messages = read_messages(self.messages)
        if self.system_prompt is None:
            return messages
        if messages and messages[0]["role"] == "system":
            raise click.UsageError(
                f"{self.messages} has a system message already. Leave out --system-prompt."
            )
        messages.insert(0, {"role": "system", "content": self.system_prompt})
        return messages

    def load(self) -> tuple[LanguageModel, Tokenizer]:
        """The model and the tokenizer, on the chosen hardware."""
        from lazulite import load
        from lazulite.text import check_draft

        use_hardware(self.threads, self.device)
        with progress_bar("Quantizing") as progress:
            model, tokenizer = load(
                self.model,
                model_code=self.model_code,
                tokenizer=self.tokenizer,
                dtype=self.dtype,
                quantize=self.quantize,
                max_damage=self.max_damage,
                adapter_path=self.adapter_path,
                progress=progress,
            )
            if self.draft_model is not None:
                self._draft, draft_tokenizer = load(self.draft_model)
                check_draft(tokenizer, draft_tokenizer)
        self._context_length = model.context_length
        filtered = any(value is not None for value in (self.top_p, self.top_k, self.min_p))
        if filtered and self.temp is None and tokenizer.default_sampling.temp == 0:
            note("--top-p, --top-k and --min-p change nothing at temperature 0. Add --temp.")
        return model, tokenizer

    def note_ending(self, last: Piece) -> None:
        """Say so if the reply was cut off."""
        if last.finish_reason != "length":
            return
        count = last.generation_tokens
        if count == (self.max_tokens or _USUAL_MAX_TOKENS):
            note(f"Stopped at --max-tokens {count}.")
        elif last.prompt_tokens + count == self._context_length:
            note(f"Stopped at the end of the model's context, {self._context_length} tokens.")
        else:
            note(f"Stopped at the model's own limit, {count} tokens. --max-tokens overrides it.")


def read_stdin() -> str:
    """All of standard input, as text."""
    from lazulite.files.text import decode_text, read_stream

    if sys.stdin is None:
        raise ValueError("There is no stdin to read.")
    return decode_text(read_stream(sys.stdin.buffer, "stdin"), "stdin")
