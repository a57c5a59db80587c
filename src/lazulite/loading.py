"""A model and its tokenizer in one call."""

from collections.abc import Callable
from dataclasses import replace

import lazulite.core as mx
from lazulite.formats import Checkpoint
from lazulite.formats.sources import Source
from lazulite.models import LanguageModel
from lazulite.models.loading import float_dtype, load_weights, read_model
from lazulite.text import Tokenizer
from lazulite.text.loading import open_tokenizer


def load(
    model: Source,
    *,
    tokenizer: Source | None = None,
    dtype: mx.Dtype | str | None = None,
    quantize: str | None = None,
    adapter_path: Source | None = None,
    model_code: Source | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> tuple[LanguageModel, Tokenizer]:
    """Load a model and its tokenizer from a Hugging Face name, a folder or a file.

    Args:
        model: Where the model is. A name is downloaded once, and then needs no network.
        tokenizer: Where to take the tokenizer from, if not from the model.
        dtype: float32, float16 or bfloat16. By default the weights are used as they are stored,
            straight from their files.
        quantize: "q4" or "q8", to quantize each matrix as it is read, as `convert` would.
        adapter_path: A LoRA adapter to apply.
        model_code: A Python file to run, which defines the model's architecture. No other code is
            run, and none from the model's folder.
        progress: Called while quantizing, with the number of values done and their total.
    """
    fill = filler(dtype, quantize, adapter_path, progress)
    network, checkpoint = read_model(model, tokenizer, model_code)
    fill(network, checkpoint)
    return network, open_tokenizer(checkpoint)


def filler(
    dtype: mx.Dtype | str | None,
    quantize: str | None,
    adapter_path: Source | None,
    progress: Callable[[int, int], None] | None,
) -> Callable[[LanguageModel, Checkpoint], None]:
    """What gives the model of `read_model` its weights. It checks what it can before a download."""
    dtype, adapter = float_dtype(dtype), None
    if adapter_path is not None:
        from lazulite.formats.adapters import read_adapter

        adapter = read_adapter(adapter_path)

    def fill(network: LanguageModel, checkpoint: Checkpoint) -> None:
        if quantize is not None:
            from lazulite.convert.recipe import Recipe

            quantized = Recipe(dtype=dtype, preset=quantize).apply(network, checkpoint, progress)
            checkpoint = replace(checkpoint, tensors=dict(quantized))
        load_weights(network, checkpoint, dtype)
        if adapter is not None:
            from lazulite.models.lora import apply_adapter

            apply_adapter(network, adapter)

    return fill
