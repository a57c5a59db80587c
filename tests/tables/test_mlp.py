import gzip
import struct

import numpy as np
import pytest
from tables.samples import columns

from lazulite.train import Predictor, evaluate_table, predict, train_mlp, train_regression

SMALL = {"hidden_dims": [32], "steps": 150, "learning_rate": 0.02}


def pictures(count, seed):
    """Noise, in which the class's row is brighter."""
    draw = np.random.default_rng(seed)
    images, labels = draw.integers(100, size=(count, 3, 4)), np.arange(count) % 3
    images[np.arange(count), labels] += 150
    return images.astype(np.uint8), labels.astype(np.uint8)


def idx(values):
    code = {"u1": 8, "i2": 11, "i4": 12, "f4": 13}[values.dtype.str[1:]]
    header = struct.pack(f">2xBB{values.ndim}I", code, values.ndim, *values.shape)
    return header + values.astype(values.dtype.newbyteorder(">")).tobytes()


def idx_folder(folder, pack=bytes, suffix="", dtype=np.uint8):
    folder.mkdir()
    for split, (images, labels) in {"train": pictures(90, 0), "t10k": pictures(30, 1)}.items():
        (folder / f"{split}-images-idx3-ubyte{suffix}").write_bytes(pack(idx(images.astype(dtype))))
        (folder / f"{split}-labels-idx1-ubyte{suffix}").write_bytes(pack(idx(labels)))
    return folder


def test_it_learns_what_no_line_can(out):
    inputs, fresh = np.random.default_rng(0).uniform(-1, 1, (2, 400, 2))
    for rule, score in (
        (lambda x: np.where(x.prod(1) > 0, "same", "opposite"), "accuracy"),
        (lambda x: 1e6 + 1e3 * x.prod(1), "r2"),
    ):
        data, test = (columns(x * [1e-3, 1e5] + [5, 0], rule(x)) for x in (inputs, fresh))
        train_mlp(data, folder := out(), **SMALL)
        assert evaluate_table(folder, test)[score] > 0.9
        train_regression(data, folder := out(), steps=20)
        assert evaluate_table(folder, test)[score] < 0.7


def test_class_weights_move_the_probabilities(out):
    data = {"x": [0, 1] * 50, "y": ["rare"] * 20 + ["usual"] * 80}
    for weights, expected in ((None, 0.2), ("balanced", 0.5), ({"Rare": 12}, 0.75)):
        options = {"class_weights": weights, "validation_fraction": 0, "batch_size": 100}
        train_mlp(data, folder := out(), dropout=0, **options, **SMALL)
        assert predict(folder, {"x": [0]}).probabilities[0][0] == pytest.approx(expected, abs=0.01)


def test_the_saved_model_scores_as_its_validation_did(out):
    inputs = np.random.default_rng(1).normal(size=(60, 3))
    data, other = (columns(x, np.sin(x.sum(1))) for x in (inputs[:40], inputs[40:]))
    summary = train_mlp(data, folder := out(), validation=other, **SMALL)
    assert (summary["train_rows"], summary["validation_rows"]) == (40, 20)
    assert evaluate_table(folder, other)["rmse"] == summary["val_rmse"]
    with pytest.raises(TypeError, match="Only a regression"):
        Predictor.load(folder).coefficients()


def test_idx_and_npz_files_give_one_model(tmp_path, out):
    (images, labels), (test_images, test_labels) = pictures(90, 0), pictures(30, 1)
    keras, one_hot = tmp_path / "keras.npz", tmp_path / "one-hot.NPZ"
    np.savez(keras, x_train=images, y_train=labels, x_test=test_images, y_test=test_labels)
    with one_hot.open("wb") as file:
        tests = {"test_images": test_images, "test_labels": np.eye(3)[test_labels]}
        np.savez_compressed(file, train_images=images, train_labels=np.eye(3)[labels], **tests)
    sources = [
        idx_folder(tmp_path / "plain"),
        idx_folder(tmp_path / "gzipped", gzip.compress, ".gz"),
        idx_folder(tmp_path / "shorts", dtype=np.int16),
        idx_folder(tmp_path / "floats", dtype=np.float32),
        keras,
        one_hot,
    ]
    weights = set()
    for source in sources:
        train_mlp(source, folder := out(), **SMALL | {"steps": 20})
        weights.add((folder / "model.safetensors").read_bytes())
        scores = evaluate_table(folder, keras)
        assert (scores["rows"], scores["accuracy"]) == (30, 1)
        assert predict(folder, source).predictions == test_labels.tolist()
    assert len(weights) == 1


def test_npz_with_numbers_gaps_and_its_own_validation(tmp_path, out):
    inputs = np.random.default_rng(0).normal(size=(50, 3)) * [1, 1e4, 0] + 0.1
    targets, path = inputs @ [2, 3e-4, 0] + 1, tmp_path / "data.npz"
    np.savez(path, X=inputs[:40], cost=targets[:40], x_val=inputs[40:], cost_val=targets[40:])
    summary = train_regression(path, folder := out(), target="cost")
    assert summary["coefficients"] == pytest.approx({"x0": 2, "x1": 3e-4, "x2": 0})
    assert (summary["train_rows"], summary["validation_rows"]) == (40, 10)
    np.savez(path, np.full((1, 3), np.nan))
    assert predict(folder, path).predictions == pytest.approx([targets[:40].mean()])

    for arrays, message in (
        ({"x": inputs[:, :2], "y": targets}, r"shape \(3,\), but .* has \(2,\)"),
        ({"x": inputs, "y": targets[1:]}, "50 rows of features, but targets of shape"),
        ({"x": inputs * [1, np.inf, 1], "y": targets}, "row 1, feature x1 is infinite"),
        ({"x": inputs}, "has features, but no targets"),
        ({"a": inputs, "b": targets}, "holds a, b, but no features"),
    ):
        np.savez(path, **arrays)
        with pytest.raises(ValueError, match=message):
            evaluate_table(folder, path)


def test_damaged_idx_files_are_named(tmp_path, out):
    folder = idx_folder(tmp_path / "data")
    path = folder / "train-images-idx3-ubyte"
    whole = path.read_bytes()
    for contents, message in (
        (whole[:-5], "holds 1,091 bytes, but its header promises 1,096"),
        (gzip.compress(whole)[:-20], "cut short"),
        (b"<html>", "does not begin as an IDX file"),
        (idx(pictures(5, 0)[0]), "5 rows of features"),
    ):
        path.write_bytes(contents)
        with pytest.raises(ValueError, match=message):
            train_mlp(folder, out())
    path.unlink()
    with pytest.raises(ValueError, match="has no train-images"):
        train_mlp(folder, out())
