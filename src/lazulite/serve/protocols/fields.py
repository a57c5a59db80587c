"""What the bodies of all requests share. A field that is not declared is refused."""

import codecs
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Annotated, Any, ClassVar, Literal, Self, TypeAlias, TypeVar

import pydantic
import pydantic_core
from pydantic import BeforeValidator, Field

from lazulite.engine import Logprobs
from lazulite.serve import limits
from lazulite.serve.catalog import Generator
from lazulite.serve.choices import Part, Update
from lazulite.serve.errors import ApiError
from lazulite.serve.planning import Plan
from lazulite.text import Tokenizer

_T = TypeVar("_T")

Json: TypeAlias = dict[str, Any]
# Listing every fault of a large body would take seconds, so only the first is found.
Many: TypeAlias = Annotated[list[_T], Field(max_length=limits.ITEMS, fail_fast=True)]
_MOST_FIELDS = 256

_IMPOSSIBLE = -9999.0  # OpenAI's log-probability where JSON has no number


def or_text(wrap: Callable[[str], object] = lambda text: text) -> BeforeValidator:
    """Lets a string stand for a list of one item."""
    return BeforeValidator(lambda value: [wrap(value)] if isinstance(value, str) else value)


def _several(value: object) -> object:
    """One text, or one list of token ids, as a list of such."""
    is_tokens = isinstance(value, list) and value and isinstance(value[0], int)
    return [value] if is_tokens or isinstance(value, str) else value


