"""Keys and values that are kept in float16 or in 8 bits."""

import numpy as np
import pytest
from engine import toys
from engine.test_engine import crowd, finish, recorded, staggered, text, whole_logits
from generation import tiny

import lazulite
import lazulite.core as mx
from lazulite import nn
from lazulite.engine import Engine, Request
from lazulite.engine.precision import narrowed, widened
from lazulite.models import KVCache
from lazulite.text import Chat, PromptCache


def bfloat16(x):
    bits = x.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)


def rounded(x, bits):
    """What the cache should make of float32 heads."""
    if bits == 16:
        return x.astype(np.float16).astype(np.float32)
    bias = bfloat16(x.min(-1, keepdims=True))
    scale = bfloat16((x.max(-1, keepdims=True) - bias) / np.float32(255))
    return np.clip(np.rint((x - bias) / scale), 0, 255) * scale + bias


@pytest.mark.parametrize("size", [1e-20, 1, 1e20])
def test_eight_bits_keep_heads_of_any_size(size):
    x = (size * np.random.default_rng(0).standard_normal((3, 50, 19))).astype(np.float32)
    kept = np.array(widened(narrowed(mx.array(x), 8), mx.float32))
    np.testing.assert_array_equal(kept, rounded(x, 8))
    assert (np.abs(kept - x) <= np.ptp(x, axis=-1, keepdims=True) / 255).all()


def test_eight_bits_keep_constant_heads_and_hide_no_fault():
    x = mx.array([[0, 0], [-3, -3], [1, np.inf], [-np.inf, 1], [np.nan, 1]])
    kept = np.array(widened(narrowed(x, 8), mx.float32))
    assert kept[:2].tolist() == [[0, 0], [-3, -3]]
    assert not np.isfinite(kept[2:]).any()


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("kind", ["full", "hybrid", "appending"])
def test_logits_are_those_of_rounded_keys_and_values(kind, bits, monkeypatch):
    model, requests = toys.make(kind), crowd()[2::4]
    # A second layer's keys would differ in their last bits, and a few would round the other way.
    model.blocks = model.blocks[1:2] if kind == "hybrid" else model.blocks[:1]
    staggered(Engine(model, step_tokens=32, kv_bits=bits), requests)
    assert requests[1].cached_tokens
    exact = [whole_logits(model, request) for request in requests]

    def rounding(append):
        return lambda cache, *both: append(
            cache, *(mx.array(rounded(np.array(x), bits)) for x in both)
        )

    monkeypatch.setattr(KVCache, "append", rounding(KVCache.append))
    for request, unrounded in zip(requests, exact, strict=True):
        error = np.abs(request.logits - whole_logits(model, request)).mean()
        assert error < np.abs(request.logits - unrounded).mean() / 10


@pytest.mark.parametrize("kind", ["full", "hybrid"])
def test_eight_bits_do_not_depend_on_neighbours_pieces_or_prefixes(kind):
    model = toys.make(kind)
    model.set_dtype(mx.bfloat16)
    together, alone = crowd(), crowd()
    staggered(Engine(model, step_tokens=50, kv_bits=8), together)
    assert any(request.cached_tokens for request in together)
    for request, twin in zip(together, alone, strict=True):
        finish(Engine(model, kv_bits=8), twin)
        np.testing.assert_array_equal(request.logits, twin.logits)


@pytest.mark.parametrize(
    ("quantized", "dtype", "bits", "head_bytes"),
    [
        (False, mx.float32, None, 4 * toys.HEAD),
        (True, mx.float32, None, 2 * toys.HEAD),
        (True, mx.float32, 32, 4 * toys.HEAD),
        (False, mx.float32, 16, 2 * toys.HEAD),
        (False, mx.bfloat16, 32, 2 * toys.HEAD),
        (False, mx.float16, 8, toys.HEAD + 4),
    ],
)
def test_the_size_of_the_cache(quantized, dtype, bits, head_bytes):
    model = toys.make("full")
    model.set_dtype(dtype)
    if quantized:
        nn.quantize(model, group_size=32)
    engine = Engine(model, kv_bits=bits)
    finish(engine, Request(text(318), max_tokens=2))
    assert engine.nbytes == 320 * 2 * 2 * 2 * head_bytes


@pytest.mark.parametrize("value", [-1e5, 1e5])
def test_a_key_beyond_float16_is_an_error_that_names_the_way_out(value):
    class Spiked(toys.Attending):
        def __call__(self, x, cache):
            heads = mx.ones((x.shape[0], 1, x.shape[1], toys.DIMS))
            places = cache.offset + mx.arange(x.shape[1])[:, None]
            keys = mx.where(places == 1, value, heads)
            return x + cache.attend(heads, keys, heads, scale=1.0)[:, 0]

    model = toys.Stack(Spiked())
    nn.quantize(model, group_size=32)
    [request] = finish(Engine(model), recorded([1, 2, 3, 4]))
    assert request.finish_reason == "error"
    assert "--kv-bits 32" in str(request.error)
    for bits in (8, 32):
        [request] = finish(Engine(model, kv_bits=bits), recorded([1, 2, 3, 4]))
        assert request.finish_reason == "length"


def test_what_cannot_be_honoured_is_refused():
    model = toys.make("full")
    with pytest.raises(ValueError, match="kv_bits must be 8, 16, 32 or None, not 4"):
        Engine(model, kv_bits=4)
    with pytest.raises(ValueError, match="no KV cache"):
        Engine(toys.make("recurrent"), kv_bits=8)
    model.set_dtype(mx.float64)
    with pytest.raises(ValueError, match="float64 cannot be kept in 8 bits"):
        finish(Engine(model, kv_bits=8), Request([1]))


def test_every_call_passes_it_on(tmp_path, monkeypatch):
    model, tokenizer = lazulite.load(tiny.write_model(tmp_path))
    seen, attend = set(), mx.fast.paged_attention

    def noting(q, k, *others, **options):
        seen.add(k.dtype)
        return attend(q, k, *others, **options)

    monkeypatch.setattr(mx.fast, "paged_attention", noting)
    lazulite.generate(model, tokenizer, [1, 2], max_tokens=2, kv_bits=8)
    lazulite.generate(model, tokenizer, [1, 2], max_tokens=2, cache=PromptCache(model, kv_bits=8))
    lazulite.batch_generate(model, tokenizer, [[1], [2]], max_tokens=2, kv_bits=8)
    Chat(model, tokenizer, max_tokens=2, kv_bits=8).send("a")
    assert seen == {mx.uint8}
    with pytest.raises(ValueError, match="made with kv_bits=None"):
        lazulite.generate(model, tokenizer, [1], cache=PromptCache(model), kv_bits=8)
