"""`train_regression` and `train_mlp`: their defaults, and what they report."""

import logging
import math
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Unpack, cast

import lazulite.core as mx
from lazulite.train.checkpoints import saved_identity
from lazulite.train.run import Run
from lazulite.train.settings import RunOptions, RunSettings, require_whole
from lazulite.train.tables.dataset import DataOptions, Dataset
from lazulite.train.tables.encodings import Classes, floats
from lazulite.train.tables.preprocessing import FORMAT_VERSION
from lazulite.train.tables.sources import Data, from_arrays
from lazulite.train.tables.table import Table
from lazulite.train.tables.tasks import DescentTask, MLPTask, NewtonTask

_LOGGER = logging.getLogger(__name__)
_CONVERGED = 1e-6  # A norm of the gradient that deserves no warning.
_SYNTHETIC_SHAPE, _SYNTHETIC_NOISE = (1000, 20), 0.01


class TableOptions(DataOptions, RunOptions, total=False):
    """The keywords that `train_regression` and `train_mlp` share."""


def train_regression(
    data: Data | None,
    out: str | os.PathLike[str],
    *,
    l2: float | None = None,
    **options: Unpack[TableOptions],
) -> dict[str, Any]:
    """Fit linear regression, or logistic if the target has classes, into the folder `out`.

    It minimises the mean loss plus `l2` times the sum of the squared weights of the scaled columns.
    By default that is 0 for a number, and for classes 1 / (2 * rows), as in scikit-learn.
    With no `data` it fits a synthetic problem, and reports "distance_to_true_weights".
    Returns what `lazulite train regression --json` prints.
    """
    if l2 is not None and not 0 <= l2 < math.inf:
        raise ValueError(f"l2 must be 0 or more, not {l2}.")
    reading, running = _sorted_options(options)
    # Steps of this size suit only the gradient of all rows, which has no noise.
    exact = running.get("batch_size") is None and running.get("optimizer") is None
    defaults = RunSettings(
        steps=2000, batch_size=2**31, optimizer="adam", learning_rate=0.05, keep_best=False
    )
    if exact:
        defaults = replace(defaults, optimizer="sgd", learning_rate=1.0, schedule="constant")

    with Run(out, defaults.updated(**running)) as run:
        settings, version = run.settings, _format_version(run)
        # Clipping and decay are made for steps along the gradient.
        newton = exact and version > 1 and not (settings.clip_norm or settings.weight_decay)
        source, truth = _synthetic(settings.seed) if data is None else (data, None)
        dataset = Dataset.read(source, reading, settings.seed, True, newton, version)
        classifies = dataset.class_weights is not None
        task = (NewtonTask if newton and classifies else DescentTask)(dataset, l2)
        if exact:
            task.solve_exactly(stops=running.get("steps") is None and running.get("epochs") is None)
            gap = 50 if classifies and not newton else 2
            defaults = replace(defaults, steps=task.most_steps(), eval_every=gap, log_every=1)
        summary = run.fit(task, defaults.updated(**running))
        separable = classifies and not task.l2 and task.makes_no_errors()
        converged = not separable and task.slope() < _CONVERGED
        if separable:
            _LOGGER.warning(
                "The classes separate without error, so with --l2 0 the coefficients would grow "
                "without end. Train again without it."
            )
        elif exact and not converged:
            _LOGGER.warning(
                "The coefficients have not converged. Go on with --resume --steps %d, "
                "or train again with a larger --l2.",
                5 * summary["steps"],
            )

    summary |= dataset.summary() | task.predictor().coefficients()
    summary |= {"l2": task.l2, "converged": converged}
    if isinstance(target := dataset.preprocessing.target, Classes):
        summary["classes"] = target.values()
    if truth is not None:
        summary["distance_to_true_weights"] = math.dist(summary["coefficients"].values(), truth)
    return summary


def train_mlp(
    data: Data,
    out: str | os.PathLike[str],
    *,
    hidden_dims: Sequence[int] = (256, 128),
    dropout: float = 0.1,
    **options: Unpack[TableOptions],
) -> dict[str, Any]:
    """Train a multilayer perceptron to predict a class or a number, into the folder `out`.

    Returns what `lazulite train mlp --json` prints.
    """
    for width in hidden_dims:
        require_whole("Each of hidden_dims", width, 1)
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout must be from 0 to below 1, not {dropout}.")
    reading, running = _sorted_options(options)
    with Run(out, RunSettings().updated(**running)) as run:
        version = _format_version(run)
        dataset = Dataset.read(data, reading, run.settings.seed, linear=False, version=version)
        task = MLPTask(dataset, hidden_dims, dropout)
        batch_size = running.get("batch_size") or (128 if task.size >= 2000 else 32)
        per_epoch = math.ceil(task.size / (batch_size * run.settings.accumulation_steps))
        defaults = RunSettings(
            steps=max(10 * per_epoch, 1000),
            batch_size=batch_size,
            learning_rate=2e-3,
            eval_every=max(per_epoch, 50),
        )
        return run.fit(task, defaults.updated(**running)) | dataset.summary()


def _format_version(run: Run) -> int:
    """That of the features: the latest, unless the run began with an earlier one."""
    identity = saved_identity(run.folder)
    return FORMAT_VERSION if identity is None or "format_version" in identity else 1


def _sorted_options(options: TableOptions) -> tuple[DataOptions, RunOptions]:
    reading = {name: v for name, v in options.items() if name in DataOptions.__annotations__}
    running = {name: v for name, v in options.items() if name not in reading}
    return cast(DataOptions, reading), cast(RunOptions, running)


def _synthetic(seed: int) -> tuple[Table, list[float]]:
    """Noisy linear data, and the weights that made it."""
    keys = mx.random.split(mx.random.key(seed), 3)
    inputs = mx.random.normal(_SYNTHETIC_SHAPE, key=keys[0]).astype(mx.float64)
    weights = mx.random.normal(_SYNTHETIC_SHAPE[1:], key=keys[1]).astype(mx.float64)
    noise = _SYNTHETIC_NOISE * mx.random.normal(_SYNTHETIC_SHAPE[:1], key=keys[2])
    return from_arrays("The synthetic data", inputs, inputs @ weights + noise, "y"), floats(weights)
