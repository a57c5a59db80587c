"""A GGUF model as it is stored."""

from pathlib import Path

from lazulite.formats.checkpoint import Checkpoint, Tensor
from lazulite.formats.gguf.parts import companion_kind, open_parts, read_metadata
from lazulite.formats.gguf.sampling import read_sampling
from lazulite.formats.settings import Settings


def read_gguf(path: Path) -> Checkpoint:
    """The metadata and the tensors, with no tokenizer. Quantized matrices stay quantized."""
    files = open_parts(path)
    metadata = read_metadata(path, files)
    if companion := companion_kind(files[0].metadata):
        raise ValueError(f"{path} holds {companion}, not a model. Give the model's own file.")
    tensors: dict[str, Tensor] = {
        name: t.quantized() if t.is_quantized and len(t.shape) > 1 else t.dense()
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
    )
