"""Predicting the next token, as a task for the training loop."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

import lazulite.core as mx
from lazulite.models import LanguageModel
from lazulite.train.language.data import Examples
from lazulite.train.language.loss import collate, next_token_loss
from lazulite.train.language.scoring import score_examples
from lazulite.train.task import Batch, Task

# With as many steps between them, validations take at most a quarter of a run's time.
VALIDATION_BATCHES = 25


@dataclass
class LanguageTask(Task):
    """A model and its examples. With `recompute`, the blocks' activations are not kept."""

    model: LanguageModel
    training: Examples
    validation: Examples | None
    validation_limit: int | None
    recompute: bool
    identity: Mapping[str, Any]
    write: Callable[[Path], None]
    unit = "tokens"
    validation_gap = VALIDATION_BATCHES

    def __post_init__(self) -> None:
        self.size = len(self.training)

    def batch(self, indices: NDArray[Any], epoch: int) -> Batch:
        examples = [self.training.example(index, epoch) for index in indices.tolist()]
        return collate(examples, self.training.context)

    def loss(self, *batch: mx.array) -> tuple[mx.array, mx.array]:
        return next_token_loss(self.model, *batch, recompute=self.recompute)

    def validate(self) -> dict[str, Any] | None:
        if not self.validation:
            return None
        group = mx.distributed.init()
        return score_examples(self.model, self.validation, self.validation_limit, group)

    def weights(self) -> dict[str, Any]:
        return self.model.trainable_parameters()

    def work(self, indices: NDArray[Any]) -> int:
        return sum(len(self.training.example(index, 0)) - 1 for index in indices.tolist())

    def save(self, folder: Path) -> None:
        self.write(folder)
