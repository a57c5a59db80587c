"""What OpenAI's routes for text have in common."""

import time
from abc import abstractmethod
from typing import Annotated, ClassVar, Literal, TypeAlias

from pydantic import BeforeValidator, Field
from pydantic_core import from_json

from lazulite.serve import limits
from lazulite.serve.catalog import Generator
from lazulite.serve.choices import Choice
from lazulite.serve.errors import ApiError
from lazulite.serve.planning import Conversation, Plan
from lazulite.serve.protocols.fields import (
    Effort,
    Fields,
    GenerationBody,
    Json,
    StopStrings,
    Writer,
)
from lazulite.serve.wire import event, new_id

# They say who is asking, or how OpenAI's own service should bill, route and cache.
BOOKKEEPING = (
    *("user", "metadata", "safety_identifier", "service_tier", "client_metadata"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_control"),
)
CACHE_MARKS = ("cache_control", "prompt_cache_breakpoint")


def _decoded_arguments(value: object) -> object:
    """A model may have been cut off in a call, and the conversation must be able to go on."""
    if not isinstance(value, str):
        return value
    try:
        decoded = from_json(value.strip() or "{}", allow_inf_nan=False)
    except ValueError:
        decoded = None
    return decoded if isinstance(decoded, dict) else {"arguments": value}


Arguments: TypeAlias = Annotated[Json, BeforeValidator(_decoded_arguments)]


class Function(Fields):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def definition(self) -> Json:
        """What the chat template is given."""
        return self.model_dump(include=set(Function.model_fields), exclude_none=True)


class Format(Fields):
    """The form of a reply's text. A schema is enforced, with or without `strict`."""

    harmless = ("name", "description", "strict")

    type: Literal["text", "json_object", "json_schema"] = "json_schema"
    schema_: Json | None = Field(default=None, alias="schema")
    json_schema: "Format | None" = None

    def enforced(self) -> Json | None:
        schema = (self.json_schema or self).schema_
        if self.type == "text" and schema is not None:
            raise ValueError("A format of the type text cannot have a schema.")
        if self.type == "json_schema" and schema is None:
            raise ValueError("A format of the type json_schema needs a schema.")
        return {"type": "object"} if self.type == "json_object" and schema is None else schema


class StreamOptions(Fields):
    harmless = ("include_obfuscation",)
    neutral: ClassVar = {"continuous_usage_stats": (False,)}

    include_usage: bool = False


class ChoicesBody(GenerationBody):
    """A request whose response has a list of choices."""

    n: Annotated[int, Field(ge=1, le=limits.CHOICES)] = 1
    stop: StopStrings = []
    stream_options: StreamOptions = StreamOptions()
    response_format: Format = Format(type="text")


class ChoicesWriter(Writer):
    """The frame of such a response, and of its chunks."""

    prefix: ClassVar[str]
    kinds: ClassVar[tuple[str, str]]  # of the whole, and of a chunk

    def __init__(self, plan: Plan, body: ChoicesBody) -> None:
        super().__init__(plan)
        self._has_usage = body.stream_options.include_usage
        self._head = {
            "id": new_id(self.prefix),
            "created": int(time.time()),
            "model": plan.model.name,
        }

    @abstractmethod
    def whole_choice(self, choice: Choice) -> Json: ...

    def whole(self) -> Json:
        choices = [self.whole_choice(choice) for choice in self.plan.choices]
        return self._head | {"object": self.kinds[0], "choices": choices, "usage": self.usage()}

    def chunk(self, *choices: Json, usage: Json | None = None) -> str:
        tail = {"usage": usage} if self._has_usage else {}
        return event({**self._head, "object": self.kinds[1], "choices": choices, **tail})

    def finish(self) -> str:
        return (self.chunk(usage=self.usage()) if self._has_usage else "") + "data: [DONE]\n\n"

    def fail(self, error: ApiError) -> str:
        return event(error.for_openai())

    def usage(self) -> Json:
        usage = self.plan.usage
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.generated,
            "total_tokens": usage.prompt + usage.generated,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        }


def set_effort(chat: Conversation, effort: Effort | None, model: Generator) -> None:
    """The two lowest efforts turn reasoning off, and the others turn it on."""
    if effort is None:
        return
    chat.reasoning = effort not in ("none", "minimal")
    if chat.reasoning and model.dialect.thinking is None:
        raise ValueError(f"{model.name} does not reason, so it has no reasoning effort to set.")
    chat.effort = effort if chat.reasoning else "low"
