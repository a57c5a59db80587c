"""The text that a model has to write for a reply, found by asking its chat template.

A template writes a prompt for inference, and a history. The history need not continue the prompt:
it may move the system text, lack the prompt's opening `<think>`, or drop the reasoning. So the
template is also rendered with marks in place of texts, which shows where it puts each, if anywhere.
"""

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from difflib import SequenceMatcher
from functools import cached_property
from typing import Any, TypeVar

from lazulite.text import Tokenizer
from lazulite.text.messages import REASONING_FIELDS, Message

# Marks are digits, which no escaping or change of case alters.
_CONTEXT, _ANSWER, _THOUGHT, _REASONING, _CALL, _OTHER = (f"{n}90713826455" for n in range(1, 7))
_OPEN, _CLOSE = "<think>", "</think>"
_INLINE = re.compile(rf".*{_CLOSE}\s*|\s*{_OPEN}.*|", re.DOTALL)
_ONE_BLOCK = re.compile(rf"\s*(?:{_OPEN})?((?:(?!{_OPEN}|{_CLOSE}).)*){_CLOSE}\s*", re.DOTALL)
_EMPTY_BLOCK = re.compile(rf"\A\s*({_OPEN})?\s*{_CLOSE}\s*")
_PIECE = re.compile(r"<[^<>\s]*>|\[[^][\s]*\]|\w+|.", re.DOTALL)
_ALIGNED_PIECES = 200
_Items = TypeVar("_Items", str, list[str], list[int])


