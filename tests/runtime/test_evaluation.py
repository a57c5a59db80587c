"""Laziness, handles, deep graphs and failures."""

import weakref

import numpy as np
import pytest

import lazulite.core as mx
from lazulite import _native


def test_nothing_is_computed_until_it_is_asked_for():
    before = mx.get_active_memory()
    pending = mx.ones((1000, 1000)) * 2
    assert mx.get_active_memory() - before < 1000
    mx.eval({"nested": [(pending,)], "ignored": "text"})
    assert mx.get_active_memory() - before >= 4_000_000


def test_updates_rebind_the_handle_and_leave_earlier_values_alone():
    a = mx.arange(4.0)
    identity, head, pending = id(a), a[:2], a * 10
    a += 1
    a[0] = 100
    assert id(a) == identity
    assert a.tolist() == [100, 2, 3, 4]
    assert head.tolist() == [0, 1]
    assert pending.tolist() == [0, 10, 20, 30]


@pytest.mark.parametrize(
    "unchanged",
    [lambda a: a.astype(a.dtype), lambda a: a[...], lambda a: +a, mx.array, lambda a: a.reshape(3)],
)
def test_an_op_that_changes_nothing_gives_a_new_handle(unchanged):
    a = mx.zeros(3)
    b = unchanged(a)
    b[0] = 1
    assert a.tolist() == [0, 0, 0]


def test_handles_can_be_subclassed_and_weakly_referenced():
    class Tagged(mx.array):
        pass

    a = Tagged([1, 2])
    a.tag = "mine"
    reference = weakref.ref(a)
    assert (a + 1).tolist() == [2, 3]
    del a
    assert reference() is None
    assert mx.array.__new__(mx.array).size == 0


def chain(length):
    x = one = mx.array(1, mx.int32)
    for _ in range(length):
        x = x + one
    return x


def test_a_million_nodes_are_evaluated_without_recursion():
    assert chain(1_000_000).item() == 1_000_001


def test_a_million_nodes_are_destroyed_without_recursion():
    before = mx.get_active_memory()
    x = mx.array(1.0)
    for step in range(1_000_000):
        x = x * x if step % 2 else x + 1
    assert mx.get_active_memory() > before + 1_000_000
    del x
    assert mx.get_active_memory() <= before


def test_the_outputs_of_one_node_can_be_asked_for_or_dropped_separately():
    matrix = mx.array([[1.0, 2.0], [4.0, 4.0]])
    packed, swaps = mx.linalg.lu_factor(matrix)
    assert swaps.tolist() == [1, 1]
    assert packed.tolist() == [[4, 4], [0.25, 1]]
    assert (mx.linalg.lu_factor(matrix)[0] + 1).tolist() == [[5, 5], [1.25, 2]]


def test_a_failure_leaves_finished_work_valid_and_happens_again():
    values = mx.arange(100_000) * 2
    doubled = values + values
    bad = doubled[mx.array([100_000])]
    for _ in range(2):
        with pytest.raises(mx.OutOfRangeError, match="100000"):
            mx.eval(bad)
    np.testing.assert_array_equal(doubled, np.arange(100_000) * 4)


def test_a_failed_update_has_not_written_over_its_donated_target():
    indices = np.array([0, 1, 9], np.int32)
    target = mx.arange(4.0) + 1
    mx.eval(target)
    target = target.at[mx.from_dlpack(indices)].add(10)
    with pytest.raises(mx.OutOfRangeError):
        mx.eval(target)
    indices[2] = 2  # The node reads this memory, so the same node can now succeed.
    assert target.tolist() == [11, 12, 13, 4]


def test_a_failed_plan_goes_on_from_where_it_stopped():
    indices = np.array([9], np.int32)
    plan = mx.compile(lambda x, i: mx.cumsum(x + 1)[i])
    result = plan(mx.arange(4.0), mx.from_dlpack(indices))
    with pytest.raises(mx.OutOfRangeError):
        mx.eval(result)
    indices[0] = 3
    assert result.tolist() == [10]


class Routine:
    def __init__(self, function):
        self.function = function

    def output_types(self, inputs):
        return inputs

    def __call__(self, x):
        return [self.function(x)]


def test_a_host_node_may_evaluate_arrays_that_its_caller_is_waiting_for():
    x = mx.arange(3.0)
    later = []
    (hosted,) = _native.host(Routine(lambda a: np.asarray(a) + later[0].sum().item()), [x])
    later.append(mx.exp(x * 0) * 2)
    assert (hosted + later[0]).tolist() == [8, 9, 10]


def test_a_host_node_that_asks_for_its_own_result_is_refused():
    (own,) = _native.host(Routine(lambda a: own.tolist()), [mx.zeros(1)])
    with pytest.raises(ValueError, match="while it was being computed"):
        mx.eval(own)


def test_offsets_reach_past_two_to_the_31(tmp_path):
    size = 2**31 + 4096
    with open(tmp_path / "sparse", "w+b") as file:
        file.seek(size - 1)
        file.write(b"\x07")
        file.flush()
        mapped = _native.map_file(file.fileno(), "sparse")
    assert mapped.size == size
    assert mapped[-1].item() == 7
    assert mapped[mx.array([0, size - 1])].tolist() == [0, 7]
    assert (mapped.reshape(-1, 4096)[::-4096, -1] + 1).sum().item() == 7 + 129


def test_a_container_that_holds_itself_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(RecursionError):
        mx.eval(loop)
    with pytest.raises(ValueError, match="64 axes"):
        mx.array(loop)
