"""The table of pieces in a sentencepiece model, read from and written to its protocol buffer.

The sentencepiece package can run a model, but needs protobuf to make one or to list its types.
"""

import enum
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple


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


def read_pieces(model: bytes) -> list[Piece]:
    """The pieces of a valid model, in the order of their ids."""
    entries = (dict(_fields(entry)) for number, entry in _fields(model) if number == 1)
    return [
        Piece(
            entry[1].decode(errors="surrogateescape"),
            struct.unpack("<f", entry.get(2, bytes(4)))[0],
            entry.get(3, [Kind.NORMAL])[0],
        )
        for entry in entries
    ]


def byte_pair_model(pieces: Sequence[Piece], *, space_prefix: bool) -> bytes:
    """A BPE model that changes nothing in its input but the spaces, as LLaMA's does."""
    table = b"".join(
        _message(
            1,
            _message(1, text.encode(errors="surrogateescape"))
            + _varint(2 << 3 | 5)
            + struct.pack("<f", score)
            + _number(3, kind),
        )
        for text, score, kind in pieces
    )
    has_bytes = sum(piece.kind == Kind.BYTE for piece in pieces) == 256
    # The fields are model_type and byte_fallback; name, add_dummy_prefix, remove_extra_whitespaces.
    trainer = _number(3, 2) + _number(35, has_bytes)
    normalizer = _message(1, b"identity") + _number(3, space_prefix) + _number(4, False)
    return table + _message(2, trainer) + _message(3, normalizer)


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def _number(field: int, value: int) -> bytes:
    return _varint(field << 3) + _varint(value)


def _message(field: int, contents: bytes) -> bytes:
    return _varint(field << 3 | 2) + _varint(len(contents)) + contents


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """Each field's number and bytes."""
    position = 0

    def varint() -> int:
        nonlocal position
        value = shift = 0
        while True:
            byte = message[position]
            position += 1
            value |= (byte & 127) << shift
            shift += 7
            if byte < 128:
                return value

    while position < len(message):
        number, wire_type = divmod(varint(), 8)
        if wire_type == 0:
            start = position
            varint()
        else:
            size = {1: 8, 5: 4}.get(wire_type) or varint()
            start, position = position, position + size
        yield number, message[start:position]
