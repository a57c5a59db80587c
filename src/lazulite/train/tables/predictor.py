"""A trained model with its preprocessing: saving it, loading it and using it."""

import json
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, cast

import lazulite.core as mx
from lazulite import nn
from lazulite.files.atomic import atomic_write
from lazulite.files.text import regular
from lazulite.formats import runs
from lazulite.formats.settings import read_settings
from lazulite.models.mlp import MLP
from lazulite.models.regression import Regression
from lazulite.train.tables.encodings import Classes, floats
from lazulite.train.tables.predictions import Predictions, refuse_other_file
from lazulite.train.tables.preprocessing import (
    FORMAT_VERSION,
    Preprocessing,
    find_target,
    has_id_name,
    named_columns,
    no_targets,
)
from lazulite.train.tables.scores import class_scores, number_scores
from lazulite.train.tables.sources import Data, read_rows
from lazulite.train.tables.table import Notation, Table, counted

MOST_WEIGHTS = 2**28

_LOGGER = logging.getLogger(__name__)
_CONFIG, _WEIGHTS = "config.json", "model.safetensors"
_MODEL_TYPES = ("regression", "mlp")
_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class Predictor:
    """What `train_regression` and `train_mlp` leave in their folder."""

    model: Regression | MLP
    preprocessing: Preprocessing

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """The model in a folder, which one of its files may stand for."""
        folder = _folder(path)
        if not (folder / _CONFIG).is_file():
            runs.refuse_unfinished(folder)
            raise FileNotFoundError(
                f"{folder} has no {_CONFIG}. "
                "Give the folder that `lazulite train regression` or `train mlp` wrote."
            )
        config = read_settings(folder / _CONFIG)
        if config.text("model_type") not in _MODEL_TYPES:
            reason = "only regression and mlp predict rows. For text, use `lazulite generate`"
            raise config.error("model_type", reason)
        if config.integer("format_version") > FORMAT_VERSION:
            reason = f"this Lazulite reads up to {FORMAT_VERSION}. Upgrade Lazulite"
            raise config.error("format_version", reason)

        preprocessing = Preprocessing.from_json(config)
        is_mlp = config.text("model_type") == "mlp"
        hidden = config.get("hidden_dims") if is_mlp else []
        if not isinstance(hidden, list) or not all(type(n) is int and n > 0 for n in hidden):
            raise config.error("hidden_dims", "it must list the widths of the layers")
        weights = mx.load(regular(folder / _WEIGHTS))
        mismatch = (
            f"{folder / _WEIGHTS} does not match {config.origin}. "
            "Check that both come from one run."
        )
        inputs, outputs = preprocessing.width, preprocessing.outputs
        if len(hidden) > len(weights) or count_weights([inputs, *hidden, outputs]) > MOST_WEIGHTS:
            raise ValueError(mismatch)
        model = MLP(inputs, hidden, outputs) if is_mlp else Regression(inputs, outputs)
        try:
            model.load_weights(weights)
        except ValueError as error:
            raise ValueError(f"{mismatch}\n{str(error).removeprefix('[load_weights] ')}") from None
        model.eval()
        return cls(model, preprocessing)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write model.safetensors, and then config.json."""
        config: dict[str, Any] = {"model_type": "regression", "format_version": FORMAT_VERSION}
        if isinstance(self.model, MLP):
            hidden = [len(layer.bias) for layer in self.model.layers[:-1]]
            config |= {"model_type": "mlp", "hidden_dims": hidden}
        config |= self.preprocessing.to_json()
        folder = Path(folder).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        self.model.save_weights(folder / _WEIGHTS)
        with atomic_write(folder / _CONFIG) as file:
            file.write(json.dumps(config, indent=2, ensure_ascii=False).encode() + b"\n")

    def predict(
        self,
        data: Data,
        *,
        ids: Sequence[str] = (),
        decimal: str | None = None,
        date_order: str | None = None,
    ) -> Predictions:
        """A prediction for each row of a file, or of a dict of columns. `ids` are more to keep."""
        target = self.preprocessing.target
        notation, names = Notation(decimal, date_order), self.preprocessing.names()
        table = read_rows(data, "test", notation, target.name, names, every_row=True)
        kept = named_columns(table, ids, "--id")
        kept += [column for name in self.preprocessing.ids if (column := table.find(name))]
        answers = table.find(target.name)
        cells = {
            column.name: column.cells()
            for column in table.columns
            if column in kept or (has_id_name(column) and column is not answers)
        }
        outputs = self._checked_outputs(table)
        if not isinstance(target, Classes):
            return Predictions(floats(outputs), cells)
        classes = target.values()
        best = [classes[place] for place in cast(list[int], outputs.argmax(1).tolist())]
        return Predictions(best, cells, classes, cast(Any, mx.exp(outputs).tolist()))

    def evaluate(
        self,
        data: Data,
        *,
        target: str | None = None,
        decimal: str | None = None,
        date_order: str | None = None,
    ) -> dict[str, Any]:
        """The scores on the rows that have a target, which may be under another name there."""
        name = target or self.preprocessing.target.name
        names = [*self.preprocessing.names(), name]
        table = read_rows(data, "test", Notation(decimal, date_order), name, names)
        rows, targets = read_targets(table, self.preprocessing, target)
        outputs = self._checked_outputs(table)
        return {"rows": len(rows), **self.score(outputs[rows], targets[rows])}

    def coefficients(self) -> dict[str, Any]:
        """A regression's "intercept" and "coefficients", in the units of the columns.

        With two classes they give the log-odds of the second. With more, each is a dict by class.
        """
        if not isinstance(self.model, Regression):
            raise TypeError("Only a regression has coefficients, and this model is an MLP.")
        target = self.preprocessing.target
        names, means, scales = zip(*self.preprocessing.features(), strict=True)
        weight, bias = self.model.weight / mx.array(scales, mx.float64), self.model.bias
        if not isinstance(target, Classes):
            weight, bias = weight * target.scale, bias * target.scale + target.mean
        intercepts = floats(bias - weight @ mx.array(means, mx.float64))
        slopes = [dict(zip(names, floats(row), strict=True)) for row in weight]
        if isinstance(target, Classes) and len(slopes) > 1:
            classes = [str(value) for value in target.values()]
            return {
                "intercept": dict(zip(classes, intercepts, strict=True)),
                "coefficients": dict(zip(classes, slopes, strict=True)),
            }
        return {"intercept": intercepts[0], "coefficients": slopes[0]}

    def outputs(self, inputs: mx.array) -> mx.array:
        """For encoded rows, the log-probabilities of the classes, or the target in its units."""
        parts = []
        for start in range(0, len(inputs), _ROWS_AT_ONCE):
            parts.append(self.model(inputs[start : start + _ROWS_AT_ONCE]))
            mx.eval(parts[-1])
        with mx.stream(mx.cpu):
            outputs, target = mx.concatenate(parts).astype(mx.float64), self.preprocessing.target
            if isinstance(target, Classes):
                return nn.log_softmax(as_logits(outputs), axis=1)
            return outputs[:, 0] * target.scale + target.mean

    def score(self, outputs: mx.array, targets: mx.array) -> dict[str, Any]:
        """The scores of what `outputs` gave."""
        target = self.preprocessing.target
        with mx.stream(mx.cpu):
            if isinstance(target, Classes):
                return class_scores(outputs, targets, target.values())
            return number_scores(outputs, targets)

    def _checked_outputs(self, table: Table) -> mx.array:
        dtype = mx.float32 if isinstance(self.model, MLP) else mx.float64
        inputs = self.preprocessing.encode(table, dtype)
        self.preprocessing.warn_of_new_labels(table)
        outputs = self.outputs(inputs)
        finite = mx.isfinite(inputs).all(1) & mx.isfinite(outputs).reshape(len(table), -1).all(1)
        if not finite.all():
            raise ValueError(
                f"{table.origin}, row {table.rows[int(finite.argmin())]} has no finite prediction. "
                "Look there for a number far beyond those of the training data."
            )
        return outputs


def count_weights(widths: Sequence[int]) -> int:
    """How many the matrices between layers of these widths have."""
    return sum(map(int.__mul__, widths, widths[1:]))


def as_logits(outputs: mx.array) -> mx.array:
    """A logit for each class, where one output is the log-odds of the second."""
    if outputs.shape[1] > 1:
        return outputs
    return mx.concatenate([mx.zeros_like(outputs), outputs], axis=1)


def read_targets(
    table: Table, preprocessing: Preprocessing, name: str | None = None
) -> tuple[mx.array, mx.array]:
    """The rows that have a target, and the targets of all rows."""
    target = preprocessing.target
    column = find_target(table, name or (target.name if table.features is None else None))
    targets = target.read(table, column)
    rows = mx.arange(len(table))[
        targets >= 0 if isinstance(target, Classes) else ~mx.isnan(targets)
    ]
    if not rows.size:
        raise no_targets(table, column)
    if skipped := len(table) - len(rows):
        _LOGGER.warning("%s: skipped %s with no target.", table.origin, counted(skipped, "row"))
    return rows, targets


def is_table_model(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is the folder of a regression or an MLP, or a file in one."""
    return read_settings(_folder(path) / _CONFIG).get("model_type") in _MODEL_TYPES


