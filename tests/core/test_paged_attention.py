"""Attention over a paged KV cache: its values, its bits and its errors."""

from itertools import pairwise

import numpy as np
import pytest
from core.paging import Sequences, Sizes, assert_same_bits, piece, small, wide

import lazulite.core as mx


@pytest.fixture
def set_threads():
    before = mx.get_num_threads()
    yield mx.set_num_threads
    mx.set_num_threads(before)


CASES = [
    (Sizes(), mx.float32, -1, False),
    (Sizes(), mx.bfloat16, 150, True),
    (Sizes(4, 4, 112, 80, 4), mx.bfloat16, -1, False),
    (Sizes(8, 1, 136, 136, 256), mx.float16, 37, False),
    (Sizes(4, 2, 160, 16, 16), mx.bfloat16, -1, False),
    (Sizes(4, 1, 80, 16, 16), mx.float16, 90, False),
    (Sizes(3, 1, 40, 32, softcap=1.5, is_latent=True), mx.bfloat16, -1, True),
    (Sizes(7, 1, 5, 3, 1), mx.float32, 1, True),
    (Sizes(2, 1, 19, 70, 2), mx.float64, 200, True),
]
NARROW_CASES = [
    (Sizes(2, 2), (mx.float32, mx.float16), -1, True),
    (Sizes(3, 1, 32, 24), (mx.float32, mx.bfloat16), 70, False),
    (Sizes(2, 2), (mx.float32, mx.uint8), -1, False),
    (Sizes(4, 1, 160, 80, 4), (mx.bfloat16, mx.uint8), 150, True),
    (Sizes(3, 1, 19, 5, 1), (mx.float16, mx.uint8), 37, False),
    (Sizes(2, 1, 88, 80, softcap=2.5, is_latent=True), (mx.float32, mx.uint8), -1, False),
]
FIELDS = "sizes", "dtype", "window", "has_sinks"
EACH_CASE = pytest.mark.parametrize(FIELDS, CASES + NARROW_CASES)


@EACH_CASE
def test_a_ragged_step_matches_float64(instruction_set, sizes, dtype, window, has_sinks):
    data = Sequences([1, 300, 129, 170], sizes, dtype, window, has_sinks)
    cross_attention = [(2, 128)] * 3
    disorder = [(3, 2), (1, 7), (3, 169), (3, 0), (3, 90)]
    tokens = [(0, 0), (1, 299), *cross_attention, *piece(3, 110, 150), *disorder]
    expected = np.stack([data.expected(*token) for token in tokens])
    # The result is rounded once, from sums in float32 or better.
    error = 1e-13 if dtype is mx.float64 else 1e-5
    if data.stored is mx.uint8:
        # Queries and weights become 16-bit integers, and the values' range is up to 4.
        error = 4e-4
    np.testing.assert_allclose(data.attend(tokens), expected, mx.finfo(data.dtype).eps, error)


@EACH_CASE
def test_bits_do_not_depend_on_the_step(
    instruction_set, set_threads, sizes, dtype, window, has_sinks
):
    data = Sequences([270, 400], sizes, dtype, window, has_sinks)
    whole = data.attend(piece(0, 0, 270))
    cuts = [0, 1, 2, 4, 127, 128, 129, *sorted(data.rng.integers(130, 269, 2)), 269, 270]
    for number, (begin, end) in enumerate(pairwise(cuts)):
        set_threads(1 + number % 3)
        others = [(1, 399)] * (number % 2)
        result = data.attend(others + piece(0, begin, end))
        assert_same_bits(result[len(others) :], whole[begin:end])


@pytest.mark.parametrize(FIELDS, CASES)
def test_dense_causal_attention_has_the_same_bits(sizes, dtype, window, has_sinks):
    data = Sequences([270], sizes, dtype, window, has_sinks)
    q, k, v = (mx.array(a[None], dtype) for a in (data.q[0].swapaxes(0, 1), *data.k, *data.v))
    dense = mx.fast.scaled_dot_product_attention(q, k, v, mask="causal", **data.options())
    assert_same_bits(wide(dense[0].swapaxes(0, 1)), data.attend(piece(0, 0, 270)))


@pytest.mark.parametrize("threads", [2, 3, 7])
def test_threads_that_share_a_long_row_change_no_bit(set_threads, threads):
    data = Sequences([1500, 20], Sizes(3, 1))
    operands = data.operands([(1, 19), (0, 1499)])
    set_threads(1)
    alone = wide(data.apply(*operands))
    set_threads(threads)
    assert_same_bits(wide(data.apply(*operands)), alone)


