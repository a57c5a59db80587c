"""Writes native/quant/grids.h from the `gguf` package, which publishes the IQ types' grids."""

import textwrap
from pathlib import Path

import numpy as np
from gguf import quants

TARGET = Path(__file__).parent.parent / "native" / "quant" / "grids.h"
GRIDS = {
    "kIQ1Grid": quants.IQ1_S,
    "kIQ2XXSGrid": quants.IQ2_XXS,
    "kIQ2XSGrid": quants.IQ2_XS,
    "kIQ2SGrid": quants.IQ2_S,
    "kIQ3XXSGrid": quants.IQ3_XXS,
    "kIQ3SGrid": quants.IQ3_S,
}
OPENING = """\
#pragma once

#include "fields.h"

// Written by tools/write_grids.py. The grids are part of the definition of GGUF's IQ types, by
// llama.cpp's authors (MIT licence). A point has the ranks of its eight or four coordinates among
// its grid's levels, from the lowest bits up. Each grid ends with a spare entry, so that a point
// can be read as a whole word.
namespace lazulite {
namespace quant {

// clang-format off
"""
CLOSING = """\
// clang-format on

}  // namespace quant
}  // namespace lazulite
"""


def table(name: str) -> str:
    kind = GRIDS[name]
    kind.init_grid()
    ranks = np.searchsorted(kind.grid_map, kind.grid.reshape(kind.grid_shape))
    points = (ranks << np.arange(0, 16, 16 // ranks.shape[1])).sum(axis=1)
    numbers = ", ".join(f"{point:#06x}" for point in [*points, 0])
    lines = textwrap.fill(numbers, 100, initial_indent="    ", subsequent_indent="    ")
    return f"LAZULITE_TABLE uint16_t {name}[{len(points)} + 1] = {{\n{lines}}};\n"


if __name__ == "__main__":
    TARGET.write_text(OPENING + "\n".join(map(table, GRIDS)) + CLOSING)
