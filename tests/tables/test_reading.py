"""A table gives one result however it was saved, or a message that says where it is unclear."""

import csv
import gzip
import logging
import math
import random
import unicodedata
from datetime import date

import pytest
from tables.samples import as_csv, houses

from lazulite.train import predict, train_regression
from lazulite.train.tables import numerals
from lazulite.train.tables.cells import kind_of
from lazulite.train.tables.dataset import Dataset
from lazulite.train.tables.dates import read_dates
from lazulite.train.tables.delimited import parse_table
from lazulite.train.tables.numerals import read_numbers, usual_unit
from lazulite.train.tables.table import Notation

ROWS = houses()
HEADER, *BODY = ROWS
CLEAN = as_csv(ROWS)


def respelled(kind, spell, separator=","):
    rows = [[spell(cell) if isinstance(cell, kind) else cell for cell in row] for row in BODY]
    return as_csv([HEADER, *rows], separator)


def grouped(thousands, mark):
    return lambda number: f"{number:,}".translate({ord(","): thousands, ord("."): mark})


SAVED_AS = {
    "semicolons": as_csv(ROWS, ";"),
    "tabs": as_csv(ROWS, "\t"),
    "bars": as_csv(ROWS, "|"),
    "Excel's separator line": "sep=;\n" + as_csv(ROWS, ";"),
    "quotes": as_csv(ROWS, quoting=csv.QUOTE_ALL),
    "spaces": CLEAN.replace(",", " , "),
    "decimal commas": respelled(float, grouped("", ","), ";"),
    "quoted decimal commas": respelled(float, grouped("", ",")),
    "thousands commas": respelled(float, grouped(",", ".")),
    "thousands points": respelled(float, grouped(".", ","), ";"),
    "thousands spaces": respelled(float, grouped("\u202f", ","), ";"),
    "exponents": respelled(float, "{:.12E}".format),
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": as_csv(ROWS, "\t").encode("utf-16"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN),
    "gzip": gzip.compress(CLEAN.encode()),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n  \n", 3),
    "a title": "Houses sold, by town\n\n" + CLEAN,
    "a padded title": "Houses,,,,,,\nExported,2024-05-01,,,,,\n" + CLEAN,
    "comments": "# one\n" + CLEAN.replace("\nH007", "\n# two\nH007") + "Source: invented\n",
    "group names": "House,Size,,,Sale,Class,\n" + CLEAN,
    "units": as_csv([HEADER, ["", "(m²)", "", "", "", "", "EUR"], *BODY]),
    "one sign as units": as_csv([HEADER, ["", "-", "", "", "", "", "$"], *BODY]),
    "two files joined": as_csv([*ROWS[:20], HEADER, *ROWS[20:]]),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "names in capitals": as_csv([[f" {name.upper()} " for name in HEADER], *BODY]),
    "names with underscores": CLEAN.replace("floor area", "Floor_Area"),
    "labels in capitals": CLEAN.replace("Bern", "BERN", 2),
    "columns reversed": as_csv([row[::-1] for row in ROWS]),
    "empty cells": CLEAN.replace(",NA,", ",,"),
    "spreadsheet errors": CLEAN.replace(",NA,", ",#N/A,"),
    "day first": respelled(date, "{:%d/%m/%Y}".format),
    "month first": respelled(date, "{:%m/%d/%y}".format),
    "dotted dates": respelled(date, "{:%d.%m.%Y}".format),
    "month names": respelled(date, "{:%B %d, %Y}".format),
    "timestamps": respelled(date, "{}T05:30:00+05:30".format),
    "packed timestamps": respelled(date, "{:%Y%m%d}T000000".format),
    "packed dates": respelled(date, "{:%Y%m%d}".format),
    "weekdays": respelled(date, "{:%a, %d %b %Y} 01:00:00 GMT+0100".format),
    "single quotes": as_csv(ROWS, quoting=csv.QUOTE_ALL, quotechar="'"),
    "R's write.table": as_csv(
        [HEADER, *([str(i), *row] for i, row in enumerate(BODY, 1))],
        " ",
        quoting=csv.QUOTE_NONNUMERIC,
    ),
}
# `predict` gives these extra rows results of their own.
ONLY_TO_TRAIN_ON = {
    "rows of separators": CLEAN.replace("\n", "\n,,,,,,\n", 3),
    "totals": as_csv([*ROWS, ["Total", 7000, "", "", "", "", 1e7], ["Average", 110]]),
}


