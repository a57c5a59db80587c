"""The forms that a JSON row takes in the common data sets, brought to three."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from lazulite.text.messages import (
    MESSAGE_LISTS,
    SYSTEM_FIELDS,
    VARIABLE_FIELDS,
    Message,
    checked_messages,
    conversation,
    decoded,
    named_fields,
    text_field,
)
from lazulite.text.prompts import alpaca_messages

# "text", or "prompt" and "completion", or "messages" with the template's "variables" if there are
# any. "unread" names the other fields that hold text, if there are any.
Row: TypeAlias = dict[str, Any]

FORMS = (
    '"text", or "prompt" and "completion", or "messages", or "conversations", '
    'or "instruction" and "output"'
)

# The fields that each form needs, and those that it also reads. The first that fits is taken.
_BESIDE_MESSAGES = (*SYSTEM_FIELDS, *VARIABLE_FIELDS)
_FORMS: dict[tuple[str, ...], tuple[str, ...]] = {
    **{(name,): _BESIDE_MESSAGES for name in MESSAGE_LISTS},
    ("prompt", "completion"): _BESIDE_MESSAGES,
    ("instruction", "output"): (*_BESIDE_MESSAGES, "input", "history"),
    ("input", "output"): (*_BESIDE_MESSAGES, "instruction", "history"),
    ("text",): (),
}
_TRAINING_FIELDS = {name for needed, others in _FORMS.items() for name in (*needed, *others)}
_LABELS = {
    "id",
    "uuid",
    "name",
    "source",
    "dataset",
    "split",
    "category",
    "language",
    "lang",
    "url",
}


def checked_row(value: object, where: str) -> Row:
    """A JSON value as a row. One that could be read in two ways is refused."""
    if not isinstance(value, dict):
        raise ValueError(f"The value at {where} is not an object. Give each row {FORMS}.")
    fields = named_fields(value, where)
    forms = [form for form in _FORMS if all(name in fields for name in form)]
    if not forms:
        names = [json.dumps(name) + " as null" * (field is None) for name, field in value.items()]
        found = ", ".join(names[:6]) or "nothing"
        raise ValueError(f"The object at {where} has {found}. Give each row {FORMS}.")
    # A table that joins several data sets leaves the columns of the others empty.
    form = next((form for form in forms if any(fields[name] for name in form)), forms[0])
    if fields.get("weight", 1) != 1 or (fields.get("label") is False and "completion" in form):
        name = "weight" if fields.get("weight", 1) != 1 else "label"
        raise ValueError(
            f'The row at {where} has "{name}": {json.dumps(fields[name]):.40}, but every row is '
            "trained with the same weight. Remove the field or the row."
        )
    row = _read(form, fields, where)

    read = {name: field for name, field in fields.items() if name in (*form, *_FORMS[form])}
    others, own = fields.keys() - read.keys(), list(_texts(read))
    unread = sorted(n for n in others if not is_label(n) and _adds_text(fields[n], own))
    if rivals := [name for name in unread if name in _TRAINING_FIELDS]:
        raise ValueError(
            f'The row at {where} has "{rivals[0]}" beside "{form[0]}", with other text, and only '
            "one can be trained on. Remove or rename the other."
        )
    return row | {"unread": unread} if unread else row


def _read(form: tuple[str, ...], fields: Mapping[str, Any], where: str) -> Row:
    if form == ("text",):
        return {"text": text_field(fields, "text", where)}
    if "output" in form:
        reply = {"role": "assistant", "content": text_field(fields, "output", where)}
        messages = [*alpaca_messages(fields, where), reply]
    elif "completion" in form:
        # The replies within a prompt are only its context, as in TRL.
        asked = _turns(fields, "prompt", "user", where)
        messages = [{**m, "weight": 0} if m["role"] == "assistant" else m for m in asked]
        messages += _turns(fields, "completion", "assistant", where)
    else:
        messages = checked_messages(
            decoded(fields[form[0]], list, f'"{form[0]}" at {where}'), where
        )
    if not messages:
        raise ValueError(f"The row at {where} holds no messages.")

    whole = conversation(messages, fields, where)
    is_plain = "completion" in form and all(isinstance(fields[name], str) for name in form)
    if whole.variables:
        return {"messages": list(whole), "variables": whole.variables}
    if is_plain and len(whole) == 2:
        return {name: fields[name] for name in form}
    return {"messages": list(whole)}


def _turns(fields: Mapping[str, Any], name: str, role: str, where: str) -> list[Message]:
    if isinstance(fields[name], list | dict):
        origin = f'"{name}" at {where}'
        return checked_messages(decoded(fields[name], list, origin), origin)
    return [{"role": role, "content": text_field(fields, name, where)}]


def is_label(name: str) -> bool:
    """Whether a field of this name describes a row or a message, and is no part of its text."""
    return name in _LABELS or name.endswith("_id")


def _adds_text(field: object, own: list[str]) -> bool:
    """Whether `field` does more than repeat a part of a row's own texts, or all in some layout."""
    if isinstance(field, str) and len(own) > 1 and all(text in field for text in own):
        return False
    return not all(any(text in whole for whole in own) for text in _texts(field))


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str) and value.strip() not in ("", "[]", "{}"):
        yield value.strip()
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, dict):
        yield from _texts([item for name, item in value.items() if name not in ("role", "from")])
