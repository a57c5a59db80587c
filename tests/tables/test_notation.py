"""What numbers and dates mean in a column, and what a model remembers of how they were written."""

import random
from datetime import date, timedelta

import pytest

from lazulite.train import Predictor, train_regression
from lazulite.train.tables.dates import read_dates, show_date
from lazulite.train.tables.delimited import parse_table
from lazulite.train.tables.numerals import read_numbers
from lazulite.train.tables.table import Notation


def column_of(cells, separator="\t", name="a", other="x", **notation):
    text = "".join(f"{cell}{separator}{other}\n" for cell in cells)
    table = parse_table(f"{name}{separator}b\n{text}", "f", Notation(**notation))
    return table, table.columns[0], ""


def dates(cells, **options):
    return [show_date(days) for days in read_dates(*column_of(cells, **options)).days]


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["500", "930", "1.360"], {"other": "0,5"}, [500, 930, 1360]),
        (["500", "930", "1.360"], {}, None),
        (["500", "930", "1.360"], {"separator": ","}, None),
        (["500", "930", "1.360"], {"other": "47.37"}, None),
        (["1.365", "2.451"], {"separator": "|"}, None),
        (["1", "2", "1.125"], {"separator": ","}, [1, 2, 1.125]),
        (["1,23,456.5", "12,345"], {}, [123456.5, 12345]),
        (["1 234,50", "1'000"], {}, [1234.5, 1000]),
        (["R$ 1.200,50", "R$ -3"], {}, [1200.5, -3]),
        (["CHF 12.50", "CHF 1'000"], {}, [12.5, 1000]),
        (["1,5e3", "-,25", "1.000,000"], {}, [1500, -0.25, 1000]),
    ],
)
def test_numbers(cells, options, expected):
    if expected is None:
        with pytest.raises(ValueError, match=r"'1\.36.' may mean 1\.36.* or 136"):
            read_numbers(*column_of(cells, **options))
    else:
        assert list(read_numbers(*column_of(cells, **options)).values) == expected


GERMAN = "x;y\n1.234,5;1234,5\n980,25;980,25\n2.400,0;2400\n"
UNGROUPED = "x;y\n1,5;1,5\n9,25;9,25\n24;24\n"
POINTS = "x,y\n1234.5,1234.5\n980.25,980.25\n2400,2400\n"
WHOLE = "x,y\n90000,90000\n250000,250000\n175000,175000\n"


@pytest.mark.parametrize(
    ("trained", "given", "expected"),
    [
        (GERMAN, "x\n120.000\n", [120_000]),
        (GERMAN, "id,x\na,120.000\n", [120_000]),
        (GERMAN, "x\n1,250\n", [1.25]),
        (GERMAN, {"x": ["120.000"]}, [120_000]),
        (GERMAN, {"x": [120.125]}, [120.125]),
        (GERMAN, "id,x\na,120.125\nb,1200.5\n", [120.125, 1200.5]),
        (GERMAN, "x,y\n120.125,3.5\n", [120.125]),
        (GERMAN, "x;lat\n1.500;47.37\n", [1500]),
        (UNGROUPED, "x\n1,250\n", [1.25]),
        (UNGROUPED, "id,x\na,1.250\n", None),
        (POINTS, "id,x\na,1.125\n", [1.125]),
        (POINTS, "id;x\na;1.125\n", None),
        (POINTS, "x;y\n1.125;3,5\n", [1125]),
        (POINTS, "id,x\na,930\nb,1.360\n", None),
        (WHOLE, "x\n120.000\n", None),
        (WHOLE, 'id,x\na,"120,000"\n', [120_000]),
    ],
)
def test_a_model_remembers_how_its_numbers_were_written(write, out, trained, given, expected):
    train_regression(write(trained), folder := out())
    model, data = Predictor.load(folder), write(given) if isinstance(given, str) else given
    if expected is None:
        with pytest.raises(ValueError, match=r"may mean .* --decimal"):
            model.predict(data)
    else:
        assert model.predict(data).predictions == pytest.approx(expected)


