"""Readers of the values in a call: JSON, and the looser literals that some models write."""

import json
import math
import re
from collections.abc import Callable
from typing import Any, NoReturn

from lazulite.text.dialects.scanner import MalformedError, Parsing, Scanner, Sink

QUOTE_TOKEN = '<|"|>'

_DEEPEST = 64
_OUTSIDE_STRINGS = re.compile(r'[^"\[\]{}]*')
_INSIDE = {quote: re.compile(rf"[^\\{quote}]*") for quote in "\"'"}
_WORD = re.compile(r"[\w.+$@-]*")
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_CLOSERS = {"[": "]", "(": ")"}
_ESCAPED_CONTROLS = {code: json.dumps(chr(code))[1:-1] for code in range(0x20)}
_AS_IN_JSON = {"\\'": "'", '"': '\\"', "\\x": "\\u00"}


def as_json(value: object) -> str:
    """JSON as chat templates write it."""
    return json.dumps(value, ensure_ascii=False)


def key(name: str) -> str:
    """A name as `members` reads it: bare if it can be."""
    return name if name and _WORD.fullmatch(name) else as_json(name)


def parsed(text: str) -> Any:
    """The value of JSON text, or of one of Python's constants."""
    try:
        text = _CONSTANTS.get(text.strip(), text)
        return json.loads(text, strict=False, parse_float=_finite, parse_constant=_refuse)
    except (ValueError, RecursionError):
        raise MalformedError from None


def json_object(scanner: Scanner, sink: Sink) -> Parsing[None]:
    """Pass on a JSON object as it comes, with the line breaks in its strings escaped."""
    if (yield from scanner.after_space()) != "{":
        raise MalformedError
    start, depth = scanner.at, 0
    while True:
        sink(character := (yield from scanner.take()))
        if character == '"':
            yield from _string(scanner, '"', lambda text: sink(text.translate(_ESCAPED_CONTROLS)))
            sink('"')
        elif not (depth := depth + (1 if character in "[{" else -1)):
            break
        if depth > _DEEPEST:
            raise MalformedError
        yield from scanner.run(_OUTSIDE_STRINGS, sink)
    parsed(scanner.text[start : scanner.at])


def literal(scanner: Scanner, depth: int = 0) -> Parsing[Any]:
    """A value as JSON or Python writes it, or with bare keys and strings between quote tokens."""
    if depth > _DEEPEST:
        raise MalformedError
    if (yield from scanner.accept(QUOTE_TOKEN)):
        return (yield from scanner.before(QUOTE_TOKEN))
    first = yield from scanner.after_space()
    if first not in ("{", *_CLOSERS, *_INSIDE):
        return parsed((yield from scanner.run(_WORD)))
    scanner.at += 1
    if first == "{":
        return (yield from members(scanner, ":", "}", depth + 1))
    if first in _INSIDE:
        pieces: list[str] = []
        yield from _string(scanner, first, pieces.append)
        text = re.sub(r'\\.|"', lambda match: _AS_IN_JSON.get(match[0], match[0]), "".join(pieces))
        return parsed(f'"{text}"')
    items: list[Any] = []

    def item() -> Parsing[None]:
        items.append((yield from literal(scanner, depth + 1)))

    yield from listed(scanner, item, _CLOSERS[first])
    return items


def members(scanner: Scanner, sign: str, closer: str, depth: int = 0) -> Parsing[dict[str, Any]]:
    """Keys, each with `sign` and a literal after it, up to and with `closer`."""
    found: dict[str, Any] = {}

    def member() -> Parsing[None]:
        yield from scanner.after_space()
        name = (yield from scanner.run(_WORD)) or (yield from literal(scanner, depth))
        if not isinstance(name, str):
            raise MalformedError
        yield from scanner.expect(sign)
        found[name] = yield from literal(scanner, depth)

    yield from listed(scanner, member, closer)
    return found


def listed(scanner: Scanner, item: Callable[[], Parsing[None]], closer: str) -> Parsing[None]:
    """Read items between commas, up to and with `closer`."""
    while not (yield from scanner.accept(closer)):
        yield from item()
        if not (yield from scanner.accept(",")):
            yield from scanner.expect(closer)
            break


def _string(scanner: Scanner, quote: str, sink: Sink) -> Parsing[None]:
    """Pass on the inside of a string as it is written, and read its closing quote."""
    while True:
        yield from scanner.run(_INSIDE[quote], sink)
        if (yield from scanner.take()) == quote:
            return
        sink("\\" + (yield from scanner.take()))


def _finite(text: str) -> float:
    return number if math.isfinite(number := float(text)) else _refuse(text)


def _refuse(text: str) -> NoReturn:
    raise ValueError(text)
