"""Log-probabilities, penalties, the memory limit and adapters."""

import math
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from engine import toys
from engine.toys import finish, recorded, text
from generation import tiny
from scipy.special import log_softmax

import lazulite
import lazulite.core as mx
from lazulite.convert import convert
from lazulite.engine import Engine, Request, Sampling
from lazulite.engine.logprobs import best_tokens
from lazulite.formats.adapters import Adapter, LowRank
from lazulite.models.loading import model_tensors
from lazulite.models.lora import apply_adapter, lora_updates


@pytest.mark.parametrize("kind", ["hybrid", "outsider"])
def test_logprobs_are_those_of_the_whole_text_before_any_sampling(kind):
    model, prompt = toys.make(kind), text(150)
    sampling = Sampling(1.5, temp=2.0, logit_bias={3: 2.0})
    engine = Engine(model, step_tokens=200)
    finish(engine, Request(prompt, max_tokens=1))
    asking = [
        Request(prompt[:n], max_tokens=5, sampling=sampling, logprobs=3, prompt_logprobs=3)
        for n in (150, 1, 40)
    ]
    finish(engine, Request([1], max_tokens=9), Request(text(30, 1), max_tokens=2), *asking)
    for request in asking:
        tokens, found = request.prompt + request.tokens, request.prompt_logprobs + request.logprobs
        expected = log_softmax(np.array(model(mx.array([tokens[:-1]]), model.make_cache())[0]), -1)
        assert [entry.token for entry in found] == tokens[1:]
        for entry, row in zip(found, expected, strict=True):
            assert [token for token, _ in entry.top] == np.argsort(-row)[:3].tolist()
            for token, logprob in ((entry.token, entry.logprob), *entry.top):
                assert logprob == pytest.approx(row[token], abs=2e-4)


