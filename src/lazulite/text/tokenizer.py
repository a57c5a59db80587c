"""Text and conversations to token ids, and ids back to text."""

import codecs
from collections.abc import Iterable, Sequence
from typing import Any

from lazulite.engine.sampling import Sampling
from lazulite.formats import TokenizerData
from lazulite.formats.tokenizer_config import USUAL_TOKENS, chat_templates
from lazulite.text.library_errors import blaming, require_characters
from lazulite.text.messages import Message
from lazulite.text.vocabulary import open_vocabulary


class Tokenizer:
    """A model's vocabulary, with its conventions for prompts and replies.

    Attributes:
        bos_token_id: The token that begins a text, or None.
        eos_token_id: The token that ends a text, or None.
        eos_token_ids: Every token that ends generation.
        chat_templates: The Jinja source of each template by name, such as "default" or "tool_use".
        default_sampling: How the model's publisher suggests choosing tokens.
    """

    def __init__(self, data: TokenizerData) -> None:
        self._path = data.path
        with blaming(data.path):
            self._vocabulary = vocabulary = open_vocabulary(data)
        named = vocabulary.named
        self._special = {token for token, entry in vocabulary.added.items() if entry.special}
        self._special.update(named[key] for key in USUAL_TOKENS if key in named)

        self.bos_token_id = named.get("bos_token", next(iter(vocabulary.leading), None))
        self.eos_token_id = named.get("eos_token", next(iter(vocabulary.trailing), None))
        if any(token != self.eos_token_id for token in vocabulary.trailing):
            raise ValueError(
                f"{data.path} has a post_processor that ends each text with "
                f"{''.join(map(vocabulary.name, vocabulary.trailing))}, but only EOS is supported."
            )
        self.eos_token_ids: set[int] = set() if self.eos_token_id is None else {self.eos_token_id}
        self.eos_token_ids.update(data.end_tokens)
        self.chat_templates = chat_templates(data.config)
        self.default_sampling = Sampling()

    def __repr__(self) -> str:
        return f"Tokenizer({str(self._path)!r}, vocab_size={self.vocab_size})"

    @property
    def vocab_size(self) -> int:
        """One more than the largest token id."""
        return self._vocabulary.size

    @property
    def added_tokens(self) -> dict[str, int]:
        """The tokens that are matched whole before a text is split, special or not, by name."""
        return {entry.content: token for token, entry in self._vocabulary.added.items()}

    @property
    def chat_template(self) -> str | None:
        """The source of the default template, or None. Setting it replaces all the templates."""
        return self.chat_templates.get("default", next(iter(self.chat_templates.values()), None))

    @chat_template.setter
    def chat_template(self, source: str | None) -> None:
        self.chat_templates = {} if source is None else {"default": source}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The ids of a whole text.

        With `add_special_tokens`, one BOS leads and one EOS follows if the tokenizer asks for them.
        """
        if not add_special_tokens:
            return self._encode(text)
        tokens, trailing = self.encode_prompt(text), list(self._vocabulary.trailing)
        return tokens if tokens[-len(trailing) :] == trailing else tokens + trailing

    def encode_prompt(self, text: str) -> list[int]:
        """The ids of a text that is to be continued: those of `encode`, with no EOS added."""
        tokens, leading = self._encode(text), list(self._vocabulary.leading)
        return tokens if tokens[: len(leading)] == leading else leading + tokens

    def _encode(self, text: str) -> list[int]:
        require_characters(text)
        with blaming(self._path):
            return self._vocabulary.encode(text)

    def decode(self, tokens: Iterable[int], skip_special_tokens: bool = False) -> str:
        """The text of `tokens`, with spaces and punctuation exactly as they spell it."""
        detokenizer = Detokenizer(self, skip_special_tokens=skip_special_tokens)
        return "".join(detokenizer.add(int(token)) for token in tokens) + detokenizer.finish()

    def special_token_id(self, name: str) -> int | None:
        """The id of the special token that is written `name`, if there is one."""
        token = self._vocabulary.find(name)
        return token if token in self._special else None

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to a text, which may be part of a character. A special one's name."""
        if token in self._special:
            return self._vocabulary.name(token).encode()
        return self._vocabulary.spell(token, False) if 0 <= token < self.vocab_size else b""

    def render_chat(
        self, messages: Sequence[Message], *, add_generation_prompt: bool = True, **variables: Any
    ) -> str:
        """A conversation as the chat template writes it, by default up to the start of a reply.

        `variables`, such as `tools`, go to the template.
        """
        if self.chat_template is None:
            raise ValueError(
                f"{self._path.parent} has no chat template, so the model takes plain text only, "
                "without messages or a system prompt."
            )
        from lazulite.text.template import render

        names = {key: self._vocabulary.name(token) for key, token in self._vocabulary.named.items()}
        given = {"messages": messages, "add_generation_prompt": add_generation_prompt}
        return render(self.chat_templates, names | variables | given)

    def apply_chat_template(
        self, messages: Sequence[Message], *, add_generation_prompt: bool = True, **variables: Any
    ) -> list[int]:
        """The ids of `render_chat`'s text. The template alone decides whether BOS leads them."""
        text = self.render_chat(messages, add_generation_prompt=add_generation_prompt, **variables)
        return self.encode(text, add_special_tokens=False)


class Detokenizer:
    """Turns tokens into text one at a time, holding back the bytes of an unfinished character.

    The text continues that of `context`, so a space between the two is kept.
    """

    def __init__(
        self, tokenizer: Tokenizer, context: Iterable[int] = (), *, skip_special_tokens: bool = True
    ) -> None:
        self._vocabulary, self._path = tokenizer._vocabulary, tokenizer._path
        self._special = tokenizer._special
        self._skip_special = skip_special_tokens
        self._at_start = self._special.issuperset(context)
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, token: int) -> str:
        """The text that `token` completes."""
        if token < 0:
            raise ValueError(f"A token id cannot be negative, as {token} is.")
        if token in self._special:
            return "" if self._skip_special else self.finish() + self._vocabulary.name(token)
        # Models often pad their output layer past the end of the vocabulary.
        if token >= self._vocabulary.size:
            return ""
        with blaming(self._path):
            spelling = self._vocabulary.spell(token, self._at_start)
        self._at_start = False
        return self._utf8.decode(spelling)

    def finish(self) -> str:
        """A replacement character, if the last character never finished."""
        return self._utf8.decode(b"", final=True)
