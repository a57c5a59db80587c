"""Writing an adapter by itself, for llama.cpp and Ollama."""

import logging
from pathlib import Path

import lazulite.core as mx
from lazulite.convert.survival import Guard
from lazulite.formats.adapters import read_adapter, trained_on, write_gguf_adapter
from lazulite.formats.sources import Source
from lazulite.models.loading import read_model
from lazulite.models.lora import fitted
from lazulite.models.spelling.gguf import gguf_spelling
from lazulite.models.spelling.gguf_updates import to_gguf

_log = logging.getLogger(__name__)


def export_adapter(
    source: Source,
    path: Path,
    base: Source | None,
    dtype: mx.Dtype | None,
    model_code: Source | None,
    tokenizer: Source | None,
    max_damage: float,
) -> float:
    """Write the adapter for the model `base`, and return the bits of each of its numbers."""
    adapter = read_adapter(source)
    named = base
    if base is None and adapter.architecture is None:
        named = trained_on(adapter.folder)
    if not named:
        raise ValueError(f"{source} does not say which model it adapts. Name that with --base.")
    try:
        model, checkpoint = read_model(named, tokenizer, model_code, generates=False)
    except FileNotFoundError as error:
        if base is not None:
            raise
        raise FileNotFoundError(
            f"{source} was trained on {named}, which was not found. Name that model with --base."
        ) from error
    # A model that GGUF cannot hold has no file for the adapter to go with.
    gguf_spelling(model).metadata_of(model)
    guard = Guard.of(model, checkpoint, adapter, max_damage)
    if guard and (fault := guard.settle_base(may_quantize=False)):
        _log.warning("%s", fault)
    dtype = dtype or mx.float32
    write_gguf_adapter(path, to_gguf(fitted(adapter, model, checkpoint.tensors), model), dtype)
    return 8.0 * dtype.size
