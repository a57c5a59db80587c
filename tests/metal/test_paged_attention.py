"""The kernel for ragged batches, against float64 and against itself in other batches."""

import numpy as np
import pytest
from core.paging import Sequences, Sizes, assert_same_bits, piece, small, wide

import lazulite.core as mx
from metal.evidence import wholly_on_gpu


def on_gpu(data, tokens):
    operands = data.operands(tokens)
    mx.eval(operands)
    with wholly_on_gpu():
        result = data.apply(*operands)
        mx.eval(result)
    return wide(result)


@pytest.mark.parametrize(
    ("sizes", "dtype", "window", "has_sinks"),
    [
        (Sizes(4, 2, 24, 24, 4), mx.float32, -1, False),
        (Sizes(2, 1, 24, 17, 16), mx.bfloat16, 11, True),
        (Sizes(1, 1, 40, 290, 1), mx.float32, 3, True),
        (Sizes(2, 1, 24, 24, 4), (mx.float32, mx.float16), -1, False),
        (Sizes(2, 1, 40, 17, 4), (mx.bfloat16, mx.uint8), 11, True),
        (Sizes(2, 1, 45, 35, softcap=2.5, is_latent=True), (mx.float32, mx.uint8), 11, False),
    ],
)
def test_values_and_bits(order, sizes, dtype, window, has_sinks):
    data = Sequences([35, 20], sizes, dtype, window, has_sinks)
    tokens = [(0, 34), *piece(1, 14, 18), (0, 0)]
    together = on_gpu(data, tokens)
    expected = np.stack([data.expected(*token) for token in tokens])
    np.testing.assert_allclose(together, expected, mx.finfo(data.dtype).eps, 1e-5)
    assert_same_bits(on_gpu(data, tokens[3:4]), together[3:4])


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("rows", [1], "row 1 is out of range: there are 1 rows"),
        ("positions", [8], "position 8 is out of range: there are 8 positions"),
        ("pages", [[0, -1]], "page -1 is out of range: there are 2 pages"),
    ],
)
def test_indices_are_checked(name, value, message):
    with mx.stream(mx.gpu), pytest.raises(IndexError, match=message):
        mx.eval(small(**{name: mx.array(value)}))


def test_very_wide_heads_run_on_the_cpu():
    data = Sequences([3], Sizes(1, 1, 8, 1100, 1))
    operands = data.operands([(0, 2)])
    with mx.stream(mx.gpu):
        result = data.apply(*operands)
    assert_same_bits(wide(result), wide(data.apply(*operands)))
