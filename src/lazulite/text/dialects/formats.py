"""The forms that calls and reasoning take, and the signs by which a chat template shows them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

from lazulite.text.dialects.arguments import Braces, Json, Keywords, Syntax, Tags
from lazulite.text.dialects.parameters import Schema

# Where a prompt leaves the reply: free to reason, in its reasoning, past it, or in its text.
Stage: TypeAlias = Literal["open", "reasoning", "answer", "text"]


@dataclass(frozen=True)
class Expected:
    """What a reply may hold.

    Attributes:
        tools: The schema of the arguments of each tool that may be called.
        strict: The tools whose schemas are enforced.
        must_call: Whether the reply is calls and no text.
        parallel: Whether there may be several calls.
        schema: What the reply's text must fit, as JSON.
    """

    tools: Mapping[str, Schema] = field(default_factory=dict)
    strict: Collection[str] = ()
    must_call: bool = False
    parallel: bool = True
    schema: Schema | None = None

    @property
    def is_enforced(self) -> bool:
        """Whether that takes a grammar."""
        return bool(self.strict) or self.must_call or self.schema is not None


@dataclass(frozen=True)
class Calls:
    """A run of calls: `start`, each call between `before` and `after`, and `end`.

    Attributes:
        trigger: What tells a call from text. Without one, calls can only open the reply.
        middle: What stands between a call's name and its arguments. With a `key` instead, the
            call is a JSON object with a "name", and the arguments under that key.
        identifier: What may follow the name, with nine letters or digits after it.
        between: What separates two calls, or None if a reply holds only one.
        alias: What the model may write in place of `trigger`.
    """

    trigger: str
    start: str = ""
    before: str = ""
    middle: str = ""
    after: str = ""
    between: str | None = ""
    end: str = ""
    key: str | None = None
    identifier: str = ""
    alias: str = ""
    syntax: Syntax = field(default_factory=Json)

    @property
    def triggers(self) -> list[str]:
        return [marker for marker in (self.trigger, self.alias) if marker]

    def around(self, name: str) -> tuple[str, str, str]:
        """A call's text up to the end of its name, from there to its arguments, and after them."""
        if self.key is None:
            return self.before + name, self.middle, self.after
        return f'{self.before}{{"name": "{name}', f'", "{self.key}": ', "}" + self.after

    def write(self, calls: Collection[tuple[str, Mapping[str, Any]]]) -> str:
        """The text of calls, each a name with its arguments."""

        def written(name: str, arguments: Mapping[str, Any]) -> str:
            head, middle, tail = self.around(name)
            return head + middle + self.syntax.write(arguments) + tail

        return self.start + (self.between or "").join(written(*call) for call in calls) + self.end


@dataclass(frozen=True)
class Thinking:
    """What surrounds reasoning, and the answer after it."""

    start: str
    end: str
    answer_start: str = ""
    answer_end: str = ""


def _wide(name: str) -> str:
    return f"<\uff5c{name.replace(' ', '▁')}\uff5c>"


TAGGED_JSON = Calls(
    "<tool_call>", before="<tool_call>\n", after="\n</tool_call>", between="\n", key="arguments"
)
# The channels of a reply are messages, each with a header.
CHANNELS = Thinking(
    "<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"
)
_CHANNEL_CALL = Calls(
    "",
    before="<|channel|>commentary to=functions.",
    middle=" <|constrain|>json<|message|>",
    between=None,
)
_LISTED = Calls("<|tool_call|>", "<|tool_call|>[", between=", ", end="]", key="arguments")
_NAMED = Calls("[TOOL_CALLS]", before="[TOOL_CALLS]", middle="[ARGS]")
_WIDE = Calls(
    _wide("tool calls begin"),
    start=_wide("tool calls begin"),
    before=_wide("tool call begin"),
    middle=_wide("tool sep"),
    after=_wide("tool call end"),
    end=_wide("tool calls end"),
)
_WIDE_AND_FENCED = replace(
    _WIDE,
    before=f"{_WIDE.before}function{_WIDE.middle}",
    middle="\n```json\n",
    after=f"\n```{_WIDE.after}",
    between="\n",
)
_XML = Calls(
    "<tool_call>",
    before="<tool_call>\n<function=",
    middle=">\n",
    after="</function>\n</tool_call>",
    between="\n",
    syntax=Tags(),
)
_BRACES = Calls("<|tool_call>", before="<|tool_call>call:", after="<tool_call|>", syntax=Braces())
_PYTHON_LIST = Calls(
    "<|tool_call_start|>",
    start="<|tool_call_start|>[",
    between=", ",
    end="]<|tool_call_end|>",
    syntax=Keywords(),
)
_PYTHON_LINES = Calls(
    "<function_calls>", "<function_calls>", between="\n", end="</function_calls>", syntax=Keywords()
)
_BARE_JSON = Calls("", between="; ", key="parameters", alias="<|python_tag|>")

# The first whose signs are all in the template is the model's.
CALL_SIGNS: list[tuple[tuple[str, ...], Calls]] = [
    (("<|channel|>analysis", "<|call|>"), _CHANNEL_CALL),
    (("<|tool_call>call:",), _BRACES),
    (("<tool_call>", "<function=", "<parameter="), _XML),
    ((_WIDE.start, "```json"), _WIDE_AND_FENCED),
    ((_WIDE.start,), _WIDE),
    (("[TOOL_CALLS]", "[CALL_ID]"), replace(_NAMED, identifier="[CALL_ID]")),
    (("[TOOL_CALLS]", "[ARGS]"), _NAMED),
    (("[TOOL_CALLS]",), replace(_LISTED, trigger="[TOOL_CALLS]", start="[TOOL_CALLS][")),
    (("<|tool_call_start|>",), _PYTHON_LIST),
    (("<|tool_list_start|>",), _PYTHON_LIST),
    (("List of tools: [",), _PYTHON_LIST),
    (("<functions>", "<function_calls>"), _PYTHON_LINES),
    (("<|tool|>", "<|/tool|>"), replace(_LISTED, end="]<|/tool_call|>")),
    (("<|tool_call|>", "JSON list"), replace(_LISTED, alias="<tool_call>")),
    (("<tool_call>", "arguments"), TAGGED_JSON),
    (("ipython", '"parameters": '), _BARE_JSON),
]
THINKING_SIGNS: list[tuple[tuple[str, ...], Thinking]] = [
    (("<|channel|>analysis",), CHANNELS),
    (("<channel|>",), Thinking("<|channel>thought", "<channel|>")),
    (("[/THINK]",), Thinking("[THINK]", "[/THINK]")),
    (("</think>", "</response>"), Thinking("<think>", "</think>", "<response>", "</response>")),
    (("think>",), Thinking("<think>", "</think>")),
]
# After these a model waits for a tool, though its settings may not list them as end tokens.
WAITING_TOKENS = ("<|call|>", "<|eom_id|>", "<|tool_response>")
