"""Meta's consolidated checkpoints: params.json, and a slice of every tensor for each GPU."""

from collections.abc import Container
from pathlib import Path

import lazulite.core as mx

PARAMS = "params.json"


def has_meta_names(tensors: Container[str]) -> bool:
    """Whether the tensors are named as by Meta, or by the MLX tutorial that converts its files."""
    return "tok_embeddings.weight" in tensors or "embedding.weight" in tensors


def join_shards(shards: dict[Path, dict[str, mx.array]]) -> dict[str, mx.array]:
    """Whole tensors from the slices that Meta gives each GPU, lazily."""
    (first_path, first), *others = shards.items()
    for path, shard in others:
        if {n: t.shape for n, t in shard.items()} != {n: t.shape for n, t in first.items()}:
            raise ValueError(
                f"{path} and {first_path.name} hold different tensors, so they are not shards of "
                "one model."
            )
    width = first["norm.weight"].size if "norm.weight" in first else 0

    def joined(name: str, part: mx.array) -> mx.array:
        if part.ndim != 2 or not others:
            return part
        # Older releases split the embedding by columns, and newer ones by rows.
        by_columns = name == "tok_embeddings.weight" and part.shape[1] != width
        by_columns |= name.endswith((".wo.weight", ".w2.weight"))
        return mx.concatenate([shard[name] for shard in shards.values()], axis=int(by_columns))

    return {name: joined(name, part) for name, part in first.items()}
