"""metrics.jsonl: a JSON object on each line, in order of step."""

import json
import math
from pathlib import Path
from typing import Any

from lazulite.files.atomic import atomic_write

METRICS = "metrics.jsonl"
_FIELDS = {"step", "epoch", "train_loss", "learning_rate", "seconds"}


def append_metrics(path: Path, record: dict[str, Any]) -> None:
    """Add a line."""
    try:
        with path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """The records, without one that a kill cut short."""
    values = map(_parsed, path.read_bytes().splitlines() if path.exists() else ())
    return [v for v in values if isinstance(v, dict) and isinstance(v.get("step"), int)]


def is_metrics_file(path: Path) -> bool:
    """Whether `path` is absent or holds only what a run writes, so that a run may rewrite it."""
    if not path.is_file():
        return not path.exists()
    lines = path.read_bytes().splitlines(keepends=True)
    values = [value for value in map(_parsed, lines) if value is not None]
    if values:
        return all(isinstance(value, dict) and value.keys() >= _FIELDS for value in values)
    # A kill may have cut the first line short.
    return all(b'{"step": '.startswith(line[:9]) and not line.endswith(b"\n") for line in lines)


def rewind_metrics(path: Path, step: int) -> None:
    """Drop the lines of the steps that are about to be taken again."""
    records = [record for record in read_metrics(path) if step and record["step"] <= step]
    with atomic_write(path) as file:
        file.write("".join(json.dumps(record) + "\n" for record in records).encode())


def validation_fields(metrics: dict[str, Any] | None) -> dict[str, Any]:
    """A task's metrics under the names that they are reported by. JSON has no infinity or NaN."""
    return {
        f"val_{name}": None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in (metrics or {}).items()
    }


def _parsed(line: bytes) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None
