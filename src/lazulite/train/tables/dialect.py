"""From a CSV file's text to rows of cells. CleverCSV finds the separator and the quotes."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from lazulite.train.tables.numerals import is_number
from lazulite.train.tables.table import name_key

# A comma comes last, because it also occurs inside numbers and names.
_SEPARATORS = ("\t", ";", "|", ",")
_WORD = re.compile(r"""[^\t;|, "'\\\n]+""")
_SAMPLE_LINES, _SAMPLE_CHARACTERS = 100, 20_000


class Dialect(NamedTuple):
    """How a file's cells are set apart. With one column, the separator is ""."""

    separator: str
    quote: str = '"'
    escape: str | None = None


class Row(NamedTuple):
    """The cells of a row, and its number as a spreadsheet would show it."""

    number: int
    cells: list[str]


def find_dialect(text: str, names: Sequence[str]) -> Dialect:
    """That of the first lines. `names` are those of columns that the table should have."""
    from clevercsv import Detector

    text = text.lstrip("\n")
    start = text[:_SAMPLE_CHARACTERS]
    if len(text) > _SAMPLE_CHARACTERS:
        start = start.rpartition("\n")[0] or start
    lines = list(islice(filter(str.strip, start.split("\n")), _SAMPLE_LINES))
    # What is on every line outranks what is only in the cells, such as the bars of a|b|c. A space
    # is in too many cells to count, unless nothing else is there.
    bare = list(filter(None, re.sub(r'"[^"]*"', "x", "\n".join(lines)).split("\n")))
    shares = {mark: sum(mark in line for line in bare) for mark in _SEPARATORS}
    offered = [mark for mark in _SEPARATORS if shares[mark] == len(bare)][:1] or list(_SEPARATORS)
    offered += [" "] if max(shares.values()) < len(bare) / 2 else []
    # CleverCSV's patterns can take minutes on a long word, so it sees one character of each.
    outline = _WORD.sub(lambda word: "1" if word[0][-1].isdigit() else "x", "\n".join(lines))
    found = Detector().detect(outline, offered)
    if found is None:
        return Dialect(max(shares, key=shares.__getitem__))

    separator = found.delimiter or ""
    split = [line.strip() for line in lines if separator in line]
    keys = [name_key(line) for line in lines] if len(names) == 1 else []
    naming = [key for key in keys if name_key(names[0]) in key]
    # One column, whose commas or spaces are inside its cells.
    if all(map(is_number, split)) or (naming and naming == [name_key(names[0])]):
        separator = ""
    return Dialect(separator, found.quotechar or '"', "\\" if found.escapechar == "\\" else None)


def split_rows(text: str, dialect: Dialect, origin: str) -> Iterator[Row]:
    """All the rows. That of a blank line has no cells."""
    # A StringIO would take four bytes for each character.
    lines = (line[0] for line in re.finditer(r"[^\n]*\n|[^\n]+", text))
    reader = csv.reader(
        lines,
        delimiter=dialect.separator or "\x1f",
        quotechar=dialect.quote,
        escapechar=dialect.escape,
        skipinitialspace=True,
        strict=True,
    )
    number = 0
    try:
        for number, cells in enumerate(reader, 1):
            yield Row(number, list(map(str.strip, cells)))
    except csv.Error as error:
        if "field limit" in str(error):
            raise ValueError(
                f"{origin}, row {number + 1}: a cell is longer than the limit of "
                f"{csv.field_size_limit():,} characters. Look for a quote that is not closed."
            ) from None
        raise ValueError(
            f"{origin}, row {number + 1}: a quoted cell does not end where a cell should. "
            f"Close its quotes, and write a quote inside it as {2 * dialect.quote}."
        ) from None
