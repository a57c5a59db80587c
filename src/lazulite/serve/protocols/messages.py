"""Anthropic's /v1/messages, and its count_tokens."""

import json
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from lazulite.serve import limits
from lazulite.serve.catalog import Generator
from lazulite.serve.choices import Part
from lazulite.serve.errors import ApiError
from lazulite.serve.planning import Conversation, Plan, Tools, plan_chat
from lazulite.serve.protocols.fields import (
    AS_TEXT_PART,
    Body,
    Count,
    Effort,
    Fields,
    GenerationBody,
    Json,
    Many,
    PartWriter,
    StopStrings,
)
from lazulite.serve.protocols.openai import Format
from lazulite.serve.wire import named_event, new_id

_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class _Block(Fields):
    harmless = ("cache_control", "citations", "parsed_output", "signature", "caller")


class _Text(_Block):
    type: Literal["text"]
    text: str


_Texts = Annotated[Many[Annotated[_Text, Field(discriminator="type")]], AS_TEXT_PART]


class _Thinking(_Block):
    type: Literal["thinking"]
    thinking: str


class _Redacted(_Block):
    """Only the model that wrote it could read it."""

    type: Literal["redacted_thinking"]
    data: str


class _ToolUse(_Block):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class _ToolResult(_Block):
    type: Literal["tool_result"]
    tool_use_id: str
    content: _Texts = []
    is_error: bool = False


_AnyBlock = Annotated[
    _Text | _Thinking | _Redacted | _ToolUse | _ToolResult, Field(discriminator="type")
]


class _Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Many[_AnyBlock], AS_TEXT_PART]

    def for_template(self) -> Iterator[Json]:
        """The results of tools are messages of their own, before the rest of a user's turn."""
        turn: Json = {"role": self.role, "content": _joined(self.content)}
        has_results = False
        for block in self.content:
            role = "user" if isinstance(block, _ToolResult) else "assistant"
            if self.role != role and not isinstance(block, _Text):
                raise ValueError(f"A {block.type} block belongs in a message of the {role}.")
            if isinstance(block, _ToolResult):
                has_results = True
                content = ("Error: " if block.is_error else "") + _joined(block.content)
                yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}
            elif isinstance(block, _ToolUse):
                function = {"name": block.name, "arguments": block.input}
                call = {"id": block.id, "type": "function", "function": function}
                turn.setdefault("tool_calls", []).append(call)
            elif isinstance(block, _Thinking):
                turn["reasoning_content"] = turn.get("reasoning_content", "") + block.thinking
        if turn["content"] or not has_results:
            yield turn


class _Tool(Fields):
    harmless = ("cache_control", "eager_input_streaming")
    neutral: ClassVar = {"defer_loading": (False,), "allowed_callers": (["direct"],)}

    type: Literal["custom"] = "custom"
    name: str
    description: str = ""
    input_schema: Json
    input_examples: Many[Json] = []
    strict: bool = False

    def definition(self) -> Json:
        examples = (
            f"\nFor example: {json.dumps(e, ensure_ascii=False)}" for e in self.input_examples
        )
        function = {"name": self.name, "description": self.description + "".join(examples)}
        return (
            function | {"parameters": self.input_schema} | ({"strict": True} if self.strict else {})
        )


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class _ThinkingSettings(Fields):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None
    display: Literal["summarized", "omitted"] = "summarized"


class _OutputSettings(Fields):
    effort: Effort | None = None
    format: Format | None = None


class _KeepThinking(Fields):
    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"]


class _ContextSettings(Fields):
    edits: Many[_KeepThinking] = []


