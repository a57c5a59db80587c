"""Every weight format on the GPU, against the gguf package and the CPU's expansion."""

import ctypes
import mmap
import os
from contextlib import contextmanager

import gguf
import numpy as np
import pytest

import lazulite.core as mx
from lazulite import _native
from lazulite.core.ops.packing import FP8
from lazulite.core.ops.rounding import Rounding
from metal.evidence import IS_EMULATED, wholly_on_gpu

BLOCKS = {name: rest for name, *rest in _native.block_formats()}
MODES = {
    **{
        f"affine-{bits}-{group}": ("affine", bits, group)
        for bits in (2, 3, 4, 5, 6, 8)
        for group in (32, 64, 128)
    },
    "mxfp4": ("mxfp4", 4, 32),
    "nvfp4": ("nvfp4", 4, 16),
    "mxfp8": ("mxfp8", 8, 32),
}
# The emulator compiles each kernel anew for each format.
CHOSEN = os.environ.get("LAZULITE_METAL_FORMATS", "").split() or [*BLOCKS, *MODES]
assert set(CHOSEN) <= {*BLOCKS, *MODES}

each_block_type = pytest.mark.parametrize("name", [name for name in CHOSEN if name in BLOCKS])
each_mode = pytest.mark.parametrize("name", [name for name in CHOSEN if name in MODES])

# Past the edge of a tile both ways, and past a SIMD group's first turn along a row.
OUTPUTS, INPUTS = 70, 768


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def expanded(blocks, name):
    """By the gguf package, or by the CPU for the types that it cannot expand."""
    try:
        return gguf.dequantize(blocks, gguf.GGMLQuantizationType(BLOCKS[name][0]))
    except (NotImplementedError, ValueError):
        return np.array(_native.expand_blocks(mx.array(blocks), BLOCKS[name][0]))


def random_blocks(rng, name, *shape):
    """Random bytes for weights of this shape, in blocks of like size so that each one counts."""
    _, values, size = BLOCKS[name]
    count = np.prod(shape) // values
    drawn = rng.integers(0, 256, (64 * count, size), np.uint8)
    peaks = np.abs(np.array(_native.expand_blocks(mx.array(drawn), BLOCKS[name][0]))).max(-1)
    nearest = np.argsort(np.abs(np.log(peaks)))[:count]
    return drawn[rng.permutation(nearest)].reshape(*shape[:-1], -1)


def check_product(multiply, x, weights, rounding=0.0):
    with wholly_on_gpu():
        found = multiply(x)
        mx.eval(found)
    assert found.dtype == x.dtype
    x, found = (np.array(each.astype(mx.float32)).astype(np.float64) for each in (x, found))
    wanted = x @ weights
    assert found.shape == wanted.shape
    excess = np.abs(found - wanted) - rounding * np.abs(wanted)
    np.testing.assert_array_less(excess, 1e-6 * (np.abs(x) @ np.abs(weights)))


def check_each_kernel(rng, multiply, weights):
    for transpose in (True, False):
        right = weights.T if transpose else weights
        for rows in (2, 33):
            x = mx.array(rng.standard_normal((rows, len(right)), np.float32))
            check_product(lambda x, transpose=transpose: multiply(x, transpose), x, right)


def check_gathered(rng, multiply, stack):
    """Two rows go one by one, and forty are sorted into tiles that span several matrices."""
    for rows, transpose in [(2, True), (2, False), (40, True), (40, False)]:
        chosen = rng.integers(-len(stack), len(stack), rows)
        right = (stack.mT if transpose else stack)[chosen]
        x = mx.array(rng.standard_normal((rows, 1, right.shape[1]), np.float32))
        options = {"rhs_indices": mx.array(chosen), "transpose": transpose}
        check_product(lambda x, options=options: multiply(x, **options), x, right)


