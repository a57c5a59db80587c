"""The ops and layers on GGUF's blocks, against the gguf package's values and NumPy's products."""

import ctypes
from pathlib import Path

import gguf
import numpy as np
import pytest
from quantization.random_blocks import IN_PACKAGE, MODES, random_blocks, values_of

import lazulite.core as mx
from lazulite import nn
from lazulite.core.ops.block_types import BLOCK_TYPES
from lazulite.models.layers import ExpertLinear

# One of each size of block, and of each way to hold codes.
SOME = ["Q4_0", "Q8_0", "Q4_K", "Q6_K", "IQ2_XS", "IQ4_XS"]
ROWS = (1, 2, 3, 5, 7, 41)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def matrix(mode, *shape):
    """Blocks, and their values in float64."""
    blocks = random_blocks(mode, *shape)
    return mx.array(blocks), values_of(blocks, mode).astype(np.float64)


def ragged_shapes(mode):
    values = BLOCK_TYPES[mode].group_size
    counts = (1, 3, 5) if values == 256 else (1, 9, 43)
    return [(rows, count * values) for rows, count in zip((3, 70, 37), counts, strict=True)]


def assert_product(found, left, right, share=1e-6):
    """Each error is under a `share` of the sum of its terms' sizes."""
    errors = np.abs(np.array(found.astype(mx.float32)) - left @ right)
    assert (errors <= share * (np.abs(left) @ np.abs(right))).all(), errors.max()


def test_the_types_are_the_gguf_packages():
    written = {kind.name for kind in gguf.quants._type_traits} - {"BF16"}
    assert written <= set(MODES)
    for mode in IN_PACKAGE:
        theirs = gguf.GGMLQuantizationType[mode]
        assert BLOCK_TYPES[mode] == (mode, theirs.value, *gguf.GGML_QUANT_SIZES[theirs])


@pytest.mark.parametrize("mode", IN_PACKAGE)
def test_values_have_the_gguf_packages_bits(mode, instruction_set):
    blocks = np.random.default_rng(0).integers(0, 256, (1500, BLOCK_TYPES[mode].size), np.uint8)
    expected = values_of(blocks, mode)
    finite = np.isfinite(expected).all(-1)
    assert finite.mean() > 0.8
    found = mx.dequantize(mx.array(blocks[finite]), mode=mode)
    assert found.dtype == mx.float32
    np.testing.assert_array_equal(np.array(found).view(np.uint32), expected[finite].view(np.uint32))


@pytest.mark.parametrize("mode", [mode for mode in MODES if mode not in IN_PACKAGE])
def test_the_other_types_have_llama_cpps_values(mode, reference):
    library = next(Path(reference("llama_cpp").__file__).parent.glob("lib/libggml-base.*"))
    expand = getattr(ctypes.CDLL(str(library)), f"dequantize_row_{mode.lower()}")
    blocks, expected = random_blocks(mode, 9, 512), np.empty((9, 512), np.float32)
    pointers = (a.ctypes.data_as(ctypes.c_void_p) for a in (blocks, expected))
    expand(*pointers, ctypes.c_int64(expected.size))
    np.testing.assert_array_equal(mx.dequantize(mx.array(blocks), mode=mode), expected)


@pytest.mark.parametrize("mode", MODES)
def test_the_op_has_the_precision_of_float32(mode, instruction_set):
    for outputs, depth in ragged_shapes(mode):
        blocks, w = matrix(mode, outputs, depth)
        for rows in ROWS:
            # Beside an outlier, 16 bits would leave the other activations few digits.
            x, g = normal(rows, depth), normal(rows, outputs)
            x[:, 5] *= 30
            assert_product(mx.quantized_matmul(mx.array(x), blocks, mode=mode), x, w.T)
            found = mx.quantized_matmul(mx.array(g), blocks, transpose=False, mode=mode)
            assert_product(found, g, w)


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("mode", MODES)
def test_a_layer_multiplies_by_the_rounded_activations(mode, bits, instruction_set, choose_bits):
    choose_bits(bits)
    span = BLOCK_TYPES[mode].group_size
    top = 127 if bits == 8 and mode != "Q8_0" else 32767
    random = np.random.default_rng(0)
    for outputs, depth in ragged_shapes(mode):
        blocks, w = matrix(mode, outputs, depth)
        layer = nn.QuantizedLinear.from_blocks(blocks, mode)
        for rows in ROWS:
            # Whole steps with a known peak, moved by less than half a step, so that no tie is near.
            steps = random.integers(1 - top, top, (rows, depth // span, span))
            offsets = random.uniform(-0.4, 0.4, steps.shape)
            steps[..., 0], offsets[..., 0] = top, 0
            scales = random.uniform(0.1, 1, (*steps.shape[:2], 1)) / top
            x, rounded = ((a * scales).reshape(rows, -1) for a in (steps + offsets, steps))
            assert_product(layer(mx.array(x, mx.float32)), rounded, w.T)


@pytest.mark.parametrize("mode", MODES)
def test_the_largest_sums_do_not_overflow(mode, instruction_set, choose_bits):
    blocks, w = matrix(mode, 41, 1024)
    layer, x = nn.QuantizedLinear.from_blocks(blocks, mode), np.sign(w)
    for bits in (8, 16):
        choose_bits(bits)
        for rows in (1, 41):
            assert_product(layer(mx.array(x[:rows], mx.float32)), x[:rows], w.T, 2e-6)


@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16], ids=str)
@pytest.mark.parametrize("mode", SOME)
def test_half_activations_give_their_own_dtype(mode, dtype):
    blocks, w = matrix(mode, 256, 256)
    for rows, transpose in ((1, True), (19, True), (3, False)):
        x = mx.array(normal(rows, 256)).astype(dtype)
        found = mx.quantized_matmul(x, blocks, transpose=transpose, mode=mode)
        assert found.dtype == dtype
        assert_product(found, np.array(x.astype(mx.float32)), w.T if transpose else w, 2**-9)


