"""The table in a CSV file, as people and spreadsheets lay it out."""

import logging
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count, islice

from lazulite.train.tables.dialect import Dialect, Row, find_dialect, split_rows
from lazulite.train.tables.numerals import is_number
from lazulite.train.tables.summaries import captions, is_caption, summary_rows
from lazulite.train.tables.table import (
    Column,
    Notation,
    Table,
    counted,
    is_missing,
    is_unmeasured,
    listing,
    name_key,
    quoted,
)

_LOGGER = logging.getLogger(__name__)

_SAMPLE_ROWS = 100
_CELLS_AT_ONCE = 200_000
_SPARE_CELLS = 1_000_000
_SIGNS = {*"$€£¥₹₩%°", "°C", "°F"}
_UNIT = re.compile(r"[(\[].*[)\]]|[^\d\s][^\s]{0,7}")


def parse_table(
    text: str, origin: str, notation: Notation, names: Sequence[str] = (), every_row: bool = False
) -> Table:
    """The table in `text`, without the titles and notes around it.

    `names` are those of columns that it should have. With `every_row`, as for predictions, rows
    that are empty, short or totals stay in their places.
    """
    if declared := re.match(r'"?sep=([^\w\n"])"?\n', text):
        # Excel's way to name the separator.
        dialect, text = Dialect(declared[1]), text[declared.end() - 1 :]
    else:
        dialect = find_dialect(text, names)
    sample = list(islice(_filled(split_rows(text, dialect, origin)), _SAMPLE_ROWS))
    if not sample:
        raise ValueError(f"{origin} is empty, where a table was expected.")

    at, numeric = _find_header(sample, names)
    header, body = sample[at], sample[at + 1 :]
    skipped = [(row, "above the header") for row in sample[:at]]
    if has_row_names := _has_row_names(header, body):
        header = Row(header.number, ["", *header.cells])
    start = header.number
    if body and _is_units(body[0].cells, numeric):
        skipped.append((body[0], "units"))
        start = body.pop(0).number

    rows: Iterable[Row] = islice(split_rows(text, dialect, origin), start, None)
    rows = _without_blank_lines(rows, len(header.cells)) if every_row else _filled(rows)
    rows = _without_notes(rows, header, _note_test(body, len(header.cells), every_row), skipped)
    numbers, columns = _gather(header.cells, _fitted(rows, header, origin, every_row))
    if not numbers:
        raise ValueError(f"{origin} has no rows of data below its header, row {header.number}.")
    table = Table(origin, numbers, columns, notation, dialect.separator)
    if has_row_names:
        _require_row_names(table)
    if every_row:
        table = replace(table, captions=captions(table))
    elif summaries := summary_rows(table):
        for row in summaries:
            skipped.append((Row(numbers[row], [c.texts[c.codes[row]] for c in columns]), "totals"))
        kept = sorted(set(range(len(table))).difference(summaries))
        columns = [column.take(kept) for column in columns]
        table = replace(table, rows=[numbers[row] for row in kept], columns=columns)
    _report(origin, skipped)
    return table


def _report(origin: str, skipped: list[tuple[Row, str]]) -> None:
    for reason in dict.fromkeys(reason for _, reason in skipped):
        which = [row for row, why in skipped if why == reason]
        _LOGGER.info(
            "%s: skipped %s %s (%s): %s",
            origin,
            "row" if len(which) == 1 else "rows",
            listing([str(row.number) for row in which]),
            reason,
            quoted(" ".join(filter(None, which[0].cells))),
        )


def _filled(rows: Iterable[Row]) -> Iterator[Row]:
    return (row for row in rows if any(row.cells))


def _without_blank_lines(rows: Iterable[Row], width: int) -> Iterator[Row]:
    """A line of separators is a row. So is a blank line, but only between the cells of a column."""
    last = None
    for row in rows:
        if len(row.cells) > 1 or any(row.cells) or (width == 1 and row.cells):
            if width == 1 and last is not None:
                yield from (Row(number, [""]) for number in range(last + 1, row.number))
            last = row.number
            yield row
        elif last is None:
            last = row.number - 1


