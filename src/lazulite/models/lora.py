"""Low-rank adaptation: small trainable updates beside a model's frozen layers."""

import contextlib
import math
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import lazulite.core as mx
from lazulite import nn
from lazulite.formats import Blocks, Quantized, Tensor, expanded
from lazulite.formats.adapters import Adapter, LowRank, read_adapter
from lazulite.models.base import LanguageModel
from lazulite.models.file_order import file_order, layers_in_file_order, restore_model_order
from lazulite.models.layers.attention import interleaved
from lazulite.models.layers.experts import (
    ExpertLinear,
    QuantizedExpertLinear,
    Router,
    expert_products,
)
from lazulite.models.layers.latent_attention import SplitByHead
from lazulite.models.loading import model_tensors
from lazulite.models.packed_layers import AdjustedExperts, AdjustedLinear
from lazulite.models.spelling import Joined, Permuted, Renamed, Stacked, read_by
from lazulite.models.spelling.gguf_updates import from_gguf
from lazulite.models.spelling.multimodal import text_part
from lazulite.utils import tree_unflatten

# A linear layer with fewer inputs or outputs is a gate, and is adapted only if it is named.
_NARROWEST = 8
_GATE_RATIO = 32


class _Adapted(nn.Module):
    def __init__(self, base: nn.Module, update: LowRank, dropout: float) -> None:
        super().__init__()
        self.base = base
        self.lora_a, self.lora_b, self.scale = update.a, update.b, update.scale
        self.dropout = nn.Dropout(dropout)

    def _extra_repr(self) -> str:
        return f"rank={self.lora_a.shape[-1]}, scale={self.scale}"


class LoRALinear(_Adapted):
    """A linear layer, dense or quantized, plus `scale * dropout(x) @ lora_a @ lora_b`."""

    def __call__(self, x: mx.array, *chosen: mx.array) -> mx.array:
        return self.updated(self.base(self.widened(x), *chosen), x, *chosen)

    def widened(self, x: mx.array) -> mx.array:
        """`x` as the base layer is to take it."""
        return x.astype(mx.float32) if self._widens(x) else x

    def updated(self, y: mx.array, x: mx.array, *chosen: mx.array) -> mx.array:
        """The output for `x`, given the base layer's."""
        total = y + self._update(self.dropout(x), *chosen)
        return total.astype(x.dtype if self._widens(x) else y.dtype)

    def _widens(self, x: mx.array) -> bool:
        # Added to a product that is rounded already, a small update would be rounded away.
        # Training takes the quicker product: its gradient passes through that rounding.
        return x.dtype.size < mx.float32.size and not self.training

    def _update(self, x: mx.array, *chosen: mx.array) -> mx.array:
        return (self.scale * (x @ self.lora_a)) @ self.lora_b


class LoRAExperts(LoRALinear):
    """A layer of experts, dense or quantized, with an update for each expert."""

    def _update(self, x: mx.array, *chosen: mx.array) -> mx.array:
        narrow = expert_products(x, self.lora_a.swapaxes(1, 2), *chosen)
        return expert_products(self.scale * narrow, self.lora_b.swapaxes(1, 2), *chosen)


class LoRAEmbedding(_Adapted):
    """An embedding, dense or quantized, to whose table `scale * lora_a @ lora_b` is added."""

    def __call__(self, tokens: mx.array) -> mx.array:
        return self._added(self.base(tokens), self.dropout(self.lora_a[tokens]), self.lora_b)

    def as_linear(self, x: mx.array) -> mx.array:
        """The product of `x` with each row of the table."""
        return self._added(self.base.as_linear(x), self.dropout(x) @ self.lora_b.T, self.lora_a.T)

    def _added(self, y: mx.array, narrow: mx.array, widening: mx.array) -> mx.array:
        return y + (self.scale * narrow) @ widening


# By exact type: a subclass may compute something else, which fusing would not preserve.
_ADAPTED: dict[type[nn.Module], type[_Adapted]] = {
    nn.Linear: LoRALinear,
    nn.QuantizedLinear: LoRALinear,
    nn.Embedding: LoRAEmbedding,
    nn.QuantizedEmbedding: LoRAEmbedding,
    ExpertLinear: LoRAExperts,
    QuantizedExpertLinear: LoRAExperts,
    AdjustedLinear: LoRALinear,
    AdjustedExperts: LoRAExperts,
    Router: LoRALinear,  # Never trained here, but mlx-lm's adapters have updates for routers.
}


