"""What a chat template and its tokenizer show of the way in which their model talks."""

import json
import re
from collections.abc import Sequence
from typing import Any, TypeVar

from lazulite.text.dialects import formats
from lazulite.text.dialects.values import QUOTE_TOKEN
from lazulite.text.literal_text import LiteralText
from lazulite.text.messages import Message
from lazulite.text.tokenizer import Tokenizer

_T = TypeVar("_T")

_PROBE = "probe_5f2c"
_BARRED = re.compile(r"<[|\uff5c].*|.*[|\uff5c]>")
_USER: Message = {"role": "user", "content": "Hello"}
_REPLY: Message = {"role": "assistant", "content": "Hello"}


class Dialect:
    """The conventions of the model that has this tokenizer.

    Attributes:
        calls: The form of its calls.
        is_taught: Whether it has no form of its own, and is taught the commonest.
        thinking: The form of its reasoning, or None if it does not reason.
        special: The special tokens that those forms hold.
        waiting_tokens: The names of the tokens that end a reply, beside the end tokens.
        literal_text: Keeps the names of control tokens as text.
        own_markup: Those of the names that are in the forms, and are not special.
        tools_variable: Where the template takes tools: the name of a variable, "system" for a
            field of the system message, or None if it does not.
        shows_calls, shows_results, shows_system, shows_later_system: Whether the template writes
            these parts of a conversation. Many leave them out in silence.
        keeps_system: Whether it still writes the system message when a result comes last.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        source, added = "\n".join(tokenizer.chat_templates.values()), tokenizer.added_tokens
        own = self._own_calls(source)
        self.calls, self.is_taught = own or formats.TAGGED_JSON, own is None
        self.thinking = _first_shown(formats.THINKING_SIGNS, source)
        if self.thinking is None and "</think>" in added:
            self.thinking = _first_shown(formats.THINKING_SIGNS, "</think>")

        forms = [
            *vars(self.calls).values(),
            *(vars(self.thinking).values() if self.thinking else ()),
        ]
        markup = " ".join(text for text in (*forms, QUOTE_TOKEN) if isinstance(text, str))
        special = {name for name in added if tokenizer.special_token_id(name) is not None}
        self.special = {name: added[name] for name in sorted(special) if name in markup}
        self.waiting_tokens = [
            name
            for name in formats.WAITING_TOKENS
            if name in special and name in source and added[name] not in tokenizer.eos_token_ids
        ]

        # Other added tokens, such as runs of spaces and HTML's tags, are ordinary text.
        written = {
            n for n in added if n[:1] in "<[" and (n in source + markup or _BARRED.fullmatch(n))
        }
        self.literal_text = LiteralText(tokenizer, special | written)
        self.own_markup = {name for name in written - special if name in markup}

        tool = {
            "name": _PROBE,
            "description": "",
            "parameters": {"type": "object", "properties": {}},
        }
        self.tools_variable = self._tools_variable(tool) if own else None
        self.shows_calls = own is not None and self._shows(_exchange(_PROBE, "1"))
        self.shows_results = own is not None and self._shows(_exchange("1", _PROBE))
        system = {"role": "system", "content": _PROBE}
        self.shows_system = self._shows([system, _USER])
        self.keeps_system = self._shows([system, *_exchange("1", "1")])
        self.shows_later_system = self._shows([_USER, _REPLY, system, _USER])

    @property
    def answer_start(self) -> str:
        """What the model must write before a reply's text."""
        return self.thinking.answer_start if self.thinking is formats.CHANNELS else ""

    def _own_calls(self, source: str) -> formats.Calls | None:
        """The form that the signs suggest, unless the template goes on to write another."""
        calls = _first_shown(formats.CALL_SIGNS, source)
        if calls is formats.TAGGED_JSON:
            text = self._rendered(_exchange(_PROBE, "1"))
            if _PROBE in text and not re.search(rf'"arguments": ?\{{"text": ?"{_PROBE}', text):
                return None
        return calls

    def _tools_variable(self, function: dict[str, Any]) -> str | None:
        tools = [{"type": "function", "function": function}]
        for name in ("tools", "xml_tools"):
            if self._shows([_USER], **{name: tools}):
                return name
        system = {"role": "system", "content": "", "tools": json.dumps(tools)}
        return "system" if self._shows([system, _USER]) else None

    def _shows(self, messages: Sequence[Message], **variables: Any) -> bool:
        return _PROBE in self._rendered(messages, **variables)

    def _rendered(self, messages: Sequence[Message], **variables: Any) -> str:
        if any("tool_calls" in message for message in messages):
            function = {"name": "look", "description": "", "parameters": {"properties": {}}}
            variables["tools"] = [{"type": "function", "function": function}]
        try:
            return self.tokenizer.render_chat(messages, **variables)
        except ValueError:
            return ""


def _first_shown(signs: Sequence[tuple[Sequence[str], _T]], source: str) -> _T | None:
    return next((form for texts, form in signs if all(text in source for text in texts)), None)


def _exchange(argument: str, result: str) -> list[Message]:
    function = {"name": "look", "arguments": {"text": argument}}
    call = {"id": "call00001", "type": "function", "function": function}
    return [
        _USER,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "name": "look", "content": result},
    ]
