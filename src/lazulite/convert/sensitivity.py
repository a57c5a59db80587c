"""Choosing each matrix's scheme by what its errors do to the model's output, within a size.

A small change `e` of the weights causes a KL divergence of about `(F * e**2).sum() / 2`,
where `F` is the Fisher information. One backward pass measures that, a block at a time.
"""

import heapq
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import lazulite.core as mx
from lazulite import nn
from lazulite.convert.grids import AnyScheme, quantize_matrix
from lazulite.convert.streaming import StreamedModel
from lazulite.models import LanguageModel
from lazulite.utils import tree_flatten

TOKENS = 2048
_SAMPLED_ROWS = 64


class Sensitivity(NamedTuple):
    """Some `rows` of a matrix, and for each column the Fisher information of all its rows."""

    rows: mx.array
    information: mx.array

    def damage(self, scheme: AnyScheme, dtype: mx.Dtype, *, is_informed: bool) -> float:
        """In proportion to the divergence that the matrix would cause under `scheme`."""
        importance = self.information if is_informed else None
        errors = quantize_matrix(self.rows, scheme, importance, dtype).dense() - self.rows
        return float(mx.square(errors).mean(0) @ self.information)


class Option(NamedTuple):
    """A scheme for a matrix, with the bits of all its weights."""

    scheme: AnyScheme
    bits: float
    damage: float


def sample_text() -> str:
    """Prose and code for when the user gives none: the reference that comes with Python."""
    from pydoc_data.topics import topics

    return "\n".join(topics.values())[:400_000]


def measure(
    streamed: StreamedModel, tokens: Sequence[int], names: Collection[str]
) -> dict[str, Sensitivity]:
    """The sensitivities of the matrices with these `names`."""
    windows = streamed.windows(tokens, TOKENS)
    with streamed.ends() as model:
        states = [model.embed(windows)]
        mx.eval(states)
    for index in range(len(streamed.paths.blocks)):
        with streamed.block(index) as block:
            states.append(block(states[-1], block.make_cache()))
            mx.eval(states[-1])

    found: dict[str, Sensitivity] = {}

    def pull_back(module: nn.Module, prefix: str, loss: Callable[[Any], mx.array], x: Any) -> Any:
        """The gradient for `x`. Those for the module's matrices go into `found`."""
        weights = {
            name: w
            for name, w in tree_flatten(module.parameters())
            if prefix + name in names and (prefix or not name.startswith(inside))
        }

        def with_weights(x: Any, weights: dict[str, mx.array]) -> mx.array:
            module.load_weights(list(weights.items()), strict=False)
            return loss(x)

        gradient, of_weights = mx.grad(with_weights, argnums=(0, 1))(x, weights)
        module.load_weights(list(weights.items()), strict=False)
        for name, w in weights.items():
            information = mx.square(of_weights.pop(name).astype(mx.float32)).flatten(0, -2).sum(0)
            if earlier := found.get(prefix + name):
                information += earlier.information
            found[prefix + name] = Sensitivity(_some_rows(w), information)
        mx.eval(gradient, found)
        return gradient

    inside = tuple(f"{path}." for path in streamed.paths.blocks)
    with streamed.ends() as model:
        # Logits take much memory, so each window goes by itself.
        gradient = mx.concatenate(
            [
                pull_back(model, "", partial(_surprise, model, seed), window[None])
                for seed, window in enumerate(states.pop())
            ]
        )
    for index, path in reversed(list(enumerate(streamed.paths.blocks))):
        with streamed.block(index) as block:
            gradient = pull_back(block, f"{path}.", partial(_along, gradient, block), states.pop())
    with streamed.ends() as model:
        pull_back(model, "", lambda _: _dot(gradient, model.embed(windows)), mx.array(0.0))
    if not all(mx.isfinite(each.information).all() for each in found.values()):
        raise ValueError(
            "The model's gradients are not finite. If it computes in float16, try bfloat16."
        )
    return found


def _surprise(model: LanguageModel, seed: int, x: mx.array) -> mx.array:
    """A loss whose gradient has the Fisher information as its mean square."""
    key = mx.random.key(seed)
    if not model.generates:
        return (x * mx.random.normal(x.shape, key=key)).sum()
    logits = model.head(x).astype(mx.float32)
    drawn = mx.random.categorical(mx.stop_gradient(logits), key=key)
    return nn.losses.cross_entropy(logits, drawn, reduction="sum")


def _along(gradient: Any, block: nn.Module, x: Any) -> mx.array:
    return _dot(gradient, block(x, block.make_cache()))


def _dot(a: Any, b: Any) -> mx.array:
    pairs = zip(tree_flatten(a), tree_flatten(b), strict=True)
    return mx.stack([(x * y).sum().astype(mx.float32) for (_, x), (_, y) in pairs]).sum()


def _some_rows(w: mx.array) -> mx.array:
    rows = w.flatten(0, -2)
    count = min(len(rows), _SAMPLED_ROWS)
    # An odd stride keeps them from all being the same feature of their heads.
    return rows[mx.arange(count) * (len(rows) // count | 1) % len(rows)].astype(mx.float32)


def allocate(options: Mapping[str, Sequence[Option]], bits: float) -> dict[str, AnyScheme]:
    """Start from the smallest options, and take the steps that gain most a bit while they fit."""
    chosen = {name: min(own, key=lambda o: (o.bits, o.damage)) for name, own in options.items()}
    spare = bits - sum(option.bits for option in chosen.values())
    steps: list[tuple[float, str, int]] = []

    def offer(name: str) -> None:
        now = chosen[name]
        rates = [
            ((option.damage - now.damage) / (option.bits - now.bits or 1), name, index)
            for index, option in enumerate(options[name])
            if option.damage < now.damage and 0 <= option.bits - now.bits <= spare
        ]
        if rates:
            heapq.heappush(steps, min(rates))

    for name in options:
        offer(name)
    while steps:
        _, name, index = heapq.heappop(steps)
        if (extra := options[name][index].bits - chosen[name].bits) <= spare:
            chosen[name], spare = options[name][index], spare - extra
        offer(name)
    return {name: option.scheme for name, option in chosen.items()}
