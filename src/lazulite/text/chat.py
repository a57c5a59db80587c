"""A conversation that keeps its cache between turns."""

import bisect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Unpack

from lazulite.models import LanguageModel
from lazulite.text.generation import Options, Piece, PromptCache, stream_generate
from lazulite.text.messages import Message, is_instruction, variables_of
from lazulite.text.reply import USUAL_MAX_TOKENS
from lazulite.text.tokenizer import Tokenizer


class Chat:
    """A conversation with a model, which reads only what is new at each turn.

    Args:
        model: A model from `load`.
        tokenizer: Its tokenizer, which needs a chat template.
        messages: How the conversation opens, such as with a system message.
        template_variables: Further variables for the chat template.
        options: As for `stream_generate`.

    Attributes:
        messages: The conversation so far. It may be edited between turns.
        options, template_variables: Those of the next turn. They may be edited too.
    """

    def __init__(
        self,
        model: LanguageModel,
        tokenizer: Tokenizer,
        messages: Sequence[Message] = (),
        *,
        template_variables: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> None:
        self.messages = list(messages)
        self._model = model
        self._tokenizer = tokenizer
        self.template_variables = variables_of(messages) | dict(template_variables or {})
        self.options = options
        self._cache = PromptCache(
            model, kv_bits=options.get("kv_bits"), draft_model=options.get("draft_model")
        )

    def stream(self, text: str) -> Iterator[Piece]:
        """Say `text`, and yield the reply. One that is broken off is kept as far as it came."""
        asked = [*self.messages, {"role": "user", "content": text}]
        prompt = self._prompt(asked)
        reply = {"role": "assistant", "content": ""}
        for piece in stream_generate(
            self._model, self._tokenizer, prompt, cache=self._cache, **self.options
        ):
            if piece.generation_tokens == 1:
                self.messages = [*asked, reply]
            reply["content"] += piece.text
            yield piece

    def send(self, text: str) -> str:
        """Say `text`, and return the reply."""
        return "".join(piece.text for piece in self.stream(text))

    def make_room(self, text: str) -> list[Message]:
        """If the context is too full for `text` and a reply, drop the oldest turns and return them.

        System messages stay. Half of the context is freed, since what is kept must be read again.
        Nothing is dropped if `text` would not fit even so.
        """
        context, new = self._model.context_length, {"role": "user", "content": text}
        limit = self.options.get("max_tokens", USUAL_MAX_TOKENS)
        room = min(limit if limit and limit > 0 else USUAL_MAX_TOKENS, context // 4)
        if len(self._prompt([*self.messages, new])) + room <= context:
            return []

        def kept(start: int) -> list[Message]:
            return [*filter(is_instruction, self.messages[:start]), *self.messages[start:]]

        def length(start: int) -> int:
            return len(self._prompt([*kept(start), new]))

        end = len(self.messages)
        if length(end) >= context:
            return []
        turns = [index for index, message in enumerate(self.messages) if message["role"] == "user"]
        first = bisect.bisect_left(turns, True, key=lambda start: length(start) <= context // 2)
        start = [*turns, end][first]
        dropped = [message for message in self.messages[:start] if not is_instruction(message)]
        self.messages = kept(start)
        return dropped

    def _prompt(self, messages: Sequence[Message]) -> list[int]:
        return self._tokenizer.apply_chat_template(messages, **self.template_variables)
