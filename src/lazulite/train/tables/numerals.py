"""The numbers in a column: their unit, and their decimal mark. Babel reads the digits."""

import math
import re
import unicodedata
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from lazulite.train.tables.table import DECIMALS, SAMPLE, Column, Table, is_unmeasured

if TYPE_CHECKING:
    from babel import Locale

_CURRENCY = "$\u00a2-\u00a5\u0e3f\u20a0-\u20bf"
_QUANTITY = re.compile(
    rf"([+-]?)(?:([A-Z]{{0,2}}[{_CURRENCY}]|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD) ?)?([+-]?)"
    r"((?:\d[\d.,' ]*?|[.,]\d+)(?:[eE][+-]?\d+)?)"
    rf" ?((?:[%°{_CURRENCY}]|[^\W\d_])[^\d\s]{{0,11}}[23]?)?"
)
# Digits that show a decimal point. Those of 1.234 do not: it may be a thousand.
_POINT = re.compile(r"[+-]?(?![1-9]\d{0,2}\.\d{3}$)\d*\.\d+([eE][+-]?\d+)?")
_INFINITY = re.compile(r"[+-]?(inf|infinity|∞)")
_LARGEST = 1e150  # Its square is finite.
_VOTES = 200

# For each decimal mark: the other, which groups digits, and the locales that write so.
_GROUP = {".": ",", ",": "."}
_LOCALES = {".": ("en", "en_IN"), ",": ("de",)}
_SPACES = {mark: str.maketrans("' ", 2 * group) for mark, group in _GROUP.items()}
_ONES = str.maketrans("0123456789", "1" * 10)


class Quantity(NamedTuple):
    """A cell that is a number, in its parts."""

    sign: int
    digits: str
    unit: str

    def marks(self) -> tuple[str, ...]:
        """The decimal marks with which the digits are a number."""
        # That depends only on where the digits stand, and on whether the first is 0.
        shape = self.digits.translate(_ONES)
        return _marks("0" + shape[1:] if self.digits[0] == "0" else shape)

    def value(self, mark: str) -> float:
        """The number, with one of `marks`."""
        return self.sign * _parse(self.digits, mark, _LOCALES[mark][0], strict=False)

    def is_unclear(self) -> bool:
        """Whether it is like 1.234, which is two numbers."""
        return len(self.marks()) > 1 and ("." in self.digits or "," in self.digits)


class NumberStyle(NamedTuple):
    """How a column's numbers are written.

    Attributes:
        decimal: The decimal mark, if anything showed it.
        grouped: Whether the other mark stood between thousands.
        whole: Whether no cell had either mark.
    """

    decimal: str | None
    grouped: bool
    whole: bool


class NumberHabit(NamedTuple):
    """What a model remembers of a column: its style, and the usual size of its numbers."""

    style: NumberStyle
    size: float


class Numbers(NamedTuple):
    """The value of each distinct cell of a column, or NaN; and how they are written."""

    values: Sequence[float]
    unit: str
    style: NumberStyle


def quantity(text: str) -> Quantity | None:
    """The parts of a cell, if it is a number in some notation."""
    if len(text) > 64 and not _POINT.fullmatch(text):
        return None
    if not text.isascii() and re.search(r"\d[²³¹\u2070-\u2079]", text):
        return None  # A power or a footnote, which would pass for one more digit.
    text = unicodedata.normalize("NFKC", text).replace("\u2212", "-").replace("\u2019", "'")
    if text.startswith("(") and text.endswith(")"):
        text = "-" + text[1:-1]  # An accountant's negative.
    elif text.endswith("-") and re.fullmatch(r"\d[\d.,' ]*[.,]\d+-", text):
        text = "-" + text[:-1]  # As banks export it. A bare 2- may be a grade.
    if not (parts := _QUANTITY.fullmatch(text)):
        return None
    before, currency, after, digits, unit = parts.groups("")
    if before and after:
        return None
    found = Quantity(-1 if "-" in (before, after) else 1, digits, currency + unit)
    return found if found.marks() else None


def is_number(text: str) -> bool:
    """Whether the cell is a number in some notation."""
    return quantity(text) is not None


def usual_unit(texts: Sequence[str]) -> str | None:
    """The unit, which may be "", if most of these cells are numbers in one."""
    units = Counter(found.unit for found in map(quantity, texts) if found)
    return next((unit for unit, count in units.items() if count > len(texts) / 2), None)


def read_numbers(
    table: Table, column: Column, remedy: str, habit: NumberHabit | None = None
) -> Numbers:
    """A column's numbers. `habit` settles what the table itself leaves open."""
    if (key := ("numbers", id(column))) not in table.findings:
        table.findings[key] = _plain(table, column) or _read(table, column, remedy, habit)
    numbers: Numbers = table.findings[key]
    return numbers


def _plain(table: Table, column: Column) -> Numbers | None:
    """The quick way, for a column whose cells Python reads, and whose points are not in doubt."""
    whole = "".join(column.texts)
    pointed = "." in whole and any("." in t and not is_unmeasured(t) for t in column.texts)
    if not column.exact:
        if "_" in whole or (pointed and table.notation.decimal == ","):
            return None
        if pointed and not any(map(_POINT.fullmatch, column.texts[:SAMPLE])):
            return None
    try:
        values = array("d", map(_float, column.texts))
    except ValueError:
        return None
    if any(map(_LARGEST.__lt__, map(abs, values))):
        return None
    mark = "." if pointed else table.notation.decimal
    return Numbers(values, "", NumberStyle(mark, grouped=False, whole=not pointed))


