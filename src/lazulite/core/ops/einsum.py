"""Einstein summation, as a greedy sequence of pairwise matrix products."""

import functools
import itertools
import math
import string
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from lazulite import _native
from lazulite._native import array, as_array
from lazulite.core._dtypes import result_type
from lazulite.core.kit.op import StreamOrDevice, op
from lazulite.core.ops.matrices import diagonal
from lazulite.core.ops.products import contract

__all__ = ["einsum", "einsum_path"]

# The axes under an ellipsis get labels of their own from here on, counted from the right.
_FIRST_ELLIPSIS_LABEL = 0x100


class _Step(NamedTuple):
    """Takes `operands` off the list, and appends their product with only the labels `kept`."""

    operands: tuple[int, ...]
    kept: frozenset[str]
    labels: frozenset[str]


class _Plan(NamedTuple):
    inputs: list[str]
    output: str
    sizes: dict[str, int]
    steps: list[_Step]


def _ellipsis_labels(count: int) -> str:
    return "".join(chr(_FIRST_ELLIPSIS_LABEL + i) for i in reversed(range(count)))


def _count_letters(term: str) -> int:
    letters = term.replace("...", "", 1)
    for letter in letters:
        if letter not in string.ascii_letters:
            raise ValueError(f"[einsum] Expected letters and at most one '...', but got {term!r}.")
    return len(letters)


