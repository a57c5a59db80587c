"""Parting a reply into reasoning, text and calls, as it is generated."""

import math
import re
from typing import Any, Literal, NamedTuple

from lazulite.text.dialects import values
from lazulite.text.dialects.dialect import Dialect
from lazulite.text.dialects.formats import CHANNELS, Expected, Stage
from lazulite.text.dialects.scanner import MalformedError, Parsing, Scanner, unmarked

TOOL_NAME = re.compile(r"[\w.:/-]*", re.ASCII)
_RECIPIENT = re.compile(r"to=functions\.([\w.:/-]+)", re.ASCII)
_ARGUMENT_KEYS = ("arguments", "parameters")
_LONG_CALL = 256  # characters


class Delta(NamedTuple):
    """More of a reply. A "call" has a tool's name, and "arguments" that join into JSON follow."""

    kind: Literal["reasoning", "text", "call", "arguments"]
    text: str


class Reader:
    """Reads the reply to a prompt that left off at `stage`.

    A call is held back until it is whole, and one that is malformed or names no tool is text. If
    the reader is `eager`, a call that is long or under a grammar is passed on as it comes.

    Attributes:
        is_reasoning: Whether the reply is in its reasoning now.
        is_done: Whether it has made the only call that it may.
    """

    def __init__(self, dialect: Dialect, stage: Stage, expected: Expected, *, eager: bool) -> None:
        self.is_reasoning, self.is_done = stage == "reasoning", False
        self._calls, self._thinking, self._expected = dialect.calls, dialect.thinking, expected
        self._scanner = Scanner(dialect.special)
        self._patience = math.inf if not eager else 0 if expected.is_enforced else _LONG_CALL
        self._ready: list[Delta] = []
        self._held: list[Delta] = []
        self._call_start = self._settled = 0
        self._space, self._drops_space = "", False
        has_channels = dialect.thinking is CHANNELS and stage != "text"
        self._parser = self._messages() if has_channels else self._reply(stage)

    def add(self, text: str, token: int | None = None) -> list[Delta]:
        """What is now known, given a token and its text. A special token has none."""
        self._scanner.add(text, token)
        next(self._parser, None)
        ready, self._ready = self._ready, []
        return ready

    def finish(self) -> list[Delta]:
        """What was held back, once the reply has ended."""
        self._scanner.ended = True
        ready = self.add("")
        is_text = self._space and not self.is_reasoning
        return [*ready, Delta("text", self._space)] if is_text else ready

    def _reply(self, stage: Stage) -> Parsing[None]:
        scanner, thinking, closer = self._scanner, self._thinking, ""
        is_reasoning = stage == "reasoning"
        if thinking and stage in ("open", "answer"):
            is_reasoning = yield from scanner.accept(thinking.start)
        if thinking and is_reasoning:
            yield from self._reasoning(thinking.end)
            if thinking.answer_end and (yield from scanner.accept(thinking.answer_start)):
                closer = thinking.answer_end

        ends = [closer] if closer else []
        if self._expected.tools and stage != "text":
            yield from self._run_of_calls()
        # The strings in a reply that is JSON may hold anything.
        if self._expected.tools and self._expected.schema is None:
            ends += self._calls.triggers
        while not self.is_done and (found := (yield from scanner.until(ends, self._say))):
            if found == closer:
                yield from scanner.expect(closer)
            elif not (yield from self._run_of_calls()):
                self._say((yield from scanner.take()))

    def _reasoning(self, end: str) -> Parsing[None]:
        self.is_reasoning = self._drops_space = True
        if (yield from self._scanner.until([end], self._say)):
            yield from self._scanner.expect(end)
            self.is_reasoning, self._space, self._drops_space = False, "", True

    def _messages(self) -> Parsing[None]:
        """A reply as messages, whose headers name a channel and perhaps a tool."""
        scanner, end = self._scanner, "<|end|>"
        while not self.is_done:
            start, pieces = scanner.at, list[str]()
            if not (yield from scanner.until(["<|message|>"], pieces.append)):
                if scanner.marked("<|channel|>") not in "".join(pieces):
                    self._say("".join(pieces))
                return
            yield from scanner.expect("<|message|>")
            header = scanner.text[start : scanner.at]
            recipient = _RECIPIENT.search(header)
            if recipient and (yield from self._attempt(self._addressed_call(recipient[1]))):
                yield from scanner.accept("<|call|>")
            elif "analysis" in header and not recipient:
                yield from self._reasoning(end)
            elif "final" in header and self._expected.schema is not None:
                yield from scanner.until([], self._say)
            else:
                yield from scanner.until([end], self._say)
            yield from scanner.accept(end)
            yield from scanner.accept("<|start|>assistant")

    def _addressed_call(self, name: str) -> Parsing[None]:
        self._begin(name)
        yield from values.json_object(self._scanner, self._argue)

    def _run_of_calls(self) -> Parsing[bool]:
        """Read as many calls as follow. Were there any?"""
        calls, start = self._calls, self._scanner.at
        opener = calls.start
        if calls.alias and (yield from self._scanner.accept(calls.alias)):
            opener = opener.removeprefix(calls.trigger)
        if not (yield from self._attempt(self._call(opener))):
            self._scanner.at = start
            return False
        while not self.is_done:
            yield from self._scanner.skip(calls.after)
            if not (yield from self._attempt(self._call(calls.between or ""))):
                break
        yield from self._scanner.skip(calls.end)
        return True

    def _attempt(self, call: Parsing[None]) -> Parsing[bool]:
        """Read one call, or else go back to what has not been passed on."""
        self._call_start = self._settled = self._scanner.at
        try:
            yield from call
        except MalformedError:
            self._held, self._scanner.at = [], self._settled
            return self._settled > self._call_start
        self._release()
        self.is_done = not self._expected.parallel
        return True

    def _call(self, opener: str) -> Parsing[None]:
        scanner, calls = self._scanner, self._calls
        yield from scanner.expect(opener + calls.before)
        if calls.key is not None:
            yield from self._object_call()
            return
        yield from scanner.after_space()
        name = yield from scanner.run(TOOL_NAME)
        self._begin(name)
        if calls.identifier and (yield from scanner.accept(calls.identifier)):
            yield from scanner.run(TOOL_NAME)
        yield from scanner.expect(calls.middle)
        yield from calls.syntax.read(scanner, self._expected.tools[name], self._argue)

    def _object_call(self) -> Parsing[None]:
        """A JSON object with a name and arguments, in either order."""
        scanner = self._scanner
        fields: dict[str, Any] = {}
        is_streamed = False

        def field() -> Parsing[None]:
            nonlocal is_streamed
            key = str((yield from values.literal(scanner)))
            yield from scanner.expect(":")
            is_object = (yield from scanner.after_space()) == "{"
            if key in _ARGUMENT_KEYS and is_object and "name" in fields and not is_streamed:
                is_streamed = True
                self._begin(fields["name"])
                yield from values.json_object(scanner, self._argue)
            else:
                fields[key] = yield from values.literal(scanner)

        yield from scanner.expect("{")
        yield from values.listed(scanner, field, "}")
        if not is_streamed:
            arguments = next((fields[key] for key in _ARGUMENT_KEYS if key in fields), None) or {}
            if isinstance(arguments, str):
                arguments = values.parsed(arguments)
            if not isinstance(arguments, dict):
                raise MalformedError
            self._begin(fields.get("name"))
            self._argue(values.as_json(arguments))

    def _begin(self, name: object) -> None:
        if not isinstance(name, str) or name not in self._expected.tools:
            raise MalformedError
        self._held = [Delta("call", name)]

    def _argue(self, text: str) -> None:
        if text := unmarked(text):
            self._held.append(Delta("arguments", text))
        if self._scanner.at - self._call_start > self._patience:
            self._release()

    def _release(self) -> None:
        self._ready += self._held
        self._held, self._settled = [], self._scanner.at
        self._space, self._drops_space = "", True

    def _say(self, text: str) -> None:
        """Pass on text or reasoning, without the whitespace that only sets it off from the rest."""
        text = self._space + unmarked(text)
        if self._drops_space:
            text = text.lstrip()
        may_be_margin = self.is_reasoning or self._expected.tools
        said = text.rstrip() if may_be_margin else text
        self._space = text[len(said) :]
        if said:
            self._drops_space = False
            self._ready.append(Delta("reasoning" if self.is_reasoning else "text", said))
