"""Training and evaluation. `lazulite train` and `lazulite evaluate` are calls of these."""

from lazulite.train.language import evaluate_llama, train_llama
from lazulite.train.run import Run
from lazulite.train.settings import RunOptions, RunSettings
from lazulite.train.tables import (
    Predictions,
    Predictor,
    evaluate_table,
    predict,
    train_mlp,
    train_regression,
)
from lazulite.train.task import Task

__all__ = [
    "Predictions",
    "Predictor",
    "Run",
    "RunOptions",
    "RunSettings",
    "Task",
    "evaluate_llama",
    "evaluate_table",
    "predict",
    "train_llama",
    "train_mlp",
    "train_regression",
]
