"""Counts that pass the range of int32. Broadcast arrays make them without the memory."""

import pytest

import lazulite.core as mx


def test_a_count_past_two_to_the_31():
    size = 2**31 + 3
    assert mx.count_nonzero(mx.broadcast_to(mx.array(True), (size,))).item() == size


@pytest.mark.parametrize("count", [mx.sum, mx.count_nonzero])
def test_the_dtype_of_a_count_holds_the_number_of_elements(count):
    def counted(shape, axis, **options):
        result = count(mx.broadcast_to(mx.array(True), shape), axis, **options)
        return result.dtype, result.shape

    assert counted((2**31 - 1,), None) == (mx.int32, ())
    assert counted((2**31,), None) == (mx.int64, ())
    assert counted((2**16, 3, 2**16), 2) == (mx.int32, (2**16, 3))
    assert counted((2**16, 3, 2**16), (-1, 0)) == (mx.int64, (3,))
    assert counted((1, 2**16, 2**16), None, keepdims=True) == (mx.int64, (1, 1, 1))


def test_other_counts_widen_too():
    many = mx.broadcast_to(mx.array(True), (2**31,))
    assert mx.cumsum(many).dtype is mx.unique(many, 1, return_counts=True)[1].dtype is mx.int64
    ones = mx.broadcast_to(mx.array(1), (2**33,))
    assert mx.searchsorted(ones, 2).item() == 2**33


def test_a_shapeless_count_refuses_to_wrap_around():
    count = mx.compile(mx.count_nonzero, shapeless=True)
    assert count(mx.ones(3, mx.bool_)).item() == 3
    with pytest.raises(ValueError, match="int32"):
        count(mx.broadcast_to(mx.array(True), (2**31,)))
