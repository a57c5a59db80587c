"""How files spell a model: rules for its tensors, and what families share of each format."""

from lazulite.models.spelling.rules import (
    Changed,
    Dropped,
    Interleaved,
    Joined,
    Permuted,
    Renamed,
    Rule,
    Stacked,
    Tensors,
    read_by,
    written_by,
)

__all__ = [
    "Changed",
    "Dropped",
    "Interleaved",
    "Joined",
    "Permuted",
    "Renamed",
    "Rule",
    "Stacked",
    "Tensors",
    "read_by",
    "written_by",
]
