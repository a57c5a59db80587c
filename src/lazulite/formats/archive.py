"""What makes an npz file a whole model: a folder's small files, each as an array of bytes."""

from dataclasses import replace
from pathlib import Path

import lazulite.core as mx
from lazulite.files.text import LARGEST_FILE, decode_text, parse_object
from lazulite.formats.checkpoint import TokenizerData
from lazulite.formats.generation_config import GENERATION_CONFIG
from lazulite.formats.pipeline import Files, is_pipeline_file
from lazulite.formats.settings import Settings


def take_documents(
    path: Path, arrays: dict[str, mx.array]
) -> tuple[Settings, Settings, TokenizerData | None, Files] | None:
    """Removes the config, the generation config, the tokenizer and the pipeline from `arrays`."""
    if "config.json" not in arrays:
        return None

    def take(name: str) -> bytes:
        if arrays[name].nbytes > LARGEST_FILE:
            raise ValueError(
                f"{name} in {path} is larger than the limit of {LARGEST_FILE // 10**6} MB."
            )
        return bytes(arrays.pop(name))

    def settings(name: str) -> Settings:
        origin = f"{name} in {path}"
        text = decode_text(take(name), origin) if name in arrays else "{}"
        return Settings(origin, parse_object(text, origin))

    tokenizer, config = None, settings("tokenizer_config.json")
    if "tokenizer.json" in arrays:
        tokenizer = TokenizerData(path, "tokenizers", take("tokenizer.json"), config)
    elif "tokenizer.model" in arrays:
        tokenizer = TokenizerData(path, "sentencepiece", take("tokenizer.model"), config)
    model = settings("config.json")
    if tokenizer is not None:
        tokenizer = replace(tokenizer, model_type=str(model.get("model_type", "")))
    pipeline = {name: take(name) for name in list(arrays) if is_pipeline_file(name)}
    return model, settings(GENERATION_CONFIG), tokenizer, pipeline
