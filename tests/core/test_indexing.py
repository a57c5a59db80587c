"""Reading, writing and `at`, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import lazulite.core as mx


def assert_same(actual, expected, note=""):
    assert actual.shape == np.shape(expected), note
    assert_array_equal(np.array(actual), expected, err_msg=str(note))


def random_slice(rng, size):
    start, stop = (
        None if rng.random() < 0.5 else int(rng.integers(-size - 2, size + 3)) for _ in range(2)
    )
    return slice(start, stop, [None, None, 1, 2, -1, -3][rng.integers(6)])


def random_index(rng, shape):
    """A NumPy index of every kind of entry; its arrays may fail to broadcast."""
    entries, axis, has_ellipsis = [], 0, False
    while axis < len(shape) and rng.random() < 0.9:
        size = shape[axis]
        kind = rng.choice(["int", "slice", "array", "array", "mask", "none", "bool", "ellipsis"])
        if kind == "none":
            entries.append(None)
        elif kind == "bool":
            entries.append(bool(rng.random() < 0.8))
        elif kind == "ellipsis" and not has_ellipsis:
            has_ellipsis = True
            entries.append(...)
            axis += rng.integers(len(shape) - axis + 1)
        elif kind == "mask":
            rank = rng.integers(1, min(2, len(shape) - axis) + 1)
            entries.append(rng.random(shape[axis : axis + rank]) < 0.5)
            axis += rank
        else:
            if kind == "int" and size:
                entries.append(int(rng.integers(-size, size)))
            elif kind == "array" and size:
                picked = [(), (1,), (2,), (3, 1), (3, 2), (0,)][rng.integers(6)]
                entries.append(np.array(rng.integers(-size, size, picked)))
            else:
                entries.append(random_slice(rng, size))
            axis += 1
    if has_ellipsis:
        entries += [slice(None)] * (len(shape) - axis)
    return tuple(entries)


def in_any_form(rng, entry):
    """The same entry as one of the types that a program may give."""
    if isinstance(entry, np.ndarray):
        forms = [entry, mx.array(entry)] + ([entry.tolist()] if entry.size else [])
    elif isinstance(entry, bool):
        forms = [entry, np.bool_(entry), mx.array(entry)]
    elif isinstance(entry, int):
        forms = [entry, np.int16(entry), mx.array(entry)]
    else:
        return entry
    return forms[rng.integers(len(forms))]


def random_cases(seed, count):
    rng = np.random.default_rng(seed)
    for _ in range(count):
        shape = tuple(rng.choice([0, 1, 2, 3, 4], rng.integers(5), p=[0.04, 0.16, 0.3, 0.3, 0.2]))
        values = rng.integers(-9, 10, shape).astype(np.int32)
        index = random_index(rng, values.shape)
        yield rng, values, index, tuple(in_any_form(rng, entry) for entry in index)


def random_update(rng, shape):
    shape = [size if rng.random() < 0.7 else 1 for size in shape[rng.integers(len(shape) + 1) :]]
    return rng.integers(-3, 4, shape).astype(np.int32)


def selected_shape(values, index):
    try:
        return values[index].shape
    except IndexError:
        return None


def test_random_reads_match_numpy():
    for _, values, index, ours in random_cases(0, 2000):
        if selected_shape(values, index) is None:
            with pytest.raises(ValueError):
                mx.eval(mx.array(values)[ours])
        else:
            assert_same(mx.array(values)[ours], values[index], (values.shape, ours))


def test_random_writes_match_numpy():
    for rng, values, index, ours in random_cases(1, 2000):
        if (shape := selected_shape(values, index)) is not None:
            update = random_update(rng, shape)
            a = mx.array(values)
            before = a[...]
            a[ours] = mx.array(update)
            assert_same(before, values)
            values[index] = update
            assert_same(a, values, (values.shape, ours, update.shape))


@pytest.mark.parametrize("name", ["add", "subtract", "multiply", "maximum", "minimum"])
def test_random_at_updates_match_numpy(name):
    for rng, values, index, ours in random_cases(2, 400):
        if (shape := selected_shape(values, index)) is not None:
            update = random_update(rng, shape)
            a = mx.array(values)
            result = getattr(a.at[ours], name)(mx.array(update))
            assert_same(a, values)
            places = np.arange(values.size).reshape(values.shape)[index]
            flat = values.flatten()
            getattr(np, name).at(flat, np.ravel(places), np.broadcast_to(update, shape).ravel())
            assert_same(result, flat.reshape(values.shape), (values.shape, ours, update.shape))


def test_at_divides_once_for_each_occurrence():
    assert mx.array([18.0, 5.0]).at[[0, 0]].divide(3).tolist() == [2, 5]
    big = 2**60 + 1
    assert mx.array([18, big], mx.int64).at[[0, 0]].divide(2).tolist() == [4, big]
    assert mx.array([7.0, 5.0], mx.float16).at[1:].divide(2).tolist() == [7, 2.5]


def test_at_keeps_the_dtype_and_needs_an_index():
    assert mx.array([3], mx.uint8).at[[0]].subtract(1).tolist() == [2]
    assert mx.array([3]).at[...].add(1.5).dtype is mx.int32
    with pytest.raises(ValueError, match="Expected an index"):
        mx.zeros(2).at.add(1)


def test_assignment_converts_values_straight_to_the_dtype():
    a = mx.zeros(3, mx.float64)
    a[[0]] = 0.1
    a[[False, True, False]] = [0.2]
    assert a.at[[2]].add(0.3).tolist() == [0.1, 0.2, 0.3]


def test_a_value_may_have_extra_leading_axes_of_size_one():
    a = mx.zeros(3)
    a[[0, 2]] = mx.array([[[1.0, 2.0]]])
    assert a.tolist() == [1, 0, 2]
    with pytest.raises(ValueError):
        a[[0, 2]] = mx.ones((2, 2))


def test_a_mask_takes_as_many_rows_as_it_needs():
    a = mx.zeros(3)
    a[mx.array([True, False, True])] = mx.array([1.0, 2.0, 3.0])
    assert a.tolist() == [1, 0, 2]
    with pytest.raises(mx.OutOfRangeError):
        a[mx.array([True, True, True])] = mx.array([1.0, 2.0])
        mx.eval(a)
    with pytest.raises(ValueError, match="Cannot assign"):
        mx.zeros((2, 1))[mx.array([True, False])] = mx.ones(3)


@pytest.mark.parametrize(
    "index",
    [2, -3, [2], [[0], [-3]], ([0], 3), (0, [3]), ([0], 0, 0), [True], (..., [True, False])],
    ids=str,
)
def test_out_of_range_is_an_index_error_and_a_value_error(index):
    a = mx.zeros((2, 3))
    with pytest.raises(IndexError) as caught:
        mx.eval(a[index])
    assert isinstance(caught.value, ValueError)
    with pytest.raises(mx.OutOfRangeError):
        a[index] = 1
        mx.eval(a)


@pytest.mark.parametrize("index", [1.0, "a", [0.5], np.zeros(1), {0}, ([0], ..., ...)], ids=str)
def test_other_indices_are_refused(index):
    with pytest.raises(ValueError, match=r"\[index\]"):
        mx.zeros((2, 3))[index]


def test_nonzero_and_where_match_numpy():
    rng = np.random.default_rng(3)
    for shape in [(0,), (1,), (70,), (3, 0), (4, 5), (2, 3, 4)]:
        for density in (0, 0.4, 1):
            values = np.where(rng.random(shape) < density, rng.choice([0.5, np.nan], shape), 0)
            for found in (mx.nonzero(mx.array(values)), mx.where(mx.array(values))):
                assert [axis.tolist() for axis in found] == [i.tolist() for i in values.nonzero()]
    with pytest.raises(ValueError, match="one axis or more"):
        mx.nonzero(mx.array(1))
    with pytest.raises(TypeError, match="both"):
        mx.where(mx.array([True]), 1)


@pytest.mark.parametrize("transform", ["compile", "vmap"])
def test_shapes_that_depend_on_values_are_refused_under_transforms(transform):
    for function in (lambda x: x[x > 0], mx.nonzero, mx.where, lambda x: x.at[x > 0].add(1)):
        with pytest.raises(ValueError, match="depends on values"):
            getattr(mx, transform)(function)(mx.ones((2, 3)))


def test_masked_assignment_works_under_transforms():
    def update(x):
        x = x[...]
        x[x < 0] = 0
        x[x > 1] = mx.array([10.0, 20.0])
        return x

    x = mx.array([[-1.0, 2.0, 3.0], [2.0, 0.5, -4.0]])
    assert mx.vmap(update)(x).tolist() == [[0, 10, 20], [10, 0.5, 0]]
    assert mx.compile(update)(x[0]).tolist() == [0, 10, 20]


def test_gradients_flow_through_selection():
    v = mx.array([1.0, 5.0, -2.0])
    assert mx.grad(lambda v: v[mx.argmax(v)])(v).tolist() == [0, 1, 0]
    assert mx.grad(lambda v: (v[v > 0] ** 2).sum())(v).tolist() == [2, 10, 0]
    assert mx.grad(lambda v: v[[0, 0, 2]].sum())(v).tolist() == [2, 0, 1]


def test_an_indexed_write_reuses_the_memory():
    cache = mx.zeros((4, 256, 64))
    mx.eval(cache)
    before = mx.get_copied_bytes()
    for step in range(3):
        cache[1, mx.array([step, 200])] = 1.0
        mx.eval(cache)
    assert mx.get_copied_bytes() == before
    assert cache.sum().item() == 4 * 64
