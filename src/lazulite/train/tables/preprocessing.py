"""What is done to a whole table on its way into a model."""

import logging
import math
import re
import sys
import types
import typing
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import lazulite.core as mx
from lazulite.formats import Settings
from lazulite.train.tables.cells import kind_of
from lazulite.train.tables.dates import read_dates
from lazulite.train.tables.encodings import (
    MOST_CLASSES,
    Category,
    Classes,
    Date,
    Encoding,
    Feature,
    Needs,
    Number,
    Values,
)
from lazulite.train.tables.labels import count_labels, label_keys
from lazulite.train.tables.numerals import read_numbers
from lazulite.train.tables.table import (
    MOST_VALUES,
    Column,
    Table,
    counted,
    fold,
    listing,
    quoted,
)

TASKS = ("classification", "regression")
FORMAT_VERSION = 2

_LOGGER = logging.getLogger(__name__)
_FEW_LABELS = 20
# A label has an indicator if it is among so many of the commonest, and has so many rows.
_ENOUGH_ROWS = ((100, 1), (1000, 2), (math.inf, 5))
_FEWEST_OTHERS = 10  # The rarer labels count as one if they have so many rows together.
_AS_IT_IS = Needs(linear=True, robust=False)
_TARGET_NAMES = ("target", "label", "class", "y")
_ID = re.compile(r"(?i:(^|[\W_])(id|uuid|guid)$|^id[\W_])|[a-z](Id|ID)$")
_ROW_LABELS = ("index", "row", "rownames", "#", "unnamed: 0", "column 1")
_KINDS: dict[str, type[Encoding | Classes]] = {
    "number": Number,
    "date": Date,
    "category": Category,
    "values": Values,
    "classes": Classes,
}


class Examples(NamedTuple):
    """A model's inputs, and the classes or the numbers, in their own units, that it should give."""

    inputs: mx.array
    targets: mx.array

    def take(self, rows: mx.array) -> "Examples":
        """Some of the examples."""
        taken = Examples(self.inputs[rows], self.targets[rows])
        mx.eval(*taken)
        return taken


@dataclass(frozen=True)
class Roles:
    """The columns of which the user has said what they are."""

    ids: Sequence[str] = ()
    ignore: Sequence[str] = ()
    categorical: Sequence[str] = ()

    def by_column(self, table: Table, target: Column) -> dict[int, str]:
        """The flag that names a column, by the column's `id`."""
        flags = {id(target): "--target"}
        given = {"--id": self.ids, "--ignore": self.ignore, "--categorical": self.categorical}
        for flag, names in given.items():
            for column in named_columns(table, names, flag):
                if flags.setdefault(id(column), flag) != flag:
                    raise ValueError(f"{flag} and {flags[id(column)]} both name {column.name!r}.")
        return flags


