import numpy as np
import pytest

import lazulite.core as mx
from lazulite.train import Predictor, train_regression
from lazulite.train.tables.dataset import Dataset

SIZE = 60
DRAW = np.random.default_rng(0)
X, Y = DRAW.normal(size=(2, SIZE))


def read(data, seed=0, linear=False, **options):
    return Dataset.read(data, options, seed, linear)


def test_each_kind_of_column_is_reported():
    data = {
        "Unnamed: 0": range(SIZE),
        "PassengerId": range(100, 100 + SIZE),
        "name": [f"person {i}" for i in range(SIZE)],
        "shop_id": [7, 12] * 30,
        "grid": range(SIZE),
        "remark": [f"words {i % 50}" for i in range(SIZE)],
        "same": ["x"] * SIZE,
        "blank": [None] * SIZE,
        "mass": [None, "None", *(["1 kg", "3 kg"] * 29)],
        "zip": [10, 9] * 30,
        "rank": ["1st", "2nd", "3rd", "3RD"] * 15,
        "when": [f"1970-01-{1 + i % 30:02}" for i in range(SIZE)],
        "ticket": range(SIZE),
        "leak": Y,
        "y": Y,
    }
    roles = {"ids": ["Ticket"], "ignore": ["leak"], "categorical": ["zip,same"]}
    dataset = read(data, validation_fraction=0, **roles)
    report = dataset.preprocessing.report
    assert dataset.preprocessing.ids == ["Unnamed: 0", "PassengerId", "name", "ticket"]
    assert report["shop_id"] == "category, encoded as 7, 12"
    assert report["grid"].startswith("number")
    assert report["remark"] == "dropped: free text, with 50 different values"
    assert (report["same"], report["blank"]) == ("dropped: constant", "dropped: empty")
    assert report["mass"] == (
        "number in kg, scaled from mean 2 and deviation 1; 2 missing cells imputed with the mean"
    )
    assert report["zip"] == "category, encoded as 9, 10"
    assert report["rank"] == "category, encoded as 1st, 2nd, 3rd"
    assert report["when"].endswith("with its place in the week")
    assert report["leak"] == "dropped: --ignore"
    assert dataset.training.inputs.shape == (SIZE, 2 + 1 + 1 + 2 + 3 + 3)
    assert mx.isfinite(dataset.training.inputs).all()


def test_held_out_rows_shape_nothing():
    data = {"x": X.copy(), "kind": ["a", "b"] * 30, "y": Y.copy()}
    before = read(data, validation_fraction=0.25)
    held_out = np.isin(Y, np.array(before.validation.targets))
    assert held_out.sum() == 15
    data["x"][held_out], data["y"][held_out] = 1e6, -1e6
    data["kind"] = np.where(held_out, "new", data["kind"])
    after = read(data, validation_fraction=0.25)
    assert after.preprocessing == before.preprocessing
    assert after.preprocessing.inputs[0].mean == pytest.approx(X[~held_out].mean())
    assert mx.array_equal(after.training.inputs, before.training.inputs)


def test_the_split_follows_the_seed_and_the_classes():
    data = {"x": range(101), "y": ["a"] * 80 + ["b"] * 20 + ["only"]}
    splits = [read(data, seed).validation for seed in (0, 1, 2, 0)]
    assert all(sorted(split.targets.tolist()) == [0] * 8 + [1] * 2 for split in splits)
    assert len({str(split.inputs.tolist()) for split in splits}) == 3


def test_own_validation_data_is_encoded_as_the_training_data_is():
    dataset = read(
        {"x": [0, 2, 0, 2], "y": [1.5, 2, 3, 4]}, validation={"Y": [9, None], "X": [5, 6]}
    )
    assert len(dataset.training.targets) == 4
    assert (dataset.validation.inputs.tolist(), dataset.validation.targets.tolist()) == ([[4]], [9])


@pytest.mark.parametrize(
    ("targets", "task", "classes"),
    [
        (["no", "Yes", "YES", "Yes."], None, ["no", "Yes"]),
        (["none", "mild", "NA"], None, ["mild", "none"]),
        ([-1, 1], None, [-1, 1]),
        ([0.0, 1.0, 2.0], None, [0, 1, 2]),
        (range(1, 13), None, list(range(1, 13))),
        ([1, 2, 3], "regression", None),
        ([10, 20, 30], None, None),
        ([10, 20, 30], "classification", [10, 20, 30]),
        ([0, 0.5, 1], None, None),
        (range(30), None, None),
    ],
)
def test_a_target_is_a_class_or_a_number(targets, task, classes):
    data = {"x": X, "y": list(targets) * (SIZE // len(targets))}
    target = read(data, task=task, validation_fraction=0).preprocessing.target
    assert (target.values() if hasattr(target, "values") else None) == classes


def test_missing_cells_and_new_categories_take_the_average(out, caplog):
    data = {"x": [0, 1, 2, 5], "kind": ["a", "a", "a", "b"], "y": [0.5, 1.5, 2.5, 13.5]}
    train_regression(data, folder := out())
    rows = {"x": [None, 0, "NA"], "kind": ["A", "c", ""]}
    assert Predictor.load(folder).predict(rows).predictions == pytest.approx([2.5, 2.5, 4.5])
    assert "no category for 'c'" in caplog.text


def test_rare_labels_are_pooled():
    kinds = [f"k{i}" for i in range(100)] * 3 + [f"rare{i}" for i in range(20)]
    preprocessing = read({"kind": kinds, "y": range(320)}, validation_fraction=0).preprocessing
    assert preprocessing.width == 100
    assert preprocessing.report["kind"].endswith("20 rarer values taken as one")


def test_unclear_dates_are_read_as_in_training(out):
    data = {"day": ["01/02/1970", "13/02/1970", "20/03/1970"], "y": [31, 43, 78]}
    train_regression(data, folder := out())
    model, rows = Predictor.load(folder), {"day": ["02/01/1970"]}
    assert model.predict(rows).predictions == pytest.approx([1])
    assert model.predict(rows, date_order="mdy").predictions == pytest.approx([31])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "prise"}, "no column 'prise'.* nearest is 'price'"),
        ({}, "--target. The data has x, kind, price"),
        ({"target": "price", "ignore": ["price"]}, "--ignore and --target both name"),
        ({"target": "price", "ids": ["z"]}, "no column 'z', which --id names"),
        ({"target": "price", "task": "classification"}, "Classes must repeat"),
        ({"target": "price", "class_weights": "balanced"}, "needs classes"),
        ({"target": "kind", "class_weights": {"c": 2}}, "names 'c', but the classes are a, b"),
        ({"target": "kind", "class_weights": {"a": 0}}, "above 0"),
        ({"target": "kind", "task": "regression"}, "row 1, column 'kind': 'a' is not a number"),
        ({"target": "kind", "validation_fraction": 1}, "below 1"),
        (
            {"target": "kind", "validation": {"x": [1], "price": [1], "kind": ["c"]}},
            "row 1, column 'kind': 'c' is not among the classes",
        ),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        read({"x": X, "kind": ["a", "b"] * 30, "price": Y}, **options)
