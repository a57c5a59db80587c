"""Loading a model to embed or to rerank with, and the calls that do either at once."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal, TypeAlias

import lazulite.core as mx
from lazulite.embedding.inputs import Reader
from lazulite.embedding.pooling import read_activation
from lazulite.embedding.running import Embedder, Progress, Reranker, Texts
from lazulite.formats import Checkpoint
from lazulite.formats.pipeline import POOLINGS, Pipeline, declares_pooling
from lazulite.formats.sources import Source
from lazulite.loading import filler
from lazulite.models import LanguageModel
from lazulite.models.encoder import Encoder, declared_pipeline
from lazulite.models.loading import read_model
from lazulite.text.loading import tokenizer_data

Task: TypeAlias = Literal["embed", "rerank"]

_log = logging.getLogger(__name__)


def load_encoder(
    model: Source,
    *,
    task: Task | None = None,
    pooling: str | None = None,
    max_length: int | None = None,
    tokenizer: Source | None = None,
    dtype: mx.Dtype | str | None = None,
    quantize: str | None = None,
    adapter_path: Source | None = None,
    model_code: Source | None = None,
    progress: Progress | None = None,
) -> Embedder | Reranker:
    """Load an embedding model or a cross-encoder from a Hugging Face name, a folder or a file.

    Args:
        task: "embed" or "rerank", to refuse a model of the other kind.
        pooling: "mean", "cls", "lasttoken", "max", "weightedmean" or "mean_sqrt_len_tokens", in
            place of what the model declares. With it, any model embeds.
        max_length: The most tokens of a text, in place of what the model declares.
        dtype: What to compute in. By default that is float32, whatever the weights are stored in.

    The other arguments are those of `load`.
    """
    if pooling not in (None, *POOLINGS):
        raise ValueError(f"The pooling must be one of {', '.join(POOLINGS)}, not {pooling!r}.")
    fill = filler(dtype, quantize, adapter_path, progress, max_damage=1)
    network, checkpoint = read_model(model, tokenizer, model_code, generates=False)
    pipeline = declared_pipeline(network, checkpoint)
    found = "embed" if pooling else _task(network, checkpoint)
    _require_task(model, found, task or found or "embed")
    if found == "embed" and not (pooling or pipeline.pooling):
        _log.warning("%s declares no pooling, so the mean of its tokens is taken.", model)
    pipeline = replace(pipeline, pooling=(pooling,) if pooling else pipeline.pooling or ("mean",))
    reader = _reader(network, checkpoint, pipeline, max_length)

    loaded: Embedder | Reranker
    if found == "rerank" and isinstance(network, Encoder):
        usual = "Sigmoid" if len(network.labels) == 1 else "Identity"
        activation = read_activation(pipeline.settings, "activation_fn", usual)
        loaded = Reranker(network, reader, pipeline, activation)
    else:
        loaded = Embedder(network, reader, pipeline)
    fill(network, checkpoint)
    if dtype is None:
        # The norms set the type of what follows them. Products widen a matrix as they read it.
        network.apply(lambda array: array.astype(mx.float32) if array.ndim == 1 else array)
    return loaded


def encoder_task(model: Source, model_code: Source | None = None) -> Task | None:
    """What `load_encoder` would load a model for, or None if it is one for `load`."""
    return _task(*read_model(model, None, model_code, generates=False, reads_tokenizer=False))


def embed(model: Source | Embedder, texts: Texts, **options: Any) -> mx.array:
    """The embedding of each text. `options` are those of `Embedder.embed`.

    To embed more than once, give it what `load_encoder` returned.
    """
    loaded = _loaded(model, "embed")
    assert isinstance(loaded, Embedder)
    return loaded.embed(texts, **options)


def rerank(model: Source | Reranker, query: str, texts: Iterable[str], **options: Any) -> mx.array:
    """How well each text answers `query`. `options` are those of `Reranker.rerank`.

    To rerank more than once, give it what `load_encoder` returned.
    """
    loaded = _loaded(model, "rerank")
    assert isinstance(loaded, Reranker)
    return loaded.rerank(query, texts, **options)


def _loaded(model: Source | Embedder | Reranker, task: Task) -> Embedder | Reranker:
    if isinstance(model, LanguageModel):
        raise ValueError(f"{task} takes a model's name or path, or what load_encoder returned.")
    if not isinstance(model, Embedder | Reranker):
        return load_encoder(model, task=task)
    _require_task("The model", "embed" if isinstance(model, Embedder) else "rerank", task)
    return model


def _task(network: LanguageModel, checkpoint: Checkpoint) -> Task | None:
    if declares_pooling(checkpoint.pipeline):
        return "embed"
    if not isinstance(network, Encoder):
        return None
    return "rerank" if network.labels else "embed"


def _require_task(name: object, found: Task | None, wanted: Task) -> None:
    if found == wanted:
        return
    if found == "rerank":
        raise ValueError(
            f"{name} is a cross-encoder, which scores pairs of texts. Use `lazulite rerank`."
        )
    if found == "embed":
        raise ValueError(
            f"{name} has no classifier to score pairs with. Use `lazulite embed` and compare the "
            "vectors, or name a cross-encoder such as cross-encoder/ms-marco-MiniLM-L6-v2."
        )
    if wanted == "rerank":
        raise ValueError(
            f"{name} generates text, and is no cross-encoder. Use `lazulite generate`."
        )
    raise ValueError(
        f"{name} generates text, and declares no pooling. Use `lazulite generate`, name an "
        "embedding model such as sentence-transformers/all-MiniLM-L6-v2, or choose a --pooling."
    )


def _reader(
    network: LanguageModel, checkpoint: Checkpoint, pipeline: Pipeline, max_length: int | None
) -> Reader:
    if max_length is not None and not 1 <= max_length <= network.context_length:
        raise ValueError(
            f"The model has {network.context_length:,} positions, so its texts cannot have "
            f"{max_length:,} tokens."
        )
    limit = max_length or pipeline.max_length or network.context_length
    return Reader(tokenizer_data(checkpoint), network.config.vocab_size, limit, pipeline.lowercases)
