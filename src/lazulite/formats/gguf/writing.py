"""Writing a GGUF file, a tensor at a time."""

from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import lazulite.core as mx
from lazulite.core.io import blocks, gguf
from lazulite.files.staging import staged_file
from lazulite.formats.checkpoint import Quantized, Tensor

# llama.cpp's numbers for a file that is mostly of a type, by that type's code.
_FILE_TYPES = {0: 0, 1: 1, 2: 2, 3: 3, 8: 7, 30: 32}
_NUMBER_TYPES = {bool: mx.bool_, int: mx.uint32, float: mx.float32}
_LIST_TYPES = _NUMBER_TYPES | {int: mx.int32}


def write_gguf(
    path: Path,
    metadata: Mapping[str, Any],
    shapes: Mapping[str, tuple[int, ...]],
    tensors: Iterable[tuple[str, Tensor]],
) -> int:
    """Write `tensors`, which have these `shapes` and llama.cpp's names, and return their bytes.

    A quantized matrix must be one that `blocks.exact_type` finds a type for.
    """
    typed = {key: _typed(value) for key, value in metadata.items()}

    def header(table: list[gguf.Stored]) -> bytes:
        sizes: Counter[int] = Counter()
        for stored in table:
            sizes[stored.type_code] += stored.size if stored.name.startswith("blk.") else 0
        file_type = _FILE_TYPES[sizes.most_common(1)[0][0]]
        return gguf.pack_header(table, typed | {"general.file_type": _typed(file_type)})

    with staged_file(path) as draft, draft.open("wb") as file:
        file.seek(len(header([gguf.Stored(name, 0, shape, 0) for name, shape in shapes.items()])))
        table = []
        for name, tensor in tensors:
            if isinstance(tensor, Quantized):
                code, data = blocks.encode(tensor)
            else:
                code, data = gguf.DENSE_CODES[tensor.dtype], tensor
            gguf.write_tensor(file, data)
            table.append(gguf.Stored(name, code, tensor.shape, data.nbytes))
        assert {stored.name: stored.shape for stored in table} == shapes
        file.seek(0)
        file.write(header(table))
    return sum(stored.size for stored in table)


def _typed(value: Any) -> Any:
    if not isinstance(value, list):
        return value if isinstance(value, str) else mx.array(value, _NUMBER_TYPES[type(value)])
    is_text = not value or isinstance(value[0], str)
    return value if is_text else mx.array(value, _LIST_TYPES[type(value[0])])