def test_the_best_tokens_are_those_of_a_sort():
    chance = np.random.default_rng(0)
    for size, count in [(5, 9), (97, 3), (4096, 16), (50_257, 1), (50_257, 40), (70_000, 4)]:
        scores = chance.normal(size=(2, size)).astype(np.float32)
        scores[0, -1], scores[1, : size // 2] = 9, -math.inf
        found = np.take_along_axis(scores, np.array(best_tokens(mx.array(scores), count)), -1)
        np.testing.assert_array_equal(np.sort(found), np.sort(scores)[:, -count:])


def test_penalties_count_the_reply_alone_and_add_to_the_bias():
    biases = {7: 4.0, 8: -math.inf}
    sampling = Sampling(presence_penalty=0.7, frequency_penalty=0.4, logit_bias=biases)
    [request] = finish(Engine(toys.make("full")), recorded([7, 7, 8], 40, sampling=sampling))
    for index, logits in enumerate(request.logits):
        for token, count in Counter(request.tokens[:index]).items():
            logits[token] -= 0.7 + 0.4 * count
        logits[list(biases)] += list(biases.values())
        assert request.tokens[index] == logits.argmax()
    assert 1 < request.tokens.count(7) < 40


def test_bad_options_are_refused():
    model = toys.make("full")
    for options in ({"presence_penalty": math.nan}, {"logit_bias": {"7": 1}}, {"logit_bias": [1]}):
        with pytest.raises(ValueError, match=next(iter(options))):
            Sampling(**options)
    with pytest.raises(ValueError, match="names token 97"):
        Engine(model).add(Request([1], sampling=Sampling(logit_bias={97: 1})))
    with pytest.raises(ValueError, match="logprobs must be from 0 to 128"):
        Request([1], logprobs=-1)
    with pytest.raises(ValueError, match="no adapter named 'x'"):
        Engine(model).add(Request([1], adapter="x"))
    with pytest.raises(ValueError, match="cannot hold one short request"):
        Engine(model, max_memory=100)
    with pytest.raises(ValueError, match="speculate must be"):
        Engine(model, speculate=True)
    banned = Request([1], sampling=Sampling(logit_bias=dict.fromkeys(range(97), -math.inf)))
    assert "No token can come next" in str(finish(Engine(model), banned)[0].error)


@pytest.mark.parametrize(("kind", "drafts"), [("full", False), ("hybrid", False), ("full", True)])
def test_requests_under_a_memory_limit_get_the_replies_that_they_get_without(kind, drafts):
    model, limit = toys.make(kind), 70_000 * (1 + (drafts or kind == "hybrid"))
    model.set_dtype(mx.bfloat16)

    def requests():
        options = {"max_tokens": 130, "sampling": Sampling(temp=1.0)}
        return [Request(text(60, seed), seed=seed, **options) for seed in range(5)]

    engine = Engine(model, max_rows=32, max_memory=limit, draft_model=model if drafts else None)
    limited = [engine.add(request) for request in requests()]
    while engine.busy:
        engine.step()
        assert engine.nbytes <= limit
    assert [r.tokens for r in limited] == [r.tokens for r in finish(Engine(model), *requests())]
    counters = engine.counters
    assert (counters.prompt_tokens, counters.generated_tokens) == (300, 650)
    assert counters.preemptions > 0

    longest = engine.context_length
    with pytest.raises(ValueError, match=f"has {longest} tokens, but the memory limit holds"):
        engine.add(Request(text(longest)))
    [full] = finish(engine, Request(text(longest - 3)))
    assert (len(full.tokens), full.finish_reason) == (3, "length")


def random_adapter(model, targets, rank, seed):
    mx.random.seed(seed)
    updates = {}
    for name, weight in model_tensors(model).items():
        if (path := name.removesuffix(".weight")).endswith(targets):
            inputs, outputs = weight.shape if "embed" in path else weight.shape[::-1]
            a, b = mx.random.normal((inputs, rank)), mx.random.normal((rank, outputs))
            updates[path] = LowRank(a, b, 0.02)
    return Adapter(Path(f"adapter{seed}"), updates)


@pytest.mark.parametrize("quantize", [None, "q4"])
def test_adapters_share_steps_but_no_prefix_and_give_the_bits_of_their_own_models(
    quantize, tmp_path
):
    folder = tiny.write_model(tmp_path, hidden_size=192, intermediate_size=128, head_dim=32)

    def load():
        return lazulite.load(folder, dtype="bfloat16", quantize=quantize)[0]

    model, prompt = load(), text(40)
    adapters = {
        "a": random_adapter(model, ("q_proj", "v_proj", "lm_head"), 4, 1),
        "b": random_adapter(model, ("v_proj", "down_proj", "embed_tokens"), 8, 2),
    }
    engine = Engine(model, adapters=adapters, step_tokens=64)
    requests = [recorded(prompt, 12, adapter=name) for name in ("a", None, "b", "a")]
    finish(engine, *requests)
    assert [request.cached_tokens for request in requests] == [0, 0, 0, 39]
    assert engine.counters.steps < 16
    assert not lora_updates(model)
    for request in requests:
        alone = load()
        if request.adapter:
            apply_adapter(alone, adapters[request.adapter])
        [twin] = finish(Engine(alone), recorded(prompt, 12))
        np.testing.assert_array_equal(request.logits, twin.logits)
    assert len({request.logits[0].tobytes() for request in requests}) == 3
    assert finish(engine, recorded(prompt, 1, adapter="b"))[0].logits[0].tobytes() == (
        requests[2].logits[0].tobytes()
    )


def test_an_adapter_fits_a_gguf_file_whose_rows_stay_in_its_order(tmp_path):
    folder = tiny.write_model(tmp_path / "model", hidden_size=192, intermediate_size=128)
    file = tmp_path / "model.gguf"
    convert(folder, file, quantize="q8")
    (model, _), (alone, _) = lazulite.load(file), lazulite.load(file)
    adapter = random_adapter(model, ("q_proj", "k_proj"), 4, 0)
    apply_adapter(alone, adapter)
    [shared] = finish(Engine(model, adapters={"a": adapter}), recorded(text(20), 1, adapter="a"))
    [twin], [plain] = (finish(Engine(each), recorded(text(20), 1)) for each in (alone, model))
    np.testing.assert_allclose(shared.logits, twin.logits, atol=0.02)
    assert np.abs(shared.logits[0] - plain.logits[0]).max() > 0.5