def _find_header(sample: Sequence[Row], names: Sequence[str]) -> tuple[int, set[int]]:
    """Which of the first rows names the columns, and which columns hold numbers."""
    widths = Counter(len(row.cells) for row in sample)
    width = max(widths, key=lambda width: (width > 1, widths[width], width))
    body = [row.cells for row in sample if len(row.cells) == width]
    body = body[len(body) // 2 :]
    numeric = {
        i
        for i, cells in enumerate(zip(*body, strict=True))
        if sum(map(is_number, cells)) > sum(not is_missing(cell) for cell in cells) / 2
    }
    used = sum(any(cells) for cells in zip(*body, strict=True))

    wanted = set(map(name_key, names))
    naming = [
        at for at, row in enumerate(sample) if wanted and wanted <= set(map(name_key, row.cells))
    ]
    if naming:  # A title may be the name of the only column wanted.
        return max(naming, key=lambda at: _named(sample[at].cells)), numeric

    def filled(at: int) -> int:
        return sum(not is_missing(cell) for cell in sample[at].cells)

    def is_data(cells: list[str]) -> bool:
        found = sum(is_number(cells[i]) for i in numeric if i < len(cells))
        return len(cells) >= width and found > len(numeric) / 2

    wide = [at for at in range(len(sample)) if filled(at) > used / 2]
    if numeric:
        first = next((at for at in wide if is_data(sample[at].cells)), 0)
        if above := [at for at in wide if at < first]:
            return max(above, key=filled), numeric
    return next(
        (at for at in range(len(sample)) if _named(sample[at].cells) > used / 2), 0
    ), numeric


def _named(cells: list[str]) -> int:
    # pandas and R leave the column of row labels without a name.
    return sum(map(bool, cells)) + (not cells[0])


def _has_row_names(header: Row, body: Sequence[Row]) -> bool:
    """Whether the rows have a field more than the header, as R's write.table saves them."""
    width = len(header.cells) + 1
    full = [row.cells for row in body if len(row.cells) == width]
    return len(full) > len(body) / 2 and any(cells[-1] for cells in full)


def _require_row_names(table: Table) -> None:
    """Row names differ. Otherwise the extra field is more likely half of a cell."""
    column = table.columns[0]
    for code, rows in Counter(column.codes).most_common(1):
        if rows > 1:
            raise table.error(
                column,
                code,
                "repeats, so it is no row's name, but the rows have a field more than the header. "
                "Name every column, and put quotes around a cell that holds the separator.",
            )
    _LOGGER.info("%s: the header is a field short, so the first holds row names.", table.origin)


def _is_units(cells: list[str], numeric: set[int]) -> bool:
    given = {i: cell for i, cell in enumerate(cells) if not is_unmeasured(cell)}
    marked = {
        cell for i, cell in given.items() if cell[0] in "([" or (i in numeric and cell in _SIGNS)
    }
    return (
        all(_UNIT.fullmatch(cell) and not is_number(cell) for cell in given.values())
        and all(i in numeric or cell in marked for i, cell in given.items())
        and len(given.keys() & numeric) > (0 if marked else 1)
    )


def _note_test(body: Sequence[Row], width: int, every_row: bool) -> Callable[[str], bool]:
    """What tells a note from the first cell of a row whose other cells are empty."""
    firsts = [row.cells[0] for row in body if any(row.cells[1:])]
    numeric = sum(map(is_number, firsts)) > len(firsts) / 2
    words = max((len(cell.split()) for cell in firsts), default=1)
    signs = {sign for sign in "#*:" if not any(sign in cell for cell in firsts)}

    def is_note(cell: str) -> bool:
        if not every_row:  # Such a row has nothing to learn from.
            return width > 1 and not (is_number(cell) or is_unmeasured(cell))
        if width == 1 or is_unmeasured(cell) or is_number(cell) or is_caption(cell):
            return False
        is_rule = not any(map(str.isalnum, cell)) and len(cell) > 2
        return numeric or is_rule or len(cell.split()) > words + 1 or not signs.isdisjoint(cell)

    return is_note


def _without_notes(
    rows: Iterable[Row], header: Row, is_note: Callable[[str], bool], skipped: list[tuple[Row, str]]
) -> Iterator[Row]:
    """The rows that are not comments, notes at the end or headers. Those go into `skipped`."""
    named = max(i for i, name in enumerate(header.cells, 1) if name)
    pending: list[Row] = []
    for row in rows:
        cells = row.cells
        alone = len(cells) == 1 or not (cells[1] or any(cells[2:]))
        if cells == header.cells:
            skipped.append((row, "the header again"))
        elif (alone or len(cells) < named) and cells[0].startswith("#") and is_note(cells[0]):
            skipped.append((row, "a comment"))
        elif alone and (pending or is_note(cells[0])):
            pending.append(row)
        else:
            yield from pending
            pending.clear()
            yield row
    skipped.extend((row, "below the table") for row in pending if row.cells[0])


def _fitted(rows: Iterable[Row], header: Row, origin: str, every_row: bool) -> Iterator[Row]:
    """The rows, each as wide as the header."""
    width = len(header.cells)
    least = 1 if every_row else max(i for i, name in enumerate(header.cells, 1) if name)
    # A header of a million unnamed columns must not make each short row a million cells.
    spare_cells = _SPARE_CELLS
    for row in rows:
        cells = row.cells
        short = len(cells) < least and not is_caption(cells[0])
        if len(cells) == width:
            yield row
        elif short or any(cells[width:]) or len(cells) < width - spare_cells:
            cause = "Put quotes around a cell that holds the separator."
            if len(cells) < width:
                cause = f"It ends before column {header.cells[len(cells)]!r}. Fill it out."
            raise ValueError(
                f"{origin}, row {row.number} has {counted(len(cells), 'field')}, but the header "
                f"in row {header.number} has {width}. {cause}"
            )
        else:
            yield Row(row.number, (cells + [""] * width)[:width])
        spare_cells += 10 * len(cells) - width


def _gather(names: list[str], rows: Iterator[Row]) -> tuple[Sequence[int], list[Column]]:
    """The rows' numbers and their columns, without ever holding all the cells as strings."""
    numbers = array("i")
    seen: list[dict[str, int]] = [defaultdict(count().__next__) for _ in names]
    codes = [array("i") for _ in names]
    while block := list(islice(rows, _CELLS_AT_ONCE // len(names) + 1)):
        numbers.extend(row.number for row in block)
        for i, cells in enumerate(zip(*(row.cells for row in block), strict=True)):
            codes[i].extend(map(seen[i].__getitem__, cells))
    return numbers, [
        Column(" ".join(name.split()) or f"column {i + 1}", list(seen[i]), codes[i])
        for i, name in enumerate(names)
        if name or any(seen[i])
    ]
