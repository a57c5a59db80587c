"""`KVCache` as the author of another model would use it."""

import numpy as np
import pytest

import lazulite.core as mx
from lazulite.models import KVCache


def attend(queries, keys, values, **options):
    return mx.fast.scaled_dot_product_attention(
        queries, keys, values, scale=0.5, mask="causal", **options
    )


def by_numpy(queries, keys, values):
    shares = np.tril(np.exp(0.5 * np.array(queries) @ np.array(keys).swapaxes(2, 3)))
    return shares / shares.sum(-1, keepdims=True) @ np.array(values)


@pytest.fixture
def sequence():
    return [mx.random.normal((2, 3, 300, 8)) for _ in "qkv"]


@pytest.mark.parametrize("with_length", [False, True])
def test_attention_sees_only_what_was_appended(sequence, with_length):
    random, expected, cache = np.random.default_rng(0), by_numpy(*sequence), KVCache()
    while cache.offset < 300:
        part = slice(cache.offset, cache.offset + int(random.choice([1, 1, 5, 70])))
        queries, keys, values = (x[:, :, part] for x in sequence)
        keys, values = cache.append(keys, values)
        assert keys.shape[2] == values.shape[2] == cache.offset
        found = attend(queries, keys, values, length=cache.offset if with_length else None)
        np.testing.assert_allclose(found, expected[:, :, part], atol=1e-5)
        cache.offset -= int(random.integers(queries.shape[2]))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("offsets", [[4, 9, 2], [[4, 7], [9, 0]]])
def test_an_offset_that_is_an_array_needs_no_length_either(sequence, offsets, compiled):
    def step(state, offset, queries, keys, values):
        return attend(queries, *KVCache(state, offset).append(keys, values))

    step, expected, filled = mx.compile(step) if compiled else step, by_numpy(*sequence), KVCache()
    filled.append(*sequence[1:])
    for offset in offsets:
        rows, places = [0, 1], np.broadcast_to(offset, 2).tolist()
        new = [x[mx.array(rows), :, mx.array(places)][:, :, None] for x in sequence]
        found = step(filled.state, mx.array(offset), *new)
        np.testing.assert_allclose(found[:, :, 0], expected[rows, :, places], atol=1e-5)


def test_the_returned_views_cost_no_copy(sequence):
    cache = KVCache()
    mx.eval(cache.append(*(x[:, :, :10] for x in sequence[1:])))
    copied = mx.get_copied_bytes()
    for position in range(10, 20):
        queries, *new = (x[:, :, position : position + 1] for x in sequence)
        mx.eval(attend(queries, *cache.append(*new)))
    assert mx.get_copied_bytes() == copied
