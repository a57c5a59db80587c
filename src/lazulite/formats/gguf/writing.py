"""Writing a GGUF file, a tensor at a time."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import lazulite.core as mx
from lazulite.core.io import blocks, gguf
from lazulite.core.ops.block_types import BLOCK_TYPES_BY_CODE
from lazulite.files.staging import staged_file
from lazulite.formats.checkpoint import FileType, Tensor

# llama.cpp's numbers for a file that is mostly of a type, by that type's code.
_FILE_TYPES = {
    **{0: 0, 1: 1, 2: 2, 3: 3, 6: 8, 7: 9, 8: 7, 10: 10, 11: 12, 12: 15, 13: 17, 14: 18, 16: 19},
    **{17: 20, 18: 23, 19: 24, 20: 25, 21: 26, 22: 28, 23: 30, 29: 31, 30: 32, 34: 36, 35: 37},
    **{39: 38, 40: 39, 41: 40, 42: 41},
}
_UNKNOWN_FILE_TYPE = 1024
_NUMBER_TYPES = {bool: mx.bool_, int: mx.uint32, float: mx.float32}
_LIST_TYPES = _NUMBER_TYPES | {int: mx.int32}


def write_gguf(
    path: Path,
    metadata: Mapping[str, Any],
    shapes: Mapping[str, tuple[int, ...]],
    tensors: Iterable[tuple[str, Tensor]],
    source_type: FileType | int | None = None,
) -> int:
    """Write `tensors`, which have these `shapes` and llama.cpp's names, and return their bytes.

    A quantized matrix must be one that `blocks.as_blocks` finds a type for. The file has
    the `source_type` if that is a number, or if it holds the same mixture of types.
    """
    typed = {key: _typed(value) for key, value in metadata.items()}

    def header(table: list[gguf.Stored]) -> bytes:
        file_type = _file_type(table, source_type)
        return gguf.pack_header(table, typed | {"general.file_type": _typed(file_type)})

    with staged_file(path) as draft, draft.open("wb") as file:
        file.seek(len(header([gguf.Stored(name, 0, shape, 0) for name, shape in shapes.items()])))
        table = []
        for name, tensor in tensors:
            if isinstance(tensor, mx.array):
                code, data = gguf.DENSE_CODES[tensor.dtype], tensor
            else:
                held = blocks.as_blocks(tensor)
                assert held is not None
                code, data = held.layout.code, held.data
            gguf.write_tensor(file, data)
            table.append(gguf.Stored(name, code, tensor.shape, data.nbytes))
        assert {stored.name: stored.shape for stored in table} == shapes
        file.seek(0)
        file.write(header(table))
    return sum(stored.size for stored in table)


def _file_type(table: list[gguf.Stored], source_type: FileType | int | None) -> int:
    """llama.cpp's number for the mixture, or else for the type of most of the layers' values."""
    quantized: Counter[str] = Counter()
    in_layers: Counter[int] = Counter()
    for name, code, shape, _ in table:
        in_layers[code] += math.prod(shape) if name.startswith("blk.") else 0
        if code in BLOCK_TYPES_BY_CODE:
            quantized[BLOCK_TYPES_BY_CODE[code].mode] += math.prod(shape)
    if isinstance(source_type, int):
        if quantized:
            return source_type
    elif source_type is not None and source_type.values == quantized:
        return source_type.number
    return _FILE_TYPES.get(in_layers.most_common(1)[0][0], _UNKNOWN_FILE_TYPE)


def _typed(value: Any) -> Any:
    if isinstance(value, bytes):
        return mx.array(memoryview(value))
    if not isinstance(value, list):
        return value if isinstance(value, str) else mx.array(value, _NUMBER_TYPES[type(value)])
    is_text = not value or isinstance(value[0], str)
    return value if is_text else mx.array(value, _LIST_TYPES[type(value[0])])
