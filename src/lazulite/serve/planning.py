"""From what any protocol asks, to requests for an engine. It runs off the event loop."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from lazulite.serve import limits
from lazulite.serve.catalog import Generator
from lazulite.serve.choices import Budget, Choice
from lazulite.serve.errors import ApiError
from lazulite.text.dialects import Expected, Reader, Stage, reply_grammar, write_prompt
from lazulite.text.dialects.reader import TOOL_NAME
from lazulite.text.messages import Message
from lazulite.text.reply import Reply
from lazulite.text.tokenizer import Detokenizer

_CHARACTERS_PER_TOKEN = 8  # More than in any usual text.


@dataclass
class Tools:
    """Functions in OpenAI's layout, and the choice of whether to call them.

    Attributes:
        only: The names of those that may be called, if not all.
    """

    functions: Sequence[Mapping[str, Any]] = ()
    mode: Literal["auto", "none", "required"] = "auto"
    only: Sequence[str] | None = None
    parallel: bool = True

    def __post_init__(self) -> None:
        names = [function["name"] for function in self.functions]
        for name in names:
            if not 0 < len(name) <= 128 or not TOOL_NAME.fullmatch(name):
                raise ValueError(f"A tool's name has 1 to 128 of a-z A-Z 0-9 _.:/-, not {name!r}.")
            if names.count(name) > 1:
                raise ValueError(f"There are two tools named {name}.")
        if unknown := set(self.only or ()) - set(names):
            raise ValueError(f"tool_choice names {min(unknown)!r}, which is not among the tools.")
        if self.mode == "required" and not self.callable:
            raise ValueError("tool_choice requires a call, but there are no tools.")

    @property
    def callable(self) -> list[Mapping[str, Any]]:
        if self.mode == "none":
            return []
        return [f for f in self.functions if self.only is None or f["name"] in self.only]


@dataclass
class Conversation:
    """What a chat asks for, whatever its protocol.

    Attributes:
        messages, reasoning, prefill, variables: As for `write_prompt`.
        schema: What the reply's text must fit.
        effort: How hard to reason, for the templates that have such a setting.
        budget: The most tokens of reasoning.
    """

    messages: list[Message]
    tools: Tools = field(default_factory=Tools)
    schema: Mapping[str, Any] | None = None
    reasoning: bool | None = None
    effort: str | None = None
    budget: int | None = None
    prefill: str | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)

    def continue_last_message(self) -> None:
        """Make the last message the beginning of the reply."""
        last = self.messages.pop()
        if last["role"] != "assistant" or last.keys() & {"tool_calls", "reasoning_content"}:
            raise ValueError("A reply can go on only from an assistant's message of text alone.")
        self.prefill = last["content"]


class Usage(NamedTuple):
    """Tokens. Each prompt counts once, however many choices it has."""

    prompt: int
    cached: int
    generated: int
    reasoning: int


@dataclass
class Plan:
    """The choices of one response, `per_prompt` for each prompt in turn."""

    model: Generator
    choices: list[Choice]
    per_prompt: int

    def __post_init__(self) -> None:
        for choice in self.choices[:: self.per_prompt]:
            self.model.engine.check(choice.reply.request)

    @property
    def usage(self) -> Usage:
        firsts = self.choices[:: self.per_prompt]
        return Usage(
            sum(len(choice.prompt) for choice in firsts),
            sum(choice.cached_tokens for choice in firsts),
            sum(len(choice.tokens) for choice in self.choices),
            sum(choice.reasoning_tokens for choice in self.choices),
        )


def plan_text(
    model: Generator, prompts: Sequence[str | list[int]], count: int, options: dict[str, Any]
) -> Plan:
    """`count` continuations of each prompt, under the options of `Reply`."""
    if len(prompts) * count > limits.CHOICES:
        raise ValueError(f"A request can have at most {limits.CHOICES} prompts times n.")
    choices: list[Choice] = []
    for prompt in prompts:
        if isinstance(prompt, str):
            _check_size(model, prompt)
        tokens = model.tokenizer.encode_prompt(prompt) if isinstance(prompt, str) else prompt
        for index in range(count):
            own = options | ({"prompt_logprobs": None} if index else {})
            choices.append(Choice(len(choices), _reply(model, tokens, index, own)))
    return Plan(model, choices, count)


def plan_chat(
    model: Generator, chat: Conversation, count: int, options: dict[str, Any], *, stream: bool
) -> Plan:
    """`count` replies to a conversation, under the options of `Reply`."""
    dialect, expected = model.dialect, _expected(chat)
    if options["regex"] is not None or options["grammar"] is not None:
        if expected.tools or chat.schema is not None or chat.prefill:
            raise ValueError("A regex or a grammar cannot go with tools, a schema or a prefill.")
        chat.prefill = ""
    if chat.prefill is not None and expected.is_enforced:
        raise ValueError("A prefilled reply cannot go with a schema, or a forced or strict tool.")
    tokens, stage = chat_prompt(model, chat)
    is_plain = not expected.tools and (dialect.thinking is None or stage == "text")

    # A stop string counts only in text. Under a schema, the engine knows where it may.
    stops, is_special = options["stop"], model.tokenizer.special_token_id
    in_text = [stop for stop in stops if is_special(stop) is None]
    if is_plain or chat.schema is not None:
        in_text = []
    waiting = [] if options["ignore_eos"] else dialect.waiting_tokens
    options = options | {"stop": [stop for stop in stops if stop not in in_text] + waiting}

    def constrained(stage: Stage) -> dict[str, Any]:
        if not expected.is_enforced:
            return options
        if is_plain:
            return options | {"json_schema": chat.schema}
        return options | {"grammar": reply_grammar(dialect, stage, expected)}

    own, choices = constrained(stage), []
    budget = _budget(model, tokens, chat.budget, constrained("answer")) if chat.budget else None
    for index in range(count):
        reader = None if is_plain else Reader(dialect, stage, expected, eager=stream)
        choices.append(Choice(index, _reply(model, tokens, index, own), reader, in_text, budget))
    return Plan(model, choices, count)


def chat_prompt(model: Generator, chat: Conversation) -> tuple[list[int], Stage]:
    """The tokens of the conversation, and where they leave the reply."""
    if model.tokenizer.chat_template is None:
        raise ValueError(f"{model.name} has no chat template. Use /v1/completions.")
    if not chat.messages:
        raise ValueError("There must be a message to reply to.")
    level = "high" if chat.effort in ("xhigh", "max") else chat.effort  # No template has those.
    effort = {} if level is None else {"reasoning_effort": level}
    shown = chat.tools.functions if chat.tools.callable else ()
    text, stage = write_prompt(
        model.dialect,
        chat.messages,
        tools=[{"type": "function", "function": function} for function in shown],
        variables={**effort, **chat.variables},
        reasoning=chat.reasoning,
        prefill=chat.prefill,
    )
    _check_size(model, text)
    return model.dialect.literal_text.encode(text), stage


def _expected(chat: Conversation) -> Expected:
    functions = chat.tools.callable
    return Expected(
        {f["name"]: f.get("parameters") or {"properties": {}} for f in functions},
        strict=[f["name"] for f in functions if f.get("strict")],
        must_call=chat.tools.mode == "required",
        parallel=chat.tools.parallel,
        schema=chat.schema,
    )


def _reply(model: Generator, tokens: list[int], index: int, options: dict[str, Any]) -> Reply:
    if len(tokens) >= model.engine.context_length:
        raise _too_long(model, str(len(tokens)))
    return Reply(model.tokenizer, tokens, index, adapter=model.adapter, snapshot=True, **options)


def _budget(
    model: Generator, prompt: list[int], most: int, options: dict[str, Any]
) -> Budget | None:
    """Reasoning is ended for the model, in a new request that reuses what the first computed."""
    if model.dialect.thinking is None:
        return None
    closer = model.dialect.literal_text.continuation(model.dialect.thinking.end)
    detokenizer = Detokenizer(model.tokenizer, prompt)

    def resume(said: list[int]) -> Reply | None:
        room = model.engine.context_length - len(prompt)
        left = min(options["max_tokens"] or room, room) - len(said)
        return _reply(model, prompt + said, 0, options | {"max_tokens": left}) if left > 0 else None

    return Budget(most, [(detokenizer.add(token), token) for token in closer], resume)


def _check_size(model: Generator, text: str) -> None:
    most = max(limits.TEXT_CHARACTERS, _CHARACTERS_PER_TOKEN * model.engine.context_length)
    if len(text) > most:
        counted = len(model.tokenizer.encode(text[:most]))
        if counted >= model.engine.context_length:
            raise _too_long(model, f"more than {counted}")


def _too_long(model: Generator, length: str) -> ApiError:
    # Agents know Anthropic's wording, and shorten the conversation when they see it.
    context = model.engine.context_length
    return ApiError(
        400,
        f"The prompt is too long: {length} tokens > {context - 1} maximum. "
        f"The model's context holds {context} tokens, the reply included.",
        code="context_length_exceeded",
    )
