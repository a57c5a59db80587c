"""A GGUF model as it is stored."""

from collections import Counter
from pathlib import Path

from lazulite.formats.checkpoint import Blocks, Checkpoint, FileType, Tensor
from lazulite.formats.gguf.parts import companion_kind, open_parts, read_metadata
from lazulite.formats.gguf.pooling import read_pooling
from lazulite.formats.gguf.sampling import read_sampling
from lazulite.formats.settings import Settings


def read_gguf(path: Path) -> Checkpoint:
    """The metadata and the tensors, with no tokenizer. Quantized matrices stay blocks."""
    files = open_parts(path)
    metadata = read_metadata(path, files)
    if companion := companion_kind(files[0].metadata):
        raise ValueError(f"{path} holds {companion}, not a model. Give the model's own file.")
    tensors: dict[str, Tensor] = {
        name: t.blocks() if t.is_quantized and len(t.shape) > 1 else t.dense()
        for file in files
        for name, t in file.tensors.items()
    }
    if len(tensors) != sum(len(file.tensors) for file in files):
        raise ValueError(f"{path} holds a tensor twice. Check that its parts come from one model.")
    context = metadata.integer(f"{metadata.text('general.architecture')}.context_length", 1)
    return Checkpoint(
        path,
        config=metadata,
        generation_config=Settings(str(path), read_sampling(metadata, context)),
        tensors=tensors,
        tokenizer=None,
        sources=tuple(file.source for file in files),
        layout="gguf",
        file_type=_file_type(metadata, tensors),
        pipeline=read_pooling(metadata),
    )


def _file_type(metadata: Settings, tensors: dict[str, Tensor]) -> FileType | None:
    values: Counter[str] = Counter()
    for tensor in tensors.values():
        if isinstance(tensor, Blocks):
            values[tensor.layout.mode] += tensor.size
    number = metadata.get("general.file_type")
    is_valid = type(number) is int and 0 <= number < 2**32
    return FileType(number, values) if values and is_valid else None
