"""A mapped file that another program changes gives the old values, or an error that names it."""

import os
import signal

import numpy as np
import pytest
from runtime.child import run_python

import lazulite.core as mx
from lazulite import _native
from lazulite.files import source

COUNT = 50_000


@pytest.fixture(params=["safetensors", "gguf"])
def path(request, tmp_path, monkeypatch):
    monkeypatch.setattr(source, "LARGE_FILE", 1)
    path = tmp_path / f"weights.{request.param}"
    save(path, 1)
    os.utime(path, (1e9, 1e9))
    return path


def save(path, value):
    getattr(mx, f"save_{path.suffix[1:]}")(path, {"w": mx.full(COUNT, value, mx.float32)})


def other_contents(path):
    other = path.with_stem("other")
    save(other, 2)
    return other.read_bytes()


def overwrite(path):
    with open(path, "r+b") as file:
        file.write(other_contents(path))


def overwrite_and_keep_the_time(path):
    overwrite(path)
    os.utime(path, (1e9, 1e9))


def overwrite_by_another_name(path):
    overwrite(path.rename(path.with_stem("moved")))


CHANGES = [
    lambda path: path.write_bytes(b""),
    lambda path: os.truncate(path, COUNT),
    lambda path: path.write_bytes(other_contents(path)),
    overwrite,
    overwrite_and_keep_the_time,
    overwrite_by_another_name,
]


@pytest.mark.parametrize("change", CHANGES)
def test_every_use_after_a_change_names_the_file(path, change):
    w = mx.load(path)["w"]
    compiled = mx.compile(lambda x: (x * w).sum())
    before, exported = w + compiled(mx.array(0.0)), np.asarray(w[:])
    mx.eval(w, before)
    pending = w.sum()
    change(path)
    for use in (
        pending.item,
        w.tolist,
        w[-1].item,
        lambda: np.array(w),
        lambda: np.from_dlpack(w),
        lambda: compiled(mx.array(1.0)).item(),
        lambda: mx.eval(mx.fft.rfft(w)),
        lambda: mx.save(path.with_name("copy"), w),
    ):
        with pytest.raises(RuntimeError, match=f"{path.name} was overwritten"):
            use()
    assert before.sum().item() == exported.sum() == COUNT


@pytest.mark.parametrize(
    "change",
    [
        lambda path: path.unlink(),
        lambda path: path.chmod(0o400),
        lambda path: path.rename(path.with_stem("moved")),
        lambda path: path.with_stem("link").hardlink_to(path),
        lambda path: save(path, 2),
    ],
)
def test_a_change_that_leaves_the_bytes_is_harmless(path, change):
    w = mx.load(path)["w"]
    change(path)
    assert w.sum().item() == COUNT


class Meanwhile:
    """A routine that runs in the middle of an evaluation."""

    def __init__(self, action):
        self.action = action

    def output_types(self, inputs):
        return [((), mx.float32)]

    def __call__(self, *inputs):
        self.action()
        return [np.zeros((), np.float32)]


@pytest.mark.parametrize("change", CHANGES)
def test_nothing_that_was_computed_during_a_change_can_be_read(path, change):
    w, unrelated = mx.load(path)["w"], mx.arange(3) + 1
    [zero] = _native.host(Meanwhile(lambda: change(path)), [w.sum()])
    shifted = w + zero
    total = shifted.sum()
    for results in ([total, unrelated], total, shifted, shifted[:1] + 1):
        with pytest.raises(RuntimeError, match=path.name):
            mx.eval(results)
    assert unrelated.tolist() == [1, 2, 3]


def test_the_file_is_closed_with_its_last_array(path):
    descriptors = len(os.listdir("/dev/fd"))
    total = mx.load(path)["w"].sum()
    assert len(os.listdir("/dev/fd")) == descriptors + 1
    mx.eval(total)
    assert len(os.listdir("/dev/fd")) == descriptors


def test_many_files_stay_mapped_and_other_bus_errors_still_end_the_process(tmp_path):
    done = run_python(f"""
        import mmap, os, resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 1024))
        os.chdir({str(tmp_path)!r})
        mx.save_safetensors("large", {{"w": mx.ones(2**24, mx.int8)}})
        loaded = [mx.load("large.safetensors")["w"] for _ in range(200)]
        print(sum(w[0].item() for w in loaded), flush=True)
        with open("own", "w+b") as file:
            file.truncate(8192)
            pages = mmap.mmap(file.fileno(), 0)
            file.truncate(0)
            pages[5000]
    """)
    assert (done.stdout, done.returncode) == ("200\n", -signal.SIGBUS)


def test_the_pools_threads_survive_a_file_that_is_cut_short(tmp_path):
    done = run_python(f"""
        import os
        from lazulite import _native
        os.chdir({str(tmp_path)!r})
        mx.set_num_threads(8)

        class Cut:
            def output_types(self, inputs):
                return [((), mx.uint8)]

            def __call__(self, *inputs):
                os.truncate("large", 2**22)
                return [mx.array(0, mx.uint8)]

        for _ in range(20):
            with open("large", "w+b") as file:
                file.truncate(2**23)
                w = _native.map_file(file.fileno(), "large")
            try:
                mx.eval(w + _native.host(Cut(), [w[:1]])[0])
            except RuntimeError as error:
                print("large was overwritten" in str(error))
    """)
    assert (done.stdout, done.returncode) == ("True\n" * 20, 0)
