"""Fused ops. Kernels serve the common cases, and the composite definitions all the others."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from lazulite import _native as native
from lazulite._native import Node, array
from lazulite.core.transforms.building import (
    align,
    all_batched,
    batch_size,
    broadcast_to,
    filled,
    or_zeros,
    unbroadcast,
)
from lazulite.core.transforms.registry import Tangents, VmapRule, register
from lazulite.core.transforms.rules import composites
from lazulite.core.transforms.rules.patterns import stacked
from lazulite.core.transforms.walks import ListFunction, map_over_batch, pull_back, push_forward

_Composite = Callable[..., array | Sequence[array]]
_Kernel = Callable[..., dict[str, array]]

# The inputs of each op in their order, by the names that its builder gives them.
_INPUTS = {
    "rms_norm": ("x", "weight", "bias"),
    "layer_norm": ("x", "weight", "bias"),
    "norm_backward": ("x", "cotangent", "weight"),
    "rope": ("x", "positions", "frequencies"),
    "attention": ("q", "k", "v", "mask", "sinks", "length"),
    "attention_backward": ("q", "k", "v", "cotangent", "mask", "sinks", "length"),
    "cross_entropy": ("logits", "targets"),
    "cross_entropy_backward": ("logits", "targets", "cotangent"),
}


def _names(node: Node) -> list[str]:
    given = node.attributes
    return [name for name in _INPUTS[node.op] if given.get(f"has_{name}", True)]


def _arguments(node: Node, inputs: Sequence[array]) -> dict[str, Any]:
    """The arguments with which the node's builder would be called for `inputs`."""
    options = {name: x for name, x in node.attributes.items() if not name.startswith("has_")}
    return dict.fromkeys(_INPUTS[node.op]) | dict(zip(_names(node), inputs, strict=True)) | options


def _fused(
    op: str, composite: _Composite, kernel: _Kernel | None = None, vmap: VmapRule | None = None
) -> None:
    """Register a fused op.

    `kernel(cotangent, **arguments)` returns the cotangents that it has a kernel for, by name.
    `vmap` keeps a batch in the fused op, and returns nothing where it cannot.
    """

    def unfused(node: Node) -> ListFunction:
        def function(inputs: list[array]) -> Sequence[array]:
            result = composite(**_arguments(node, inputs))
            return [result] if isinstance(result, array) else result

        return function

    def vjp(node: Node, cotangents: list[Any], needed: list[bool]) -> Tangents:
        inputs, names = node.inputs, _names(node)
        found = kernel(cotangents[0], **_arguments(node, inputs)) if kernel else {}
        missing = [
            need and name not in found and a.dtype.kind == "f"
            for need, name, a in zip(needed, names, inputs, strict=True)
        ]
        others: Tangents = [None] * len(inputs)
        if any(missing):
            others = pull_back(unfused(node), inputs, cotangents, missing)
        return [found.get(name, other) for name, other in zip(names, others, strict=True)]

    def on_batch(node: Node, inputs: list[array], batched: list[bool]) -> Sequence[array]:
        outputs = vmap(node, inputs, batched) if vmap else []
        return outputs or map_over_batch(unfused(node), inputs, batched)[0]

    register(
        op, vjp=vjp, jvp=lambda node, t: push_forward(unfused(node), node.inputs, t), vmap=on_batch
    )


def _derivative(function: Callable[..., array], *primals: array, cotangent: array) -> list[array]:
    """The composite of a backward op, from the composite of its forward op."""
    found = pull_back(lambda xs: [function(*xs)], primals, [cotangent], [True] * len(primals))
    return list(map(or_zeros, found, primals))


# Norms and RoPE


def _norm_kernel(
    g: array, x: array, weight: array | None, eps: float, centered: bool, bias: array | None
) -> dict[str, array]:
    found = dict(
        zip(("x", "weight"), native.norm_backward(x, g, weight, eps, centered), strict=False)
    )
    return found if bias is None else found | {"bias": unbroadcast(g, bias)}


def _norm_backward(
    x: array, cotangent: array, weight: array | None, eps: float, centered: bool
) -> list[array]:
    def norm(x: array, weight: array) -> array:
        return composites.norm(x, weight, None, eps, centered)

    weight = filled(1, x.shape[-1:], x.dtype) if weight is None else weight
    return _derivative(norm, x, weight, cotangent=cotangent)


def _more_rows(node: Node, inputs: list[array], batched: list[bool]) -> list[array]:
    return [] if any(batched[1:]) else node.with_inputs(inputs)


def _rope_kernel(g: array, x: array, scale: float, **rest: Any) -> dict[str, array]:
    return {"x": native.rope(g, scale=-scale, **rest)}


def _rope_vmap(node: Node, inputs: list[array], batched: list[bool]) -> list[array]:
    x, positions, frequencies = inputs
    if any(batched[1:]) or not positions.ndim:
        return _more_rows(node, inputs, batched)
    return [node.with_inputs([x.swapaxes(0, 1), positions, frequencies])[0].swapaxes(0, 1)]


_fused("rms_norm", composites.norm, _norm_kernel, _more_rows)
_fused("layer_norm", composites.norm, _norm_kernel, _more_rows)
_fused("norm_backward", _norm_backward)
_fused("rope", composites.rope, _rope_kernel, _rope_vmap)


# Attention and cross-entropy


def _attention_kernel(g: array, **given: Any) -> dict[str, array]:
    return dict(zip("qkv", native.attention_backward(cotangent=g, **given), strict=True))


def _attention_backward(q: array, k: array, v: array, cotangent: array, **rest: Any) -> list[array]:
    return _derivative(
        lambda *qkv: composites.attention(*qkv, **rest), q, k, v, cotangent=cotangent
    )


def _attention_vmap(node: Node, inputs: list[array], batched: list[bool]) -> list[array]:
    """Joins the mapped axis to the op's own batch. The sinks have none, so must be shared."""
    size, own = batch_size(inputs, batched), node.inputs[0].shape[0]
    operands = []
    for name, a, repeated, has_batch in zip(
        _names(node), inputs, all_batched(inputs, batched), batched, strict=True
    ):
        if name == "sinks" and has_batch:
            return []
        if name != "sinks":
            a = align(repeated, True, 1 if name == "length" else 4)
            a = native.flatten(broadcast_to(a, (size, own, *a.shape[2:])), 0, 1)
        operands.append(a)
    return [native.unflatten(a, 0, (size, own)) for a in node.with_inputs(operands)]


def _refuse_paged_attention(*_: object) -> NoReturn:
    raise ValueError(
        "[paged_attention] It is for generation, and can be neither differentiated nor mapped. "
        "Use scaled_dot_product_attention."
    )


def _cross_entropy_backward(logits: array, targets: array, cotangent: array) -> list[array]:
    return _derivative(lambda x: composites.cross_entropy(x, targets), logits, cotangent=cotangent)


_fused("attention", composites.attention, _attention_kernel, _attention_vmap)
_fused("attention_backward", _attention_backward, vmap=_attention_vmap)
register(
    "paged_attention",
    vjp=_refuse_paged_attention,
    jvp=_refuse_paged_attention,
    vmap=_refuse_paged_attention,
)
_fused(
    "cross_entropy",
    composites.cross_entropy,
    lambda g, logits, targets: {"logits": native.cross_entropy_backward(logits, targets, g)},
    stacked,
)
_fused("cross_entropy_backward", _cross_entropy_backward, vmap=stacked)
