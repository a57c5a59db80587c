"""Training steps against PyTorch and JAX. Ours are those of the training loop, in float32.

Each side has a process of its own, and takes a first step before the clock starts.
"""

import statistics
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise

import numpy as np
from measuring import OURS, Result, Settings, Side, against_best, rate, separate_process, turns

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TOKENS = np.random.default_rng(0).integers(100, 32000, (4, 129), np.uint32)
_IMAGES = np.random.default_rng(0).random((256, 784), np.float32)
_LABELS = np.random.default_rng(0).integers(0, 10, 256, np.int32)
_MLP_STEPS = {32: 500, 512: 60}
_RANK, _TARGETS = 8, ["q_proj", "v_proj"]


def mlp(settings: Settings) -> Iterator[Result]:
    """Adam steps of 784-N-N-10 on a batch of 256"""
    sides = {OURS: _our_mlp, "PyTorch": _torch_mlp, "jitted JAX": _jax_mlp}
    for hidden, goal in ((32, 1.5), (512, 1.2)):
        rates, _ = _race(sides, hidden, settings.rounds)
        yield against_best(f"MLP step, hidden {hidden}", "steps/s", rates, goal)


def lora(settings: Settings) -> Iterator[Result]:
    """rank 8 on q and v of 135M, 4 x 128 tokens"""
    peer = "PyTorch with peft"
    rates, peaks = _race({OURS: _our_llama, peer: _torch_llama}, True, settings.rounds)
    result = against_best("LoRA, 135M", "tokens/s", rates, 1.4)
    yield _with_memory(result, peaks, 1000, "1,000 MB")


def fine_tune(settings: Settings) -> Iterator[Result]:
    """AdamW on all of 135M, 4 x 128 tokens"""
    rates, peaks = _race({OURS: _our_llama, "PyTorch": _torch_llama}, False, settings.rounds)
    result = against_best("Full fine-tune, 135M", "tokens/s", rates, 1.2)
    yield _with_memory(result, peaks, peaks["PyTorch"], "no more memory")


def _race(
    sides: Mapping[str, Callable[..., Side]], variant: object, rounds: int
) -> tuple[dict[str, float], dict[str, float]]:
    """Each side's median rate, and its peak memory."""
    with ExitStack() as stack:
        ready = {n: stack.enter_context(separate_process(s, variant)) for n, s in sides.items()}
        runs = turns(ready, rounds, pause=0.1)
    rates = {name: statistics.median(speed for speed, _ in run) for name, run in runs.items()}
    return rates, {name: run[-1][1] for name, run in runs.items()}


def _with_memory(result: Result, peaks: Mapping[str, float], limit: float, wording: str) -> Result:
    return replace(
        result,
        goal=f"{result.goal} in {wording}",
        met=result.met and peaks[OURS] <= limit,
        remark=f"{peaks[OURS]:,.0f} MB against {peaks[result.peer]:,.0f}",
    )


def _repeated(step: Callable[[], float], steps: int, work_a_step: int = 1) -> Side:
    """`step` returns its loss, which every side thus waits for, as a training loop does."""
    step()
    return lambda: rate(lambda: [step() for _ in range(steps)], steps * work_a_step)


def _our_step(model, loss, batch, optimizer: str, learning_rate: float) -> Callable[[], float]:
    from types import SimpleNamespace

    import lazulite.core as mx
    from lazulite.train.settings import RunSettings
    from lazulite.train.step import Stepper

    task = SimpleNamespace(model=model.train(), loss=loss, optimizer=None)
    chosen = RunSettings(optimizer=optimizer, learning_rate=learning_rate, schedule="constant")
    stepper = Stepper(task, chosen.resolved(len(batch[0])), mx.distributed.init())
    return lambda: stepper([batch])


def _our_mlp(hidden: int) -> Side:
    import lazulite.core as mx
    from lazulite.models.mlp import MLP

    model = MLP(784, [hidden, hidden], 10)

    def loss(images, labels):
        return mx.fast.cross_entropy(model(images), labels).sum(), mx.array(len(labels))

    batch = mx.array(_IMAGES), mx.array(_LABELS)
    return _repeated(_our_step(model, loss, batch, "adam", 1e-4), _MLP_STEPS[hidden])


