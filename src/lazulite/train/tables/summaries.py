"""Rows of totals and averages, which are about the data and no part of it."""

import math
import re
import statistics
from collections import Counter
from collections.abc import Callable, Sequence

from lazulite.train.tables.numerals import quantity
from lazulite.train.tables.table import Column, Table, fold, is_unmeasured

_TOTAL = (
    r"(?:sub|grand )?-?totals?|totale|totaal|sum|suma|summe|somme|gesamt(?:summe)?|insgesamt"
    r"|zwischensumme|итого|всего|合計|合计|総計|总计|小計"
)
_MEAN = r"averages?|avg|mean|mittelwert|durchschnitt|moyenne|promedio|среднее|平均"
_PLAIN = re.compile(rf"(?:overall )?(?:{_TOTAL}|{_MEAN})(?: \(.*\))?")
# Each of these may also be the name of a person or a firm, so the row's numbers must bear it out.
_STATISTICS: dict[str, Callable[[list[float]], float]] = {
    rf"(?:.* )?(?:{_TOTAL})(?:[ :].*)?|all|overall|": math.fsum,
    rf"(?:.* )?(?:{_MEAN})(?:[ :].*)?|all|overall": statistics.fmean,
    r"median": statistics.median,
    r"min(?:imum)?": min,
    r"max(?:imum)?": max,
    r"count|n": len,
    r"sd|std|std?\.? ?dev|standard deviation": statistics.stdev,
}
_CAPTION = re.compile("|".join(f"(?:{pattern})" for pattern in _STATISTICS))
_CAPTION_COLUMNS = 3
_MOST_SUMMARIES = 10


def captions(table: Table) -> frozenset[str]:
    """The cells of the first columns that may name such a row."""
    columns = table.columns[:_CAPTION_COLUMNS]
    return frozenset(column.texts[code] for column in columns for code in _caption_codes(column))


def summary_rows(table: Table) -> list[int]:
    """The places of the rows that sum up others."""
    named = _captioned(table)
    data = [row for row in range(len(table)) if row not in named]
    last = _last_rows(table, named, data)
    end = min(last, default=len(table))
    found = {*last, *_subtotals(table, {row: named[row] for row in named if row < end}, data, end)}
    return sorted(found) if len(found) < len(table) else []


def _last_rows(table: Table, named: dict[int, str], data: list[int]) -> list[int]:
    """Those at the end. There "Total" or "Average" is enough, unless it is also a label."""
    captioned = {}
    for row in range(len(table) - 1, max(len(table) - 1 - _MOST_SUMMARIES, 0), -1):
        texts = (column.texts[column.codes[row]] for column in table.columns)
        if (caption := next(filter(is_caption, texts), None)) is None:
            break
        captioned[row] = _caption(caption)
    first = table.columns[0]
    # A last row with no caption, where the other rows have a first cell.
    if not captioned and len(table) > 3 and not first.texts[first.codes[-1]]:
        captioned = {len(table) - 1: ""} if first.codes.count(first.codes[-1]) == 1 else {}

    rows, uses = [row for row in data if row not in captioned], Counter(named.values())
    return [
        row
        for row, caption in captioned.items()
        if (row in named and _PLAIN.fullmatch(caption) and uses[caption] == 1)
        or _bears_out(table, row, caption, rows)
    ]


def _subtotals(table: Table, named: dict[int, str], data: list[int], end: int) -> list[int]:
    """Further up, a caption is as likely a category, so it takes the numbers to tell."""
    rows, found = sorted(named), []
    bounds = [-1, *rows, end]
    for start, row, stop in zip(bounds, rows, bounds[2:], strict=False):
        parts = [range(start + 1, row), range(row + 1, stop), *([data] if row == 0 else [])]
        is_total = re.search(_TOTAL, named[row])
        if is_total and any(_bears_out(table, row, named[row], part) for part in parts):
            found.append(row)
    # The subtotal of a group of one row proves nothing, but the others vouch for it.
    proven = {named[row].rpartition(" ")[2] for row in found}
    alike = [row for row in rows if named[row].rpartition(" ")[2] in proven]
    return alike if len(alike) <= 2 * len(found) else found


def _caption(text: str) -> str:
    return fold(text).rstrip(":. ")


def is_caption(text: str) -> bool:
    """Whether a cell may name such a row."""
    return 0 < len(text) <= 64 and bool(_CAPTION.fullmatch(_caption(text) or "."))


def _caption_codes(column: Column) -> set[int]:
    # Most cells of a large table are numbers, which begin and end with no letter.
    return {
        code
        for code, text in enumerate(column.texts)
        if (text[:1].isalpha() or text[-1:].isalpha()) and is_caption(text)
    }


def _captioned(table: Table) -> dict[int, str]:
    """The rows whose first cell that is not empty is a caption."""
    named: dict[int, str] = {}
    for at, column in enumerate(table.columns[:_CAPTION_COLUMNS]):
        codes = _caption_codes(column)
        for row, code in enumerate(column.codes if codes else ()):
            if code in codes and not any(c.texts[c.codes[row]] for c in table.columns[:at]):
                named[row] = _caption(column.texts[code])
    return named


def _bears_out(table: Table, row: int, caption: str, rows: Sequence[int]) -> bool:
    """Whether most of the row's numbers are what its caption says of `rows`."""
    for pattern, statistic in _STATISTICS.items():
        if len(rows) > 1 and re.fullmatch(pattern, caption):
            verdicts = [_agrees(column, row, rows, statistic) for column in table.columns]
            # Some columns of a row of totals hold a mean, or the row's number.
            agree, differ = verdicts.count(True), verdicts.count(False)
            if agree > differ or (
                agree == differ > 0 and (agree > 1 or re.fullmatch(_TOTAL, caption))
            ):
                return True
    return False


def _agrees(
    column: Column, row: int, rows: Sequence[int], statistic: Callable[[list[float]], float]
) -> bool | None:
    """Whether the row's cell is that of the others, to its last digit. None if it cannot tell."""
    claimed = quantity(column.texts[column.codes[row]])
    if claimed is None or not claimed.value(claimed.marks()[0]):
        return None
    texts = (column.texts[column.codes[other]] for other in rows)
    cells = [quantity(text) for text in texts if not is_unmeasured(text)]
    for mark in claimed.marks():
        values = [cell.value(mark) for cell in cells if cell and mark in cell.marks()]
        if len(values) == len(cells) > 1 and all(abs(value) < 1e150 for value in values):
            step = 10.0 ** -len(claimed.digits.partition(mark)[2])
            if abs(statistic(values) - claimed.value(mark)) <= 0.51 * step + 1e-9 * max(values):
                return True
    return False
