"""The models, one to a file, written in the public ops of `lazulite.core`."""

from lazulite.models.cache import KVCache
from lazulite.models.llama import Llama, LlamaConfig
from lazulite.models.loading import build_model
from lazulite.models.rope import Rope

__all__ = ["KVCache", "Llama", "LlamaConfig", "Rope", "build_model"]
