import gc
import itertools

import numpy as np
import pytest
from engine import toys
from engine.toys import finish, recorded, text, whole_logits
from generation import tiny

import lazulite
import lazulite.core as mx
from lazulite.engine import Engine, Request, Sampling
from lazulite.models import RingCache
from lazulite.models.lora import add_lora
from lazulite.utils import tree_map


def staggered(engine, requests):
    """Add one at each step, so that replies and pieces of prompts share steps."""
    for request in requests:
        engine.add(request)
        engine.step()
    finish(engine)


def crowd(shortest_reply=3):
    """Prompts of many lengths, of which some begin alike."""
    prompts = [text(n, seed) for seed, n in enumerate([5, 1, 90, 2, 17, 33])]
    prompts += [prompts[2][:cut] + text(3, cut) for cut in (41, 41, 64, 89)]
    return [recorded(prompt, shortest_reply + n % 7) for n, prompt in enumerate(prompts)]


@pytest.mark.parametrize("kind", toys.MODELS)
def test_rows_that_join_and_leave_get_the_logits_of_their_whole_text(kind):
    model, requests = toys.make(kind), crowd()
    if kind == "cross":
        for index, request in enumerate(requests):
            request.encoded = mx.random.normal((3 + index % 2, toys.DIMS))
    staggered(Engine(model, max_rows=4, step_tokens=32), requests)
    for request in requests:
        np.testing.assert_allclose(request.logits, whole_logits(model, request), atol=1e-4)
    assert any(request.cached_tokens for request in requests) == (kind != "cross")


def assert_same_bits_alone_and_in_a_crowd(model):
    # Long enough for all ten to reply at once, which takes the kernels for many rows.
    together, alone = crowd(12), crowd(12)
    staggered(Engine(model, step_tokens=50), together)
    for request, twin in zip(together, alone, strict=True):
        finish(Engine(model), twin)
        np.testing.assert_array_equal(request.logits, twin.logits)


@pytest.mark.parametrize("kind", ["ring", "hybrid"])
def test_no_kind_of_state_lets_a_rows_bits_depend_on_its_neighbours(kind):
    model = toys.make(kind)
    model.set_dtype(mx.bfloat16)
    assert_same_bits_alone_and_in_a_crowd(model)


@pytest.mark.parametrize(
    ("dtype", "quantize", "bits"),
    [
        ("bfloat16", None, 16),
        *itertools.product(["bfloat16", "float32"], ["q4"], [8, 16]),
        *itertools.product(["bfloat16", "float32"], ["q8"], [16]),
    ],
)
@pytest.mark.parametrize("adapted", [False, True])
def test_quantized_and_bfloat16_rows_have_the_bits_of_lone_ones(
    dtype, quantize, bits, adapted, tmp_path
):
    sizes = {"hidden_size": 192, "intermediate_size": 832, "head_dim": 32}
    model, _ = lazulite.load(tiny.write_model(tmp_path, **sizes), dtype=dtype, quantize=quantize)
    if adapted:
        add_lora(model, rank=4, scale=2.0)
        nudged = tree_map(lambda a: a + 0.01, model.trainable_parameters())
        model.update(nudged)
    former = mx.set_quantized_activation_bits(bits)
    try:
        assert_same_bits_alone_and_in_a_crowd(model)
    finally:
        mx.set_quantized_activation_bits(former)


def test_each_request_samples_in_its_own_way():
    model = toys.make("full")
    ways = [Sampling(), Sampling(temp=1.0, top_p=0.3), Sampling(2.0, temp=0.7, top_k=5)]

    def requests():
        return [Request([5, 6], max_tokens=12, sampling=way, seed=3) for way in ways]

    together = [request.tokens for request in finish(Engine(model), *requests())]
    assert together == [finish(Engine(model), request)[0].tokens for request in requests()]
    assert len(set(map(tuple, together))) == 3


def test_a_cancelled_request_gives_up_its_row_and_keeps_its_work():
    model = toys.make("hybrid")
    engine = Engine(model, max_rows=1, step_tokens=32)
    long, waiting = engine.add(recorded(text(200))), engine.add(recorded([1]))
    assert engine.step() == engine.step() == []
    engine.cancel(long)
    assert engine.step() == [waiting]
    [again] = finish(engine, recorded(text(200)))
    assert (long.finish_reason, long.tokens, again.cached_tokens) == ("cancelled", [], 64)
    np.testing.assert_allclose(again.logits, whole_logits(model, again), atol=1e-4)


