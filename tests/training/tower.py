"""A user's architecture for --model-code: it has experts, and none of the usual paths."""

from types import SimpleNamespace

import lazulite.core as mx
from lazulite import nn
from lazulite.models import LanguageModel, RecurrentState
from lazulite.models.layers.experts import Experts, Router, top_experts
from lazulite.models.spelling import Renamed


class Floor(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.ask, self.tell = nn.Linear(width, width), nn.Linear(width, width, bias=False)
        self.taps = mx.random.normal((2, width)) / 2  # A matrix that no layer multiplies by.
        self.valve = nn.Linear(width, 1)
        self.usher = Router(width, 4)
        self.rooms = Experts(4, width, 64)

    def make_cache(self):
        return RecurrentState((1, self.taps.shape[1]))

    def mix(self, last, x):
        before = mx.concatenate([last, x[:, :-1]], axis=1)
        return x * self.taps[0] + before * self.taps[1], x[:, -1:]

    def __call__(self, x, cache):
        x = x + self.tell(cache.scan(self.mix, self.ask(x))) * mx.sigmoid(self.valve(x))
        chosen, scores = top_experts(self.usher(x), 2)
        return x + 4 * self.rooms(x, chosen, mx.softmax(scores, axis=-1))


class Tower(LanguageModel):
    model_types = ("tower",)
    context_length = 256

    def __init__(self, settings):
        super().__init__()
        self.config = SimpleNamespace(vocab_size=settings.integer("vocab_size"))
        width = settings.integer("width")
        self.words = nn.Embedding(self.config.vocab_size, width)
        self.floors = [Floor(width) for _ in range(2)]
        self.speaker = nn.Linear(width, self.config.vocab_size, bias=False)

    def embed(self, tokens):
        return 8 * self.words(tokens)

    @property
    def blocks(self):
        return self.floors

    def head(self, x):
        return self.speaker(x) / 2

    def other_spellings(self):
        return [Renamed("query", "ask")]
