"""The layers that families share."""

from importlib import import_module
from typing import TYPE_CHECKING

from lazulite.models.layers.attention import Attention, interleaved, join_heads, split_heads
from lazulite.models.layers.feed_forward import FeedForward, gated
from lazulite.models.layers.norms import LayerInputNorm, widened
from lazulite.models.layers.rope import Rope
from lazulite.models.layers.sizes import Sizes

if TYPE_CHECKING:
    from lazulite.models.layers.convolution import ShortConvolution
    from lazulite.models.layers.experts import ExpertLinear, Experts, Router, top_experts

__all__ = [
    "Attention",
    "ExpertLinear",
    "Experts",
    "FeedForward",
    "LayerInputNorm",
    "Rope",
    "Router",
    "ShortConvolution",
    "Sizes",
    "gated",
    "interleaved",
    "join_heads",
    "split_heads",
    "top_experts",
    "widened",
]

# Only some families need these, so they are imported on first use.
_MODULES = {
    "ShortConvolution": "convolution",
    **dict.fromkeys(("ExpertLinear", "Experts", "Router", "top_experts"), "experts"),
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