def test_a_row_that_fails_ends_alone():
    model = toys.make("hybrid")
    model.embed.weight[96] = float("nan")
    prompts = [[1, 2, 96], [1, 2, 3]]
    broken, sound = finish(Engine(model), *(recorded(prompt, 1) for prompt in prompts))
    assert (broken.finish_reason, broken.tokens, sound.finish_reason) == ("error", [], "length")
    assert "logits hold nan" in str(broken.error)
    np.testing.assert_allclose(sound.logits, whole_logits(model, sound), atol=1e-4)


@pytest.mark.parametrize("interrupted_call", range(0, 16, 3))
def test_an_interrupted_step_can_be_run_again(interrupted_call, monkeypatch):
    model, calls, evaluate = toys.make("hybrid"), itertools.count(), mx.eval

    def interrupted(*arrays):
        if next(calls) == interrupted_call:
            raise KeyboardInterrupt
        evaluate(*arrays)

    engine, requests = Engine(model, step_tokens=32), crowd()[2::4]
    with monkeypatch.context() as patch:
        patch.setattr(mx, "eval", interrupted)
        with pytest.raises(KeyboardInterrupt):
            finish(engine, *requests)
    finish(engine)
    for request in requests:
        assert request.tokens == whole_logits(model, request).argmax(-1).tolist()


def test_plans_are_kept_between_requests(monkeypatch):
    engine, calls, original = Engine(toys.make("full")), [], toys.Attending.__call__
    finish(engine, Request([1], max_tokens=4))
    monkeypatch.setattr(toys.Attending, "__call__", lambda *a: calls.append(1) or original(*a))
    finish(engine, Request([2], max_tokens=4))
    assert calls == []


def test_a_short_row_is_not_padded_to_a_long_one():
    engine, lengths = Engine(toys.make("full"), max_rows=32), [2000, *[10] * 31]
    gc.collect()
    active = mx.get_active_memory()
    finish(engine, *(Request(text(n, seed), max_tokens=6) for seed, n in enumerate(lengths)))
    needed = sum(length + 6 for length in lengths) * 2 * 2 * 2 * toys.HEAD * 4
    assert needed <= engine.nbytes <= mx.get_active_memory() - active < 1.5 * needed


@pytest.mark.parametrize("kind", ["ring", "recurrent"])
def test_windows_and_recurrences_stop_growing(kind):
    model, sizes = toys.make(kind), []
    for length in (200, 2000):
        engine, cache = Engine(model, step_tokens=64), model.make_cache()
        finish(engine, Request(text(length), max_tokens=40, snapshot=False))
        model(mx.array([text(length)]), cache)
        states = [state for kept in cache for state in (kept if kind == "recurrent" else [kept])]
        sizes.append((engine.nbytes, sum(state.nbytes for state in states)))
    assert sizes[0] == sizes[1]
    assert min(sizes[0]) > 0


def test_a_models_own_cache_continues_in_uneven_pieces():
    model, tokens = toys.make("hybrid"), mx.array([text(80), text(80, 1)])
    cache, cuts = model.make_cache(), [0, 1, 2, 30, 31, 70, 80]
    pieces = [model(tokens[:, start:end], cache) for start, end in itertools.pairwise(cuts)]
    np.testing.assert_allclose(mx.concatenate(pieces, axis=1), model(tokens), atol=1e-4)


def test_a_ring_refuses_to_go_back_past_what_it_holds():
    ring, x = RingCache(4), mx.random.normal((1, 1, 9, 2))
    ring.append(x, x)
    ring.offset = 8
    assert mx.array_equal(ring.append(x[:, :, 8:], x[:, :, 8:])[0], x[:, :, 5:])
    ring.offset = 7
    with pytest.raises(ValueError, match="cannot go back to position 7"):
        ring.append(x, x)


def test_bad_requests_are_refused():
    engine, crossing = Engine(toys.make("full")), Engine(toys.make("cross"))
    with pytest.raises(ValueError, match="only once"):
        engine.add(engine.add(Request([1])))
    with pytest.raises(ValueError, match="token 97"):
        engine.add(Request([97]))
    with pytest.raises(TypeError, match="token ids"):
        Request("text")
    with pytest.raises(ValueError, match="no cross-attention"):
        engine.add(Request([1], encoded=mx.zeros((2, toys.DIMS))))
    with pytest.raises(ValueError, match="needs `encoded`"):
        crossing.add(Request([1]))
    with pytest.raises(ValueError, match="max_rows"):
        Engine(engine.model, max_rows=0)
    engine.model.blocks[0].make_cache = dict
    with pytest.raises(TypeError, match="make_cache gives a dict"):
        Engine(engine.model)
