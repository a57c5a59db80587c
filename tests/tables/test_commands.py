import csv
import io
import json
import shutil
from pathlib import Path

import pytest
from tables.samples import SAVED_RUNS, as_csv, houses, orders

from lazulite.train import Predictions, predict, train_mlp, train_regression

SAVED = Path(__file__).parent / "saved"


@pytest.fixture
def data(write):
    return write(as_csv(houses()))


def test_from_a_file_to_predicted_numbers(run, run_json, data, write, out):
    model, results = out(), out()
    result = run("train", "regression", "--data", data, "--target", "Price", "--out", model)
    assert "missing cells imputed" in result.stderr
    line = next(line for line in result.stdout.splitlines() if line.startswith("floor area"))
    assert float(line.split()[-1]) == pytest.approx(2500, rel=0.02)

    header, *rows = houses(20, seed=1)
    rows[3][-1] = ""
    fresh = write(as_csv([header, *rows]), "fresh.csv")
    scores = run_json("evaluate", "--model", model, "--data", fresh)
    assert scores["rows"] == 19 and scores["r2"] > 0.99 and 2000 < scores["rmse"] < 5000

    rows[4][1:] = ["NA"] * 6
    unsold = write(as_csv([row[:-1] for row in (header, *rows)]), "unsold.csv")
    flags = "predict", "--model", model, "--data", unsold, "--id", "town"
    predictions = run_json(*flags, "--out", results)["predictions"]
    assert run(*flags).stdout == results.read_text("utf-8-sig")
    assert list(csv.reader(io.StringIO(results.read_text("utf-8-sig")))) == [
        ["house_id", "town", "prediction"],
        *([row[0], row[2], repr(value)] for row, value in zip(rows, predictions, strict=True)),
    ]


def test_from_a_file_to_predicted_classes(run, run_json, data, write, out):
    model = out()
    config = write("hidden_dims: [8, 4]\nignore: [price, sold]\nclass_weights: yes=2\n", "run.yaml")
    flags = "--data", data, "--target", "big", "--steps", 100, "--lr", 0.02, "--config", config
    summary = run_json("train", "mlp", *flags, "--out", model)
    assert summary["columns"]["sold"] == "dropped: --ignore"
    assert {"val_accuracy", "val_f1", "val_auc", "val_confusion_matrix"} < summary.keys()
    assert json.loads((model / "config.json").read_text("utf-8"))["hidden_dims"] == [8, 4]
    assert run_json("train", "mlp", *flags, "--out", model, "--resume")["resumed_from_step"] == 100

    result = run_json("predict", "--model", model / "model.safetensors", "--data", data)
    assert result["classes"] == ["no", "yes"]
    for best, (no, yes) in zip(result["predictions"], result["probabilities"], strict=True):
        assert no + yes == pytest.approx(1) and best == ("yes" if yes > no else "no")
    hits = sum(p == row[5] for p, row in zip(result["predictions"], houses()[1:], strict=True))
    assert run_json("evaluate", "--model", model, "--data", data)["accuracy"] == hits / 60 > 0.9
    assert "true \\ predicted  no  yes" in run("evaluate", "--model", model, "--data", data).stdout


def test_text_stays_text_in_a_spreadsheet(tmp_path):
    ids = ["=1+1", "+A1", "-A1", "@SUM(A1)", "-7", 'a,"b"', "Åre"]
    result = Predictions(["=yes"] * 7, {"=id": ids}, ["=yes"], [[1.0]] * 7)
    result.save(path := tmp_path / "out.csv")
    assert path.read_bytes().startswith(b"\xef\xbb\xbf")
    header, *rows = csv.reader(io.StringIO(path.read_text("utf-8-sig")))
    assert header == ["'=id", "prediction", "probability_=yes"]
    assert [row[0] for row in rows] == [f"'{text}" for text in ids[:4]] + ids[4:]
    assert {row[1] for row in rows} == {"'=yes"}
    assert Predictions([-1.5], {"prediction": ["a"]}).to_csv() == (
        "input_prediction,prediction\na,-1.5\n"
    )