@pytest.mark.parametrize("heads", [1, 7])
def test_the_largest_codes_of_a_wide_head_do_not_overflow(instruction_set, heads):
    width = 1024
    codes = mx.broadcast_to(mx.array([255, 0] * 4, mx.uint8)[None, :, None], (1, 8, width))
    terms = mx.broadcast_to(mx.array([1, 0], mx.bfloat16).view(mx.uint8), (1, 8, 4))
    pool = mx.concatenate([codes, terms], axis=-1)
    result = small(q=mx.ones((1, heads, width)), k=pool, v=pool, scale=1 / (255 * width))
    np.testing.assert_allclose(wide(result), 255 * np.e / (np.e + 1), 1e-4)


@pytest.mark.parametrize("faulty", ["q", "k", "v"])
@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_codes_hide_no_number_that_is_not_finite(instruction_set, faulty, fault):
    def pool(scale):
        return mx.tile(mx.array([1, 1, scale, 0], mx.bfloat16).view(mx.uint8), (1, 8, 1))

    operands = {"q": mx.ones((1, 2, 4)), "k": pool(1), "v": pool(1)}
    assert np.isfinite(wide(small(**operands))).all()
    operands[faulty] = mx.full((1, 2, 4), fault) if faulty == "q" else pool(fault)
    assert not np.isfinite(wide(small(**operands))).any()


@pytest.mark.parametrize("stored", [mx.float16, mx.uint8])
def test_a_narrow_pool_is_not_copied(stored):
    pool = mx.zeros((1, 2**16, 8 if stored is mx.uint8 else 4), stored)
    mx.eval(pool)
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    mx.eval(small(k=pool, v=pool))
    assert mx.get_peak_memory() - before < pool.nbytes / 4


@pytest.mark.parametrize("stored", [mx.float32, mx.uint8])
def test_any_strides_and_compile(stored):
    data = Sequences([40, 9], Sizes(), (mx.float32, stored), has_sinks=True)
    operands = data.operands([(1, 8), *piece(0, 30, 40)])
    expected = wide(data.apply(*operands))
    backwards = [mx.contiguous(a.T[::-1])[::-1].T for a in operands]
    assert_same_bits(wide(data.apply(*backwards)), expected)
    assert_same_bits(wide(mx.compile(data.apply)(*operands)), expected)


def test_a_step_may_be_empty():
    none = mx.zeros((0,), mx.int32)
    assert wide(small(q=mx.ones((0, 2, 4)), rows=none, positions=none)).shape == (0, 2, 4)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("rows", [1], "row 1 is out of range: there are 1 rows"),
        ("rows", [-1], "row -1 is out of range"),
        ("positions", [8], "position 8 is out of range: there are 8 positions"),
        ("positions", [-1], "position -1 is out of range"),
        ("pages", [[0, 2]], "page 2 is out of range: there are 2 pages"),
        ("pages", [[-1, 0]], "page -1 is out of range"),
    ],
)
def test_indices_are_checked(name, value, message):
    with pytest.raises(IndexError, match=message):
        mx.eval(small(**{name: mx.array(value)}))


CODES = mx.ones((1, 8, 8), mx.uint8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"page_size": 0}, "power of two"),
        ({"page_size": 3}, "power of two"),
        ({"page_size": 16}, "divides the 8 slots"),
        ({"window_size": 0}, "positive window_size"),
        ({"q": mx.ones((1, 1, 2, 4))}, "three dimensions"),
        ({"q": mx.ones((1, 2, 5))}, "one head size"),
        ({"v": mx.ones((1, 4, 4))}, "one value"),
        ({"k": mx.ones((3, 8, 4)), "v": mx.ones((3, 8, 4))}, "must divide"),
        ({"pages": mx.array([0, 1])}, "two dimensions"),
        ({"pages": mx.array([[0, 1]], mx.int64)}, "pages as int32"),
        ({"rows": mx.array([0, 0])}, "rows"),
        ({"positions": mx.array([1.0])}, "positions as int32"),
        ({"sinks": mx.ones(3)}, "sinks"),
        ({"k": CODES}, "both k and v in uint8"),
        ({"q": mx.ones((1, 2, 4), mx.float64), "k": CODES, "v": CODES}, "q in float32"),
        ({"k": CODES[..., :4], "v": CODES}, "four more bytes"),
        ({"k": CODES, "v": CODES[..., :3]}, "four more bytes"),
    ],
)
def test_bad_arguments_are_refused(changes, message):
    with pytest.raises(ValueError, match=rf"\[paged_attention\].*{message}"):
        small(**changes)


def test_transforms_refuse_it():
    q = mx.ones((1, 2, 4))
    for transformed in (
        mx.grad(lambda q: small(q=q).sum()),
        lambda q: mx.jvp(lambda q: small(q=q), [q], [q]),
        lambda q: mx.vmap(lambda q: small(q=q))(q[None]),
    ):
        with pytest.raises(ValueError, match="neither differentiated nor mapped"):
            transformed(q)
