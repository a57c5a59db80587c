"""The 8-bit mode computes exactly the product of the rounded activations."""

import itertools

import numpy as np
import pytest

import lazulite.core as mx


@pytest.fixture
def byte_activations():
    assert mx.set_quantized_activation_bits(8) == 16
    yield
    assert mx.set_quantized_activation_bits(16) == 8


def product_and_weights(x, group, bits):
    dense = mx.random.normal((37, x.shape[1]), key=mx.random.key(bits))
    parts = mx.quantize(dense, group, bits)
    product = mx.quantized_matmul(mx.array(x), *parts, group_size=group, bits=bits)
    return np.array(product), np.array(mx.dequantize(*parts, group, bits), np.float64)


def test_activations_are_rounded_to_bytes_by_group(byte_activations, instruction_set):
    rng = np.random.default_rng(0)
    for rows, group, groups in itertools.product((1, 2, 5, 13), (32, 64, 128), (1, 9, 17)):
        # Whole numbers with a peak of 127, moved by less than half a step, so that no tie is near.
        steps = rng.integers(-126, 127, (rows, groups, group))
        offsets = rng.uniform(-0.4, 0.4, steps.shape)
        steps[..., 0], offsets[..., 0] = 127, 0
        scales = rng.uniform(0.001, 0.01, (rows, groups, 1))
        found, weights = product_and_weights(
            ((steps + offsets) * scales).reshape(rows, -1), group, 4
        )
        np.testing.assert_allclose(found, (steps * scales).reshape(rows, -1) @ weights.T, atol=1e-4)


@pytest.mark.parametrize("rows", [1, 7])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_sums_do_not_overflow(byte_activations, instruction_set, rows, sign):
    fifteens = mx.full((5, 32), 2**32 - 1, mx.uint32), mx.ones((5, 2)), mx.zeros((5, 2))
    found = mx.quantized_matmul(sign * mx.ones((rows, 256)), *fifteens, group_size=128, bits=4)
    np.testing.assert_allclose(found, sign * 15 * 256, rtol=1e-6)


@pytest.mark.parametrize(("rows", "bits"), [(6, 8), (1, 8), (6, 3), (1, 3)])
def test_other_products_keep_16_bits(byte_activations, rows, bits):
    x = np.random.default_rng(1).normal(size=(rows, 256))
    found, weights = product_and_weights(x, 64, bits)
    np.testing.assert_allclose(found, x @ weights.T, atol=3e-3)


def test_other_widths_are_refused():
    with pytest.raises(ValueError, match="8 or 16"):
        mx.set_quantized_activation_bits(4)