@dataclass(frozen=True)
class Preprocessing:
    """The encodings of a model's inputs and of its target.

    Attributes:
        inputs: Their features, one after another, are what the model reads.
        target: What it predicts.
        ids: The columns that predictions repeat.
        report: What was done to each column of the training data, in words.
    """

    inputs: list[Encoding]
    target: Number | Classes
    ids: list[str]
    report: dict[str, str]

    @classmethod
    def fit(
        cls,
        table: Table,
        rows: list[int],
        target: Column,
        classify: bool,
        roles: Roles,
        needs: Needs,
        version: int = FORMAT_VERSION,
    ) -> Self:
        """From the training `rows` alone, with the features that this format `version` makes."""
        flags, indices = roles.by_column(table, target), mx.array(rows)
        goal = _fit_target(table, target, rows, classify, version)
        inputs: list[Encoding] = []
        ids, report = [], {}
        if table.features is not None:
            inputs.append(Values.fit(table, indices, needs))
            report[inputs[0].name] = inputs[0].describe()
        for column in table.columns:
            flag = flags.get(id(column))
            if flag == "--target":
                report[column.name] = f"target, {goal.describe()}"
            elif flag == "--ignore":
                report[column.name] = "dropped: --ignore"
            elif flag == "--id" or (not flag and _is_id(column, rows, version)):
                ids.append(column.name)
                report[column.name] = "id, left out of the model and kept in predictions"
            else:
                table.find(column.name)  # Refuses a name that occurs twice.
                encoding, report[column.name] = _fit_input(
                    table, column, rows, indices, flag == "--categorical", needs, version
                )
                inputs += [encoding] if encoding else []
        if not inputs:
            others = [f"{name} ({text})" for name, text in report.items() if name != target.name]
            raise ValueError(
                f"{table.origin} has no column to predict {target.name!r} from"
                + (f": {listing(others, 3)}." if others else ".")
            )
        return cls(inputs, goal, ids, report)

    def features(self) -> list[Feature]:
        """What each input of the model is."""
        return [feature for encoding in self.inputs for feature in encoding.features()]

    @cached_property
    def width(self) -> int:
        """The number of features."""
        return sum(
            math.prod(encoding.shape) if isinstance(encoding, Values) else len(encoding.features())
            for encoding in self.inputs
        )

    @property
    def outputs(self) -> int:
        """How many numbers the model gives: for two classes one, the log-odds of the second."""
        classes = len(self.target.labels) if isinstance(self.target, Classes) else 1
        return classes if classes > 2 else 1

    def encode(self, table: Table, dtype: mx.Dtype) -> mx.array:
        """The features of every row."""
        if len(table) * self.width > MOST_VALUES:
            raise ValueError(
                f"{table.origin} makes {len(table):,} rows of {self.width:,} features, which is "
                f"over the limit of {MOST_VALUES:,} values. Use fewer rows or columns."
            )
        inputs = mx.concatenate([encoding.encode(table, dtype) for encoding in self.inputs], axis=1)
        mx.eval(inputs)
        return inputs

    def names(self) -> list[str]:
        """The columns that the model reads."""
        return [encoding.name for encoding in self.inputs]

    def warn_of_new_labels(self, table: Table) -> None:
        """Say which labels of data other than the training data the model has no category for."""
        for encoding in self.inputs:
            if isinstance(encoding, Category) and (texts := encoding.unknown(table)):
                _LOGGER.warning(
                    "%s, column %r: the model has no category for %s, and takes %s.",
                    table.origin,
                    encoding.name,
                    listing([quoted(text) for text in texts], 3),
                    "that of the rare labels" if encoding.pools else "the average",
                )

    def to_json(self) -> dict[str, Any]:
        """Its part of config.json."""
        kinds = {kind: name for name, kind in _KINDS.items()}
        target, *inputs = (
            {"kind": kinds[type(e)], **asdict(e)} for e in (self.target, *self.inputs)
        )
        return {"target": target, "inputs": inputs, "ids": self.ids, "report": self.report}

    @classmethod
    def from_json(cls, config: Settings) -> Self:
        """The reverse of `to_json`."""
        try:
            target, *inputs = map(_restore, [config.get("target"), *config.get("inputs")])
            ids, report = config.get("ids"), dict(config.get("report"))
            if not (_fits(target, Number | Classes) and _fits(inputs, list[Encoding]) and inputs):
                raise TypeError
            return cls(inputs, target, [str(name) for name in ids], report)
        except (KeyError, TypeError, ValueError):
            raise ValueError(
                f"{config.origin} does not describe its columns as `lazulite train` does. "
                "Restore the file, or train again."
            ) from None


def named_columns(table: Table, names: Sequence[str], flag: str) -> list[Column]:
    """The columns that a flag names, one at a time or with commas between."""
    return [
        table.require(part.strip(), f"which {flag} names")
        for name in ([names] if isinstance(names, str) else names)
        for part in ([name] if table.find(name) else name.split(","))
    ]


def has_id_name(column: Column) -> bool:
    """Whether it is called as identifiers are: id, customer_id, PassengerId, or pandas' index."""
    if fold(column.name) in _ROW_LABELS:
        named = len(column.texts) == len(column.codes)
    else:
        named = bool(_ID.search(column.name))
    return named and not any(re.fullmatch(r"-?\d+[.,]0*[1-9]\d*", t) for t in column.texts[:100])


def find_target(table: Table, name: str | None) -> Column:
    """The column of that name, or else the one that is called as targets are."""
    if table.features is not None and not table.columns:
        raise ValueError(
            f"{table.origin} has features, but no {name or 'targets'}. "
            "An npz file needs an array y, and a folder of IDX files its labels."
        )
    if name is not None:
        return table.require(name, "the target")
    found = [
        c for c in table.columns if table.features is not None or fold(c.name) in _TARGET_NAMES
    ]
    if len(found) != 1:
        names = listing([column.name for column in table.columns], 12)
        raise ValueError(f"Name the column to predict with --target. {table.origin} has {names}.")
    return found[0]


def labelled_rows(column: Column, classify: bool, table: Table, version: int) -> list[int]:
    """The rows that have a target."""
    if classify:
        known = list(map(bool, label_keys(column, version)))
    else:
        known = [value == value for value in _target_numbers(table, column)]
    rows = [row for row, code in enumerate(column.codes) if known[code]]
    if not rows:
        raise no_targets(table, column)
    return rows


def no_targets(table: Table, column: Column) -> ValueError:
    """The error for a target whose cells are all missing."""
    return ValueError(f"{table.origin} has no values in column {column.name!r}, the target.")


def holds_classes(table: Table, column: Column) -> bool:
    """Whether a target is text, two whole numbers, or a few that count up from 0 or 1."""
    if kind_of(column, packed_dates=False) != "number":
        return True
    values = {value for value in _target_numbers(table, column) if value == value}
    if len(values) > MOST_CLASSES or not all(value.is_integer() for value in values):
        return False
    if len(values) <= 2 or fold(column.name) in ("label", "labels", "class"):
        return True
    return (
        min(values) in (0, 1)
        and max(values) - min(values) == len(values) - 1
        and (len(values) <= _FEW_LABELS or table.features is not None)
        and len(table) >= 3 * len(values)
    )