def _parse(subscripts: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """A label for each axis of each operand, and of the result."""
    left, arrow, output = subscripts.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(ranks):
        raise ValueError(
            f"[einsum] {subscripts!r} names {len(terms)} operands, but received {len(ranks)}."
        )
    inputs, widest = [], 0
    for term, rank in zip(terms, ranks, strict=True):
        unnamed = rank - _count_letters(term)
        if unnamed < 0 or (unnamed and "..." not in term):
            raise ValueError(f"[einsum] {term!r} does not fit an operand with {rank} dimensions.")
        inputs.append(term.replace("...", _ellipsis_labels(unnamed)))
        widest = max(widest, unnamed)
    if not arrow:
        output = "..." + "".join(c for c in sorted(string.ascii_letters) if left.count(c) == 1)
    _count_letters(output)
    labels = output.replace("...", _ellipsis_labels(widest))
    if len(set(labels)) != len(labels) or not set(labels) <= set("".join(inputs)):
        raise ValueError(f"[einsum] The output {output!r} must name distinct axes of the inputs.")
    return inputs, labels


def _label_sizes(inputs: Sequence[str], shapes: Sequence[tuple[int, ...]]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for labels, shape in zip(inputs, shapes, strict=True):
        for label, size in zip(labels, shape, strict=True):
            known = sizes.setdefault(label, size)
            # A size of one broadcasts between operands, but not along a diagonal.
            if size != shape[labels.index(label)] or (size != known and 1 not in (size, known)):
                name = label if label.isascii() else "..."
                raise ValueError(f"[einsum] The sizes of {name!r} differ in the shapes {shapes}.")
            if known == 1:
                sizes[label] = size
    return sizes


def _volume(labels: Iterable[str], sizes: dict[str, int]) -> int:
    return math.prod(sizes[label] for label in labels)


def _step(terms: Sequence[frozenset[str]], operands: tuple[int, ...], output: str) -> _Step:
    labels = frozenset[str]().union(*(terms[i] for i in operands))
    needed = set(output).union(*(term for i, term in enumerate(terms) if i not in operands))
    return _Step(operands, labels & needed, labels)


def _operations(step: _Step, sizes: dict[str, int]) -> int:
    per_element = max(len(step.operands) - 1, 1) + (step.kept != step.labels)
    return _volume(step.labels, sizes) * per_element


def _greedy_steps(inputs: Sequence[str], output: str, sizes: dict[str, int]) -> list[_Step]:
    """Joins first the pair that shares a label and frees the most memory."""
    terms = [frozenset(labels) for labels in inputs]
    if len(terms) == 1:
        return [_step(terms, (0,), output)]

    def cost(step: _Step) -> tuple[bool, int, int]:
        first, second = (terms[i] for i in step.operands)
        growth = _volume(step.kept, sizes) - _volume(first, sizes) - _volume(second, sizes)
        return first.isdisjoint(second), growth, _operations(step, sizes)

    steps = []
    while len(terms) > 1:
        pairs = itertools.combinations(range(len(terms)), 2)
        best = min((_step(terms, pair, output) for pair in pairs), key=cost)
        terms = [term for i, term in enumerate(terms) if i not in best.operands] + [best.kept]
        steps.append(best)
    return steps


@functools.lru_cache(maxsize=256)
def _plan(subscripts: str, shapes: tuple[tuple[int, ...], ...]) -> _Plan:
    inputs, output = _parse(subscripts, [len(shape) for shape in shapes])
    sizes = _label_sizes(inputs, shapes)
    return _Plan(inputs, output, sizes, _greedy_steps(inputs, output, sizes))


class _Term(NamedTuple):
    """An array with a label for each axis."""

    value: array
    labels: str

    def axes(self, labels: Iterable[str]) -> list[int]:
        return [self.labels.index(label) for label in labels]

    def without(self, labels: Iterable[str]) -> str:
        return self.labels.translate(dict.fromkeys(map(ord, labels)))

    def simplified(self, sizes: dict[str, int]) -> "_Term":
        """With distinct labels, and without the axes that only broadcast."""
        value, labels = self
        for label in self.labels:
            if labels.count(label) > 1:
                first, last = labels.index(label), labels.rindex(label)
                value = diagonal(value, 0, first, last)
                labels = labels[:first] + labels[first + 1 : last] + labels[last + 1 :] + label
        term = _Term(value, labels)
        stretched = [c for c, size in zip(labels, value.shape, strict=True) if size != sizes[c]]
        if not stretched:
            return term
        return _Term(_native.squeeze(value, term.axes(stretched)), term.without(stretched))

    def summed_to(self, kept: frozenset[str]) -> "_Term":
        dropped = self.without(kept)
        if not dropped:
            return self
        total = _native.reduce("sum", self.value, self.axes(dropped), False)
        return _Term(total, self.without(dropped))

    def arranged(self, labels: str) -> array:
        """The value with its axes in the order of `labels`, and new ones for those it lacks."""
        value = _native.transpose(self.value, self.axes(c for c in labels if c in self.labels))
        missing = [axis for axis, label in enumerate(labels) if label not in self.labels]
        return _native.expand_dims(value, missing) if missing else value


def _multiply(a: _Term, b: _Term, kept: frozenset[str]) -> _Term:
    a, b = a.summed_to(kept.union(b.labels)), b.summed_to(kept.union(a.labels))
    summed = a.without(kept)
    if not summed:
        labels = a.labels + b.without(a.labels)
        return _Term(a.arranged(labels) * b.arranged(labels), labels)
    batch = "".join(label for label in a.without(summed) if label in b.labels)
    product = contract(
        a.value, b.value, a.axes(summed), b.axes(summed), a.axes(batch), b.axes(batch)
    )
    return _Term(product, batch + a.without(b.labels) + b.without(a.labels))


@op
def einsum(subscripts: str, *operands: array, stream: StreamOrDevice = None) -> array:
    """Sums of products in Einstein's notation, such as "bij,bjk->bik".

    Without "->", the result has the labels that occur once, in alphabetical order. "..." stands for
    any further axes, which broadcast.
    """
    values = [as_array(operand) for operand in operands]
    plan = _plan(subscripts, tuple(value.shape for value in values))
    dtype = result_type(*values)
    terms = [
        _Term(_native.cast(value, dtype), labels).simplified(plan.sizes)
        for value, labels in zip(values, plan.inputs, strict=True)
    ]
    for step in plan.steps:
        taken = [terms[i] for i in step.operands]
        terms = [term for i, term in enumerate(terms) if i not in step.operands]
        if len(taken) == 1:
            terms.append(taken[0].summed_to(step.kept))
        else:
            terms.append(_multiply(taken[0], taken[1], step.kept))
    return terms[0].arranged(plan.output)


def einsum_path(subscripts: str, *operands: array) -> tuple[list[tuple[int, ...]], str]:
    """The order in which `einsum` joins its operands, and a report of the cost.

    Each step takes the operands at its positions off the list, and appends their product.
    """
    plan = _plan(subscripts, tuple(as_array(operand).shape for operand in operands))
    naive = _step(
        [frozenset(term) for term in plan.inputs], tuple(range(len(operands))), plan.output
    )
    report = {
        "Complete contraction": subscripts,
        "Naive scaling": len(plan.sizes),
        "Optimized scaling": max(len(step.labels) for step in plan.steps),
        "Naive FLOP count": _operations(naive, plan.sizes),
        "Optimized FLOP count": sum(_operations(step, plan.sizes) for step in plan.steps),
    }
    text = "".join(f"{title:>22}:  {value}\n" for title, value in report.items())
    return [step.operands for step in plan.steps], text
