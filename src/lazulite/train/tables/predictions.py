"""What a model says of each row, and the CSV file of that."""

import csv
import io
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lazulite.files.atomic import atomic_write

_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")
_HARMLESS = re.compile(r"-\d+(\.\d+)?|[+-]")
_HEADER = re.compile(r'(^|[,\t])prediction($|[,\t]"?probability_)')


@dataclass(frozen=True)
class Predictions:
    """Lists with an item for each row of the data, in its order.

    Attributes:
        predictions: The numbers, or the most likely classes.
        ids: The cells of the data's id columns, by name.
        classes: The classes, if the target has them.
        probabilities: For each row, those of `classes`.
    """

    predictions: list[Any]
    ids: dict[str, list[str]] = field(default_factory=dict)
    classes: list[Any] | None = None
    probabilities: list[list[float]] | None = None

    def to_csv(self, separator: str = ",") -> str:
        """The ids, `prediction` and a `probability_CLASS` for each class, with a header.

        Text that a spreadsheet would run as a formula gets an apostrophe in front.
        """
        names = ["prediction", *(f"probability_{name}" for name in self.classes or ())]
        header = [f"input_{name}" if name in names else name for name in self.ids] + names
        shares = zip(*self.probabilities or (), strict=True)
        rows = zip(*self.ids.values(), self.predictions, *shares, strict=True)
        text = io.StringIO()
        writer = csv.writer(text, delimiter=separator, lineterminator="\n")
        writer.writerows([_inert(cell) for cell in row] for row in (header, *rows))
        return text.getvalue()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `to_csv` in UTF-8, with tabs if the name ends in .tsv."""
        path = Path(path).expanduser()
        text = self.to_csv("\t" if path.suffix.lower() == ".tsv" else ",")
        with atomic_write(path) as file:
            # Without the mark, Excel takes the file for the system's code page.
            file.write(text.encode("utf-8" if text.isascii() else "utf-8-sig"))


def refuse_other_file(path: Path) -> None:
    """Raise if saving to `path` would replace anything but earlier predictions."""
    if not path.is_file() or not path.stat().st_size:
        return
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        header = file.readline(1 << 20)
    if not _HEADER.search(header):
        raise FileExistsError(
            f"{path} exists, and holds no predictions. Move it, or give --out another name."
        )


def _inert(cell: object) -> object:
    if isinstance(cell, str) and _FORMULA.match(cell) and not _HARMLESS.fullmatch(cell):
        return f"'{cell}"
    return cell
