"""How GGUF spells sliding windows, and which of them llama.cpp cannot run."""

from collections.abc import Iterable
from typing import Any

from lazulite.formats import Settings
from lazulite.models.base import LanguageModel
from lazulite.models.layers.sizes import FULL, SLIDING, periodic

WINDOW_KEY = "attention.sliding_window"
PATTERN_KEY = "attention.sliding_window_pattern"


def read_window(keys: Settings) -> dict[str, Any]:
    """The setting `sliding_window`, if the file has one.

    In some architectures llama.cpp ignores it, but the program that wrote it means it.
    """
    return {"sliding_window": keys.integer(WINDOW_KEY)} if keys.get(WINDOW_KEY) else {}


def read_kinds(keys: Settings, period: int) -> list[str]:
    """The kind of each layer, from a list or a period. `period` is the usual one, or 0 for none."""
    layers = keys.integer("block_count", most=1024)
    if not isinstance(slides := keys.get(PATTERN_KEY), list):
        return periodic(keys.integer(PATTERN_KEY, period or None), layers)
    if len(slides) != layers:
        raise keys.error(PATTERN_KEY, f"the model has {layers} layers")
    return [SLIDING if layer else FULL for layer in slides]


def sliding_pattern(model: LanguageModel, period: int = 0) -> dict[str, Any]:
    """The key that lists the sliding layers, unless they follow the usual `period`."""
    kinds = list(model.config.layer_types)
    if period and kinds == periodic(period, len(kinds)):
        return {}
    return {PATTERN_KEY: [kind == SLIDING for kind in kinds]}


def require_sliding_layers(model: LanguageModel) -> None:
    """Raise for a model that has none, on which llama.cpp would abort."""
    if SLIDING not in model.config.layer_types:
        raise model.settings.error("layer_types", "llama.cpp needs a sliding layer in this family")


def refuse_windows(model: LanguageModel, windows: Iterable[int]) -> None:
    """Raise if one of the layers' `windows` is not 0, for an architecture that ignores them."""
    if window := min(filter(None, windows), default=0):
        raise ValueError(
            f"llama.cpp ignores the sliding window of {model.settings.origin}, so its results "
            f"would differ past {window:,} tokens. Convert to a folder instead, or set "
            f"max_position_embeddings to {window} to export a model with that context."
        )