@pytest.mark.parametrize("kind", ["regression", "mlp", "mlp-2"])
def test_models_of_each_format_version_still_load(kind):
    """These folders stand for users' models, so they must never be made again."""
    result = predict(SAVED / kind, SAVED / "rows.csv")
    expected = json.loads((SAVED / "expected.json").read_text("utf-8"))[kind]
    assert result.ids == {"house_id": ["H000", "H001", "H002", "H003", "H004", "H005"]}
    found = [p[1] for p in result.probabilities] if result.classes else result.predictions
    assert found == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", SAVED_RUNS)
def test_a_run_of_format_version_1_goes_on_as_it_would_have(tmp_path, name):
    folder = shutil.copytree(SAVED / "runs" / name, tmp_path / name)
    train = train_mlp if name == "mlp" else train_regression
    summary = train(orders(), folder, steps=6, resume=True, **SAVED_RUNS[name])
    result = predict(folder, orders())
    found = [p[0] for p in result.probabilities] if result.classes else result.predictions
    expected = json.loads((SAVED / "runs" / "expected.json").read_text("utf-8"))[name]
    assert summary["resumed_from_step"] == 3
    assert found[1:4] == pytest.approx(expected, rel=1e-5)


def test_predictions_replace_only_earlier_predictions(data, write, tmp_path):
    own = write("house_id,my prediction\nH000,5\n", "own.csv")
    with pytest.raises(FileExistsError, match=r"own\.csv exists, and holds no predictions"):
        predict(SAVED / "mlp", data, own)
    assert own.read_text() == "house_id,my prediction\nH000,5\n"
    for path in (tmp_path / "out.csv", tmp_path / "out.tsv", write("", "empty.csv")):
        for model in ("mlp", "regression", "mlp"):
            predict(SAVED / model, data, path)
            assert ("probability_yes" in path.read_text()) == (model == "mlp")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 3}, "Upgrade Lazulite"),
        ({"model_type": "llama"}, "lazulite generate"),
        ({"hidden_dims": [5]}, "does not match"),
        ({"hidden_dims": "4"}, "must list the widths"),
        ({"inputs": None}, "does not describe its columns"),
        ({"target": {"kind": "classes", "name": "big", "labels": 2}}, "does not describe"),
    ],
)
def test_a_changed_config_is_refused(tmp_path, change, message):
    config = shutil.copytree(SAVED / "mlp", tmp_path / "mlp") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text("utf-8")) | change))
    with pytest.raises(ValueError, match=message):
        predict(config.parent, SAVED / "rows.csv")


def test_errors_are_short_and_have_their_exit_codes(run, data, write, out):
    model, train = ("--model", SAVED / "mlp"), ("train", "mlp", "--data", data, "--out", out())
    wild = write(as_csv(houses(2)).replace("173.6", "1e100"), "wild.csv")
    for arguments, code, message in (
        (("predict", *model, "--data", write("town,x\nBern,1\n", "few.csv")), 1, "no column"),
        (("predict", *model, "--data", wild), 1, "row 2 has no finite prediction"),
        (("predict", *model, "--data", data, "--out", data), 1, "is the data itself"),
        (("predict", *model, "--data", out()), 1, "No such file"),
        (("predict", "--model", out(), "--data", data), 1, "has no config.json"),
        (("evaluate", *model, "--data", data, "--context", 8), 2, "is for language models"),
        (("evaluate", "--model", out(), "--data", data, "--target", "y"), 2, "or an MLP"),
        (("predict", *model, "--data", ""), 1, "name of the data is empty"),
        ((*train, "--out", ""), 1, "--out is empty"),
        ((*train, "-c", write('{"steps": 2.5}', "half.json")), 2, "sets steps, but '2.5'"),
        ((*train, "--hidden-dims", "8,0"), 2, "--hidden-dims"),
        ((*train, "--target", "big", "--hidden-dims", "99999,99999"), 1, "over the limit"),
        ((*train, "--class-weights", "even"), 2, "neither balanced"),
    ):
        result = run(*arguments)
        assert (result.exit_code, result.stdout) == (code, ""), arguments
        assert message in result.stderr.splitlines()[-1], result.stderr


def test_a_count_in_a_config_file_may_have_a_point(run, data, write, out):
    config = write('{"steps": 2.0, "target": "price"}', "run.json")
    result = run("train", "mlp", "--data", data, "--out", out(), "-c", config, "--json")
    assert json.loads(result.stdout)["steps"] == 2
