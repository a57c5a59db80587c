"""GGUF files whose layers hold random blocks, which take as long to run as trained ones.

Quantizing a large model to the smallest types takes hours, and an importance matrix.
"""

import math
from pathlib import Path

import gguf
import numpy as np

import lazulite.core as mx
from lazulite.core.io.gguf import GGUFFile, Stored, pack_header, write_tensor

_USUAL_WEIGHT = 0.03
_POOL, _CANDIDATES = 1024, 8192


def sane_blocks(kind: gguf.GGMLQuantizationType, random: np.random.Generator) -> np.ndarray:
    """Blocks of random bytes (blocks, bytes), of those whose values look like weights.

    Choosing them by their values needs no knowledge of where a type keeps its scales.
    """
    found, block_bytes = [], gguf.GGML_QUANT_SIZES[kind][1]
    while sum(map(len, found)) < _POOL:
        blocks = random.integers(0, 256, (_CANDIDATES, block_bytes), np.uint8)
        with np.errstate(all="ignore"):
            values = gguf.dequantize(blocks, kind)
            size = values.std(-1) / _USUAL_WEIGHT
            is_centred = abs(values.mean(-1)) < _USUAL_WEIGHT
        found.append(blocks[(size > 1 / 3) & (size < 2) & is_centred])
    return np.concatenate(found)


def write_like(template: Path, destination: Path, type_name: str) -> None:
    """A copy of `template`, but for the matrices of its layers."""
    kind, random = gguf.GGMLQuantizationType[type_name], np.random.default_rng(0)
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    pool = sane_blocks(kind, random)
    source = GGUFFile.open(template)
    counts = {
        name: math.prod(tensor.shape) // block
        for name, tensor in source.tensors.items()
        if name.startswith("blk.") and len(tensor.shape) == 2
    }
    table = [
        Stored(name, kind.value, tensor.shape, counts[name] * block_bytes)
        if name in counts
        else Stored(name, tensor.type_code, tensor.shape, tensor.data.nbytes)
        for name, tensor in source.tensors.items()
    ]
    numbers = {key: mx.array(source.metadata[key], t) for key, t in source.metadata_dtypes.items()}
    with destination.open("wb") as file:
        file.write(pack_header(table, source.metadata | numbers))
        for name, tensor in source.tensors.items():
            if name in counts:
                chosen = random.integers(0, len(pool), counts[name])
                write_tensor(file, mx.array(pool.take(chosen, axis=0)))
            else:
                write_tensor(file, tensor.data)
