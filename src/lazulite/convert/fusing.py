"""Adding an adapter's updates into a model's weights, one matrix at a time."""

import logging
import math
import os

import lazulite.core as mx
from lazulite.formats.adapters import is_embedding, read_adapter

_TOLERATED_DRIFT = 0.1


class Fuser:
    """Fuses in float32, and keeps count of how much storing the result changes it."""

    def __init__(self, adapter_path: str | os.PathLike[str]) -> None:
        self.adapter = read_adapter(adapter_path)
        self._update_squares: dict[str, float] = {}
        self._error_squares: dict[str, float] = {}

    def __contains__(self, name: str) -> bool:
        """Whether the adapter changes the tensor of this name."""
        return name.endswith(".weight") and name.removesuffix(".weight") in self.adapter.updates

    def fuse(self, name: str, weight: mx.array, dtype: mx.Dtype) -> mx.array:
        """The dense tensor `name` with its update, if it has one, as `dtype`."""
        if name not in self:
            return weight.astype(dtype)
        layer = name.removesuffix(".weight")
        low = self.adapter.updates[layer]
        update = low.scale * (low.a @ low.b if is_embedding(layer) else low.b.T @ low.a.T)
        exact = weight.astype(mx.float32) + update
        stored = exact.astype(dtype)
        self._update_squares[name] = float(mx.square(update).sum())
        self.note_stored(name, exact, stored)
        return stored

    def note_stored(self, name: str, exact: mx.array, stored: mx.array) -> None:
        """Say that a float32 result of `fuse` reads back as `stored`, as after quantization."""
        if name in self:
            self._error_squares[name] = float(mx.square(stored.astype(mx.float32) - exact).sum())

    @property
    def drift(self) -> float:
        """The norm of the error that storing has made, over the norm of the updates."""
        updates = sum(self._update_squares.values())
        return math.sqrt(sum(self._error_squares.values()) / updates) if updates else 0.0

    def report(self) -> None:
        """Warn if the stored weights have lost much of the adapter."""
        if self.drift > _TOLERATED_DRIFT:
            logging.getLogger(__name__).warning(
                "The fused weights drift from the exact ones by %.0f%% of the adapter's update, "
                "which their type is too coarse to hold. If the model has lost what it learned, "
                "fuse into --dtype float32, unquantized, or keep the adapter apart.",
                100 * self.drift,
            )
