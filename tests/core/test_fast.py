"""The fused ops against their formulas in float64."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp

import lazulite.core as mx

# One rounding of the result for the half types, which accumulate in float32.
TOLERANCES = {mx.float64: 1e-12, mx.float32: 1e-5, mx.float16: 1e-3, mx.bfloat16: 8e-3}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def exact(a):
    return np.array(a.astype(mx.float64))


def normal(rng, shape, dtype=mx.float32):
    return mx.array(rng.standard_normal(shape), dtype)


def assert_close(result, expected, dtype, note=""):
    assert (result.dtype, result.shape) == (dtype, expected.shape), note
    tolerance = TOLERANCES[dtype]
    assert_allclose(exact(result), expected, rtol=tolerance, atol=tolerance, err_msg=str(note))


def test_norms(rng, instruction_set):
    shapes = [(1,), (3, 7), (2, 3, 65), (70, 1031), (0, 4)]
    for dtype, shape in itertools.product(TOLERANCES, shapes):
        x = normal(rng, shape[::-1], dtype).T
        weight, bias = normal(rng, shape[-1:], dtype), normal(rng, shape[-1:], dtype)
        values = exact(x)
        scaled = values / np.sqrt((values**2).mean(-1, keepdims=True) + 0.125)
        centered = values - values.mean(-1, keepdims=True)
        standard = centered / np.sqrt(values.var(-1, keepdims=True) + 0.125)
        for w, b in itertools.product([None, weight], [None, bias]):
            gain, shift = 1 if w is None else exact(w), 0 if b is None else exact(b)
            assert_close(mx.fast.rms_norm(x, w, 0.125), scaled * gain, dtype, shape)
            assert_close(mx.fast.layer_norm(x, w, b, 0.125), standard * gain + shift, dtype, shape)


def test_norms_survive_large_values(instruction_set):
    large = mx.full((2, 100), 60000, mx.float16)
    assert_close(mx.fast.rms_norm(large, None, 1e-5), np.ones((2, 100)), mx.float16)
    shifted = mx.array([-1.0, 1.0] * 20) + 10000
    assert_close(mx.fast.layer_norm(shifted, None, None, 0), np.tile([-1.0, 1.0], 20), mx.float32)


def rope_formula(x, dims, traditional, periods, scale, offset):
    offset = np.reshape(offset, (-1,) + (1,) * (x.ndim - 1))
    angles = (offset + np.arange(x.shape[-2])[:, None]) * scale / periods
    if traditional:
        first, second = np.s_[..., 0:dims:2], np.s_[..., 1:dims:2]
    else:
        first, second = np.s_[..., : dims // 2], np.s_[..., dims // 2 : dims]
    turned = (x[first] + 1j * x[second]) * np.exp(1j * angles)
    result = x.copy()
    result[first], result[second] = turned.real, turned.imag
    return result


def test_rope(rng, instruction_set):
    layouts = [((2, 1, 2), 2), ((2, 3, 5, 38), 38), ((2, 2, 2, 3, 21), 18)]
    offsets = [0, 7, np.int64(3), mx.array(5), mx.array([4]), mx.array([2, -9])]
    for dtype, (shape, dims), traditional, offset in itertools.product(
        TOLERANCES, layouts, [False, True], offsets
    ):
        x = normal(rng, shape[::-1], dtype).T
        periods = 500.0 ** (np.arange(0, dims, 2) / dims)
        expected = rope_formula(exact(x), dims, traditional, periods, 0.5, np.array(offset))
        settings = {"traditional": traditional, "scale": 0.5, "offset": offset}
        assert_close(mx.fast.rope(x, dims, base=500.0, **settings), expected, dtype, shape)
        freqs = mx.array(periods, mx.float64)
        assert_close(mx.fast.rope(x, dims, base=None, freqs=freqs, **settings), expected, dtype)


def test_rope_refuses_bad_settings():
    good = {"dims": 4, "traditional": False, "base": 100.0, "scale": 1.0, "offset": 0}
    for bad in [
        {"dims": 3},
        {"dims": 0},
        {"dims": 6},
        {"base": None},
        {"base": -1.0},
        {"freqs": mx.ones(2)},
        {"base": None, "freqs": mx.ones(3)},
        {"offset": 0.5},
        {"offset": mx.array([1, 2, 3])},
    ]:
        with pytest.raises(ValueError, match=r"\[rope\]"):
            mx.fast.rope(mx.ones((2, 3, 4)), **good | bad)


def attention_formula(
    q, k, v, scale, mask=None, window_size=-1, sinks=None, length=None, softcap=None
):
    q, k, v = exact(q), exact(k), exact(v)
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = scale * q @ k.swapaxes(-1, -2)
    if softcap:
        scores = softcap * np.tanh(scores / softcap)
    queries, keys = scores.shape[-2:]
    length = np.array(keys if length is None else length).reshape(-1, 1, 1, 1)
    distance = np.arange(queries)[:, None] + length - queries - np.arange(keys)
    visible = np.arange(keys) < length
    if isinstance(mask, str):
        visible = visible & (distance >= 0)
    elif mask is not None and mask.dtype is mx.bool_:
        visible = visible & np.array(mask)
    elif mask is not None:
        scores = scores + exact(mask)
    if window_size > 0:
        visible = visible & (abs(distance) < window_size)
    weights = np.where(visible, np.exp(scores), 0)
    total = weights.sum(-1, keepdims=True)
    if sinks is not None:
        total = total + np.exp(exact(sinks))[:, None, None]
    return weights / np.where(total == 0, 1, total) @ v


@pytest.mark.parametrize(
    ("heads", "key_heads", "queries", "keys", "width", "value_width"),
    [(1, 1, 1, 1, 1, 1), (6, 2, 1, 301, 64, 64), (4, 1, 9, 5, 7, 19), (2, 2, 67, 131, 24, 9)],
)
def test_attention(rng, instruction_set, heads, key_heads, queries, keys, width, value_width):
    for dtype in TOLERANCES:
        q = normal(rng, (2, queries, heads, width), dtype).swapaxes(1, 2)
        k = normal(rng, (2, key_heads, keys + 3, width), dtype)[:, :, :keys]
        v = normal(rng, (2, key_heads, value_width, keys), dtype).mT
        padding = mx.array(rng.random((2, 1, 1, keys)) < 0.7)
        sinks = normal(rng, heads, dtype)
        lengths = mx.array([keys, keys // 2])
        for options in [
            {},
            {"mask": "causal"},
            {"mask": padding},
            {"mask": mx.array(rng.random((queries, keys)) < 0.3)},
            {"mask": normal(rng, (heads, queries, keys), dtype)},
            {"mask": mx.where(padding, 0, -mx.inf).astype(dtype)},
            {"window_size": 3},
            {"window_size": 40, "mask": "causal"},
            {"sinks": sinks},
            {"softcap": 0.7, "mask": normal(rng, (queries, keys), dtype), "sinks": sinks},
            {"length": (keys + 1) // 2},
            {"length": lengths, "mask": "causal"},
            {"length": lengths, "mask": padding, "sinks": sinks, "window_size": 4},
        ]:
            result = mx.fast.scaled_dot_product_attention(q, k, v, scale=0.125, **options)
            assert_close(result, attention_formula(q, k, v, 0.125, **options), dtype, list(options))


@pytest.mark.parametrize("queries", [1, 20])
def test_attention_ignores_what_lies_past_the_length(rng, instruction_set, queries):
    q, k = normal(rng, (1, 2, queries, 8)), normal(rng, (1, 2, 37, 8))
    padded = mx.pad(k, [(0, 0), (0, 0), (0, 27), (0, 0)], constant_values=mx.nan)
    result = mx.fast.scaled_dot_product_attention(q, padded, padded, scale=1.0, length=37)
    assert_close(result, attention_formula(q, k, k, 1.0), mx.float32)


def test_attention_gives_zeros_for_a_wholly_masked_row(instruction_set):
    x = mx.ones((1, 1, 2, 4))
    for mask in (mx.array([[True], [False]]), mx.array([[0], [-mx.inf]])):
        result = mx.fast.scaled_dot_product_attention(x, x, x, scale=1.0, mask=mask)
        assert result.tolist() == [[[[1] * 4, [0] * 4]]]


def test_attention_refuses_bad_settings():
    x = mx.ones((1, 2, 3, 4), mx.float16)
    for bad in [
        {"mask": "full"},
        {"mask": mx.zeros((3, 3))},
        {"mask": mx.ones((2, 3), mx.bool_)},
        {"sinks": mx.zeros(2)},
        {"sinks": mx.zeros(3, mx.float16)},
        {"window_size": 0},
        {"softcap": -1.0},
        {"softcap": mx.inf},
        {"softcap": mx.nan},
        {"length": 4},
        {"length": 1.5},
    ]:
        with pytest.raises(ValueError):
            mx.eval(mx.fast.scaled_dot_product_attention(x, x, x, scale=1.0, **bad))


def test_cross_entropy(rng, instruction_set):
    for dtype, shape in itertools.product(TOLERANCES, [(1,), (5, 3), (2, 3, 1031), (0, 4)]):
        logits = normal(rng, shape[::-1], dtype).T * 4
        targets = np.array(rng.integers(shape[-1], size=shape[:-1]))
        picked = np.take_along_axis(exact(logits), targets[..., None], -1)[..., 0]
        expected = np.array(logsumexp(exact(logits), -1) - picked)
        result = mx.fast.cross_entropy(logits, mx.array(targets))
        assert_close(result, expected, mx.float64 if dtype is mx.float64 else mx.float32)


def test_cross_entropy_with_a_huge_common_offset(instruction_set):
    loss = mx.fast.cross_entropy(mx.full((1, 4), 1e30), mx.array([2]))
    assert_close(loss, np.log([4]), mx.float32)
    with pytest.raises(mx.OutOfRangeError):
        mx.eval(mx.fast.cross_entropy(mx.zeros((1, 4)), mx.array([4])))
