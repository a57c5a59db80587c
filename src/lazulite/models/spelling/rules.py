"""Rules for how a file's tensors differ from a model's parameters. Each can be read and written.

A rule names dotted pieces of a path, wherever they stand in it, and passes other tensors on as they
are. Rules take and give streams, so that a conversion holds few tensors at a time.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Protocol, TypeAlias

import lazulite.core as mx
from lazulite.formats import Blocks, Quantized, Tensor
from lazulite.formats.matrices import Reordered, stacked

Tensors: TypeAlias = Iterable[tuple[str, Tensor]]
_Change: TypeAlias = Callable[[mx.array], mx.array]


class Rule(Protocol):
    """One difference between a file and a model."""

    def read(self, tensors: Tensors) -> Tensors:
        """From the file's tensors to the model's."""

    def write(self, tensors: Tensors) -> Tensors:
        """From the model's tensors to the file's."""


def read_by(rules: Sequence[Rule], tensors: Tensors) -> Tensors:
    """A file's tensors after each rule in turn."""
    for rule in rules:
        tensors = rule.read(tensors)
    return tensors


def written_by(rules: Sequence[Rule], tensors: Tensors) -> Tensors:
    """The inverse of `read_by`."""
    for rule in reversed(rules):
        tensors = rule.write(tensors)
    return tensors


class Renamed:
    """The file says `stored` where the model says `own`."""

    def __init__(self, stored: str, own: str) -> None:
        self.stored, self.own = stored, own

    def read(self, tensors: Tensors) -> Tensors:
        return ((_swapped(name, self.stored, self.own), tensor) for name, tensor in tensors)

    def write(self, tensors: Tensors) -> Tensors:
        return ((_swapped(name, self.own, self.stored), tensor) for name, tensor in tensors)


class Dropped:
    """The file has parts that generation does not use, such as a layer that guesses ahead."""

    def __init__(self, *stored: str) -> None:
        self.stored = stored

    def read(self, tensors: Tensors) -> Tensors:
        return (item for item in tensors if not any(_has(item[0], part) for part in self.stored))

    def write(self, tensors: Tensors) -> Tensors:
        return tensors


class Changed:
    """The tensors whose names have one of these `endings` differ in value or in shape."""

    def __init__(self, endings: str | tuple[str, ...], read: _Change, write: _Change) -> None:
        self.endings, self._read, self._write = endings, read, write

    def read(self, tensors: Tensors) -> Tensors:
        return self._changed(tensors, self._read)

    def write(self, tensors: Tensors) -> Tensors:
        return self._changed(tensors, self._write)

    def _changed(self, tensors: Tensors, change: _Change) -> Tensors:
        for name, tensor in tensors:
            if name.endswith(self.endings):
                tensor = change(tensor if isinstance(tensor, mx.array) else tensor.dense())
            yield name, tensor


class Joined:
    """The file has one layer, whose outputs are those of the model's layers `own`.

    They have equal numbers of outputs, or numbers in proportion to `sizes`.
    """

    def __init__(self, stored: str, own: Sequence[str], sizes: Sequence[int] = ()) -> None:
        self.stored, self.own, self.sizes = stored, own, sizes or [1] * len(own)

    def read(self, tensors: Tensors) -> Tensors:
        count = sum(self.sizes)
        for name, tensor in tensors:
            axis = _output_axis(name)
            # One that cannot be split is refused, by name, when the tensors are checked.
            fits = len(tensor.shape) >= -axis and tensor.shape[axis] % count == 0
            if not (fits and _has(name, self.stored)):
                yield name, tensor
                continue
            for index, own in enumerate(self.own):
                yield _swapped(name, self.stored, own), _part(tensor, index, self.sizes, axis)

    def write(self, tensors: Tensors) -> Tensors:
        waiting: dict[str, dict[str, Tensor]] = {}
        for name, tensor in tensors:
            own = next((own for own in self.own if _has(name, own)), None)
            if own is None:
                yield name, tensor
                continue
            whole = _swapped(name, own, self.stored)
            waiting.setdefault(whole, {})[name] = tensor
            if len(waiting[whole]) == len(self.own):
                yield from self._joined(whole, waiting.pop(whole))
        for parts in waiting.values():
            yield from parts.items()

    def _joined(self, whole: str, parts: dict[str, Tensor]) -> Tensors:
        ordered = [parts[_swapped(whole, self.stored, own)] for own in self.own]
        dense = [part for part in ordered if isinstance(part, mx.array)]
        if len(dense) < len(ordered):
            return parts.items()
        return [(whole, mx.concatenate(dense, _output_axis(whole)))]


class Stacked:
    """The file has a layer for each expert, whose number stands for `{}` in `stored`."""

    def __init__(self, stored: str, own: str) -> None:
        self.stored, self.own = stored, own

    def read(self, tensors: Tensors) -> Tensors:
        before, _, after = map(re.escape, self.stored.partition("{}"))
        pattern = re.compile(rf"(?<![^.]){before}(0|[1-9]\d{{0,5}}){after}(?![^.])")
        stacks: dict[str, dict[int, Tensor]] = {}
        for name, tensor in tensors:
            if found := pattern.search(name):
                own = name[: found.start()] + self.own + name[found.end() :]
                stacks.setdefault(own, {})[int(found[1])] = tensor
            else:
                yield name, tensor
        for name, experts in stacks.items():
            yield name, _stack(name, experts)

    def write(self, tensors: Tensors) -> Tensors:
        for name, tensor in tensors:
            if not isinstance(tensor, mx.array) or not _has(name, self.own):
                yield name, tensor
                continue
            for number in range(tensor.shape[0]):
                yield _swapped(name, self.own, self.stored.format(number)), tensor[number]