@pytest.mark.parametrize("name", ["dense", *CHOSEN])
def test_gathered_products(name, rng):
    shape = (3, OUTPUTS, 256)
    stack = mx.array(rng.standard_normal(shape, np.float32))
    if name == "dense":
        return check_gathered(
            rng,
            lambda x, transpose, **chosen: mx.gather_mm(
                x, stack.mT if transpose else stack, **chosen
            ),
            np.array(stack),
        )
    if name in BLOCKS:
        parts, layout = [mx.array(random_blocks(rng, name, *shape))], {"mode": name}
    else:
        layout = dict(zip(("mode", "bits", "group_size"), MODES[name], strict=True))
        parts = mx.quantize(stack, **layout)
    values = np.array(mx.dequantize(*parts, **layout, dtype=mx.float32))
    check_gathered(rng, lambda x, **options: mx.gather_qmm(x, *parts, **layout, **options), values)


def test_fp8_with_float_scales(rng):
    codes = mx.to_fp8(mx.array(rng.standard_normal((OUTPUTS, INPUTS), np.float32)))
    scales = rng.uniform(0.5, 2, (OUTPUTS, INPUTS // 128)).astype(np.float32)
    parts, rounding = (mx.view(codes, mx.uint32), mx.array(scales)), Rounding.of_op()
    weights = np.array(mx.from_fp8(codes, mx.float32)) * scales.repeat(128, -1)
    check_each_kernel(
        rng, lambda x, turn: FP8.multiply(x, parts, transpose=turn, rounding=rounding), weights
    )


@contextmanager
def before_a_guard_page(blocks):
    """As an array whose last byte is followed by memory that cannot be read."""
    page, protect = mmap.PAGESIZE, ctypes.CDLL(None).mprotect
    # Large enough to have pages of its own, which the GPU reads in place.
    whole = mx.array(np.zeros(1 << 20, np.uint8))
    start = np.asarray(whole).ctypes.data
    guard = (start + blocks.size + page) // page * page
    ctypes.memmove(guard - blocks.size, blocks.ctypes.data, blocks.size)
    view = whole[guard - start - blocks.size : guard - start].reshape(blocks.shape)
    assert np.asarray(view).ctypes.data == guard - blocks.size
    staged = mx.metal.counters()["staged_bytes"]
    assert protect(ctypes.c_void_p(guard), page, 0) == 0
    try:
        yield view
    finally:
        protect(ctypes.c_void_p(guard), page, mmap.PROT_READ | mmap.PROT_WRITE)
    assert mx.metal.counters()["staged_bytes"] - staged < blocks.size


def expanded_on_gpu(blocks, name):
    with wholly_on_gpu():
        return np.array(_native.expand_blocks(blocks, BLOCKS[name][0]))


@each_block_type
def test_any_bytes_expand_as_on_the_cpu(name, rng):
    kind, _, size = BLOCKS[name]
    blocks = mx.array(rng.integers(0, 256, (3, 67, 5 * size), np.uint8))
    wanted = np.array(_native.expand_blocks(blocks, kind))
    # A real GPU takes a subnormal scale for zero.
    slack = 0 if IS_EMULATED else 2.0**-120
    np.testing.assert_allclose(expanded_on_gpu(blocks, name), wanted, rtol=0, atol=slack)


@pytest.mark.emulated
@each_block_type
def test_nothing_past_the_last_block_is_read(name, rng):
    blocks = random_blocks(rng, name, 9, 256)
    with before_a_guard_page(blocks) as guarded:
        np.testing.assert_array_equal(expanded_on_gpu(guarded, name), expanded(blocks, name))


@each_block_type
def test_block_products(name, rng):
    blocks = random_blocks(rng, name, OUTPUTS, INPUTS)
    packed, kind = mx.array(blocks), BLOCKS[name][0]
    check_each_kernel(
        rng,
        lambda x, transpose: _native.block_matmul(x, packed, kind, transpose, 8),
        expanded(blocks, name),
    )


@each_mode
def test_packed_products(name, rng):
    mode, bits, group = MODES[name]
    weights = mx.array(rng.standard_normal((OUTPUTS, INPUTS), np.float32))
    options = {"mode": mode, "bits": bits, "group_size": group}
    packed = list(mx.quantize(weights, **options))
    if mode == "nvfp4":
        packed[1] ^= mx.array(rng.integers(0, 2, packed[1].shape, np.uint8) << 7)
    dense = np.array(mx.dequantize(*packed, **options, dtype=mx.float32))
    check_each_kernel(
        rng,
        lambda x, transpose: mx.quantized_matmul(x, *packed, transpose=transpose, **options),
        dense,
    )


@pytest.mark.emulated
@pytest.mark.parametrize("name", ["mxfp4", "nvfp4", "mxfp8"])
def test_every_byte_as_a_scale_and_as_a_code(name):
    mode, bits, group = MODES[name]
    every = np.arange(256, dtype=np.uint8)[:, None]
    codes = np.zeros((512, group * bits // 8), np.uint8)
    codes[:, :1] = np.concatenate([every, np.full_like(every, 0x32)])
    scales = mx.array(np.concatenate([np.full_like(every, 120), every]))
    words, first = mx.array(codes.view(np.uint32)), mx.eye(1, group)
    wanted = np.array(mx.dequantize(words, scales, mode=mode, dtype=mx.float32))[:, 0]
    mx.eval(first)
    with wholly_on_gpu():
        found = np.array(mx.quantized_matmul(first, words, scales, mode=mode))
    np.testing.assert_array_equal(found[0], wanted)


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize("transpose", [True, False])
def test_batches_and_views(rows, transpose, rng, order):
    """The blocks start at an odd address, and the activations are not contiguous."""
    blocks = random_blocks(rng, "Q4_K", 3, 21, 256)
    packed = mx.array(np.append(np.uint8(0), blocks))[1:].reshape(blocks.shape)
    weights = expanded(blocks, "Q4_K")
    right = weights.swapaxes(1, 2) if transpose else weights
    x = mx.array(rng.standard_normal((2, 1, right.shape[1], rows), np.float32)).swapaxes(2, 3)
    mx.eval(packed, x)
    kind = BLOCKS["Q4_K"][0]
    check_product(lambda x: _native.block_matmul(x, packed, kind, transpose, 16), x, right)
    np.testing.assert_array_equal(expanded_on_gpu(packed, "Q4_K"), weights)
    np.testing.assert_array_equal(expanded_on_gpu(packed[:, ::-2], "Q4_K"), weights[:, ::-2])


@pytest.mark.parametrize(("dtype", "rounding"), [(mx.float16, 2**-11), (mx.bfloat16, 2**-8)])
def test_narrow_activations_round_only_the_result(dtype, rounding, rng):
    blocks = random_blocks(rng, "Q4_K", 21, 512)
    packed, x = mx.array(blocks), mx.array(rng.standard_normal((1, 512)), dtype)
    check_product(
        lambda x: _native.block_matmul(x, packed, BLOCKS["Q4_K"][0], True, 16),
        x,
        expanded(blocks, "Q4_K").T,
        rounding,
    )


@pytest.mark.parametrize("transpose", [True, False])
@pytest.mark.parametrize("sizes", [(0, 3, 1), (2, 0, 1), (2, 3, 0), (9, 0, 1), (9, 3, 0)])
def test_empty_products_are_zeros(sizes, transpose):
    rows, outputs, block_count = sizes
    kind, values, size = BLOCKS["Q4_K"]
    inner, columns = (block_count * values, outputs)[:: 1 if transpose else -1]
    blocks, x = mx.ones((outputs, block_count * size), mx.uint8), mx.ones((rows, inner))
    mx.eval(blocks, x)
    with wholly_on_gpu():
        found = np.array(_native.block_matmul(x, blocks, kind, transpose, 16))
    np.testing.assert_array_equal(found, np.zeros((rows, columns), np.float32), strict=True)
