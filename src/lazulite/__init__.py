"""LLaMA models on a fast, lazy array core.

`load`, `generate`, `stream_generate` and `batch_generate` turn prompts into text.
`load_encoder`, `embed` and `rerank` turn texts into vectors and scores.
Arrays are in `lazulite.core`.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lazulite.embedding import embed, load_encoder, rerank
    from lazulite.loading import load
    from lazulite.text import batch_generate, generate, stream_generate

__version__ = "0.1.2"
__all__ = [
    "batch_generate",
    "embed",
    "generate",
    "load",
    "load_encoder",
    "rerank",
    "stream_generate",
]

if not TYPE_CHECKING:
    # Imported on first use, so that `lazulite --help` and array programs do not wait for them.

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'lazulite' has no attribute {name!r}")
        from importlib import import_module

        embeds = name in ("embed", "load_encoder", "rerank")
        module = "loading" if name == "load" else "embedding" if embeds else "text"
        return getattr(import_module(f"lazulite.{module}"), name)

    def __dir__():
        return [*globals(), *__all__]
