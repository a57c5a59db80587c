"""A reply as text: from the options to a request, and from its tokens to pieces."""

import bisect
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict, cast

import lazulite.core as mx
from lazulite.engine import Engine, Logprobs, Request
from lazulite.engine.engine import Speculate, check_prompt, check_speculate
from lazulite.engine.sampling import checked_seed
from lazulite.models import LanguageModel
from lazulite.text.grammars import Schema, as_lark
from lazulite.text.messages import Message, variables_of
from lazulite.text.stopping import StopStrings
from lazulite.text.tokenizer import Detokenizer, Tokenizer

if TYPE_CHECKING:
    from lazulite.text.masks import GrammarMask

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
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    logprobs: int | None
    json_schema: Schema | None
    regex: str | None
    grammar: str | None
    speculate: Speculate
    draft_model: LanguageModel | None


@dataclass(frozen=True)
class Piece:
    """One new token, with the figures of its generation so far.

    Attributes:
        text: What the token adds. It is empty while a character or a stop string is undecided.
        token: The token's id.
        finish_reason: On the last piece, "stop" for an end token, a stop string or the end of a
            grammar, and "length" for `max_tokens` or a full context.
        prompt_tokens: The length of the prompt.
        cached_tokens: How much of the prompt the cache already held.
        prompt_tps: Tokens a second for the rest of the prompt, up to the first new token.
        generation_tokens: The number of new tokens, with this one.
        generation_tps: Tokens a second since the first new token, for which it is 0.
        accepted_tokens: How many of the new tokens were guessed, and took no step of their own.
        logprobs: If they were asked for, the token's log-probability and those of the best tokens.
        stop_string: The stop string that ended the text, if one did.
    """

    text: str
    token: int
    finish_reason: Literal["stop", "length"] | None
    prompt_tokens: int
    cached_tokens: int
    prompt_tps: float
    generation_tokens: int
    generation_tps: float
    accepted_tokens: int = 0
    logprobs: Logprobs | None = None
    stop_string: str | None = None


class Reply:
    """The text that follows `prompt`, which is the `index`th of those that share these options.

    Beside `Options`, it takes the `Request`'s `adapter`, `prompt_logprobs` and `snapshot`. With
    `show_special`, special tokens appear in the text by name.
    """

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
        logprobs: int | None = None,
        json_schema: Schema | None = None,
        regex: str | None = None,
        grammar: str | None = None,
        speculate: Speculate = "auto",
        adapter: str | None = None,
        prompt_logprobs: int | None = None,
        snapshot: bool = False,
        show_special: bool = False,
        **sampling: Any,
    ) -> None:
        rules = tokenizer.default_sampling.rules
        if isinstance(max_tokens, _Usual):
            max_tokens = rules.longest_reply(len(prompt), max_tokens)
        if unknown := sampling.keys() - Options.__optional_keys__:
            raise TypeError(f"There is no generation option named {min(unknown)!r}.")
        check_speculate(speculate, None)
        chosen = {name: value for name, value in sampling.items() if value is not None}

        stops = [*([stop] if isinstance(stop, str) else stop), *rules.stop_strings]
        # Special tokens add no text, so as stop strings they are matched by id.
        self._named_stops = {tokenizer.special_token_id(stop): stop for stop in stops}
        stop_tokens = {token for token in self._named_stops if token is not None}
        self._mask: GrammarMask | None = None
        if (lark := as_lark(json_schema, regex, grammar)) is not None:
            from lazulite.text import masks

            self._mask = masks.GrammarMask(
                tokenizer, lark, stop_tokens=stop_tokens, ignore_eos=ignore_eos
            )
        if self._mask or not ignore_eos:
            stop_tokens |= tokenizer.eos_token_ids
        self._stops = StopStrings(stops, self._is_whole if self._mask else None)
        self.request = Request(
            prompt,
            max_tokens=None if max_tokens == -1 else max_tokens,
            sampling=replace(tokenizer.default_sampling, **chosen),
            seed=(checked_seed(seed) + index) % 2**64,
            end_tokens=tokenizer.eos_token_ids,
            stop_tokens=stop_tokens,
            snapshot=snapshot,
            mask=self._mask,
            adapter=adapter,
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
            speculate=speculate == "auto",
        )
        # A grammar counts the space that the first token of a whole text would otherwise lose.
        context = [tokenizer.vocab_size] if self._mask else prompt
        self._detokenizer = Detokenizer(tokenizer, context, skip_special_tokens=not show_special)
        self._tokenizer, self._show_special = tokenizer, show_special
        self._count = 0
        self._byte_ends = [0]  # Under a grammar, how long the text is after each count of tokens.
        self._first_token_at = 0.0

    def new_pieces(self, engine: Engine) -> list[Piece]:
        """A piece for each token since the last call. At a stop string, it cancels the request."""
        if self.request.error is not None:
            raise self.request.error
        pieces, now = [], time.perf_counter()
        while self._count < len(self.request.tokens) and not self._stops.found:
            pieces.append(self._next_piece(now))
        if self._stops.found:
            engine.cancel(self.request)
        return pieces

    def _next_piece(self, now: float) -> Piece:
        request = self.request
        token = request.tokens[self._count]
        self._count = count = self._count + 1
        if count == 1:
            self._first_token_at = now

        ending = request.finish_reason if count == len(request.tokens) else None
        text = "" if token in request.stop_tokens else self._stops.add(self._spelt(token))
        if ending in ("stop", "length"):
            text += self._stops.add(self._detokenizer.finish()) + self._stops.finish()
        is_stopped = ending == "stop" or self._stops.found
        read = len(request.prompt) - request.cached_tokens
        return Piece(
            text,
            token,
            "stop" if is_stopped else "length" if ending == "length" else None,
            prompt_tokens=len(request.prompt),
            cached_tokens=request.cached_tokens,
            prompt_tps=read / (self._first_token_at - (request.started_at or 0)),
            generation_tokens=count,
            generation_tps=(count - 1) / (now - self._first_token_at or 1),
            # The tokens of a step are its right guesses, and then one more.
            accepted_tokens=request.accepted_tokens - max(len(request.tokens) - count - 1, 0),
            logprobs=request.logprobs[count - 1] if request.logprobs else None,
            stop_string=self._stops.found or self._named_stops.get(token),
        )

    def _spelt(self, token: int) -> str:
        if self._mask:
            is_hidden = token in self._tokenizer._special and not self._show_special
            size = 0 if is_hidden else len(self._tokenizer.token_bytes(token))
            self._byte_ends.append(self._byte_ends[-1] + size)
        return self._detokenizer.add(token)

    def _is_whole(self, text: str) -> bool:
        """Whether the grammar allows the reply to end after this much of its text."""
        assert self._mask is not None
        spelling = text.encode()
        count = bisect.bisect(self._byte_ends, len(spelling)) - 1
        return self._mask.is_whole(self.request.tokens[:count], spelling[self._byte_ends[count] :])


def check_draft(tokenizer: Tokenizer, draft_tokenizer: Tokenizer) -> None:
    """Raise unless a draft model's tokens mean what the model's do. Special ones may differ."""
    special = tokenizer._special | draft_tokenizer._special
    for token in range(min(tokenizer.vocab_size, draft_tokenizer.vocab_size)):
        own, other = tokenizer.token_bytes(token), draft_tokenizer.token_bytes(token)
        if own != other and token not in special:
            raise ValueError(
                f"The draft model has another vocabulary: its token {token} is {other!r}, and the "
                f"model's is {own!r}. Choose a smaller model of the same family."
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
