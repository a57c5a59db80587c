import numpy as np
import pytest

import lazulite.core as mx
from lazulite.train.tables.scores import class_scores, number_scores


@pytest.mark.parametrize("classes", [2, 3, 7])
def test_class_scores_agree_with_scikit_learn(reference, classes):
    metrics = reference("sklearn.metrics")
    draw = np.random.default_rng(classes)
    for _ in range(5):
        labels = np.r_[np.arange(classes), draw.integers(classes, size=80)]
        counts = draw.integers(1, 4, (len(labels), classes)) + np.eye(classes)[labels]
        shares = counts / counts.sum(1, keepdims=True)  # With many ties.
        scores = class_scores(
            mx.array(np.log(shares), mx.float64), mx.array(labels), range(classes)
        )
        best, binary = shares.argmax(1), classes == 2
        assert scores.pop("confusion_matrix") == metrics.confusion_matrix(labels, best).tolist()
        assert scores.pop("classes") == list(range(classes))
        auc = metrics.roc_auc_score(labels, shares[:, 1] if binary else shares, multi_class="ovr")
        f1 = metrics.f1_score(labels, best, average="binary" if binary else "macro")
        assert scores.pop("log_loss") == pytest.approx(metrics.log_loss(labels, shares))
        assert scores == pytest.approx({"accuracy": (best == labels).mean(), "f1": f1, "auc": auc})


def test_scores_by_hand():
    shares = mx.array([[0.9, 0.1], [0.4, 0.6], [0.4, 0.6], [0.2, 0.8]])
    assert class_scores(mx.log(shares), mx.array([0, 0, 1, 1]), "ab") == {
        "log_loss": pytest.approx(-np.log(0.9 * 0.4 * 0.6 * 0.8) / 4),
        "accuracy": 0.75,
        "f1": 0.8,
        "auc": 0.875,
        "classes": ["a", "b"],
        "confusion_matrix": [[1, 1], [0, 2]],
    }
    scores = number_scores(mx.array([1.0, 2.0, 6.0]), mx.array([0.0, 2.0, 4.0], mx.float64))
    assert scores == pytest.approx({"rmse": (5 / 3) ** 0.5, "mae": 1, "r2": 1 - 5 / 8})


def test_what_is_undefined_is_none():
    scores = class_scores(mx.log(mx.array([[0.9, 0.1]])), mx.array([0]), "ab")
    assert (scores["accuracy"], scores["f1"], scores["auc"]) == (1, None, None)
    assert number_scores(mx.array([1.0, 2.0]), mx.array([3.0, 3.0]))["r2"] is None
