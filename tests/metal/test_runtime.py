"""The host's side: asynchrony, shared memory, errors, and the lives of Metal's objects."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lazulite.core as mx
from metal import emulator
from metal.children import output_of
from metal.evidence import wholly_on_gpu


def evaluated(x):
    mx.eval(x)
    return x


def counted(name):
    return mx.metal.counters()[name]


@pytest.mark.emulated
def test_async_eval_returns_before_the_gpu_has_run():
    x = evaluated(mx.arange(1000))
    ran, committed = emulator.statistic("dispatches"), counted("command_buffers")
    y = mx.square(x, stream=mx.gpu)
    mx.async_eval(y)
    assert (emulator.statistic("dispatches"), counted("command_buffers")) == (ran, committed + 1)

    # Work that does not need the result does not wait for it.
    assert (x + 1).sum().item() == 500_500
    assert emulator.statistic("dispatches") == ran
    assert y[-1].item() == 999**2
    assert emulator.statistic("dispatches") == ran + 1


@pytest.mark.emulated
@pytest.mark.parametrize("wait", [mx.eval, lambda _: mx.synchronize(mx.gpu), np.asarray, repr])
def test_these_wait_for_the_gpu(wait):
    y = mx.square(evaluated(mx.arange(9)), stream=mx.gpu)
    mx.async_eval(y)
    ran = emulator.statistic("dispatches")
    wait(y)
    assert emulator.statistic("dispatches") == ran + 1


def test_dispatches_are_batched(order):
    x = evaluated(mx.ones((3, 50)))
    before = mx.metal.counters()
    with wholly_on_gpu():
        for _ in range(5000):
            x = mx.softmax(x, axis=-1)
        mx.eval(x)
    assert counted("dispatches") - before["dispatches"] == 5000
    assert counted("command_buffers") - before["command_buffers"] < 100
    np.testing.assert_allclose(np.array(x), 1 / 50, rtol=1e-6)


def test_the_cpu_does_not_write_over_what_the_gpu_has_yet_to_read(order):
    x = evaluated(mx.arange(5000.0))
    doubled = mx.multiply(x, 2, stream=mx.gpu)
    mx.async_eval(doubled)
    x += 1
    mx.eval(x)
    del x
    mx.eval(mx.full(5000, 7.0) + 1)
    assert doubled.tolist() == list(range(0, 10_000, 2))


def test_what_has_no_kernel_runs_on_the_cpu_over_the_same_memory(order):
    values = np.random.default_rng(0).normal(size=(40, 40)).astype(np.float32)
    x = mx.array(values)
    before = mx.metal.counters()
    with mx.stream(mx.gpu):
        y = mx.fft.fft(x * 2).real + mx.linalg.inv(x @ x.T + 40 * mx.eye(40))
    wanted = np.fft.fft(values * 2).real + np.linalg.inv(values @ values.T + 40 * np.eye(40))
    np.testing.assert_allclose(np.array(y), wanted, atol=1e-4)
    assert counted("fallbacks") > before["fallbacks"]
    assert counted("staged_bytes") == before["staged_bytes"]


def test_mapped_weights_are_not_copied(tmp_path, order):
    weights = {name: mx.random.normal((701, 1003)) for name in "ab"}
    mx.save_safetensors(tmp_path / "weights.safetensors", weights)
    wanted = np.array(weights["a"][::99] + weights["b"][::99])
    before = counted("staged_bytes"), mx.get_copied_bytes()
    loaded = mx.load(tmp_path / "weights.safetensors")
    with wholly_on_gpu():
        total = loaded["a"][::99] + loaded["b"][::99]
        mx.async_eval(total)
    # The file must stay mapped until the GPU is done.
    del loaded
    gc.collect()
    np.testing.assert_array_equal(np.asarray(total), wanted)
    assert (counted("staged_bytes"), mx.get_copied_bytes()) == before


def test_memory_of_another_library_is_staged_and_left_alone(order):
    values = np.arange(3001, dtype=np.float32)[1:]
    before = counted("staged_bytes")
    with wholly_on_gpu():
        assert (mx.from_dlpack(values)[::-1] + 1).tolist() == list(range(3001, 1, -1))
    assert counted("staged_bytes") - before == values.nbytes
    assert values.tolist() == list(range(1, 3001))


def test_a_cache_is_updated_in_place(order):
    with wholly_on_gpu():
        cache = evaluated(mx.zeros((2, 500, 64)) + 0)
        rows = [evaluated(mx.full((2, 1, 64), float(step))) for step in range(20)]
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        for step, row in enumerate(rows):
            cache[:, step : step + 1] = row
            mx.async_eval(cache)
        assert mx.get_peak_memory() - before < cache.nbytes / 2
    assert cache[1, :21, 5].tolist() == [*range(20), 0]


def test_a_bad_index_spoils_only_what_was_computed_from_it(order):
    x = evaluated(mx.arange(10))
    with mx.stream(mx.gpu):
        good, bad = x[mx.array([3])] + 1, x[mx.array([12])] + 1
        mx.async_eval(good, bad)
    for _ in range(2):
        with pytest.raises(IndexError, match="12"):
            bad.item()
    with pytest.raises(IndexError, match="12"):
        mx.eval(mx.negative(bad, stream=mx.gpu))
    with pytest.raises(IndexError, match="12"):
        mx.eval(mx.negative(bad, stream=mx.cpu))
    assert good.item() == 4


@pytest.mark.emulated
def test_a_failed_command_buffer_raises_and_the_gpu_goes_on(order):
    x = evaluated(mx.arange(10))
    emulator.configure(fail_command_buffers=1)
    with pytest.raises(RuntimeError, match="could not finish its work: The emulated GPU hung"):
        mx.eval(mx.square(x, stream=mx.gpu))
    assert mx.square(x, stream=mx.gpu)[9].item() == 81


@pytest.mark.emulated
def test_a_refused_buffer_is_a_memory_error():
    x = evaluated(mx.zeros(3_000_017))
    mx.clear_cache()
    with emulator.configured(refuse_buffers=99), pytest.raises(MemoryError, match="GPU cannot"):
        mx.eval(mx.add(x, 1, stream=mx.gpu))
    assert mx.add(x[:5], 1, stream=mx.gpu).tolist() == [1] * 5


@pytest.mark.emulated
def test_memory_beyond_the_largest_buffer_is_seen_through_windows():
    code = """
        x = mx.arange(3_000_000)
        mx.eval(x)
        print(mx.add(x[:2], x[-2:], stream=mx.gpu).tolist())
        try:
            mx.eval(mx.sum(x, stream=mx.gpu))
        except MemoryError as error:
            print(error)
    """
    sums, error = output_of(code, largest_buffer=8 << 20).splitlines()
    assert sums == "[2999998, 3000000]"
    assert "at most 8388608 in one buffer" in error


@pytest.mark.emulated
@pytest.mark.parametrize("is_reversed", [0, 1])
def test_nothing_of_metal_is_leaked(is_reversed):
    code = """
        from metal import emulator
        kinds = "Buffer CommandBuffer ComputeCommandEncoder Library Function CompileOptions"
        kinds = ["NSString", "NSError", *(f"MTL{kind}" for kind in kinds.split())]
        for _ in range(5):
            for size in (3, 5000, 70_000):
                mx.eval(mx.multiply(mx.arange(size), 2, stream=mx.gpu))
            mx.clear_cache()
            counts = [emulator.statistic(f"live {kind}") for kind in kinds]
            alive = [kind for kind, count in zip(kinds, counts) if count]
            print(alive, counts, mx.get_active_memory())
    """
    (line,) = set(output_of(code, reversed=is_reversed).splitlines())
    assert line.startswith("['MTLBuffer'] ")


def test_threads_share_the_gpu(order):
    start = threading.Barrier(6)

    def work(number):
        x = mx.full(700, number)
        start.wait()
        for step in range(60):
            x = mx.add(x, 1, stream=mx.cpu if step % 7 == number else mx.gpu)
            (mx.async_eval if step % 3 else mx.eval)(x)
        return set(x.tolist())

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, range(6))) == [{60 + number} for number in range(6)]


def test_a_forked_child_keeps_the_cpu_and_is_told_of_the_gpu():
    code = """
        import os
        x = mx.square(mx.arange(4), stream=mx.gpu)
        mx.eval(x)
        if os.fork() == 0:
            print((x + 1).tolist(), mx.metal.is_available())
            try:
                mx.eval(mx.square(x, stream=mx.gpu))
            except (RuntimeError, ValueError) as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
    """
    values, error = output_of(code).splitlines()
    assert values == "[1, 2, 5, 10] False"
    assert "after a fork" in error


def test_a_process_may_end_with_work_in_flight():
    assert output_of("mx.async_eval(mx.arange(99_999, stream=mx.gpu)); print('done')") == "done"


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"has_device": 0}, "Metal offers no device"),
        ({"family": 1006}, "need Apple silicon"),
        ({"macos": 13}, "need macOS 14"),
    ],
)
def test_an_unfit_mac_is_told_why(settings, reason):
    code = """
        print(mx.metal.is_available(), (mx.ones(2) * 2).tolist())
        try:
            mx.set_default_device(mx.gpu)
        except ValueError as error:
            print(error)
    """
    status, error = output_of(code, **settings).splitlines()
    assert status == "False [2.0, 2.0]"
    assert reason in error


@pytest.mark.emulated
@pytest.mark.parametrize("macos", [14, 15])
def test_fast_math_is_off(macos):
    code = """
        from metal import emulator
        print(mx.arange(3, stream=mx.gpu).tolist(), emulator.statistic("fast math libraries"))
    """
    assert output_of(code, macos=macos) == "[0, 1, 2] 0"


@pytest.mark.emulated
def test_a_capture_starts_and_stops(tmp_path):
    mx.metal.start_capture(tmp_path / "work.gputrace")
    with pytest.raises(RuntimeError, match="Already capturing"):
        mx.metal.start_capture(tmp_path / "other.gputrace")
    assert emulator.statistic("captures") == 1
    mx.metal.stop_capture()
    assert emulator.statistic("captures") == 0


def test_a_view_as_bool_keeps_its_bits_and_counts_as_true(order):
    flags = mx.array([0, 2, 255, 1], mx.uint8).view(mx.bool_)
    with wholly_on_gpu():
        assert (~flags).tolist() == [True, False, False, False]
        assert flags.sum().item() == 3
        assert mx.concatenate([flags, flags]).view(mx.uint8).tolist() == [0, 2, 255, 1] * 2


@pytest.mark.emulated
def test_a_file_that_changes_before_the_gpu_reads_it_is_an_error(tmp_path):
    path = tmp_path / "large.safetensors"
    mx.save_safetensors(path, {"w": mx.ones(2**22)})
    w = mx.load(path)["w"]
    with wholly_on_gpu():
        early, late = w[:9].sum(), w[-9:].sum()
        mx.eval(early)
        mx.async_eval(late)
        path.write_bytes(b"")
        with pytest.raises(RuntimeError, match=path.name):
            late.item()
    assert early.item() == 9