class Turn:
    """The point in a conversation at which the model replies.

    Attributes:
        prompt: The text that the model is given there at inference.
    """

    def __init__(
        self, tokenizer: Tokenizer, context: Sequence[Message], variables: Mapping[str, Any]
    ) -> None:
        self._tokenizer, self._context, self._variables = tokenizer, list(context), variables
        self.prompt = self._prompt(self._context)

    def written(self, reply: Message) -> tuple[str, str]:
        """What the model writes for `reply`, and what the template adds after the end token.

        The first lacks an end token only if the template has none for it.
        """
        text = self._complete(reply)
        ends = [match.end() for match in self._end_tokens.finditer(text)]
        stop, calls = len(text), reply.get("tool_calls")
        if len(ends) > 1 or (ends and calls):
            stop = len(text.removesuffix(self._epilogue(reply)))
        # An end token may also stand amid a reply, as between its reasoning and its answer.
        answer = _parts(reply)[2].strip()
        start = text.find(answer) + len(answer) if answer in text else 0
        ends = [end for end in ends if start <= end <= stop]
        if calls and not self._end_tokens.search(str(calls)):
            name = str(calls[-1].get("function", calls[-1]).get("name"))
            if (last_call := text.rfind(name, 0, stop)) >= 0:
                ends = [end for end in ends if end > last_call][:1]
        if ends:
            return text[: ends[-1]], text[ends[-1] :]
        return text[:stop] + self._late_ending(reply), ""

    def omits(self, index: int) -> bool:
        """Whether the prompt lacks the text of the context's message `index`."""
        if self._context[index].get("content", "").strip() in self.prompt:
            return False
        return _CONTEXT not in self._prompt(self._marked_context(index))

    def ignores(self, variable: str) -> bool:
        """Whether the prompt is the same without a variable, such as `tools`."""
        others = {name: value for name, value in self._variables.items() if name != variable}
        with contextlib.suppress(ValueError):
            return self._tokenizer.render_chat(self._context, **others) == self.prompt
        return False

    def span(self, index: int) -> tuple[int, int]:
        """Where the prompt has the context's reply `index`, with its end token."""
        context = self._context.copy()
        context[index] = _stand_in(context[index])
        other = self._prompt(context)
        start = shared_length(self.prompt, other)
        stop = len(self.prompt) - shared_length(self.prompt[start:][::-1], other[::-1])
        # The two may end alike within the end token.
        ends = (match.end() for match in self._end_tokens.finditer(self.prompt, start))
        return start, next((end for end in ends if end > stop), stop)

    def _complete(self, reply: Message) -> str:
        """The text that follows the prompt, and has every part of `reply`."""
        thought, reasoning, answer = _parts(reply)
        prefill, text = self._continuation(reply)
        is_plain = not (thought or reasoning or "tool_calls" in reply)
        lost = [] if is_plain and answer.strip() in text else self._lost(reply)
        repeats_a_tag = (self._in_thought and _OPEN in text) or (
            text.count(_CLOSE) > thought.count(_CLOSE)
        )
        if not (prefill or lost or (thought and repeats_a_tag)):
            return text
        if thought and reasoning:
            raise ValueError(f"It has reasoning both in {_OPEN} and in a field. Keep one.")
        if lost := [part for part in lost if part != "reasoning"]:
            raise ValueError(
                f"The chat template has no place for its {lost[0]}. Remove that from the data, "
                "or use a model whose template has one."
            )

        # A template that knows reasoning continues its own prompt when it is given some.
        bare = {name: value for name, value in reply.items() if name not in REASONING_FIELDS}
        block = _ONE_BLOCK.fullmatch(thought)
        if block or not thought:
            marked = bare | {"content": answer} | dict.fromkeys(REASONING_FIELDS, _REASONING)
            with contextlib.suppress(ValueError):
                prefill, text = self._continuation(marked)
                if _REASONING in text and not _ends_reasoning(prefill, text):
                    return text.replace(_REASONING, block[1].strip() if block else reasoning)
        if reasoning:
            thought = self._inline(reasoning)
        return self._with_thought(bare, thought, answer)

    def _inline(self, reasoning: str) -> str:
        knows_tags = self._in_thought or _CLOSE in "".join(self._tokenizer.chat_templates.values())
        if not knows_tags or self.prompt.rstrip().endswith(_CLOSE):
            raise ValueError(
                "The chat template leaves no place for its reasoning. Remove that field, or write "
                f'it into "content" as {_OPEN}...{_CLOSE}. If the template has a switch for '
                'thinking, set it in the row, as in "chat_template_kwargs": {"enable_thinking": '
                "true}."
            )
        return f"{_OPEN}\n{reasoning}\n{_CLOSE}\n\n"

    def _with_thought(self, reply: Message, thought: str, answer: str) -> str:
        """The reply with `thought` as it stands, less the opening that the prompt has written."""
        text = self._continuation({**reply, "content": answer})[1]
        if not (thought or self._in_thought):
            return text
        text = _EMPTY_BLOCK.sub("", text)
        if self._in_thought:
            thought = thought.lstrip().removeprefix(_OPEN) or _CLOSE
            return thought.removeprefix(self.prompt[len(self.prompt.rstrip()) :]) + text
        marked = self._continuation({**reply, "content": answer and _ANSWER})[1]
        at = max(_EMPTY_BLOCK.sub("", marked).find(_ANSWER), 0)
        return text[:at] + thought + text[at:]

    def _continuation(self, reply: Message) -> tuple[str, str]:
        """The end of the prompt that the history lacks, and the history from the reply on."""
        history = self._history(self._context, reply)
        if history.startswith(self.prompt):
            return "", history[len(self.prompt) :]
        # Only what follows the last message is compared, since what precedes it may be rewritten.
        context = self._marked_context(-1)
        prompt, history, other = (
            text.rpartition(_CONTEXT)[2]
            for text in (
                self._prompt(context),
                self._history(context, reply),
                self._history(context, _stand_in(reply)),
            )
        )
        if history.startswith(prompt):
            return "", history[len(prompt) :]
        asked, given = _aligned(prompt, history[: shared_length(history, other)])
        prefill, text = prompt[asked:], history[given:]
        return ("", text[len(prefill) :]) if text.startswith(prefill) else (prefill, text)

    def _lost(self, reply: Message) -> list[str]:
        """The parts of `reply` that the history lacks."""
        thought, reasoning, answer = _parts(reply)
        marked, marks = dict(reply), {}
        if thought:
            at = thought.index(_OPEN) + len(_OPEN) if thought.lstrip().startswith(_OPEN) else 0
            thought, marks[_THOUGHT] = thought[:at] + _THOUGHT + thought[at:], "reasoning"
        if reasoning:
            marked |= {name: _REASONING for name in REASONING_FIELDS if name in reply}
            marks[_REASONING] = "reasoning"
        if calls := reply.get("tool_calls"):
            names = [f"{_CALL}{index}0{_CALL}" for index in range(len(calls))]
            marked["tool_calls"] = list(map(_marked_call, calls, names))
            marks |= dict.fromkeys(names[:1], "tool call") | dict.fromkeys(
                names[1:], "further calls"
            )
        if answer.strip():
            answer, marks[_ANSWER] = _ANSWER, "text beside a tool call" if calls else "text"
        if thought or answer:
            marked["content"] = thought + answer
        history = self._history(self._context, marked)
        return [part for mark, part in marks.items() if mark not in history]

    def _epilogue(self, reply: Message) -> str:
        """What the template writes once a reply has ended, which may hold more end tokens."""
        after = self._history(self._context, _stand_in(reply)).rpartition(_OTHER)[2]
        return after[end.end() :] if (end := self._end_tokens.search(after)) else ""

    def _late_ending(self, reply: Message) -> str:
        """The end token of a template that closes a reply only when it opens the next turn."""
        following = {"role": "user", "content": _CONTEXT}
        if calls := reply.get("tool_calls"):
            following |= {"role": "tool", "tool_call_id": calls[0].get("id")}
        else:
            reply = _stand_in(reply)
        with contextlib.suppress(ValueError):
            tail = self._history(self._context, reply)[-len(_OTHER) :]
            later = self._prompt([*self._context, reply, following]).partition(_CONTEXT)
            _, found, gap = later[0].rpartition(tail)
            if found and later[1] and (end := self._end_tokens.search(gap)):
                return gap[: end.end()]
        return ""

    @property
    def _in_thought(self) -> bool:
        return self.prompt.rstrip().endswith(_OPEN)

    @cached_property
    def _end_tokens(self) -> re.Pattern[str]:
        names = (self._tokenizer.decode([end]) for end in sorted(self._tokenizer.eos_token_ids))
        return re.compile("|".join(re.escape(name) for name in names if name) or "(?!)")

    def _marked_context(self, index: int) -> list[Message]:
        context = self._context.copy()
        context[index] = {**context[index], "content": context[index].get("content", "") + _CONTEXT}
        return context

    def _prompt(self, context: Sequence[Message]) -> str:
        return self._tokenizer.render_chat(context, **self._variables)

    def _history(self, context: Sequence[Message], reply: Message) -> str:
        messages = [*context, reply]
        return self._tokenizer.render_chat(messages, add_generation_prompt=False, **self._variables)


