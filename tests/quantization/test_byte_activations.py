"""The 8-bit mode computes exactly the product of the rounded activations."""

import itertools
from functools import partial

import numpy as np
import pytest
from engine.test_engine import finish, recorded
from generation import tiny

import lazulite
import lazulite.core as mx
from lazulite import nn
from lazulite.engine import Engine


@pytest.fixture
def byte_activations():
    assert mx.set_quantized_activation_bits(8) is None
    yield
    assert mx.set_quantized_activation_bits(None) == 8


def product_and_weights(x, group, bits):
    dense = mx.random.normal((37, x.shape[1]), key=mx.random.key(bits))
    parts = mx.quantize(dense, group, bits)
    product = mx.quantized_matmul(mx.array(x), *parts, group_size=group, bits=bits)
    return np.array(product), np.array(mx.dequantize(*parts, group, bits), np.float64)


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6])
def test_activations_are_rounded_to_bytes_by_group(byte_activations, instruction_set, bits):
    rng = np.random.default_rng(0)
    for rows, group, groups in itertools.product((1, 2, 5, 13), (32, 64, 128), (1, 9, 17)):
        # Whole numbers with a peak of 127, moved by less than half a step, so that no tie is near.
        steps = rng.integers(-126, 127, (rows, groups, group))
        offsets = rng.uniform(-0.4, 0.4, steps.shape)
        steps[..., 0], offsets[..., 0] = 127, 0
        scales = rng.uniform(0.001, 0.01, (rows, groups, 1))
        found, weights = product_and_weights(
            ((steps + offsets) * scales).reshape(rows, -1), group, bits
        )
        np.testing.assert_allclose(found, (steps * scales).reshape(rows, -1) @ weights.T, atol=1e-4)


@pytest.mark.parametrize("rows", [1, 7])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_sums_do_not_overflow(byte_activations, instruction_set, rows, sign):
    fifteens = mx.full((5, 32), 2**32 - 1, mx.uint32), mx.ones((5, 2)), mx.zeros((5, 2))
    found = mx.quantized_matmul(sign * mx.ones((rows, 256)), *fifteens, group_size=128, bits=4)
    np.testing.assert_allclose(found, sign * 15 * 256, rtol=1e-6)


@pytest.mark.parametrize("rows", [1, 6])
def test_8_bit_weights_keep_16_bits(byte_activations, rows):
    x = np.random.default_rng(1).normal(size=(rows, 256))
    found, weights = product_and_weights(x, 64, 8)
    np.testing.assert_allclose(found, x @ weights.T, atol=3e-3)


def by_choice(function, choose_bits):
    """The results by default, with 8 bits and with 16."""
    results = []
    for bits in (None, 8, 16, None):
        choose_bits(bits)
        results.append(np.array(function()).tobytes())
    assert results[1] != results[2] and results.pop() == results[0]
    return results


def test_ops_and_own_layers_default_to_16_bits_and_compiled_ones_follow_a_change(choose_bits):
    layer, x = nn.QuantizedLinear(64, 5, bias=False), mx.random.normal((3, 1, 64))
    parts, chosen = (layer.weight, layer.scales, layer.biases), mx.zeros(3, mx.int32)
    for function in (
        layer,
        lambda x: mx.quantized_matmul(x, *parts),
        lambda x: mx.gather_qmm(x, *parts, rhs_indices=chosen),
    ):
        default, _, wide = plain = by_choice(partial(function, x), choose_bits)
        assert default == wide
        assert by_choice(partial(mx.compile(function), x), choose_bits) == plain


def test_the_choice_is_read_when_a_product_is_made(choose_bits):
    parts, x = mx.quantize(mx.random.normal((2, 5, 64))), mx.random.normal((1, 64))
    for product in (mx.quantized_matmul, partial(mx.gather_qmm, rhs_indices=mx.array([1]))):
        choose_bits(8)
        pending, expected = product(x, *parts), product(x, *parts).tolist()
        choose_bits(16)
        assert pending.tolist() == expected != product(x, *parts).tolist()


def test_a_loaded_model_defaults_to_8_bits_and_its_engine_follows_a_change(choose_bits, tmp_path):
    folder = tiny.write_model(tmp_path, hidden_size=192, intermediate_size=128)
    model, _ = lazulite.load(folder, quantize="q4")
    engine = Engine(model)

    def reply():
        return finish(engine, recorded([5, 9, 30]))[0].logits

    for function in (partial(model, mx.array([[5, 9, 30]])), reply):
        default, narrow, _ = by_choice(function, choose_bits)
        assert default == narrow


def test_other_widths_are_refused():
    with pytest.raises(ValueError, match="8 or 16"):
        mx.set_quantized_activation_bits(4)
