"""From text and rows to tokens, and to which of them the model is to predict."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lazulite.text import Tokenizer
from lazulite.text.messages import REASONING_FIELDS, Message
from lazulite.train.language.replies import Turn, shared_length
from lazulite.train.language.rows import Row, is_label

_LOOKBACK = 256
# OpenAI's name for whether a reply is trained, and those of other trainers.
_SWITCHES = ("weight", "train", "training", "loss")


@dataclass
class Example:
    """Tokens, whether the loss counts each, and what the user should know about them."""

    tokens: list[int] = field(default_factory=list)
    is_target: list[bool] = field(default_factory=list)
    notes: set[str] = field(default_factory=set)
    # How many tokens are left if those after the last reply's end token are cut.
    needed: int = 0

    def add(self, tokens: Sequence[int], is_target: bool) -> None:
        """Append `tokens`."""
        self.tokens += tokens
        self.is_target += [is_target] * len(tokens)


def encode_blocks(tokenizer: Tokenizer, blocks: Iterable[str]) -> Iterator[tuple[str, list[int]]]:
    """The pieces of one text, each with its share of that text's tokens."""
    for index, block in enumerate(blocks):
        yield block, _continuation(tokenizer, block) if index else tokenizer.encode_prompt(block)


def _continuation(tokenizer: Tokenizer, text: str) -> list[int]:
    """The tokens of `text` amid a longer one: with no BOS, and no space put before it."""
    for anchor in ("\n", "0"):
        lead = tokenizer.encode(anchor, add_special_tokens=False)
        tokens = tokenizer.encode(anchor + text, add_special_tokens=False)
        if tokens[: len(lead)] == lead:
            return tokens[len(lead) :]
    return tokenizer.encode(text, add_special_tokens=False)


def encode_row(
    tokenizer: Tokenizer, row: Row, most: float = math.inf, mask_prompt: bool = True
) -> list[Example]:
    """A row's examples, in which each reply follows the very tokens that `generate` would read.

    A conversation is followed only until a prompt has more than `most` tokens.
    """
    if "messages" in row:
        variables = row.get("variables", {})
        return _conversation(tokenizer, row["messages"], variables, most, mask_prompt)
    example = Example()
    if "text" in row:
        if not row["text"].strip():
            return []
        example.add(_ended(tokenizer, tokenizer.encode_prompt(row["text"])), True)
    elif tokenizer.chat_template is not None:
        turns = {"user": row["prompt"], "assistant": row["completion"]}
        messages = [{"role": role, "content": content} for role, content in turns.items()]
        return _conversation(tokenizer, messages, {}, most, mask_prompt)
    else:
        example.add(tokenizer.encode_prompt(row["prompt"]), not mask_prompt)
        completion = _following(tokenizer, row["prompt"], row["completion"])
        example.add(_ended(tokenizer, completion), True)
    example.needed = len(example.tokens)
    return [example]


def _conversation(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    variables: Mapping[str, Any],
    most: float,
    mask_prompt: bool,
) -> list[Example]:
    """A reply joins the example before it if its prompt begins with all of that one's tokens."""
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    trained = [index for index in replies if _is_trained(messages[index], index)]
    examples: list[Example] = []
    start = 0
    for index in filter(None, trained):
        turn = Turn(tokenizer, messages[:index], variables)
        for earlier in range(start, index):
            if earlier not in replies and turn.omits(earlier):
                raise ValueError(
                    f"The chat template leaves message {earlier + 1} "
                    f"({messages[earlier]['role']}) out of the prompt. Remove it, or move its "
                    "text into a message that the template takes."
                )
        start, prompt = index, tokenizer.encode(turn.prompt, add_special_tokens=False)
        counted = shared_length(examples[-1].tokens, prompt) if examples else 0
        if not examples or counted < len(examples[-1].tokens):
            examples.append(Example())
        example = examples[-1]
        example.add(prompt[len(example.tokens) : counted], False)
        example.add(prompt[counted:], not mask_prompt)
        if not mask_prompt:
            # Each reply before this one has been trained as the model writes it, or is never to be.
            before = [earlier for earlier in replies if earlier < index]
            for earlier in before if len(examples) > 1 else set(before) - set(trained):
                first, last = _token_span(tokenizer, turn, earlier, prompt)
                for place in range(max(first, counted), last):
                    example.is_target[place] = False
        if len(prompt) > most:
            example.needed = len(prompt)
            break

        try:
            reply, after = turn.written(messages[index])
        except ValueError as error:
            raise ValueError(f"Message {index + 1} cannot be trained. {error}") from None
        example.add(_ended(tokenizer, _following(tokenizer, turn.prompt, reply)), True)
        example.needed = len(example.tokens)
        example.notes.update(_unread(messages[index], reply))
        if index == trained[-1]:
            example.add(_following(tokenizer, turn.prompt + reply, after), not mask_prompt)
            unused = [name for name in ("tools", "documents") if name in variables]
            example.notes |= {
                f'given "{name}", which the chat template does not show to the model'
                for name in filter(turn.ignores, unused)
            }
    if examples and trained[0] == 0:
        examples[0].notes.add("opened by a reply, which has no prompt and so is only read")
    return examples


def _is_trained(reply: Message, index: int) -> bool:
    for name in _SWITCHES:
        if reply.get(name, 1) not in (0, 1):
            raise ValueError(
                f'Message {index + 1} has "{name}": {reply[name]!r:.40}. '
                "Give 1 to train on a reply, or 0 to have it only read."
            )
    if not all(reply.get(name, 1) for name in _SWITCHES):
        return False
    if "content" not in reply and not any(map(reply.get, ("tool_calls", *REASONING_FIELDS))):
        raise ValueError(f'Message {index + 1} has null as its "content", and no tool call.')
    return True


def _unread(message: Message, written: str) -> Iterator[str]:
    for name, text in message.items():
        is_known = name in ("role", "content", *REASONING_FIELDS) or is_label(name)
        if not is_known and isinstance(text, str) and text.strip() not in written:
            yield f"with {json.dumps(name):.40} in a reply, which is not read"


def _token_span(tokenizer: Tokenizer, turn: Turn, index: int, prompt: list[int]) -> list[int]:
    """Where the tokens of the turn's prompt have its reply `index`."""
    heads = (turn.prompt[:place] for place in turn.span(index))
    return [
        shared_length(tokenizer.encode(head, add_special_tokens=False), prompt) for head in heads
    ]


def _following(tokenizer: Tokenizer, before: str, text: str) -> list[int]:
    """The tokens of `text` after those of `before`, into which none is merged."""
    if not text:
        return []
    # No token reaches back over many words, so a long conversation need not be encoded again.
    far = max(len(before) - _LOOKBACK, 0)
    lead = before[max(before.rfind(" ", 0, far), before.rfind("\n", 0, far), 0) :]
    known = tokenizer.encode(lead, add_special_tokens=False)
    joined = tokenizer.encode(lead + text, add_special_tokens=False)
    if joined[: len(known)] == known:
        return joined[len(known) :]
    return _continuation(tokenizer, text)


def _ended(tokenizer: Tokenizer, tokens: list[int]) -> list[int]:
    """With an end token last, so that the model learns to stop."""
    end = tokenizer.eos_token_id
    if end is None:
        end = min(tokenizer.eos_token_ids, default=None)
    if end is None or not tokenizer.eos_token_ids.isdisjoint(tokens[-1:]):
        return tokens
    return [*tokens, end]
