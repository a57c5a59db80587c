"""JSON schemas, regular expressions and GBNF, each as a grammar in llguidance's Lark."""

import json
import re
from collections.abc import Mapping
from typing import Any, TypeAlias

from lazulite.files.text import parse_json
from lazulite.text.schema_margins import narrow
from lazulite.utils import leaves

Schema: TypeAlias = Mapping[str, Any] | bool | str

# In characters. The time to compile some of these grows with the square of their size, or faster.
_LONGEST = {"JSON schema": 262_144, "grammar": 262_144, "GBNF grammar": 32_768, "regex": 4096}
_MOST_TERMINALS = 512
_MOST_PROPERTIES = 1000
_TERMINAL = re.compile(r"^[ \t]*_?[A-Z][\w-]*[ \t]*:", re.MULTILINE)
_INLINE_REGEX = re.compile(r'%json.*|"(?:\\.|[^"\\\n])*+"?|/((?:\\.|[^/\\\n])*+)/?')
_DEEPEST_SCHEMA = 48
_JSON_OPTIONS = {
    # A model that is free to write whitespace may never stop. This leaves room for indentation.
    "whitespace_pattern": r"[ \t]{1,2}|\n{1,2}[ \t]{0,24}",
    # With \u, a key would have a second spelling, which its property's schema does not apply to.
    "json_allowed_escapes": 'nrbtf\\"',
}
# llguidance reads a schema's numbers as float64.
_LARGEST_EXACT = 2**53 - 1
_BOUNDS = {"maximum": 1, "exclusiveMaximum": 1, "minimum": -1, "exclusiveMinimum": -1}

_HOLD_DATA = ("const", "enum", "default", "examples")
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

        return f"start: /{regex_to_lark(_checked(regex, 'regex'), '')}/"
    if grammar is None:
        return None
    if "::=" in _checked(grammar, "grammar"):
        grammar = _from_gbnf(grammar)
    if (count := len(_TERMINAL.findall(grammar))) > _MOST_TERMINALS:
        raise ValueError(f"The grammar has {count} terminals, and the limit is {_MOST_TERMINALS}.")
    for inline in _INLINE_REGEX.findall(grammar):
        _checked(inline, "regex")
    return grammar


def _from_gbnf(grammar: str) -> str:
    from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax

    if is_lark_syntax(grammar):
        return grammar
    _checked(grammar, "GBNF grammar")
    try:
        return gbnf_to_lark(grammar)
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
    root["x-guidance"] = _JSON_OPTIONS
    try:
        text = json.dumps(root, allow_nan=False, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"The JSON schema is not JSON: {error}.") from None
    return f"%json {_checked(text, 'JSON schema')}"


def _checked(source: object, kind: str) -> str:
    if not isinstance(source, str):
        raise ValueError(f"A {kind} must be text, not {source!r:.60}.")
    if len(source) > _LONGEST[kind]:
        raise ValueError(
            f"The {kind} has {len(source):,} characters, and the limit is {_LONGEST[kind]:,}."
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
        if key in _NAME_SCHEMAS and isinstance(value, Mapping):
            copy[key] = {name: _enforceable(entry, depth + 1) for name, entry in value.items()}
        elif key == "pattern" and isinstance(value, str):
            _checked(value, "regex")
        elif key in _BOUNDS and isinstance(value, int) and value * _BOUNDS[key] > _LARGEST_EXACT:
            copy[key] = _BOUNDS[key] * _LARGEST_EXACT
        elif key in (*_BOUNDS, "const", "enum", "multipleOf"):
            _require_exact(key, value)
        elif key not in _HOLD_DATA:
            # A $ref may point into any other keyword.
            copy[key] = _enforceable(value, depth + 1)
    _require_simple_object(copy)
    narrow(copy)
    return copy


def _require_simple_object(schema: Mapping[str, Any]) -> None:
    properties = schema.get("properties")
    if isinstance(properties, Mapping) and len(properties) > _MOST_PROPERTIES:
        raise ValueError(
            f"The JSON schema has an object of {len(properties):,} properties, "
            f"and the limit is {_MOST_PROPERTIES:,}."
        )
    fewest, required = schema.get("minProperties"), schema.get("required")
    named = len(set(map(str, required))) if isinstance(required, list) else 0
    if isinstance(fewest, int | float) and fewest > named + 1:
        raise ValueError(
            f"The JSON schema cannot be enforced: minProperties {fewest} could be met by "
            "repeating a key. List the keys under required."
        )


def _require_exact(key: str, value: object) -> None:
    for number in leaves(value):
        if isinstance(number, int) and abs(number) > _LARGEST_EXACT:
            raise ValueError(
                f"The JSON schema cannot be enforced: its {key} has a whole number beyond "
                f"{_LARGEST_EXACT:,}. Use a string for it."
            )
