"""Rules that serve primitives of several families."""

from typing import Any

from lazulite._native import Node, array
from lazulite.core.transforms.building import align, all_batched, or_zeros, total
from lazulite.core.transforms.registry import JvpRule, Tangents


def linear(count: int | None = 1) -> JvpRule:
    """The jvp of an op that is linear in its first `count` inputs together, or in all for None."""

    def jvp(node: Node, tangents: list[Any]) -> Tangents:
        inputs, seeds = node.inputs, tangents[:count]
        if all(seed is None for seed in seeds):
            return [None]
        inputs[:count] = map(or_zeros, seeds, inputs[:count])
        return node.with_inputs(inputs)

    return jvp


def bilinear(node: Node, tangents: list[Any]) -> Tangents:
    """The product rule for the first two inputs. Any others are indices."""
    (a, b, *rest), (da, db, *_) = node.inputs, tangents
    pairs = (pair for pair in ((da, b), (a, db)) if all(x is not None for x in pair))
    return [total(node.with_inputs([*pair, *rest])[0] for pair in pairs)]


def broadcasting(node: Node, inputs: list[array], batched: list[bool]) -> list[array]:
    """The vmap of an op whose inputs' leading axes broadcast against each other."""
    rank = node.outputs[0].ndim
    return node.with_inputs([align(a, has, rank) for a, has in zip(inputs, batched, strict=True)])


def stacked(node: Node, inputs: list[array], batched: list[bool]) -> list[array]:
    """The vmap of an op that accepts leading axes, if all its inputs have the same."""
    return node.with_inputs(all_batched(inputs, batched))
