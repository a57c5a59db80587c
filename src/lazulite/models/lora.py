"""Low-rank adaptation: small trainable updates beside a model's frozen layers."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import lazulite.core as mx
from lazulite import nn
from lazulite.formats import Quantized, Tensor
from lazulite.formats.adapters import Adapter, LowRank, is_embedding, read_adapter
from lazulite.formats.rotary import to_halves, to_neighbours
from lazulite.models.llama import Llama, LlamaConfig
from lazulite.models.loading import model_tensors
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
        return y + (self.scale * narrow) @ widening


class LoRALinear(_Adapted):
    """A linear layer, dense or quantized, plus `scale * dropout(x) @ lora_a @ lora_b`."""

    def __call__(self, x: mx.array) -> mx.array:
        # Added to a product that is rounded already, a small update would be rounded away.
        # Training takes the quicker product: its gradient passes through that rounding.
        is_widened = x.dtype.size < mx.float32.size and not self.training
        y = self.base(x.astype(mx.float32) if is_widened else x)
        total = self._added(y, self.dropout(x) @ self.lora_a, self.lora_b)
        return total.astype(x.dtype if is_widened else y.dtype)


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
    _require_unadapted(model)
    shapes = {
        name.removesuffix(".weight"): tensor.shape
        for name, tensor in model_tensors(model).items()
        if len(tensor.shape) == 2 and not name.startswith(skipped)
    }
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
    _require_unadapted(model)
    adapter = fitted(adapter, model_tensors(model), model.config)
    _attach(model, adapter.updates, adapter.dropout)


def fitted(adapter: Adapter, tensors: Mapping[str, Tensor], config: LlamaConfig) -> Adapter:
    """The adapter with its outputs in the model's order, or an error if it is another model's."""
    adapter.check({name: t.shape for name, t in tensors.items()}, config.tie_word_embeddings)
    for name, copy in adapter.base_weights.items():
        if name not in tensors or not _is_rounding_of(copy, tensors[name]):
            raise ValueError(
                f"{adapter.path} holds its own {name}, which differs from the model's. "
                "Use the model that the adapter was trained on, or merge it with peft."
            )
    order = adapter.rope_traditional
    if config.stored_traditional if order is None else order:
        return replace(
            adapter, updates=_reordered(adapter.updates, to_halves, config), rope_traditional=False
        )
    return adapter


def adapter_of(model: Llama, path: Path, dropout: float) -> Adapter:
    """The updates that `model` holds now, in the order of its file, as mlx-lm needs them."""
    updates, config = lora_updates(model), model.config
    if config.stored_traditional:
        updates = _reordered(updates, to_neighbours, config)
    return Adapter(path, updates, dropout, rope_traditional=config.stored_traditional)


def lora_updates(model: Llama) -> dict[str, LowRank]:
    """The updates that `model` holds now, by the paths of their layers."""
    return {
        name: LowRank(module.lora_a, module.lora_b, module.scale)
        for name, module in sorted(model.named_modules())
        if isinstance(module, _Adapted)
    }


def _reordered(
    updates: Mapping[str, LowRank], order: Callable[[str, Tensor, int], Tensor], config: LlamaConfig
) -> dict[str, LowRank]:
    reordered = {}
    for name, update in updates.items():
        rows = order(f"{name}.weight", update.b.T, config.head_dim)
        assert isinstance(rows, mx.array)
        reordered[name] = replace(update, b=rows.T)
    return reordered


def _is_rounding_of(copy: mx.array, weight: Tensor) -> bool:
    """Whether the two are one matrix, but for the type or the quantization of either."""
    if copy.shape != weight.shape:
        return False
    if isinstance(weight, Quantized):
        errors, steps = copy - weight.dense(), weight.scales.astype(mx.float32)
        return bool((mx.square(errors).mean(-1) <= mx.square(steps).mean(-1)).all())
    return any(
        mx.array_equal(copy.astype(dtype), weight.astype(dtype))
        for dtype in (copy.dtype, weight.dtype)
    )


def _require_unadapted(model: Llama) -> None:
    if lora_updates(model):
        raise ValueError("The model has an adapter already. Load it again to use another.")


def _attach(model: Llama, updates: Mapping[str, LowRank], dropout: float) -> None:
    modules = dict(model.freeze().named_modules())
    adapted = {
        name: (LoRAEmbedding if is_embedding(name) else LoRALinear)(modules[name], update, dropout)
        for name, update in updates.items()
    }
    model.update_modules(tree_unflatten(adapted)).train(model.training)
    mx.eval(model.trainable_parameters())
