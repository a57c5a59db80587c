"""The generation loop."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Literal, TypeAlias, TypedDict, Unpack, cast

import lazulite.core as mx
from lazulite.models import Llama
from lazulite.text.messages import Message
from lazulite.text.sampling import Sampler
from lazulite.text.stopping import StopStrings
from lazulite.text.tokenizer import Detokenizer, Tokenizer

Prompt: TypeAlias = str | Sequence[int] | Sequence[Message] | mx.array

# Long enough to keep the matrix products efficient, and short enough to bound the activations.
_CHUNK = 512
# Most replies end long before `max_tokens`, so room for more than this is made when it is needed.
_RESERVED_REPLY = 512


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


class PromptCache:
    """What a model has computed about its last sequence, for a prompt that starts the same way.

    It serves one generation at a time: starting another ends the one before.
    """

    def __init__(self, model: Llama) -> None:
        self._model = model
        self._layers = model.make_cache()
        self._tokens: list[int] = []
        self._user: object = None

    def _rewind(self, prompt: list[int], capacity: int) -> int:
        """Keep what `prompt` begins with, short of its last token, whose logits are needed."""
        shared = 0
        for held, wanted in zip(self._tokens, prompt[:-1], strict=False):
            if held != wanted:
                break
            shared += 1
        del self._tokens[shared:]
        for layer in self._layers:
            layer.offset = shared
            layer.reserve(capacity)
        return shared

    def _read(self, tokens: list[int]) -> None:
        for start in range(0, len(tokens), _CHUNK):
            chunk = tokens[start : start + _CHUNK]
            # Nothing asks for these logits, so they are never computed.
            self._model(mx.array([chunk]), self._layers)
            mx.eval([layer.state for layer in self._layers])
            self._tokens += chunk

    def _step(self, token: int) -> mx.array:
        logits = self._model(mx.array([[token]]), self._layers)[0, 0]
        mx.eval(logits)
        self._tokens.append(token)
        return logits


def stream_generate(
    model: Llama,
    tokenizer: Tokenizer,
    prompt: Prompt,
    *,
    max_tokens: int | None = 512,
    temp: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    seed: int | None = None,
    stop: str | Sequence[str] = (),
    ignore_eos: bool = False,
    cache: PromptCache | None = None,
) -> Iterator[Piece]:
    """Generate text, yielding a `Piece` for each token as soon as it is chosen.

    Args:
        model: A model from `load`.
        tokenizer: Its tokenizer.
        prompt: Text to continue, token ids, or messages for the chat template.
        max_tokens: The most tokens to generate. None, or -1, goes on until the context is full.
        temp, top_p, top_k, min_p, repetition_penalty: See `Sampling`. Those left out come from
            the model's generation_config.json; without one, the best token is taken.
        seed: Makes sampling repeatable.
        stop: Strings that end the text, and are left out of it.
        ignore_eos: Go on past the model's end tokens.
        cache: Saves reading again what this prompt shares with the last one that used it.
    """
    tokens = _prompt_tokens(model, tokenizer, prompt)
    limit = model.context_length - len(tokens)
    if max_tokens is not None and max_tokens != -1:
        if not isinstance(max_tokens, Integral) or max_tokens < 1:
            raise ValueError(f"max_tokens must be 1 or more, or None, not {max_tokens!r}.")
        limit = min(limit, max_tokens)
    if cache is not None and cache._model is not model:
        raise ValueError("The cache was made for another model.")

    chosen: dict[str, Any] = {
        "temp": temp,
        "top_p": top_p,
        "top_k": top_k,
        "min_p": min_p,
        "repetition_penalty": repetition_penalty,
    }
    chosen = {name: value for name, value in chosen.items() if value is not None}
    sampler = Sampler(replace(tokenizer.default_sampling, **chosen), tokens, seed)

    stops = [stop] if isinstance(stop, str) else list(stop)
    # Special tokens add no text, so as stop strings they are matched by id.
    end_tokens = {token for s in stops if (token := tokenizer.special_token_id(s)) is not None}
    if not ignore_eos:
        end_tokens |= tokenizer.eos_token_ids
    return _pieces(
        cache or PromptCache(model),
        tokens,
        limit,
        sampler,
        Detokenizer(tokenizer, tokens),
        StopStrings(stops),
        end_tokens,
    )


def generate(
    model: Llama,
    tokenizer: Tokenizer,
    prompt: Prompt,
    *,
    cache: PromptCache | None = None,
    **options: Unpack[Options],
) -> str:
    """The text that follows `prompt`. The arguments are those of `stream_generate`."""
    pieces = stream_generate(model, tokenizer, prompt, cache=cache, **options)
    return "".join(piece.text for piece in pieces)


def _prompt_tokens(model: Llama, tokenizer: Tokenizer, prompt: Prompt) -> list[int]:
    if isinstance(prompt, str):
        tokens = tokenizer.encode(prompt)
    else:
        items = prompt.tolist() if isinstance(prompt, mx.array) else list(prompt)
        if all(isinstance(item, Integral) for item in items):
            tokens = [int(item) for item in cast(list[int], items)]
        elif all(isinstance(item, Mapping) for item in items):
            tokens = tokenizer.apply_chat_template(cast(list[Message], items))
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


def _pieces(
    cache: PromptCache,
    prompt: list[int],
    limit: int,
    sampler: Sampler,
    detokenizer: Detokenizer,
    stops: StopStrings,
    end_tokens: set[int],
) -> Iterator[Piece]:
    started = time.perf_counter()
    cache._user = user = object()
    cached = cache._rewind(prompt, len(prompt) + min(limit, _RESERVED_REPLY))
    cache._read(prompt[cached:-1])
    token = sampler(cache._step(prompt[-1]))
    first_token_at = time.perf_counter()

    for count in range(1, limit + 1):
        ended = token in end_tokens
        text = "" if ended else stops.add(detokenizer.add(token))
        if ended or count == limit:
            text += stops.add(detokenizer.finish()) + stops.finish()
        stopped = ended or stops.found
        yield Piece(
            text,
            token,
            "stop" if stopped else "length" if count == limit else None,
            prompt_tokens=len(prompt),
            cached_tokens=cached,
            prompt_tps=(len(prompt) - cached) / (first_token_at - started),
            generation_tokens=count,
            generation_tps=(count - 1) / (time.perf_counter() - first_token_at or 1),
        )
        if stopped or count == limit:
            return
        if cache._user is not user:
            raise RuntimeError("Another generation has taken over this one's cache.")
        token = sampler(cache._step(token))
