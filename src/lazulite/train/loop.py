"""The training loop that every kind of model shares."""

import json
import logging
import math
import time
from pathlib import Path
from typing import Any

import lazulite.core as mx
from lazulite.train.checkpoints import CHECKPOINT, Progress, TrainingCheckpoint
from lazulite.train.display import Display
from lazulite.train.interrupts import Interrupts
from lazulite.train.metrics import (
    METRICS,
    append_metrics,
    read_metrics,
    rewind_metrics,
    validation_fields,
)
from lazulite.train.order import Order
from lazulite.train.plot import plot_metrics
from lazulite.train.settings import RunSettings
from lazulite.train.step import Stepper
from lazulite.train.task import Task, digest

_LOGGER = logging.getLogger(__name__)
_SECONDS_BETWEEN_SAVES = 60
_WORK_PER_SAVE = 20  # A slow save is made rarer, so that saving takes a twentieth of the time.


class DivergedError(ValueError):
    """The loss or the weights stopped being finite."""


class Loop:
    """Trains one task into one folder. Every process runs it, and the first alone writes."""

    def __init__(
        self, task: Task, settings: RunSettings, folder: Path, group: mx.distributed.Group
    ) -> None:
        if task.size < 1:
            raise ValueError("There are no examples to train on.")
        self._settings = settings = settings.resolved(task.size)
        if settings.batch_size < group.size():
            raise ValueError(
                f"A batch of {settings.batch_size} cannot be shared among {group.size()} "
                "processes. Raise --batch-size, which counts the examples of all of them."
            )
        assert settings.steps is not None
        self._task, self._folder, self._group, self._steps = task, folder, group, settings.steps
        self._writes = group.rank() == 0
        self._eval_every = settings.eval_every or max(-(-self._steps // 10), task.validation_gap)
        self._log_every = settings.log_every or min(math.ceil(self._steps / 100), 100)
        # Through JSON, as the saved one has been.
        self._identity = json.loads(json.dumps({**task.identity, **settings.identity()}))
        self._stepper = Stepper(task, settings, group)
        self._order = Order(task.size, settings.seed, shuffle=settings.batch_size < task.size)
        self._progress = Progress()
        self._best_weights: dict[str, mx.array] = {}
        self._saved_step = 0
        self._solved = False
        self._save_after = time.monotonic() + _SECONDS_BETWEEN_SAVES
        self._timed_work, self._timed_seconds = 0, 0.0

    def run(self) -> dict[str, Any]:
        """Take the steps that remain, save the model, and return the run's summary."""
        if (self._folder / CHECKPOINT).exists():
            self._resume()
        self._require_agreement()
        first_step = self._progress.step
        if self._writes:
            rewind_metrics(self._folder / METRICS, first_step)
        try:
            self._train()
        except DivergedError:
            self._plot(None)
            raise
        return {"steps": self._progress.step, "resumed_from_step": first_step, **self._finish()}

    def _train(self) -> None:
        progress, first_step = self._progress, self._progress.step
        self._task.model.train()
        with Interrupts() as interrupts:
            with Display(first_step, self._steps, self._task.unit) as display:
                while not (self._finished or interrupts.agreed):
                    loss = self._step(timed=progress.step > first_step)
                    display.advance(progress.step, loss, self._rate)
                    self._record(display)
                    self._check_solved()
                    interrupts.agree(self._group)
                    if self._finished or interrupts.agreed or self._save_is_due:
                        self._save()
            if interrupts.agreed:
                _LOGGER.info("Saved step %s. --resume goes on from there.", f"{progress.step:,}")
                # A launcher ends all processes when one exits, so none may leave during the save.
                mx.eval(mx.distributed.all_sum(mx.array(0), group=self._group))

    def _step(self, timed: bool) -> float:
        started, progress, task = time.perf_counter(), self._progress, self._task
        size, rank, ranks = self._settings.batch_size, self._group.rank(), self._group.size()
        count = size * self._settings.accumulation_steps
        indices = self._order.take(progress.position, count)
        epoch = progress.position // task.size
        task.prepare_step()
        loss = self._stepper(
            [
                task.batch(indices[at + rank : at + size : ranks], epoch)
                for at in range(0, count, size)
            ]
        )
        progress.step += 1
        progress.position += count
        self._require_finite("The loss", math.isfinite(loss))
        progress.unlogged_loss += loss
        progress.unlogged_steps += 1
        seconds = time.perf_counter() - started
        progress.seconds += seconds
        if timed:
            self._timed_work += task.work(indices)
            self._timed_seconds += seconds
        return loss

    def _record(self, display: Display) -> None:
        """Validate and write a line of metrics, if either is due."""
        progress = self._progress
        validating = progress.step % self._eval_every == 0 or progress.step == self._steps
        if not validating and progress.step % self._log_every:
            return
        progress.train_loss = progress.unlogged_loss / progress.unlogged_steps
        progress.unlogged_loss, progress.unlogged_steps = 0.0, 0
        metrics = self._validate() if validating else None
        if metrics is not None:
            display.validated(progress.step, progress.train_loss, metrics)
        if self._writes:
            record = {
                "step": progress.step,
                "epoch": round(progress.position / self._task.size, 4),
                "train_loss": progress.train_loss,
                "learning_rate": self._stepper.learning_rate,
                "seconds": round(progress.seconds, 3),
            }
            append_metrics(self._folder / METRICS, record | validation_fields(metrics))

    def _check_solved(self) -> None:
        self._solved = self._progress.step % self._eval_every == 0 and self._task.solved()

    def _validate(self) -> dict[str, Any] | None:
        progress = self._progress
        self._task.model.eval()
        metrics = self._task.validate()
        self._task.model.train()
        if metrics is None:
            if self._settings.patience:
                raise ValueError("--patience needs validation data, and this run has none.")
            return None
        self._require_finite("The validation loss", math.isfinite(metrics["loss"]))
        progress.validation = metrics
        progress.validations_since_best += 1
        if progress.best_validation is None or metrics["loss"] < progress.best_validation["loss"]:
            progress.best_validation, progress.best_step = metrics, progress.step
            progress.validations_since_best = 0
            self._best_weights = self._stepper.weights() if self._settings.keep_best else {}
        return metrics

    def _save(self) -> None:
        started, progress, arrays = time.monotonic(), self._progress, self._stepper.arrays()
        # A step's loss is from before its update, so it does not vouch for these.
        finite = [mx.isfinite(a).all() for a in arrays.values() if a.dtype.kind == "f"]
        self._require_finite("A weight or its gradient", bool(mx.stack(finite).all()))
        if self._writes:
            best = {} if progress.best_step == progress.step else self._best_weights
            checkpoint = TrainingCheckpoint(self._identity, progress, arrays, best)
            checkpoint.write(self._folder / CHECKPOINT)
        self._saved_step, now = progress.step, time.monotonic()
        self._save_after = now + max(_SECONDS_BETWEEN_SAVES, _WORK_PER_SAVE * (now - started))

    def _resume(self) -> None:
        path = self._folder / CHECKPOINT
        checkpoint = TrainingCheckpoint.read(path)
        checkpoint.require_identity(self._identity, path)
        checkpoint.require_arrays(self._stepper.arrays(), path)
        self._progress = progress = checkpoint.progress
        if progress.step > self._steps:
            raise ValueError(
                f"The run in {self._folder} has taken {progress.step:,} steps, which is more than "
                f"the {self._steps:,} asked for. Ask for more, or train into another folder."
            )
        self._stepper.restore(checkpoint.arrays)
        self._best_weights, self._saved_step = checkpoint.best_weights, progress.step
        if progress.best_step == progress.step and self._settings.keep_best:
            self._best_weights = self._stepper.weights()
        self._check_solved()
        verb = "The run finished at" if self._finished else "Resuming after"
        _LOGGER.info("%s step %s.", verb, f"{progress.step:,}")

    def _finish(self) -> dict[str, Any]:
        progress, metrics, kept_step = self._progress, self._progress.validation, None
        if self._settings.keep_best and self._best_weights:
            self._task.model.load_weights(self._best_weights, strict=False)
            metrics, kept_step = progress.best_validation, progress.best_step
        self._task.model.eval()
        if self._writes:
            self._task.save(self._folder)
        self._plot(kept_step)
        return {
            "saved_step": kept_step or progress.step,
            "stopped_early": progress.step < self._steps,
            "train_loss": progress.train_loss,
            **validation_fields(metrics),
            f"{self._task.unit}_per_second": self._rate and round(self._rate, 1),
        }

    def _plot(self, kept_step: int | None) -> None:
        if self._writes and self._settings.plot is not None:
            path = Path(self._settings.plot).expanduser()
            plot_metrics(read_metrics(self._folder / METRICS), path, kept_step)

    @property
    def _finished(self) -> bool:
        stalled = self._progress.validations_since_best >= (self._settings.patience or math.inf)
        return self._progress.step >= self._steps or self._solved or stalled

    @property
    def _save_is_due(self) -> bool:
        if self._settings.save_every:
            return self._progress.step % self._settings.save_every == 0
        return self._writes and time.monotonic() >= self._save_after

    @property
    def _rate(self) -> float | None:
        return self._timed_work / self._timed_seconds if self._timed_seconds else None

    def _require_finite(self, subject: str, finite: bool) -> None:
        if finite:
            return
        kept = "No checkpoint had been saved."
        if self._saved_step:
            kept = f"{self._folder / CHECKPOINT} still holds step {self._saved_step:,}."
        raise DivergedError(
            f"{subject} is not finite at step {self._progress.step:,}, so the run has stopped. "
            f"{kept} Try a lower --learning-rate, or --clip-norm."
        )

    def _require_agreement(self) -> None:
        """Processes that differ in any of these would not hold the same bits."""
        facts = {
            "data or settings": [self._identity, self._steps, self._eval_every],
            "checkpoint: they must all see one --out folder": self._progress.step,
            "--threads": mx.get_num_threads(),
            "instruction set, which LAZULITE_ISA chooses": mx.instruction_set(),
        }
        for name, fact in facts.items():
            own = mx.array(list(digest(json.dumps(fact)).encode()))[None]
            if (mx.distributed.all_gather(own, group=self._group) != own).any():
                raise ValueError(f"The processes do not all have the same {name}.")
