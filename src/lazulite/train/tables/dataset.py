"""From the user's data to the examples of a run."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeAlias, TypedDict, cast

import lazulite.core as mx
from lazulite.train.tables.encodings import Classes, Needs, floats
from lazulite.train.tables.labels import find_labels, label_keys
from lazulite.train.tables.predictor import read_targets
from lazulite.train.tables.preprocessing import (
    FORMAT_VERSION,
    TASKS,
    Examples,
    Preprocessing,
    Roles,
    find_target,
    holds_classes,
    labelled_rows,
)
from lazulite.train.tables.sources import Data, read_own_validation, read_rows
from lazulite.train.tables.table import Column, Notation, Table, counted, listing
from lazulite.train.task import digest

ClassWeights: TypeAlias = Literal["balanced"] | Mapping[Any, float]

_LOGGER = logging.getLogger(__name__)
_VALIDATION_FRACTION = 0.1
_LONGEST_REPORT = 60


class DataOptions(TypedDict, total=False):
    """How to read the data. Each is the flag of that name, and None leaves it at its default."""

    target: str | None
    task: str | None
    ids: Sequence[str] | None
    ignore: Sequence[str] | None
    categorical: Sequence[str] | None
    decimal: str | None
    date_order: str | None
    class_weights: ClassWeights | None
    validation: Data | None
    validation_fraction: float | None


@dataclass(frozen=True)
class Dataset:
    """Encoded examples, with the weight of each class if the target has classes."""

    preprocessing: Preprocessing
    training: Examples
    validation: Examples | None
    class_weights: list[float] | None
    version: int

    @classmethod
    def read(
        cls,
        data: Data | Table,
        options: DataOptions,
        seed: int,
        linear: bool,
        robust: bool = True,
        version: int = FORMAT_VERSION,
    ) -> Self:
        """Read, split and encode, and report what was done. `seed` decides the split.

        A resumed run gives the format `version` that it began with, and so gets the same features.
        """
        # Columns are encoded in float64, which only the CPU has.
        with mx.stream(mx.cpu):
            return cls._read(data, options, seed, Needs(linear, robust and version > 1), version)

    @classmethod
    def _read(
        cls, data: Data | Table, options: DataOptions, seed: int, needs: Needs, version: int
    ) -> Self:
        name, task = options.get("target"), options.get("task")
        given, fraction = options.get("validation"), options.get("validation_fraction")
        if task not in (None, *TASKS):
            raise ValueError(f"task must be one of {', '.join(TASKS)}, not {task!r}.")
        if fraction is not None and (given is not None or not 0 <= fraction < 1):
            raise ValueError("Give either validation, or a validation_fraction from 0 to below 1.")

        notation = Notation(options.get("decimal"), options.get("date_order"))
        table = data if isinstance(data, Table) else read_rows(data, "train", notation, name)
        target, other = find_target(table, name), None
        if given is not None:
            other = read_rows(given, "validation", notation, name)
        elif fraction is None and not isinstance(data, Table):
            other = read_own_validation(data, name)
        if fraction is None:
            fraction = _VALIDATION_FRACTION if other is None else 0

        classify = holds_classes(table, target) if task is None else task == "classification"
        rows = labelled_rows(target, classify, table, version)
        rows, held_out = _split(rows, target if classify else None, fraction, seed, version)
        roles = Roles(
            options.get("ids") or (), options.get("ignore") or (), options.get("categorical") or ()
        )
        # Least squares follows an outlier, however it is scaled.
        needs = needs._replace(robust=needs.robust and (classify or not needs.linear))
        preprocessing = Preprocessing.fit(table, rows, target, classify, roles, needs, version)
        _report(preprocessing, guessed=task is None)

        # Coefficients need the precision, where columns are large beside their spread.
        dtype = mx.float64 if needs.linear else mx.float32
        examples = Examples(
            preprocessing.encode(table, dtype), read_targets(table, preprocessing)[1]
        )
        training = examples.take(mx.array(rows))
        validation = examples.take(mx.array(held_out)) if held_out else None
        if other is not None:
            labelled, targets = read_targets(other, preprocessing)
            validation = Examples(preprocessing.encode(other, dtype), targets).take(labelled)
            preprocessing.warn_of_new_labels(other)
        _LOGGER.info(
            "Training on %s of %s, and validating on %s.",
            counted(len(rows), "row"),
            counted(preprocessing.width, "feature"),
            f"{len(validation.targets):,}" if validation else "none",
        )
        weights = _class_weights(options.get("class_weights"), preprocessing, training.targets)
        return cls(preprocessing, training, validation, weights, version)

    def identity(self) -> dict[str, Any]:
        """What a resumed run must share with the first."""

        def fingerprint(examples: Examples | None) -> str | None:
            if examples is None:
                return None
            contents = (memoryview(cast(Any, mx.contiguous(part))) for part in examples)
            return f"{counted(len(examples.targets), 'row')}, {digest(*contents)}"

        return {
            **({"format_version": self.version} if self.version > 1 else {}),
            "target": f"{self.preprocessing.target.name}, {self.preprocessing.target.describe()}",
            "columns": self.preprocessing.names(),
            "class_weights": self.class_weights,
            "training data": fingerprint(self.training),
            "validation data": fingerprint(self.validation),
        }

    def summary(self) -> dict[str, Any]:
        """Its part of a run's result."""
        return {
            "task": "regression" if self.class_weights is None else "classification",
            "train_rows": len(self.training.targets),
            "validation_rows": len(self.validation.targets) if self.validation else 0,
            "columns": self.preprocessing.report,
        }


