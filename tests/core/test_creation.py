import numpy as np
import pytest

import lazulite.core as mx


def test_memory_is_shared_only_on_request():
    source = np.arange(6, dtype=np.float32).reshape(2, 3).T
    shared = [mx.asarray(source, copy=False), mx.from_dlpack(source)]
    copied = [
        mx.array(source),
        mx.asarray(source),
        mx.asarray(memoryview(source)),
        mx.asarray(source, copy=True),
        mx.asarray(source, mx.int32),
        mx.from_dlpack(source, copy=True),
    ]
    source[0, 1] = 9
    assert [a[0, 1].item() for a in shared + copied] == [9] * 2 + [3] * 6


@pytest.mark.parametrize(
    "read",
    [
        mx.asarray,
        lambda buffer: mx.asarray(buffer, mx.int32),
        lambda buffer: mx.asarray([buffer])[0],
        lambda buffer: mx.zeros(1, mx.int32) + buffer,
        lambda buffer: mx.arange(3)[buffer],
        lambda buffer: mx.take(mx.arange(3), buffer),
        lambda buffer: mx.full(1, buffer),
        lambda buffer: mx.concatenate([buffer]),
    ],
)
def test_a_buffer_may_be_refilled_before_its_results_are_evaluated(read):
    buffer, results = np.zeros(1, np.int32), []
    for value in range(3):
        buffer[:] = value
        results.append(read(buffer))
    assert [result.item() for result in results] == [0, 1, 2]


def test_asarray_refuses_a_forbidden_copy():
    for source, dtype in [([1], None), (np.ones(2), None), (mx.ones(2), mx.int32)]:
        with pytest.raises(ValueError, match="copy"):
            mx.asarray(source, dtype, copy=False)


def test_asarray_gives_a_handle_of_its_own():
    a = mx.zeros(2)
    b = mx.asarray(a)
    b += 1
    assert a.tolist() == [0, 0]


def test_float64_arrives_on_request_or_through_dlpack():
    source = np.array([0.1])
    assert mx.asarray(source).dtype is mx.float32
    assert mx.asarray(source, mx.float64, copy=False).item() == 0.1
    assert mx.from_dlpack(source).item() == 0.1
    with pytest.raises(TypeError, match="DLPack"):
        mx.from_dlpack([0.1])


def test_objects_can_stand_in_for_arrays():
    class Wrapper:
        def __mlx_array__(self):
            return mx.array([1, 2])

    assert isinstance(Wrapper(), mx.ArrayLike)
    assert mx.sum(Wrapper()).item() == 3
    assert mx.add(Wrapper(), 1).tolist() == [2, 3]


@pytest.mark.parametrize(
    "args",
    [(5,), (-3,), (2, 11, 4), (9, -4, -3), (2**60, 2**60 + 7, 2), (-(2**63), 2**63 - 1, 2**62)],
    ids=str,
)
def test_integer_ranges_are_exact(args):
    assert mx.arange(*args).tolist() == list(range(*args))


def test_arange_forms_and_dtypes():
    assert mx.arange(5, step=2).tolist() == mx.arange(stop=5, step=2).tolist() == [0, 2, 4]
    assert mx.arange(5, 2, mx.float16).tolist() == [0, 2, 4]
    assert [mx.arange(*args).dtype for args in [(3,), (3.0,), (0, 1, 2**31)]] == [
        mx.int32,
        mx.float32,
        mx.int64,
    ]
    assert mx.arange(0, 5, mx.inf).tolist() == [0]
    assert mx.arange(-1, 3, 0.9, mx.int32).tolist() == np.arange(-1, 3, 0.9, np.int32).tolist()
    for args in [(0, 3, 0), (mx.inf,), (0, 1, mx.nan), (0, 1e300), (0, 2, 1, mx.bool_)]:
        with pytest.raises(ValueError, match=r"\[arange\]"):
            mx.arange(*args)


def test_linspace_ends_exactly():
    for num in range(2, 60):
        samples = mx.linspace(0.1, 1.0, num, dtype=mx.float64).tolist()
        assert (samples[0], samples[-1]) == (0.1, 1.0)
    assert mx.linspace(0, 49, 50, dtype=mx.int32).tolist() == list(range(50))
