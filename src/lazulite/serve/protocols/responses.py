"""/v1/responses. Nothing is stored, so each request carries its whole conversation."""

import itertools
import time
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from lazulite.engine import Logprobs
from lazulite.serve import limits
from lazulite.serve.catalog import Generator
from lazulite.serve.choices import Part
from lazulite.serve.errors import ApiError
from lazulite.serve.planning import Conversation, Plan, Tools, plan_chat
from lazulite.serve.protocols.fields import (
    AS_TEXT_PART,
    Count,
    Effort,
    Fields,
    GenerationBody,
    Json,
    Many,
    PartWriter,
    TopLogprobs,
    or_text,
    scored_token,
)
from lazulite.serve.protocols.openai import (
    BOOKKEEPING,
    CACHE_MARKS,
    Arguments,
    Format,
    Function,
    set_effort,
)
from lazulite.serve.wire import named_event, new_id

_LOGPROBS = "message.output_text.logprobs"
_EVENTS = {"text": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}
_ID_PREFIXES = {"text": "msg_", "reasoning": "rs_", "call": "fc_"}


class _Text(Fields):
    harmless = ("annotations", "logprobs", "parsed", *CACHE_MARKS)

    type: Literal["text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


_Content = Annotated[Many[Annotated[_Text, Field(discriminator="type")]], AS_TEXT_PART]


class _Item(Fields):
    harmless = ("id", "status", "phase", "parsed_arguments", "encrypted_content")


class _Message(_Item):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content


class _Reasoning(_Item):
    type: Literal["reasoning"]
    content: _Content = []
    summary: _Content = []


class _Call(_Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: Arguments


class _Output(_Item):
    type: Literal["function_call_output"]
    call_id: str
    name: str | None = None
    output: _Content


_Input = Annotated[
    _Message | _Reasoning | _Call | _Output,
    Field(discriminator="type"),
    BeforeValidator(lambda item: {"type": "message", **item} if isinstance(item, dict) else item),
]


class _Tool(Function):
    harmless = ("output_schema",)
    neutral: ClassVar = {"defer_loading": (False,), "allowed_callers": (["direct"],)}

    type: Literal["function"]


class _AllowedTools(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Many[_Tool]


class _ReasoningSettings(Fields):
    harmless = ("summary", "generate_summary")  # The reasoning itself is given.
    neutral: ClassVar = {"context": ("auto",), "mode": ("standard",)}

    effort: Effort | None = None


class _TextSettings(Fields):
    neutral: ClassVar = {"verbosity": ("medium",)}

    format: Json = {"type": "text"}


class ResponseBody(GenerationBody):
    # `max_tool_calls` limits only the tools that OpenAI runs itself.
    harmless = (*(set(BOOKKEEPING) - {"metadata"}), "stream_options", "max_tool_calls")
    neutral: ClassVar = {"store": (False,), "background": (False,), "truncation": ("disabled",)}

    input: Annotated[Many[_Input], or_text(lambda text: {"role": "user", "content": text})]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: Annotated[
        Many[Annotated[_Tool, Field(discriminator="type")]], Field(max_length=limits.TOOLS)
    ] = []
    tool_choice: Literal["auto", "none", "required"] | _Tool | _AllowedTools = "auto"
    parallel_tool_calls: bool = True
    reasoning: _ReasoningSettings = _ReasoningSettings()
    text: _TextSettings = _TextSettings()
    include: Many[Literal["reasoning.encrypted_content", "message.output_text.logprobs"]] = []
    top_logprobs: TopLogprobs = 0
    metadata: Json = {}
    chat_template_kwargs: Json = {}

    def writer(self, model: Generator) -> "_ResponseWriter":
        schema = Format.checked(self.text.format).enforced()
        chat = Conversation(
            self._messages(), self._tools(), schema, variables=self.chat_template_kwargs
        )
        set_effort(chat, self.reasoning.effort, model)
        logprobs = self.top_logprobs if self.top_logprobs or _LOGPROBS in self.include else None
        options = self.options(self.max_output_tokens, logprobs=logprobs)
        return _ResponseWriter(plan_chat(model, chat, 1, options, stream=self.stream), self)

    def _messages(self) -> list[Any]:
        """The items as a chat, in which a run of the assistant's items is one message."""
        messages: list[Json] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        for item in self.input:
            if isinstance(item, _Output):
                result = {"tool_call_id": item.call_id, "content": _joined(item.output)}
                messages.append({"role": "tool", **result})
                continue
            if isinstance(item, _Message) and item.role != "assistant":
                role = "user" if item.role == "user" else "system"
                messages.append({"role": role, "content": _joined(item.content)})
                continue
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            turn = messages[-1]
            if isinstance(item, _Call):
                function = {"name": item.name, "arguments": item.arguments}
                call = {"id": item.call_id, "type": "function", "function": function}
                turn.setdefault("tool_calls", []).append(call)
            elif isinstance(item, _Reasoning):
                thought = _joined(item.content or item.summary)
                turn["reasoning_content"] = turn.get("reasoning_content", "") + thought
            else:
                turn["content"] += _joined(item.content)
        return messages

    def _tools(self) -> Tools:
        functions, choice = [tool.definition() for tool in self.tools], self.tool_choice
        if isinstance(choice, str):
            return Tools(functions, choice, None, self.parallel_tool_calls)
        if isinstance(choice, _Tool):
            return Tools(functions, "required", [choice.name], parallel=False)
        names = [tool.name for tool in choice.tools]
        return Tools(functions, choice.mode, names, self.parallel_tool_calls)


class _ResponseWriter(PartWriter):
    def __init__(self, plan: Plan, body: ResponseBody) -> None:
        super().__init__(plan)
        echoed = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "text"}
        echoed |= {"reasoning", "temperature", "top_p", "top_logprobs", "tool_choice", "tools"}
        self._frame: Json = body.model_dump(include=echoed) | {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": plan.model.name,
            "store": False,
            "previous_response_id": None,
            "truncation": "disabled",
            "error": None,
            "incomplete_details": None,
        }
        self._numbers = itertools.count()
        self._sent: dict[Part, int] = {}  # of its log-probabilities

    def whole(self) -> Json:
        usage, parts = self.plan.usage, self.choice.parts
        is_cut = self.choice.finish_reason == "length"
        return self._frame | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item(part) for part in parts],
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.generated,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.prompt + usage.generated,
            },
        }

    def start(self) -> str:
        response: Json = self._frame | {"status": "in_progress", "output": [], "usage": None}
        return "".join(self._event(kind, response=response) for kind in ("created", "in_progress"))

    def open(self, index: int, part: Part) -> str:
        empty: Json = {"arguments": ""} if part.kind == "call" else {"content": []}
        item = self._item(part) | empty | {"status": "in_progress"}
        events = self._event("output_item.added", output_index=index, item=item)
        if part.kind != "call":
            content = self._content(Part(part.kind))
            events += self._about(index, part, "content_part.added", part=content)
        return events

    def extend(self, index: int, part: Part, text: str) -> str:
        fields: Json = {"delta": text}
        if part.kind == "text":
            fresh = part.logprobs[self._sent.get(part, 0) :]
            fields["logprobs"], self._sent[part] = self._scored(fresh), len(part.logprobs)
        return self._about(index, part, f"{_EVENTS[part.kind]}.delta", **fields)

    def close(self, index: int, part: Part) -> str:
        done = f"{_EVENTS[part.kind]}.done"
        if part.kind == "call":
            events = self._about(index, part, done, name=part.name, arguments=part.text)
        else:
            content = self._content(part)
            said = {name: content[name] for name in ("text", "logprobs") if name in content}
            events = self._about(index, part, done, **said)
            events += self._about(index, part, "content_part.done", part=content)
        return events + self._event("output_item.done", output_index=index, item=self._item(part))

    def finish(self) -> str:
        response = self.whole()
        return self._event(response["status"], response=response)

    def fail(self, error: ApiError) -> str:
        cause = {"code": "server_error", "message": error.message}
        failed: Json = self._frame | {
            "status": "failed",
            "output": [],
            "usage": None,
            "error": cause,
        }
        return self._event("failed", response=failed)

    def _item(self, part: Part) -> Json:
        is_cut = self.choice.finish_reason == "length" and part is self.choice.parts[-1]
        item = {"id": _item_id(part), "status": "incomplete" if is_cut else "completed"}
        if part.kind == "call":
            call = {"call_id": f"call_{part.id}", "name": part.name, "arguments": part.text}
            return {"type": "function_call", **item, **call}
        if part.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": [self._content(part)]}
        return {"type": "message", **item, "role": "assistant", "content": [self._content(part)]}

    def _content(self, part: Part) -> Json:
        content: Json = {"type": _EVENTS[part.kind], "text": part.text}
        if part.kind == "text":
            content |= {"annotations": [], "logprobs": self._scored(part.logprobs)}
        return content

    def _scored(self, tokens: list[Logprobs]) -> list[Json]:
        return [scored_token(self.plan.model.tokenizer, token) for token in tokens]

    def _about(self, index: int, subject: Part, kind: str, /, **fields: Any) -> str:
        within = {} if subject.kind == "call" else {"content_index": 0}
        return self._event(kind, item_id=_item_id(subject), output_index=index, **within, **fields)

    def _event(self, kind: str, /, **fields: Any) -> str:
        return named_event(f"response.{kind}", sequence_number=next(self._numbers), **fields)


def _item_id(part: Part) -> str:
    return _ID_PREFIXES[part.kind] + part.id


def _joined(parts: list[_Text]) -> str:
    return "".join(part.text for part in parts)
