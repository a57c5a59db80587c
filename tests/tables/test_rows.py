"""Which rows are trained on, and that every row gets a prediction in its place."""

import numpy as np
import pytest

from lazulite.train import Predictor, train_regression
from lazulite.train.tables.delimited import parse_table
from lazulite.train.tables.table import Notation

SHOPS = "shop,a,b\nNorth,1,10\nEast,2,20.5\nSouth,6,30\n"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Of a + b, and of a alone. The mean of a is 3, and that of b is 20."""
    folder = tmp_path_factory.mktemp("models")
    data = {"a": [1, 2, 6], "b": [10, 30, 20], "y": [11, 32, 26]}
    train_regression(data, folder / "sum")
    train_regression({"a": [1, 2, 6], "y": [1, 2, 6]}, folder / "a")
    return {name: Predictor.load(folder / name) for name in ("sum", "a")}


@pytest.mark.parametrize(
    ("model", "text", "expected"),
    [
        ("sum", "id,a,b\n,,\np,1,2\n,,\nq,3,4\n,,\n", [23, 3, 23, 7, 23]),
        ("sum", "id,a,b\np,1,2\nq,3,4\nTotal,4,6\nAverage,2,3\n", [3, 7, 10, 5]),
        ("sum", "a,b\n1,2\n3,4\nTotal,6\n", [3, 7, 9]),
        ("sum", "id,a,b\np,1\nq\nr,3,4\ns\n", [21, 23, 7, 23]),
        ("sum", "id;a;b\np\nq\nr\ns;3;4\n", [23, 23, 23, 7]),
        ("sum", "a,b\n1\n2\n", [21, 22]),
        ("sum", "id,a,b\n#1,1,2\n#2\n#3,3\n", [3, 23, 23]),
        ("sum", "id,a,b\np,NA,NA\n,,\nq,1,2\n", [23, 23, 3]),
        ("sum", "Shops\n\nid,a,b\np,1,2\n\n# later\nq,3,4\nSource: invented\n", [3, 7]),
        ("a", 'a\n\n1\n\n""\n2\n\n', [3, 1, 3, 3, 2]),
        ("a", "Title\na\n1,5\n2,25\n", [1.5, 2.25]),
        ("a", "a\n1 500\n2 250\n", [1500, 2250]),
        ("a", '"a"\n"1" 1.5\n"2" 7\n', [1.5, 7]),
    ],
)
def test_every_row_gets_a_prediction(models, write, model, text, expected):
    assert models[model].predict(write(text)).predictions == pytest.approx(expected)


def test_ids_stay_as_they_were_written(models, write):
    result = models["a"].predict(write("id,a\n007,1\n1e3,2\nNA,3\n,\n1.50\n"), ids=["id"])
    assert result.ids == {"id": ["007", "1e3", "NA", "", "1.50"]}


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        (SHOPS + "Total,9,60.5\nAverage,3,20.2\n", [2, 3, 4]),
        (SHOPS + "\nGRAND TOTAL:,9,\nMin,1,10\nMax,6,30\nCount,3,3\n", [2, 3, 4]),
        (SHOPS + "Total 2024,9,60.5\n", [2, 3, 4]),
        (SHOPS + ",9,60.5\n", [2, 3, 4]),
        (SHOPS + "Итого,9,60.5\nSource: invented,,\n", [2, 3, 4]),
        (
            SHOPS + "Subtotal,9,60.5\nWest,4,1\nCity,5,2\nSubtotal,9,3\nTotal,18,63.5\n",
            [2, 3, 4, 6, 7],
        ),
        (SHOPS.replace("\n", "\nTotal,9,60.5\n", 1), [3, 4, 5]),
        (SHOPS + "Max,4,17\n", [2, 3, 4, 5]),
        (SHOPS + "Total Energies,4,17\n", [2, 3, 4, 5]),
        (SHOPS + ",4,17\n", [2, 3, 4, 5]),
        ("rating,a\nAverage,1\nGood,2\nAverage,3\n", [2, 3, 4]),
        ("rating,a\nGood,1\nGood,2\nAverage,4\nAverage,5\n", [2, 3, 4, 5]),
        ("n,shop,a\n1,x,2\n2,y,3\n3,z,7\n4,Total,12\n", [2, 3, 4]),
        ("a,rating\n1,Good\n2,Average\n", [2, 3]),
    ],
)
def test_rows_that_sum_up_others_are_not_trained_on(text, rows):
    assert list(parse_table(text, "f", Notation()).rows) == rows


@pytest.mark.parametrize("separator", " \t,;")
def test_a_header_that_is_a_field_short(separator):
    text = '"a" "b"\n"Fiat_128" 1.5 "say_\\"x\\""\n"Audi" 2 NA\n'.replace(" ", separator)
    table = parse_table(text, "f", Notation())
    assert {column.name: column.cells() for column in table.columns} == {
        "column 1": ["Fiat_128", "Audi"],
        "a": ["1.5", "2"],
        "b": ['say_"x"', "NA"],
    }


def test_row_names_that_repeat_are_refused():
    with pytest.raises(ValueError, match=r"row 2.* a field more than the header"):
        parse_table("a,b\n1,5,x\n1,25,y\n", "f", Notation())


@pytest.mark.parametrize(
    ("encoding", "names", "towns"),
    [
        ("cp1251", "город,площадь,цена", ["Москва", "Казань", "Самара"]),
        ("shift_jis", "都市,面積,価格", ["東京", "大阪", "名古屋"]),
    ],
)
def test_other_encodings(write, out, encoding, names, towns):
    text = names + "".join(f"\n{towns[i % 3]},{i},{i + 0.5 * (i % 3)}" for i in range(12))
    town, area, price = names.split(",")
    summary = train_regression(write(text.encode(encoding)), out(), target=price)
    assert summary["coefficients"].keys() == {area, *(f"{town}={t}" for t in sorted(towns)[1:])}


def test_a_frame_as_a_dict(reference, models):
    frame = reference("pandas").DataFrame({"a": [1.125, None], "b": [2, 4]}, index=[70, 5])
    shuffled = {"a": {70: 1.125, 5: None}, "b": {5: 4, 70: 2}}
    for data in (frame.to_dict(), frame.to_dict("list"), dict(frame), shuffled):
        assert models["sum"].predict(data, decimal=",").predictions == pytest.approx([3.125, 7])
    with pytest.raises(TypeError, match="a dict of columns, not a list"):
        models["sum"].predict(frame.to_dict("records"))
    with pytest.raises(ValueError, match="'b' is a dict whose keys differ"):
        models["sum"].predict({"a": {0: 1}, "b": {1: 2}})
    with pytest.raises(TypeError, match="'a' must be a list"):
        models["a"].predict({"a": {1, 2}})


def test_numpy_dates_and_bytes(out):
    days = np.array(["1970-01-02", "1970-01-04", "1970-01-09", "1970-01-03"], "datetime64[ns]")
    data = {"day": days, "kind": np.array([b"a", b"b", b"a", b"b"]), "y": [1, 8, 8, 7]}
    assert train_regression(data, out())["coefficients"] == pytest.approx(
        {"day (days since 1970)": 1, "kind=b": 5}
    )
