"""Files of plain text or of JSON rows, read a block at a time."""

import hashlib
import json
import os
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from lazulite.files.limits import MAX_NESTING, nests_too_deeply
from lazulite.files.text import LARGEST_FILE, json_fault, parse_json, read_text
from lazulite.train.language.rows import FORMS, Row, checked_row

_READ_WHOLE = 64_000_000
_BLOCK = 200_000
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx", ".xls", ".arrow")
# The last place in a block before which no token of any tokenizer would be cut in two.
_BREAKS = (re.compile(r".*\S\n(?=\S)", re.DOTALL), re.compile(r".*\S(?=\s)", re.DOTALL))


@dataclass(frozen=True)
class Documents:
    """A file, or one side of it, if a text's last `fraction` or so many rows are held out."""

    path: Path
    fraction: float = 0.0
    held_out: bool = False
    seed: int = 0

    @classmethod
    def find(cls, source: str | os.PathLike[str], names: Sequence[str]) -> Self:
        """The file `source`, or the first of `names` that the folder `source` has."""
        path = Path(source).expanduser()
        if not os.fspath(source) or not path.exists():
            raise FileNotFoundError(
                f"'{source}' does not exist. Give plain text, or JSONL rows with {FORMS}."
            )
        if path.is_dir():
            if (found := find_file(path, names)) is None:
                raise FileNotFoundError(f"{path} has no {names[0]}.jsonl or {names[0]}.txt.")
            path = found
        if not path.is_file():
            raise ValueError(f"{path} is a pipe or a device. Save the data in a file.")
        if path.suffix.lower() in _TABLE_SUFFIXES:
            raise ValueError(f"{path} is a table. Give plain text, or JSONL rows with {FORMS}.")
        return cls(path)

    def split(self, fraction: float, seed: int) -> tuple[Self, Self]:
        """The part to train on, and the part held out."""
        training = replace(self, fraction=fraction, seed=seed)
        return training, replace(training, held_out=True)

    @cached_property
    def digest(self) -> str:
        """A fingerprint of the whole file."""
        with self.path.open("rb") as file:
            return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()[:16]}"

    @cached_property
    def has_rows(self) -> bool:
        """Whether this is JSON, by its name or else by how it opens."""
        if self.path.suffix.lower() in _JSON_SUFFIXES:
            return True
        return bool(re.match(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:', next(_read_blocks(self.path), "")))

    def blocks(self) -> Iterator[str]:
        """This part of a plain text, in pieces that end between words."""
        start, stop = 0, None
        if self.fraction:
            cut = int(sum(map(len, _read_blocks(self.path))) * (1 - self.fraction))
            start, stop = (cut, None) if self.held_out else (0, cut)
        position, pending = 0, ""
        for block in _read_blocks(self.path):
            end = None if stop is None else max(stop - position, 0)
            pending += block[max(start - position, 0) : end]
            position += len(block)
            if len(pending) >= _BLOCK:
                matches = (pattern.match(pending) for pattern in _BREAKS)
                length = next((match.end() for match in matches if match), len(pending))
                yield pending[:length]
                pending = pending[length:]
        if pending:
            yield pending

    def rows(self) -> Iterator[tuple[str, Row]]:
        """This part's rows, checked, each with its place, such as "line 3"."""
        held: set[int] = set()
        if self.fraction:
            count = sum(1 for _ in _read_values(self.path))
            held.update(random.Random(self.seed).sample(range(count), int(count * self.fraction)))
        for index, (place, value) in enumerate(_read_values(self.path)):
            if (index in held) == self.held_out:
                yield place, checked_row(value, f"{place} of {self.path}")


def find_file(folder: Path, names: Sequence[str]) -> Path | None:
    """The first of the data files with these names that is in `folder`."""
    files = {path.name.lower(): path for path in folder.iterdir()}
    wanted = (name + suffix for name in names for suffix in (*_JSON_SUFFIXES, ".txt"))
    return next((files[name] for name in wanted if name in files), None)


def _read_blocks(path: Path) -> Iterator[str]:
    if path.stat().st_size <= _READ_WHOLE:
        text = read_text(path)
        yield from (text[start : start + _BLOCK] for start in range(0, len(text), _BLOCK))
        return
    # Telling encodings apart takes the whole file.
    refusal = f"{path} is not UTF-8 text, as a file over {_READ_WHOLE // 10**6} MB must be."
    with path.open(encoding="utf-8-sig") as file:
        try:
            while block := file.read(_BLOCK):
                if "\0" in block:
                    raise ValueError(refusal)
                yield block
        except UnicodeDecodeError:
            raise ValueError(refusal) from None


def _read_lines(path: Path) -> Iterator[str]:
    pending: list[str] = []
    for block in _read_blocks(path):
        first, *others = block.split("\n")
        pending.append(first)
        if len(pending) * _BLOCK > LARGEST_FILE:
            raise ValueError(
                f"{path} has a line of more than the limit of {LARGEST_FILE:,} characters. "
                "Write one row on each line."
            )
        if others:
            yield "".join(pending)
            yield from others[:-1]
            pending = others[-1:]
    yield "".join(pending)


def _read_values(path: Path) -> Iterator[tuple[str, Any]]:
    first = True
    for number, line in enumerate(_read_lines(path), 1):
        # Files that were joined keep their byte-order marks.
        if not (line := line.lstrip("\ufeff").strip()):
            continue
        try:
            value = json.loads(line)
            if line.count("[") + line.count("{") > MAX_NESTING and nests_too_deeply(value):
                raise RecursionError
        except (ValueError, RecursionError) as error:
            if first and path.stat().st_size <= _READ_WHOLE:
                break
            cause = json_fault(error)
            raise ValueError(f"{path} is not valid JSON at line {number}: {cause}.") from None
        if first and isinstance(value, list):
            break
        first = False
        yield f"line {number}", value
    else:
        return
    # One list of rows, or rows that each take several lines.
    values = parse_json(read_text(path), str(path))
    rows = values[0] if len(values) == 1 and isinstance(values[0], list) else values
    yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
