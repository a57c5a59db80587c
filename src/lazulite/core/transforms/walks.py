"""The three walks over a recorded graph: backward, forward, and with a batch.

None of them recurses. Values are named by their ids, and each rule runs on its node's stream.
Rules write shapes into the graph, so a shapeless `compile` around a walk records each shape anew.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias, TypeVar

from lazulite import _native as native
from lazulite._native import Node, Stream, StreamContext, Trace, array, tape, value_id
from lazulite.core.kit import sizes
from lazulite.core.transforms.building import fresh_handle
from lazulite.core.transforms.claims import Claim
from lazulite.core.transforms.registry import RULES, Detour, Tangents, VjpRule

ListFunction: TypeAlias = Callable[[list[array]], Sequence[array]]
_Result = TypeVar("_Result")
_Step: TypeAlias = tuple[Node, VjpRule, list[int], list[bool], list[int]]

_NONES = itertools.repeat(None)


def current_stream() -> Stream:
    return native.default_stream(native.default_device())


def differentiable_steps(nodes: list[Node], active: set[int]) -> list[_Step]:
    """The nodes through which a derivative can flow from `active`, which gains their outputs."""
    steps, is_active = [], active.__contains__
    for node in nodes:
        rule = RULES[node.op].vjp
        if rule is not None:
            input_ids = node.input_ids
            needed = list(map(is_active, input_ids))
            if True in needed:
                output_ids = node.output_ids
                active.update(output_ids)
                steps.append((node, rule, input_ids, needed, output_ids))
    return steps


def backward(
    outputs: Sequence[array], cotangents: Tangents, sources: Sequence[array]
) -> list[array | None]:
    """The cotangent of each of `sources`, given those of `outputs`."""
    sizes.fix_sizes()
    source_ids = list(map(value_id, sources))
    active = set(source_ids)
    steps = differentiable_steps(tape(outputs, sources), active)
    sums: dict[int, array] = {}

    def deliver(ids: list[int], needed: list[bool], terms: Sequence[Any]) -> None:
        # A rule may leave out the trailing inputs that have no cotangent, such as indices.
        for place, term in enumerate(terms):
            if term is not None and needed[place]:
                so_far = sums.get(ids[place])
                if callable(term):
                    term = term(so_far)
                elif so_far is not None:
                    term = so_far + term
                sums[ids[place]] = term

    def seed(values: Sequence[array], terms: Tangents) -> None:
        deliver(list(map(value_id, values)), [True] * len(values), terms)

    def visit(step: _Step) -> None:
        node, rule, input_ids, needed, output_ids = step
        incoming = list(map(sums.pop, output_ids, _NONES))
        outgoing = rule(node, incoming, needed)
        if type(outgoing) is Detour:
            steps.extend(differentiable_steps(tape(*outgoing), active))
            seed(outgoing.outputs, incoming)
        else:
            deliver(input_ids, needed, outgoing)

    seed(outputs, cotangents)
    stream, pending = current_stream(), sums.keys()
    while steps:
        step = steps.pop()
        if pending.isdisjoint(step[-1]):
            continue
        if step[0].stream == stream:
            visit(step)
        else:
            with StreamContext(step[0].stream):
                visit(step)
    return list(map(sums.get, source_ids))


def _live_nodes(
    outputs: Sequence[array], sources: Sequence[array], mode: Literal["jvp", "vmap"]
) -> list[Node]:
    """The tape, less what matters only to flat ops or to functions with a rule of their own."""
    nodes = tape(outputs, sources)
    derived = {value_id(source) for source in sources}
    derived.update(i for node in nodes for i in node.output_ids)
    live = {value_id(output) for output in outputs}
    kept = []
    for node in reversed(nodes):
        if live.isdisjoint(node.output_ids) or getattr(RULES[node.op], mode) is None:
            continue
        read = node.input_ids
        if node.op == "custom" and getattr(node.attributes["rules"], mode) is not None:
            arguments = read[node.attributes["count"] :]
            if not derived.isdisjoint(arguments):
                read = arguments
        live.update(read)
        kept.append(node)
    return kept[::-1]


def _apply(rule: Callable[..., _Result], stream: Stream, node: Node, *args: object) -> _Result:
    if node.stream == stream:
        return rule(node, *args)
    with StreamContext(node.stream):
        return rule(node, *args)


def forward(
    outputs: Sequence[array], sources: Sequence[array], tangents: Tangents
) -> list[array | None]:
    """The tangent of each of `outputs`, given those of `sources`."""
    sizes.fix_sizes()
    known = dict(zip(map(value_id, sources), tangents, strict=True))
    stream = current_stream()
    for node in _live_nodes(outputs, sources, "jvp"):
        rule = RULES[node.op].jvp
        incoming = [known.get(i) for i in node.input_ids]
        if rule is not None and any(tangent is not None for tangent in incoming):
            known.update(zip(node.output_ids, _apply(rule, stream, node, incoming), strict=True))
    return [known.get(value_id(output)) for output in outputs]


def pull_back(
    function: ListFunction, primals: Sequence[array], cotangents: Tangents, needed: Sequence[bool]
) -> list[array | None]:
    """The vjp of a function of a list of arrays, for the `needed` ones."""
    with Trace() as trace:
        inputs = [trace.watch(a) if need else a for a, need in zip(primals, needed, strict=True)]
        sources = [a for a, need in zip(inputs, needed, strict=True) if need]
        results = iter(backward(function(inputs), cotangents, sources))
    return [next(results) if need else None for need in needed]


def push_forward(
    function: ListFunction, primals: Sequence[array], tangents: Tangents
) -> list[array | None]:
    """The jvp of a function of a list of arrays."""
    with Trace() as trace:
        pairs = zip(primals, tangents, strict=True)
        inputs = [a if tangent is None else trace.watch(a) for a, tangent in pairs]
        sources = [a for a, tangent in zip(inputs, tangents, strict=True) if tangent is not None]
        return forward(function(inputs), sources, [t for t in tangents if t is not None])


def map_over_batch(
    function: ListFunction, inputs: Sequence[array], batched: Sequence[bool]
) -> tuple[list[array], list[bool]]:
    """Apply a function of one example to a batch, and say which outputs have the batch."""
    sizes.fix_sizes()
    with Claim(), Trace() as trace:
        examples = [
            trace.placeholder(a.shape[1:], a.dtype) if has_batch else a
            for a, has_batch in zip(inputs, batched, strict=True)
        ]
        outputs = function([fresh_handle(example) for example in examples])
        nodes = _live_nodes(
            outputs, [a for a, has in zip(examples, batched, strict=True) if has], "vmap"
        )

    # A value is replaced by its batch, or by an equal value that is free of placeholders.
    replacements = {value_id(a): b for a, b in zip(examples, inputs, strict=True) if a is not b}

    def replace(ids: list[int], values: Sequence[array]) -> tuple[list[array], list[bool]]:
        new = [replacements.get(i, value) for i, value in zip(ids, values, strict=True)]
        return new, [a.ndim > b.ndim for a, b in zip(new, values, strict=True)]

    stream = current_stream()
    for node in nodes:
        operands, has_batch = replace(node.input_ids, node.inputs)
        if True in has_batch:
            results = _apply(RULES[node.op].vmap, stream, node, operands, has_batch)
        else:
            results = _apply(Node.with_inputs, stream, node, operands)
        replacements.update(zip(node.output_ids, results, strict=True))
    return replace([value_id(output) for output in outputs], outputs)
