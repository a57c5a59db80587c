"""Many prompts at once, so that each read of the weights serves several tokens."""

from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral
from typing import Unpack

from lazulite.engine import Engine
from lazulite.models import LanguageModel
from lazulite.text.reply import Options, Piece, Prompt, Reply, prompt_tokens
from lazulite.text.tokenizer import Tokenizer


def batch_generate(
    model: LanguageModel,
    tokenizer: Tokenizer,
    prompts: Iterable[Prompt],
    *,
    batch_size: int = 16,
    **options: Unpack[Options],
) -> list[str]:
    """The text that follows each of `prompts`. The arguments are those of `stream_batch`."""
    texts: dict[int, list[str]] = {}
    for index, piece in stream_batch(model, tokenizer, prompts, batch_size=batch_size, **options):
        texts.setdefault(index, []).append(piece.text)
    return ["".join(texts[index]) for index in range(len(texts))]


def stream_batch(
    model: LanguageModel,
    tokenizer: Tokenizer,
    prompts: Iterable[Prompt],
    *,
    batch_size: int = 16,
    **options: Unpack[Options],
) -> Iterator[tuple[int, Piece]]:
    """Generate for many prompts, yielding each new `Piece` with the index of its prompt.

    Up to `batch_size` replies advance together, and when one ends the next prompt takes its place.
    The options are those of `stream_generate`, and prompt i samples with `seed + i`.
    """
    if isinstance(prompts, str | Mapping):
        raise TypeError("prompts must be a list of prompts. For a single one, use `generate`.")
    if not isinstance(batch_size, Integral) or batch_size < 1:
        raise ValueError(f"batch_size must be 1 or more, not {batch_size!r}.")
    kv_bits, draft_model = options.pop("kv_bits", None), options.pop("draft_model", None)
    replies = []
    for index, prompt in enumerate(prompts):
        try:
            tokens = prompt_tokens(model, tokenizer, prompt)
        except ValueError as error:
            raise ValueError(f"Prompt {index + 1}: {error}") from None
        replies.append(Reply(tokenizer, tokens, index, **options))
    engine = Engine(
        model,
        max_rows=min(batch_size, len(replies) or 1),
        kv_bits=kv_bits,
        speculate=options.get("speculate", "auto"),
        draft_model=draft_model,
    )
    return _pieces(engine, replies)


def _pieces(engine: Engine, replies: list[Reply]) -> Iterator[tuple[int, Piece]]:
    indices = {engine.add(reply.request): index for index, reply in enumerate(replies)}
    while engine.busy:
        for request in engine.step():
            for piece in replies[indices[request]].new_pieces(engine):
                yield indices[request], piece
