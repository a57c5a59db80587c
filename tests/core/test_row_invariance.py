"""A row's result has the same bits whatever other rows, and however many threads, an op has."""

import numpy as np
import pytest
from quantization.random_blocks import MODES, random_blocks

import lazulite.core as mx
from lazulite import nn
from lazulite.core.ops.block_types import BLOCK_TYPES

ROWS = 50
# Each kernel's limit on rows lies between two of these lengths.
PARTS = [(0, 1), (49, 50), (5, 7), (11, 14), (20, 24), (1, 9), (30, 39)]
FLOATS = [mx.bfloat16, mx.float16, mx.float32]


@pytest.fixture(autouse=True)
def restored_settings():
    threads, bits = mx.get_num_threads(), mx.set_quantized_activation_bits(16)
    yield
    mx.set_num_threads(threads)
    mx.set_quantized_activation_bits(bits)


def normal(*shape, dtype=mx.float32):
    values = np.random.default_rng(shape).standard_normal(shape, np.float32)
    return mx.array(values).astype(dtype)


def cancelling(rows, outputs, depth):
    """x and w in bfloat16, whose product is nothing but rounding errors, and so shows them."""
    x, w = ((normal(*shape, depth // 2) ** 5).astype(mx.bfloat16) for shape in (rows, outputs))
    return mx.concatenate([x, -x[..., ::-1]], -1), mx.concatenate([w, w[..., ::-1]], -1)


def bits_of(a):
    return np.array(a.view(mx.uint8))


def assert_rows_stand_alone(function, *inputs, parts=PARTS):
    whole = bits_of(function(*inputs))
    for start, stop in parts:
        part = function(*(each[start:stop] for each in inputs))
        assert np.array_equal(bits_of(part), whole[start:stop]), f"rows {start} to {stop}"


def quantized_product(outputs, depth, dtype=mx.float32, **layout):
    parts = mx.quantize(normal(outputs, depth, dtype=dtype), **layout)
    return lambda x: mx.quantized_matmul(x, *parts, **layout)


@pytest.mark.parametrize("activation_bits", [8, 16])
@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_affine_weights(bits, activation_bits, instruction_set):
    mx.set_quantized_activation_bits(activation_bits)
    for group_size, dtype in zip((32, 64, 128), FLOATS, strict=True):
        for outputs, groups in ((3, 1), (70, 9), (37, 43)):
            depth = groups * group_size
            product = quantized_product(outputs, depth, dtype, group_size=group_size, bits=bits)
            # Rounding to a half type would hide most differences.
            assert_rows_stand_alone(product, normal(ROWS, depth))


def test_rows_too_long_for_the_kernels_usual_scratch_memory():
    product = quantized_product(5, 4100 * 32, group_size=32)
    assert_rows_stand_alone(product, normal(4, 4100 * 32), parts=[(1, 2)])


@pytest.mark.parametrize("mode", ["mxfp4", "nvfp4", "mxfp8"])
@pytest.mark.parametrize("activation_bits", [8, 16])
def test_minifloat_weights(mode, activation_bits, instruction_set):
    mx.set_quantized_activation_bits(activation_bits)
    for outputs, depth in ((3, 32), (70, 288), (37, 1376)):
        assert_rows_stand_alone(quantized_product(outputs, depth, mode=mode), normal(ROWS, depth))


def block_layer(mode, outputs, depth):
    return nn.QuantizedLinear.from_blocks(mx.array(random_blocks(mode, outputs, depth)), mode)


@pytest.mark.parametrize("mode", MODES)
def test_gguf_blocks(mode, instruction_set):
    values = BLOCK_TYPES[mode].group_size
    for outputs, depth in ((3, values), (70, 3 * values), (37, 1376 // values * values)):
        for activation_bits in (8, 16):
            mx.set_quantized_activation_bits(activation_bits)
            assert_rows_stand_alone(block_layer(mode, outputs, depth), normal(ROWS, depth))


@pytest.mark.parametrize("mode", ["Q4_0", "Q4_K", "Q6_K", "IQ4_XS"])
def test_gguf_blocks_in_one_kernel_on_any_number_of_threads(mode):
    layers = [
        block_layer(mode, 200, 2304),
        block_layer(mode, 33, 2304),
        block_layer("Q8_0", 33, 2304),
    ]
    x = normal(600, 2304)
    mx.set_quantized_activation_bits(8)
    mx.set_num_threads(1)
    expected = bits_of(mx.concatenate([layer(x) for layer in layers], -1))
    together = mx.compile(lambda x: mx.concatenate([layer(x) for layer in layers], -1))
    for threads in (2, 3):
        mx.set_num_threads(threads)
        for start, stop in (*PARTS, (7, 600)):
            assert np.array_equal(bits_of(together(x[start:stop])), expected[start:stop])


def test_bfloat16_weights(instruction_set):
    for outputs, depth in ((4, 32), (13, 96), (64, 576), (101, 1376)):
        x, w = cancelling((ROWS,), (outputs,), depth)
        for right in (w.T, mx.contiguous(w.T)):
            assert (x @ right).any()
            assert_rows_stand_alone(lambda x, right=right: x @ right, x)
        # As in an output layer, and under an adapter.
        assert_rows_stand_alone(lambda x, w=w: x @ w.T, normal(ROWS, depth))


@pytest.mark.parametrize("dtype", [*FLOATS, mx.float64], ids=str)
def test_matrices_that_are_not_transposed_as_in_adapters(dtype, instruction_set):
    for depth, outputs in ((576, 8), (8, 576), (33, 70), (1400, 101)):
        w = normal(depth, outputs, dtype=dtype)
        x = normal(ROWS, depth, dtype=mx.result_type(dtype, mx.float32))
        assert_rows_stand_alone(lambda x, w=w: x @ w, x)


@pytest.mark.parametrize("quantized", [False, True])
def test_many_rows_and_any_number_of_threads(quantized):
    layer = nn.Linear(704, 200)
    x, weight = cancelling((1100,), (200,), 704)
    layer.update({"weight": weight, "bias": 1e-5 * normal(200, dtype=mx.bfloat16)})
    if quantized:
        layer, x = nn.QuantizedLinear.from_linear(layer), x.astype(mx.float32)
    mx.set_num_threads(1)
    expected = bits_of(layer(x))
    for threads in (2, 3):
        mx.set_num_threads(threads)
        for start, stop in (*PARTS, (7, 607), (0, 1100)):
            assert np.array_equal(bits_of(layer(x[start:stop])), expected[start:stop])


def test_products_that_run_as_one_kernel():
    products = [
        quantized_product(outputs, 576, bits=bits) for outputs, bits in ((96, 4), (33, 4), (33, 8))
    ]
    mx.set_quantized_activation_bits(8)
    together = mx.compile(lambda x: mx.concatenate([product(x) for product in products], -1))
    assert_rows_stand_alone(together, normal(ROWS, 576))


def test_experts(instruction_set):
    x, weights = cancelling((ROWS, 1, 1), (4, 40), 128)
    chosen, parts = mx.random.randint(0, 4, (ROWS, 2)), mx.quantize(weights)
    matrices, wide = weights.swapaxes(1, 2), x.astype(mx.float32)
    assert_rows_stand_alone(lambda x, i: mx.gather_mm(x, matrices, rhs_indices=i), x, chosen)
    assert_rows_stand_alone(lambda x, i: mx.gather_qmm(x, *parts, rhs_indices=i), wide, chosen)


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float32], ids=str)
def test_the_other_ops_of_a_decoding_step(dtype, instruction_set):
    # With these widths, a row starts at every place in a vector.
    for width in (6, 70, 1350):
        x, weight = 3 * normal(ROWS, 3, width, dtype=dtype), normal(width, dtype=dtype)
        for function in (
            lambda x, weight=weight: mx.fast.rms_norm(x, weight, 1e-5),
            lambda x, weight=weight: mx.fast.layer_norm(x, weight, weight, 1e-5),
            lambda x: mx.softmax(x, -1),
            lambda x: x - mx.logsumexp(x, -1, keepdims=True),
            lambda x: nn.silu(x) * x + nn.gelu(x) + nn.gelu_approx(x) + mx.tanh(x / 5),
            lambda x: x.sum(-1) + x.mean(-1),
            lambda x: x.sum(-2),
        ):
            assert_rows_stand_alone(function, x, parts=PARTS[:3])


def test_rope_depends_on_the_position_alone(instruction_set):
    def rope(x, offset):
        return mx.fast.rope(x, 44, traditional=False, base=1e4, scale=1.0, offset=offset)

    x = normal(1, 2, ROWS, 44)
    whole = bits_of(rope(x, 1000))
    for start, stop in PARTS:
        part = rope(x[:, :, start:stop], 1000 + start)
        assert np.array_equal(bits_of(part), whole[:, :, start:stop])
