"""The dates in a column: the order of their fields, and their century. dateutil reads each one."""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from datetime import UTC, date, datetime, timedelta
from functools import cache, lru_cache
from typing import TYPE_CHECKING, NamedTuple

from lazulite.train.tables.table import DATE_ORDERS, SAMPLE, Column, Table, fold

if TYPE_CHECKING:
    from dateutil.parser import parser

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_LANGUAGES = ("en", "de", "fr", "es", "it", "pt", "nl", "ru")
# dateutil also takes "7" and "May" for dates, so a cell must have one of these forms.
_ISO = re.compile(r"\d{4}-\d\d-\d\d([T ].*)?|(19|20)\d{6}(T.*)?")
_FIELDS = re.compile(r"(?P<day>(\d{4}|\d\d?)([-/.]) ?(\d\d?)\3 ?(\d{4}|\d\d?))(?:[Tt, ](.*))?")
_MONTH = re.compile(r"(19|20)\d\d[-/](0[1-9]|1[0-2])|(0?[1-9]|1[0-2])[-/](19|20)\d\d")
_NAMED = re.compile(r"(?=.*[^\W\d_]{3})(?=\d\d?[^\d:]+\d|.*\d[-/,] ?\d|.*\W(1[5-9]|2\d)\d\d\b)")

# Years of two digits wait here for their century. The leap years are those of 2000 to 2099.
_UNDATED = 9600
_NEAR_FUTURE = 10
_BIRTH = re.compile(r"birth|born|\bdob|dob\b|geb|naiss|nacim|nasc")
_DEADLINE = re.compile(r"expir|matur|due|until|\bend|deadline|retire")


class DateStyle(NamedTuple):
    """How a column's dates are written.

    Attributes:
        order: That of the day, the month and the year, if a cell needed one.
        last_year: The last of the hundred years that two digits stand for.
        dotted: Whether that order is of dates with dots.
    """

    order: str | None
    last_year: int
    dotted: bool


class Dates(NamedTuple):
    """Each distinct cell of a column in days since 1970, or NaN; and how they are written."""

    days: Sequence[float]
    style: DateStyle


def is_date(text: str) -> bool:
    """Whether the cell is a date in some order."""
    return bool(_readings(text))


def read_dates(table: Table, column: Column, remedy: str, habit: DateStyle | None = None) -> Dates:
    """A column's dates. `habit` settles what the table itself leaves open."""
    if (key := ("dates", id(column))) not in table.findings:
        table.findings[key] = _read(table, column, remedy, habit)
    dates: Dates = table.findings[key]
    return dates


def show_date(days: float) -> str:
    """The day that is so many after the start of 1970."""
    ordinal = _EPOCH.toordinal() + math.floor(days)
    return date.fromordinal(min(max(ordinal, 1), date.max.toordinal())).isoformat()


