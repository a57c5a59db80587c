"""Donation, release, pinning and the allocator's counters."""

import gc

import numpy as np
import pytest

import lazulite.core as mx
from lazulite import _native

COUNT = 1 << 18
BYTES = 4 * COUNT


def evaluated(array):
    mx.eval(array)
    return array


def address(array):
    return np.asarray(array).ctypes.data


def extra_peak(*arrays):
    """The most memory that evaluating them takes beyond what is active now, in whole arrays."""
    gc.collect()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    mx.eval(arrays)
    return round(max(mx.get_peak_memory() - before, 0) / BYTES)


def test_an_elementwise_chain_reuses_its_dead_input():
    x = evaluated(mx.ones(COUNT))
    where = address(x)
    x = mx.exp(x * 2) + 1
    assert extra_peak(x) == 0
    assert address(x) == where


def test_an_input_that_is_still_held_is_not_reused():
    x = evaluated(mx.ones(COUNT))
    view = evaluated(x[1:])
    x = evaluated(x + 1)
    assert view.max().item() == 1


def test_an_output_does_not_take_an_input_that_the_program_reads_later():
    x = evaluated(mx.arange(COUNT, dtype=mx.float32))
    early = x + 1
    late = early * 2 + x
    del x
    mx.eval(early, late)
    np.testing.assert_array_equal(late, np.arange(COUNT) * 3 + 2)


def test_inputs_are_released_as_each_node_finishes():
    x = evaluated(mx.ones(COUNT))
    for _ in range(20):
        x = mx.cummax(x)
    assert extra_peak(x) == 1


@pytest.mark.parametrize(
    "update",
    [
        lambda a, i: a.__setitem__(slice(i, i + 4), 1.0),
        lambda a, i: a.__setitem__(mx.array([i, i + 7]), 1.0),
        lambda a, i: _native.rebind(a, mx.slice_update(a, mx.ones(4), mx.array([i]), (0,))),
    ],
)
def test_updates_happen_in_place(update):
    a = evaluated(mx.zeros(COUNT))
    before = mx.get_copied_bytes()
    for i in range(5):
        update(a, i)
        mx.eval(a)
    assert mx.get_copied_bytes() == before

    held = mx.array(a)
    update(a, 100)
    mx.eval(a)
    assert mx.get_copied_bytes() == before + BYTES
    assert held[100].item() == 0


def test_a_reader_runs_before_the_update_that_follows_it():
    a = evaluated(mx.ones(COUNT))
    total = a[:10].sum()
    a[:10] = 5
    before = mx.get_copied_bytes()
    mx.eval(a, total)
    assert mx.get_copied_bytes() == before
    assert total.item() == 10


def test_a_plan_takes_over_its_dead_inputs():
    step = mx.compile(lambda state, i: mx.slice_update(state * 2, mx.ones(1), i, (0,)))
    state = evaluated(mx.ones(COUNT))
    state = step(state, mx.array([3]))
    assert extra_peak(state) == 0
    assert state[:5].tolist() == [2, 2, 2, 1, 2]


def test_a_plan_keeps_no_wide_copy_of_a_captured_weight():
    weight = evaluated(mx.ones((1024, 1024), mx.bfloat16))
    before = mx.get_active_memory()
    plan = mx.compile(lambda x: x @ weight.T)
    assert plan(mx.ones((1, 1024)))[0, 0].item() == 1024
    assert mx.get_active_memory() - before < BYTES


def test_the_gradient_of_cross_entropy_takes_the_place_of_its_logits():
    logits = evaluated(mx.zeros((512, 512)))
    targets = mx.arange(512)
    gradient = mx.grad(lambda x: mx.fast.cross_entropy(x, targets).sum())(logits)
    del logits
    assert extra_peak(gradient) == 0
    np.testing.assert_allclose(gradient, 1 / 512 - np.eye(512))


def test_an_export_pins_its_memory():
    x = evaluated(mx.ones(COUNT))
    exported = np.asarray(x)
    x += 1
    mx.eval(x)
    assert exported.max() == 1


def test_foreign_and_mapped_memory_is_never_written(tmp_path):
    source = np.ones(COUNT, np.float32)
    mx.eval(mx.from_dlpack(source) + 1)
    assert source.max() == 1

    path = tmp_path / "bytes"
    path.write_bytes(bytes(COUNT))
    with open(path, "rb") as file:
        mapped = _native.map_file(file.fileno(), "bytes")
    before = mx.get_active_memory()
    mapped = evaluated(mapped + 1)
    assert mx.get_active_memory() - before >= COUNT
    assert mapped[0].item() == 1
    assert path.read_bytes() == bytes(COUNT)


def test_freed_memory_is_cached_up_to_the_limit():
    gc.collect()
    mx.clear_cache()
    active = mx.get_active_memory()
    mx.eval(mx.zeros(COUNT))
    assert mx.get_active_memory() == active
    assert mx.get_cache_memory() >= BYTES

    former = mx.set_cache_limit(BYTES // 2)
    try:
        mx.eval(mx.zeros(COUNT))
        assert mx.get_cache_memory() <= BYTES // 2
    finally:
        assert mx.set_cache_limit(former) == BYTES // 2


def test_blocks_of_sizes_out_of_use_do_not_pile_up():
    gc.collect()
    mx.clear_cache()
    sizes = [int(1.2**power) << 20 for power in range(20)]
    for size in sizes:
        mx.eval(mx.zeros(size, mx.uint8))
    allowance = 1.25 * (mx.get_active_memory() + sizes[-1]) + (32 << 20)
    assert mx.get_cache_memory() <= allowance < sum(sizes)


def test_attention_takes_memory_linear_in_the_length():
    q = evaluated(mx.random.normal((1, 1, 4096, 16)))
    # The scores alone would be 64 such arrays.
    assert extra_peak(mx.fast.scaled_dot_product_attention(q, q, q, scale=1.0)) <= 4


@pytest.mark.parametrize("rows", [1, 64])
@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float32])
def test_a_weight_is_neither_transposed_nor_widened_in_memory(rows, dtype):
    # Sums of whole numbers are exact in any order, and bfloat16 weights have an order of their own.
    weight = evaluated(mx.random.randint(-50, 50, (2048, 2048)).astype(mx.bfloat16))
    x = evaluated(mx.random.randint(-50, 50, (rows, 2048)).astype(dtype))
    product = x @ weight.T
    assert extra_peak(product) <= 2
    widened = evaluated(weight.astype(dtype))
    assert mx.array_equal(product, x @ widened.T)
