"""From a path to its rows: a table, an npz file, or a folder of IDX files."""

import gzip
import math
import os
import re
import reprlib
import struct
import zlib
from collections.abc import Collection, Mapping, Sequence, Set
from pathlib import Path
from typing import Any, BinaryIO, Literal, TypeAlias, cast

import lazulite.core as mx
from lazulite.core.io import tensors
from lazulite.files import limits
from lazulite.files.source import Source
from lazulite.files.text import decode_text, read_bytes, read_stream
from lazulite.train.tables.delimited import parse_table
from lazulite.train.tables.table import MOST_VALUES, Column, Notation, Table, fold, listing

Data: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]
Split: TypeAlias = Literal["train", "validation", "test"]

_GZIP = b"\x1f\x8b"
_OTHER_FORMATS = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1": "a Parquet file",
    b"\x93NUMPY": "a single array",
    b"\x00\x00\x08": "one IDX file",
}

_FEATURE_NAMES = ("x", "features", "images", "inputs", "data", "arr_0")
_TARGET_NAMES = ("y", "labels", "label", "targets", "target", "arr_1")
_SPLIT_NAMES = {
    "train": ("train",),
    "validation": ("val", "valid", "validation"),
    "test": ("test", "t10k"),
}
_IDX_TYPES = {8: mx.uint8, 9: mx.int8, 11: mx.int16, 12: mx.int32, 13: mx.float32, 14: mx.float64}


def read_rows(
    data: Data,
    split: Split,
    notation: Notation,
    target: str | None = None,
    names: Sequence[str] = (),
    every_row: bool = False,
) -> Table:
    """The rows of `data`; of one that comes in splits, those of `split`.

    Where arrays are read, the targets become the only column. `target` names their array.
    `names` and `every_row` are those of `parse_table`.
    """
    if isinstance(data, Mapping):
        return _from_columns(data, notation)
    if not isinstance(data, str | os.PathLike):
        raise TypeError(
            f"The data must be a path or a dict of columns, not a {type(data).__name__}. "
            "For a data frame, give dict(frame)."
        )
    if data == "":
        raise ValueError("The name of the data is empty. Give a CSV file, an npz file or a folder.")
    path = Path(data).expanduser()
    if path.is_dir():
        return _read_idx_folder(path, split)
    if path.suffix.lower() == ".npz":
        arrays = mx.load(path, "npz")
        found = _pick_arrays(arrays, str(path), split, target)
        if found is None and split != "train":
            found = _pick_arrays(arrays, str(path), None, target)
        if found is None:
            raise ValueError(
                f"{path} holds {listing(list(arrays)) or 'no arrays'}, but no features for "
                f"the {split} split. Name the arrays x and y, or x_{split} and y_{split}."
            )
        return found

    contents = _unpacked(path)
    for start, kind in _OTHER_FORMATS.items():
        if contents.startswith(start):
            raise ValueError(
                f"{path} is {kind}. Give a CSV file, an npz file, or a folder of IDX files."
            )
    return parse_table(decode_text(contents, str(path)), str(path), notation, names, every_row)


def read_own_validation(data: Data, target: str | None) -> Table | None:
    """The validation split of an npz file that has one."""
    if isinstance(data, Mapping) or Path(data).suffix.lower() != ".npz":
        return None
    path = Path(data).expanduser()
    return _pick_arrays(mx.load(path, "npz"), str(path), "validation", target)


def from_arrays(origin: str, features: mx.array, targets: mx.array | None, name: str) -> Table:
    """Rows of `features`, with `targets` as the column `name`."""
    if features.ndim == 0 or features.size == 0 or features.dtype.kind == "c":
        raise ValueError(
            f"{origin} has features of shape {features.shape} and type {features.dtype.name}, "
            "where rows of real numbers were expected."
        )
    size, columns = len(features), []
    if (largest := max(features.size, 0 if targets is None else targets.size)) > MOST_VALUES:
        raise ValueError(
            f"{origin} has an array of {largest:,} values, which is over the limit of "
            f"{MOST_VALUES:,}. Use fewer rows or columns."
        )
    if targets is not None:
        if targets.ndim == 2 and targets.shape[1] > 1 and _is_one_hot(targets):
            targets = targets.argmax(1)
        if targets.shape not in ((size,), (size, 1)):
            raise ValueError(
                f"{origin} has {size:,} rows of features, but targets of shape {targets.shape}. "
                "Each row needs one target."
            )
        columns.append(Column.of(name, cast(list[Any], targets.reshape(-1).tolist())))
    return Table(origin, range(1, size + 1), columns, features=features)


def _is_one_hot(targets: mx.array) -> bool:
    return bool(((targets == 0) | (targets == 1)).all() & (targets.sum(1) == 1).all())


