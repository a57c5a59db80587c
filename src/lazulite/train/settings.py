"""The settings that every kind of training has."""

import math
import os
from dataclasses import dataclass, fields, replace
from typing import Any, Self, TypedDict, Unpack

OPTIMIZERS = ("adamw", "adam", "sgd", "adafactor", "adagrad", "lion", "muon", "rmsprop")
SCHEDULES = ("cosine", "linear", "constant")

_LEAST = {
    **dict.fromkeys(("steps", "batch_size", "accumulation_steps", "decay_steps", "patience"), 1),
    **dict.fromkeys(("eval_every", "log_every", "save_every"), 1),
    **dict.fromkeys(("warmup_steps", "seed"), 0),
}
_LONGEST_WARMUP = 500


class RunOptions(TypedDict, total=False):
    """`RunSettings` as keywords. None, like absence, leaves a setting at its default."""

    steps: int | None
    epochs: float | None
    batch_size: int | None
    accumulation_steps: int | None
    optimizer: str | None
    learning_rate: float | None
    schedule: str | None
    warmup_steps: int | None
    decay_steps: int | None
    weight_decay: float | None
    clip_norm: float | None
    seed: int | None
    eval_every: int | None
    patience: int | None
    keep_best: bool | None
    log_every: int | None
    save_every: int | None
    resume: bool | None
    plot: str | os.PathLike[str] | None


@dataclass(frozen=True)
class RunSettings:
    """How a run goes. Each setting is the flag of that name.

    Attributes:
        steps: The number of updates. It takes the place of `epochs`.
        epochs: The number of passes over the data.
        batch_size: The examples in a batch, over all processes together.
        accumulation_steps: The batches in an update.
        optimizer: One of `OPTIMIZERS`.
        learning_rate: The rate at its peak.
        schedule: How the rate falls after the warm-up: one of `SCHEDULES`.
        warmup_steps: By default a twentieth of `decay_steps`, up to 500; none if constant.
        decay_steps: The step by which the rate has fallen to zero. By default, the last.
        weight_decay: Each step shrinks matrices by this times the rate. 0.01 with adamw, else 0.
        clip_norm: The limit on the gradient's norm; 0 for none.
        seed: Decides the first weights, the order of examples, and dropout.
        eval_every: Steps between validations. By default a tenth of the run.
        patience: Stop after this many validations without a lower loss.
        keep_best: Finish with the weights of the best validation, not those of the last step.
        log_every: Steps between lines of metrics.jsonl. By default a hundredth of the run.
        save_every: Steps between checkpoints. By default the clock decides.
        resume: Go on from the folder's checkpoint, if it has one.
        plot: A picture file for the curves.
    """

    steps: int | None = None
    epochs: float = 1
    batch_size: int = 32
    accumulation_steps: int = 1
    optimizer: str = "adamw"
    learning_rate: float = 1e-3
    schedule: str = "cosine"
    warmup_steps: int | None = None
    decay_steps: int | None = None
    weight_decay: float | None = None
    clip_norm: float = 0
    seed: int = 0
    eval_every: int | None = None
    patience: int | None = None
    keep_best: bool = True
    log_every: int | None = None
    save_every: int | None = None
    resume: bool = False
    plot: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        for name, least in _LEAST.items():
            require_whole(name, getattr(self, name), least)
        for name in ("epochs", "learning_rate"):
            if not 0 < getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be a number above 0, not {getattr(self, name)}.")
        for name in ("weight_decay", "clip_norm"):
            if not 0 <= (getattr(self, name) or 0) < math.inf:
                raise ValueError(f"{name} must be 0 or more, not {getattr(self, name)}.")
        for name, choices in (("optimizer", OPTIMIZERS), ("schedule", SCHEDULES)):
            if (value := getattr(self, name)) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")

    def updated(self, **options: Unpack[RunOptions]) -> Self:
        """These settings as defaults, with a caller's options on top."""
        if unknown := options.keys() - {field.name for field in fields(self)}:
            raise TypeError(f"There is no training option named {min(unknown)!r}.")
        given: dict[str, Any] = {k: value for k, value in options.items() if value is not None}
        if "epochs" in given:
            if "steps" in given:
                raise ValueError("Give either steps or epochs, not both.")
            given["steps"] = None
        return replace(self, **given)

    def resolved(self, examples: int) -> Self:
        """These settings for so many examples, with the defaults that depend on others set."""
        batch_size = min(self.batch_size, examples)
        per_step = batch_size * self.accumulation_steps
        steps = self.steps or math.ceil(self.epochs * examples / per_step)
        decay_steps = None if self.schedule == "constant" else self.decay_steps or steps
        warmup_steps, weight_decay = self.warmup_steps, self.weight_decay
        if warmup_steps is None:
            warmup_steps = min((decay_steps or 0) // 20, _LONGEST_WARMUP)
        if weight_decay is None:
            weight_decay = 0.01 if self.optimizer == "adamw" else 0.0
        return replace(
            self,
            steps=steps,
            batch_size=batch_size,
            decay_steps=decay_steps,
            warmup_steps=warmup_steps,
            weight_decay=weight_decay,
        )

    def identity(self) -> dict[str, Any]:
        """The settings that a resumed run must share with the first."""
        free = ("steps", "epochs", "keep_best", "log_every", "save_every", "resume", "plot")
        return {f.name: getattr(self, f.name) for f in fields(self) if f.name not in free}


def require_whole(name: str, value: int | None, least: int) -> None:
    """Refuse a setting that is given, and is not a whole number from `least` up."""
    if value is not None and not (type(value) is int and least <= value < 2**64):
        raise ValueError(f"{name} must be a whole number from {least} up, not {value!r}.")
