"""A model as llama.cpp wants it: its settings and tokenizer as metadata, and its tensors' names.

A model that llama.cpp would run otherwise is refused, before any tensor is converted.
"""

from pathlib import Path
from typing import Any

from lazulite.convert.gguf_vocabulary import vocabulary_metadata
from lazulite.engine import Sampling
from lazulite.formats import Checkpoint, Settings
from lazulite.formats.gguf.pooling import pooling_metadata
from lazulite.formats.gguf.sampling import sampling_metadata
from lazulite.formats.gguf.writing import write_gguf
from lazulite.formats.pipeline import declares_pooling
from lazulite.models import LanguageModel
from lazulite.models.encoder import declared_pipeline
from lazulite.models.spelling import Tensors
from lazulite.models.spelling.gguf import gguf_spelling
from lazulite.text import Tokenizer

# In llama.cpp the length of a reply is the caller's to choose.
_RULES_NOT_LOST = ("suppress_tokens", "max_length", "max_new_tokens", "sampling_refusal")


def export_gguf(
    path: Path,
    model: LanguageModel,
    checkpoint: Checkpoint,
    tokenizer: Tokenizer,
    tensors: Tensors,
    file_type: int | None = None,
) -> int:
    """Write `tensors`, those of `checkpoint` in their final types, and return their bytes.

    `file_type` is GGUF's number for the preset that they follow, if they follow one.
    """
    spelling, metadata = gguf_spelling(model), gguf_metadata(path, model, checkpoint, tokenizer)
    # The tensors are lazy, so their shapes cost nothing.
    planned = spelling.write_tensors(model, checkpoint.tensors.items())
    shapes = {name: tensor.shape for name, tensor in planned}
    written = spelling.write_tensors(model, tensors)
    return write_gguf(path, metadata, shapes, written, file_type or checkpoint.file_type)


def gguf_metadata(
    path: Path, model: LanguageModel, checkpoint: Checkpoint, tokenizer: Tokenizer
) -> dict[str, Any]:
    """The file's metadata, or an error if GGUF cannot hold the model."""
    assert checkpoint.tokenizer is not None
    settings = gguf_spelling(model).metadata_of(model)
    architecture = settings["general.architecture"]
    sampling = _sampling(tokenizer.default_sampling, checkpoint.generation_config)
    return {
        # Readers look for it in the first bytes.
        "general.architecture": architecture,
        "general.type": "model",
        "general.quantization_version": 2,
        **sampling_metadata(sampling, model.context_length),
        **settings,
        **_pooling(model, checkpoint, tokenizer, architecture),
        **vocabulary_metadata(
            checkpoint.tokenizer, tokenizer, model.config.vocab_size, path.stem, architecture
        ),
    }


def _pooling(
    model: LanguageModel, checkpoint: Checkpoint, tokenizer: Tokenizer, architecture: str
) -> dict[str, Any]:
    if model.generates and not declares_pooling(checkpoint.pipeline):
        return {}
    pipeline = declared_pipeline(model, checkpoint)
    if pipeline.lowercases and tokenizer.encode("A") != tokenizer.encode("a"):
        raise ValueError("GGUF cannot hold do_lower_case. Convert to a folder instead.")
    return pooling_metadata(pipeline, architecture)


def _sampling(sampling: Sampling, config: Settings) -> dict[str, Any]:
    """The `sampling` that `config` asks for, under generation_config.json's names."""
    rules = sampling.rules
    if refusal := rules.sampling_refusal if sampling.temp else rules.refusal:
        raise ValueError(refusal)
    for name, value in vars(rules).items():
        if value and name not in _RULES_NOT_LOST:
            raise config.error(name, "GGUF has no key for it. Remove it, or convert to a folder")
    values: dict[str, Any] = {
        "temperature": float(sampling.temp),
        "top_k": int(sampling.top_k),
        "top_p": float(sampling.top_p),
        "min_p": float(sampling.min_p),
        "repetition_penalty": float(sampling.repetition_penalty),
    }
    if sampling == Sampling(rules=rules):
        values = {}
    return values | (
        {"suppress_tokens": list(rules.suppress_tokens)} if rules.suppress_tokens else {}
    )
