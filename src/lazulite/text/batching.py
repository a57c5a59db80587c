"""Many prompts at once, so that each read of the weights serves several tokens."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Unpack

from lazulite.models import KVCache, Llama
from lazulite.text.decoding import Step, read
from lazulite.text.reply import Options, Piece, Prompt, Reply, prompt_tokens
from lazulite.text.tokenizer import Tokenizer

# Prompts are read together if that adds at most this many tokens of padding to each.
_PADDING = 16


@dataclass
class _Row:
    """A reply under way, with the last token of its text so far and that token's position."""

    index: int
    reply: Reply
    token: int
    offset: int


def batch_generate(
    model: Llama,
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
    model: Llama,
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
    rows: deque[_Row] = deque()
    for index, prompt in enumerate(prompts):
        try:
            tokens = prompt_tokens(model, tokenizer, prompt)
        except ValueError as error:
            raise ValueError(f"Prompt {index + 1}: {error}") from None
        reply = Reply(tokenizer, tokens, model.context_length, index, **options)
        rows.append(_Row(index, reply, tokens[-1], len(tokens) - 1))
    return _pieces(model, rows, batch_size)


def _pieces(model: Llama, waiting: deque[_Row], batch_size: int) -> Iterator[tuple[int, Piece]]:
    step = Step(model)
    rows: list[_Row] = []
    layers: list[KVCache] = []
    while True:
        staying = [(row, layers, place) for place, row in enumerate(rows) if not row.reply.ended]
        joining = [waiting.popleft() for _ in range(min(batch_size - len(staying), len(waiting)))]
        if not staying and not joining:
            return
        if joining or len(staying) < len(rows):
            rows, layers = _regrouped([*staying, *_read_prompts(model, joining)])
        del staying  # It holds the old cache.
        logits = step(layers, [row.token for row in rows], [row.offset for row in rows])
        for place, row in enumerate(rows):
            piece = row.reply.next_piece(logits[place])
            row.token, row.offset = piece.token, row.offset + 1
            yield row.index, piece


def _read_prompts(model: Llama, rows: list[_Row]) -> Iterator[tuple[_Row, list[KVCache], int]]:
    """Each row, with a cache of its prompt but for the last token, and its place in that cache."""
    rows = sorted(rows, key=lambda row: -row.offset)
    while rows:
        length = max(rows[0].offset, 1)
        group = [row for row in rows if row.offset >= length - _PADDING]
        del rows[: len(group)]
        layers = model.make_cache()
        for layer in layers:
            layer.reserve(length)
        for row in group:
            row.reply.start()
        # Padding comes last, where no earlier token sees it and the reply writes over it.
        read(model, layers, [r.reply.prompt[:-1] + [0] * (length - r.offset) for r in group])
        yield from ((row, layers, place) for place, row in enumerate(group))


def _regrouped(members: list[tuple[_Row, list[KVCache], int]]) -> tuple[list[_Row], list[KVCache]]:
    """One cache for these rows, each of which is at some place in another."""
    rows, caches, places = zip(*members, strict=True)
    if all(cache is caches[0] for cache in caches) and len(rows) == len(caches[0][0].state[0]):
        return list(rows), caches[0]
    length = max(row.offset for row in rows)
    return list(rows), [
        KVCache.joined(list(zip(layer, places, strict=True)), length)
        for layer in zip(*caches, strict=True)
    ]
