"""Training and evaluation. `lazulite train` and `lazulite evaluate` are calls of these."""

from lazulite.train.llama import evaluate_llama, train_llama
from lazulite.train.run import Run
from lazulite.train.settings import RunOptions, RunSettings
from lazulite.train.task import Task

__all__ = ["Run", "RunOptions", "RunSettings", "Task", "evaluate_llama", "train_llama"]
