"""The two orders in which files keep the features that RoPE turns together.

Hugging Face pairs feature i of a head with i + head_dim / 2. Meta and llama.cpp pair neighbours.
"""

import lazulite.core as mx
from lazulite.formats.checkpoint import Tensor

_ROTATED = (".q_proj.weight", ".q_proj.bias", ".k_proj.weight", ".k_proj.bias", "_norm.weight")


def to_neighbours(name: str, tensor: Tensor, head_dim: int) -> Tensor:
    """A tensor in Meta's order, if it is one that makes queries or keys."""
    return _reordered(name, tensor, 2, head_dim // 2)


def to_halves(name: str, tensor: Tensor, head_dim: int) -> Tensor:
    """The inverse of `to_neighbours`."""
    return _reordered(name, tensor, head_dim // 2, 2)


def _reordered(name: str, tensor: Tensor, outer: int, inner: int) -> Tensor:
    if ".self_attn." not in name or not name.endswith(_ROTATED):
        return tensor
    # A tensor that is not made of whole heads is refused, by name, when the model is built.
    if not tensor.shape or not outer * inner or tensor.shape[0] % (outer * inner):
        return tensor
    return tensor[mx.arange(tensor.shape[0]).reshape(-1, outer, inner).swapaxes(1, 2).reshape(-1)]
