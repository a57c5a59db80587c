"""A tool's JSON schema taken apart, for the formats that write its arguments one by one."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

Schema: TypeAlias = Mapping[str, Any]

_DEFINITIONS = ("$defs", "definitions")
_NOTES = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
_OF_OBJECTS = {*_NOTES, *_DEFINITIONS, "type", "properties", "required", "additionalProperties"}
_OF_BARE_TEXT = {*_NOTES, "type", "enum", "minLength", "maxLength"}
_TYPES: dict[type, str] = {
    **{str: "string", bool: "boolean", int: "integer", float: "number"},
    **{list: "array", dict: "object", type(None): "null"},
}
_MOST_ALTERNATIVES = 64


class Parameter(NamedTuple):
    """One property of the schema `whole`."""

    name: str
    schema: Any
    whole: Schema

    @property
    def is_required(self) -> bool:
        return self.name in _required(self.whole)

    @property
    def types(self) -> set[str]:
        """The JSON types that it may have."""
        return {name for alternative in self.alternatives() for name in types_of(alternative)}

    @property
    def is_bare_text(self) -> bool:
        """Whether it is a string, or null, with only such limits as hold without JSON's quotes."""
        is_simple = all(
            option.keys() <= _OF_BARE_TEXT and isinstance(option.get("enum", []), list)
            for option in self.alternatives()
        )
        return is_simple and self.types - {"null"} == {"string"}

    def allows(self, value: object) -> bool:
        """Whether it may have the type of `value`."""
        name = _TYPES[type(value)]
        return bool(
            self.types & ({"integer", "number"} if name in ("integer", "number") else {name})
        )

    def alternatives(self) -> Iterator[Schema]:
        """The schemas of which it is the union, with plain references followed."""
        pending = [self.schema]
        for _ in range(_MOST_ALTERNATIVES):
            if not pending:
                return
            schema = pending.pop()
            keywords = schema.keys() - _NOTES if isinstance(schema, dict) else None
            if keywords == {"anyOf"} and isinstance(schema["anyOf"], list):
                pending += schema["anyOf"]
            elif keywords == {"$ref"}:
                pending.append(self._referred(str(schema["$ref"])))
            else:
                yield {} if keywords is None else schema
        yield {}

    def standalone(self) -> Any:
        """Its schema, with the definitions that it may refer to."""
        if '"$ref"' not in json.dumps(self.schema):
            return self.schema
        definitions = {key: self.whole[key] for key in _DEFINITIONS if key in self.whole}
        schema = {**self.schema, **definitions}
        text = json.dumps(schema)
        if text.count('"$ref": "') > sum(text.count(f'"$ref": "#/{key}/') for key in _DEFINITIONS):
            raise ValueError("in this model's format of calls, a $ref must point into $defs")
        return schema

    def _referred(self, reference: str) -> Any:
        found: Any = {"#": self.whole}
        for step in reference.split("/"):
            found = found.get(step) if isinstance(found, dict) else None
        return found


def parameter_of(schema: Schema, name: str) -> Parameter:
    """The property `name`, which may be anything if the schema does not list it."""
    return Parameter(name, _properties(schema).get(name, {}), schema)


def parameters_of(schema: Schema, *, strict: bool) -> list[Parameter]:
    """All its properties. Without `strict`, they keep no limits, and only text stays text."""
    if not strict:
        given = [parameter_of(schema, name) for name in _properties(schema)]
        text = {"type": "string"}
        return [Parameter(p.name, text if "string" in p.types else {}, {}) for p in given]
    if others := schema.keys() - _OF_OBJECTS:
        raise ValueError(f"{min(others)} cannot be enforced in this model's format of calls")
    if not _required(schema) <= _properties(schema).keys():
        raise ValueError("each name in `required` must be among the `properties`")
    return [parameter_of(schema, name) for name in _properties(schema)]


def closed(schema: Schema) -> Schema:
    """A schema for just the arguments that this one names, unless it asks for others."""
    names_all = "properties" in schema and _required(schema) <= _properties(schema).keys()
    is_plain = names_all and schema.keys() <= _OF_OBJECTS
    return {"type": "object", **({"additionalProperties": False} if is_plain else {}), **schema}


def types_of(schema: Schema) -> set[str]:
    """The JSON types that a schema's own keywords allow."""
    stated = schema.get("type", list(_TYPES.values()))
    types = set(map(str, stated if isinstance(stated, list) else [stated]))
    if isinstance(values := schema.get("enum"), list) and "type" not in schema:
        return {_TYPES[type(value)] for value in values}
    return types


def _properties(schema: Schema) -> Schema:
    return found if isinstance(found := schema.get("properties"), dict) else {}


def _required(schema: Schema) -> set[str]:
    return set(map(str, found)) if isinstance(found := schema.get("required"), list) else set()
