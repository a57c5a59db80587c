"""Files that hold many prompts."""

import os
import re
from pathlib import Path

from lazulite.formats.textfile import parse_json, read_text
from lazulite.text.messages import Message, checked_messages

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_OPENS_JSON = re.compile(r'\s*(\[\s*)*(\{\s*"|\[\s*")')
_FORMS = 'a string, {"prompt": "..."} or {"messages": [...]}'


def read_prompts(path: str | os.PathLike[str]) -> list[str | list[Message]]:
    """The prompts in a file: a line of text each, or JSON Lines, or a JSON list.

    In JSON a prompt is a string, an object with "prompt" or "messages", or a list of messages.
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


def _is_chat(value: object) -> bool:
    if not isinstance(value, list):
        return False
    return any(isinstance(entry, dict) and "role" in entry for entry in value)


def _prompt(entry: object, where: str) -> str | list[Message]:
    if isinstance(entry, dict):
        entry = entry.get("messages") or entry.get("prompt")
    if isinstance(entry, list) and _is_chat(entry):
        return checked_messages(entry, where)
    if not isinstance(entry, str) or not entry:
        raise ValueError(f"There is no text in {where}. Write it as {_FORMS}.")
    return entry
