"""Models from one format into another, quantized or not."""

from lazulite.convert.conversion import Converted, convert, save_model
from lazulite.convert.inspection import Summary, TensorSummary, inspect

__all__ = [
    "Converted",
    "Summary",
    "TensorSummary",
    "convert",
    "inspect",
    "save_model",
]
