"""How every command reports: results, notices, errors and memory."""

import json
import logging
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from lazulite.commands.streams import inert


class _Notices(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return inert(super().format(record))


def start_reporting(ctx: click.Context) -> None:
    """Send the library's notices to stderr until the command ends."""
    logger, handler = logging.getLogger("lazulite"), logging.StreamHandler()
    handler.setFormatter(_Notices())
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    ctx.call_on_close(lambda: logger.removeHandler(handler))
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # Otherwise click cuts escape sequences out of the text that goes into a pipe.
    ctx.color = True


def note(message: str) -> None:
    """Print a line that is about the output, and no part of it."""
    click.secho(inert(message), err=True, dim=True, color=sys.stderr.isatty())


def print_json(fields: Mapping[str, Any]) -> None:
    """Print the one object of `--json`."""
    click.echo(json.dumps(fields))


def describe(error: Exception) -> str:
    """An exception as a line for a user. It may quote a stranger's file, so it is made safe."""
    if isinstance(error, ImportError):  # It may be the core that cannot be imported.
        return _plain(error)
    from lazulite.files.errors import abridged

    return inert(abridged(_plain(error)))


def _plain(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    if isinstance(error, OSError | ValueError):
        return re.sub(r"^\[[\w.]+\] ", "", str(error))
    if isinstance(error, MemoryError):
        return "There is not enough memory. Try a smaller model or a shorter prompt."
    return f"{type(error).__name__}: {error}\nThis is a bug. --debug shows where it happened."


def peak_memory_mb() -> float:
    """The most memory that this process has had resident."""
    status = Path("/proc/self/status")
    # Linux carries `ru_maxrss` over from the parent process, so it can overstate.
    if status.exists() and (peak := re.search(rb"VmHWM:\s*(\d+)", status.read_bytes())):
        return int(peak[1]) * 1024 / 1e6
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6
