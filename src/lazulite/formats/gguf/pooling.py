"""A model's pipeline in GGUF: llama.cpp's key for the pooling, and a note with all the rest."""

import json
from typing import Any

from lazulite.files.text import parse_object
from lazulite.formats.pipeline import Pipeline, pipeline_files
from lazulite.formats.settings import Settings

POOLING_KEY = "pooling_type"
RANK = 4
_POOLINGS = {1: "mean", 2: "cls", 3: "lasttoken"}
_NOTE_KEY = "lazulite.pipeline"


def read_pooling(metadata: Settings) -> dict[str, bytes]:
    """The files of the pipeline that `metadata` declares. Like llama.cpp, it normalizes."""
    architecture = metadata.text("general.architecture")
    code = metadata.get(f"{architecture}.{POOLING_KEY}")
    pooling = _POOLINGS.get(code) if type(code) is int else None
    if pooling is None and _NOTE_KEY not in metadata:
        return {}
    origin = f"{_NOTE_KEY} in {metadata.origin}"
    note = Settings(origin, parse_object(metadata.text(_NOTE_KEY, "{}"), origin))
    dims = metadata.integer(f"{architecture}.embedding_length")
    encoder, model = (note.section(name).values for name in ("encoder", "model"))
    return pipeline_files(pooling, dims, note.flag("normalize", True), encoder, model)


def pooling_metadata(pipeline: Pipeline, architecture: str) -> dict[str, Any]:
    """The keys for `pipeline`, or an error if llama.cpp would give other embeddings."""
    kinds = [step.kind for step in pipeline.steps if step.kind != "Dropout"]
    codes: dict[tuple[str, ...], int] = {(mode,): code for code, mode in _POOLINGS.items()}
    faults = {
        f"pooling by {' and '.join(pipeline.pooling)}": pipeline.pooling not in (*codes, ()),
        "a pooling that leaves out the prompt": not pipeline.pools_prompt,
        **{f"a {kind} module": kind != "Normalize" for kind in kinds},
    }
    if fault := next((name for name, found in faults.items() if found), None):
        raise ValueError(f"GGUF cannot hold {fault}. Convert to a folder instead.")
    note = {
        "normalize": bool(kinds),
        "encoder": {"max_seq_length": pipeline.max_length},
        "model": pipeline.settings.values,
    }
    keys = {f"{architecture}.{POOLING_KEY}": codes[pipeline.pooling]} if pipeline.pooling else {}
    return {**keys, _NOTE_KEY: json.dumps(note)}
