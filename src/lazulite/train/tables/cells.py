"""What a column's cells are: numbers, dates, codes or other text."""

import re
from collections import Counter
from typing import Literal

from lazulite.train.tables.dates import is_date
from lazulite.train.tables.numerals import quantity, usual_unit
from lazulite.train.tables.table import SAMPLE, Column, is_unmeasured

_MOST_GRADES = 20
# Digits with letters, as in A/5 21171, or in long runs. Not "about 12", and not the range 10-20.
_CODE = re.compile(
    r"(?!(?:[A-Z]?[a-z]+\.? |.* [a-z]+(?: |$)))(?=.*\d)(?=.*[A-Za-z])\w[\w ./#-]*|\d{3,}(-\d{4,})+"
)


def kind_of(column: Column, packed_dates: bool = True) -> Literal["number", "date", "code", "text"]:
    """What most of a column's distinct cells are. Reading it then finds the exceptions.

    With `packed_dates`, numbers that all read as 20240131 does are dates.
    """
    sample = [text for text in column.texts[:SAMPLE] if not is_unmeasured(text)]
    if (unit := usual_unit(sample)) is None:
        dates = sum(map(is_date, sample))
        return "date" if dates > len(sample) / 2 else "text"
    if packed_dates and all(map(is_date, sample)):
        return "date"
    if _are_grades(column, unit):
        return "text"
    return "code" if not unit and _are_codes(column) else "number"


def _are_grades(column: Column, unit: str) -> bool:
    """Whether it is a few labels, such as 0, 1, 2 and 3+, whose odd ones repeat as no slip does."""
    if len(column.texts) > _MOST_GRADES:
        return False
    odd = [
        code
        for code, text in enumerate(column.texts)
        if not is_unmeasured(text)
        and ((found := quantity(text)) is None or (found.unit != unit and found.digits != "0"))
    ]
    counts = Counter(column.codes if odd else ())
    return bool(odd) and all(counts[code] >= 3 for code in odd)


def _are_codes(column: Column) -> bool:
    """Whether it is runs of digits and codes, too many of them for slips of the hand."""
    codes = 0
    for text in column.texts:
        if not (text.isdecimal() or is_unmeasured(text)):
            found = quantity(text)
            # 85123A is a code, and 5K or 12 kg a number with a unit.
            if found and not re.fullmatch(r"\d{4,}[A-Za-z]{1,2}|\d+[eE]\d+", text):
                return False
            codes += 1 if _CODE.fullmatch(text) and not (found and not found.unit) else -1
    return codes >= 2 or codes >= len(column.texts) / 4
