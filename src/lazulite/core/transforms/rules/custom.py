"""Nodes that bring their own rules: "custom" and "host".

A custom node has the inputs [*results, *arguments]. It passes on `results`, which the body of a
function computed from `arguments`. Where it has no rule, a transform goes through that body.
"""

from collections.abc import Sequence
from typing import Any

from lazulite import _native as native
from lazulite._native import Node, array, value_id
from lazulite.core.transforms.building import (
    all_batched,
    batch_size,
    move_axis,
    or_zeros,
    unbroadcast,
)
from lazulite.core.transforms.registry import (
    TRANSPARENT,
    CustomJvp,
    CustomVjp,
    Detour,
    Overrides,
    Tangents,
    register,
)
from lazulite.core.transforms.walks import map_over_batch


def _parts(node: Node) -> tuple[Overrides, int]:
    given = node.attributes
    return given["rules"], given["count"]


def _recomputed(results: list[array], arguments: list[array]) -> Detour:
    """Build the body again. Nodes run in the order in which they were made, so the copy runs just
    before its cotangents, and the custom node keeps `compile` from merging it with the original."""
    fenced = native.custom(TRANSPARENT, arguments, [])
    copies = dict(zip(map(value_id, arguments), fenced, strict=True))
    for node in native.tape(results, arguments):
        inputs = list(map(copies.get, node.input_ids, node.inputs))
        with native.StreamContext(node.stream):
            copies.update(zip(node.output_ids, node.with_inputs(inputs), strict=True))
    return Detour([copies.get(value_id(result), result) for result in results], arguments)


def _custom_vjp(node: Node, cotangents: list[Any], needed: list[bool]) -> Tangents | Detour:
    (rules, count), inputs = _parts(node), node.inputs
    if rules.recompute:
        return _recomputed(inputs[:count], inputs[count:])
    if rules.vjp is None:
        return cotangents
    if not any(needed[count:]):
        return []
    return [*[None] * count, *rules.vjp(inputs[count:], cotangents, node.outputs, needed[count:])]


def _custom_jvp(node: Node, tangents: list[Any]) -> Tangents:
    rules, count = _parts(node)
    if rules.jvp is None:
        return tangents[:count]
    if all(tangent is None for tangent in tangents[count:]):
        return [None] * count
    return rules.jvp(node.inputs[count:], tangents[count:])


def _batched_vjp(rule: CustomVjp, batched: list[bool]) -> CustomVjp:
    def vjp(
        arguments: list[array], cotangents: Tangents, outputs: list[array], needed: list[bool]
    ) -> Tangents:
        first, second = len(arguments), len(arguments) + len(outputs)

        def on_example(values: list[array]) -> Sequence[array]:
            found = rule(values[:first], values[first:second], values[second:], needed)
            return list(map(or_zeros, found, values))

        values = [*arguments, *map(or_zeros, cotangents, outputs), *outputs]
        found, has_batch = map_over_batch(on_example, values, batched + [True] * 2 * len(outputs))
        found = all_batched([outputs[0], *found], [True, *has_batch])[1:]
        return list(map(unbroadcast, found, arguments))

    return vjp


def _batched_jvp(rule: CustomJvp, batched: list[bool], blanks: list[array]) -> CustomJvp:
    def jvp(arguments: list[array], tangents: Tangents) -> Tangents:
        given = [i for i, tangent in enumerate(tangents) if tangent is not None]

        def on_example(values: list[array]) -> Sequence[array]:
            seeds = dict(zip(given, values[len(arguments) :], strict=True))
            found = rule(values[: len(arguments)], [seeds.get(i) for i in range(len(arguments))])
            return list(map(or_zeros, found, blanks))

        values = arguments + [tangent for tangent in tangents if tangent is not None]
        return map_over_batch(on_example, values, batched + [batched[i] for i in given])[0]

    return jvp


def _custom_vmap(node: Node, inputs: list[array], batched: list[bool]) -> list[array]:
    """Batch the results, and the derivative rules too, so that they hold outside `vmap`."""
    rules, count = _parts(node)
    results, arguments, mapped = inputs[:count], inputs[count:], batched[count:]
    if rules.vmap is not None and any(mapped):
        results = rules.vmap(arguments, mapped)
    if rules.vjp is None and rules.jvp is None:
        return native.custom(rules._replace(vmap=None), results, arguments)

    size = batch_size(inputs, batched)
    blanks = [native.broadcast(array(0, a.dtype), a.shape) for a in node.outputs]

    def full(values: Tangents) -> list[array]:
        pairs = zip(values, blanks, strict=True)
        return [native.broadcast(or_zeros(a, blank), (size, *blank.shape)) for a, blank in pairs]

    jvp = rules.jvp and _batched_jvp(rules.jvp, mapped, blanks)
    overrides = Overrides(
        vjp=rules.vjp and _batched_vjp(rules.vjp, mapped),
        jvp=jvp and (lambda arguments, tangents: full(jvp(arguments, tangents))),
    )
    return native.custom(overrides, full(results), arguments)


register("custom", vjp=_custom_vjp, jvp=_custom_jvp, vmap=_custom_vmap)


def _host_rule(node: Node, mode: str) -> Any:
    routine = node.attributes["routine"]
    if not hasattr(routine, mode):
        raise ValueError(f"[{mode}] {type(routine).__name__} has no {mode} rule.")
    return getattr(routine, mode)


def _host_vmap(node: Node, inputs: list[array], batched: list[bool]) -> list[array]:
    outputs, axes = _host_rule(node, "vmap")(node, inputs, [0 if has else None for has in batched])
    return [move_axis(a, axis or 0, 0) for a, axis in zip(outputs, axes, strict=True)]


register(
    "host",
    vjp=lambda node, cotangents, needed: _host_rule(node, "vjp")(node, cotangents),
    jvp=lambda node, tangents: _host_rule(node, "jvp")(node, tangents),
    vmap=_host_vmap,
)
