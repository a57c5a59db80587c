"""What the training loop needs to know about a kind of model."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import lazulite.core as mx
from lazulite import nn, optimizers

if TYPE_CHECKING:
    from numpy.typing import NDArray

Batch: TypeAlias = tuple[mx.array, ...]


class Task(ABC):
    """A model with its data and its loss.

    Attributes:
        model: Its trainable parameters are trained.
        size: The number of training examples.
        identity: JSON values, such as settings and digests of the data, that a resumed run must
            share with the first. A refusal shows their names and values.
        unit: What the reported rate counts.
        optimizer: One to use in place of the one that the settings name, at their rates.
        validation_gap: The fewest steps between validations, unless the settings say otherwise.
    """

    model: nn.Module
    size: int
    identity: Mapping[str, Any]
    unit = "samples"
    optimizer: optimizers.Optimizer | None = None
    validation_gap = 1

    @abstractmethod
    def batch(self, indices: NDArray[Any], epoch: int) -> Batch:
        """The arguments of `loss` for these examples: a function of `indices` and `epoch` alone."""

    @abstractmethod
    def loss(self, *batch: mx.array) -> tuple[mx.array, mx.array]:
        """The sum of the batch's losses, and the sum of their weights, such as their count.

        A step minimises the ratio of the two totals, however its examples are split among batches
        and processes. This is compiled, once for each shape of batch.
        """

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write the finished model."""

    def validate(self) -> dict[str, Any] | None:
        """Metrics on held-out data, if there is any. The lowest "loss" marks the best weights."""
        return None

    def prepare_step(self) -> None:  # noqa: B027
        """Do what a step needs and cannot compile, as a function of the weights alone."""

    def solved(self) -> bool:
        """Whether more steps would change nothing, by the weights alone. It ends the run."""
        return False

    def weights(self) -> dict[str, Any]:
        """The tree of the arrays that training changes, which a checkpoint holds."""
        return self.model.parameters()

    def work(self, indices: NDArray[Any]) -> int:
        """How many of `unit` these examples are."""
        return len(indices)


def digest(*contents: Any) -> str:
    """A short fingerprint of bytes, strings or contiguous buffers, for `Task.identity`."""
    summary = hashlib.sha256()
    for content in contents:
        data = content.encode() if isinstance(content, str) else content
        summary.update(hashlib.sha256(data).digest())
    return f"sha256:{summary.hexdigest()[:16]}"
