"""Conversations, and the files that people keep them in."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from lazulite.formats.textfile import parse_json, read_text

Message: TypeAlias = Mapping[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_EXAMPLE = '{"role": "user", "content": "Hello"}'


def read_messages(path: str | os.PathLike[str]) -> list[Message]:
    """The conversation in a file: a JSON list, an object with "messages", or one to a line."""
    return parse_messages(read_text(Path(path)), os.fspath(path))


def parse_messages(text: str, origin: str) -> list[Message]:
    """The conversation in `text`, which is laid out as for `read_messages`."""
    entries = parse_json(text, origin)
    if len(entries) > 1 and all(_unwrapped(entry) is not None for entry in entries):
        raise ValueError(f"{origin} holds {len(entries)} conversations. Give one at a time.")
    if len(entries) == 1 and (inner := _unwrapped(entries[0])) is not None:
        entries = inner
    if not entries:
        raise ValueError(f"{origin} holds no messages. Write them as [{_EXAMPLE}].")
    return checked_messages(entries, origin)


def checked_messages(entries: list[Any], origin: str) -> list[Message]:
    """JSON values as messages, each with a known role and with text for its content."""
    return [_checked(entry, f"Message {n} of {origin}") for n, entry in enumerate(entries, 1)]


def _unwrapped(value: object) -> list[Any] | None:
    if isinstance(value, dict):
        value = value.get("messages")
    return value if isinstance(value, list) else None


def _checked(entry: object, where: str) -> Message:
    if not isinstance(entry, dict) or not isinstance(entry.get("role"), str):
        raise ValueError(f'{where} has no "role". Write it as {_EXAMPLE}.')
    role = entry["role"].strip().lower()
    if role not in _ROLES:
        raise ValueError(f"{where} has the role {role!r}, which is none of {', '.join(_ROLES)}.")

    content = entry.get("content")
    if content is None and entry.get("tool_calls"):
        content = ""
    elif isinstance(content, list) and all(_is_text_part(part) for part in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise ValueError(f'{where} needs text as its "content". Write it as {_EXAMPLE}.')
    return entry | {"role": role, "content": content}


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