def _from_columns(data: Mapping[str, Any], notation: Notation) -> Table:
    # A frame's to_dict() gives each column as a dict by the index.
    index = next((list(cells) for cells in data.values() if isinstance(cells, Mapping)), [])
    columns = [Column.of(str(name), _cells(name, cells, index)) for name, cells in data.items()]
    sizes = {len(column.codes) for column in columns}
    if len(sizes) != 1 or 0 in sizes:
        raise ValueError(f"The columns must all have one length above 0, not {sorted(sizes)}.")
    return Table("The data", range(1, sizes.pop() + 1), columns, notation)


def _cells(name: str, column: Any, index: list[Any]) -> list[Any]:
    if isinstance(column, Mapping):
        if column.keys() != set(index):
            raise ValueError(f"Column {name!r} is a dict whose keys differ from another column's.")
        column = [column[key] for key in index]
    elif getattr(getattr(column, "dtype", None), "kind", "") == "M":
        column = list(column)  # NumPy's tolist() gives a time as a count of nanoseconds.
    elif hasattr(column, "tolist"):
        column = column.tolist()
    if isinstance(column, str | bytes | Set) or not isinstance(column, Collection):
        raise TypeError(f"Column {name!r} must be a list of cells, not {reprlib.repr(column)}.")
    cells = [cell.decode() if isinstance(cell, bytes) else cell for cell in column]
    if any(isinstance(cell, list | dict) for cell in cells):
        raise TypeError(f"Column {name!r} has several values in a cell. Give each a column.")
    return cells


def _unpacked(path: Path) -> bytes:
    contents = read_bytes(path)
    if not contents.startswith(_GZIP):
        return contents
    try:
        with gzip.open(path) as file:
            return read_stream(cast(BinaryIO, file), f"{path}, unpacked,")
    except (EOFError, gzip.BadGzipFile, zlib.error):
        raise ValueError(f"{path} is damaged or cut short. Download it again.") from None


def _pick_arrays(
    arrays: Mapping[str, mx.array], origin: str, split: Split | None, target: str | None
) -> Table | None:
    """The arrays named for `split`, as x_test or test_images is. Unmarked ones serve training."""
    marks = _SPLIT_NAMES[split] if split else ()
    forms = [form for mark in marks for form in (f"{{}}_{mark}", f"{mark}_{{}}")]
    if split in ("train", None):
        forms.append("{}")
    names = {fold(name): name for name in arrays}
    wanted = _TARGET_NAMES if target is None else (fold(target), *_TARGET_NAMES)
    for form in forms:
        label = next((stem for stem in wanted if form.format(stem) in names), None)
        targets = None if label is None else names[form.format(label)]
        features = [names[key] for stem in _FEATURE_NAMES if (key := form.format(stem)) in names]
        if not features and form == "{}" and len(arrays) == 1 + (targets is not None):
            features = [name for name in arrays if name != targets]
        if features:
            given = None if targets is None else arrays[targets]
            return from_arrays(origin, arrays[features[0]], given, label or "")
    return None


def _read_idx_folder(folder: Path, split: Split) -> Table:
    marks = _SPLIT_NAMES["train" if split == "train" else "test"]

    def find(role: str) -> Path | None:
        pattern = rf"(?!\.)(.*-)?({'|'.join(marks)})-{role}[-.]idx\d-\w+(\.gz)?"
        found = sorted(p for p in folder.iterdir() if re.fullmatch(pattern, p.name.lower()))
        found = [path for path in found if path.is_file()]
        if len({path.name.lower().removesuffix(".gz") for path in found}) > 1:
            raise ValueError(
                f"{folder} holds several sets: {listing([path.name for path in found])}. "
                "Give each a folder of its own."
            )
        return found[0] if found else None

    images, labels = find("images"), find("labels")
    if images is None:
        raise ValueError(
            f"{folder} has no {marks[-1]}-images-idx3-ubyte, gzipped or not. "
            "Give a folder of IDX files, a CSV file or an npz file."
        )
    targets = None if labels is None else _read_idx(labels)
    return from_arrays(str(folder), _read_idx(images), targets, "label")


def _read_idx(path: Path) -> mx.array:
    contents = _unpacked(path)
    rank = contents[3] if len(contents) > 3 else 0
    start = 4 + 4 * rank
    if not rank or len(contents) < start or any(contents[:2]) or contents[2] not in _IDX_TYPES:
        raise ValueError(f"{path} does not begin as an IDX file does. Download it again.")
    dtype, shape = _IDX_TYPES[contents[2]], struct.unpack_from(f">{rank}I", contents, 4)
    limits.checked_shape(Source(str(path), len(contents)), "its array", shape)
    promised = start + math.prod(shape) * dtype.size
    if len(contents) != promised:
        raise ValueError(
            f"{path} holds {len(contents):,} bytes, but its header promises {promised:,}. "
            "Download it again."
        )
    return tensors.decode(mx.array(memoryview(contents)[start:]), dtype, shape, big_endian=True)
