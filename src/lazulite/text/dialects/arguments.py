"""Syntaxes of a call's arguments. Each writes them, reads them as JSON, and enforces them."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

from lazulite.text.dialects import values
from lazulite.text.dialects.lark import Lark, quoted
from lazulite.text.dialects.parameters import (
    Parameter,
    Schema,
    closed,
    parameter_of,
    parameters_of,
    types_of,
)
from lazulite.text.dialects.scanner import MalformedError, Parsing, Scanner, Sink
from lazulite.text.dialects.values import QUOTE_TOKEN, as_json
from lazulite.text.grammars import embedded_schema


class Syntax(Protocol):
    """One of them."""

    def write(self, arguments: Mapping[str, Any]) -> str: ...
    def read(self, scanner: Scanner, schema: Schema, sink: Sink) -> Parsing[None]: ...
    def grammar(self, lark: Lark, schema: Schema, *, strict: bool) -> str: ...


class Json:
    """`{"city": "Oslo", "days": 2}`"""

    def write(self, arguments: Mapping[str, Any]) -> str:
        return as_json(arguments)

    def read(self, scanner: Scanner, schema: Schema, sink: Sink) -> Parsing[None]:
        return values.json_object(scanner, sink)

    def grammar(self, lark: Lark, schema: Schema, *, strict: bool) -> str:
        if strict and "object" not in types_of(schema):
            raise ValueError("they must be an object")
        return lark.rule(embedded_schema({**closed(schema if strict else {}), "type": "object"}))


class Keywords:
    """`(city="Oslo", days=2)`"""

    def write(self, arguments: Mapping[str, Any]) -> str:
        return f"({', '.join(f'{name}={as_json(value)}' for name, value in arguments.items())})"

    def read(self, scanner: Scanner, schema: Schema, sink: Sink) -> Parsing[None]:
        yield from scanner.expect("(")
        sink(as_json((yield from values.members(scanner, "=", ")"))))

    def grammar(self, lark: Lark, schema: Schema, *, strict: bool) -> str:
        items = [
            (f"{quoted(values.key(p.name) + '=')} {_json_value(lark, p)}", p.is_required)
            for p in parameters_of(schema, strict=strict)
        ]
        return f'"(" {lark.some_of(items, ", ")} ")"'


class Braces:
    """`{city:<|"|>Oslo<|"|>,days:2}`, in the order of the names."""

    def write(self, arguments: Mapping[str, Any]) -> str:
        def spelt(value: object) -> str:
            return QUOTE_TOKEN + value + QUOTE_TOKEN if isinstance(value, str) else as_json(value)

        return "{" + ",".join(f"{name}:{spelt(v)}" for name, v in sorted(arguments.items())) + "}"

    def read(self, scanner: Scanner, schema: Schema, sink: Sink) -> Parsing[None]:
        yield from scanner.expect("{")
        sink(as_json((yield from values.members(scanner, ":", "}"))))

    def grammar(self, lark: Lark, schema: Schema, *, strict: bool) -> str:
        items = [
            (f"{quoted(values.key(p.name) + ':')} ({self._value(lark, p)})", p.is_required)
            for p in sorted(parameters_of(schema, strict=strict), key=lambda p: p.name)
        ]
        return f'"{{" {lark.some_of(items, ",")} "}}"'

    def _value(self, lark: Lark, parameter: Parameter) -> str:
        if not parameter.is_bare_text:
            return _json_value(lark, parameter)
        text = f"{lark.literal(QUOTE_TOKEN)} {lark.until(QUOTE_TOKEN, _text_shape(parameter))}"
        return text + (' | "null"' if _takes_null(parameter) else "")


class Tags:
    """`<parameter=city>`, the value on lines of its own, and `</parameter>`. Text has no quotes."""

    _CLOSER = "</parameter>"

    def write(self, arguments: Mapping[str, Any]) -> str:
        texts = {name: v if isinstance(v, str) else as_json(v) for name, v in arguments.items()}
        return "".join(f"<parameter={name}>\n{v}\n{self._CLOSER}\n" for name, v in texts.items())

    def read(self, scanner: Scanner, schema: Schema, sink: Sink) -> Parsing[None]:
        sink("{")
        comma = ""
        while (yield from scanner.accept("<parameter=")):
            parameter = parameter_of(schema, (yield from scanner.before(">")))
            sink(f"{comma}{as_json(parameter.name)}: ")
            yield from self._read_value(scanner, parameter, sink)
            comma = ", "
        # Nothing else says that the arguments are complete.
        start = scanner.at
        yield from scanner.expect("</function>")
        scanner.at = start
        sink("}")

    def grammar(self, lark: Lark, schema: Schema, *, strict: bool) -> str:
        closer, items = f"\n{self._CLOSER}\n", []
        for parameter in parameters_of(schema, strict=strict):
            if parameter.is_bare_text:
                null = ' | "null"' if _takes_null(parameter) else ""
                value = lark.until(closer, f"({_text_shape(parameter)}{null})")
            else:
                value = f"{_json_value(lark, parameter)} {quoted(closer)}"
            opener = quoted(f"<parameter={parameter.name}>\n")
            items.append((f"{opener} {value}", parameter.is_required))
        return lark.some_of(items, "")

    def _read_value(self, scanner: Scanner, parameter: Parameter, sink: Sink) -> Parsing[None]:
        closers = (f"\n{self._CLOSER}", self._CLOSER)
        if (yield from scanner.peek()) == "\n":
            scanner.at += 1
        if parameter.is_bare_text and not _takes_null(parameter):
            sink('"')
            yield from scanner.until(closers, lambda text: sink(as_json(text)[1:-1]))
            yield from scanner.expect(self._CLOSER)
            sink('"')
            return
        start = scanner.at
        if not parameter.is_bare_text:
            # A string in the value may hold the closing tag.
            with contextlib.suppress(MalformedError):
                value = yield from values.literal(scanner)
                yield from scanner.expect(self._CLOSER)
                if parameter.allows(value) or not parameter.allows(""):
                    sink(as_json(value))
                    return
        scanner.at = start
        text = yield from scanner.before(*closers)
        is_null = parameter.is_bare_text and text in ("null", "None")
        sink("null" if is_null and _takes_null(parameter) else as_json(text))


def _json_value(lark: Lark, parameter: Parameter) -> str:
    return lark.rule(embedded_schema(parameter.standalone()))


def _takes_null(parameter: Parameter) -> bool:
    alternatives = parameter.alternatives()
    return any("null" in types_of(a) and None in a.get("enum", [None]) for a in alternatives)


def _text_shape(parameter: Parameter) -> str:
    """The strings that a parameter of bare text allows, for use in a terminal."""

    def shapes(schema: Schema) -> Iterator[str]:
        least, most = schema.get("minLength", 0), schema.get("maxLength")
        if not isinstance(least, int) or not isinstance(most, int | None):
            raise ValueError("minLength and maxLength must be whole numbers")
        if "enum" not in schema:
            yield f"/(?s:.{{{least},{'' if most is None else most}}})/"
        for text in schema.get("enum", ()):
            if isinstance(text, str) and least <= len(text) and (most is None or len(text) <= most):
                yield quoted(text)

    texts = [a for a in parameter.alternatives() if "string" in types_of(a)]
    if not (options := [shape for schema in texts for shape in shapes(schema)]):
        raise ValueError(f"no text fits {parameter.name}")
    return f"({' | '.join(options)})"
