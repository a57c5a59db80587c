"""Random programs: arrays behave as values, and fusion changes no bit."""

import operator
import random

import numpy as np
import pytest

import lazulite.core as mx
from lazulite import _native
from ops.checks import assert_same_bits
from ops.dtypes import FLOATS
from ops.inputs import LAYOUTS, ordinary, sprinkled, to_array


class Program:
    """Applies each random step to arrays and to NumPy copies of them, which share nothing.

    Small integers keep the arithmetic exact, so any difference is a wrong read or a stray write.
    """

    def __init__(self, seed, side):
        self.random, self.side = random.Random(seed), side
        self.numbers = np.random.default_rng(seed)
        self.pairs, self.exports, self.log = [], [], []

    def run(self, length):
        steps = [self.create, self.forget, self.evaluate, self.export, self.join, self.reduce]
        steps += 2 * [self.view, self.combine, self.augment, self.assign, self.scatter]
        for _ in range(length):
            step = self.random.choice(steps) if self.pairs else self.create
            self.log.append(step.__name__)
            step()
        for got, wanted in self.pairs + self.exports:
            np.testing.assert_array_equal(np.array(got), wanted, " ".join(self.log), strict=True)

    def fresh(self, shape):
        values = self.numbers.integers(-9, 10, shape, np.int32)
        return mx.array(values), values

    def keep(self, array, model):
        self.pairs.append((array, np.array(model, np.int32)))

    def pick(self):
        """Sometimes for the last time, which lets the buffer be reused."""
        place = self.random.randrange(len(self.pairs))
        last_use = len(self.pairs) > 2 and self.random.random() < 0.3
        return self.pairs.pop(place) if last_use else self.pairs[place]

    def operand(self, shape):
        """Something that broadcasts to `shape`: if possible, a view of a live array."""
        fitting = [pair for pair in self.pairs if pair[1].ndim == len(shape)]
        fitting = [pair for pair in fitting if np.all(np.greater_equal(pair[1].shape, shape))]
        if not fitting or self.random.random() < 0.2:
            return self.fresh(shape[self.random.randint(0, len(shape)) :])
        array, model = self.random.choice(fitting)
        turned = tuple(slice(None, None, self.random.choice([1, 1, -1])) for _ in shape)
        corner = tuple(map(slice, shape))
        return array[turned][corner], model[turned][corner].copy()

    def index(self, shape):
        def entry(size):
            if size and self.random.random() < 0.2:
                return self.random.randrange(-size, size)
            start = self.random.choice([None, None, self.random.randint(-size, size)])
            return slice(start, None, self.random.choice([1, 1, 2, -1]))

        return tuple(entry(size) for size in shape[: self.random.randint(0, len(shape))])

    def create(self):
        sizes = [self.side, self.random.choice([self.side, self.side + 1]), 2]
        self.keep(*self.fresh(sizes[: self.random.choice([1, 2, 2, 2, 3])]))

    def forget(self):
        self.pairs.pop(self.random.randrange(len(self.pairs)))

    def evaluate(self):
        chosen = [array for array, _ in self.pairs if self.random.random() < 0.5]
        self.random.choice([mx.eval, mx.async_eval])(chosen)

    def export(self):
        array, model = self.pick()
        self.exports.append((np.asarray(array), model.copy()))

    def view(self):
        array, model = self.pick()
        index = self.index(model.shape)
        views = [
            lambda xp, a: a[index],
            lambda xp, a: a.T,
            lambda xp, a: a.reshape(a.shape[::-1]),
            lambda xp, a: a.astype(xp.int32),
            lambda xp, a: xp.broadcast_to(a[:1], a.shape) if a.ndim else a[None],
        ]
        view = self.random.choice(views)
        self.keep(view(mx, array), view(np, model))

    def combine(self):
        array, model = self.pick()
        other, other_model = self.operand(model.shape)
        name = self.random.choice(["add", "subtract", "multiply", "maximum"])
        self.keep(getattr(mx, name)(array, other), getattr(np, name)(model, other_model))

    def augment(self):
        array, model = self.random.choice(self.pairs)
        other, other_model = self.operand(model.shape)
        update = self.random.choice([operator.iadd, operator.isub, operator.imul, operator.ixor])
        assert update(array, other) is array
        update(model, other_model)

    def assign(self):
        array, model = self.random.choice(self.pairs)
        index = self.index(model.shape)
        other, other_model = self.operand(model[index].shape)
        if self.random.random() < 0.5:
            array[index], model[index] = other, other_model
        else:
            array[index] += other
            model[index] += other_model

    def scatter(self):
        array, model = self.pick()
        if model.ndim and len(model):
            rows = self.numbers.integers(0, len(model), 3)
            other, other_model = self.operand(model[rows].shape)
            result = model.copy()
            np.add.at(result, rows, np.broadcast_to(other_model, model[rows].shape))
            self.keep(array.at[mx.array(rows)].add(other), result)
            self.keep(array[mx.array(rows)], model[rows])

    def join(self):
        array, model = self.pick()
        if model.ndim:
            self.keep(mx.concatenate([array[1:], array[:1]]), np.roll(model, -1, 0))

    def reduce(self):
        array, model = self.pick()
        if model.ndim:
            name = self.random.choice(["sum", "cumsum", "sort"])
            axis = self.random.randrange(model.ndim)
            self.keep(getattr(mx, name)(array, axis), getattr(np, name)(model, axis))