def _split(
    rows: list[int], classes: Column | None, fraction: float, seed: int, version: int
) -> tuple[list[int], list[int]]:
    """Training and held-out rows. Each class gives its share, but never its only row."""
    keys = label_keys(classes, version) if classes else []
    groups: dict[str, list[int]] = {}
    shuffled = mx.random.permutation(mx.array(rows), key=mx.random.key(seed))
    for row in cast(list[int], shuffled.tolist()):
        groups.setdefault(keys[classes.codes[row]] if classes else "", []).append(row)
    held_out: list[int] = []
    seen = 0
    for group in groups.values():
        seen += len(group)
        held_out += group[: min(math.floor(seen * fraction + 1e-9) - len(held_out), len(group) - 1)]
    return sorted(set(rows).difference(held_out)), sorted(held_out)


def _report(preprocessing: Preprocessing, guessed: bool) -> None:
    target, lines = preprocessing.target.name, dict(preprocessing.report)
    if guessed and isinstance(preprocessing.target, Classes):
        values = preprocessing.target.values()
        if len(values) > 2 and isinstance(values[0], int):
            lines[target] += " (--task regression takes them as numbers)"
    # In a wide table, what was dropped matters more than what was scaled.
    used = set(preprocessing.names())
    shown = set(sorted(lines, key=lambda name: (name != target, name in used))[:_LONGEST_REPORT])
    width = min(max(map(len, shown)), 30)
    for name, text in lines.items():
        if name in shown:
            _LOGGER.info("  %s  %s", name.ljust(width), text)
    if hidden := len(lines) - len(shown):
        _LOGGER.info("  and %s more, which config.json describes", f"{hidden:,}")


def _class_weights(
    given: ClassWeights | None, preprocessing: Preprocessing, targets: mx.array
) -> list[float] | None:
    target = preprocessing.target
    if not isinstance(target, Classes):
        if given is not None:
            raise ValueError(
                f"--class-weights needs classes, but {target.name!r} is taken as a number. "
                "Add --task classification."
            )
        return None
    size = len(target.labels)
    if given == "balanced":
        counts = mx.zeros((size,), mx.int32).at[targets].add(1)
        return [len(targets) / (size * count) for count in floats(counts)]
    if not isinstance(given, Mapping | None):
        raise ValueError(f'class_weights must be "balanced" or a dict by class, not {given!r}.')
    weights = [1.0] * size
    for label, weight in (given or {}).items():
        if (place := find_labels([str(label).strip()], target.labels)[0]) < 0:
            raise ValueError(
                f"--class-weights names {label!r}, but the classes are {listing(target.labels)}."
            )
        if not 0 < weight < math.inf:
            raise ValueError(f"The weight of class {label!r} must be above 0, not {weight}.")
        weights[place] = float(weight)
    return weights
