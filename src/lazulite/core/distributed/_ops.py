"""The ops that communicate, as host nodes.

For the derivatives, a result that all processes share counts as one value, which each of them
differentiates alike. Each then gets the gradient for its own input, with no more communication.
"""

import importlib
import math
import operator
from collections.abc import Sequence
from typing import Any

from lazulite import _native
from lazulite._native import Dtype, Node, array, bfloat16, bool_, float16, float32, int32, uint8
from lazulite.core.kit.host import ArrayType, HostRoutine, Tangents, anchors
from lazulite.core.kit.op import StreamOrDevice, op
from lazulite.core.ops.shapes import moveaxis
from lazulite.core.runtime.groups import Group, init

# MPI has no sums of these.
_SUMMED_AS = {float16: float32, bfloat16: float32, bool_: int32}


class _Exchange(HostRoutine):
    """A linear routine of one input."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.mpi = group._communicator

    def output_types(self, inputs: list[ArrayType]) -> Sequence[ArrayType]:
        return inputs

    def jvp(self, node: Node, tangents: Tangents) -> Tangents:
        return [None if tangent is None else self.apply(tangent)[0] for tangent in tangents]

    def vjp(self, node: Node, cotangents: Tangents) -> Tangents:
        return cotangents


class _Sum(_Exchange):
    name = "all_sum"

    def compute(self, *inputs: Any) -> Sequence[object]:
        total = inputs[0].copy()
        self.mpi.Allreduce(inputs[0].ravel(), total.reshape(-1))
        return [total]


class _Stack(_Exchange):
    """Every process's array, along a new first axis."""

    name = "all_gather"

    def output_types(self, inputs: list[ArrayType]) -> Sequence[ArrayType]:
        return [((self.group.size(), *shape), dtype) for shape, dtype in inputs]

    def __call__(self, *inputs: array) -> Sequence[object]:
        (x,) = inputs
        stacked = bytearray(self.group.size() * x.nbytes)
        self.mpi.Allgather(bytes(x), stacked)
        return [_from_bytes(stacked, (self.group.size(), *x.shape), x.dtype)]

    def vjp(self, node: Node, cotangents: Tangents) -> Tangents:
        return [None if c is None else c[self.group.rank()] for c in cotangents]

    def vmap(
        self, node: Node, inputs: list[array], axes: list[int | None]
    ) -> tuple[list[array], list[int | None]]:
        return super().vmap(node, inputs, axes)[0], [1]


class _SumScatter(_Exchange):
    """Row `rank` of the sum."""

    name = "sum_scatter"

    def output_types(self, inputs: list[ArrayType]) -> Sequence[ArrayType]:
        return [(shape[1:], dtype) for shape, dtype in inputs]

    def compute(self, *inputs: Any) -> Sequence[object]:
        row = inputs[0][0].copy()
        self.mpi.Reduce_scatter_block(inputs[0].ravel(), row.reshape(-1))
        return [row]

    def vjp(self, node: Node, cotangents: Tangents) -> Tangents:
        return [None if c is None else _Stack(self.group).apply(c)[0] for c in cotangents]

    def vmap(
        self, node: Node, inputs: list[array], axes: list[int | None]
    ) -> tuple[list[array], list[int | None]]:
        return self.apply(moveaxis(inputs[0], axes[0] or 0, 1)), [0]


class _Transfer(_Exchange):
    """One end of a message to or from `peer`. It ignores its inputs, but for one that it sends."""

    def __init__(self, group: Group, peer: int) -> None:
        super().__init__(group)
        self.peer = operator.index(peer)
        if self.peer == group.rank() or not 0 <= self.peer < group.size():
            raise ValueError(
                f"[{self.name}] Expected the rank of another process, but received {peer} "
                f"at rank {group.rank()} in a group of {group.size()}."
            )

    def vmap(
        self, node: Node, inputs: list[array], axes: list[int | None]
    ) -> tuple[list[array], list[int | None]]:
        raise ValueError(f"[{self.name}] A message cannot be mapped. Send the whole batch.")


class _Send(_Transfer):
    name = "send"

    def output_types(self, inputs: list[ArrayType]) -> Sequence[ArrayType]:
        return inputs[:1]

    def __call__(self, *inputs: array) -> Sequence[object]:
        self.mpi.Send(bytes(inputs[0]), self.peer)
        return inputs[:1]

    def jvp(self, node: Node, tangents: Tangents) -> Tangents:
        return tangents[:1]

    def vjp(self, node: Node, cotangents: Tangents) -> Tangents:
        return [*cotangents, *[None] * (len(node.inputs) - 1)]