def evaluate_table(
    model: str | os.PathLike[str],
    data: Data,
    *,
    target: str | None = None,
    decimal: str | None = None,
    date_order: str | None = None,
) -> dict[str, Any]:
    """`lazulite evaluate` for a regression or an MLP: load the model, and score it on `data`."""
    predictor = Predictor.load(model)
    return predictor.evaluate(data, target=target, decimal=decimal, date_order=date_order)


def predict(
    model: str | os.PathLike[str],
    data: Data,
    out: str | os.PathLike[str] | None = None,
    *,
    ids: Sequence[str] = (),
    decimal: str | None = None,
    date_order: str | None = None,
) -> Predictions:
    """`lazulite predict`: load the model, predict each row of `data`, and save that as `out`."""
    if out is not None and isinstance(data, str | os.PathLike):
        source, destination = Path(data).expanduser(), Path(out).expanduser()
        if destination.is_file() and destination.samefile(source):
            raise ValueError(f"{out} is the data itself. Give --out another name.")
    if out is not None:
        refuse_other_file(Path(out).expanduser())
    predictions = Predictor.load(model).predict(
        data, ids=ids, decimal=decimal, date_order=date_order
    )
    if out is not None:
        predictions.save(out)
    return predictions


def _folder(path: str | os.PathLike[str]) -> Path:
    path = Path(path).expanduser()
    return path.parent if path.is_file() else path
