"""Queries and keys that stay in the order of their GGUF file, so that their blocks are not copied.

Models pair feature i of a head with i + head_dim / 2, and llama.cpp's LLaMA pairs neighbours. An
attention layer gives the same scores either way, if its RoPE pairs as its rows do.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

import lazulite.core as mx
from lazulite import nn
from lazulite.core.io.tensors import release_file_of
from lazulite.formats import Blocks, Tensor
from lazulite.models.layers.attention import Attention, interleaved
from lazulite.models.layers.rope import Rope
from lazulite.models.spelling import Interleaved
from lazulite.utils import tree_flatten


def keep_file_order(model: nn.Module, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors to load into `model`, whose attention layers are set to match."""

    def was_reordered(path: str) -> bool:
        weight = tensors.get(f"{path}.weight")
        return isinstance(weight, Blocks) and weight.in_file is not None

    for path, layer in model.named_modules():
        if type(layer) is Attention and all(was_reordered(f"{path}.{x}_proj") for x in "qk"):
            layer.rope, layer._in_file_order = _paired(layer.rope, neighbours=True), True
    return dict(file_order(model).write(tensors.items()))


def in_model_order(model: nn.Module, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors that `model` holds, with `keep_file_order` undone lazily."""
    return dict(file_order(model).read(tensors.items()))


def restore_model_order(layer: Attention) -> None:
    """Undoes `keep_file_order` for one layer, by copying its rows."""
    rule = Interleaved(dict.fromkeys(("q_proj", "k_proj", "q_norm", "k_norm"), layer.head_dim))
    stored = tree_flatten(layer.parameters())
    rows = [(name, t) for name, t in rule.read(stored) if isinstance(t, mx.array)]
    mx.eval(rows)
    for _, weight in stored:
        release_file_of(weight)
    layer.load_weights(rows)
    layer.rope, layer._in_file_order = _paired(layer.rope, neighbours=False), False


def layers_in_file_order(model: nn.Module) -> dict[str, Attention]:
    """The layers that `keep_file_order` has set, by their paths."""
    return {
        path: layer
        for path, layer in model.named_modules()
        if isinstance(layer, Attention) and layer._in_file_order
    }


def file_order(model: nn.Module) -> Interleaved:
    """The rule that takes tensors from the usual order to that in which `model` holds them."""
    paths, every = layers_in_file_order(model), interleaved(model).head_dims
    return Interleaved({p: size for p, size in every.items() if p.rpartition(".")[0] in paths})


@lru_cache(16)
def _paired(rope: Rope | None, *, neighbours: bool) -> Rope | None:
    """Layers that shared a RoPE go on sharing one, and with it the array of its frequencies."""
    return rope and replace(rope, traditional=neighbours)