def test_every_way_of_saving_gives_the_clean_files_result(write, out):
    def examples(path):
        inputs, targets = Dataset.read(path, {"target": "price"}, seed=0, linear=True).training
        return sorted(inputs.T.tolist()), targets.tolist()

    train_regression(write(CLEAN), model := out(), target="price")
    expected, clean = examples(write(CLEAN)), predict(model, write(CLEAN))
    assert len(expected[0]) == 6
    for name, contents in (SAVED_AS | ONLY_TO_TRAIN_ON).items():
        path = write(contents)
        assert examples(path) == expected, name
        if name in ONLY_TO_TRAIN_ON:
            continue
        result = predict(model, path)
        assert result.predictions == clean.predictions, name
        assert list(result.ids.values())[-1] == [row[0] for row in BODY], name


def test_skipped_rows_are_reported(caplog):
    with caplog.at_level(logging.INFO, "lazulite"):
        table = parse_table("Title\n\na,b\n1,2\n\n3,4\nSum,6\n", "f", Notation())
    assert list(table.rows) == [4, 6]
    assert caplog.messages == [
        "f: skipped row 1 (above the header): 'Title'",
        "f: skipped row 7 (totals): 'Sum 6'",
    ]


@pytest.mark.parametrize(
    ("text", "names", "rows"),
    [
        ("x\n1,5\n2,25\n3\n", ["x"], 3),
        ("a;b\n1,5;2,5\n", ["a", "b"], 1),
        ("size, m;cost, EUR\n1,5;2,5\n3,5;4,5\n", ["size, m", "cost, EUR"], 2),
        ("a,b\nx;y;z,1\nu;v;w,2\n", ["a", "b"], 2),
        (",a,b\nr1,x,y\nr2,z,w\n", ["column 1", "a", "b"], 2),
        ("0,1,2,target\n.5,.2,.1,x\n.1,.2,.3,y\n", ["0", "1", "2", "target"], 2),
        ("Title\nname,2019,2020\nx,1,2\ny,3,4\n", ["name", "2019", "2020"], 2),
        ("a,b,c\nx,NA,NA\ny,1,2\nz,3,4\n", ["a", "b", "c"], 3),
        ("a,b,c\n,none,none\ny,1,2\nz,3,4\n", ["a", "b", "c"], 3),
        ('a,b\n"one\ntwo",1\n"say ""hi""",2\n', ["a", "b"], 2),
        pytest.param("a,b\nhttp://" + "a." * 5000 + ",1\nx\\,2\n", ["a", "b"], 2, id="a long word"),
        ("a,b\n" + "w|x|y|z,1\n" * 50, ["a", "b"], 50),
        ("kind,n\ntotal,1\npart,2\ntotal,3\n", ["kind", "n"], 3),
    ],
)
def test_awkward_layouts_lose_no_rows(text, names, rows):
    table = parse_table(text, "f", Notation())
    assert ([column.name for column in table.columns], len(table)) == (names, rows)


def read_first_column(text, **notation):
    table = parse_table(text, "f", Notation(**notation))
    column = table.columns[0]
    read = {"number": read_numbers, "date": read_dates}[kind_of(column)]
    values = read(table, column, "")[0]
    return [values[code] for code in column.codes]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a,b\n1.234,x\n2.345,y\n", [1.234, 2.345]),
        ("a;b\n1.234;0.5\n2.345;1\n", [1.234, 2.345]),
        ("a;b\n1.234;0,5\n950;1\n", [1234, 950]),
        ("a;b\n1,234;0,5\n950;1\n", [1.234, 950]),
        ('a,b\n"1,234",0.5\n950,1\n', [1234, 950]),
        ("a;b\n1,234;x\n0,125;y\n", [1.234, 0.125]),
        ("a;b\n1.234;x\n1.234.567;y\n", [1234, 1234567]),
        ("a;b\n$1,200.50;x\n($3);y\n-$4;z\n", [1200.5, -3, -4]),
        ("a;b\n1.200,50-;x\n3,25;y\n", [-1200.5, 3.25]),
        ("a;b\n12,5 %;x\n\u22123 %;y\n0;z\n", [12.5, -3, 0]),
        ("a,b\n+1,x\n.5,y\n2.,z\n\uff13,z\n", [1, 0.5, 2, 3]),
        ("a,b\n1970-01-02 6:00 PM,x\n3 Jan 1970,y\n1970-02,z\n", [1.75, 2, 31]),
    ],
)
def test_notations(text, expected):
    assert read_first_column(text) == expected


