"""The start of the long run. It has a process of its own, since it forks and sets limits."""

import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from fuzz import fuzzing, torch_files
from fuzz.mutations import zipped
from fuzz.targets import TARGETS, Npy

from lazulite.files.source import open_source
from lazulite.formats.pytorch import read_pytorch


def run(*arguments):
    command = [sys.executable, Path(__file__).with_name("run.py"), *arguments]
    with tempfile.TemporaryFile("w+") as log:
        result = subprocess.run(command, stdout=log, stderr=subprocess.PIPE, text=True)
        log.seek(0)
        report = log.read()
    assert result.returncode == 0, report + result.stderr
    return report


def test_damaged_files_are_read_or_refused():
    report = run(*TARGETS, "--inputs", "300")
    assert re.findall(r"^(\S+): \d+ read, \d+ refused;", report, re.M) == list(TARGETS)


def test_a_kill_or_a_full_disk_loses_nothing():
    assert run("convert", "train", "--moments", "6").count("6 full disks, 6 kills;") == 2


@pytest.mark.parametrize(
    ("misdeed", "fault"),
    [
        (lambda: {}["key"], "KeyError"),
        (lambda: int("names no file"), "ValueError"),
        (lambda: [0 for _ in iter(int, 1) if False], "OverTime"),
        pytest.param(
            lambda: bytearray(10**9),
            "MemoryError",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's RLIMIT_AS"),
        ),
    ],
)
def test_the_fuzzer_notices(misdeed, fault, monkeypatch):
    monkeypatch.setattr(fuzzing, "SECONDS", 0.05 if fault == "OverTime" else 5)
    monkeypatch.setattr(Npy, "read", lambda *_: misdeed())
    assert [place.split()[0] for place in fuzzing.fuzz("npy", [0]).faults] == [fault]


def test_our_sample_is_a_file_that_pytorch_reads_as_we_do(tmp_path, reference):
    path = tmp_path / "sample.pth"
    members = torch_files.members(torch_files.pickled(torch_files.STATE))
    path.write_bytes(zipped(random.Random(0), members))
    theirs = reference("torch").load(path, weights_only=False)
    ours = read_pytorch(open_source(str(path), mapped=True))
    assert {name: a.tolist() for name, a in ours.items()} == {n: theirs[n].tolist() for n in "ab"}