@pytest.mark.parametrize("mode", SOME)
def test_vectors_batches_and_views(mode):
    blocks, w = matrix(mode, 3, 10, 512)
    x, half = normal(2, 1, 4, 512), blocks.shape[-1] // 2

    def product(x, blocks):
        return mx.quantized_matmul(mx.array(x), blocks, mode=mode)

    assert_product(product(x, blocks), x, w.mT)
    assert_product(product(x[0, 0, 0], blocks[1]), x[0, 0, 0], w[1].T)
    assert_product(product(x[..., :256], blocks[2, ::-3, half:]), x[..., :256], w[2, ::-3, 256:].T)
    assert product(x[:, :, :0], blocks).shape == (2, 3, 0, 10)
    assert product(x, blocks[0, :0]).shape == (2, 1, 4, 0)


@pytest.mark.parametrize("mode", MODES)
def test_lookups_and_the_gradient_for_the_input(mode):
    blocks, w = matrix(mode, 21, 256)
    table, tokens = nn.QuantizedEmbedding.from_blocks(blocks, mode), np.array([[20, 0], [7, 7]])
    assert (table.num_embeddings, table.dims) == (21, 256)
    np.testing.assert_array_equal(
        table(mx.array(tokens)), w[tokens].astype(np.float32), strict=True
    )
    for rows in (1, 19):
        x, g = normal(rows, 256), normal(rows, 21)
        _, (dx,) = mx.vjp(table.as_linear, [mx.array(x)], [mx.array(g)])
        assert_product(dx, g, w)


@pytest.mark.parametrize("transpose", [True, False])
@pytest.mark.parametrize("mode", ["Q5_0", "Q4_K"])
def test_transforms(mode, transpose):
    blocks, w = matrix(mode, 3, 256, 256)
    w, x, seed = w.mT if transpose else w, normal(3, 2, 256), normal(3, 2, 256)[::-1].copy()

    def product(x, blocks=blocks):
        return mx.quantized_matmul(x, blocks, transpose=transpose, mode=mode)

    arrays = [mx.array(x)], [mx.array(seed)]
    assert_product(mx.jvp(product, *arrays)[1][0], seed, w)
    assert_product(mx.vjp(product, *arrays)[1][0], seed, w.mT)
    assert_product(mx.compile(product)(mx.array(x), blocks), x, w)
    assert_product(mx.vmap(product)(mx.array(x), blocks), x, w)
    assert_product(mx.vmap(product, (None, 0))(mx.array(x[0]), blocks), x[0], w)
    assert_product(mx.vmap(product, (1, None), 1)(mx.array(x), blocks[0]), x, w[0])
    # One x for all the matrices gets the sum of their gradients.
    shared = mx.grad(lambda x: (product(x) * mx.array(seed)).sum())(mx.array(x[0]))
    np.testing.assert_allclose(shared, (seed @ w.mT).sum(0), atol=1e-4)
    expanded = mx.vmap(lambda blocks: mx.dequantize(blocks, mode=mode))(blocks)
    np.testing.assert_array_equal(expanded, w.mT if transpose else w)


