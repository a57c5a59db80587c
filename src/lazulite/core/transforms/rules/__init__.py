"""The rules of the built-in primitives, by family. Importing a family registers it."""

from lazulite.core.transforms.rules import (
    convolution,
    custom,
    elementwise,
    fused,
    gathered,
    indexing,
    matrices,
    quantized,
    recurrences,
    reductions,
    scans,
    views,
)

__all__ = [
    "convolution",
    "custom",
    "elementwise",
    "fused",
    "gathered",
    "indexing",
    "matrices",
    "quantized",
    "recurrences",
    "reductions",
    "scans",
    "views",
]
