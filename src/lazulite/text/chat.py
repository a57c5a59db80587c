"""A conversation that keeps its cache between turns."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Unpack

from lazulite.models import LanguageModel
from lazulite.text.generation import Options, Piece, PromptCache, stream_generate
from lazulite.text.messages import Message, variables_of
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
        self._variables = variables_of(messages) | dict(template_variables or {})
        self._options = options
        self._cache = PromptCache(
            model, kv_bits=options.get("kv_bits"), draft_model=options.get("draft_model")
        )

    def stream(self, text: str) -> Iterator[Piece]:
        """Say `text`, and yield the reply. One that is broken off is kept as far as it came."""
        asked = [*self.messages, {"role": "user", "content": text}]
        prompt = self._tokenizer.apply_chat_template(asked, **self._variables)
        reply = {"role": "assistant", "content": ""}
        for piece in stream_generate(
            self._model, self._tokenizer, prompt, cache=self._cache, **self._options
        ):
            if piece.generation_tokens == 1:
                self.messages = [*asked, reply]
            reply["content"] += piece.text
            yield piece

    def send(self, text: str) -> str:
        """Say `text`, and return the reply."""
        return "".join(piece.text for piece in self.stream(text))
