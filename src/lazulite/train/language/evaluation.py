"""How well a model predicts a text, or the answers in a JSONL file."""

import logging
import tempfile
import time
from array import array
from collections.abc import Callable, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from lazulite.formats.sources import Source
from lazulite.loading import filler, load
from lazulite.models import LanguageModel
from lazulite.models.loading import read_model
from lazulite.text import Tokenizer
from lazulite.text.loading import open_tokenizer
from lazulite.train.display import SECONDS_BETWEEN_LINES
from lazulite.train.language.comparison import compare, require_same_vocabulary
from lazulite.train.language.data import Tokenization
from lazulite.train.language.documents import Documents
from lazulite.train.language.encoding import encode_blocks
from lazulite.train.language.scoring import (
    DEFAULT_CONTEXT,
    by_length,
    in_windows,
    perplexity,
    score_examples,
)
from lazulite.train.settings import require_whole

VALIDATION_NAMES = ("valid", "validation", "val", "dev")

_ROW_CONTEXT = 2048


def evaluate_llama(
    model: Source,
    data: Source,
    *,
    model_code: Source | None = None,
    adapter_path: Source | None = None,
    context: int | None = None,
    max_tokens: int | None = None,
    mask_prompt: bool = True,
    tokenizer: Source | None = None,
    quantize: str | None = None,
    dtype: str | None = None,
    max_damage: float | None = None,
    reference: Source | None = None,
    reference_adapter_path: Source | None = None,
) -> dict[str, Any]:
    """The model's "perplexity" and "loss" on `data`, and how many "tokens" were scored.

    A plain text's first `max_tokens` are cut into windows of `context`, and every token of a window
    but its first is scored. JSONL is scored as in training. Of a folder, the test file is taken, or
    else the validation file. `model_code` is a Python file that defines the architecture.

    With a `reference` model of the same vocabulary, the result also has the mean "kl_divergence" of
    the model from it in nats, their "top1_agreement", and the "reference_perplexity". It is run as
    it is stored, with the adapter at `reference_adapter_path`.
    """
    if reference is None and reference_adapter_path is not None:
        raise ValueError("--reference-adapter-path is for a --reference model. Name one.")
    require_whole("context", context, 2)
    require_whole("max_tokens", max_tokens, 2)
    documents = Documents.find(data, ["test", *VALIDATION_NAMES])
    if documents.has_rows and max_tokens is not None:
        raise ValueError(f"--max-tokens is for plain text, and {documents.path} has rows.")
    network, words = load(
        model,
        model_code=model_code,
        tokenizer=tokenizer,
        dtype=dtype,
        quantize=quantize,
        adapter_path=adapter_path,
        max_damage=max_damage,
    )
    models = [network]
    if reference is not None:
        models.append(_reference(reference, reference_adapter_path, model_code, words))
    shortest = min(models, key=lambda each: each.context_length)
    limit, context = (
        context or shortest.context_length,
        choose_context(shortest, context, documents),
    )
    if not documents.has_rows:
        tokens = _text_tokens(words, documents, max_tokens)
        if reference is None:
            return perplexity(network, tokens, context, progress=_progress())._asdict()
        return compare(network, models[1], in_windows(tokens, context, _progress()))
    with tempfile.TemporaryDirectory() as cache:
        size = min(each.config.vocab_size for each in models)
        tokenization = Tokenization(words, "", size, context, mask_prompt, Path(cache), limit)
        if not (examples := tokenization.examples(documents)):
            raise ValueError(f"{documents.path} has nothing to score.")
        if reference is None:
            return score_examples(network, examples)
        return compare(network, models[1], by_length(examples, range(len(examples))))


def choose_context(model: LanguageModel, context: int | None, documents: Documents) -> int:
    """`context` if the model allows it, or else the length of the pieces of a plain text."""
    if context is None:
        return min(model.context_length, _ROW_CONTEXT if documents.has_rows else DEFAULT_CONTEXT)
    if context > model.context_length:
        raise ValueError(
            f"--context {context:,} is longer than the model's {model.context_length:,} tokens."
        )
    return context


def _reference(
    source: Source, adapter_path: Source | None, model_code: Source | None, tokenizer: Tokenizer
) -> LanguageModel:
    fill = filler(None, None, adapter_path, None, max_damage=1)
    network, checkpoint = read_model(source, model_code=model_code)
    if checkpoint.tokenizer is not None:
        require_same_vocabulary(tokenizer, open_tokenizer(checkpoint), source)
    fill(network, checkpoint)
    return network


def _text_tokens(
    tokenizer: Tokenizer, documents: Documents, max_tokens: int | None
) -> Sequence[int]:
    encoded = (tokens for _, tokens in encode_blocks(tokenizer, documents.blocks()))
    tokens = array("I", islice(chain.from_iterable(encoded), max_tokens))
    if len(tokens) < 2:
        raise ValueError(f"{documents.path} has nothing to score.")
    return tokens


def _progress() -> Callable[[int, int], None]:
    shown = time.monotonic()

    def show(done: int, total: int) -> None:
        nonlocal shown
        if time.monotonic() > shown + SECONDS_BETWEEN_LINES:
            shown = time.monotonic()
            logging.getLogger(__name__).info(f"Read {done:,} of {total:,} tokens.")

    return show