class _Receive(_Transfer):
    name = "recv"

    def __init__(self, group: Group, peer: int, shape: tuple[int, ...], dtype: Dtype) -> None:
        super().__init__(group, peer)
        self.shape, self.dtype = shape, dtype

    def output_types(self, inputs: list[ArrayType]) -> Sequence[ArrayType]:
        return [(self.shape, self.dtype)]

    def __call__(self, *inputs: array) -> Sequence[object]:
        status = importlib.import_module("mpi4py.MPI").Status()
        message = self.mpi.Mprobe(self.peer, status=status)
        data = bytearray(status.Get_count())
        message.Recv(data)
        if len(data) != (expected := math.prod(self.shape) * self.dtype.size):
            raise ValueError(
                f"[recv] Shape {self.shape} of {self.dtype.name} takes {expected} bytes, "
                f"but rank {self.peer} sent {len(data)}."
            )
        return [_from_bytes(data, self.shape, self.dtype)]

    def jvp(self, node: Node, tangents: Tangents) -> Tangents:
        return [None]

    def vjp(self, node: Node, cotangents: Tangents) -> Tangents:
        return [None] * len(node.inputs)


def _from_bytes(data: bytearray, shape: tuple[int, ...], dtype: Dtype) -> array:
    flat = _native.share(data) if data else array([], uint8)
    return flat.view(dtype).reshape(shape)


def _summed(routine: _Exchange, x: array) -> array:
    return routine.apply(x.astype(_SUMMED_AS.get(x.dtype, x.dtype)))[0].astype(x.dtype)


def _stacked(x: array, group: Group | None) -> array:
    group, x = group or init(), _native.as_array(x)
    return x[None] if group.size() == 1 else _Stack(group).apply(x)[0]


@op
def all_sum(x: array, *, group: Group | None = None, stream: StreamOrDevice = None) -> array:
    """The sum of every process's `x`. Half types are added in float32."""
    group, x = group or init(), _native.as_array(x)
    return _native.identity(x) if group.size() == 1 else _summed(_Sum(group), x)


@op
def all_max(x: array, *, group: Group | None = None, stream: StreamOrDevice = None) -> array:
    """The largest of every process's `x`, element by element."""
    # MPI's own maximum loses NaN, and does not say whose value won, which the gradient needs.
    return _stacked(x, group).max(0)


@op
def all_min(x: array, *, group: Group | None = None, stream: StreamOrDevice = None) -> array:
    """The smallest of every process's `x`, element by element."""
    return _stacked(x, group).min(0)


@op
def all_gather(x: array, *, group: Group | None = None, stream: StreamOrDevice = None) -> array:
    """Every process's `x`, all of one shape, joined along the first axis in order of rank."""
    stacked = _stacked(x, group)
    if len(stacked) == 1:
        return stacked[0]
    return stacked.flatten(0, 1) if stacked.ndim > 1 else stacked


@op
def sum_scatter(x: array, *, group: Group | None = None, stream: StreamOrDevice = None) -> array:
    """This process's share of `all_sum(x)`, which is cut into equal parts along the first axis."""
    group, x = group or init(), _native.as_array(x)
    size = group.size()
    if size == 1:
        return _native.identity(x)
    if not x.ndim or len(x) % size:
        raise ValueError(
            f"[sum_scatter] The first axis of shape {x.shape} does not divide among "
            f"{size} processes."
        )
    return _summed(_SumScatter(group), x.reshape(size, len(x) // size, *x.shape[1:]))


@op
def send(x: array, dst: int, *, group: Group | None = None, stream: StreamOrDevice = None) -> array:
    """`x` again, in a form whose evaluation sends it to rank `dst`."""
    return _Send(group or init(), dst).apply(_native.as_array(x), *anchors())[0]


@op
def recv(
    shape: Sequence[int],
    dtype: Dtype,
    src: int,
    *,
    group: Group | None = None,
    stream: StreamOrDevice = None,
) -> array:
    """The next array that rank `src` sends here, which must have this shape and type."""
    return _Receive(group or init(), src, tuple(shape), dtype).apply(*anchors())[0]


@op
def recv_like(
    x: array, src: int, *, group: Group | None = None, stream: StreamOrDevice = None
) -> array:
    """`recv` with the shape and type of `x`."""
    return recv(x.shape, x.dtype, src, group=group)
