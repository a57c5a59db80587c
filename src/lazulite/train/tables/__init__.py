"""Regression and MLPs on tables and arrays: training them, scoring them and predicting."""

from lazulite.train.tables.predictions import Predictions
from lazulite.train.tables.predictor import Predictor, evaluate_table, predict
from lazulite.train.tables.training import train_mlp, train_regression

__all__ = ["Predictions", "Predictor", "evaluate_table", "predict", "train_mlp", "train_regression"]
