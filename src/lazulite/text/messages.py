"""Conversations, and the files that people keep them in."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from lazulite.files.text import parse_json, read_text

Message: TypeAlias = Mapping[str, Any]

# The names of a reply's reasoning, in transformers' order of preference.
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
MESSAGE_LISTS = ("messages", "conversations", "conversation")
SYSTEM_FIELDS = ("system", "system_prompt")
VARIABLE_FIELDS = ("tools", "functions", "documents", "chat_template_kwargs")

_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_SHAREGPT_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
}
_TEXT_PARTS = (None, "text", "input_text", "output_text")
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")
_EXAMPLE = '{"role": "user", "content": "Hello"}'


class Conversation(list[Message]):
    """Messages, with the template variables, such as `tools`, that their file gave them."""

    def __init__(self, messages: Iterable[Message], variables: Mapping[str, Any]) -> None:
        super().__init__(messages)
        self.variables = dict(variables)


def variables_of(messages: object) -> dict[str, Any]:
    """The template variables that came with `messages`."""
    return messages.variables if isinstance(messages, Conversation) else {}


def is_instruction(message: Message) -> bool:
    """Whether a message is the system's or the developer's, and so no part of a turn."""
    return message["role"] in ("system", "developer")


def read_messages(path: str | os.PathLike[str]) -> list[Message]:
    """The conversation in a file: a JSON list, an object with "messages", or one to a line."""
    return parse_messages(read_text(Path(path).expanduser()), os.fspath(path))


def parse_messages(text: str, origin: str) -> list[Message]:
    """The conversation in `text`, which is laid out as for `read_messages`."""
    entries = parse_json(text, origin)
    whole = [_whole_conversation(entry, origin) for entry in entries]
    if len(entries) > 1 and None not in whole:
        raise ValueError(f"{origin} holds {len(entries)} conversations. Give one at a time.")
    if len(entries) > 1 or (messages := whole[0]) is None:
        messages = checked_messages(entries, origin)
    if not messages:
        raise ValueError(f"{origin} holds no messages. Write them as [{_EXAMPLE}].")
    return messages


def checked_messages(entries: object, origin: str) -> list[Message]:
    """JSON values, in OpenAI's layout or ShareGPT's, as messages with known roles and text."""
    if not isinstance(entries, list):
        raise ValueError(f"The messages of {origin} must be a list, as in [{_EXAMPLE}].")
    return [_checked(entry, f"Message {n} of {origin}") for n, entry in enumerate(entries, 1)]


def named_fields(value: Mapping[str, Any], where: str) -> dict[str, Any]:
    """The fields of a JSON object that are not null, under names in lower case."""
    fields: dict[str, Any] = {}
    for spelled, field in value.items():
        name = spelled.strip().lower()
        if field is not None and fields.setdefault(name, field) != field:
            raise ValueError(f'The object at {where} has two fields named "{name}". Keep one.')
    _refuse_media(fields, f"The object at {where}")
    return fields


def conversation(messages: list[Message], fields: Mapping[str, Any], where: str) -> Conversation:
    """`messages`, with the system text and the template variables that stand beside them."""
    for name in SYSTEM_FIELDS:
        if not (system := text_field(fields, name, where)).strip():
            continue
        if not messages or not is_instruction(messages[0]):
            messages = [{"role": "system", "content": system}, *messages]
        elif messages[0]["content"].strip() != system.strip():
            raise ValueError(f'"{name}" at {where} differs from its system message. Keep one.')

    variables = decoded(
        fields.get("chat_template_kwargs"), dict, f'"chat_template_kwargs" at {where}'
    )
    if taken := variables.keys() & {"self", "messages", "add_generation_prompt"}:
        raise ValueError(f'"chat_template_kwargs" at {where} cannot set {min(taken)}.')
    tools, functions, documents = (
        _objects(fields.get(name), f'"{name}" at {where}')
        for name in ("tools", "functions", "documents")
    )
    tools += [f if "function" in f else {"type": "function", "function": f} for f in functions]
    for name, values in (("tools", tools), ("documents", documents)):
        if values and variables.setdefault(name, values) != values:
            raise ValueError(f'The object at {where} gives "{name}" twice. Keep one.')
    return Conversation(messages, variables)


def text_field(fields: Mapping[str, Any], name: str, where: str) -> str:
    """The text of a field, which is empty if the field is absent."""
    if not isinstance(text := fields.get(name, ""), str):
        raise ValueError(f'"{name}" at {where} must be text, in quotes.')
    return text


def decoded(value: object, kind: type[list[Any] | dict[str, Any]], subject: str) -> Any:
    """A list or an object, which tables and APIs often store as a string of JSON."""
    if isinstance(value, str):
        values = parse_json(value, subject) if value.strip() else [None]
        value = values[0] if len(values) == 1 else values
    if kind is list and isinstance(value, dict) and value:
        value = [value]
    if value is not None and not isinstance(value, kind):
        raise ValueError(f"{subject} must be a JSON {'list' if kind is list else 'object'}.")
    return kind(value or ())


def spellings(messages: Iterable[Message]) -> Iterator[list[Message]]:
    """The messages as transformers gives them to a template, and then as some templates need them.

    Those fail on a message without content, or on a call whose arguments are not a string.
    """
    yield (usual := [_for_template(message) for message in messages])
    filled: list[Message] = [{"content": "", **message} for message in usual]
    if filled != usual:
        yield filled
    if (quoted := [_with_quoted_arguments(message) for message in filled]) != filled:
        yield quoted


def _for_template(message: Message) -> Message:
    if not isinstance(message, Mapping):
        raise TypeError(f"a message must be a dict, such as {_EXAMPLE}, not {message!r:.80}")
    given = {name: value for name, value in message.items() if value is not None}
    for name in REASONING_FIELDS:
        if name in given:
            return {"thinking": given[name], **given, "reasoning_content": given[name]}
    return given


def _with_quoted_arguments(message: Message) -> Message:
    def quoted(call: Any) -> Any:
        if "function" in call:
            return {**call, "function": quoted(call["function"])}
        if isinstance(call.get("arguments"), Mapping):
            return {**call, "arguments": json.dumps(call["arguments"], ensure_ascii=False)}
        return call

    calls = message.get("tool_calls")
    return {**message, "tool_calls": [quoted(call) for call in calls]} if calls else message


def _whole_conversation(value: object, origin: str) -> list[Message] | None:
    if isinstance(value, list):
        return checked_messages(value, origin)
    fields = named_fields(value, origin) if isinstance(value, dict) else {}
    name = next((name for name in MESSAGE_LISTS if isinstance(fields.get(name), list)), None)
    if name is None:
        return None
    return conversation(checked_messages(fields[name], origin), fields, origin)


def _checked(entry: object, where: str) -> Message:
    given = entry if isinstance(entry, dict) else {}
    message = {name: value for name, value in given.items() if value is not None}
    if "role" not in message and isinstance(message.get("from"), str):
        message = _from_sharegpt(message, where)
    if not isinstance(message.get("role"), str):
        raise ValueError(f'{where} has no "role". Write it as {_EXAMPLE}.')
    role = message["role"].strip().lower()
    message["role"] = role = "tool" if role == "function" else role
    if role not in _ROLES:
        raise ValueError(f"{where} has the role {role!r}, which is none of {', '.join(_ROLES)}.")
    _refuse_media(message, where)

    calls = _objects(message.pop("tool_calls", None), f'{where}: "tool_calls"')
    calls += _function_calls(message.pop("function_call", None), where)
    if calls:
        message["tool_calls"] = [_checked_call(call, where) for call in calls]
    reasonings = {text_field(message, name, where).strip() for name in REASONING_FIELDS} - {""}
    if len(reasonings) > 1:
        raise ValueError(f"{where} has two fields of reasoning that differ. Keep one.")
    for name in REASONING_FIELDS:
        if reasonings and not message.get(name, "").strip():
            message.pop(name, None)

    content = message.get("content")
    may_be_null = role not in ("system", "developer", "user") and (
        "content" in given or calls or reasonings
    )
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        message["content"] = "".join(part["text"] for part in content)
    elif not isinstance(content, str) and not (content is None and may_be_null):
        raise ValueError(f'{where} needs text as its "content". Write it as {_EXAMPLE}.')
    return message


def _from_sharegpt(turn: dict[str, Any], where: str) -> dict[str, Any]:
    speaker = turn.pop("from").strip().lower()
    if "value" in turn:
        name = "function_call" if speaker == "function_call" else "content"
        value = turn.pop("value")
        if turn.setdefault(name, value) != value:
            raise ValueError(f'{where} has both "value" and "{name}". Keep one.')
    return {"role": _SHAREGPT_ROLES.get(speaker, speaker), **turn}


def _function_calls(value: object, where: str) -> list[dict[str, Any]]:
    functions = _objects(value, f'{where}: "function_call"')
    return [{"type": "function", "function": function} for function in functions]


def _checked_call(call: dict[str, Any], where: str) -> dict[str, Any]:
    call = {name: value for name, value in call.items() if value is not None}
    function = decoded(call.get("function", call), dict, f'{where}: a call\'s "function"')
    if "arguments" in function:
        subject = f'{where}: a call\'s "arguments"'
        function["arguments"] = decoded(function["arguments"], dict, subject)
    return call | {"function": function} if "function" in call else function


def _objects(value: object, subject: str) -> list[dict[str, Any]]:
    return [decoded(item, dict, f"{subject}: each item") for item in decoded(value, list, subject)]


def _refuse_media(fields: Mapping[str, Any], subject: str) -> None:
    for name in _MEDIA:
        if fields.get(name):
            raise ValueError(f'{subject} has "{name}", but the model reads only text. Remove it.')


def _is_text_part(part: object) -> bool:
    return (
        isinstance(part, dict)
        and part.get("type") in _TEXT_PARTS
        and isinstance(part.get("text"), str)
    )