@pytest.mark.parametrize("mode", SOME)
def test_experts(mode):
    blocks, w = matrix(mode, 4, 256, 256)
    x, g, chosen = normal(5, 2, 1, 256), normal(5, 2, 1, 256)[::-1].copy(), np.array([[3, 0]] * 5)
    chosen[1:3] = 2, 3
    for transpose, picked in ((True, w[chosen].mT), (False, w[chosen])):
        options = {"rhs_indices": mx.array(chosen), "transpose": transpose, "mode": mode}
        (y,), (dx,) = mx.vjp(
            lambda x, options=options: mx.gather_qmm(x, blocks, **options),
            [mx.array(x)],
            [mx.array(g)],
        )
        assert_product(y, x, picked)
        assert_product(dx, g, picked.mT)
    layer = ExpertLinear(4, 256, 256).with_blocks(blocks, mode)
    assert_product(layer(mx.array(x[:, :, 0]), mx.array(chosen))[:, :, None], x, w[chosen].mT, 1e-4)
    assert "input_dims=256, output_dims=256, bias=False, group_size" in repr(layer)


def test_a_layer_of_blocks_is_a_module_like_any_other(tmp_path):
    (blocks, w), bias, x = matrix("Q4_K", 6, 512), normal(6), normal(2, 512)
    layer = nn.QuantizedLinear.from_blocks(blocks, "Q4_K", mx.array(bias))
    np.testing.assert_allclose(layer(mx.array(x)), x @ w.T + bias, atol=1e-3)
    assert "input_dims=512, output_dims=6, bias=True, group_size=256, bits=4.5" in repr(layer)
    assert not layer.trainable_parameters()
    assert list(layer.unfreeze().trainable_parameters()) == ["bias"]

    settings = {"group_size": layer.group_size, "bits": layer.bits, "mode": layer.mode}
    found = mx.dequantize(layer.weight, layer.scales, layer.biases, dtype=mx.float16, **settings)
    np.testing.assert_array_equal(found, w.astype(np.float16), strict=True)

    layer.save_weights(str(tmp_path / "layer.safetensors"))
    blank = nn.QuantizedLinear.from_blocks(mx.zeros_like(blocks), "Q4_K", mx.zeros(6))
    blank.load_weights(str(tmp_path / "layer.safetensors"))
    for twin in (blank, *(nn.layers.distributed.shard_linear(layer, way) for way in SHARDINGS)):
        assert mx.array_equal(twin(mx.array(x)), layer(mx.array(x)))


SHARDINGS = ("all-to-sharded", "sharded-to-all")
BLOCKS = mx.zeros((4, 144), mx.uint8)
X = mx.zeros((2, 256))


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda: mx.quantize(X, mode="Q4_K"), "Q4_K can be read and multiplied by, but not made"),
        (lambda: nn.quantize(nn.Linear(256, 4), mode="Q4_K"), "not made"),
        (lambda: nn.QuantizedLinear(256, 4, mode="Q4_K"), "not made"),
        (lambda: mx.qqmm(X, BLOCKS, mode="Q4_K"), "not made"),
        (lambda: mx.dequantize(BLOCKS, mode="q4_k"), "may also have one of .*Q4_K"),
        (lambda: mx.quantized_matmul(X, BLOCKS), "give their type as the mode"),
        (lambda: mx.quantized_matmul(X, BLOCKS, X, mode="Q4_K"), "takes no scales"),
        (lambda: mx.quantized_matmul(X, BLOCKS, bits=4, mode="Q4_K"), "Leave those out"),
        (lambda: mx.quantized_matmul(X, BLOCKS, mode="Q6_K"), "whole blocks of 210 bytes"),
        (lambda: mx.quantized_matmul(X, BLOCKS.view(mx.int8), mode="Q4_K"), "not int8"),
        (lambda: mx.quantized_matmul(X[:, :64], BLOCKS, mode="Q4_K"), r"\(2, 64\)"),
        (lambda: mx.quantized_matmul(X.astype(mx.int32), BLOCKS, mode="Q4_K"), "activations"),
        (lambda: mx.dequantize(BLOCKS, mode="Q4_K", global_scale=X), "no global_scale"),
        (lambda: nn.QuantizedLinear.from_blocks(BLOCKS, "affine"), "must be one of .*Q4_K"),
        (lambda: nn.QuantizedLinear.from_blocks(BLOCKS, "Q4_K", X[0]), "does not fit 4 outputs"),
        (lambda: nn.QuantizedEmbedding.from_blocks(BLOCKS[None], "Q4_K"), "one matrix"),
        (lambda: ExpertLinear(2, 256, 4).with_blocks(BLOCKS, "Q4_K"), r"have \(2, 4, 256\)"),
    ],
)
def test_mistakes_are_named(call, complaint):
    with pytest.raises(ValueError, match=complaint):
        call()
