"""The models, one to a file, written in the public ops of `lazulite.core`."""

from lazulite.formats import Settings
from lazulite.models.base import LanguageModel
from lazulite.models.layers.rope import Rope
from lazulite.models.llama import Llama, LlamaConfig
from lazulite.models.loading import build_model, default_settings, new_model
from lazulite.models.spelling import Changed, Joined, Renamed, Rule, Stacked
from lazulite.models.spelling.gguf import GGUFSpelling
from lazulite.models.spelling.multimodal import Wrapper
from lazulite.models.state import FixedCache, KVCache, RecurrentState, RingCache, SharedCache

__all__ = [
    "Changed",
    "FixedCache",
    "GGUFSpelling",
    "Joined",
    "KVCache",
    "LanguageModel",
    "Llama",
    "LlamaConfig",
    "RecurrentState",
    "Renamed",
    "RingCache",
    "Rope",
    "Rule",
    "Settings",
    "SharedCache",
    "Stacked",
    "Wrapper",
    "build_model",
    "default_settings",
    "new_model",
]