AS_TEXT_PART = or_text(lambda text: {"type": "text", "text": text})
Count: TypeAlias = Annotated[int, Field(ge=1, lt=2**63)]
TopLogprobs: TypeAlias = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)]
StopStrings: TypeAlias = Annotated[
    Many[Annotated[str, Field(min_length=1, max_length=limits.STOP_LENGTH)]],
    Field(max_length=limits.STOP_STRINGS),
    or_text(),
]
Texts: TypeAlias = Annotated[
    Many[str | Annotated[list[int], Field(fail_fast=True)]],
    Field(min_length=1, max_length=limits.TEXTS),
    BeforeValidator(_several),
]
Effort: TypeAlias = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Fields(pydantic.BaseModel):
    """A JSON object, in which null is the same as leaving a field out.

    Attributes:
        harmless: Fields that change no reply, whatever their value.
        neutral: Fields that are not supported, with the values at which they ask for nothing.
    """

    model_config = pydantic.ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
    harmless: ClassVar[Iterable[str]] = ()
    neutral: ClassVar[dict[str, tuple[object, ...]]] = {}

    @classmethod
    def checked(cls, given: object) -> Self:
        """The fields of a JSON value, or an error that names the one at fault."""
        try:
            return cls.model_validate(given)
        except pydantic.ValidationError as error:
            raise _explained(error, given) from None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_the_harmless(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        if len(given) > _MOST_FIELDS:
            raise ValueError(f"No object has {len(given)} fields")
        return {
            name: value
            for name, value in given.items()
            if value is not None
            and name not in cls.harmless
            and value not in cls.neutral.get(name, ())
        }


class Body(Fields):
    """A whole request."""

    model: str | None = None

    @classmethod
    def parse(cls, raw: bytes | bytearray) -> Self:
        try:
            text = raw.removeprefix(codecs.BOM_UTF8)
            given = pydantic_core.from_json(text, allow_inf_nan=False, cache_strings="keys")
        except ValueError as error:
            raise ApiError(400, f"The body is not valid JSON: {error}.") from None
        return cls.checked(given)


class Writer(ABC):
    """Writes a plan's choices in a protocol, whole or as events."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    @abstractmethod
    def whole(self) -> Json: ...
    @abstractmethod
    def start(self) -> str: ...
    @abstractmethod
    def add(self, update: Update) -> str: ...
    @abstractmethod
    def finish(self) -> str: ...
    @abstractmethod
    def fail(self, error: ApiError) -> str: ...


class PartWriter(Writer):
    """For a protocol in which each part of one choice opens, grows and closes."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.choice, self._open = plan.choices[0], -1

    def add(self, update: Update) -> str:
        events = ""
        for part, text in update.additions:
            if self._open < 0 or part is not self.choice.parts[self._open]:
                events += self._close_last()
                self._open += 1
                events += self.open(self._open, part)
            events += self.extend(self._open, part, text) if text else ""
        return events + (self._close_last() if self.choice.finish_reason else "")

    def _close_last(self) -> str:
        return "" if self._open < 0 else self.close(self._open, self.choice.parts[self._open])

    @abstractmethod
    def open(self, index: int, part: Part) -> str: ...
    @abstractmethod
    def extend(self, index: int, part: Part, text: str) -> str: ...
    @abstractmethod
    def close(self, index: int, part: Part) -> str: ...


class GenerationBody(Body):
    """A request for text, with the settings that every such route takes."""

    stream: bool = False
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = Field(
        None, validation_alias=pydantic.AliasChoices("repetition_penalty", "repeat_penalty")
    )
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    logit_bias: dict[
        Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
    ] = Field(default={}, fail_fast=True)
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    ignore_eos: bool = False
    regex: str | None = None
    grammar: str | None = None

    @abstractmethod
    def writer(self, model: Generator) -> Writer:
        """Plan the reply, and return what will write it."""

    def options(
        self, max_tokens: int | None, stop: Iterable[str] = (), logprobs: int | None = None
    ) -> Json:
        """The keywords for `Reply`."""
        alike = ("top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
        return {
            name: getattr(self, name) for name in (*alike, "ignore_eos", "regex", "grammar")
        } | {
            "max_tokens": max_tokens,
            "stop": list(stop),
            "logprobs": logprobs,
            "temp": self.temperature,
            "top_k": self.top_k and max(self.top_k, 0),
            "logit_bias": {int(token): bias for token, bias in self.logit_bias.items()} or None,
            "seed": self.seed and self.seed % 2**64,
        }


def scored_token(tokenizer: Tokenizer, logprobs: Logprobs) -> Json:
    """A token and the best in its place, as OpenAI lists them."""

    def entry(token: int, logprob: float) -> Json:
        spelling = tokenizer.token_bytes(token)
        text = spelling.decode(errors="backslashreplace")
        return {"token": text, "logprob": finite(logprob), "bytes": list(spelling)}

    best = [entry(*alternative) for alternative in logprobs.top]
    return entry(logprobs.token, logprobs.logprob) | {"top_logprobs": best}


def finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else _IMPOSSIBLE


def _explained(error: pydantic.ValidationError, given: object) -> ApiError:
    """The deepest of pydantic's complaints, which in a union is about the likeliest member."""
    complaints = [(_path(c["loc"], given, c["type"]), c) for c in error.errors(include_url=False)]
    path, complaint = max(complaints, key=lambda pair: len(pair[0]))
    name = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)[1:]
    if complaint["type"] == "extra_forbidden":
        message = f"{name} is not supported. Leave it out."
    elif complaint["type"] == "union_tag_invalid":
        found = complaint["ctx"]
        message = f"{name}: {found['tag']!r} is not supported, only {found['expected_tags']}."
    elif complaint["type"] in ("model_type", "model_attributes_type"):
        message = f"{name or 'The body'} must be a JSON object."
    else:
        cause = complaint["msg"].removeprefix("Value error, ").removesuffix(".")
        message = f"{name}: {cause}." if name else f"{cause}."
    return ApiError(400, message, param=name[:100] or None)


def _path(location: tuple[int | str, ...], value: Any, kind: str) -> list[int | str]:
    """The steps of a location that are in the request. The others name members of unions."""
    path: list[int | str] = []
    for step in location[:-1] if kind == "missing" else location:
        is_key = isinstance(value, dict) and step in value
        if is_key or (isinstance(value, list) and isinstance(step, int)):
            path.append(step)
            value = value[step]
    return [*path, location[-1]] if kind == "missing" else path