def _read(table: Table, column: Column, remedy: str, habit: DateStyle | None) -> Dates:
    cells: dict[int, dict[str, datetime]] = {}
    for code, text in enumerate(column.texts):
        if readings := _readings(text):
            cells[code] = readings
        elif not table.lacks_value(text):
            raise table.error(column, code, f"is not a date, such as 2024-01-31. {remedy}")

    order = _order(table, column, cells, habit)
    moments: dict[int, datetime] = {}
    for code, readings in cells.items():
        if (moment := readings.get(order or next(iter(readings)))) is None:
            whose = "--date-order" if table.notation.date_order else "the rest of the column"
            problem = f"is not a date in the order {order} of {whose}. Use one order."
            raise table.error(column, code, problem)
        moments[code] = moment

    short = {code: m.year % 100 for code, m in moments.items() if m.year // 100 * 100 == _UNDATED}
    last_year = habit.last_year if habit else _last_year(table, column, short)
    days, years = [math.nan] * len(column.texts), set()
    for code, moment in moments.items():
        if code in short:
            try:
                moment = moment.replace(year=last_year - (last_year - short[code]) % 100)
            except ValueError:
                raise table.error(column, code, f"is not in a leap year. {remedy}") from None
        days[code] = (moment - _EPOCH) / timedelta(days=1)
        years.add(moment.year)
    dotted = _dotted([column.texts[code] for code in cells])
    return Dates(days, DateStyle(order, _century_around(years, column, last_year), dotted))


def _order(
    table: Table, column: Column, cells: dict[int, dict[str, datetime]], style: DateStyle | None
) -> str | None:
    """The order of the fields, unless every cell is one date in any."""
    unclear = {code: r for code, r in cells.items() if len(r) < 3 or len(set(r.values())) > 1}
    if not unclear or table.notation.date_order:
        return table.notation.date_order
    possible, habit = _possible(unclear.values()), style.order if style else None
    if len(possible) == 1:
        return possible[0]
    if all(len({r.get(order) for order in possible}) == 1 for r in unclear.values()):
        return habit

    texts = [column.texts[code] for code in unclear]
    likely = _likely(texts, unclear.values())
    shown = _shown_by_table(table).intersection(possible)
    if habit in possible and shown <= {habit}:
        # Dots show the day first, unless the training data showed otherwise in dots.
        by_custom = likely == ["dmy"] and _dotted(texts) and not (style and style.dotted)
        return "dmy" if by_custom else habit
    if len(likely) > 1 and len(shown) == 1 and habit not in possible:
        likely = [order for order in likely if order in shown] or likely
    if len(likely) == 1:
        return likely[0]
    differs = (c for c, r in unclear.items() if len({r.get(order) for order in likely}) > 1)
    if (code := next(differs, None)) is None:
        return likely[0]
    names = {"dmy": "the day", "mdy": "the month", "ymd": "the year"}
    raise table.error(
        column,
        code,
        f"may have {' or '.join(names[order] for order in likely)} first. "
        f"Give --date-order {' or '.join(likely)}.",
    )


def _possible(cells: Collection[dict[str, datetime]]) -> list[str]:
    """The orders in which most cells are dates."""
    votes = Counter(order for readings in cells for order in readings)
    return [order for order in DATE_ORDERS if votes[order] == max(votes.values(), default=0)]


def _likely(texts: Sequence[str], cells: Collection[dict[str, datetime]]) -> list[str]:
    """The possible orders that agree with custom, and do not scatter the dates over the years."""
    orders = _possible(cells)
    if "ymd" in orders and len(orders) > 1:
        last, first = (
            max(years) - min(years) + 1
            for order in (orders[0], "ymd")
            for years in [[readings[order].year for readings in cells if order in readings]]
        )
        # The year is seldom first, except between hyphens.
        if first > 2 * last or (last <= 2 * first and "-" not in texts[0][:3]):
            orders.remove("ymd")
    if "dmy" in orders and "mdy" in orders and _dotted(texts):
        orders.remove("mdy")
    return orders


def _dotted(texts: Sequence[str]) -> bool:
    return all("." in text[:3] for text in texts)


def _shown_by_table(table: Table) -> set[str]:
    """The orders of the columns that are dates in one only."""
    if "date orders" not in table.findings:
        table.findings["date orders"] = set()
        for column in table.columns:
            texts = [text for text in column.texts[:SAMPLE] if _FIELDS.fullmatch(text)]
            cells = [readings for readings in map(_readings, texts) if readings]
            if len(cells) > len(column.texts[:SAMPLE]) / 2 and not _dotted(texts):
                orders = _likely(texts, cells)
                table.findings["date orders"].update(orders if len(orders) == 1 else ())
    shown: set[str] = table.findings["date orders"]
    return shown


def _last_year(table: Table, column: Column, short: dict[int, int]) -> int:
    """The last year that two digits stand for in a column of training data."""
    now, name = date.today().year, fold(column.name).replace("_", " ")
    if _BIRTH.search(name):
        return now
    if _DEADLINE.search(name):
        return max(2068, now + _NEAR_FUTURE)
    ahead = {code: (year - now) % 100 for code, year in short.items()}
    near = [code for code, years in ahead.items() if 0 < years <= _NEAR_FUTURE]
    far = [code for code, year in short.items() if ahead[code] > _NEAR_FUTURE and year < 69]
    if not (near and far):
        return now + _NEAR_FUTURE
    if max(short.values()) >= 69:  # They run on through the last century.
        return now
    year = short[far[0]]
    problem = f"may be in 19{year:02} or in 20{year:02}. Write the years with four digits."
    raise table.error(column, far[0], problem)


def _century_around(years: set[int], column: Column, last_year: int) -> int:
    """The last of a hundred years that hold `years`, and if they can the present."""
    if not years or max(years) - min(years) >= 100 or min(years) < 100 or max(years) > 9000:
        return last_year
    now = date.today().year
    if _BIRTH.search(fold(column.name).replace("_", " ")):
        return min(max(now, *years), min(years) + 99)
    return min(max((min(years) + max(years)) // 2 + 50, now), min(years) + 99)


def _readings(text: str) -> dict[str, datetime]:
    """The moment that a cell names in each order in which it is a date."""
    try:
        if len(text) > 64:
            return {}
        if _ISO.fullmatch(text):
            try:
                moment = datetime.fromisoformat(text)
                return dict.fromkeys(DATE_ORDERS, moment.replace(tzinfo=moment.tzinfo or UTC))
            except ValueError:
                pass  # Such as 2024-01-31 6:00 PM.
        if fields := _FIELDS.fullmatch(text):
            # Rows share their days and their times of day, so each is parsed once.
            clock = _clock(fields[6] or "0:00").timetz()
            return {order: datetime.combine(day, clock) for order, day in _days(fields["day"])}
        if _MONTH.fullmatch(text) or _NAMED.match(text):
            moment = _parse(text)
            named = _MONTH.fullmatch(text) or any(map(_is_month, re.findall(r"[^\W\d_]+", text)))
            return dict.fromkeys(DATE_ORDERS, moment) if named and moment.year > 999 else {}
    except (ValueError, ArithmeticError):
        pass
    return {}


@lru_cache(1 << 16)
def _days(text: str) -> list[tuple[str, datetime]]:
    fields = re.findall(r"\d+", text)
    if len(fields[0]) == 4:
        day = _parse(text)
        return [(order, day) for order in DATE_ORDERS if day.month == int(fields[1])]
    days = []
    for order in DATE_ORDERS:
        year, month, number = (fields[order.index(part)] for part in "ymd")
        # A version, such as 1.2.10, is no date.
        if len(year) == 4 or (len(year) == 2 and ("." not in text or len(text) == 8)):
            try:
                day = _parse(text, dayfirst=order == "dmy", yearfirst=order == "ymd")
            except ValueError:
                continue
            # dateutil tries another order where the one asked for is no date.
            if (day.year % 100, day.month, day.day) == (int(year) % 100, int(month), int(number)):
                days.append((order, day))
    return days


@lru_cache(1 << 17)
def _clock(text: str) -> datetime:
    return _parse(f"2000-01-01 {text}")


def _parse(text: str, dayfirst: bool = False, yearfirst: bool = False) -> datetime:
    """A zone that is only named, such as EST, is ignored: one name stands for several."""
    # dateutil takes GMT+1 as POSIX does, for an hour behind.
    moment = _parser().parse(
        re.sub(r"(GMT|UTC)(?=[+-])", "", text),
        default=datetime(1, 1, 1),
        dayfirst=dayfirst,
        yearfirst=yearfirst,
        tzinfos=lambda _, offset: offset or 0,
    )
    moment.utcoffset()  # Refuses one of a day or more.
    return moment


def _is_month(word: str) -> bool:
    return _parser().info.month(word) is not None


@cache
def _parser() -> "parser":
    from babel.dates import get_month_names
    from dateutil.parser import parser, parserinfo

    names = [
        get_month_names(width, context, language)
        for width in ("wide", "abbreviated")
        for context in ("format", "stand-alone")
        for language in _LANGUAGES
    ]

    class Words(parserinfo):
        JUMP = [*parserinfo.JUMP, "de"]  # noqa: RUF012
        MONTHS = [  # noqa: RUF012
            (*english, *(each[month].rstrip(".") for each in names))
            for month, english in enumerate(parserinfo.MONTHS, 1)
        ]

        def convertyear(self, year: int, century_specified: bool = False) -> int:
            return year if century_specified or year > 99 else _UNDATED + year

    return parser(Words())
