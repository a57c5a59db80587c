"""The grammar of a whole reply: free reasoning, and then the expected text or calls."""

from collections.abc import Iterable
from dataclasses import replace
from functools import reduce

from lazulite.text.dialects.dialect import Dialect
from lazulite.text.dialects.formats import Calls, Expected, Stage
from lazulite.text.dialects.lark import ANY_TEXT, Lark
from lazulite.text.grammars import embedded_schema

_GAP = "/\\n{1,2}/?"


def reply_grammar(dialect: Dialect, stage: Stage, expected: Expected) -> str:
    """A grammar, in Lark, for what follows a prompt that leaves off at `stage`."""
    lark, thinking = Lark(dialect.special), dialect.thinking
    if dialect.is_taught and expected.must_call:
        expected = replace(expected, parallel=False)  # Such a model would repeat its call for ever.
    has_free_text = expected.schema is None and not expected.must_call
    if has_free_text:
        answers = _text_or_calls(lark, dialect, stage, expected)
    else:
        answers = [_calls(lark, dialect.calls, expected)] if expected.tools else []
    if expected.schema is not None and not expected.must_call:
        schema = lark.rule(embedded_schema(expected.schema))
        answers.append(f"{lark.literal(dialect.answer_start)} {schema}")
    answer = lark.rule(" | ".join(answers))
    if thinking is None or stage not in ("open", "reasoning"):
        return lark.source(answer)
    gap = "" if dialect.answer_start or has_free_text else _GAP
    reasoned = f"{lark.until(thinking.end)} {gap} {answer}"
    if stage == "reasoning":
        return lark.source(reasoned)
    return lark.source(f"{lark.literal(thinking.start)} {reasoned} | {answer}")


def _text_or_calls(lark: Lark, dialect: Dialect, stage: Stage, expected: Expected) -> list[str]:
    """Any text, which the model may break off with calls."""
    calls = dialect.calls
    if dialect.answer_start:
        text = f"{lark.literal(dialect.answer_start)} {lark.terminal(ANY_TEXT)}"
        return [text, _calls(lark, calls, expected)]
    shape = ANY_TEXT
    if stage == "open" and dialect.thinking:
        shape = lark.not_starting(dialect.thinking.start)
    answers = []
    if not calls.trigger:
        shape = f"({shape} & {lark.not_starting('{')})"
        answers.append(_calls(lark, calls, expected))

    def without(markers: Iterable[str]) -> str:
        return reduce(lambda text, marker: lark.without(marker, text), markers, shape)

    rest = _calls(lark, calls, expected, written=calls.trigger)
    for trigger in calls.triggers:
        others = (marker for marker in calls.triggers if marker != trigger)
        answers.append(f"{lark.until(trigger, without(others))} {rest}")
    return [*answers, lark.terminal(without(calls.triggers))]


def _calls(lark: Lark, calls: Calls, expected: Expected, written: str = "") -> str:
    """One call or more, of whose beginning so much is `written` already."""
    before = (calls.start + calls.before).removeprefix(written)
    body = _call(lark, replace(calls, before=before), expected)
    if expected.parallel and calls.between is not None:
        body += f" {_call(lark, replace(calls, before=calls.between + calls.before), expected)}*"
    return f"{body} {lark.literal(calls.end)}"


def _call(lark: Lark, calls: Calls, expected: Expected) -> str:
    options = []
    for name, schema in expected.tools.items():
        try:
            strict = expected.must_call or name in expected.strict
            arguments = calls.syntax.grammar(lark, schema, strict=strict)
        except ValueError as error:
            cause = str(error).removesuffix(".")
            raise ValueError(f"The parameters of {name} cannot be enforced: {cause}.") from None
        head, middle, tail = calls.around(name)
        opening = lark.literal(head + middle)
        if calls.identifier:
            named = lark.literal(head + calls.identifier)
            opening = f"{named} /[a-zA-Z0-9]{{9}}/ {lark.literal(middle)}"
        options.append(f"{opening} {arguments} {lark.literal(tail)}")
    return lark.rule(" | ".join(options))