def test_flags_settle_what_is_ambiguous():
    assert read_first_column("a;b\n1.234;x\n", decimal=",") == [1234]
    assert read_first_column("a;b\n1,234;x\n", decimal=",") == [1.234]
    assert read_first_column("a;b\n1,234;x\n", decimal=".") == [1234]
    assert read_first_column("a,b\n01/02/1970,x\n", date_order="dmy") == [31]
    assert read_first_column("a,b\n01/02/1970,x\n", date_order="mdy") == [1]


def test_random_numbers_survive_each_notation():
    draw = random.Random(1)
    for _ in range(200):
        thousands, mark = draw.choice([("", "."), ("", ","), (",", "."), (".", ","), ("'", ".")])
        values = [round(draw.gauss(0, 10 ** draw.randint(0, 6)), 3) for _ in range(3)]
        rows = [["a", "b"], *([grouped(thousands, mark)(value), "x"] for value in values)]
        text = as_csv([*rows, ["NA", "x"]], draw.choice(",;\t"))
        try:
            *found, missing = read_first_column(text)
        except ValueError as error:
            assert "may mean" in str(error)
            *found, missing = read_first_column(text, decimal=mark)
        assert found == values and math.isnan(missing), text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a;y\n7;1.5\n8;2\nabout 9;3\n", "row 4, column 'a': 'about 9' is not a number"),
        ("T\n\na;y\n7;1\n1,250;5\n9;7\n", "row 5, column 'a': '1,250' may mean 1250 or 1.25"),
        ("a;y\n7;1\n1.250;5\n9;7\n", "row 3, column 'a': '1.250' may mean 1.25 or 1250"),
        ("a;y\n1.5;1\n2,5;5\n3.5;7\n", "row 3, column 'a': '2,5' is not a number with the decimal"),
        ("a,y\n1 kg,1\n2 kg,5\n3 g,7\n", "row 4, column 'a': '3 g' differs .* in kg"),
        ("a,y\n1,1\ninf,5\n3,7\n", "row 3, column 'a': 'inf' is not finite"),
        ("a,y\n1,1\n1e999,5\n3,7\n", "row 3, column 'a': '1e999' is beyond"),
        ("a,y\n1,1.5\n2,5\n3,high\n", "row 4, column 'y': 'high' is not a number"),
        ("a,y\n01/01/2024,1\n01/02/2024,5\n,7\n", "row 3, column 'a': .* --date-order"),
        ("a,y\n13/01/2024,1\n14/01/2024,5\n01/15/2024,7\n", "row 4, column 'a': .* order dmy"),
        ("a,y\n2024-01-01,1\n2024-02-30,5\n2024-03-01,7\n", "row 3, column 'a': .* not a date"),
        ("a,b,y\n1,2,3\n4,5\n6,7,8\n", "row 3 has 2 fields.* before column 'y'"),
        ("a,y\n1,2\n4,5,6\n7,8\n", "row 3 has 3 fields.* quotes"),
        ('a,y\n1,2\n"4,5\n6,7\n', "row 3: a quoted cell does not end"),
        ("a,a,y\n1,2,3\n4,6,6\n7,8,9\n", "2 columns that could be 'a'"),
        ("1.5,2.5\n3.5,4.5\n", "no column 'y'.* add a row of names"),
        ("a,y\n", "no rows of data"),
        ("\n\n", "is empty"),
        ("a,y\n1,NA\n2,\n", "no values in column 'y'"),
        ("a,y\n1,5\n2,5\n", "one value in all training rows"),
        ("a,y\n1,5\n1,6\n1,9\n", r"no column to predict 'y' from: a \(dropped: constant\)"),
        ("PK\x03\x04", "a workbook"),
    ],
)
def test_a_fault_is_named(write, out, text, message):
    folder = out()
    with pytest.raises(ValueError, match=message):
        train_regression(write(text), folder, target="y")
    assert not folder.exists()


def test_the_work_on_a_wide_table_is_in_proportion_to_its_columns(tmp_path, monkeypatch):
    # 1.001 may be a thousand and one, so each column asks what the others show.
    rows = [[f"x{n}" for n in range(200)] + ["y"], *([f"{r}.00{r}"] * 200 + [r] for r in (1, 2, 3))]
    (tmp_path / "wide.csv").write_text(as_csv(rows))
    asked = []
    monkeypatch.setattr(numerals, "usual_unit", lambda texts: asked.append(1) or usual_unit(texts))
    dataset = Dataset.read(tmp_path / "wide.csv", {"task": "regression"}, seed=0, linear=False)
    assert (dataset.preprocessing.width, len(asked)) == (200, 201)
