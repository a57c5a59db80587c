"""How good predictions are."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import lazulite.core as mx
from lazulite.train.tables.encodings import floats

_WIDEST_MATRIX = 30


def number_scores(predictions: mx.array, targets: mx.array) -> dict[str, Any]:
    """The errors in the target's units, and R², which is None for a constant target."""
    errors = predictions.astype(mx.float64) - targets
    squared = float(mx.square(errors).mean())
    varies = bool(targets.min() < targets.max())
    return {
        "rmse": squared**0.5,
        "mae": float(mx.abs(errors).mean()),
        "r2": 1 - squared / float(targets.var()) if varies else None,
    }


def class_scores(
    log_probabilities: mx.array, targets: mx.array, classes: Sequence[object]
) -> dict[str, Any]:
    """Log-loss, accuracy, F1, AUC, and a confusion matrix with a row for each true class.

    With two classes F1 is that of the second. With more, F1 and AUC are plain means over the
    classes for which they are defined, each against the rest. One that is undefined is None.
    """
    size = len(classes)
    confusion = mx.zeros((size, size), mx.int32).at[targets, log_probabilities.argmax(1)].add(1)
    hits, actual, predicted = map(floats, (mx.diag(confusion), confusion.sum(1), confusion.sum(0)))
    scored = range(1 if size == 2 else 0, size)
    f1 = [2 * hits[i] / claims for i in scored if (claims := actual[i] + predicted[i])]
    auc = [
        _auc(log_probabilities[:, i], targets == i) for i in scored if 0 < actual[i] < len(targets)
    ]
    return {
        "log_loss": 0.0 - float(mx.take_along_axis(log_probabilities, targets[:, None], 1).mean()),
        "accuracy": sum(hits) / len(targets),
        "f1": fmean(f1) if f1 else None,
        "auc": fmean(auc) if auc else None,
        "classes": list(classes),
        "confusion_matrix": confusion.tolist(),
    }


def describe_confusion(scores: Mapping[str, Any]) -> str:
    """The confusion matrix among `scores` as text, or "" if there is none that fits a screen."""
    if not 0 < len(scores.get("classes", ())) <= _WIDEST_MATRIX:
        return ""
    names = [" ".join(str(name).split())[:20] for name in scores["classes"]]
    rows = zip(names, scores["confusion_matrix"], strict=True)
    return aligned([["true \\ predicted", *names], *([name, *row] for name, row in rows)])


def aligned(rows: Sequence[Sequence[object]]) -> str:
    """A table as text, with its first column to the left and the others to the right."""
    first, *others = (max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([str(name).ljust(first), *map(str.rjust, map(str, cells), others)])
        for name, *cells in rows
    )


def _auc(scores: mx.array, positive: mx.array) -> float:
    """The chance that a positive row outscores a negative one, with a tie as half."""
    negatives, positives = mx.sort(scores[~positive]), scores[positive]
    below = mx.searchsorted(negatives, positives, "left").astype(mx.float64)
    not_above = mx.searchsorted(negatives, positives, "right").astype(mx.float64)
    return float((below + not_above).mean()) / (2 * len(negatives))
