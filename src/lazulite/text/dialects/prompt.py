"""A conversation with tools, as a prompt for a template that may know only some of its parts."""

import hashlib
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, groupby
from typing import Any, NamedTuple

from lazulite.text.dialects.dialect import Dialect
from lazulite.text.dialects.formats import CHANNELS, Stage
from lazulite.text.dialects.values import as_json
from lazulite.text.messages import Message

_TAKEN = {"self", "messages", "tools", "add_generation_prompt"}
_LESSON = """\
You can call the functions that are described here in JSON:
<tools>
{tools}
</tools>

When one of them helps you to answer, call it like this, and wait for its result:
{example}"""


class ChatPrompt(NamedTuple):
    """The text of a prompt, for the dialect's `literal_text` to encode, and where it leaves off."""

    text: str
    stage: Stage


def write_prompt(
    dialect: Dialect,
    messages: Sequence[Message],
    *,
    tools: Sequence[Mapping[str, Any]] = (),
    variables: Mapping[str, Any] | None = None,
    reasoning: bool | None = None,
    prefill: str | None = None,
) -> ChatPrompt:
    """The prompt for the reply to `messages`. No text of theirs becomes a control token.

    Args:
        dialect: The model's.
        messages: In OpenAI's layout, with text as their content and objects as their arguments.
        tools: In OpenAI's layout.
        variables: For the chat template.
        reasoning: Whether the model should reason. None leaves it to the template.
        prefill: How the reply's text begins, with no reasoning before it.
    """
    if taken := _TAKEN.intersection(variables or ()):
        raise ValueError(f"The chat template's variable {min(taken)} cannot be set.")
    protected = dialect.literal_text.protected
    messages = [_protected(dialect, message) for message in messages]
    if prefill is not None:
        reasoning = False
    switches = {} if reasoning is None else {"enable_thinking": reasoning, "thinking": reasoning}
    given = switches | protected(variables or {})
    messages, tools = list(_adapted(dialect, messages)), protected(list(tools))
    try:
        text = _rendered(dialect, messages, tools, given)
    except ValueError as first_error:
        try:
            text = _rendered(dialect, _plainest(messages), list(map(_described, tools)), given)
        except ValueError:
            raise first_error from None

    stage = _stage(dialect, text)
    if reasoning is False and dialect.thinking:
        if stage == "reasoning":
            text += dialect.thinking.end
        stage = "answer"
    if prefill is not None:
        text, stage = text + dialect.answer_start + protected(prefill), "text"
    return ChatPrompt(text, stage)


def _protected(dialect: Dialect, message: Message) -> Message:
    # Clients that parse calls themselves describe and repeat them in these roles.
    allowed = dialect.own_markup if message["role"] in ("system", "assistant") else ()
    protected = dialect.literal_text.protected
    return {name: protected(v, allowed if name == "content" else ()) for name, v in message.items()}


def _stage(dialect: Dialect, prompt: str) -> Stage:
    if dialect.thinking is CHANNELS:
        return "open"
    if dialect.thinking is None or prompt.rstrip().endswith(dialect.thinking.end):
        return "answer"
    return "reasoning" if prompt.rstrip().endswith(dialect.thinking.start) else "open"


def _rendered(
    dialect: Dialect, messages: list[Message], tools: list[Message], variables: dict[str, Any]
) -> str:
    place = dialect.tools_variable
    if tools and place not in ("system", None):
        variables = variables | {str(place): tools}
    elif tools:
        has_system = messages[0]["role"] == "system"
        system = {"role": "system", "content": "", **(messages[0] if has_system else {})}
        if place == "system":
            system["tools"] = as_json([tool["function"] for tool in tools])
        else:
            system["content"] = _paragraphs([system["content"], _lesson(dialect, tools)])
        messages = [system, *messages[has_system:]]
    is_after_results = messages[-1]["role"] == "tool"
    shows_system = dialect.keeps_system if is_after_results else dialect.shows_system
    if not shows_system and messages[0]["role"] == "system":
        messages = _merged([{**messages[0], "role": "user"}, *messages[1:]], "user")
    return dialect.tokenizer.render_chat(messages, **variables)


def _lesson(dialect: Dialect, tools: list[Message]) -> str:
    example = dialect.calls.write([("function_name", {"parameter_name": "value"})])
    return _LESSON.format(tools="\n".join(map(as_json, tools)), example=example)


def _adapted(dialect: Dialect, messages: list[Message]) -> Iterator[Message]:
    """The messages, with what the template would leave out moved to where it is shown."""
    names = {c["id"]: c["function"]["name"] for m in messages for c in m.get("tool_calls", ())}
    for index, message in enumerate(_merged(messages, "system")):
        role, content = message["role"], message["content"]
        if role == "system" and index and not dialect.shows_later_system:
            yield {"role": "user", "content": content}
        elif role == "tool" and not dialect.shows_results:
            yield {"role": "user", "content": f"<tool_response>\n{content}\n</tool_response>"}
        elif role == "tool":
            yield {"name": names.get(message.get("tool_call_id")), **message}
        elif message.get("tool_calls") and not dialect.shows_calls:
            functions = [call["function"] for call in message["tool_calls"]]
            calls = dialect.calls.write([(f["name"], f["arguments"]) for f in functions])
            yield {**message, "tool_calls": None, "content": _paragraphs([content, calls])}
        else:
            yield message


def _plainest(messages: list[Message]) -> list[Message]:
    """The conversation as the strictest templates want it.

    Users do not speak twice in a row. A turn has one call, with its result next, an id of nine
    letters or digits, and not both text and reasoning.
    """
    plain: list[Message] = []
    for _, run in groupby(_merged(messages, "user"), lambda m: m["role"] in ("assistant", "tool")):
        turns = list(run)
        results: dict[str, deque[Message]] = defaultdict(deque)
        for turn in turns:
            if turn["role"] == "tool":
                results[turn.get("tool_call_id", "")].append(turn)
        for turn in turns:
            if turn.get("tool_calls"):
                plain += _single_calls(turn, results)
            elif turn["role"] != "tool":
                plain.append(turn)
        plain += chain.from_iterable(results.values())
    return plain


def _single_calls(turn: Message, results: dict[str, deque[Message]]) -> Iterator[Message]:
    said = _paragraphs([turn.get("reasoning_content"), turn["content"]])
    for call in turn["tool_calls"]:
        short = hashlib.sha256(call["id"].encode()).hexdigest()[:9]
        yield {"role": "assistant", "content": said, "tool_calls": [{**call, "id": short}]}
        if results[call["id"]]:
            yield {**results[call["id"]].popleft(), "tool_call_id": short}
        said = ""


def _described(tool: Message) -> Message:
    function = tool["function"]
    parameters = {"type": "object", "properties": {}, **(function.get("parameters") or {})}
    return {**tool, "function": {"description": "", **function, "parameters": parameters}}


def _merged(messages: list[Message], role: str) -> list[Message]:
    """The messages, with each run of those in `role` as one."""
    merged: list[Message] = []
    for has_role, run in groupby(messages, lambda message: message["role"] == role):
        turns = list(run)
        if has_role:
            turns = [{**turns[0], "content": _paragraphs(turn["content"] for turn in turns)}]
        merged += turns
    return merged


def _paragraphs(texts: Iterable[str | None]) -> str:
    return "\n\n".join(filter(None, texts))