def test_the_targets_notation_is_remembered_too(write, out):
    train_regression(write("x;y\n1;1.000,0\n2;2.000,0\n4;4.000,0\n"), folder := out())
    assert Predictor.load(folder).evaluate(write("x,y\n3,3.000\n"))["rmse"] < 1e-6


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["01/02/55", "13/02/61", "20/11/99"], {}, ["1955-02-01", "1961-02-13", "1999-11-20"]),
        (["13/02/45", "20/11/05"], {"name": "DOB"}, ["1945-02-13", "2005-11-20"]),
        (["13/02/55", "20/11/24"], {"name": "maturity"}, ["2055-02-13", "2024-11-20"]),
        (["5-Jan-55", "Jan 6, 20", "07JAN2020"], {}, ["1955-01-05", "2020-01-06", "2020-01-07"]),
        (["24-03-05", "24-12-31"], {}, "day or the year first.* dmy or ymd"),
        (["24/03/05", "24/12/31"], {}, "day or the year first"),
        (["24-03-05", "24-12-31"], {"date_order": "ymd"}, ["2024-03-05", "2024-12-31"]),
        (["99-03-05", "01-12-31"], {}, ["1999-03-05", "2001-12-31"]),
        (["05-03-24", "31-12-24"], {}, ["2024-03-05", "2024-12-31"]),
        (["01/02/2024"], {"other": "12/31/2024"}, ["2024-01-02"]),
        (["01.02.2024"], {}, ["2024-02-01"]),
        (["01.02.2024", "01.31.2024"], {}, ["2024-01-02", "2024-01-31"]),
        (["20150301T000000", "20150302T2330Z"], {}, ["2015-03-01", "2015-03-02"]),
        (["5. März 2020", "3 de enero de 2021"], {}, ["2020-03-05", "2021-01-03"]),
        (
            ["March 1st, 2020", "Jan 2021", "02/2021"],
            {},
            ["2020-03-01", "2021-01-01", "2021-02-01"],
        ),
        (["2020/3/1 11:00 PM -02:00"], {}, ["2020-03-02"]),
        (["2024-01-01", "Set 1 of 12"], {}, "'Set 1 of 12' is not a date"),
        (["2024-01-01", "May"], {}, "'May' is not a date"),
        (["2024-01-01", "5 May"], {}, "'5 May' is not a date"),
        (["2024-01-01", "1.2.10"], {}, "'1.2.10' is not a date"),
    ],
)
def test_dates(cells, options, expected):
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            dates(cells, **options)
    else:
        assert dates(cells, **options) == expected


def test_random_dates_are_read_right_or_refused():
    draw, refused = random.Random(0), 0
    for _ in range(150):
        order, mark = draw.choice(["dmy", "mdy", "ymd"]), draw.choice("-/")
        form = mark.join(f"%{part}" for part in order).replace("y", draw.choice("yY"))
        start = date(draw.randint(1972, 2020), 1, 1)
        days = sorted({start + timedelta(draw.randrange(1500)) for _ in range(12)})
        cells = [day.strftime(form) for day in days]
        try:
            found = dates(cells)
        except ValueError as error:
            assert "--date-order" in str(error)
            found, refused = dates(cells, date_order=order), refused + 1
        assert found == list(map(str, days)), cells
    assert refused < 25


@pytest.mark.parametrize(
    ("trained", "given", "expected"),
    [
        (["1931-05-01", "1960-01-01", "1999-12-01"], "28/02/33", date(1933, 2, 28)),
        (["2030-05-01", "2045-01-01", "2060-12-01"], "28/02/55", date(2055, 2, 28)),
        (["01.13.2020", "02.01.2020", "03.20.2020"], "01.02.2021", date(2021, 1, 2)),
        (["99-03-05", "98-01-02", "01-12-31"], "02-03-04", date(2002, 3, 4)),
        (["01/13/2020", "02/01/2020", "03/20/2020"], "01/02/2021", date(2021, 1, 2)),
        (["01/13/2020", "02/01/2020", "03/20/2020"], "01.02.2021", date(2021, 2, 1)),
        (["01/13/2020", "02/01/2020", "03/20/2020"], "25/02/2021", date(2021, 2, 25)),
        (["01/13/2020", "02/01/2020", "03/20/2020"], "2021-02-01", date(2021, 2, 1)),
    ],
)
def test_a_model_remembers_the_order_and_the_century(out, trained, given, expected):
    days = read_dates(*column_of(trained)).days
    train_regression({"day": trained, "y": days}, folder := out())
    found = Predictor.load(folder).predict({"day": [given]}).predictions
    assert found == pytest.approx([(expected - date(1970, 1, 1)).days])
