"""Text for one prompt."""

from collections.abc import Iterator, Sequence
from typing import Unpack

from lazulite.engine import Engine, Request
from lazulite.models import LanguageModel
from lazulite.text.reply import USUAL_MAX_TOKENS, Prompt, Reply, prompt_tokens
from lazulite.text.reply import Options as Options
from lazulite.text.reply import Piece as Piece
from lazulite.text.tokenizer import Tokenizer


class PromptCache:
    """What a model has computed about its last sequence, for a prompt that starts the same way.

    It serves one generation at a time: starting another ends the one before. It empties itself
    once the model's weights have changed. `kv_bits` is as for `stream_generate`.
    """

    def __init__(self, model: LanguageModel, *, kv_bits: int | None = None) -> None:
        self._engine, self._kv_bits = Engine(model, max_rows=1, kv_bits=kv_bits), kv_bits
        self._user: Request | None = None

    def _pieces(self, reply: Reply) -> Iterator[Piece]:
        if self._user is not None:
            self._engine.cancel(self._user)
        self._user = request = self._engine.add(reply.request)
        while True:
            if self._user is not request:
                raise RuntimeError("Another generation has taken over this one's cache.")
            if self._engine.step():
                piece = reply.next_piece(self._engine)
                yield piece
                if piece.finish_reason:
                    return


def stream_generate(
    model: LanguageModel,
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
    kv_bits: int | None = None,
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
        kv_bits: The most bits for each number of the KV cache: 8, 16 or 32. By default, those of
            `cache`, or 16 with quantized weights, or else as many as the model computes in.
        cache: Saves reading again what this prompt shares with the last one that used it.
    """
    if cache is not None and cache._engine.model is not model:
        raise ValueError("The cache was made for another model.")
    if cache is not None and kv_bits not in (None, cache._kv_bits):
        raise ValueError(
            f"The cache was made with kv_bits={cache._kv_bits}. "
            f"Use a PromptCache(model, kv_bits={kv_bits})."
        )
    reply = Reply(
        tokenizer,
        prompt_tokens(model, tokenizer, prompt),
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
    reply.request.snapshot = cache is not None
    return (cache or PromptCache(model, kv_bits=kv_bits))._pieces(reply)


def generate(
    model: LanguageModel,
    tokenizer: Tokenizer,
    prompt: Prompt,
    *,
    cache: PromptCache | None = None,
    **options: Unpack[Options],
) -> str:
    """The text that follows `prompt`. The arguments are those of `stream_generate`."""
    pieces = stream_generate(model, tokenizer, prompt, cache=cache, **options)
    return "".join(piece.text for piece in pieces)
