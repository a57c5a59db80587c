"""Kills `train` and `convert`, or fills their disk, and checks what they leave.

Each command runs in a fork of this process, which spares it the imports. A moment is either a
random time, or, far more often than time would hit one, a random call to the file system.
"""

import errno
import importlib
import json
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import NamedTuple

from fuzz.fuzzing import FAST_FOLDER, Outcomes
from fuzz.targets import MODEL
from generation import tiny
from tables import samples

from lazulite.cli import main
from lazulite.files import staging
from lazulite.formats import read_checkpoint
from lazulite.train.checkpoints import CHECKPOINT, TrainingCheckpoint

FILE_CALLS = {"open", "write", "flush", "close", "__exit__", "fsync", "chmod", "utime"}
FILE_CALLS |= {"mkdir", "rmdir", "rename", "replace", "link", "unlink"}


class Ended(NamedTuple):
    code: int
    output: str
    seconds: float


def command(arguments, prepare=lambda: None, kill_after=None):
    """Runs the command line in a child, which first calls `prepare`."""
    reading, writing = os.pipe()
    sys.stdout.flush()
    started = time.monotonic()
    if not (child := os.fork()):
        code = 70
        try:
            os.dup2(writing, 1)
            os.dup2(writing, 2)
            # The old streams may have been on a file, and would try to seek in the pipe.
            sys.stdout = sys.stderr = os.fdopen(writing, "w", buffering=1)
            prepare()
            main([*map(str, arguments), "--threads", "1"])
        except SystemExit as exit:
            code = exit.code
        except BaseException:
            traceback.print_exc()
        finally:
            sys.stdout.flush()
            os._exit(code)
    os.close(writing)
    if kill_after is not None:
        time.sleep(kill_after)
        os.kill(child, signal.SIGKILL)
    with open(reading) as pipe:
        output = pipe.read()
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return Ended(code, output, time.monotonic() - started)


def at_file_calls(act):
    """Calls `act` with its name before each call to the file system."""

    def watch(frame, event, function):
        if event == "c_call" and function.__name__ in FILE_CALLS:
            owner = function.__self__
            if owner in (sys.stdout, sys.stderr) or "importlib" in frame.f_code.co_filename:
                return
            if getattr(owner, "__name__", type(owner).__module__) in ("posix", "io", "_io"):
                act(function.__name__)

    sys.setprofile(watch)


def at_call(number, act):
    calls = iter(range(10**9))
    at_file_calls(lambda _: next(calls) == number and act())


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def fill_disk(room):
    """From now on no file grows past `room` bytes. With none, no name can be added either."""

    def refuse(event, arguments):
        makes_file = event == "open" and arguments[2] & os.O_CREAT
        if makes_file or event in ("os.mkdir", "os.link"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(arguments[0]))

    sys.setprofile(None)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
    if not room:
        sys.addaudithook(refuse)


def contents(path):
    """The bytes of a file, or of those in a folder that are not hidden."""
    if not path.is_dir():
        return {"": path.read_bytes()} if path.exists() else {}
    files = {str(file.relative_to(path)): file for file in path.rglob("*") if file.is_file()}
    return {name: file.read_bytes() for name, file in files.items() if "/." not in f"/{name}"}


class Conversion:
    """Quantizes a model into `dest`, in a folder `work` that also holds an older result."""

    def __init__(self, work, dest, older=True, swaps=True):
        self.work, self.dest, self.swaps = work, work / dest, swaps
        tiny.write_model(work / "source", **MODEL)
        if older and dest != "source":
            assert not command(["convert", work / "source", self.dest, "--dtype", "float16"]).code
        if self.dest.is_dir():
            (self.dest / "notes/old").mkdir(parents=True)
            for name in ("notes.txt", "notes/old/mine.txt", "added_tokens.json"):
                (self.dest / name).write_text("{}")
        self.arguments = ["convert", work / "source", self.dest, "--quantize", "q8", "--force"]
        self.before = contents(self.dest)

    def prepare(self):
        if not self.swaps:

            def cannot(*_):
                raise OSError("This file system cannot swap folders.")

            staging._exchange = cannot

    def result(self):
        return contents(self.dest)

    def check_harmed(self, expected, output):
        if not self.swaps:
            read_checkpoint(self.dest)  # Finishes the renames.
        assert contents(self.dest) in (self.before, expected), "It is neither old nor new."