class CountBody(Body):
    harmless = ("metadata", "cache_control", "service_tier", "speed", "inference_geo")

    messages: Annotated[Many[_Message], Field(min_length=1)]
    system: _Texts = []
    tools: Annotated[Many[_Tool], Field(max_length=limits.TOOLS)] = []
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _ThinkingSettings | None = None
    output_config: _OutputSettings = _OutputSettings()
    output_format: Format | None = None
    context_management: _ContextSettings = _ContextSettings()
    chat_template_kwargs: Json = {}

    def conversation(self) -> Conversation:
        messages: list[Any] = []
        if system := _joined(self.system):
            messages.append({"role": "system", "content": system})
        messages += (turn for message in self.messages for turn in message.for_template())
        form = self.output_config.format or self.output_format
        chat = Conversation(
            messages,
            self._tools(),
            form.enforced() if form else None,
            effort=self.output_config.effort,
            variables=self.chat_template_kwargs,
        )
        if self.thinking is not None:
            chat.reasoning, chat.budget = (
                self.thinking.type != "disabled",
                self.thinking.budget_tokens,
            )
        if messages[-1]["role"] == "assistant":
            chat.continue_last_message()
        return chat

    def _tools(self) -> Tools:
        functions, choice = [tool.definition() for tool in self.tools], self.tool_choice
        if (choice.type == "tool") != (choice.name is not None):
            raise ValueError("tool_choice has a name if its type is tool, and only then.")
        if choice.type == "auto" or choice.type == "none":
            return Tools(functions, choice.type, None, not choice.disable_parallel_tool_use)
        if choice.name is not None:
            return Tools(functions, "required", [choice.name], parallel=False)
        return Tools(functions, "required", None, not choice.disable_parallel_tool_use)


class MessageBody(CountBody, GenerationBody):
    max_tokens: Count
    stop_sequences: StopStrings = []

    def writer(self, model: Generator) -> "_MessageWriter":
        if model.dialect.thinking is None:
            if self.thinking is not None and self.thinking.type == "enabled":
                raise ValueError(f"{model.name} does not reason, so thinking cannot be enabled.")
            # The protocol defines "high" as the same as leaving it out.
            if self.output_config.effort not in (None, "high"):
                raise ValueError(f"{model.name} does not reason, so it has no effort to set.")
        options = self.options(self.max_tokens, self.stop_sequences)
        plan = plan_chat(model, self.conversation(), 1, options, stream=self.stream)
        return _MessageWriter(plan, self)


class _MessageWriter(PartWriter):
    def __init__(self, plan: Plan, body: MessageBody) -> None:
        super().__init__(plan)
        self._body = body
        self._hides_thinking = body.thinking is not None and body.thinking.display == "omitted"
        self._frame = {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": plan.model.name,
        }

    def whole(self) -> Json:
        content = [self._block(part, part.text) for part in self.choice.parts]
        return self._frame | {"content": content, **self._ending(), "usage": self._usage()}

    def start(self) -> str:
        unknown: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        message = self._frame | unknown | {"usage": self._usage()}
        return named_event("message_start", message=message)

    def open(self, index: int, part: Part) -> str:
        return named_event("content_block_start", index=index, content_block=self._block(part, ""))

    def extend(self, index: int, part: Part, text: str) -> str:
        if part.kind == "reasoning" and self._hides_thinking:
            return ""
        kind, name = _DELTAS[part.kind]
        return named_event("content_block_delta", index=index, delta={"type": kind, name: text})

    def close(self, index: int, part: Part) -> str:
        return named_event("content_block_stop", index=index)

    def finish(self) -> str:
        ending = named_event("message_delta", delta=self._ending(), usage=self._usage())
        return ending + named_event("message_stop")

    def fail(self, error: ApiError) -> str:
        return named_event("error", error=error.for_anthropic()["error"])

    def _block(self, part: Part, text: str) -> Json:
        if part.kind == "call":
            call = {"id": f"toolu_{part.id}", "name": part.name, "input": json.loads(text or "{}")}
            return {"type": "tool_use", **call}
        if part.kind == "reasoning":
            shown = "" if self._hides_thinking else text
            return {"type": "thinking", "thinking": shown, "signature": ""}
        return {"type": "text", "text": text}

    def _ending(self) -> Json:
        choice = self.choice
        stop = choice.stop_string if choice.stop_string in self._body.stop_sequences else None
        if choice.finish_reason == "tool_calls":
            reason, stop = "tool_use", None
        elif choice.finish_reason == "stop":
            reason = "end_turn" if stop is None else "stop_sequence"
        elif len(choice.prompt) + self._body.max_tokens > self.plan.model.engine.context_length:
            reason = "model_context_window_exceeded"
        else:
            reason = "max_tokens"
        return {"stop_reason": reason, "stop_sequence": stop}

    def _usage(self) -> Json:
        """Here the tokens that came from the cache are not among the input tokens."""
        usage = self.plan.usage
        return {
            "input_tokens": usage.prompt - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.generated,
        }


def _joined(blocks: Iterable[_Block]) -> str:
    return "\n\n".join(block.text for block in blocks if isinstance(block, _Text) and block.text)
