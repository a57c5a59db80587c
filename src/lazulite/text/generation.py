"""The generation loop."""

from collections.abc import Iterator, Sequence
from typing import Unpack

from lazulite import _native
from lazulite.models import Llama
from lazulite.text.decoding import CHUNK, Step, read
from lazulite.text.reply import USUAL_MAX_TOKENS, Prompt, Reply, prompt_tokens
from lazulite.text.reply import Options as Options
from lazulite.text.reply import Piece as Piece
from lazulite.text.tokenizer import Tokenizer

# Most replies end long before `max_tokens`, so room for more than this is made when it is needed.
_RESERVED_REPLY = 512


class PromptCache:
    """What a model has computed about its last sequence, for a prompt that starts the same way.

    It serves one generation at a time: starting another ends the one before. It empties itself
    once the model's weights have changed.
    """

    def __init__(self, model: Llama) -> None:
        self._model = model
        self._layers = model.make_cache()
        self._tokens: list[int] = []
        self._weights: list[int] = []
        self._user: object = None

    def _rewind(self, prompt: list[int], capacity: int) -> int:
        """Keep what `prompt` begins with, short of its last token, whose logits are needed."""
        weights = list(map(_native.value_id, _native.flatten_tree(self._model)[0]))
        if weights != self._weights:
            self._layers, self._tokens, self._weights = self._model.make_cache(), [], weights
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
        # A chunk at a time, so that an interruption keeps those that were finished.
        for start in range(0, len(tokens), CHUNK):
            chunk = tokens[start : start + CHUNK]
            read(self._model, self._layers, [chunk])
            self._tokens += chunk


def stream_generate(
    model: Llama,
    tokenizer: Tokenizer,
    prompt: Prompt,
    *,
    max_tokens: int | None = USUAL_MAX_TOKENS,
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
            Left out, it is lower if the model's generation_config.json says so.
        temp, top_p, top_k, min_p, repetition_penalty: As the flags of those names. Those left out
            come from the model's generation_config.json; without one, the best token is taken.
        seed: Makes sampling repeatable.
        stop: Strings that end the text, and are left out of it.
        ignore_eos: Go on past the model's end tokens.
        cache: Saves reading again what this prompt shares with the last one that used it.
    """
    if cache is not None and cache._model is not model:
        raise ValueError("The cache was made for another model.")
    reply = Reply(
        tokenizer,
        prompt_tokens(model, tokenizer, prompt),
        model.context_length,
        max_tokens=max_tokens,
        temp=temp,
        top_p=top_p,
        top_k=top_k,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
        stop=stop,
        ignore_eos=ignore_eos,
    )
    return _pieces(cache or PromptCache(model), reply)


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


def _pieces(cache: PromptCache, reply: Reply) -> Iterator[Piece]:
    prompt = reply.prompt
    cache._user = reply
    cached = cache._rewind(prompt, len(prompt) + min(reply.limit, _RESERVED_REPLY))
    reply.start(cached)
    cache._read(prompt[cached:-1])
    step, token = Step(cache._model), prompt[-1]
    while not reply.ended:
        if cache._user is not reply:
            raise RuntimeError("Another generation has taken over this one's cache.")
        logits = step(cache._layers, [token], [len(cache._tokens)])
        cache._tokens.append(token)
        piece = reply.next_piece(logits[0])
        yield piece
        token = piece.token
