"""/v1/chat/completions"""

from typing import Annotated, ClassVar, Literal

from pydantic import AliasChoices, Field

from lazulite.engine import Logprobs
from lazulite.serve import limits
from lazulite.serve.catalog import Generator
from lazulite.serve.choices import Choice, Part, Update
from lazulite.serve.planning import Conversation, Plan, Tools, plan_chat
from lazulite.serve.protocols.fields import (
    AS_TEXT_PART,
    Count,
    Effort,
    Fields,
    Json,
    Many,
    TopLogprobs,
    scored_token,
)
from lazulite.serve.protocols.openai import (
    BOOKKEEPING,
    CACHE_MARKS,
    Arguments,
    ChoicesBody,
    ChoicesWriter,
    Function,
    set_effort,
)


class _Text(Fields):
    harmless = CACHE_MARKS

    type: Literal["text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


class _Called(Fields):
    harmless = ("parsed_arguments",)

    name: str
    arguments: Arguments = {}


class _Call(Fields):
    harmless = ("index", *CACHE_MARKS)

    id: str = ""
    type: Literal["function"] = "function"
    function: _Called


class _Message(Fields):
    harmless = ("parsed", "annotations", "provider_specific_fields", *CACHE_MARKS)

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Many[Annotated[_Text, Field(discriminator="type")]], AS_TEXT_PART] | None = (
        None
    )
    name: str | None = None
    refusal: str = ""
    reasoning: str = ""
    reasoning_content: str = ""
    tool_calls: Many[_Call] = []
    tool_call_id: str | None = None

    def for_template(self) -> Json:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"A message with the role {self.role} needs content.")
        if self.tool_calls and self.role != "assistant":
            raise ValueError("Only a message with the role assistant can have tool_calls.")
        others = {
            "name": self.name,
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_calls": [call.model_dump() for call in self.tool_calls],
            "tool_call_id": self.tool_call_id,
        }
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": "".join(part.text for part in self.content or ()) or self.refusal,
            **{name: value for name, value in others.items() if value},
        }


class _Tool(Fields):
    harmless = CACHE_MARKS

    type: Literal["function"]
    function: Function


class _Allowed(Fields):
    mode: Literal["auto", "required"]
    tools: Many[_Tool]


class _AllowedTools(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: _Allowed


class ChatBody(ChoicesBody):
    harmless = (*BOOKKEEPING, "prediction")  # A prediction only makes a reply come sooner.
    neutral: ClassVar = {
        "store": (False,),
        "modalities": (["text"],),
        "verbosity": ("medium",),
        "cache_prompt": (True,),
    }

    messages: Annotated[Many[_Message], Field(min_length=1)]
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: Annotated[
        Many[Annotated[_Tool, Field(discriminator="type")]], Field(max_length=limits.TOOLS)
    ] = []
    tool_choice: Literal["auto", "none", "required"] | _Tool | _AllowedTools = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    chat_template_kwargs: Json = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    def writer(self, model: Generator) -> "_ChatWriter":
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true.")
        if self.add_generation_prompt is self.continue_final_message:
            raise ValueError(
                "add_generation_prompt must be the opposite of continue_final_message."
            )
        chat = Conversation(
            [message.for_template() for message in self.messages],
            self._tools(),
            self.response_format.enforced(),
            variables=self.chat_template_kwargs,
        )
        set_effort(chat, self.reasoning_effort, model)
        if self.continue_final_message:
            chat.continue_last_message()
        most = min(filter(None, (self.max_tokens, self.max_completion_tokens)), default=None)
        options = self.options(most, self.stop, self.top_logprobs if self.logprobs else None)
        return _ChatWriter(plan_chat(model, chat, self.n, options, stream=self.stream), self)

    def _tools(self) -> Tools:
        functions, choice = [tool.function.definition() for tool in self.tools], self.tool_choice
        if isinstance(choice, str):
            return Tools(functions, choice, None, self.parallel_tool_calls)
        if isinstance(choice, _Tool):
            return Tools(functions, "required", [choice.function.name], parallel=False)
        names = [tool.function.name for tool in choice.allowed_tools.tools]
        return Tools(functions, choice.allowed_tools.mode, names, self.parallel_tool_calls)


class _ChatWriter(ChoicesWriter):
    prefix, kinds = "chatcmpl-", ("chat.completion", "chat.completion.chunk")

    def __init__(self, plan: Plan, body: ChatBody) -> None:
        super().__init__(plan, body)
        self._has_logprobs = body.logprobs

    def whole_choice(self, choice: Choice) -> Json:
        calls = [_call(part, part.text) for part in choice.parts if part.kind == "call"]
        content = choice.text_of("text") or (None if calls else "")
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        if reasoning := choice.text_of("reasoning"):
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = calls
        return _entry(choice, self._scored(choice.logprobs), choice.finish_reason, message=message)

    def start(self) -> str:
        opening = {"role": "assistant", "content": ""}
        return "".join(self.chunk(_entry(choice, delta=opening)) for choice in self.plan.choices)

    def add(self, update: Update) -> str:
        choice, events = update.choice, ""
        logprobs = self._scored([update.logprobs]) if update.logprobs else None
        deltas = [_delta(choice, part, text) for part, text in update.additions]
        for delta in deltas or ([{}] if logprobs else []):
            events += self.chunk(_entry(choice, logprobs, delta=delta))
            logprobs = None
        if choice.finish_reason:
            events += self.chunk(_entry(choice, None, choice.finish_reason, delta={}))
        return events

    def _scored(self, tokens: list[Logprobs]) -> Json | None:
        if not self._has_logprobs:
            return None
        tokenizer = self.plan.model.tokenizer
        return {"content": [scored_token(tokenizer, token) for token in tokens], "refusal": None}


def _entry(
    choice: Choice, logprobs: Json | None = None, ending: str | None = None, **said: Json
) -> Json:
    return {"index": choice.index, **said, "logprobs": logprobs, "finish_reason": ending}


def _delta(choice: Choice, part: Part, text: str) -> Json:
    if part.kind != "call":
        return {"content" if part.kind == "text" else "reasoning_content": text}
    index = [other for other in choice.parts if other.kind == "call"].index(part)
    call = {"function": {"arguments": text}} if text else _call(part, "")
    return {"tool_calls": [{"index": index, **call}]}


def _call(part: Part, arguments: str) -> Json:
    function = {"name": part.name, "arguments": arguments}
    return {"id": f"call_{part.id}", "type": "function", "function": function}