def _target_numbers(table: Table, column: Column) -> Sequence[float]:
    return read_numbers(table, column, "Correct it, or give --task classification.").values


def _fit_target(
    table: Table, column: Column, rows: list[int], classify: bool, version: int
) -> Number | Classes:
    where = f"{table.origin}, column {column.name!r}"
    if classify:
        labels = list(count_labels(column, rows, version))
        if len(labels) > MOST_CLASSES or len(labels) > max(_FEW_LABELS, 0.9 * len(rows)):
            raise ValueError(
                f"{where} has {len(labels):,} different values in {len(rows):,} rows. Classes must "
                f"repeat, and be at most {MOST_CLASSES:,}. Check --target and --task."
            )
        if len(labels) > 1:
            return Classes(column.name, labels)
    elif (number := Number.fit(table, column, mx.array(rows), "", _AS_IT_IS)).scale:
        return number
    raise ValueError(f"{where} has one value in all training rows, so there is nothing to learn.")


def _is_id(column: Column, rows: list[int], version: int) -> bool:
    if has_id_name(column):
        # One whose values repeat, such as a shop's, is also a category.
        distinct = len(set(map(column.codes.__getitem__, rows)))
        many = min(1000, len(rows) / 3) if version > 1 else 0
        return distinct > max(min(100, len(rows) / 2), many)
    if len(column.texts) == len(column.codes) > 5:
        return kind_of(column) in ("text", "code")
    unique = len(column.texts) > max(_FEW_LABELS, len(column.codes) / 2)
    return unique and kind_of(column) == "code"


def _fit_input(
    table: Table,
    column: Column,
    rows: list[int],
    indices: mx.array,
    as_text: bool,
    needs: Needs,
    version: int,
) -> tuple[Encoding | None, str]:
    """A column's encoding, unless it is dropped; and what is done to it, in words."""
    kind = "text" if as_text or has_id_name(column) else kind_of(column, packed_dates=version > 1)
    if kind in ("text", "code"):
        return _fit_category(column, rows, as_text, needs, version)

    remedy = "Correct it, or name the column in --categorical or --ignore."
    values = (read_numbers if kind == "number" else read_dates)(table, column, remedy)[0]
    missing = int(mx.isnan(column.spread(values, mx.float64))[indices].sum())
    if missing == len(rows):
        return None, "dropped: empty"
    encoding = (Number if kind == "number" else Date).fit(table, column, indices, remedy, needs)
    if not encoding.scale:
        return None, "dropped: constant"
    imputed = f"; {counted(missing, 'missing cell')} imputed with the mean" if missing else ""
    return encoding, encoding.describe() + imputed


def _fit_category(
    column: Column, rows: list[int], as_text: bool, needs: Needs, version: int
) -> tuple[Category | None, str]:
    counts = count_labels(column, rows, version)
    if len(counts) == 1:
        return None, "dropped: empty" if "" in counts else "dropped: constant"
    # Among labels that seldom repeat, only the common ones are more than free text.
    is_free = not as_text and len(counts) > max(_FEW_LABELS, (len(rows) - counts.get("", 0)) / 2)
    tiers = _ENOUGH_ROWS if version > 1 else _ENOUGH_ROWS[:1]
    ranked = enumerate(sorted(counts, key=lambda label: -counts[label]))
    common = {
        label
        for rank, label in ranked
        if any(rank < most and counts[label] >= least for most, least in tiers[2 * is_free :])
    }
    if len(common - {""}) < 2 and is_free:
        return None, f"dropped: free text, with {len(counts):,} different values"
    kept = {label: count for label, count in counts.items() if label in common}
    others = len(rows) - sum(kept.values())
    others *= version > 1 and others >= _FEWEST_OTHERS
    category = Category.fit(column.name, kept, others, baseline=needs.linear)
    text = category.describe()
    if rare := len(counts) - len(kept):
        text += f"; {counted(rare, 'rarer value')} taken as {'one' if others else 'the average'}"
    return category, text


def _restore(saved: Any) -> Any:
    values = dict(saved)
    kind = _KINDS[values.pop("kind")]
    hints = typing.get_type_hints(kind)
    if not all(_fits(value, hints[name]) for name, value in values.items()):
        raise TypeError
    return kind(**values)


def _fits(value: object, hint: Any) -> bool:
    """Whether a value from JSON has the annotated type."""
    if isinstance(hint, types.GenericAlias):
        return isinstance(value, list) and all(_fits(item, hint.__args__[0]) for item in value)
    if hint is float:
        return isinstance(value, int | float) and abs(value) <= sys.float_info.max
    return isinstance(value, hint)
