"""A reply as text: from the options to a request, and from its tokens to pieces."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Literal, TypeAlias, TypedDict, cast

import lazulite.core as mx
from lazulite.engine import Engine, Request
from lazulite.engine.engine import check_prompt
from lazulite.engine.sampling import checked_seed
from lazulite.models import LanguageModel
from lazulite.text.messages import Message, variables_of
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
    kv_bits: int | None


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
    """The text that follows `prompt`, which is the `index`th of those that share these options."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: list[int],
        index: int = 0,
        /,
        *,
        max_tokens: int | None = USUAL_MAX_TOKENS,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        ignore_eos: bool = False,
        **sampling: Any,
    ) -> None:
        rules = tokenizer.default_sampling.rules
        if isinstance(max_tokens, _Usual):
            max_tokens = rules.longest_reply(len(prompt), max_tokens)
        if unknown := sampling.keys() - Options.__optional_keys__:
            raise TypeError(f"There is no generation option named {min(unknown)!r}.")
        chosen = {name: value for name, value in sampling.items() if value is not None}

        stops = [*([stop] if isinstance(stop, str) else stop), *rules.stop_strings]
        self._stops = StopStrings(stops)
        # Special tokens add no text, so as stop strings they are matched by id.
        stop_tokens = {n for n in map(tokenizer.special_token_id, stops) if n is not None}
        self.request = Request(
            prompt,
            max_tokens=None if max_tokens == -1 else max_tokens,
            sampling=replace(tokenizer.default_sampling, **chosen),
            seed=(checked_seed(seed) + index) % 2**64,
            end_tokens=tokenizer.eos_token_ids,
            stop_tokens=stop_tokens if ignore_eos else stop_tokens | tokenizer.eos_token_ids,
            snapshot=False,
        )
        self._detokenizer = Detokenizer(tokenizer, prompt)
        self._first_token_at = 0.0

    def next_piece(self, engine: Engine) -> Piece:
        """The token that the last step gave. At a stop string, the request is cancelled."""
        request, now = self.request, time.perf_counter()
        if request.error is not None:
            raise request.error
        token, count = request.tokens[-1], len(request.tokens)
        if count == 1:
            self._first_token_at = now

        is_end, is_full = request.finish_reason == "stop", request.finish_reason == "length"
        text = "" if is_end else self._stops.add(self._detokenizer.add(token))
        if is_end or is_full:
            text += self._stops.add(self._detokenizer.finish()) + self._stops.finish()
        if self._stops.found:
            engine.cancel(request)
        read = len(request.prompt) - request.cached_tokens
        return Piece(
            text,
            token,
            "stop" if is_end or self._stops.found else "length" if is_full else None,
            prompt_tokens=len(request.prompt),
            cached_tokens=request.cached_tokens,
            prompt_tps=read / (self._first_token_at - (request.started_at or 0)),
            generation_tokens=count,
            generation_tps=(count - 1) / (now - self._first_token_at or 1),
        )


def prompt_tokens(model: LanguageModel, tokenizer: Tokenizer, prompt: Prompt) -> list[int]:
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
    check_prompt(model, tokens)
    return tokens
