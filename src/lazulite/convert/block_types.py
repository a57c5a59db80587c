"""The GGUF types that can be written: the values that each holds, and the bytes of its blocks."""

from collections.abc import Callable
from functools import reduce
from operator import or_
from typing import NamedTuple

import lazulite.core as mx
from lazulite.core.ops.packing import pack_bits


class Fields(NamedTuple):
    """A weight is `level * step * unit + bias_step * bias_unit`, and its code names its level.

    A group of weights shares the steps, and a block of groups the units. Codes are uint8, and the
    others float32. All have the same rows.
    """

    codes: mx.array
    steps: mx.array
    bias_steps: mx.array
    units: mx.array
    bias_units: mx.array

    def scales_and_biases(self) -> tuple[mx.array, mx.array]:
        """Those of each group."""
        groups = self.steps.shape[-1] // self.units.shape[-1]
        return (
            self.steps * mx.repeat(self.units, groups, -1),
            self.bias_steps * mx.repeat(self.bias_units, groups, -1),
        )


class Writable(NamedTuple):
    """`levels` and `steps` have the lowest and the highest. Levels that start at 0 go with a bias.

    `encode` is given a row for each block, and returns the runs of bytes that make it up.
    """

    group: int
    levels: tuple[int, int]
    steps: tuple[int, int]
    encode: Callable[[Fields], list[mx.array]]


def _layered(values: mx.array, bits: int, run: int, lowest_bit: int = 0) -> mx.array:
    """Some `bits` of each value, in bytes. Each `run` of bytes is filled from its low bits up."""
    # Each step works on the bytes of a whole word at once.
    word = mx.uint8 if run % 8 else mx.uint64
    words = mx.view(mx.contiguous(values).reshape(-1, 8 // bits, run), word)
    mask = mx.array(int.from_bytes(bytes([(1 << bits) - 1] * word.size)), word)
    layers = ((words[:, i] >> lowest_bit & mask) << i * bits for i in range(8 // bits))
    return mx.view(reduce(or_, layers), mx.uint8).reshape(len(values), -1)


def _half(numbers: mx.array) -> mx.array:
    return mx.view(numbers.astype(mx.float16), mx.uint8)


def _bytes(integers: mx.array) -> mx.array:
    return mx.view(integers.astype(mx.int8), mx.uint8)


def _nibbles(block: Fields) -> mx.array:
    return _layered(block.codes, 4, 16)


def _five_bits(block: Fields) -> list[mx.array]:
    return [mx.view(pack_bits(block.codes >> 4, 1), mx.uint8), _nibbles(block)]


def _q2_k(block: Fields) -> list[mx.array]:
    steps = _bytes(block.steps) | _bytes(block.bias_steps) << 4
    return [steps, _layered(block.codes, 2, 32), _half(block.units), _half(-block.bias_units)]


def _q3_k(block: Fields) -> list[mx.array]:
    steps = _bytes(block.steps + 32)
    codes = [_layered(block.codes, 1, 32, lowest_bit=2), _layered(block.codes, 2, 32)]
    return [*codes, _layered(steps, 4, 8), _layered(steps, 2, 4, lowest_bit=4), _half(block.units)]


def _six_bit_steps(block: Fields) -> list[mx.array]:
    """How Q4_K and Q5_K begin. The last four steps of each kind are split over two bytes."""
    scales, biases = _bytes(block.steps), _bytes(block.bias_steps)
    firsts = [steps[:, :4] | steps[:, 4:] >> 4 << 6 for steps in (scales, biases)]
    lasts = scales[:, 4:] & 15 | biases[:, 4:] << 4
    return [_half(block.units), _half(-block.bias_units), *firsts, lasts]


def _q4_k(block: Fields) -> list[mx.array]:
    return [*_six_bit_steps(block), _layered(block.codes, 4, 32)]


def _q5_k(block: Fields) -> list[mx.array]:
    highest = _layered(block.codes, 1, 32, lowest_bit=4)
    return [*_six_bit_steps(block), highest, _layered(block.codes, 4, 32)]


def _q6_k(block: Fields) -> list[mx.array]:
    codes = [_layered(block.codes, 4, 64), _layered(block.codes, 2, 32, lowest_bit=4)]
    return [*codes, _bytes(block.steps), _half(block.units)]


def _iq4_xs(block: Fields) -> list[mx.array]:
    steps = _bytes(block.steps + 32)
    split = [_layered(steps, 2, 1, lowest_bit=4), _layered(steps, 4, 1)]
    return [_half(block.units), *split, _nibbles(block)]


_ONE, _UNEVEN = (1, 1), (-127, 113)
WRITABLE = {
    "Q2_K": Writable(16, (0, 3), (0, 15), _q2_k),
    "Q3_K": Writable(16, (-4, 3), (-32, 31), _q3_k),
    "Q4_K": Writable(32, (0, 15), (0, 63), _q4_k),
    "Q5_K": Writable(32, (0, 31), (0, 63), _q5_k),
    "Q6_K": Writable(16, (-32, 31), (-128, 127), _q6_k),
    "IQ4_XS": Writable(32, _UNEVEN, (-32, 31), _iq4_xs),
    "IQ4_NL": Writable(32, _UNEVEN, _ONE, lambda b: [_half(b.units), _nibbles(b)]),
    "Q4_0": Writable(32, (-8, 7), _ONE, lambda b: [_half(b.units), _nibbles(b)]),
    "Q4_1": Writable(
        32, (0, 15), _ONE, lambda b: [_half(b.units), _half(b.bias_units), _nibbles(b)]
    ),
    "Q5_0": Writable(32, (-16, 15), _ONE, lambda b: [_half(b.units), *_five_bits(b)]),
    "Q5_1": Writable(
        32, (0, 31), _ONE, lambda b: [_half(b.units), _half(b.bias_units), *_five_bits(b)]
    ),
    # llama.cpp's kernels negate these levels, so -128 is out.
    "Q8_0": Writable(32, (-127, 127), _ONE, lambda b: [_half(b.units), b.codes - 127]),
}