def add_lora(
    model: LanguageModel,
    *,
    rank: int,
    scale: float,
    dropout: float = 0.0,
    targets: Sequence[str] | None = None,
    layers: int | None = None,
) -> None:
    """Freeze `model`, and give it new updates, which start at zero.

    `targets` are ends of paths, such as "q_proj". By default they are the linear layers inside the
    blocks, without the experts. Only the last `layers` blocks are adapted.
    """
    _require_unadapted(model)
    blocks = tuple(f"{path}." for path in model.paths().blocks)
    if layers is not None and layers > len(blocks):
        raise ValueError(f"LoRA cannot go on {layers} layers of a model that has {len(blocks)}.")
    skipped = blocks[: len(blocks) - (layers or len(blocks))]
    kinds = {
        path: _ADAPTED[type(layer)]
        for path, layer in _adaptable(model).items()
        if not isinstance(layer, Router) and not path.startswith(skipped)
    }
    tensors = model_tensors(model)
    shapes = {path: tensors[f"{path}.weight"].shape for path in kinds}
    if targets is None:
        linear = [path for path, kind in kinds.items() if kind is LoRALinear]
        chosen = {p for p in linear if p.startswith(blocks) and not _is_gate(shapes[p], rank)}
    else:
        chosen = {path for target in targets for path in _matching(target, kinds)}
    if not chosen:
        raise ValueError("LoRA needs at least one target.")

    updates = {}
    for path in sorted(chosen):
        *experts, rows, columns = shapes[path]
        is_embedding = kinds[path] is LoRAEmbedding
        inputs, outputs = (rows, columns) if is_embedding else (columns, rows)
        if rank > min(inputs, outputs):
            raise ValueError(f"A rank of {rank} is more than {path} of shape {shapes[path]} has.")
        bound = 1 / math.sqrt(rank if is_embedding else inputs)
        a = mx.random.uniform(-bound, bound, (*experts, inputs, rank))
        updates[path] = LowRank(a, mx.zeros((*experts, rank, outputs)), scale)
    _attach(model, updates, dropout)


def apply_adapter(model: LanguageModel, adapter: Adapter | str | os.PathLike[str]) -> None:
    """Freeze `model`, and put a saved adapter's updates beside its layers."""
    adapter = adapter if isinstance(adapter, Adapter) else read_adapter(adapter)
    _require_unadapted(model)
    adapter = fitted(adapter, model, model_tensors(model))
    _attach(model, adapter.updates, adapter.dropout)


def adapted_layers(
    model: LanguageModel, adapter: Adapter | str | os.PathLike[str]
) -> dict[str, nn.Module]:
    """The layers that a saved adapter would put at these paths of `model`, which is not changed."""
    adapter = adapter if isinstance(adapter, Adapter) else read_adapter(adapter)
    _require_unadapted(model)
    updates = fitted(adapter, model, model_tensors(model)).updates
    layers = _layers(model, _reordered(updates, file_order(model).to_neighbours), 0.0)
    mx.eval([(layer.lora_a, layer.lora_b) for layer in layers.values()])
    return layers


def fitted(adapter: Adapter, model: LanguageModel, tensors: Mapping[str, Tensor]) -> Adapter:
    """The adapter with its outputs in the model's order, or an error if it is another model's.

    `tensors` are the model's weights, which it need not hold itself.
    """
    kinds = {path: _ADAPTED[type(layer)] for path, layer in _adaptable(model).items()}
    embeddings = frozenset(path for path, kind in kinds.items() if kind is LoRAEmbedding)
    is_gguf = adapter.architecture is not None
    if is_gguf:
        adapter = from_gguf(adapter, model)
    elif adapter.updates.keys().isdisjoint(kinds) or model.is_built_in():
        adapter = _text_updates(adapter)
    updates = {_own_path(model, path, kinds): low for path, low in adapter.updates.items()}
    if len(updates) < len(adapter.updates):
        raise ValueError(f"{adapter.path} adapts a layer under two names. Give a single adapter.")
    updates = _with_stacked_experts(model, updates)
    for split in model.spelling():
        if isinstance(split, SplitByHead):
            updates = split.read_updates(updates)
    updates = _split_like_weights(model, updates, kinds)
    adapter = replace(adapter, updates=updates, embeddings=embeddings)
    _require_both_ends(adapter, model)
    _require_shapes(adapter, {path: tensors[f"{path}.weight"].shape for path in kinds})
    for name, copy in adapter.base_weights.items():
        if name not in tensors or not _is_rounding_of(copy, tensors[name]):
            raise ValueError(
                f"{adapter.path} holds its own {name}, which differs from the model's. "
                "Use the model that the adapter was trained on, or merge it with peft."
            )
    if is_gguf:
        return adapter
    for rule in _permutations(model):
        adapter = replace(adapter, updates=_permuted(adapter.updates, rule))
    order = adapter.rope_traditional
    if model.stored_interleaved if order is None else order:
        updates = _reordered(adapter.updates, interleaved(model).to_halves)
        return replace(adapter, updates=updates, rope_traditional=False)
    return adapter


