"""Trains a small LLaMA on bytes, then generates with a KV cache.

    python examples/llama.py [FILE [STEPS]]

Without a file, it learns to count.
"""

import sys
from functools import partial
from pathlib import Path

import lazulite.core as mx
from lazulite import nn, optimizers

Cache = dict[str, mx.array]

CONTEXT = 32
COUNTING = b"one two three four five six seven eight nine ten " * 10


class Attention(nn.Module):
    def __init__(self, dims: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(dims, 3 * dims, bias=False)
        self.out = nn.Linear(dims, dims, bias=False)
        self.rope = nn.RoPE(dims // heads)

    def __call__(self, x: mx.array, cache: Cache) -> mx.array:
        batch, length, _ = x.shape
        qkv = self.qkv(x).reshape(batch, length, 3, self.heads, -1)
        q, k, v = qkv.transpose(2, 0, 3, 1, 4)  # each (batch, heads, length, head_dims)
        offset = cache["k"].shape[2] if cache else 0
        q, k = self.rope(q, offset), self.rope(k, offset)
        if cache:
            k, v = mx.concatenate([cache["k"], k], 2), mx.concatenate([cache["v"], v], 2)
        cache["k"], cache["v"] = k, v
        y = mx.fast.scaled_dot_product_attention(
            q, k, v, scale=q.shape[-1] ** -0.5, mask="causal", window_size=CONTEXT
        )
        return self.out(y.swapaxes(1, 2).reshape(x.shape))


class Block(nn.Module):
    def __init__(self, dims: int, heads: int) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(dims)
        self.attention = Attention(dims, heads)
        self.mlp_norm = nn.RMSNorm(dims)
        self.gate = nn.Linear(dims, 3 * dims, bias=False)
        self.up = nn.Linear(dims, 3 * dims, bias=False)
        self.down = nn.Linear(3 * dims, dims, bias=False)

    def __call__(self, x: mx.array, cache: Cache) -> mx.array:
        x = x + self.attention(self.attention_norm(x), cache)
        y = self.mlp_norm(x)
        return x + self.down(nn.silu(self.gate(y)) * self.up(y))


class Llama(nn.Module):
    def __init__(self, layers: int = 2, dims: int = 64, heads: int = 4) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, dims)
        self.blocks = [Block(dims, heads) for _ in range(layers)]
        self.norm = nn.RMSNorm(dims)

    def __call__(self, tokens: mx.array, caches: list[Cache] | None = None) -> mx.array:
        x = self.embedding(tokens)  # (batch, length, dims)
        for index, block in enumerate(self.blocks):
            x = block(x, caches[index] if caches else {})
        return self.embedding.as_linear(self.norm(x))  # (batch, length, 256)

    def generate(self, prompt: bytes, count: int, temperature: float = 0.5) -> bytes:
        caches: list[Cache] = [{} for _ in self.blocks]
        tokens, text = mx.array([list(prompt)]), bytearray(prompt)
        for _ in range(count):
            tokens = mx.random.categorical(self(tokens, caches)[:, -1:] / temperature)
            text.append(tokens.item())
        return bytes(text)


def train(model: Llama, text: bytes, steps: int, batch: int = 8) -> None:
    data = mx.array(memoryview(text))
    optimizer = optimizers.AdamW(optimizers.cosine_decay(5e-3, steps), bias_correction=True)

    def loss(windows: mx.array) -> mx.array:
        return nn.losses.cross_entropy(model(windows[:, :-1]), windows[:, 1:], reduction="mean")

    state = [model.state, optimizer.state]

    @partial(mx.compile, inputs=state, outputs=state)
    def step(windows: mx.array) -> mx.array:
        value, gradients = nn.value_and_grad(model, loss)(windows)
        optimizer.update(model, optimizers.clip_grad_norm(gradients, 1.0)[0])
        return value

    for number in range(1, steps + 1):
        starts = mx.random.randint(0, len(text) - CONTEXT, (batch, 1))
        value = step(data[starts + mx.arange(CONTEXT + 1)])
        mx.eval(state)
        if number % max(1, steps // 5) == 0:
            print(f"Step {number}: loss {value.item():.3f}")


def main(text: bytes = COUNTING, steps: int = 100) -> str:
    if len(text) <= CONTEXT:
        sys.exit(f"The text must be longer than {CONTEXT} bytes.")
    mx.random.seed(0)
    model = Llama()
    train(model, text, steps)
    sample = model.generate(text[:8], 200).decode(errors="replace")
    print(sample)
    return sample


if __name__ == "__main__":
    if len(sys.argv) > 1:
        main(Path(sys.argv[1]).read_bytes(), int(sys.argv[2]) if len(sys.argv) > 2 else 5000)
    else:
        main()
