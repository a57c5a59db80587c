"""Text for one prompt."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Unpack

from lazulite.engine import Engine, Request
from lazulite.engine.engine import Speculate, check_speculate
from lazulite.models import LanguageModel
from lazulite.text.grammars import Schema
from lazulite.text.reply import USUAL_MAX_TOKENS, Prompt, Reply, prompt_tokens
from lazulite.text.reply import Options as Options
from lazulite.text.reply import Piece as Piece
from lazulite.text.tokenizer import Tokenizer


class PromptCache:
    """What a model has computed about its last sequence, for a prompt that starts the same way.

    It serves one generation at a time: starting another ends the one before. It empties itself
    once the model's weights have changed. `kv_bits` and `draft_model` are as for `stream_generate`.
    """

    def __init__(
        self,
        model: LanguageModel,
        *,
        kv_bits: int | None = None,
        draft_model: LanguageModel | None = None,
    ) -> None:
        self._engine = Engine(model, max_rows=1, kv_bits=kv_bits, draft_model=draft_model)
        self._kv_bits, self._draft_model = kv_bits, draft_model
        self._user: Request | None = None

    def _pieces(self, reply: Reply) -> Iterator[Piece]:
        if self._user is not None:
            self._engine.cancel(self._user)
        self._user = request = self._engine.add(reply.request)
        while True:
            self._require_user(request)
            for piece in reply.new_pieces(self._engine) if self._engine.step() else ():
                self._require_user(request)
                yield piece
                if piece.finish_reason:
                    return

    def _require_user(self, request: Request) -> None:
        if self._user is not request:
            raise RuntimeError("Another generation has taken over this one's cache.")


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
    presence_penalty: float | None = None,
    frequency_penalty: float | None = None,
    logit_bias: Mapping[int, float] | None = None,
    logprobs: int | None = None,
    json_schema: Schema | None = None,
    regex: str | None = None,
    grammar: str | None = None,
    speculate: Speculate = "auto",
    draft_model: LanguageModel | None = None,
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
        presence_penalty, frequency_penalty: Taken from the logit of each token that the reply has,
            once and for each time that it has it.
        logit_bias: What to add to the logits of these token ids.
        logprobs: Give each piece its log-probability, and those of this many of the best tokens.
        json_schema, regex, grammar: What the reply must match, if it ends with "stop": a JSON
            schema or its text, a regular expression, or a grammar in Lark or GBNF.
        speculate: "auto" verifies guessed tokens where that is faster, and "off" never does.
        draft_model: A small model with the same vocabulary, to take guesses from.
        cache: Saves reading again what this prompt shares with the last one that used it.
    """
    if cache is not None and cache._engine.model is not model:
        raise ValueError("The cache was made for another model.")
    if cache is not None and kv_bits not in (None, cache._kv_bits):
        raise ValueError(
            f"The cache was made with kv_bits={cache._kv_bits}. "
            f"Use a PromptCache(model, kv_bits={kv_bits})."
        )
    if cache is not None and draft_model is not None and draft_model is not cache._draft_model:
        raise ValueError("Give the draft model to the cache: PromptCache(model, draft_model=...).")
    check_speculate(speculate, draft_model)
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
        presence_penalty=presence_penalty,
        frequency_penalty=frequency_penalty,
        logit_bias=logit_bias,
        logprobs=logprobs,
        json_schema=json_schema,
        regex=regex,
        grammar=grammar,
        speculate=speculate,
        snapshot=cache is not None,
    )
    return (cache or PromptCache(model, kv_bits=kv_bits, draft_model=draft_model))._pieces(reply)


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