def adapter_of(model: LanguageModel, path: Path, dropout: float) -> Adapter:
    """The updates that `model` holds now, in the order of its file, as mlx-lm needs them."""
    updates = lora_updates(model)
    for rule in _permutations(model):
        updates = _permuted(updates, rule.inverse())
    if model.stored_interleaved:
        updates = _reordered(updates, interleaved(model).to_neighbours)
    return Adapter(path, updates, dropout, rope_traditional=model.stored_interleaved)


def lora_updates(model: LanguageModel) -> dict[str, LowRank]:
    """The updates that `model` holds now, by the paths of their layers."""
    return {
        name: LowRank(module.lora_a, module.lora_b, module.scale)
        for name, module in sorted(model.named_modules())
        if isinstance(module, _Adapted)
    }


@contextlib.contextmanager
def switched_off(model: LanguageModel) -> Iterator[LanguageModel]:
    """`model` with its base layers in the place of the adapted ones."""
    adapted = {path: layer for path, layer in model.named_modules() if isinstance(layer, _Adapted)}
    model.update_modules(tree_unflatten({path: layer.base for path, layer in adapted.items()}))
    try:
        yield model
    finally:
        model.update_modules(tree_unflatten(adapted))


def _adaptable(model: LanguageModel) -> dict[str, nn.Module]:
    layers = {path: layer for path, layer in model.named_modules() if type(layer) in _ADAPTED}
    # An adjusted layer is adapted as a whole.
    return {path: layer for path, layer in layers.items() if path.rpartition(".")[0] not in layers}


def _is_gate(shape: Sequence[int], rank: int) -> bool:
    """A layer with one output for each head also counts as one if `rank` would not fit it."""
    narrow, wide = min(shape), max(shape)
    return narrow < _NARROWEST or (narrow < rank and narrow * _GATE_RATIO <= wide)


def _matching(target: str, paths: Collection[str]) -> list[str]:
    matching = [path for path in paths if f".{path}".endswith(f".{target}")]
    if not matching:
        known = ", ".join(sorted({path.rpartition(".")[2] for path in paths}))
        raise ValueError(f"The model has no {target!r} to adapt. The targets are {known}.")
    return matching


def _text_updates(adapter: Adapter) -> Adapter:
    """What concerns the text model, if the adapter was trained on a multimodal one."""
    if not (updates := text_part(adapter.updates, adapter.path)):
        raise ValueError(f"{adapter.path} adapts no layer of the text model, which alone is run.")
    copies = text_part(adapter.base_weights, adapter.path)
    return replace(adapter, updates=updates, base_weights=copies)


def _with_stacked_experts(model: LanguageModel, updates: dict[str, LowRank]) -> dict[str, LowRank]:
    """peft adapts each expert by itself, where a folder has a linear layer for each."""
    rules = [r for r in (*model.other_spellings(), *model.spelling()) if isinstance(r, Stacked)]
    firsts = dict(read_by(rules, ((path, low.a) for path, low in updates.items())))
    seconds = dict(read_by(rules, ((path, low.scale * low.b) for path, low in updates.items())))
    return {
        path: updates.get(path) or LowRank(expanded(a), expanded(seconds[path]), 1.0)
        for path, a in firsts.items()
    }


def _own_path(model: LanguageModel, path: str, own_paths: Collection[str]) -> str:
    """The model's path for a layer, which an adapter may name as the family's files do."""
    if path not in own_paths:
        for rule in (*model.other_spellings(), *model.spelling()):
            if isinstance(rule, Renamed):
                [(path, _)] = rule.read([(path, mx.array(0))])
    return path


