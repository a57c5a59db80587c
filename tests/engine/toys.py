"""Small models that keep each kind of state, and ways to run them."""

import random
from types import SimpleNamespace

import numpy as np

import lazulite.core as mx
from lazulite import nn
from lazulite.engine import Request
from lazulite.models import FixedCache, KVCache, LanguageModel, RecurrentState
from lazulite.models.layers.attention import Attention, join_heads, split_heads
from lazulite.models.layers.rope import Rope

DIMS, HEAD, VOCABULARY, WINDOW = 32, 8, 97, 24
ROPE = Rope((1.0, 0.1, 0.01, 0.001), 4096)


class Attending(nn.Module):
    def __init__(self, window=0):
        super().__init__()
        self.attention = Attention(DIMS, 4, 2, HEAD, ROPE, window=window)

    def make_cache(self):
        return self.attention.make_cache()

    def __call__(self, x, cache):
        return x + 3 * self.attention(mx.fast.rms_norm(x, None, 1e-6), cache)


class Remembering(nn.Module):
    """Adds a mix of the last three positions, and the running maximum."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(DIMS, DIMS)

    def make_cache(self):
        return RecurrentState((2, DIMS)), RecurrentState((DIMS,))

    def __call__(self, x, cache):
        def shifted(before, x):
            both = mx.concatenate([before, x], axis=1)
            return both[:, :-2] - 0.5 * both[:, 1:-1], both[:, -2:]

        def highest(before, x):
            running = mx.maximum(mx.cummax(x, axis=1), before[:, None])
            return running, running[:, -1]

        return x + self.mix(cache[0].scan(shifted, x) + 0.2 * cache[1].scan(highest, x))


class Crossing(nn.Module):
    def __init__(self):
        super().__init__()
        self.k_proj, self.v_proj = nn.Linear(DIMS, DIMS), nn.Linear(DIMS, DIMS)

    def make_cache(self):
        return FixedCache(
            lambda x: tuple(split_heads(f(x), HEAD) for f in (self.k_proj, self.v_proj))
        )

    def __call__(self, x, cache):
        return x + join_heads(cache.attend(split_heads(x, HEAD), scale=1.0))


class Stack(LanguageModel):
    def __init__(self, *blocks):
        super().__init__()
        self.config, self.context_length = SimpleNamespace(vocab_size=VOCABULARY), 4096
        self.embed = nn.Embedding(VOCABULARY, DIMS)
        self.blocks = list(blocks)
        self.head = nn.Linear(DIMS, VOCABULARY)


class Appending(nn.Module):
    """Reads its keys itself, and makes its own mask."""

    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(DIMS, 3 * DIMS)

    def make_cache(self):
        return KVCache()

    def __call__(self, x, cache):
        queries, keys, values = (split_heads(a, HEAD) for a in mx.split(self.qkv(x), 3, axis=-1))
        places = mx.array(cache.offset).reshape(-1, 1, 1, 1) + mx.arange(x.shape[1])[:, None]
        keys, values = cache.append(ROPE(keys, cache.offset), values)
        queries = ROPE(queries, cache.offset - x.shape[1])
        scores = mx.where(mx.arange(keys.shape[2]) <= places, queries @ keys.swapaxes(2, 3), -1e9)
        return x + 3 * join_heads(mx.softmax(scores, axis=-1) @ values)


class Outsider(nn.Module):
    """No `LanguageModel`: it has only what generation needs."""

    def __init__(self):
        super().__init__()
        self.config, self.context_length = SimpleNamespace(vocab_size=VOCABULARY), 4096
        self.table = nn.Embedding(VOCABULARY, DIMS)
        self.output = nn.Linear(DIMS, VOCABULARY)

    def make_cache(self):
        return [KVCache(), KVCache()]

    def __call__(self, tokens, cache):
        x = self.table(tokens)
        for layer in cache:
            heads = ROPE(split_heads(x, HEAD), layer.offset)
            keys, values = layer.append(heads, heads)
            attended = mx.fast.scaled_dot_product_attention(
                heads, 2 * keys, values, scale=1.0, mask="causal", length=layer.offset
            )
            x = x + 3 * join_heads(attended)
        return self.output(x)


MODELS = {
    "full": lambda: Stack(Attending(), Attending()),
    "ring": lambda: Stack(Attending(WINDOW), Attending(WINDOW)),
    "recurrent": lambda: Stack(Remembering(), Remembering()),
    "hybrid": lambda: Stack(Remembering(), Attending(WINDOW), Attending(), Remembering()),
    "cross": lambda: Stack(Attending(), Crossing(), Attending()),
    "appending": lambda: Stack(Appending(), Remembering(), Attending()),
    "outsider": Outsider,
}


def make(kind):
    mx.random.seed(0)
    model = MODELS[kind]().eval()
    mx.eval(model.parameters())
    return model


def text(length, seed=0):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


def recorded(prompt, max_tokens=6, **options):
    """A request that keeps the logits of each of its tokens."""
    request = Request(prompt, max_tokens=max_tokens, **options)
    request.logits, choose = [], request.sampler.choose

    def recording(logits):
        request.logits.append(np.array(logits.astype(mx.float32)))
        return choose(logits)

    request.sampler.choose = recording
    return request


def finish(engine, *requests):
    for request in requests:
        engine.add(request)
    while engine.busy:
        engine.step()
    return requests


def whole_logits(model, request):
    """From one call on the whole text, which no page or step has a part in."""
    cache = model.make_cache()
    for state in cache:
        if isinstance(state, FixedCache):
            state.fill(request.encoded[None])
    logits = model(mx.array([request.prompt + request.tokens[:-1]]), cache)
    return np.array(logits[0, len(request.prompt) - 1 :])
