"""Random matrices in GGUF's types, and models made of them."""

from functools import cache

import gguf
import numpy as np

import lazulite.core as mx
from lazulite.core.io import gguf as files
from lazulite.core.ops.block_types import BLOCK_TYPES

MODES = list(BLOCK_TYPES)
IN_PACKAGE = [kind.name for kind in gguf.quants._type_traits if kind.name in BLOCK_TYPES]


def values_of(blocks, mode):
    """By the gguf package, if it knows the type. The others are tested against llama.cpp."""
    if mode not in IN_PACKAGE:
        return np.array(mx.dequantize(mx.array(blocks), mode=mode))
    with np.errstate(all="ignore"):
        return gguf.dequantize(blocks, gguf.GGMLQuantizationType[mode])


@cache
def _pool(mode):
    """Random bytes, but for scales that give values of a trained model's size."""
    kind = BLOCK_TYPES[mode]
    blocks = np.random.default_rng(kind.code).integers(0, 256, (6000, kind.size), np.uint8)
    if mode == "NVFP4":  # Its four scales would seldom all be small.
        blocks[:, :4] &= 15
    values = np.array(mx.dequantize(mx.array(blocks), mode=mode))
    with np.errstate(all="ignore"):
        sizes = np.sqrt(np.square(values).mean(-1))
    chosen = blocks[(sizes > 0.01) & (sizes < 0.12)]
    assert len(chosen) > 40
    return chosen


def random_blocks(mode, *shape, seed=0):
    """The bytes of a matrix with `shape` values."""
    pool, count = _pool(mode), shape[-1] // BLOCK_TYPES[mode].group_size
    picks = np.random.default_rng([seed, *shape]).integers(0, len(pool), (*shape[:-1], count))
    return pool[picks].reshape(*shape[:-1], count * pool.shape[1])


def write_quantized(source, path, modes, *, expanded=False, file_type=15):
    """The float32 GGUF model `source` with random matrices, which take the `modes` in turn.

    The `expanded` file has the same values in float32. The mode "F16" is a dense matrix.
    """
    arrays, metadata = mx.load(source, return_metadata=True)
    metadata["general.file_type"] = mx.array(file_type, mx.uint32)
    names = [n for n, a in arrays.items() if a.ndim > 1 and a.shape[-1] % 256 == 0]
    table, stored = [], []
    for name, a in arrays.items():
        mode, shape = None, a.shape
        if name in names and "gate_inp" not in name:
            mode = modes[names.index(name) % len(modes)]
        if mode == "F16":
            a = a.astype(mx.float16).astype(mx.float32 if expanded else mx.float16)
        elif mode:
            blocks = random_blocks(mode, *shape, seed=len(table))
            a = mx.array(values_of(blocks, mode) if expanded else blocks)
        code = BLOCK_TYPES[mode].code if a.dtype == mx.uint8 else files.DENSE_CODES[a.dtype]
        table.append(files.Stored(name, code, shape, a.nbytes))
        stored.append(a)
    with open(path, "wb") as file:
        file.write(files.pack_header(table, metadata))
        for a in stored:
            files.write_tensor(file, a)
    return path