def _split_like_weights(
    model: LanguageModel, updates: Mapping[str, LowRank], own_paths: Collection[str]
) -> dict[str, LowRank]:
    """The update of a matrix that is several layers of the model becomes one for each."""
    rules = [rule for rule in model.spelling() if isinstance(rule, Joined)]
    split = dict(updates)
    for path in updates.keys() - set(own_paths):
        update = updates[path]
        rows = read_by(rules, [(f"{path}.weight", update.b.swapaxes(-1, -2))])
        parts = {
            name.removesuffix(".weight"): replace(update, b=part.swapaxes(-1, -2))
            for name, part in rows
            if isinstance(part, mx.array)
        }
        if parts.keys().isdisjoint(updates):
            del split[path]
            split |= parts
    return split


def _require_both_ends(adapter: Adapter, model: LanguageModel) -> None:
    """Refuse an update of only one of the two uses of a tied table."""
    paths = model.paths()
    if paths.output != paths.embedding:
        return
    lone = [*(model.tied_weights or ())[:1], *([] if adapter.follows_ties else [paths.embedding])]
    for path in lone:
        if path in adapter.updates:
            raise ValueError(
                f"{adapter.path} adapts {path} alone, but the model's input and output share "
                "one table. Merge it with the program that trained it."
            )


def _require_shapes(adapter: Adapter, shapes: Mapping[str, tuple[int, ...]]) -> None:
    for path in adapter.updates:
        left, right = adapter.factors(path)
        wanted, found = (*left.shape[:-1], right.shape[-1]), shapes.get(path)
        if found != wanted:
            fault = "the model lacks it" if found is None else f"the model's is {found}"
            raise ValueError(
                f"{adapter.path} adapts {path} of shape {wanted}, but {fault}. "
                "Use the model that the adapter was trained on."
            )


def _reordered(
    updates: Mapping[str, LowRank], order: Callable[[str, Tensor], Tensor]
) -> dict[str, LowRank]:
    reordered = {}
    for name, update in updates.items():
        rows = order(f"{name}.weight", update.b.swapaxes(-1, -2))
        assert isinstance(rows, mx.array)
        reordered[name] = replace(update, b=rows.swapaxes(-1, -2))
    return reordered


def _permutations(model: LanguageModel) -> list[Permuted]:
    """How the model's heads are ordered otherwise than a folder's, which adapters follow."""
    return [rule for rule in model.spelling() if isinstance(rule, Permuted)]


def _permuted(updates: Mapping[str, LowRank], rule: Permuted) -> dict[str, LowRank]:
    permuted = _reordered(updates, rule.of_rows)
    for name, update in permuted.items():
        columns = rule.of_columns(f"{name}.weight", update.a.swapaxes(-1, -2))
        assert isinstance(columns, mx.array)
        permuted[name] = replace(update, a=columns.swapaxes(-1, -2))
    return permuted


def _is_rounding_of(copy: mx.array, weight: Tensor) -> bool:
    """Whether the two are one matrix, but for the type or the quantization of either."""
    if copy.shape != weight.shape:
        return False
    if isinstance(weight, Quantized):
        errors, steps = copy - weight.dense(), weight.scales.astype(mx.float32)
        return bool((mx.square(errors).mean(-1) <= mx.square(steps).mean(-1)).all())
    if not isinstance(weight, mx.array):
        # The types' errors are about half of this. Another matrix would differ by 1.4.
        bits = weight.layout.bits if isinstance(weight, Blocks) else 4
        share, values = min(4 * 2**-bits, 0.8), weight.dense()
        errors, sizes = (mx.square(a).mean(-1) for a in (copy - values, values))
        return bool((errors <= share**2 * sizes).all())
    return any(
        mx.array_equal(copy.astype(dtype), weight.astype(dtype))
        for dtype in (copy.dtype, weight.dtype)
    )


def _require_unadapted(model: LanguageModel) -> None:
    if lora_updates(model):
        raise ValueError("The model has an adapter already. Load it again to use another.")


def _attach(model: LanguageModel, updates: Mapping[str, LowRank], dropout: float) -> None:
    # Updates, and with them the checkpoints of a run, have the model's order of queries and keys.
    for path, layer in layers_in_file_order(model).items():
        if updates.keys() & {f"{path}.q_proj", f"{path}.k_proj"}:
            restore_model_order(layer)
    adapted = _layers(model.freeze(), updates, dropout)
    model.update_modules(tree_unflatten(adapted)).train(model.training)
    mx.eval(model.trainable_parameters())


def _layers(
    model: LanguageModel, updates: Mapping[str, LowRank], dropout: float
) -> dict[str, nn.Module]:
    modules = dict(model.named_modules())
    return {
        name: _ADAPTED[type(modules[name])](modules[name], update, dropout)
        for name, update in updates.items()
    }
