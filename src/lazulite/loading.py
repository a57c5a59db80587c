"""A model and its tokenizer in one call."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import lazulite.core as mx
from lazulite.formats import Checkpoint
from lazulite.formats.sources import Source
from lazulite.models import LanguageModel
from lazulite.models.loading import float_dtype, load_weights, read_model
from lazulite.text import Tokenizer
from lazulite.text.loading import open_tokenizer

if TYPE_CHECKING:
    from lazulite.formats.adapters import Adapter


def load(
    model: Source,
    *,
    tokenizer: Source | None = None,
    dtype: mx.Dtype | str | None = None,
    quantize: str | None = None,
    adapter_path: Source | None = None,
    model_code: Source | None = None,
    progress: Callable[[int, int], None] | None = None,
    max_damage: float | None = None,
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
        max_damage: The share of an adapter's or a fine-tune's effect that quantizing may lose.
            Past it, the weights get more bits, with a warning. 1 quantizes as asked.
    """
    fill = filler(dtype, quantize, adapter_path, progress, max_damage)
    network, checkpoint = read_model(model, tokenizer, model_code)
    fill(network, checkpoint)
    return network, open_tokenizer(checkpoint)


def filler(
    dtype: mx.Dtype | str | None,
    quantize: str | None,
    adapter_path: Source | None,
    progress: Callable[[int, int], None] | None,
    max_damage: float | None = None,
    apart: Sequence["Adapter"] = (),
) -> Callable[[LanguageModel, Checkpoint], None]:
    """What gives the model of `read_model` its weights. It checks what it can before a download.

    The weights are also to suit those of the adapters `apart` that fit the model.
    """
    dtype, adapter = float_dtype(dtype), None
    if adapter_path is not None:
        from lazulite.formats.adapters import read_adapter

        adapter = read_adapter(adapter_path)

    def fill(network: LanguageModel, checkpoint: Checkpoint) -> None:
        if quantize is not None or adapter is not None or apart:
            from lazulite.convert.running import weights_to_run

            adapters = [adapter] if adapter else apart
            tensors = weights_to_run(
                network, checkpoint, adapters, dtype, quantize, max_damage, progress
            )
            checkpoint = replace(checkpoint, tensors=tensors)
        load_weights(network, checkpoint, dtype)
        if adapter is not None:
            from lazulite.models.lora import apply_adapter

            apply_adapter(network, adapter)

    return fill
