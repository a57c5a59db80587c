"""Feeds a target its inputs, and sorts what happens."""

import faulthandler
import logging
import os
import random
import re
import tempfile
import time
import traceback
import warnings
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from fuzz.caps import memory_cap, time_cap
from fuzz.targets import TARGETS

from lazulite.files import source
from lazulite.files.errors import abridged

MEGABYTES, SECONDS = 256, 5
# Making a file there takes a fraction of the time that it does on a disk.
FAST_FOLDER = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None


@dataclass
class Outcomes:
    """`faults` holds the first input's number and traceback, for each place that failed."""

    counts: Counter = field(default_factory=Counter)
    faults: dict = field(default_factory=dict)
    slowest: float = 0.0


def fuzz(name, numbers, seed=0, watchdog=False):
    """An input depends on its target, its seed and its number alone, so each can be run again.

    The `watchdog` ends the process if native code hangs, where no signal handler can run.
    """
    outcomes, large_file = Outcomes(), source.LARGE_FILE
    logging.disable(logging.WARNING)
    try:
        with tempfile.TemporaryDirectory(dir=FAST_FOLDER, prefix="lazulite-fuzz-") as place:
            folder, written = Path(place), {}
            target = TARGETS[name](folder)
            _import_libraries()
            with memory_cap(MEGABYTES), warnings.catch_warnings(action="error"):
                for index, number in enumerate(numbers):
                    if watchdog and index % 100 == 0:
                        faulthandler.dump_traceback_later(600, exit=True)
                    files = target.files(random.Random(f"{name} {seed} {number}"))
                    for file in (file for file in files if files[file] != written.get(file)):
                        (folder / file).write_bytes(files[file])
                    written = files
                    as_large = number % 2 and getattr(target, "may_be_mapped", False)
                    source.LARGE_FILE = 1 if as_large else large_file
                    _try(target, folder, number, outcomes)
    finally:
        source.LARGE_FILE = large_file
        logging.disable(logging.NOTSET)
        if watchdog:
            faulthandler.cancel_dump_traceback_later()
    return outcomes


def _import_libraries():
    """Those that are imported on first use, whose code would count against the cap."""
    for library in ("gguf", "sentencepiece", "tokenizers"):
        __import__(library)


def _try(target, folder, number, outcomes):
    started = time.process_time()
    try:
        with time_cap(SECONDS):
            target.read(folder)
        outcomes.counts["read"] += 1
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        if _is_clear(error, folder):
            outcomes.counts["refused"] += 1
        else:
            outcomes.counts["faults"] += 1
            frames = traceback.extract_tb(error.__traceback__)
            place = next((f for f in frames[::-1] if "lazulite" in f.filename), frames[-1])
            key = f"{type(error).__name__} at {Path(place.filename).name}:{place.lineno}"
            trace = "".join(traceback.format_exception(error, limit=-3, chain=False))
            outcomes.faults.setdefault(key, f"input {number}\n{abridged(trace)}")
    outcomes.slowest = max(outcomes.slowest, time.process_time() - started)


def _is_clear(error, folder):
    """An error that the command line shows as such, and that names the file or a flag."""
    names_cause = str(folder) in str(error) or re.search(r" --[a-z]", str(error))
    return isinstance(error, ValueError | OSError) and bool(names_cause)
