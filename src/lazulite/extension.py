"""The Python side of a package that adds a primitive: its rules, and where to build against.

`python -m lazulite.extension` prints `cmake_dir()`.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from lazulite import _native
from lazulite._native import Node, array
from lazulite.core.kit.op import op
from lazulite.core.transforms import registry
from lazulite.core.transforms.building import batch_size, or_zeros, unbroadcast
from lazulite.core.transforms.rules.patterns import broadcasting, stacked

__all__ = ["Node", "broadcasting", "cmake_dir", "op", "register_rules", "stacked", "unbroadcast"]

_Results = Sequence[array | None]
_Rule = Callable[..., Any]


def cmake_dir() -> Path:
    """The folder of Lazulite's CMake package, for `find_package(lazulite)`."""
    # An editable install keeps what was built apart from the Python sources.
    return Path(_native.__file__).parent / "cmake"


def register_rules(
    name: str,
    *,
    vjp: Callable[[Node, list[array], list[bool]], _Results] | None = None,
    jvp: Callable[[Node, list[array]], _Results] | None = None,
    vmap: Callable[[Node, list[array], list[bool]], Sequence[array]] | None = None,
) -> None:
    """Teach the transforms a primitive that was defined in C++ under `name`.

    Each rule gets the recorded node, with its `inputs`, `outputs` and `attributes`, and returns a
    list. `node.with_inputs(arrays)` applies the same primitive to other arrays.

    - `vjp(node, cotangents, needed)` gets a cotangent for each output, and whether each input needs
      one. It returns one for each input, with that input's shape and dtype, or None for zero.
    - `jvp(node, tangents)` gets a tangent for each input, and returns one for each output, or None.
    - `vmap(node, inputs, batched)` gets the inputs, and whether each has a batch as its first axis.
      It returns the outputs, which all have it. `broadcasting` and `stacked` are such rules.

    A transform whose rule is left out raises a ValueError when it meets the primitive.
    """
    if name in registry.RULES:
        raise ValueError(f"[register_rules] The primitive {name!r} already has its rules.")
    if name not in dict(_native.primitives()):
        raise ValueError(
            f"[register_rules] There is no primitive {name!r}. "
            "Import the native module that defines it first."
        )
    registry.register(
        name,
        vjp=_checked_vjp(vjp) if vjp else _missing("vjp"),
        jvp=_checked_jvp(jvp) if jvp else _missing("jvp"),
        vmap=_checked_vmap(vmap) if vmap else _missing("vmap"),
    )


def _missing(kind: str) -> _Rule:
    def refuse(node: Node, *_: object) -> NoReturn:
        raise ValueError(f"[{node.op}] This primitive has no {kind} rule.")

    return refuse


def _checked_vjp(rule: _Rule) -> _Rule:
    def vjp(node: Node, cotangents: list[Any], needed: list[bool]) -> _Results:
        results = rule(node, list(map(or_zeros, cotangents, node.outputs)), needed)
        _check_count(node, "vjp", results, len(needed))
        wanted = [result if need else None for result, need in zip(results, needed, strict=True)]
        return _check_types(node, "vjp", wanted, node.inputs)

    return vjp


def _checked_jvp(rule: _Rule) -> _Rule:
    def jvp(node: Node, tangents: list[Any]) -> _Results:
        results = rule(node, list(map(or_zeros, tangents, node.inputs)))
        _check_count(node, "jvp", results, len(node.outputs))
        return _check_types(node, "jvp", results, node.outputs)

    return jvp


def _checked_vmap(rule: _Rule) -> _Rule:
    def vmap(node: Node, inputs: list[array], batched: list[bool]) -> _Results:
        size = batch_size(inputs, batched)
        results = rule(node, inputs, batched)
        _check_count(node, "vmap", results, len(node.outputs))
        return _check_types(node, "vmap", results, node.outputs, batch=(size,))

    return vmap


def _check_count(node: Node, kind: str, results: object, count: int) -> None:
    if not isinstance(results, list | tuple) or len(results) != count:
        given = len(results) if isinstance(results, list | tuple) else type(results).__name__
        raise ValueError(f"[{node.op}] The {kind} rule must return a list of {count}, not {given}.")


def _check_types(
    node: Node, kind: str, results: _Results, likes: list[array], batch: tuple[int, ...] = ()
) -> _Results:
    """A result of the wrong shape could broadcast, and go on as a wrong answer."""
    for place, (result, like) in enumerate(zip(results, likes, strict=True)):
        if result is None and not batch:
            continue
        expected = f"{like.dtype} {(*batch, *like.shape)}"
        given = f"{result.dtype} {result.shape}" if isinstance(result, array) else repr(result)
        if given != expected:
            raise ValueError(
                f"[{node.op}] Result {place} of the {kind} rule must be {expected}, not {given}."
            )
    return results


if __name__ == "__main__":
    print(cmake_dir())
