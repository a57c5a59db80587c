"""Ops that run a Python routine, such as LAPACK's, when their node is evaluated."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias

from lazulite import _native
from lazulite._native import Dtype, Node, array
from lazulite.core.ops.creation import zeros_like
from lazulite.core.ops.shapes import moveaxis

__all__ = ["ArrayType", "HostRoutine", "Tangents", "anchored_to", "anchors"]

ArrayType: TypeAlias = tuple[tuple[int, ...], Dtype]
Tangents: TypeAlias = list[array | None]

_anchors: ContextVar[tuple[array, ...]] = ContextVar("anchors", default=())


@contextlib.contextmanager
def anchored_to(placeholders: Sequence[array]) -> Iterator[None]:
    """Marks the block in which `compile` records a function of `placeholders`."""
    token = _anchors.set(tuple(placeholders[:1]) or _anchors.get())
    try:
        yield
    finally:
        _anchors.reset(token)


def anchors() -> tuple[array, ...]:
    """Extra inputs for a routine with effects, which keep `compile` from running it only once."""
    return _anchors.get()


class HostRoutine:
    """A routine over the last axes of its inputs, with its rules for the transforms.

    A subclass gives `output_types`, `compute` and `jvp`. Rules are written in our own ops, so they
    can be transformed in turn. In lists of tangents and cotangents, None stands for zero.
    """

    name: str

    def output_types(self, inputs: list[ArrayType]) -> Sequence[ArrayType]:
        raise NotImplementedError

    def compute(self, *inputs: Any) -> Sequence[object]:
        """The outputs, from the inputs as NumPy views that must not be written to."""
        raise NotImplementedError

    def jvp(self, node: Node, tangents: Tangents) -> Tangents:
        raise NotImplementedError

    def apply(self, *inputs: array) -> list[array]:
        """The lazy outputs."""
        return _native.host(self, inputs)

    def __call__(self, *inputs: array) -> Sequence[object]:
        import numpy as np

        with np.errstate(all="ignore"):
            return [np.asarray(result) for result in self.compute(*map(np.asarray, inputs))]

    def vjp(self, node: Node, cotangents: Tangents) -> Tangents:
        """The transpose of `jvp`, which is linear in the tangents."""
        from lazulite.core.transforms.walks import backward

        with _native.Trace() as trace:
            origin = [trace.watch(zeros_like(a)) for a in node.inputs]
            pairs = zip(self.jvp(node, list(origin)), cotangents, strict=True)
            # An unused output is left out altogether, since its derivative may not be finite.
            used = [(t, c) for t, c in pairs if t is not None and c is not None]
            return list(backward([t for t, _ in used], [c for _, c in used], origin))

    def vmap(
        self, node: Node, inputs: list[array], axes: list[int | None]
    ) -> tuple[list[array], list[int | None]]:
        """The mapped axis becomes the first batch axis."""
        size = next(a.shape[axis] for a, axis in zip(inputs, axes, strict=True) if axis is not None)
        outputs = self.apply(
            *(
                _native.broadcast(a, (size, *a.shape)) if axis is None else moveaxis(a, axis, 0)
                for a, axis in zip(inputs, axes, strict=True)
            )
        )
        return outputs, [0] * len(outputs)
