"""Mistakes that array libraries are known to make."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lazulite.core as mx


@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16], ids=str)
def test_half_precision_does_not_stall_or_overflow(dtype):
    ones = mx.ones((16384, 2), dtype)
    assert ones.sum(0).tolist() == ones.cumsum(0)[-1].tolist() == [16384, 16384]
    assert mx.vecdot(ones, ones, 0).tolist() == [16384, 16384]
    assert mx.softmax(ones, 0)[0].tolist() == [2**-14, 2**-14]
    large = mx.tile(mx.array([512, 1536], dtype), 50000)
    assert large.mean().dtype is large.std().dtype is dtype
    assert (large.mean().item(), large.std().item()) == (1024, 512)
    assert (large / 8).var().item() == 4096
    assert mx.median(mx.array([2**15, 2**15], dtype)).item() == 2**15
    assert mx.round(mx.array(3072, dtype), 2).item() == 3072


def test_float64_keeps_every_digit():
    tenth = mx.array([0.1], mx.float64)
    zero = mx.zeros(1, mx.float64)
    for result in [
        mx.full(1, 0.1, mx.float64),
        mx.full_like(zero, 0.1),
        mx.pad(zero, (1, 0), constant_values=0.1)[:1],
        mx.clip(zero, 0.1, None),
        mx.where(mx.array([False]), zero, 0.1),
        mx.nan_to_num(zero / 0, nan=0.1),
        mx.round(tenth + 0.001, 1),
        mx.put_along_axis(zero, mx.array([0]), 0.1, 0),
        mx.arange(0.1, 1, dtype=mx.float64),
        mx.addmm(zero + 1, zero[None], zero, beta=0.1),
        mx.mean(tenth),
        mx.median(tenth),
    ]:
        assert result.dtype is mx.float64
        assert result.item() == 0.1
    values = 1e8 + np.random.default_rng(0).random(101)
    assert_allclose(mx.var(mx.array(values, mx.float64)).item(), values.var(), rtol=1e-12)
    assert not mx.isclose(tenth, 0.1 + 1e-12, rtol=0, atol=1e-13).item()


@pytest.mark.parametrize("number", [np.int64, np.uint8, np.array, mx.array])
def test_integer_objects_work_as_ints(number):
    a = mx.arange(12.0).reshape(3, 4)
    for call in [
        lambda n: mx.zeros(n(2)),
        lambda n: mx.full((n(2), 1), 3),
        lambda n: mx.arange(n(1), n(4)),
        lambda n: mx.linspace(0, 1, n(3)),
        lambda n: mx.eye(n(2), n(3), n(1)),
        lambda n: mx.reshape(a, (n(2), -1)),
        lambda n: mx.broadcast_to(a, [n(2), 3, 4]),
        lambda n: mx.expand_dims(a, n(1)),
        lambda n: mx.moveaxis(a, n(1), n(0)),
        lambda n: mx.swapaxes(a, n(1), n(0)),
        lambda n: mx.stack(mx.split(a, n(2), n(1)), n(1)),
        lambda n: mx.repeat(a, n(2), n(0)),
        lambda n: mx.tile(a, n(2)),
        lambda n: mx.roll(a, n(1), n(1)),
        lambda n: mx.pad(a, (n(1), n(2))),
        lambda n: mx.sum(a, n(1)),
        lambda n: mx.var(a, (n(1),), ddof=n(1)),
        lambda n: mx.argmax(a, n(1)),
        lambda n: mx.cumsum(a, n(1)),
        lambda n: mx.sort(mx.topk(a, n(2), n(1))),
        lambda n: mx.take(a, n(2), n(1)),
        lambda n: mx.diagonal(a, n(1)),
        lambda n: mx.tril(a, n(1)),
        lambda n: mx.tensordot(a, a, n(2)),
        lambda n: a[n(1), n(1) : n(3)],
    ]:
        assert call(number).tolist() == call(int).tolist()


def test_a_bad_axis_is_out_of_range():
    a = mx.zeros((2, 3))
    names = "sum mean var median logsumexp softmax argmax cumsum sort flip squeeze unstack diff"
    calls = [lambda axis, name=name: getattr(mx, name)(a, axis=axis) for name in names.split()]
    calls += [
        lambda axis: mx.take(a, 0, axis),
        lambda axis: mx.split(a, 1, axis),
        lambda axis: mx.concatenate([a, a], axis),
        lambda axis: mx.moveaxis(a, 0, axis),
        lambda axis: mx.diagonal(a, 0, 0, axis),
        lambda axis: mx.roll(a, 1, axis),
    ]
    for call in calls:
        for axis in (2, -3):
            with pytest.raises(mx.OutOfRangeError):
                call(axis)


def test_indices_past_the_end_are_out_of_range():
    a, past = mx.zeros((2, 3)), mx.array([[3]])
    for call in [
        lambda: mx.take(a, 6),
        lambda: mx.take(a, past, 1),
        lambda: mx.take_along_axis(a, past, 1),
        lambda: mx.put_along_axis(a, past, 1.0, 1),
        lambda: mx.slice(a, mx.array([2]), [1], (2, 2)),
        lambda: mx.slice_update(a, mx.ones((2, 2)), mx.array([2]), [1]),
    ]:
        with pytest.raises(mx.OutOfRangeError):
            mx.eval(call())


def test_nan_is_ordered_as_in_numpy():
    values = np.array([2, np.nan, -np.inf, 1, np.nan], np.float32)
    a = mx.array(values)
    for name in ["sort", "argmax", "argmin", "max", "min", "median"]:
        assert_array_equal(getattr(mx, name)(a), getattr(np, name)(values))
    for side in ("left", "right"):
        expected = np.searchsorted(np.sort(values), values, side)
        assert_array_equal(mx.searchsorted(mx.sort(a), a, side), expected)


def test_integers_are_not_rounded_or_wrapped_on_the_way():
    big = 2**60
    assert mx.round(mx.array([big + 49, 15, 25, -15], mx.int64), -1).tolist() == [
        round(number, -1) for number in (big + 49, 15, 25, -15)
    ]
    assert mx.isclose(mx.array(1, mx.uint8), mx.array(2, mx.uint8), atol=1).item()
    assert mx.mean(mx.array([2**30] * 4)).item() == 2**30
    with pytest.raises(ValueError, match="300"):
        mx.full(2, 300, mx.uint8)
    with pytest.raises(ValueError, match="-1"):
        mx.zeros(2, mx.uint8)[[0]] = -1


def test_the_deviation_of_constant_data_has_a_zero_gradient():
    for size in (1, 3, 300):
        deviation, gradient = mx.value_and_grad(mx.std)(mx.full(size, 0.1))
        assert (deviation.item(), gradient.tolist()) == (0, [0] * size)


def test_shapeless_compilation_follows_the_sizes():
    rng = np.random.default_rng(0)
    for function in [
        lambda x: x.mean(),
        lambda x: x.var(0, ddof=1),
        lambda x: mx.softmax(x, 0) + mx.logsumexp(x),
        lambda x: mx.ones_like(x),
        lambda x: mx.tril(x),
        lambda x: mx.take_along_axis(x, mx.argsort(x), -1),
        lambda x: mx.sort(mx.topk(x, 2)),
        lambda x: mx.einsum("ij,kj->ik", x, x),
        lambda x: mx.kron(x, x),
        lambda x: mx.flip(mx.diff(x)),
        lambda x: mx.split(x, 2)[1],
        lambda x: mx.pad(x, 1),
        lambda x: mx.roll(x, 1, 1),
        lambda x: mx.repeat(x, 2, 0),
        lambda x: mx.median(x, 1),
        lambda x: mx.trace(x),
        lambda x: sum(x),
    ]:
        compiled = mx.compile(function, shapeless=True)
        for shape in [(2, 3), (4, 6), (2, 2)]:
            x = mx.array(rng.random(shape))
            assert compiled(x).shape == function(x).shape
            assert_allclose(compiled(x), function(x), rtol=1e-6)