def _our_llama(adapted: bool) -> Side:
    from functools import partial

    import lazulite
    from lazulite.models.lora import add_lora
    from lazulite.train.language.data import TARGET
    from lazulite.train.language.loss import collate, next_token_loss

    # As `train llama` does: frozen weights stay as they are stored.
    model, _ = lazulite.load(_MODEL, dtype=None if adapted else "float32")
    if adapted:
        add_lora(model, rank=_RANK, scale=2.0, targets=_TARGETS)
    batch = collate(list(_TOKENS | TARGET), context=128)
    step = _our_step(model, partial(next_token_loss, model), batch, "adamw", 1e-5)
    return _repeated(step, 1, batch[0].size)


def _torch_step(optimizer, loss) -> Callable[[], float]:
    def step() -> float:
        value = loss()
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
        return value.item()

    return step


def _torch_mlp(hidden: int) -> Side:
    import torch
    from torch.nn import Linear, ReLU, Sequential
    from torch.nn.functional import cross_entropy

    model = Sequential(
        Linear(784, hidden), ReLU(), Linear(hidden, hidden), ReLU(), Linear(hidden, 10)
    )
    images, labels = torch.tensor(_IMAGES), torch.tensor(_LABELS).long()
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, fused=True)
    step = _torch_step(optimizer, lambda: cross_entropy(model(images), labels))
    return _repeated(step, _MLP_STEPS[hidden])


def _torch_llama(adapted: bool) -> Side:
    import torch
    import transformers
    from torch.nn.functional import cross_entropy

    from lazulite.formats import read_checkpoint

    transformers.logging.disable_progress_bar()
    folder = read_checkpoint(_MODEL).path
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).train()
    if adapted:
        import peft

        config = peft.LoraConfig(r=_RANK, lora_alpha=2 * _RANK, target_modules=_TARGETS)
        model = peft.get_peft_model(model, config)
    tokens = torch.tensor(_TOKENS.astype(np.int64))
    inputs, targets = tokens[:, :-1], tokens[:, 1:].flatten()

    def loss():
        return cross_entropy(model(inputs, use_cache=False).logits.flatten(0, 1), targets)

    trained = [weight for weight in model.parameters() if weight.requires_grad]
    step = _torch_step(torch.optim.AdamW(trained, 1e-5, fused=True), loss)
    return _repeated(step, 1, inputs.numel())


def _jax_mlp(hidden: int) -> Side:
    import jax
    import jax.numpy as jnp
    from jax.tree import map as tree_map

    def loss(weights, x, labels):
        for matrix, bias in weights[:-1]:
            x = jax.nn.relu(x @ matrix + bias)
        scores = jax.nn.log_softmax(x @ weights[-1][0] + weights[-1][1])
        return -jnp.take_along_axis(scores, labels[:, None], 1).mean()

    def adam(state, images, labels):
        weights, means, squares, count = state
        value, gradients = jax.value_and_grad(loss)(weights, images, labels)
        means = tree_map(lambda m, g: 0.9 * m + 0.1 * g, means, gradients)
        squares = tree_map(lambda v, g: 0.999 * v + 0.001 * g * g, squares, gradients)
        size = 1e-4 * jnp.sqrt(1 - 0.999**count) / (1 - 0.9**count)
        weights = tree_map(lambda w, m, v: w - size * m / (v**0.5 + 1e-8), weights, means, squares)
        return value, (weights, means, squares, count + 1)

    weights = [
        (jax.random.normal(jax.random.key(n), (n, m)) / (3 * n) ** 0.5, jnp.zeros(m))
        for n, m in pairwise([784, hidden, hidden, 10])
    ]
    state = (weights, *[tree_map(jnp.zeros_like, weights) for _ in range(2)], jnp.ones(()))
    batch, update = (jnp.array(_IMAGES), jnp.array(_LABELS)), jax.jit(adam, donate_argnums=0)

    def step() -> float:
        nonlocal state
        value, state = update(state, *batch)
        return float(value)

    return _repeated(step, _MLP_STEPS[hidden])
