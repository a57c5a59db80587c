"""GGUF's quantized types as modes of the quantized ops. A matrix is the bytes of its blocks."""

from collections.abc import Sequence
from typing import NamedTuple

from lazulite import _native
from lazulite._native import array, as_array, uint8
from lazulite.core.ops.rounding import Rounding


class BlockType(NamedTuple):
    """A block holds `group_size` values in `size` bytes, and `code` is GGUF's number for the type.

    It has the methods of `packing.Layout`. A matrix's one part is uint8 (..., rows, row's bytes).
    """

    mode: str
    code: int
    group_size: int
    size: int

    @property
    def bits(self) -> float:
        """The bits that a value takes, with its share of the scales."""
        return 8 * self.size / self.group_size

    def columns(self, width: int) -> int:
        """The values in a row of `width` bytes."""
        return width // self.size * self.group_size

    def parts(
        self, name: str, blocks: array, scales: array | None, biases: array | None
    ) -> list[array]:
        if scales is not None or biases is not None:
            raise ValueError(
                f"[{name}] The blocks of {self.mode} hold their own scales, so the mode takes no "
                "scales or biases."
            )
        return [as_array(blocks)]

    def check(self, name: str, parts: Sequence[array]) -> None:
        (blocks,) = parts
        if blocks.dtype is not uint8 or blocks.ndim < 2 or blocks.shape[-1] % self.size:
            raise ValueError(
                f"[{name}] {self.mode} weights are uint8 matrices whose rows hold whole blocks of "
                f"{self.size} bytes, not {blocks.dtype.name} of shape {blocks.shape}."
            )

    def boost(
        self, name: str, global_scale: array | None, batch: tuple[int, ...] | None = None
    ) -> array | None:
        if global_scale is not None:
            raise ValueError(f"[{name}] The {self.mode} mode has no global_scale.")
        return None

    def decode(self, parts: Sequence[array], boost: array | None = None) -> array:
        """The float32 values of blocks of any rank."""
        return _native.expand_blocks(parts[0], self.code)

    def multiply(
        self,
        x: array,
        parts: Sequence[array],
        index: array | None = None,
        *,
        transpose: bool,
        rounding: Rounding,
    ) -> array:
        """As `packing.Layout.multiply`."""

        def multiply(rows: array) -> array:
            return _native.block_matmul(rows, parts[0], self.code, transpose, rounding.bits, index)

        return rounding.product(multiply, x, self.group_size if transpose else None, self.bits)


BLOCK_TYPES = {row[0]: BlockType(*row) for row in _native.block_formats()}
BLOCK_TYPES_BY_CODE = {kind.code: kind for kind in BLOCK_TYPES.values()}


def block_type(name: str, mode: str, blocks: array) -> BlockType:
    """The type called `mode`, of which `blocks` must be matrices."""
    if mode not in BLOCK_TYPES:
        raise ValueError(
            f"[{name}] The mode must be one of {', '.join(BLOCK_TYPES)}, not {mode!r}."
        )
    BLOCK_TYPES[mode].check(name, [blocks])
    return BLOCK_TYPES[mode]
