"""Ops that run along one axis: cumulative ops, sorts and partitions."""

from collections.abc import Callable
from typing import Any, NamedTuple

from lazulite import _native as native
from lazulite._native import Node, array
from lazulite.core.transforms.building import (
    along,
    conj,
    convert,
    iota,
    ops,
    spread_along,
    take_along,
    where,
    widen,
)
from lazulite.core.transforms.registry import Tangents, VmapRule, register, register_flat
from lazulite.core.transforms.rules.patterns import linear


class _Direction(NamedTuple):
    axis: int
    reverse: bool

    @property
    def opposite(self) -> "_Direction":
        return _Direction(self.axis, not self.reverse)

    def scan(self, op: str, a: array, inclusive: bool = True) -> array:
        return native.scan(op, a, self.axis, self.reverse, inclusive)

    def delay(self, a: array, steps: int = 1) -> array:
        """Move each element `steps` places further along, with zeros in the places left."""
        steps = min(steps, a.shape[self.axis])
        shape = [steps if axis == self.axis else size for axis, size in enumerate(a.shape)]
        blank = native.broadcast(array(0, a.dtype), shape)
        if self.reverse:
            return native.concatenate([a[along(self.axis, slice(steps, None))], blank], self.axis)
        return native.concatenate([blank, a[along(self.axis, slice(-steps))]], self.axis)

    def recur(self, carry: array, source: array) -> array:
        """Solve h[i] = carry[i] * h[i - 1] + source[i], doubling the span covered at each step."""
        span = 1
        while span < source.shape[self.axis]:
            source = source + carry * self.delay(source, span)
            carry = carry * self.delay(carry, span)
            span *= 2
        return source


def _direction(node: Node) -> _Direction:
    given = node.attributes
    return _Direction(given["axis"], given["reverse"])


def _next_axis(builder: Callable[..., array]) -> VmapRule:
    def vmap(node: Node, inputs: list[array], batched: list[bool]) -> list[array]:
        given = node.attributes
        return [builder(node.op, inputs[0], **{**given, "axis": given["axis"] + 1})]

    return vmap


_Derivative = Callable[[str, _Direction, array, array], array]


def _cumulative(op: str, push: _Derivative, pull: _Derivative) -> None:
    """Register a scan by the derivatives of its inclusive form; the other is that, delayed."""

    def vjp(node: Node, cotangents: list[Any], needed: list[bool]) -> Tangents:
        (x,), (g,), direction = node.inputs, cotangents, _direction(node)
        if not node.attributes["inclusive"]:
            g = direction.opposite.delay(g)
        return [convert(pull(op, direction, widen(x), widen(g)), x.dtype)]

    def jvp(node: Node, tangents: list[Any]) -> Tangents:
        (x,), (t,), direction = node.inputs, tangents, _direction(node)
        t = convert(push(op, direction, widen(x), widen(t)), x.dtype)
        return [t if node.attributes["inclusive"] else direction.delay(t)]

    register(op, vjp=vjp, jvp=jvp, vmap=_next_axis(native.scan))


def _recurrent(op: str, factors: Callable[[_Direction, array], tuple[array, array]]) -> None:
    """Register a scan whose tangent is dy[i] = carry[i] * dy[i - 1] + gain[i] * dx[i].

    Nothing is divided, so the derivatives of every order are right at zeros.
    """

    def push(op: str, direction: _Direction, x: array, t: array) -> array:
        carry, gain = factors(direction, x)
        return direction.recur(carry, gain * t)

    def pull(op: str, direction: _Direction, x: array, g: array) -> array:
        carry, gain = map(conj, factors(direction, x))
        return gain * direction.opposite.recur(direction.opposite.delay(carry), g)

    _cumulative(op, push, pull)


def _log_sum_factors(direction: _Direction, x: array) -> tuple[array, array]:
    before, y = (direction.scan("logcumsumexp", x, inclusive) for inclusive in (False, True))
    y = where(y == -float("inf"), 0, y)
    return ops["exp"](before - y), ops["exp"](x - y)


def _leaders(op: str, direction: _Direction, x: array) -> array:
    """Where each running extreme comes from: the latest of equal elements."""
    size = x.shape[direction.axis]
    leads = (x == direction.scan(op, x)) | ops["isnan"](x)
    places = where(leads, iota(size, x.ndim - 1 - direction.axis), size * direction.reverse)
    return direction.scan("cummin" if direction.reverse else "cummax", places)


register(
    "cumsum",
    vjp=lambda node, g, needed: [
        _direction(node).opposite.scan("cumsum", g[0], node.attributes["inclusive"])
    ],
    jvp=linear(),
    vmap=_next_axis(native.scan),
)
_recurrent("cumprod", lambda direction, x: (x, direction.scan("cumprod", x, inclusive=False)))
_recurrent("logcumsumexp", _log_sum_factors)

for _op in ("cummax", "cummin"):
    _cumulative(
        _op,
        lambda op, direction, x, t: take_along(t, _leaders(op, direction, x), direction.axis),
        lambda op, direction, x, g: spread_along(g, _leaders(op, direction, x), direction.axis),
    )


def _permuting(op: str, builder: Callable[..., array]) -> None:
    """Register an op that permutes an axis, and the op that gives the permutation."""

    def order(node: Node) -> tuple[array, int]:
        return builder(f"arg{op}", node.inputs[0], **node.attributes), node.attributes["axis"]

    register(
        op,
        vjp=lambda node, g, needed: [spread_along(g[0], *order(node))],
        jvp=lambda node, t: [take_along(t[0], *order(node))],
        vmap=_next_axis(builder),
    )
    register_flat(f"arg{op}", vmap=_next_axis(builder))


_permuting("sort", native.sort)
_permuting("partition", native.partition)
