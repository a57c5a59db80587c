"""The table of pieces in a sentencepiece model, through that format's own protobuf schema."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple


class Kind(enum.IntEnum):
    """The kinds of token. GGUF took sentencepiece's numbers."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class Piece(NamedTuple):
    """A token. Of the merges that are possible, the one with the best `score` is made first."""

    text: str
    score: float
    kind: int


def parse_model(serialized: bytes) -> Any:
    """The `ModelProto` of a valid model."""
    from sentencepiece import sentencepiece_model_pb2

    # protobuf makes the module's classes as it is imported.
    schema: Any = sentencepiece_model_pb2
    return schema.ModelProto.FromString(serialized)


def byte_pair_model(pieces: Sequence[Piece], *, space_prefix: bool) -> bytes:
    """A BPE model that changes nothing in its input but the spaces, as LLaMA's does."""
    model = parse_model(b"")
    for text, score, kind in pieces:
        model.pieces.add(piece=text, score=score, type=kind)
    model.trainer_spec.model_type = model.trainer_spec.BPE
    model.trainer_spec.byte_fallback = sum(piece.kind == Kind.BYTE for piece in pieces) == 256
    model.normalizer_spec.name = "identity"
    model.normalizer_spec.add_dummy_prefix = space_prefix
    model.normalizer_spec.remove_extra_whitespaces = False
    return bytes(model.SerializeToString())
