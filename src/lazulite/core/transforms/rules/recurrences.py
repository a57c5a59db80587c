"""The recurrence of the delta rule and of Mamba, and the causal convolution."""

from collections.abc import Sequence
from typing import Any

from lazulite import _native as native
from lazulite._native import Node, array
from lazulite.core.transforms.building import all_batched, iota, or_zeros, sum_over, zeros_like
from lazulite.core.transforms.registry import JvpRule, Tangents, register
from lazulite.core.transforms.walks import ListFunction, map_over_batch, pull_back, push_forward

# The composites, which take the inputs of their nodes.


def _recurrence(inputs: Sequence[array]) -> list[array]:
    q, k, v, decay, state, *rate = inputs
    q, k = _for_each_head(q, v), _for_each_head(k, v)
    outputs = []
    for t in range(v.shape[1]):
        key, update = k[:, t, :, None], v[:, t, :, None]  # (B, H, 1, Dk), (B, H, 1, Dv)
        state = state * decay[:, t, :, :, None]
        if rate:
            update = (update - key @ state) * rate[0][:, t, :, None, None]
        state = state + key.swapaxes(-1, -2) * update
        outputs.append(q[:, t, :, None] @ state)
    return [native.concatenate(outputs, 2).swapaxes(1, 2) if outputs else v, state]


def _recurrence_backward(inputs: Sequence[array]) -> list[array]:
    q, k, v, decay, state, cotangent, state_cotangent, *rate = inputs
    primals = [_for_each_head(q, v), _for_each_head(k, v), v, decay, state, *rate]
    found = pull_back(_recurrence, primals, [cotangent, state_cotangent], [True] * len(primals))
    return list(map(or_zeros, found, primals))


def _for_each_head(shared: array, v: array) -> array:
    heads, key_heads = v.shape[2], shared.shape[2]
    return shared if heads == key_heads else shared[:, :, iota(heads) * key_heads // heads]


def _causal_convolution(inputs: Sequence[array]) -> list[array]:
    x, taps, state = inputs
    seen, length = native.concatenate([state, x], 1), x.shape[1]
    first, *others = (taps[i] * seen[:, i : i + length] for i in range(taps.shape[0]))
    return [sum(others, first), seen[:, length:]]


# The rules


def _through(composite: ListFunction) -> JvpRule:
    return lambda node, tangents: push_forward(composite, node.inputs, tangents)


def _more_sequences(node: Node, inputs: list[array], batched: list[bool]) -> list[array]:
    """Joins the mapped axis to the op's own batch."""
    inputs = all_batched(inputs, batched)
    outputs = node.with_inputs([native.flatten(a, 0, 1) for a in inputs])
    return [native.unflatten(a, 0, inputs[0].shape[:2]) for a in outputs]


def _recurrence_vjp(node: Node, cotangents: list[Any], needed: list[bool]) -> Tangents:
    q, k, v, decay, state, *rate = node.inputs
    cotangent, state_cotangent = map(or_zeros, cotangents, (v, state))
    d_q, d_k, *others = native.recurrence_backward(
        q, k, v, decay, state, cotangent, state_cotangent, rate[0] if rate else None
    )
    if q.shape != d_q.shape:
        groups = (q.shape[2], v.shape[2] // q.shape[2])
        d_q, d_k = (
            native.reduce("sum", native.unflatten(a, 2, groups), 3, False) for a in (d_q, d_k)
        )
    return [d_q, d_k, *others]


def _convolution_vjp(node: Node, cotangents: list[Any], needed: list[bool]) -> Tangents:
    x, taps, state = node.inputs
    length, held = x.shape[1], state.shape[1]
    cotangent, zeros = or_zeros(cotangents[0], x), zeros_like(state)
    # An input weighs on the outputs after it, which is the same convolution with its taps reversed.
    d_seen = native.causal_convolution(
        native.concatenate([cotangent, zeros], 1), taps[::-1], zeros
    )[0]
    if cotangents[1] is not None:
        d_seen[:, length:] += cotangents[1]
    d_taps = None
    if needed[1]:
        seen = native.concatenate([state, x], 1)
        sums = [sum_over(cotangent * seen[:, i : i + length], (0, 1))[0] for i in range(held + 1)]
        d_taps = native.concatenate(sums, 0)
    return [d_seen[:, held:], d_taps, d_seen[:, :held]]


def _convolution_vmap(node: Node, inputs: list[array], batched: list[bool]) -> list[array]:
    if batched[1]:
        return map_over_batch(_causal_convolution, all_batched(inputs, batched), [True] * 3)[0]
    x, state = all_batched(inputs[::2], batched[::2])
    outputs = node.with_inputs([native.flatten(x, 0, 1), inputs[1], native.flatten(state, 0, 1)])
    return [native.unflatten(a, 0, x.shape[:2]) for a in outputs]


register("recurrence", vjp=_recurrence_vjp, jvp=_through(_recurrence), vmap=_more_sequences)
register(
    "recurrence_backward",
    vjp=lambda node, *rest: pull_back(_recurrence_backward, node.inputs, *rest),
    jvp=_through(_recurrence_backward),
    vmap=_more_sequences,
)
register(
    "causal_convolution",
    vjp=_convolution_vjp,
    jvp=_through(_causal_convolution),
    vmap=_convolution_vmap,
)
