"""Which cells are one label, which are none, and which labels a model tells apart."""

import numpy as np
import pytest

from lazulite.train import Predictor, train_regression
from lazulite.train.tables.dataset import Dataset


def read(data):
    return Dataset.read(data, {"validation_fraction": 0}, seed=0, linear=False)


@pytest.mark.parametrize(
    ("cells", "classes", "rows"),
    [
        ("AA Aa aa", "AA Aa aa", 3),
        ("AA " * 30 + "Aa " * 9 + "aa BB", "AA Aa aa BB", 41),
        ("AABb AaBb aabb", "AABb AaBb aabb", 3),
        ("mW MW kW", "kW MW mW", 3),
        ("a A b B", "A a B b", 4),
        ("Co CO NO", "CO Co NO", 3),
        ("xYz XyZ abc", "abc XyZ xYz", 3),
        ("Yes yes YES No no NO", "No Yes", 6),
        ("M m F f", "F M", 4),
        ("Bern BERN Thun thun", "Bern Thun", 4),
        ("US " * 9 + "us UK", "UK US", 11),
        ("EU NA SA", "EU NA SA", 3),
        ("EMEA NA APAC N/A", "APAC EMEA NA", 3),
        ("Na K Cl NaN", "Cl K Na", 3),
        ("+ - ?", "+ -", 2),
        ("YES NO NA", "NO YES", 2),
        ("A B NA", "A B", 2),
        ("cat dog nan -", "cat dog", 2),
        ("LOW HIGH NA", "HIGH LOW", 2),
    ],
)
def test_classes(cells, classes, rows):
    labels = cells.split() * 2
    dataset = read({"x": range(len(labels)), "y": labels})
    assert dataset.preprocessing.target.labels == classes.split()
    assert len(dataset.training.targets) == 2 * rows
    assert set(dataset.training.targets.tolist()) == set(range(len(classes.split())))


@pytest.mark.parametrize(
    ("labels", "written"),
    [
        (["AA", "Aa", "aa"], ["AA ", "Aa", "aa"]),
        (["EU", "NA", ""], ["eu", "NA", "null"]),
        (["yes", "no"], [True, "FALSE"]),
        (["007", "x12", "042"], [7, "X12", "42"]),
    ],
)
def test_a_category_finds_its_labels_again(out, caplog, labels, written):
    values = [10.5 * i for i in range(len(labels))]
    data = {"kind": labels * 3, "y": values * 3}
    train_regression(data, folder := out(), categorical=["kind"], validation_fraction=0)
    found = Predictor.load(folder).predict({"kind": written}).predictions
    assert found == pytest.approx(values, abs=1e-9)
    assert "no category" not in caplog.text


@pytest.mark.parametrize(("name", "singles"), [("street", 0), ("shop_id", 0), ("street", 1500)])
def test_every_label_with_enough_rows_counts(out, name, singles):
    effects = np.random.default_rng(0).normal(size=250)
    labels = [f"k{i}" for i in range(250)]
    data = {
        name: labels * 5 + [f"once{i}" for i in range(singles)],
        "y": [*effects] * 5 + [9.0] * singles,
    }
    train_regression(data, folder := out(), validation_fraction=0)
    found = Predictor.load(folder).predict({name: [*labels, "new", ""]}).predictions
    mean = np.mean(data["y"])
    assert found == pytest.approx([*effects, 9 if singles else mean, mean])


@pytest.mark.parametrize("code", ["PC {}", "A/5 {}", "C{}", "{}A", "STON/O2. {}", "{}-1234"])
def test_codes_that_are_mostly_digits(code):
    tickets = [str(17000 + i) if i % 4 else code.format(17000 + i) for i in range(40)]
    data = {"ticket": tickets + tickets[:8], "line": tickets[:8] * 6, "y": range(48)}
    preprocessing = read(data).preprocessing
    assert preprocessing.ids == ["ticket"]
    assert preprocessing.report["line"].startswith("category")


def test_a_few_numbers_and_an_open_end_are_labels():
    report = read({"children": ["0", "1", "2", "3+"] * 3, "y": range(12)}).preprocessing.report
    assert report["children"] == "category, encoded as 0, 1, 2, 3+"


@pytest.mark.parametrize(
    "slips", [["1O5"], ["about 9", "ca. 12"], ["5K", "12K"], ["10-20", "<5"], ["12²"]]
)
def test_slips_among_numbers_are_not_codes(slips):
    with pytest.raises(ValueError, match=r"row 21, column 'x'"):
        read({"x": [*range(20), *slips], "y": range(20 + len(slips))})
