"""`quantize`, `dequantize` and `quantized_matmul`, against NumPy formulas and against MLX."""

import ctypes
import itertools
import mmap

import numpy as np
import pytest

import lazulite.core as mx
from lazulite import _native

BITS = (2, 3, 4, 5, 6, 8)
GROUPS = (32, 64, 128)
DTYPES = ("float32", "float16", "bfloat16")
HALF_ULP = {"float32": 2.0**-24, "float16": 2.0**-11, "bfloat16": 2.0**-8}


def wide(a):
    return np.array(a.astype(mx.float32), np.float64)


def pack(codes, bits):
    planes = (codes[..., None] >> np.arange(bits)) & 1
    stream = planes.reshape(*codes.shape[:-1], codes.shape[-1] * bits).astype(np.uint8)
    return np.packbits(stream, -1, bitorder="little").view("<u4")


def random_weights(rng, shape, group, bits, dtype="float32"):
    """The packed parts, the values that they stand for, and the size of those values' terms."""
    codes = rng.integers(0, 2**bits, shape)
    per_group = (*shape[:-1], shape[-1] // group)
    scales = mx.array(rng.normal(size=per_group) / 2**bits, getattr(mx, dtype))
    biases = mx.array(rng.normal(size=per_group), getattr(mx, dtype))
    steps, starts = codes * wide(scales).repeat(group, -1), wide(biases).repeat(group, -1)
    return (mx.array(pack(codes, bits)), scales, biases), steps + starts, abs(steps) + abs(starts)


def check_product(rng, x_shape, w_shape, transpose, group, bits, dtype, scale_dtype):
    parts, dense, sizes = random_weights(rng, w_shape, group, bits, scale_dtype)
    x = mx.array(rng.normal(size=x_shape), getattr(mx, dtype))
    found = _native.quantized_matmul(x, *parts, transpose, group, bits)
    dense, sizes = (dense.mT, sizes.mT) if transpose else (dense, sizes)
    expected = wide(x) @ dense
    # 16-bit activations are off by up to 2**-16 of the largest, in no one direction.
    allowed = 2.0**-15 * (abs(wide(x)) @ sizes) + HALF_ULP[dtype] * abs(expected) + 2.0**-24
    label = (x_shape, w_shape, transpose, group, bits, dtype, scale_dtype)
    assert (found.shape, found.dtype) == (expected.shape, x.dtype), label
    assert (abs(wide(found) - expected) <= allowed).all(), label


def test_products_in_every_layout(instruction_set):
    rng = np.random.default_rng(0)
    dtypes = itertools.cycle(itertools.product(DTYPES, DTYPES))
    for bits, group, transpose in itertools.product(BITS, GROUPS, (True, False)):
        for rows in (1, 2, 5, 16, 17, 33, 40, 1, 3, 1):
            height = int(rng.choice([1, 3, 7, 33, 70]))
            width = group * int(rng.choice([1, 2, 3, 5, 9, 19]))
            x_shape = (rows, width if transpose else height)
            check_product(rng, x_shape, (height, width), transpose, group, bits, *next(dtypes))


def test_products_of_every_height_and_of_many_blocks(instruction_set):
    rng = np.random.default_rng(1)
    for rows in range(1, 41):
        check_product(rng, (rows, 96), (37, 96), True, 32, 4, "float32", "float16")
        check_product(rng, (rows, 37), (37, 96), False, 32, 6, "float32", "float32")
    for rows, transpose, bits in itertools.product((1, 130), (True, False), (3, 4, 8)):
        x_shape = (rows, 1088 if transpose else 601)
        check_product(rng, x_shape, (601, 1088), transpose, 64, bits, "float32", "bfloat16")
    check_product(rng, (1100, 64), (70, 64), True, 32, 4, "bfloat16", "bfloat16")


def test_batches_broadcast(instruction_set):
    rng = np.random.default_rng(2)
    batches = [((3,), ()), ((), (2,)), ((2,), (2,)), ((2, 1), (3,)), ((2, 3), (2, 1)), ((0,), ())]
    for (x_batch, w_batch), rows, transpose in itertools.product(batches, (1, 19), (True, False)):
        x_shape = (*x_batch, rows, 96 if transpose else 5)
        check_product(rng, x_shape, (*w_batch, 5, 96), transpose, 32, 5, "float32", "bfloat16")


def test_extreme_activations(instruction_set):
    parts, dense, sizes = random_weights(np.random.default_rng(3), (5, 256), 128, 8)
    full = mx.full((5, 64), 2**32 - 1, mx.uint32), mx.ones((5, 2)), mx.zeros((5, 2))
    for rows in (1, 20):
        for size in (0, 1e-25, 1e25):
            x = mx.full((rows, 256), size, mx.float32)
            found = wide(mx.quantized_matmul(x, *parts, group_size=128, bits=8))
            assert (abs(found - size * dense.sum(1)) <= 1e-5 * size * sizes.sum(1)).all()
        largest_sum = mx.quantized_matmul(mx.ones((rows, 256)), *full, group_size=128, bits=8)
        np.testing.assert_allclose(largest_sum, 255 * 256, rtol=1e-6)
        x[0, 130] = float("nan")
        spoiled = np.isnan(wide(mx.quantized_matmul(x, *parts, group_size=128, bits=8)))
        assert spoiled[0].all() and not spoiled[1:].any()


def before_a_forbidden_page(array):
    """The same array, in memory past which a read would end the process."""
    room = array.nbytes + -array.nbytes % mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + mmap.PAGESIZE), np.uint8)
    end = ctypes.c_void_p(memory.ctypes.data + room)
    assert ctypes.CDLL(None).mprotect(end, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    last = memory[room - array.nbytes : room]
    last[:] = np.asarray(array.view(mx.uint8)).ravel()
    moved = mx.from_dlpack(last).view(array.dtype).reshape(array.shape)
    assert np.asarray(moved.view(mx.uint8)).ctypes.data == last.ctypes.data
    return moved


def test_products_read_nothing_past_their_weights(instruction_set):
    rng = np.random.default_rng(4)
    for bits, shape, dtype in itertools.product(BITS, [(1, 32), (16, 96), (37, 608)], DTYPES):
        parts = random_weights(rng, shape, 32, bits, dtype)[0]
        guarded = [before_a_forbidden_page(part) for part in parts]
        for rows, transpose in itertools.product((1, 9), (True, False)):
            x = mx.ones((rows, shape[transpose]))
            found, expected = (
                mx.quantized_matmul(x, *each, transpose, 32, bits) for each in (guarded, parts)
            )
            assert mx.array_equal(found, expected)


def test_products_do_not_expand_the_matrix():
    parts = mx.quantize(mx.random.normal((2048, 2048), key=mx.random.key(0)))
    for rows, transpose in itertools.product((1, 20), (True, False)):
        x = mx.ones((rows, 2048))
        mx.eval(parts, x)
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        mx.eval(mx.grad(lambda x, t=transpose: mx.quantized_matmul(x, *parts, t).square().sum())(x))
        assert mx.get_peak_memory() - before < 2048 * 2048


def test_dequantize_rounds_once(instruction_set):
    rng = np.random.default_rng(4)
    for bits, group, dtype in itertools.product(BITS, GROUPS, DTYPES):
        parts, dense, sizes = random_weights(rng, (2, 3, 3 * group), group, bits, dtype)
        found = mx.dequantize(*parts, group, bits)
        assert found.dtype is getattr(mx, dtype)
        allowed = HALF_ULP[dtype] * abs(dense) + 2.0**-23 * sizes + 2.0**-25
        assert (abs(wide(found) - dense) <= allowed).all()
        exact = mx.dequantize(*parts, group, bits, dtype=mx.float32)
        assert (abs(wide(exact) - dense) <= 2.0**-23 * sizes).all()


def awkward_matrix():
    w = np.random.default_rng(5).normal(size=(2, 24, 256)).astype(np.float32)
    w[0, 0], w[0, 1], w[0, 2] = 0, 3, -2
    w[0, 3], w[0, 4], w[0, 5] = abs(w[0, 3]) + 1, -abs(w[0, 4]), w[0, 5] * 1e-8
    w[1, :12] = np.round(w[1, :12] * 2) / 2  # ties
    return w


def test_quantize_stays_within_a_step():
    w = awkward_matrix()
    for bits, group in itertools.product(BITS, GROUPS):
        words, scales, biases = mx.quantize(mx.array(w), group, bits)
        assert words.shape == (2, 24, 8 * bits) and scales.shape == (2, 24, 256 // group)
        error = abs(wide(mx.dequantize(words, scales, biases, group, bits)) - w)
        step = np.ptp(w.reshape(2, 24, -1, group), axis=-1).repeat(group, -1) / (2**bits - 1)
        assert (error <= step + 1e-6).all() and (error <= step / 2 + 1e-6).mean() > 0.9


def test_quantize_gives_the_bits_of_mlx(reference, instruction_set):
    mlx, w = reference("mlx.core"), awkward_matrix()
    for bits, group, dtype in itertools.product(BITS, GROUPS, DTYPES):
        ours = mx.quantize(mx.array(w).astype(getattr(mx, dtype)), group, bits)
        theirs = mlx.quantize(mlx.array(w).astype(getattr(mlx, dtype)), group, bits)
        for our, their in zip(ours, theirs, strict=True):
            assert np.array_equal(our.view(mx.uint8), their.view(mlx.uint8)), (bits, group, dtype)


def test_products_and_gradients_agree_with_mlx(reference):
    mlx, rng = reference("mlx.core"), np.random.default_rng(6)
    for bits, group, transpose in itertools.product(BITS, GROUPS, (True, False)):
        w = rng.normal(size=(128, 128)).astype(np.float32) / 8
        x, g = rng.normal(size=(2, 2, 3, 128)).astype(np.float32)

        def results(core, w=w, x=x, g=g, layout=(transpose, group, bits)):
            words, scales, biases = core.quantize(core.array(w), *layout[1:])
            product, gradients = core.vjp(
                lambda x, s, b: core.quantized_matmul(x, words, s, b, *layout),
                [core.array(x), scales, biases],
                [core.array(g)],
            )
            return [np.array(a) for a in (*product, *gradients)]

        for ours, theirs in zip(results(mx), results(mlx), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4 * abs(theirs).max())


def test_dtypes_promote_as_in_mlx(reference):
    def result(core, *dtypes):
        words, *parts = core.quantize(core.ones((4, 64)))
        arrays = zip((core.ones(64), *parts), dtypes, strict=True)
        x, scales, biases = (a.astype(getattr(core, dtype)) for a, dtype in arrays)
        product = core.quantized_matmul(x, words, scales, biases)
        return str(product.dtype).rpartition(".")[2], product.tolist()

    for dtypes in itertools.product((*DTYPES, "int32"), DTYPES, DTYPES):
        assert result(mx, *dtypes) == result(reference("mlx.core"), *dtypes), dtypes


@pytest.mark.parametrize("transpose", [True, False])
def test_transforms_match_those_of_the_dense_product(transpose):
    rng = np.random.default_rng(7)

    def assert_close(found, expected):
        for a, b in zip(found, expected, strict=True):
            assert (a.shape, a.dtype) == (b.shape, b.dtype)
            np.testing.assert_allclose(a, b, rtol=0, atol=2e-4 * abs(wide(b)).max())

    def packed(x, scales, biases, words):
        return mx.quantized_matmul(x, words, scales, biases, transpose, 32, 3)

    def dense(x, scales, biases, words):
        w = mx.dequantize(words, scales, biases, 32, 3)
        return x @ (w.mT if transpose else w)

    for x_batch, w_batch in [((), ()), ((4,), ()), ((2, 20), ()), ((3,), (2,)), ((2, 1, 4), (3,))]:
        (words, *parts), _, _ = random_weights(rng, (*w_batch, 6, 64), 32, 3)
        primals = [
            mx.array(rng.normal(size=(*x_batch, 64 if transpose else 6)), mx.float32),
            *parts,
        ]

        def derivatives(product, primals=primals, words=words):
            def loss(*primals):
                return product(*primals, words).square().sum()

            def slope(*primals):
                return sum(g.square().sum() for g in mx.grad(loss, (0, 1, 2))(*primals))

            pushed = [
                mx.jvp(lambda a, i=i: product(*primals[:i], a, *primals[i + 1 :], words), [a], [a])
                for i, a in enumerate(primals)
            ]
            first = [mx.grad(loss, i)(*primals) for i in range(3)]
            second = mx.compile(mx.grad(slope, (0, 1, 2)))(*primals)
            return [*(tangents[0] for _, tangents in pushed), *first, *second]

        assert_close(derivatives(packed), derivatives(dense))
        examples = [[*primals, words], [*(a * 0.5 for a in primals), ~words]]
        for axes in list(itertools.product((0, None), repeat=4))[:-1]:
            columns = list(zip(*examples, axes, strict=True))
            batch = [a if axis is None else mx.stack([a, b]) for a, b, axis in columns]
            second = [a if axis is None else b for a, b, axis in columns]
            assert_close(mx.vmap(packed, axes)(*batch), [dense(*examples[0]), dense(*second)])


def test_empty_matrices():
    for shape in [(0, 64), (3, 0), (0, 2, 64)]:
        parts = mx.quantize(mx.zeros(shape))
        assert mx.dequantize(*parts).shape == shape
        x = mx.ones((2, shape[-1]))
        assert mx.quantized_matmul(x, *parts).tolist() == (x @ mx.zeros(shape).mT).tolist()


W = mx.ones((4, 64))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda q: mx.quantize(W, mode="int4"), r"\[quantize\].*'int4'"),
        (lambda q: mx.quantize(W, 64, mode="mxfp4"), "groups of 32"),
        (lambda q: mx.quantize(W, mode="nvfp4", global_scale=W), "one element"),
        (lambda q: mx.dequantize(*q[:2], mode="mxfp4"), "must be uint8"),
        (lambda q: mx.quantize(W, 16), "32, 64 or 128, not 16"),
        (lambda q: mx.quantize(W, bits=7), "not 7"),
        (lambda q: mx.quantize(W, 128), r"128 does not divide.*\(4, 64\)"),
        (lambda q: mx.quantize(W[0]), "two axes"),
        (lambda q: mx.quantize(W.astype(mx.int32)), "int32"),
        (lambda q: mx.quantize(W, global_scale=W), "global_scale"),
        (lambda q: mx.dequantize(*q[:2]), r"\[dequantize\].*biases"),
        (lambda q: mx.dequantize(*q, bits=8), "do not match.*8 bits"),
        (lambda q: mx.dequantize(W, *q[1:]), "uint32"),
        (lambda q: mx.dequantize(*q, dtype=mx.int8), "int8"),
        (lambda q: mx.quantized_matmul(W, *q, mode="nvfp4"), r"\[quantized_matmul\].*'nvfp4'"),
        (lambda q: mx.quantized_matmul(W, *q, group_size=32), "do not match"),
        (lambda q: mx.quantized_matmul(W, *q, transpose=False), r"\[quantized_matmul\].*64.*4"),
        (lambda q: mx.quantized_matmul(W[0, 0], *q), r"\[quantized_matmul\]"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(mx.quantize(W))


@pytest.mark.parametrize("rows", [1, 3, 8, 9])
def test_compiled_products_of_one_operand_give_the_bits_of_separate_ones(instruction_set, rows):
    rng = np.random.default_rng(rows)
    layouts = [(300, 32, 4), (7, 64, 8), (1, 32, 4), (513, 64, 4), (90, 64, 3), (0, 64, 4)]
    weights = [(random_weights(rng, (n, 192), g, b, "bfloat16")[0], g, b) for n, g, b in layouts]

    def products(x):
        results = [mx.quantized_matmul(x, *w, group_size=g, bits=b) for w, g, b in weights]
        # These scales are not there yet when the first product starts.
        (codes, scales, biases), group, bits = weights[0]
        late = scales * results[0].max(), biases
        return [*results, mx.quantized_matmul(x, codes, *late, group_size=group, bits=bits)]

    for dtype in (mx.float32, mx.bfloat16):
        x = mx.array(rng.normal(size=(rows, 1, 192)), dtype)
        for found, expected in zip(mx.compile(products)(x), products(x), strict=True):
            np.testing.assert_array_equal(wide(found), wide(expected))
