import itertools
import random

import numpy as np
import pytest
from engine import toys
from engine.toys import finish, recorded, text, whole_logits

import lazulite.core as mx
from lazulite.engine import Engine, Request, Sampling
from lazulite.engine.lookup import Lookup
from lazulite.engine.pace import Pace

KINDS = [kind for kind in toys.MODELS if kind != "cross"]


class Dictation:
    """A mask that leaves one choice, and tells no one in advance."""

    is_finished = False

    def __init__(self, tokens):
        self.tokens = list(tokens)

    def allowed(self, size):
        return mx.arange(size) == self.tokens[0]

    def accept(self, token):
        del self.tokens[0]

    def forced(self):
        return []

    def count_allowed(self, tokens):
        return len(tokens)


def editing(seed, length=70):
    """A request whose reply is its prompt, with a few changes."""
    prompt, chance = text(length, seed), random.Random(seed)
    reply = [
        chance.randrange(toys.VOCABULARY) if at % 23 == 22 else t for at, t in enumerate(prompt)
    ]
    return recorded(prompt, length, mask=Dictation(reply))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rows", [1, 3])
def test_right_and_wrong_guesses_leave_the_logits_of_the_whole_text(kind, rows):
    model = toys.make(kind)
    engine, requests = Engine(model), [editing(seed, 70 + 9 * seed) for seed in range(rows)]
    finish(engine, *requests)
    [later] = finish(engine, recorded(requests[0].prompt + requests[0].tokens + [5]))
    for request in (*requests, later):
        np.testing.assert_allclose(request.logits, whole_logits(model, request), atol=2e-4)
    assert all(request.accepted_tokens > 25 for request in requests)
    assert engine.counters.accepted_tokens < engine.counters.guessed_tokens
    assert later.cached_tokens > 120


@pytest.mark.parametrize("kind", ["full", "ring", "hybrid"])
@pytest.mark.parametrize("draft", [None, "the same", "recurrent"])
def test_a_seed_gives_the_same_reply_with_and_without_guesses(kind, draft):
    model = toys.make(kind)
    model.set_dtype(mx.bfloat16)
    few = dict.fromkeys(range(2), 30.0)
    ways = [
        Sampling(),
        Sampling(temp=0.3, top_p=0.9, logit_bias=few),
        Sampling(1.1, temp=0.2, top_k=4, frequency_penalty=0.01, logit_bias=few),
    ]

    def replies(**options):
        requests = [
            Request(text(40, seed), max_tokens=60, sampling=way, seed=seed, logprobs=2)
            for seed, way in enumerate(ways)
        ]
        finish(engine := Engine(model, max_rows=2, **options), *requests)
        return [(request.tokens, request.logprobs) for request in requests], engine.counters

    draft_model = model if draft == "the same" else draft and toys.make(draft)
    plain, guessed = replies(speculate="off"), replies(draft_model=draft_model)
    assert plain[0] == guessed[0]
    assert plain[1].guessed_tokens == 0
    assert guessed[1].guessed_tokens > 0 or not draft


@pytest.mark.parametrize("kind", ["full", "ring", "hybrid", "outsider"])
def test_a_draft_that_is_the_model_is_never_wrong(kind, monkeypatch):
    monkeypatch.setattr(Pace, "of_drafting", lambda *_: 0)
    monkeypatch.setattr(Lookup, "guesses", lambda _: iter(()))
    model = toys.make(kind)
    engine = Engine(model, draft_model=model, step_tokens=32)
    finish(engine, Request(text(90), max_tokens=80), Request(text(3), max_tokens=50))
    assert engine.counters.accepted_tokens == engine.counters.guessed_tokens > 80


def test_guessing_backs_off_where_it_is_wrong():
    model = toys.make("full")
    engine = Engine(model, draft_model=toys.make("ring"))
    finish(engine, Request(text(300), max_tokens=300, mask=Dictation(text(300, 1))))
    assert engine.counters.guessed_tokens < 25


def test_guessing_backs_off_where_the_clock_says_that_it_is_slow():
    model = toys.make("full")
    model.set_dtype(mx.bfloat16)
    pace = Pace(model, None)
    usual = pace.of_step(1, 8)
    for tokens in (1, 8, 8, 8):
        pace.record_step(1, tokens, 0.01 * tokens)
    assert (usual < 3, pace.of_step(1, 8)) == (True, pytest.approx(8))
    for _ in range(400):
        pace.record_step(1, 1, 0.01)
    assert pace.of_step(1, 8) == usual


def test_a_stop_token_among_the_guesses_ends_the_reply_there():
    prompt = list(range(40))
    request = Request(prompt, mask=Dictation(prompt), stop_tokens=[33])
    finish(Engine(toys.make("hybrid")), request)
    assert (request.tokens, request.finish_reason) == (prompt[:34], "stop")
    assert request.accepted_tokens > 0


def test_verification_is_compiled(monkeypatch):
    engine, calls, original = Engine(toys.make("full")), [], toys.Attending.__call__
    for _ in range(3):
        finish(engine, editing(0), editing(1))
    monkeypatch.setattr(toys.Attending, "__call__", lambda *a: calls.append(1) or original(*a))
    assert finish(engine, editing(0), editing(1))[0].accepted_tokens > 25
    assert calls == []


def test_a_lookup_repeats_a_period_and_resumes_after_an_edit():
    def guessed(prompt, reply, count):
        lookup = Lookup(prompt)
        lookup.follow(prompt + reply)
        return [token for token, _ in itertools.islice(lookup.guesses(), count)]

    assert guessed([9, 1, 2, 3], [1, 2], 5) == [3, 1, 2, 3, 1]
    assert guessed([1, 2], [3], 5) == []
    # Token 12 came last before 77, but the reply was copying the first part.
    source = [*range(20), *range(100, 200), 12, 77]
    assert guessed(source, [*range(11), 50, 12], 2) == [13, 14]
