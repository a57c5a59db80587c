"""One prompt and its reply: from the logits of each step to the text, and to its end."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Literal, TypeAlias, TypedDict, cast

import lazulite.core as mx
from lazulite.models import Llama
from lazulite.text.messages import Message, variables_of
from lazulite.text.sampling import Sampler
from lazulite.text.stopping import StopStrings
from lazulite.text.tokenizer import Detokenizer, Tokenizer

Prompt: TypeAlias = str | Sequence[int] | Sequence[Message] | mx.array


class _Usual(int):
    """A number that the caller did not choose, so that the model's own may lower it."""


USUAL_MAX_TOKENS = _Usual(512)


class Options(TypedDict, total=False):
    """The keywords of `stream_generate` that say how to generate."""

    max_tokens: int | None
    temp: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    repetition_penalty: float | None
    seed: int | None
    stop: str | Sequence[str]
    ignore_eos: bool


@dataclass(frozen=True)
class Piece:
    """One new token, with the figures of its generation so far.

    Attributes:
        text: What the token adds. It is empty while a character or a stop string is undecided.
        token: The token's id.
        finish_reason: On the last piece, "stop" for an end token or a stop string, and "length"
            for `max_tokens` or a full context.
        prompt_tokens: The length of the prompt.
        cached_tokens: How much of the prompt the cache already held.
        prompt_tps: Tokens a second for the rest of the prompt, up to the first new token.
        generation_tokens: The number of new tokens, with this one.
        generation_tps: Tokens a second since the first new token, for which it is 0.
    """

    text: str
    token: int
    finish_reason: Literal["stop", "length"] | None
    prompt_tokens: int
    cached_tokens: int
    prompt_tps: float
    generation_tokens: int
    generation_tps: float


class Reply:
    """Chooses what follows `prompt`, which is the `index`th of those that share these options."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: list[int],
        context_length: int,
        index: int = 0,
        *,
        max_tokens: int | None = USUAL_MAX_TOKENS,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        ignore_eos: bool = False,
        **sampling: Any,
    ) -> None:
        self.prompt = prompt
        self.ended = False
        self.limit = context_length - len(prompt)
        rules = tokenizer.default_sampling.rules
        if isinstance(max_tokens, _Usual):
            max_tokens = rules.longest_reply(len(prompt), max_tokens)
        if max_tokens is not None and max_tokens != -1:
            if not isinstance(max_tokens, Integral) or max_tokens < 1:
                raise ValueError(f"max_tokens must be 1 or more, or None, not {max_tokens!r}.")
            self.limit = min(self.limit, max_tokens)

        if unknown := sampling.keys() - Options.__optional_keys__:
            raise TypeError(f"There is no generation option named {min(unknown)!r}.")
        chosen = {name: value for name, value in sampling.items() if value is not None}
        settings = replace(tokenizer.default_sampling, **chosen)
        self._sampler = Sampler(settings, prompt, seed, index, tokenizer.eos_token_ids)
        self._detokenizer = Detokenizer(tokenizer, prompt)

        stops = [*([stop] if isinstance(stop, str) else stop), *rules.stop_strings]
        self._stops = StopStrings(stops)
        # Special tokens add no text, so as stop strings they are matched by id.
        self._end_tokens = {tokenizer.special_token_id(text) for text in stops}
        if not ignore_eos:
            self._end_tokens |= tokenizer.eos_token_ids

        self._count = self._cached = 0
        self._started = self._first_token_at = 0.0

    def start(self, cached_tokens: int = 0) -> None:
        """Note that the model now begins to read the prompt, after so many of its tokens."""
        self._started, self._cached = time.perf_counter(), cached_tokens

    def next_piece(self, logits: mx.array) -> Piece:
        """Add a token, given the logits (vocab_size,) that follow the last one."""
        token, now = self._sampler(logits), time.perf_counter()
        self._count += 1
        if self._count == 1:
            self._first_token_at = now

        is_end, is_full = token in self._end_tokens, self._count == self.limit
        text = "" if is_end else self._stops.add(self._detokenizer.add(token))
        if is_end or is_full:
            text += self._stops.add(self._detokenizer.finish()) + self._stops.finish()
        stopped = is_end or self._stops.found
        self.ended = stopped or is_full
        return Piece(
            text,
            token,
            "stop" if stopped else "length" if is_full else None,
            prompt_tokens=len(self.prompt),
            cached_tokens=self._cached,
            prompt_tps=(len(self.prompt) - self._cached) / (self._first_token_at - self._started),
            generation_tokens=self._count,
            generation_tps=(self._count - 1) / (now - self._first_token_at or 1),
        )


def prompt_tokens(model: Llama, tokenizer: Tokenizer, prompt: Prompt) -> list[int]:
    """The ids of a prompt in any of its forms, checked against the model."""
    if isinstance(prompt, str):
        tokens = tokenizer.encode_prompt(prompt)
    else:
        items = prompt.tolist() if isinstance(prompt, mx.array) else list(prompt)
        if all(isinstance(item, Integral) for item in items):
            tokens = [int(item) for item in cast(list[int], items)]
        elif all(isinstance(item, Mapping) for item in items):
            tokens = tokenizer.apply_chat_template(
                cast(list[Message], items), **variables_of(prompt)
            )
        else:
            raise TypeError("The prompt must be a string, a list of token ids, or one of messages.")

    if not tokens:
        raise ValueError("The prompt is empty, and this model needs a token to continue from.")
    if len(tokens) >= model.context_length:
        raise ValueError(
            f"The prompt has {len(tokens)} tokens, but the model's context holds "
            f"{model.context_length}, the reply included. Shorten the prompt."
        )
    for token in (min(tokens), max(tokens)):
        if not 0 <= token < model.config.vocab_size:
            raise ValueError(
                f"The prompt holds token {token}, but the model has {model.config.vocab_size} "
                "tokens. Check that the tokenizer is this model's."
            )
    return tokens
