"""Fitting a checkpoint's tensors to a model: which are tied, and whether they all match."""

from collections.abc import Mapping
from dataclasses import replace

import lazulite.core as mx
from lazulite.formats import Checkpoint, Packed, Settings, Tensor
from lazulite.models.base import LanguageModel
from lazulite.models.spelling import Tensors
from lazulite.utils import tree_flatten


def with_tying_settled(
    checkpoint: Checkpoint, output: str, embedding: str, usual: Mapping[str, str]
) -> Checkpoint:
    """The checkpoint with `tie_word_embeddings` stated, and a shared matrix under one name."""
    tensors = dict(checkpoint.tensors)
    for alias, name in usual.items():
        if alias in tensors and name not in tensors:
            tensors[name] = tensors.pop(alias)
    tied = checkpoint.config.flag("tie_word_embeddings", output not in tensors)
    if tied and output in tensors:
        # Writers keep a shared tensor under either of its names, or under both. As in
        # transformers, two that differ are both used.
        tied = embedding not in tensors or _are_equal(tensors[embedding], tensors[output])
        checkpoint.release()
        if tied:
            tensors.setdefault(embedding, tensors.pop(output))
    return replace(checkpoint, config=with_tying(checkpoint.config, tied), tensors=tensors)


def with_tying(settings: Settings, tied: bool) -> Settings:
    """The settings with `tie_word_embeddings` stated."""
    return Settings(settings.origin, {**settings.values, "tie_word_embeddings": tied})


def _are_equal(first: Tensor, second: Tensor) -> bool:
    if isinstance(first, mx.array) and isinstance(second, mx.array):
        return bool(mx.array_equal(first, second))
    if isinstance(first, mx.array) or isinstance(second, mx.array):
        return False
    return first.layout == second.layout and all(map(_are_equal, first.parts, second.parts))


def checked_tensors(
    model: LanguageModel, given: Tensors, checkpoint: Checkpoint
) -> dict[str, Tensor]:
    """The tensors in the order of the model's parameters, which they must match."""

    def mismatch(fault: str) -> ValueError:
        return ValueError(
            f"The weights in {checkpoint.path} do not match {checkpoint.config.origin}: {fault}. "
            "Check that all the files come from one model."
        )

    def some(names: set[str]) -> str:
        return min(names) + (f" and {len(names) - 1} more" if len(names) > 1 else "")

    expected = dict(tree_flatten(model.parameters()))
    tensors: dict[str, Tensor] = {}
    for name, tensor in given:
        if name in tensors:
            raise mismatch(f"they hold {name} twice, in two spellings")
        # Older files keep RoPE's frequencies, which follow from the settings.
        if name in expected or not name.endswith(".inv_freq"):
            tensors[name] = tensor
    if missing := expected.keys() - tensors.keys():
        raise mismatch(f"they lack {some(missing)}")
    if surplus := {
        name for name in tensors.keys() - expected.keys() if not _is_idle(name, tensors)
    }:
        raise mismatch(f"the model has no place for {some(surplus)}")
    for name, parameter in expected.items():
        tensor = tensors[name]
        if tensor.shape != parameter.shape:
            raise mismatch(f"{name} has shape {tensor.shape}, not {parameter.shape}")
        if isinstance(tensor, mx.array) and not mx.issubdtype(tensor.dtype, mx.floating):
            raise mismatch(f"{name} holds {tensor.dtype}, not floating-point numbers")
    return {name: tensors[name] for name in expected}


def _is_idle(name: str, tensors: Mapping[str, Tensor]) -> bool:
    """Early GPTQ gave each quantized layer a bias, of zeros if it had none."""
    tensor, weight = tensors[name], tensors.get(f"{name.removesuffix('.bias')}.weight")
    return isinstance(weight, Packed) and isinstance(tensor, mx.array) and not tensor.any()