class Interleaved:
    """The file pairs neighbouring features for RoPE, as Meta and llama.cpp do.

    Models pair feature i of a head with i + head_dim / 2. `head_dims` has that size for the path of
    each layer that makes or normalizes queries or keys.
    """

    def __init__(self, head_dims: dict[str, int]) -> None:
        self.head_dims = head_dims

    def read(self, tensors: Tensors) -> Tensors:
        return ((name, self.to_halves(name, tensor)) for name, tensor in tensors)

    def write(self, tensors: Tensors) -> Tensors:
        return ((name, self.to_neighbours(name, tensor)) for name, tensor in tensors)

    def to_halves(self, name: str, tensor: Tensor) -> Tensor:
        """One tensor in the model's order."""
        halves = _transposed_rows(tensor, self._pairs(name), 2)
        if isinstance(halves, Blocks) and isinstance(tensor, Blocks) and halves is not tensor:
            return replace(halves, in_file=tensor)
        return halves

    def to_neighbours(self, name: str, tensor: Tensor) -> Tensor:
        """One tensor in the file's order."""
        if isinstance(tensor, Blocks) and tensor.in_file is not None and self._pairs(name):
            return tensor.in_file
        return _transposed_rows(tensor, 2, self._pairs(name))

    def _pairs(self, name: str) -> int:
        return self.head_dims.get(name.rpartition(".")[0], 0) // 2


class Permuted:
    """The file has equal runs of rows or of columns, such as heads, in another order.

    `rows` and `columns` have an order for each ending of a tensor's name: the model's run i is the
    file's run `order[i]`.
    """

    def __init__(self, rows: dict[str, mx.array], columns: dict[str, mx.array]) -> None:
        self.rows, self.columns = rows, columns

    def read(self, tensors: Tensors) -> Tensors:
        return ((name, self.of_columns(name, self.of_rows(name, t))) for name, t in tensors)

    def write(self, tensors: Tensors) -> Tensors:
        return self.inverse().read(tensors)

    def inverse(self) -> "Permuted":
        """The rule that reads as this one writes."""
        both = (self.rows, self.columns)
        return Permuted(*({end: mx.argsort(o) for end, o in orders.items()} for orders in both))

    def of_rows(self, name: str, tensor: Tensor) -> Tensor:
        """One tensor with its rows in the model's order."""
        return _permuted(tensor, self.rows, name, 0)

    def of_columns(self, name: str, tensor: Tensor) -> Tensor:
        """One tensor with its columns in the model's order."""
        return _permuted(tensor, self.columns, name, -1)


def _has(name: str, piece: str) -> bool:
    return f".{piece}." in f".{name}."


def _swapped(name: str, old: str, new: str) -> str:
    return f".{name}.".replace(f".{old}.", f".{new}.", 1)[1:-1]


def _output_axis(name: str) -> int:
    return -1 if name.endswith("bias") else -2


def _part(tensor: Tensor, index: int, sizes: Sequence[int], axis: int) -> Tensor:
    ends = [end * tensor.shape[axis] // sum(sizes) for end in accumulate(sizes)]

    def cut(array: mx.array) -> mx.array:
        # A view with gaps would be copied for every product.
        return mx.contiguous(mx.split(array, ends, axis)[index])

    if isinstance(tensor, mx.array):
        return cut(tensor)
    return tensor.with_parts(map(cut, tensor.parts))


def _stack(name: str, experts: dict[int, Tensor]) -> Tensor:
    if missing := set(range(len(experts))) - experts.keys():
        raise ValueError(f"The weights lack expert {min(missing)} of {name}.")
    if (stack := stacked([experts[number] for number in range(len(experts))])) is None:
        raise ValueError(f"The experts of {name} differ in shape or in quantization.")
    return stack


def _permuted(tensor: Tensor, orders: dict[str, mx.array], name: str, axis: int) -> Tensor:
    order = next((order for ending, order in orders.items() if name.endswith(ending)), None)
    # A tensor that is not made of such runs is refused, by name, when the tensors are checked.
    if order is None or not tensor.shape or tensor.shape[axis] % len(order):
        return tensor

    def moved(array: mx.array) -> mx.array:
        runs = mx.arange(array.shape[axis]).reshape(len(order), -1)
        return mx.take(array, runs[order].flatten(), axis)

    if isinstance(tensor, mx.array):
        return moved(tensor)
    places = mx.arange(tensor.shape[axis])
    if axis and isinstance(tensor, Reordered) and mx.array_equal(tensor.order, moved(places)):
        return tensor.matrix
    run = tensor.shape[axis] // len(order)
    # Columns that share a scale can only move together.
    if axis == 0 or (isinstance(tensor, Quantized) and run % tensor.group_size == 0):
        return tensor.with_parts(map(moved, tensor.parts))
    return moved(tensor.dense())


def _transposed_rows(tensor: Tensor, outer: int, inner: int) -> Tensor:
    # A tensor that is not made of whole heads is refused, by name, when the tensors are checked.
    if not tensor.shape or not outer * inner or tensor.shape[0] % (outer * inner):
        return tensor
    return tensor[mx.arange(tensor.shape[0]).reshape(-1, outer, inner).swapaxes(1, 2).reshape(-1)]
