"""Clipping of gradients by their joint norm."""

from typing import Any

import lazulite.core as mx
from lazulite.nn.utils import clip_by_norm


def clip_grad_norm(grads: Any, max_norm: float | mx.array) -> tuple[Any, mx.array]:
    """Scales a tree of gradients by `min(max_norm / (norm + 1e-6), 1)`, and gives their norm too.

    The result and its derivatives are right even where the sum of squares would overflow. Each
    gradient keeps its type. Complex ones are squared as they are, with no conjugate, as in MLX.
    """
    return clip_by_norm("clip_grad_norm", grads, max_norm, None)
