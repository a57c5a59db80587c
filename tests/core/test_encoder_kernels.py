"""The kernels that a batch of short texts takes: whole self-attention, and biases on long rows."""

import numpy as np
import pytest

import lazulite.core as mx


def exact_attention(q, k, v, scale):
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], 1).astype(np.float64) for x in (k, v))
    scores = scale * q @ k.swapaxes(2, 3)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


@pytest.mark.parametrize("heads_side_by_side", [False, True])
def test_self_attention_of_any_length(instruction_set, heads_side_by_side):
    random = np.random.default_rng(0)
    for length in (2, 5, 16, 17, 31, 33, 50, 130):
        width, value_width, key_heads = *random.choice([16, 32, 48], 2), random.choice([1, 2, 4])
        sizes = ((4, width), (key_heads, width), (key_heads, value_width))
        inputs = [random.normal(0, 2, (2, length, *size)).astype(np.float32) for size in sizes]
        split = [mx.array(x).swapaxes(1, 2) for x in inputs]
        arrays = split if heads_side_by_side else map(mx.contiguous, split)
        got = mx.fast.scaled_dot_product_attention(*arrays, scale=0.2)
        expected = exact_attention(*(x.swapaxes(1, 2) for x in inputs), 0.2)
        np.testing.assert_allclose(np.array(got), expected, atol=2e-5)
        joined = np.array(got.swapaxes(1, 2).reshape(2, length, -1))
        np.testing.assert_array_equal(joined, np.array(got).swapaxes(1, 2).reshape(2, length, -1))


def test_self_attention_keeps_a_nan_to_its_query(instruction_set):
    q, k, v = (mx.random.normal((1, 1, 5, 16)) for _ in range(3))
    q[0, 0, 4, 3] = float("nan")
    got = mx.fast.scaled_dot_product_attention(q, k, v, scale=1.0)[0, 0]
    assert mx.isnan(got).sum(-1).tolist() == [0, 0, 0, 0, 16]


@pytest.mark.parametrize("width", [272, 384, 1000, 1152])
def test_a_bias_reaches_each_row(width):
    x, bias = mx.random.normal((300, width)), mx.random.normal((width,))
    np.testing.assert_array_equal(np.array((x + bias) * x), (np.array(x) + bias) * np.array(x))
