"""llama.cpp's presets, such as Q4_K_M: a GGUF type for each matrix, by its role and its depth."""

import logging
import re
from collections.abc import Mapping
from typing import NamedTuple

from lazulite.core.ops.block_types import BLOCK_TYPES, BlockType

# GGUF's number for each, and the type of most of its matrices.
MIXTURES = {
    "Q2_K": (10, "Q2_K"),
    "Q3_K_S": (11, "Q3_K"),
    "Q3_K_M": (12, "Q3_K"),
    "Q3_K_L": (13, "Q3_K"),
    "IQ4_XS": (30, "IQ4_XS"),
    "IQ4_NL": (25, "IQ4_NL"),
    "Q4_0": (2, "Q4_0"),
    "Q4_1": (3, "Q4_1"),
    "Q4_K_S": (14, "Q4_K"),
    "Q4_K_M": (15, "Q4_K"),
    "Q5_0": (8, "Q5_0"),
    "Q5_1": (9, "Q5_1"),
    "Q5_K_S": (16, "Q5_K"),
    "Q5_K_M": (17, "Q5_K"),
    "Q6_K": (18, "Q6_K"),
    "Q8_0": (7, "Q8_0"),
}
_OTHER_NAMES = {"Q4": "Q4_K_M", "Q8": "Q8_0", "Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}
# For rows that blocks of 256 do not divide.
_NARROWER = {
    **{"Q2_K": "Q4_0", "Q3_K": "Q4_0", "IQ4_XS": "IQ4_NL"},
    **{"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"},
}
_VALUES = ("attn_v", "attn_qkv", "attn_kv_b")
# Small matrices whose errors choose other tokens or scale whole streams.
_LEFT_DENSE = re.compile(r"ffn_gate_inp|per_layer_model_proj|indexer\.[qk]_proj")

_log = logging.getLogger(__name__)


def mixture_named(preset: str) -> str:
    """The name in `MIXTURES` that `preset` stands for, in any case of letters."""
    name = _OTHER_NAMES.get(preset.upper(), preset.upper())
    if name not in MIXTURES:
        raise ValueError(
            f"There is no preset {preset!r}. Choose q4, q8 or, for GGUF, {', '.join(MIXTURES)}."
        )
    return name


class Mixture(NamedTuple):
    """A preset, and what it asks about a model.

    Attributes:
        name: One of `MIXTURES`.
        layers: The number of blocks.
        sharing: The heads of queries for each head of keys.
        experts: How many a block has.
        is_informed: Whether an importance matrix or a text guides the rounding.
    """

    name: str
    layers: int
    sharing: int = 1
    experts: int = 0
    is_informed: bool = False

    def types(self, widths: Mapping[str, int], output: str | None) -> dict[str, BlockType]:
        """The types of the matrices with these GGUF names and widths. One left out stays dense."""
        values = sorted((name for name in widths if _role(name) in _VALUES), key=_layer)
        types, widened, dense = {}, [], []
        for name, width in widths.items():
            if name == output:
                wanted = "Q8_0" if self.name == "Q8_0" else "Q6_K"
            elif name in values:
                wanted = self._for_values(values.index(name), len(values))
            else:
                wanted = self._for_others(_role(name), _layer(name))
            kind = wanted or MIXTURES[self.name][1]
            if _LEFT_DENSE.search(name):
                continue
            if width % BLOCK_TYPES[kind].group_size == 0:
                types[name] = BLOCK_TYPES[kind]
            elif width % BLOCK_TYPES["Q8_0"].group_size == 0:
                types[name] = BLOCK_TYPES[_NARROWER[kind]]
                widened.append(name)
            else:
                dense.append(name)
        for names, size, outcome in [(widened, 256, "got more bits"), (dense, 32, "stayed dense")]:
            if names:
                more = f" and {len(names) - 1} more" if names[1:] else ""
                _log.warning(
                    "%s%s %s: %d does not divide the width.", names[0], more, outcome, size
                )
        return types

    def _for_values(self, index: int, count: int) -> str:
        if self.experts == 8:
            return "Q8_0"
        is_small = self.sharing >= 4
        return {
            "Q2_K": "Q4_K" if is_small else "Q3_K",
            "Q3_K_M": "Q5_K" if index < 2 else "Q4_K",
            "Q3_K_L": "Q5_K",
            "Q4_K_S": "Q5_K" if index < 4 else "",
            **dict.fromkeys(("IQ4_NL", "IQ4_XS"), "Q5_K" if is_small else ""),
            **dict.fromkeys(("Q4_K_M", "Q5_K_M"), "Q6_K" if _is_favoured(index, count) else ""),
        }.get(self.name, "")

    def _for_others(self, role: str, layer: int) -> str:
        if role.startswith("ffn_down"):
            return self._for_down(layer)
        if role == "attn_k" and self.experts == 8:
            return "Q8_0"
        if role == "attn_output" and self.experts == 8:
            is_coarse = self.name.startswith(("Q2_K", "Q3_K_S", "Q3_K_M", "Q4_K", "IQ4"))
            return "Q5_K" if is_coarse else ""
        if role == "attn_output":
            return {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"}.get(self.name, "")
        return ""

    def _for_down(self, layer: int) -> str:
        types = {
            "Q2_K": "Q3_K",
            "Q3_K_M": "Q5_K" if layer < self.layers // 16 else "Q4_K",
            "Q3_K_L": "Q5_K",
        }
        if _is_favoured(layer, self.layers):
            types |= {"Q4_K_M": "Q6_K", "Q5_K_M": "Q6_K"}
        if layer < self.layers // 8:
            informed, blind = {"Q4_0": "Q4_1", "Q5_0": "Q5_1"}, {"IQ4_NL": "Q5_K", "IQ4_XS": "Q5_K"}
            types |= {"Q4_K_S": "Q5_K"} | (informed if self.is_informed else blind)
        return types.get(self.name, "")


def _is_favoured(index: int, count: int) -> bool:
    """The first and the last eighth, and every third between them."""
    first = count // 8
    return not first <= index < 7 * count // 8 or (index - first) % 3 == 2


def _role(name: str) -> str:
    return name.split(".")[2] if name.startswith("blk.") else ""


def _layer(name: str) -> int:
    return int(name.split(".")[1]) if name.startswith("blk.") else 0
