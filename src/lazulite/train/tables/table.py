"""Rows of data, whichever kind of file they came from."""

import difflib
import re
import unicodedata
from array import array
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import Any, Self

import lazulite.core as mx

MOST_VALUES = 2**29
DECIMALS = (".", ",")
DATE_ORDERS = ("dmy", "mdy", "ymd")
SAMPLE = 2000  # How many of a column's distinct cells show what it holds.

_MISSING = {
    *("", "na", "n/a", "n.a.", "<na>", "nan", "nat", "null", "\\n", "?", ".", "-", "--"),
    *("\u2013", "\u2014", "#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"),
}
# These can name a category, but not a number or a date.
_UNMEASURED = {*_MISSING, "none", "nil", "missing", "unknown"}


@dataclass(frozen=True)
class Notation:
    """How numbers and dates are written, for a file that does not show it."""

    decimal: str | None = None
    date_order: str | None = None

    def __post_init__(self) -> None:
        for name, choices in (("decimal", DECIMALS), ("date_order", DATE_ORDERS)):
            if (value := getattr(self, name)) not in (None, *choices):
                raise ValueError(f"{name} must be one of {choices}, not {value!r}.")


@dataclass(frozen=True)
class Column:
    """A column's distinct texts, in order of appearance, and which of them each row holds.

    Each text is thus stored and parsed once, however many rows repeat it. The texts of an `exact`
    column were Python's numbers, so their points are decimal whatever else is.
    """

    name: str
    texts: list[str]
    codes: Sequence[int]
    exact: bool = False

    @classmethod
    def of(cls, name: str, cells: Collection[object]) -> Self:
        """A column of Python values, in which None is an empty cell."""
        seen: dict[str, int] = defaultdict(count().__next__)
        codes = array("i", (seen["" if cell is None else str(cell).strip()] for cell in cells))
        exact = not any(isinstance(cell, str) and not is_unmeasured(cell) for cell in cells)
        return cls(name, list(seen), codes, exact)

    def cells(self) -> list[str]:
        """The text of each row."""
        return [self.texts[code] for code in self.codes]

    def take(self, rows: Sequence[int]) -> "Column":
        """The column of some of the rows."""
        return Column.of(self.name, [self.texts[self.codes[row]] for row in rows])

    def spread(self, values: Sequence[float], dtype: mx.Dtype) -> mx.array:
        """A value for each row, from one for each distinct text."""
        return mx.array(values, dtype)[mx.array(self.codes)]


@dataclass(frozen=True)
class Table:
    """Columns of text, or else one array of features beside them.

    Attributes:
        origin: What errors call it.
        rows: Each row's number, as a spreadsheet would show it.
        columns: The cells.
        notation: What the user said of numbers and dates.
        separator: What is between the fields of its file: "" for one column, None for no file.
        features: The array of an npz or IDX file, with a row first.
        captions: Cells such as "Total", which name their row and are no number or date.
        findings: What has been worked out from the cells, so that it need not be again.
    """

    origin: str
    rows: Sequence[int]
    columns: list[Column]
    notation: Notation = field(default_factory=Notation)
    separator: str | None = None
    features: mx.array | None = None
    captions: frozenset[str] = frozenset()
    findings: dict[object, Any] = field(default_factory=dict, compare=False, repr=False)

    def __len__(self) -> int:
        return len(self.rows)

    def find(self, name: str) -> Column | None:
        """The column of that name, or else the only one that differs in case or word breaks."""
        for spell in (str, fold, name_key):
            found = self._spellings.get((spell, spell(name)), [])
            if len(found) > 1:
                raise ValueError(
                    f"{self.origin} has {len(found)} columns that could be {name!r}: "
                    f"{listing([column.name for column in found])}. Rename one."
                )
            if found:
                return found[0]
        return None

    @cached_property
    def _spellings(self) -> dict[tuple[object, str], list[Column]]:
        spellings: dict[tuple[object, str], list[Column]] = defaultdict(list)
        for column in self.columns:
            for spell in (str, fold, name_key):
                spellings[spell, spell(column.name)].append(column)
        return dict(spellings)

    def require(self, name: str, purpose: str) -> Column:
        """As `find`, with an error that says the column is missing, and its `purpose`."""
        if column := self.find(name):
            return column
        names = [column.name for column in self.columns]
        hint = f"Its columns are {listing(names, 12)}." if names else ""
        if close := difflib.get_close_matches(name, names, 1, 0.75):
            hint = f"The nearest is {close[0]!r}."
        elif sum(bool(re.fullmatch(r"[-+\d.,]+", name)) for name in names) > len(names) / 2:
            hint += " If that is a row of data, add a row of names above it."
        raise ValueError(f"{self.origin} has no column {name!r}, {purpose}. {hint}".strip())

    def lacks_value(self, text: str) -> bool:
        """Whether a cell among numbers or dates stands for none."""
        return is_unmeasured(text) or text in self.captions

    def error(self, column: Column, code: int, problem: str) -> ValueError:
        """An error that reads "FILE, row N, column NAME: TEXT `problem`"."""
        row = self.rows[column.codes.index(code)]
        return ValueError(
            f"{self.origin}, row {row}, column {column.name!r}: "
            f"{quoted(column.texts[code])} {problem}"
        )


def is_missing(text: str) -> bool:
    """Whether a cell is empty, or holds a mark for that, such as NA."""
    return text.lower() in _MISSING


def is_unmeasured(text: str) -> bool:
    """As `is_missing`, for a cell among numbers or dates."""
    return text.lower() in _UNMEASURED


def fold(text: str) -> str:
    """`text` without the differences that a reader overlooks: case, spacing and Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def quoted(text: str) -> str:
    """A cell as a message shows it."""
    return repr(text if len(text) <= 40 else text[:37] + "...")


def listing(items: Sequence[str], most: int = 6) -> str:
    """The first few items, for a message."""
    shown = ", ".join(item if item.isprintable() else repr(item) for item in items[:most])
    return shown + (f" and {len(items) - most:,} more" if len(items) > most else "")


def counted(number: int, noun: str) -> str:
    """Such as "1 row" or "2,000 rows"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def name_key(name: str) -> str:
    """What two spellings of a column's name share."""
    return re.sub(r"[\s_.()\[\]-]", "", fold(name))
