"""The table of rules: how each primitive is differentiated and vectorised.

A rule gets the recorded node and builds new graph from it. `None` stands for a zero tangent or
cotangent, so that nothing is built for it. Cotangents of complex values are conjugated: the vjp is
the adjoint of the jvp.
"""

import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias

from lazulite._native import Node, array

Tangents: TypeAlias = Sequence[array | None]

Sparse: TypeAlias = Callable[[array | None], array]
"""A cotangent that touches few elements, as a function that adds it to the sum so far."""

Cotangents: TypeAlias = Sequence[array | Sparse | None]


class Detour(NamedTuple):
    """A vjp rule's answer that says: differentiate these equal outputs in place of the node's."""

    outputs: list[array]
    sources: list[array]


VjpRule: TypeAlias = Callable[[Node, list[Any], list[bool]], Cotangents | Detour]
"""From the outputs' cotangents and which inputs need one, to a cotangent for each input.

A node with one output always gets an array; one with several may get `None` for some.
"""

JvpRule: TypeAlias = Callable[[Node, list[Any]], Tangents]
"""From the inputs' tangents, of which at least one is an array, to the outputs' tangents."""

VmapRule: TypeAlias = Callable[[Node, list[array], list[bool]], Sequence[array]]
"""From the inputs and which of them have a batch as their first axis, to the outputs.

An output that depends on the batch has it as its first axis.
"""


class Rules(NamedTuple):
    vjp: VjpRule | None
    jvp: JvpRule | None
    vmap: VmapRule


CustomVjp: TypeAlias = Callable[[list[array], Tangents, list[array], list[bool]], Tangents]
CustomJvp: TypeAlias = Callable[[list[array], Tangents], Tangents]


class Overrides(NamedTuple):
    """The rules of a custom node, which see its arguments and not the body."""

    vjp: CustomVjp | None = None  # (arguments, cotangents, outputs, needed)
    jvp: CustomJvp | None = None  # (arguments, tangents)
    vmap: Callable[[list[array], list[bool]], list[array]] | None = None  # (arguments, batched)
    recompute: bool = False


TRANSPARENT = Overrides()
RECOMPUTED = Overrides(recompute=True)


class _Table(dict[str, Rules]):
    def __missing__(self, op: str) -> Rules:
        # The built-in rules register themselves on first use. Generating text needs none.
        importlib.import_module("lazulite.core.transforms.rules")
        if op in self:
            return self[op]

        # The error waits until a rule is called, since many nodes never meet a derivative.
        def refuse(*args: object) -> NoReturn:
            raise ValueError(
                f"[{op}] This op has no rules for transforms. Give it some with `custom_function`."
            )

        return Rules(refuse, refuse, refuse)


RULES = _Table()


def register(op: str, *, vjp: VjpRule, jvp: JvpRule, vmap: VmapRule) -> None:
    """Give the primitive named `op` its rules."""
    RULES[op] = Rules(vjp, jvp, vmap)


def register_flat(op: str, *, vmap: VmapRule) -> None:
    """Register a primitive whose derivative is zero, as with integer or boolean results."""
    RULES[op] = Rules(None, None, vmap)
