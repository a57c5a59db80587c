"""An architecture of your own, in one file. Every command runs it through `--model-code`.

    python examples/own_model.py untrained
    CODE="--model-code examples/own_model.py"
    lazulite train lm --model untrained $CODE --data plays.txt --learning-rate 3e-3 --out plays
    lazulite generate --model plays $CODE --prompt "ROMEO:"

Each block of "Tide" has a gated recurrence, which sums up the whole past, and attention over a
short window, which sees the last few tokens exactly. So its memory does not grow with the text.
"""

import json
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

import lazulite.core as mx
from lazulite import nn
from lazulite.models import LanguageModel, RecurrentState, RingCache, Settings
from lazulite.models.layers import join_heads, split_heads


@dataclass(frozen=True)
class TideConfig:
    vocab_size: int
    width: int
    depth: int
    head_dim: int
    window: int
    context: int


class Recurrence(nn.Module):
    """A running average of each channel. The token says how much of it to replace."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.rate = nn.Linear(width, width)
        self.value = nn.Linear(width, width)

    def __call__(self, x: mx.array, cache: RecurrentState) -> mx.array:
        return cache.scan(self.step, mx.sigmoid(self.rate(x)), self.value(x)).astype(x.dtype)

    @staticmethod
    def step(state: mx.array, rates: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        # The state is (batch, width), and the rest (batch, length, width).
        outputs = []
        for rate, value in zip(mx.unstack(rates, axis=1), mx.unstack(values, axis=1), strict=True):
            state = state + rate * (value - state)
            outputs.append(state)
        return mx.stack(outputs, axis=1), state


class LocalAttention(nn.Module):
    """Attention over what the cache keeps. It needs no positions: the recurrence gives order."""

    def __init__(self, width: int, head_dim: int) -> None:
        super().__init__()
        self.head_dim = head_dim
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.merge = nn.Linear(width, width, bias=False)

    def __call__(self, x: mx.array, cache: RingCache) -> mx.array:
        heads = split_heads(self.qkv(x), self.head_dim)  # (batch, 3 * heads, length, head_dim)
        queries, keys, values = mx.split(heads, 3, axis=1)
        attended = cache.attend(queries, keys, values, scale=self.head_dim**-0.5)
        return self.merge(join_heads(attended))


class Block(nn.Module):
    def __init__(self, config: TideConfig) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.norms = [nn.LayerNorm(width) for _ in range(3)]
        self.recurrence = Recurrence(width)
        self.attention = LocalAttention(width, config.head_dim)
        self.expand = nn.Linear(width, 4 * width)
        self.contract = nn.Linear(4 * width, width)

    def make_cache(self) -> tuple[RecurrentState, RingCache]:
        return RecurrentState((self.config.width,)), RingCache(self.config.window)

    def __call__(self, x: mx.array, cache: tuple[RecurrentState, RingCache]) -> mx.array:
        x = x + self.recurrence(self.norms[0](x), cache[0])
        x = x + self.attention(self.norms[1](x), cache[1])
        return x + self.contract(nn.gelu(self.expand(self.norms[2](x))))


class Tide(LanguageModel):
    model_types = ("tide",)  # The model_type in config.json that means this class.

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.config = config = TideConfig(
            vocab_size=settings.integer("vocab_size"),
            width=settings.integer("width", 128),
            depth=settings.integer("depth", 2),
            head_dim=settings.integer("head_dim", 32),
            window=settings.integer("window", 16),
            context=settings.integer("context", 4096),
        )
        if config.width % config.head_dim:
            raise settings.error("head_dim", f"it must divide the width, {config.width}")
        self.context_length = config.context
        self.embed = nn.Embedding(config.vocab_size, config.width)
        self.blocks = [Block(config) for _ in range(config.depth)]
        self.final_norm = nn.LayerNorm(config.width)
        self.unembed = nn.Linear(config.width, config.vocab_size, bias=False)

    def head(self, x: mx.array) -> mx.array:
        # Logits in a half type would have many ties.
        return self.unembed(self.final_norm(x).astype(mx.float32))


def write_untrained(folder: Path) -> None:
    """A model folder with random weights, and a tokenizer that has a token for each byte."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    names = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({name: token for token, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    model = Tide(Settings("the example", {"vocab_size": len(names)}))

    folder.mkdir()
    config = {"model_type": "tide", **asdict(model.config)}
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>"}))
    tokenizer.save(str(folder / "tokenizer.json"))
    model.save_weights(str(folder / "model.safetensors"))


if __name__ == "__main__":
    write_untrained(Path(sys.argv[1]))