def _float(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        if is_unmeasured(text):
            return math.nan
        raise


def _read(table: Table, column: Column, remedy: str, habit: NumberHabit | None) -> Numbers:
    cells: dict[int, Quantity] = {}
    for code, text in enumerate(column.texts):
        if found := quantity(text):
            cells[code] = found
        elif _INFINITY.fullmatch(text.lower()):
            raise table.error(column, code, "is not finite. Correct it, or leave the cell empty.")
        elif not table.lacks_value(text):
            raise table.error(column, code, f"is not a number. {remedy}")

    units = Counter(cell.unit for cell in cells.values())
    unit = max(units, key=units.__getitem__, default="")
    known = table.notation.decimal or _shown(cells.values()) or _settle(table, column, cells, habit)
    mark, values = known or ".", array("d", [math.nan]) * len(column.texts)
    for code, cell in cells.items():
        if mark not in cell.marks():
            problem = f"is not a number with the decimal mark {mark!r}"
            whose = "--decimal" if table.notation.decimal else "the rest of the column"
            raise table.error(column, code, f"{problem} of {whose}. Use one notation.")
        values[code] = value = cell.value(mark)
        if cell.unit != unit and value != 0:
            usual = f"are in {unit}" if unit else "have no unit"
            raise table.error(
                column, code, f"differs from the other cells, which {usual}. {remedy}"
            )
        if not abs(value) <= _LARGEST:
            raise table.error(column, code, f"is beyond the limit of {_LARGEST:g}. {remedy}")
    digits = "".join(cell.digits for cell in cells.values())
    grouped = _GROUP[mark] in digits
    return Numbers(values, unit, NumberStyle(known, grouped, not grouped and mark not in digits))


def _shown(cells: Iterable[Quantity]) -> str | None:
    """The mark of most of the cells that can be read with one only."""
    votes = (marks[0] for marks in map(Quantity.marks, cells) if len(marks) == 1)
    counts = Counter(islice(votes, _VOTES))
    return max(counts, key=counts.__getitem__, default=None)


def _shown_by_table(table: Table) -> set[str]:
    """The decimal marks of the columns of numbers that show theirs."""
    if "decimal marks" not in table.findings:
        samples = (column.texts[:SAMPLE] for column in table.columns if not column.exact)
        table.findings["decimal marks"] = {
            _shown(filter(None, map(quantity, sample)))
            for sample in samples
            if usual_unit([text for text in sample if not is_unmeasured(text)]) is not None
        } - {None}
    marks: set[str] = table.findings["decimal marks"]
    return marks


def _settle(
    table: Table, column: Column, cells: dict[int, Quantity], habit: NumberHabit | None
) -> str | None:
    """The decimal mark of a column in which no cell shows it, if it matters."""
    unclear = {code: cell for code, cell in cells.items() if cell.is_unclear()}
    if not unclear:
        return None
    code, first = next(iter(unclear.items()))
    seen = "." if "." in first.digits else ","
    alike = [cell for cell in unclear.values() if seen in cell.digits]
    largest = max(abs(cell.value(seen)) for cell in alike)
    bare = max(
        (abs(cell.value(".")) for cell in cells.values() if cell.digits.isdigit()), default=0
    )
    # Whoever writes 930 with no decimals does not write 1.360 for 1.36.
    like_thousands = largest < bare < 1000 and any(cell.digits.endswith("0") for cell in alike)

    marks = _shown_by_table(table)
    # Between commas, a quoted "1,2" in another column is too weak a sign that 1.234 is whole.
    weak = seen == "." and marks == {table.separator}
    shown = min(marks) if len(marks) == 1 and not weak else None
    if like_thousands and shown == seen:
        shown = None
    # Programs that put commas or spaces between fields write decimal points.
    usual = table.separator is None or (seen == "." and table.separator in (",", " ", ""))
    usual = usual and "," not in marks and not (seen == "." and like_thousands)

    if habit is None:
        if mark := shown or ("." if usual else None):
            return mark
    else:
        trained = habit.style.decimal or "."
        # The two readings are a thousand times apart, so one is much nearer to the training data.
        fitting = _GROUP[seen] if largest * 1000**0.5 < habit.size else seen
        if shown:
            return shown if habit.style.decimal in (None, shown) else fitting
        if habit.style.grouped and not (like_thousands and trained == seen):
            return trained
        padded = habit.style.decimal is None and all(c.digits.endswith("00") for c in alike)
        if trained == fitting or (trained == "." and usual and not (habit.style.whole or padded)):
            return trained
    point, comma = map(first.value, DECIMALS)
    raise table.error(
        column,
        code,
        f"may mean {point:g} or {comma:g}. Give --decimal '.' for the first, or ',' otherwise.",
    )


@lru_cache(4096)
def _marks(digits: str) -> tuple[str, ...]:
    if digits.isdecimal() or _POINT.fullmatch(digits):
        return DECIMALS if digits.isdecimal() else (".",)
    digits = digits.lower().partition("e")[0]  # Babel would write out all of 1,111e111111.
    return tuple(
        mark
        for mark in DECIMALS
        if any(not math.isnan(_parse(digits, mark, name, strict=True)) for name in _LOCALES[mark])
    )


def _parse(digits: str, mark: str, locale: str, strict: bool) -> float:
    from babel.numbers import NumberFormatError, parse_decimal

    try:
        return float(parse_decimal(digits.translate(_SPACES[mark]), _locale(locale), strict))
    except (NumberFormatError, ArithmeticError):
        return math.nan


@lru_cache
def _locale(name: str) -> "Locale":
    from babel import Locale

    return Locale.parse(name)