@pytest.mark.parametrize(("side", "count"), [(3, 300), (37, 60), (300, 6)])
def test_arrays_behave_as_values(side, count):
    for seed in range(count):
        try:
            Program(seed, side).run(40)
        except Exception as error:
            error.add_note(f"Program({seed}, {side})")
            raise


UNARY = ["abs", "exp", "tanh", "sigmoid", "sin", "sqrt", "square", "log1p", "erf", "sign", "round"]
BINARY = ["add", "add", "subtract", "multiply", "multiply", "divide", "maximum", "less", "power"]


def elementwise_program(seed, shape, length):
    """Some results of a random graph of elementwise ops, over mixed dtypes, shapes and layouts."""
    choose, numbers = random.Random(seed), np.random.default_rng(seed)
    dtypes = choose.choice([["float32"], ["bfloat16"], ["float16", "float32"], [*FLOATS, "int32"]])
    values = []
    for part in (shape, shape, shape[1:], (shape[0], 1), ()):
        dtype, fill = choose.choice(dtypes), choose.choice([ordinary, sprinkled(np.inf, -0.0)])
        values.append(to_array(mx, fill(numbers, part, dtype), dtype, choose.choice(LAYOUTS)))
    for _ in range(length):
        a, b, c = choose.choice(values[-3:]), choose.choice(values), choose.choice(values)
        kind = choose.random()
        if kind < 0.25:
            result = getattr(mx, choose.choice(UNARY))(a)
        elif kind < 0.75:
            result = getattr(mx, choose.choice(BINARY))(a, choose.choice([b, b, 0.1, 3]))
        elif kind < 0.85:
            result = mx.where(mx.isfinite(a) & (a > b), a, c)
        elif kind < 0.95:
            result = a.astype(getattr(mx, choose.choice(dtypes)))
        else:
            result = a - a.max() if kind < 0.98 or not a.ndim else a[::-1]
        values.append(result)
    return [values[-1], *choose.sample(values, 3)]


def evaluated(fused, *program):
    former = _native.set_fusion(fused)
    try:
        results = elementwise_program(*program)
        mx.eval(results)
        return results
    finally:
        _native.set_fusion(former)


@pytest.mark.parametrize(
    ("shape", "length", "count"),
    [((3, 5), 12, 150), ((3, 5), 300, 10), ((5, 1031), 25, 30), ((389, 401), 15, 4)],
)
def test_fusion_changes_no_bit(shape, length, count, instruction_set):
    for seed in range(count):
        program = seed, shape, length
        try:
            assert_same_bits(mx, evaluated(True, *program), evaluated(False, *program))
        except Exception as error:
            error.add_note(f"elementwise_program{program}")
            raise
