import itertools

import numpy as np
import pytest

import lazulite.core as mx
from lazulite.engine.sampling import Sampler, Sampling, choose


def sampler_of(sampling, prompt, seed):
    sampler = Sampler(sampling, prompt, seed)

    def next_token(logits):
        [token] = choose([sampler], logits[None])
        if isinstance(token, ValueError):
            raise token
        sampler.accept(token)
        return token

    return next_token


def test_filters_keep_what_a_full_sort_keeps():
    weights = np.array([7, 12, 9, 10, 6, 15, 10, 8])
    logits = mx.log(mx.array(weights))
    for top_k, top_p, min_p in itertools.product([0, 5, 99], [1, 0, 0.4, 0.8], [0, 0.5, 1]):
        order = np.argsort(-weights, kind="stable")[: top_k or None]
        before = (np.cumsum(weights[order]) - weights[order]) / weights[order].sum()
        expected = {order[0], *order[(before < top_p) & (weights[order] >= min_p * 15)]}
        sampler = sampler_of(Sampling(temp=1.0, top_k=top_k, top_p=top_p, min_p=min_p), [0], seed=0)
        assert {sampler(logits) for _ in range(120)} == expected, (top_k, top_p, min_p)


def test_a_small_nucleus_in_a_large_flat_vocabulary():
    sampler = sampler_of(Sampling(temp=1.0, top_p=2.5 / 50_000), [0], seed=0)
    assert {sampler(mx.zeros(50_000)) for _ in range(20)} == {0, 1, 2}


def test_filters_and_the_penalty_agree_with_transformers(reference):
    torch, transformers = reference("torch"), reference("transformers")
    scores = np.random.default_rng(0).normal(-4, 2, 5000).astype(np.float32)
    prompt = np.argsort(-scores)[:600:3].tolist()
    steps = [
        transformers.RepetitionPenaltyLogitsProcessor(1.5),
        transformers.TemperatureLogitsWarper(0.7),
        transformers.TopKLogitsWarper(40),
        transformers.TopPLogitsWarper(0.6),
        transformers.MinPLogitsWarper(0.1),
    ]
    processed = transformers.LogitsProcessorList(steps)(
        torch.tensor([prompt]), torch.tensor(scores[None])
    )
    expected = processed.softmax(-1)[0].numpy()
    sampling = Sampling(repetition_penalty=1.5, temp=0.7, top_k=40, top_p=0.6, min_p=0.1)
    drawn = [sampler_of(sampling, prompt, seed)(mx.array(scores)) for seed in range(600)]
    assert set(drawn) == set(np.flatnonzero(expected))
    np.testing.assert_allclose(np.bincount(drawn, minlength=5000) / 600, expected, atol=0.06)


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        (Sampling(temp=1.0), [1, 4, 2, 3, 0]),
        (Sampling(temp=0.5), [1, 16, 4, 9, 0]),
        (Sampling(temp=1.0, top_p=0.8), [0, 4, 2, 3, 0]),
        (Sampling(temp=1.0, top_k=1, top_p=0.5), [0, 1, 0, 0, 0]),
        (Sampling(temp=1e-40), [0, 1, 0, 0, 0]),
        (Sampling(top_k=3), [0, 1, 0, 0, 0]),
    ],
)
def test_draws_follow_the_distribution(sampling, weights):
    sampler, logits = sampler_of(sampling, [0], seed=0), mx.log(mx.array([1.0, 4, 2, 3, 0]))
    shares = np.bincount([sampler(logits) for _ in range(4000)], minlength=5) / 4000
    np.testing.assert_allclose(shares, np.divide(weights, sum(weights)), atol=0.035)
    assert list(shares > 0) == [weight > 0 for weight in weights]


def test_the_penalty_lowers_the_prompt_and_the_output_once():
    for logits in ([4.0, 3.5, 3.0, 1.0], [-1.0, -1.2, -1.5, -9.0]):
        sampler = sampler_of(Sampling(repetition_penalty=2.0), [0, 0, 0], seed=None)
        assert [sampler(mx.array(logits)) for _ in range(4)] == [1, 2, 0, 0]


def test_logits_that_are_not_finite_are_an_error():
    for broken in (float("nan"), float("inf")):
        with pytest.raises(ValueError, match=f"logits hold {broken}"):
            sampler_of(Sampling(), [0], seed=0)(mx.array([0.0, broken, 1.0]))
