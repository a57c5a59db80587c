"""Low-rank adaptation: small trainable updates beside a model's frozen layers."""

import math
import os
from collections.abc import Mapping, Sequence

import lazulite.core as mx
from lazulite import nn
from lazulite.formats.adapters import Adapter, LowRank, is_embedding, read_adapter
from lazulite.models.llama import Llama
from lazulite.utils import tree_unflatten


class _Adapted(nn.Module):
    def __init__(self, base: nn.Module, update: LowRank, dropout: float) -> None:
        super().__init__()
        self.base = base
        self.lora_a, self.lora_b, self.scale = update.a, update.b, update.scale
        self.dropout = nn.Dropout(dropout)

    def _extra_repr(self) -> str:
        return f"rank={self.lora_a.shape[1]}, scale={self.scale}"

    def _added(self, y: mx.array, narrow: mx.array, widening: mx.array) -> mx.array:
        return (y + (self.scale * narrow) @ widening).astype(y.dtype)


class LoRALinear(_Adapted):
    """A linear layer, dense or quantized, plus `scale * dropout(x) @ lora_a @ lora_b`."""

    def __call__(self, x: mx.array) -> mx.array:
        return self._added(self.base(x), self.dropout(x) @ self.lora_a, self.lora_b)


class LoRAEmbedding(_Adapted):
    """An embedding, dense or quantized, to whose table `scale * lora_a @ lora_b` is added."""

    def __call__(self, tokens: mx.array) -> mx.array:
        return self._added(self.base(tokens), self.dropout(self.lora_a[tokens]), self.lora_b)

    def as_linear(self, x: mx.array) -> mx.array:
        """The product of `x` with each row of the table."""
        return self._added(self.base.as_linear(x), self.dropout(x) @ self.lora_b.T, self.lora_a.T)


def add_lora(
    model: Llama,
    *,
    rank: int,
    scale: float,
    dropout: float = 0.0,
    targets: Sequence[str] | None = None,
    layers: int | None = None,
) -> None:
    """Freeze `model`, and give it new updates, which start at zero.

    `targets` are ends of paths, such as "q_proj" or "lm_head"; by default, every matrix inside the
    blocks. Only the last `layers` blocks are adapted.
    """
    count = len(model.model.layers)
    if layers is not None and layers > count:
        raise ValueError(f"LoRA cannot go on {layers} layers of a model that has {count}.")
    skipped = tuple(f"model.layers.{index}." for index in range(count - (layers or count)))
    shapes = {name: s for name, s in _shapes(model).items() if not name.startswith(skipped)}
    chosen = {name for name in shapes if targets is None and name.startswith("model.layers.")}
    for target in targets or ():
        matching = {name for name in shapes if f".{name}".endswith(f".{target}")}
        if not matching:
            known = ", ".join(sorted({name.rpartition(".")[2] for name in shapes}))
            raise ValueError(f"The model has no {target!r} to adapt. The targets are {known}.")
        chosen |= matching
    if not chosen:
        raise ValueError("LoRA needs at least one target.")

    updates = {}
    for name in sorted(chosen):
        inputs, outputs = shapes[name] if is_embedding(name) else shapes[name][::-1]
        if rank > min(inputs, outputs):
            raise ValueError(f"A rank of {rank} is more than {name} of shape {shapes[name]} has.")
        bound = 1 / math.sqrt(rank if is_embedding(name) else inputs)
        a = mx.random.uniform(-bound, bound, (inputs, rank))
        updates[name] = LowRank(a, mx.zeros((rank, outputs)), scale)
    _attach(model, updates, dropout)


def apply_adapter(model: Llama, adapter: Adapter | str | os.PathLike[str]) -> None:
    """Freeze `model`, and put a saved adapter's updates beside its layers."""
    adapter = adapter if isinstance(adapter, Adapter) else read_adapter(adapter)
    shapes = {f"{name}.weight": shape for name, shape in _shapes(model).items()}
    adapter.check(shapes, model.config.tie_word_embeddings)
    _attach(model, adapter.updates, adapter.dropout)


def lora_updates(model: Llama) -> dict[str, LowRank]:
    """The updates that `model` holds now, by the paths of their layers."""
    return {
        name: LowRank(module.lora_a, module.lora_b, module.scale)
        for name, module in sorted(model.named_modules())
        if isinstance(module, _Adapted)
    }


def _shapes(model: Llama) -> dict[str, tuple[int, ...]]:
    """The dense shape of each layer's matrix."""
    if lora_updates(model):
        raise ValueError("The model has an adapter already. Load it again to use another.")
    return {
        name: (len(m.weight), m.weight.shape[1] * 32 // m.bits) if "scales" in m else m.weight.shape
        for name, m in model.named_modules()
        if "weight" in m and m.weight.ndim == 2
    }


def _attach(model: Llama, updates: Mapping[str, LowRank], dropout: float) -> None:
    modules = dict(model.freeze().named_modules())
    adapted = {
        name: (LoRAEmbedding if is_embedding(name) else LoRALinear)(modules[name], update, dropout)
        for name, update in updates.items()
    }
    model.update_modules(tree_unflatten(adapted)).train(model.training)
    mx.eval(model.trainable_parameters())
