"""JSON schemas, regular expressions and GBNF, each as a grammar in llguidance's Lark."""

import json
from collections.abc import Mapping
from typing import Any, TypeAlias

from lazulite.files.text import parse_json

Schema: TypeAlias = Mapping[str, Any] | bool | str

LONGEST_SOURCE = 256 * 1024  # characters
_DEEPEST_SCHEMA = 32
# A model that is free to write whitespace may never stop. This leaves room for indentation.
_WHITESPACE = r"[ \t]{1,2}|\n{1,2}[ \t]{0,24}"

_HOLD_SCHEMAS = (
    *("items", "prefixItems", "additionalItems", "additionalProperties"),
    *("allOf", "anyOf", "oneOf"),
)
_NAME_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
# llguidance refuses these keywords, even with a value that rules out nothing.
_NEUTRAL = (("uniqueItems", False), ("propertyNames", {"type": "string"}))


def as_lark(json_schema: Schema | None, regex: str | None, grammar: str | None) -> str | None:
    """The grammar that one of these describes, or None if none is given."""
    if sum(given is not None for given in (json_schema, regex, grammar)) > 1:
        raise ValueError("Give only one of a JSON schema, a regular expression and a grammar.")
    if json_schema is not None:
        return f"start: {embedded_schema(json_schema)}"
    if regex is not None:
        from llguidance import regex_to_lark

        return f"start: /{regex_to_lark(_checked(regex, 'regular expression'), '')}/"
    if grammar is None:
        return None
    if "::=" not in _checked(grammar, "grammar"):
        return grammar
    from llguidance.gbnf_to_lark import any_to_lark

    try:
        return any_to_lark(grammar)
    except Exception as error:  # The converter raises the bare class.
        raise ValueError(f"The grammar is not valid GBNF: {error!s:.300}") from None


def embedded_schema(schema: Schema) -> str:
    """The right side of a Lark rule for the JSON that a schema, or its text, allows."""
    if isinstance(schema, str):
        values = parse_json(_checked(schema, "JSON schema"), "The JSON schema")
        if len(values) != 1:
            raise ValueError(f"The JSON schema must be one JSON value, not {len(values)}.")
        [schema] = values
    if not isinstance(schema, Mapping | bool):
        raise ValueError(f"A JSON schema must be an object, not {schema!r:.60}.")
    root = _enforceable({"allOf": [schema]} if isinstance(schema, bool) else schema, 0)
    # This also takes the place of any options with which the schema would loosen its own checks.
    root["x-guidance"] = {"whitespace_pattern": _WHITESPACE}
    try:
        text = json.dumps(root, allow_nan=False, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"The JSON schema is not JSON: {error}.") from None
    return f"%json {_checked(text, 'JSON schema')}"


def _checked(source: object, kind: str) -> str:
    if not isinstance(source, str):
        raise ValueError(f"A {kind} must be text, not {source!r:.60}.")
    if len(source) > LONGEST_SOURCE:
        raise ValueError(
            f"The {kind} has {len(source):,} characters, and the limit is {LONGEST_SOURCE:,}."
        )
    return source


def _enforceable(schema: Any, depth: int) -> Any:
    """A copy of a schema or a list of them, or an error if its grammar would let too much pass."""
    if depth > _DEEPEST_SCHEMA:
        raise ValueError(f"The JSON schema is nested more than {_DEEPEST_SCHEMA} deep.")
    if isinstance(schema, list | tuple):
        return [_enforceable(entry, depth + 1) for entry in schema]
    if not isinstance(schema, Mapping):
        return schema
    copy = {key: value for key, value in schema.items() if (key, value) not in _NEUTRAL}
    for key, value in copy.items():
        if key in _HOLD_SCHEMAS:
            copy[key] = _enforceable(value, depth + 1)
        elif key in _NAME_SCHEMAS and isinstance(value, Mapping):
            copy[key] = {name: _enforceable(entry, depth + 1) for name, entry in value.items()}
    fewest, required = copy.get("minProperties"), copy.get("required")
    named = len(set(map(str, required))) if isinstance(required, list) else 0
    if isinstance(fewest, int | float) and fewest > named + 1:
        raise ValueError(
            f"The JSON schema cannot be enforced: minProperties {fewest} could be met by "
            "repeating a key. List the keys under required."
        )
    return copy
