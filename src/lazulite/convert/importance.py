"""llama.cpp's importance matrices: the mean square of each input of each layer, on some text."""

import struct
from pathlib import Path

import lazulite.core as mx
from lazulite.core.io.gguf import MAGIC, GGUFFile

_SUMS, _COUNTS = ".in_sum2", ".counts"


def read_importance(path: Path) -> dict[str, mx.array]:
    """By GGUF's name for a matrix, a number for each column. Experts follow one another."""
    with path.open("rb") as file:
        is_gguf = file.read(len(MAGIC)) == MAGIC
    entries = _from_gguf(path) if is_gguf else _from_dat(path)
    if not entries:
        raise ValueError(f"{path} is not an importance matrix. llama-imatrix writes those.")
    for name, values in entries.items():
        if not (mx.isfinite(values) & (values >= 0)).all():
            raise ValueError(f"{path} has negative or non-finite importances for {name}.")
    return entries


def _from_gguf(path: Path) -> dict[str, mx.array]:
    tensors, entries = GGUFFile.open(path).tensors, {}
    for name in (key.removesuffix(_SUMS) for key in tensors if key.endswith(_SUMS)):
        sums = tensors[name + _SUMS].dense().astype(mx.float32)
        counts = tensors[name + _COUNTS].dense() if name + _COUNTS in tensors else None
        if counts is None or not counts.size or sums.size % counts.size:
            raise ValueError(f"{path} lacks the counts that go with the sums for {name}.")
        means = sums.reshape(counts.size, -1) / mx.maximum(counts.reshape(-1, 1), 1)
        entries[name] = means.flatten()
    return entries


def _from_dat(path: Path) -> dict[str, mx.array]:
    """The older format: a count, and for each entry its name, its calls and its sums."""
    size, entries = path.stat().st_size, {}
    with path.open("rb") as file:

        def integer() -> int:
            return int(struct.unpack("<I", file.read(4))[0])

        def run(item_size: int) -> bytes:
            length = item_size * integer()
            if not 0 < length <= size - file.tell():
                raise EOFError
            return file.read(length)

        try:
            for _ in range(integer()):
                name, calls = run(1).decode(), integer()
                entries[name] = mx.array(memoryview(run(4)).cast("f")) / max(calls, 1)
        except (struct.error, EOFError, UnicodeDecodeError):
            raise ValueError(f"{path} is not an importance matrix, or is cut short.") from None
    return entries