def _parts(reply: Message) -> tuple[str, str, str]:
    """The reasoning that opens the content, with its tags; that of a field; and the answer."""
    content = reply.get("content", "")
    thought = match[0] if (match := _INLINE.match(content)) else ""
    reasoning = max(reply.get(name, "").strip() for name in REASONING_FIELDS)
    return thought, reasoning, content[len(thought) :]


def _ends_reasoning(prefill: str, text: str) -> bool:
    """Whether a prompt ends in the tag that follows the reasoning, as when thinking is off."""
    tags = [piece for piece in _PIECE.findall(prefill.rstrip())[-1:] if piece[0] in "<["]
    return any(tag in text.partition(_REASONING)[2] for tag in tags)


def _stand_in(reply: Message) -> Message:
    """A reply that has nothing in common with `reply` but what the template adds."""
    fields = {name: reply[name] and _OTHER for name in REASONING_FIELDS if name in reply}
    kept = {name: value for name, value in reply.items() if name != "tool_calls"}
    return kept | fields | {"content": _OTHER}


def _marked_call(call: Mapping[str, Any], mark: str) -> dict[str, Any]:
    function = call.get("function", call)
    marked = {**function, "name": mark, "arguments": function.get("arguments", {}) | {"mark": mark}}
    return {**call, "function": marked} if "function" in call else marked


def _aligned(prompt: str, header: str) -> tuple[int, int]:
    """The last places at which two texts have written the same tag or word."""
    first, second = _PIECE.findall(prompt), _PIECE.findall(header)
    shared = shared_length(first, second)
    ends = shared, shared
    skipped = [max(shared, len(pieces) - _ALIGNED_PIECES) for pieces in (first, second)]
    matcher = SequenceMatcher(None, first[skipped[0] :], second[skipped[1] :], autojunk=False)
    for i, j, size in matcher.get_matching_blocks():
        i, j = i + skipped[0], j + skipped[1]
        if any(len(piece) > 1 for piece in first[i : i + size]):
            ends = i + size, j + size
    return sum(map(len, first[: ends[0]])), sum(map(len, second[: ends[1]]))


def shared_length(first: _Items, second: _Items) -> int:
    """The length of the common prefix of two texts, or of two lists."""
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 (these are not paths)
