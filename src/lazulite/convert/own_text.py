"""Text that shows an adapter's effect when nobody gives any: what the adapted model writes."""

from collections.abc import Sequence

from lazulite.convert.probe import Example
from lazulite.models import LanguageModel
from lazulite.text import Tokenizer, stream_batch

_QUESTION_TOKENS = 32
_REPLY_TOKENS = 32
_MARK = "QUESTION"


def own_examples(
    model: LanguageModel, tokenizer: Tokenizer, count: int, seed: int
) -> list[Example]:
    """The model's best replies to prompts that it samples itself. Only the replies count.

    Where its chat template opens a user's turn, a model goes on to write a question.
    """
    opening = _opening_of_a_question(tokenizer, model.context_length)
    start = opening or tokenizer.encode_prompt("") or tokenizer.encode_prompt("\n") or [0]
    most = min(_QUESTION_TOKENS, max(model.context_length // 4, 1))
    questions = _continued(model, tokenizer, [start] * count, most, temp=1.0, seed=seed)
    prompts = [[*start, *question] for question in questions]
    if opening:
        texts = [tokenizer.decode(question, skip_special_tokens=True) for question in questions]
        asked = [tokenizer.apply_chat_template([{"role": "user", "content": t}]) for t in texts]
        prompts = [prompt[: model.context_length - 1] for prompt in asked]
    replies = _continued(model, tokenizer, prompts, _REPLY_TOKENS, temp=0.0, seed=seed)
    return [
        Example([*prompt, *reply[:-1]], range(len(prompt) - 1, len(prompt) + len(reply) - 1))
        for prompt, reply in zip(prompts, replies, strict=True)
    ]


def _opening_of_a_question(tokenizer: Tokenizer, context_length: int) -> list[int] | None:
    if tokenizer.chat_template is None:
        return None
    try:
        opening, mark, _ = tokenizer.render_chat([{"role": "user", "content": _MARK}]).rpartition(
            _MARK
        )
    except ValueError:
        return None
    tokens = tokenizer.encode(opening, add_special_tokens=False)
    return tokens if mark and len(tokens) < context_length // 2 else None


def _continued(
    model: LanguageModel,
    tokenizer: Tokenizer,
    prompts: Sequence[Sequence[int]],
    most: int,
    *,
    temp: float,
    seed: int,
) -> list[list[int]]:
    """The tokens that follow each prompt, with the one that ends them."""
    following: list[list[int]] = [[] for _ in prompts]
    for index, piece in stream_batch(
        model,
        tokenizer,
        prompts,
        batch_size=32,
        max_tokens=most,
        temp=temp,
        seed=seed,
        speculate="off",
        # Whatever the model's own settings are.
        top_k=0,
        top_p=1.0,
        min_p=0.0,
        repetition_penalty=1.0,
    ):
        following[index].append(piece.token)
    return following