class Training:
    """Trains for six steps, with a checkpoint after every second."""

    def __init__(self, work, kind):
        self.work, self.out = work, work / "run"
        data = work / ("rows.csv" if kind == "mlp" else "rows.jsonl")
        if kind == "mlp":
            data.write_text(samples.as_csv(samples.houses(30)))
            flags = ["mlp", "--target", "price", "--hidden-dims", "4"]
        else:
            rows = [{"prompt": line[:9], "completion": line[9:20]} for line in tiny.CORPUS * 3]
            data.write_text("".join(json.dumps(row) + "\n" for row in rows))
            flags = ["llama", "--hidden-size", "16", "--layers", "1", "--context", "16"]
        if kind == "lora":
            flags = ["llama", "--model", tiny.write_model(work / "base", **MODEL), "--lora"]
        self.arguments = ["train", *flags, "--data", data, "--out", self.out, "--resume"]
        self.arguments += ["--steps", 6, "--batch-size", 2, "--save-every", 2, "--eval-every", 3]

    def prepare(self):
        """Reports each checkpoint, once the run has been told that it is written."""
        write = TrainingCheckpoint.write

        def reporting(checkpoint, path):
            write(checkpoint, path)
            os.write(1, b"<saved %d>" % checkpoint.progress.step)

        TrainingCheckpoint.write = reporting

    def result(self):
        files = contents(self.out)
        lines = files.pop("metrics.jsonl").splitlines()
        arrays = TrainingCheckpoint.read(self.out / CHECKPOINT).arrays
        return files | {
            "metrics.jsonl": [json.loads(line) | {"seconds": 0} for line in lines],
            CHECKPOINT: {name: bytes(array) for name, array in arrays.items()},
        }

    def check_harmed(self, expected, output):
        saved = max((step for step in (2, 4, 6) if f"<saved {step}>" in output), default=0)
        if saved or (self.out / CHECKPOINT).exists():
            assert TrainingCheckpoint.read(self.out / CHECKPOINT).progress.step >= saved
        files = contents(self.out)
        if files.keys() & {"config.json", "adapter_config.json"}:
            whole = {n: v for n, v in expected.items() if n not in (CHECKPOINT, "metrics.jsonl")}
            assert whole.items() <= files.items(), "A model that looks finished is not."


JOBS = {
    "convert": [
        lambda work: Conversion(work, "out"),
        lambda work: Conversion(work, "source"),
        lambda work: Conversion(work, "source", swaps=False),
        lambda work: Conversion(work, "out.gguf"),
        lambda work: Conversion(work, "out.npz"),
        lambda work: Conversion(work, "out", older=False),
    ],
    "train": [
        lambda work: Training(work, "scratch"),
        lambda work: Training(work, "lora"),
        lambda work: Training(work, "mlp"),
    ],
}


class Scenario:
    """A job, with what it does when nothing interrupts it."""

    def __init__(self, make, place):
        self.work, self.pristine = place / "work", place / "pristine"
        self.work.mkdir(parents=True)
        self.job = job = make(self.work)
        shutil.copytree(self.work, self.pristine)

        def count():
            job.prepare()
            at_file_calls(lambda _: os.write(1, b"<call>"))

        self.calls = self.run(count).output.count("<call>")
        self.reset()
        self.seconds = self.run(job.prepare).seconds
        self.expected = job.result()

    def run(self, prepare):
        ended = command(self.job.arguments, prepare)
        assert ended.code == 0, ended.output
        return ended

    def reset(self):
        shutil.rmtree(self.work)
        shutil.copytree(self.pristine, self.work)

    def harm(self, draw, killing):
        """Whether the command was stopped. It may also have finished first."""
        self.reset()
        job, moment = self.job, draw.randrange(self.calls)
        room = draw.choice([0, 0, 1, 100, 3000])

        def prepare():
            job.prepare()
            at_call(moment, kill if killing else lambda: fill_disk(room))

        if killing and draw.random() < 0.25:
            ended = command(job.arguments, job.prepare, draw.uniform(0, self.seconds))
        else:
            ended = command(job.arguments, prepare)
        assert ended.code in (0, -signal.SIGKILL if killing else 1), ended.output
        if ended.code == 1:
            message = ended.output.splitlines()[-1]
            assert f"Error: {self.work}" in message, ended.output
            assert message.endswith((": File too large.", ": No space left on device.")), message
        elif ended.code == 0:
            assert job.result() == self.expected, "It reported a success that it did not have."
        job.check_harmed(self.expected, ended.output)

        self.run(job.prepare)
        assert job.result() == self.expected, "The next run has another result."
        assert not list(self.work.rglob(".*")), "The next run leaves hidden files."
        return ended.code != 0


def interrupt(name, numbers, seed=0):
    """For each number, one kill and one full disk. Moments that came too late are drawn again."""
    _import_commands()
    outcomes, scenarios = Outcomes(), {}
    with tempfile.TemporaryDirectory(dir=FAST_FOLDER, prefix="lazulite-fuzz-") as place:
        for number in numbers:
            which = number % len(JOBS[name])
            if which not in scenarios:
                scenarios[which] = Scenario(JOBS[name][which], Path(place).resolve() / str(which))
            for harm in ("kills", "full disks"):
                draw = random.Random(f"{name} {harm} {seed} {number}")
                try:
                    tries = (scenarios[which].harm(draw, harm == "kills") for _ in range(30))
                    assert any(tries), "Nothing stops it."
                    outcomes.counts[harm] += 1
                except Exception:
                    outcomes.counts["faults"] += 1
                    outcomes.faults[f"{harm}, moment {number}"] = traceback.format_exc(limit=-2)
    return outcomes


def _import_commands():
    for module in ("convert", "train.language.training", "train.tables.training", "text.template"):
        importlib.import_module(f"lazulite.{module}")
    importlib.import_module("rich.progress")
