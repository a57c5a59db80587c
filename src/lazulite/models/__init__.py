"""The models, one to a file, written in the public ops of `lazulite.core`."""

from lazulite.models.base import LanguageModel
from lazulite.models.layers.rope import Rope
from lazulite.models.llama import Llama, LlamaConfig
from lazulite.models.loading import build_model
from lazulite.models.state import FixedCache, KVCache, RecurrentState, RingCache

__all__ = [
    "FixedCache",
    "KVCache",
    "LanguageModel",
    "Llama",
    "LlamaConfig",
    "RecurrentState",
    "RingCache",
    "Rope",
    "build_model",
]
