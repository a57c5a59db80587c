"""LLaMA models on a fast, lazy array core.

`load`, `generate`, `stream_generate` and `batch_generate` turn prompts into text.
Arrays are in `lazulite.core`.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lazulite.loading import load
    from lazulite.text import batch_generate, generate, stream_generate

__version__ = "0.1.2"
__all__ = ["batch_generate", "generate", "load", "stream_generate"]

if not TYPE_CHECKING:
    # Imported on first use, so that `lazulite --help` and array programs do not wait for them.

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'lazulite' has no attribute {name!r}")
        from lazulite import loading, text

        return getattr(loading if name == "load" else text, name)

    def __dir__():
        return [*globals(), *__all__]
