"""Replies as they grow: from an engine's pieces to the parts that every protocol reports."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from lazulite.engine import Logprobs
from lazulite.serve.wire import new_id
from lazulite.text.dialects import Delta, Reader
from lazulite.text.reply import Piece, Reply
from lazulite.text.stopping import StopStrings


@dataclass(eq=False)
class Part:
    """A stretch of reasoning or of text, or a call, whose text is its arguments as JSON."""

    kind: Literal["reasoning", "text", "call"]
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    id: str = field(default_factory=lambda: new_id(""))

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Update(NamedTuple):
    """What one token added to a choice. It is the last if the choice now has a finish reason."""

    choice: "Choice"
    additions: list[tuple[Part, str]]
    logprobs: Logprobs | None


class Budget(NamedTuple):
    """The most tokens of reasoning, and how to make the reply that goes on after `closer`."""

    tokens: int
    closer: list[tuple[str, int]]
    resume: Callable[[list[int]], Reply | None]


class Choice:
    """One reply of a response.

    Args:
        index: Its place among the choices.
        reply: The engine's request for it.
        reader: Finds its reasoning and its calls, if it may have any.
        stops: The stop strings that `reply` does not look for, since they count only in text.
        budget: When to end its reasoning.
    """

    def __init__(
        self,
        index: int,
        reply: Reply,
        reader: Reader | None = None,
        stops: Sequence[str] = (),
        budget: Budget | None = None,
    ) -> None:
        self.index, self.reply, self.budget = index, reply, budget
        self.prompt = reply.request.prompt
        self.parts: list[Part] = []
        self.tokens: list[int] = []
        self.logprobs: list[Logprobs] = []
        self.cached_tokens = self.reasoning_tokens = self._placed = 0
        self.finish_reason: Literal["stop", "length", "tool_calls"] | None = None
        self.stop_string: str | None = None
        self._reader, self._stops = reader, StopStrings(stops)

    @property
    def is_over_budget(self) -> bool:
        """Whether it is still reasoning, and should stop."""
        if self.budget is None or self._reader is None or self.finish_reason:
            return False
        return self._reader.is_reasoning and self.reasoning_tokens >= self.budget.tokens

    def text_of(self, kind: str) -> str:
        return "".join(part.text for part in self.parts if part.kind == kind)

    def add(self, piece: Piece) -> Update:
        """Take in the next token."""
        if not self.tokens:
            self.cached_tokens = piece.cached_tokens
        additions = self.read(piece.text, piece.token)
        ending = piece.finish_reason
        if self._reader is not None and self._reader.is_done:
            ending = "stop"
        if ending or self._stops.found:
            additions += self.finish(ending or "stop")
            self.stop_string = self._stops.found or piece.stop_string
        is_end_token = ending == "stop" and piece.token in self.reply.request.stop_tokens
        if logprobs := None if is_end_token else piece.logprobs:
            self.logprobs.append(logprobs)
        if additions:
            # A token that was held back counts toward the part that it turned out to be in.
            additions[-1][0].logprobs += self.logprobs[self._placed :]
            self._placed = len(self.logprobs)
        return Update(self, additions, logprobs)

    def read(self, text: str, token: int) -> list[tuple[Part, str]]:
        """Take in a token, which the model need not have chosen itself."""
        self.tokens.append(token)
        if self._reader is None:
            return self._extend("text", text)
        was_reasoning = self._reader.is_reasoning
        deltas = self._reader.add(text, token)
        self.reasoning_tokens += was_reasoning or self._reader.is_reasoning
        return self._place(deltas)

    def finish(self, reason: Literal["stop", "length"]) -> list[tuple[Part, str]]:
        """End it, and return what was held back."""
        additions = self._place(self._reader.finish()) if self._reader else []
        additions += self._extend("text", self._stops.finish())
        self.finish_reason = "stop" if self._stops.found else reason
        if self.finish_reason == "stop" and any(part.kind == "call" for part in self.parts):
            self.finish_reason = "tool_calls"
        return additions

    def _place(self, deltas: list[Delta]) -> list[tuple[Part, str]]:
        additions = []
        for kind, text in deltas:
            if self._stops.found:
                break
            if kind == "call":
                additions += self._extend("text", self._stops.finish())
                self.parts.append(Part("call", text))
                additions.append((self.parts[-1], ""))
            elif kind == "arguments":
                additions += self._extend("call", text)
            else:
                additions += self._extend(kind, self._stops.add(text) if kind == "text" else text)
        return additions

    def _extend(
        self, kind: Literal["reasoning", "text", "call"], text: str
    ) -> list[tuple[Part, str]]:
        if not text:
            return []
        if not self.parts or self.parts[-1].kind != kind:
            self.parts.append(Part(kind))
        self.parts[-1].pieces.append(text)
        return [(self.parts[-1], text)]
