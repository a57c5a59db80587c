"""Files that hold many prompts."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lazulite.files.text import parse_json, read_text
from lazulite.text.messages import (
    MESSAGE_LISTS,
    Message,
    checked_messages,
    conversation,
    decoded,
    named_fields,
    text_field,
)

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_OPENS_JSON = re.compile(r'\s*(\[\s*)*(\{\s*"|\[\s*")')
_FORMS = 'a string, {"prompt": "..."} or {"messages": [...]}'


def read_prompts(path: str | os.PathLike[str]) -> list[str | list[Message]]:
    """The prompts in a file: a line of text each, or JSON Lines, or a JSON list.

    In JSON a prompt is a string, an object with "prompt" or "messages", or a list of messages.
    An object may also have "system" and "tools", or ShareGPT's or Alpaca's fields.
    """
    return parse_prompts(read_text(Path(path).expanduser()), os.fspath(path))


def parse_prompts(text: str, origin: str) -> list[str | list[Message]]:
    """The prompts in `text`. The suffix of `origin` tells their layout, or else the text does."""
    suffix = Path(origin).suffix.lower()
    prompts: list[str | list[Message]]
    if suffix in _JSON_SUFFIXES or (suffix != ".txt" and _OPENS_JSON.match(text)):
        entries = parse_json(text, origin)
        if len(entries) == 1 and isinstance(entries[0], dict) and "prompts" in entries[0]:
            entries = [entries[0]["prompts"]]
        if len(entries) == 1 and isinstance(entries[0], list) and not _is_chat(entries[0]):
            entries = entries[0]
        prompts = [_prompt(entry, f"prompt {n} of {origin}") for n, entry in enumerate(entries, 1)]
    else:
        prompts = [line for line in text.split("\n") if line.strip()]
    if not prompts:
        raise ValueError(f"{origin} holds no prompts. Write one on each line.")
    return prompts


def alpaca_messages(fields: Mapping[str, Any], where: str) -> list[Message]:
    """Alpaca's "instruction" and "input" as a user's turn, after the pairs in "history"."""
    turns = []
    for pair in decoded(fields.get("history"), list, f'"history" at {where}'):
        if not isinstance(pair, list) or len(pair) != 2:
            raise ValueError(f'"history" at {where} must hold pairs of a question and its answer.')
        turns += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
    parts = (text_field(fields, name, where) for name in ("instruction", "input"))
    question = "\n\n".join(part for part in parts if part.strip())
    return checked_messages([*turns, {"role": "user", "content": question}], where)


def _is_chat(value: object) -> bool:
    if not isinstance(value, list):
        return False
    return any(isinstance(entry, dict) and entry.keys() & {"role", "from"} for entry in value)


def _prompt(entry: object, where: str) -> str | list[Message]:
    fields = named_fields(entry, where) if isinstance(entry, dict) else {"prompt": entry}
    asked = next((fields[name] for name in (*MESSAGE_LISTS, "prompt") if fields.get(name)), None)
    if _is_chat(asked):
        return conversation(checked_messages(asked, where), fields, where)
    if asked is None and fields.get("instruction"):
        return conversation(alpaca_messages(fields, where), fields, where)
    if not isinstance(asked, str):
        raise ValueError(f"There is no text in {where}. Write it as {_FORMS}.")
    messages = conversation([{"role": "user", "content": asked}], fields, where)
    return messages if len(messages) > 1 or messages.variables else asked
