"""The sampling that a GGUF file suggests, to and from the settings of generation_config.json."""

from collections.abc import Mapping
from typing import Any

from lazulite.formats.gguf.keys import as_written
from lazulite.formats.settings import Settings

_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
    "suppress_tokens": "tokenizer.ggml.suppress_tokens",
}
_PENALTY_WINDOW = "general.sampling.penalty_last_n"
# What llama.cpp uses for those that a file leaves out.
_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}


def read_sampling(metadata: Settings, context: int) -> dict[str, Any]:
    """The generation_config.json of a model with that `context`."""
    sampling = {name: as_written(metadata.get(k)) for name, k in _KEYS.items() if k in metadata}
    if sampling.keys() & _DEFAULTS:
        sampling = _DEFAULTS | sampling
        # In llama.cpp, 0 or less turns these off.
        for name in ("temperature", "top_k"):
            if type(sampling[name]) in (int, float) and sampling[name] < 0:
                sampling[name] = 0
        sampling["do_sample"] = sampling["temperature"] != 0
    window = metadata.get(_PENALTY_WINDOW, -1)
    if window == 0:
        sampling.pop("repetition_penalty", None)
    is_whole = type(window) is int and not 0 < window < context
    if not is_whole and sampling.get("repetition_penalty", 1) != 1:
        raise metadata.error(_PENALTY_WINDOW, "the penalty can only cover the whole context")
    return sampling


def sampling_metadata(sampling: Mapping[str, Any], context: int) -> dict[str, Any]:
    """The keys that say the same as `sampling`, which has generation_config.json's names."""
    metadata = {_KEYS[name]: value for name, value in sampling.items()}
    if sampling.get("repetition_penalty", 1) != 1:
        metadata[_PENALTY_WINDOW] = context
    return metadata
