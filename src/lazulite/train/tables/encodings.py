"""How one column becomes numbers. Each way is fitted on the training rows, and saved as JSON.

A field's default is what a model of format version 1, which lacks the field, did.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeAlias

import lazulite.core as mx
from lazulite.files.limits import MAX_RANK
from lazulite.train.tables.dates import DateStyle, read_dates, show_date
from lazulite.train.tables.labels import as_integers, find_labels
from lazulite.train.tables.numerals import NumberHabit, NumberStyle, read_numbers
from lazulite.train.tables.scaling import LEAST_REACH, fit_scaling, imputed, scaled
from lazulite.train.tables.table import Column, Notation, Table, counted, is_missing, listing

MOST_CLASSES = 1000

_CYCLES = {"year": 365.2425, "week": 7.0, "day": 1.0}
# So many deviations out, a logistic model is certain. More would only round the other rows away.
_CERTAIN = 1e6
_VALUES_AT_ONCE = 1 << 21
_MISSING = "(missing)"
_CORRECT = "Correct it, or leave the cell empty."


class Needs(NamedTuple):
    """What a kind of model asks of its inputs.

    Attributes:
        linear: No feature follows from the others, and each is linear in its column.
        robust: Outliers do not count towards a mean or a deviation.
    """

    linear: bool
    robust: bool

    def limit(self, reach: float) -> float:
        """The `limit` of `scaled`, for values that reach so far."""
        if not self.robust:
            return 0.0
        return _CERTAIN if self.linear else reach


class Feature(NamedTuple):
    """One input of a model, which is `(value - mean) / scale`."""

    name: str
    mean: float
    scale: float


@dataclass(frozen=True)
class Number:
    """Scaled to mean 0 and deviation 1. A missing cell counts as the mean."""

    name: str
    mean: float
    scale: float
    unit: str
    limit: float = 0.0
    decimal: str | None = None
    grouped: bool = False
    whole: bool = False

    def __post_init__(self) -> None:
        Notation(decimal=self.decimal)

    @classmethod
    def fit(cls, table: Table, column: Column, rows: mx.array, remedy: str, needs: Needs) -> Self:
        """From the cells in `rows`. The scale is 0 if they do not vary."""
        values, unit, style = read_numbers(table, column, remedy)
        mean, scale, reach = fit_scaling(column.spread(values, mx.float64)[rows], needs.robust)
        return cls(column.name, mean, scale, unit, needs.limit(reach), *style)

    def read(self, table: Table, column: Column) -> mx.array:
        """Each row's number in its own units, or NaN."""
        style = NumberStyle(self.decimal, self.grouped, self.whole)
        habit = NumberHabit(style, abs(self.mean) + self.scale)
        values, unit, _ = read_numbers(table, column, _CORRECT, habit)
        if unit not in ("", self.unit):
            code = next(code for code, value in enumerate(values) if not math.isnan(value))
            trained = f"in {self.unit}" if self.unit else "with no unit"
            raise table.error(column, code, f"is in {unit}, but the model has numbers {trained}.")
        return column.spread(values, mx.float64)

    def encode(self, table: Table, dtype: mx.Dtype) -> mx.array:
        """(rows, 1)."""
        values = self.read(table, _input(table, self.name))
        return scaled(values, self.mean, self.scale, self.limit)[:, None].astype(dtype)

    def features(self) -> list[Feature]:
        """What `encode` gives."""
        return [Feature(self.name, self.mean, self.scale)]

    def describe(self) -> str:
        """What is done, in words."""
        number = f"number in {self.unit}" if self.unit else "number"
        return f"{number}, scaled from mean {self.mean:.5g} and deviation {self.scale:.4g}"


@dataclass(frozen=True)
class Date:
    """Days since 1970, as a `Number`; then a sine and a cosine for each of `cycles`."""

    name: str
    mean: float
    scale: float
    order: str | None
    cycles: list[str]
    limit: float = 0.0
    last_year: int = 2068
    dotted: bool = False

    def __post_init__(self) -> None:
        Notation(date_order=self.order)
        if not 100 <= self.last_year <= 9999:
            raise ValueError("The last year of the century must be a year.")
        if unknown := set(self.cycles) - _CYCLES.keys():
            raise ValueError(f"There is no cycle named {min(unknown)!r}.")

    @classmethod
    def fit(cls, table: Table, column: Column, rows: mx.array, remedy: str, needs: Needs) -> Self:
        """From the cells in `rows`. Unless linear, it takes the cycles that they go round twice."""
        values, style = read_dates(table, column, remedy)
        days = column.spread(values, mx.float64)[rows]
        days = days[~mx.isnan(days)]
        cycles = [
            name
            for name, period in _CYCLES.items()
            if not needs.linear
            and days.size
            and days.max() - days.min() >= 2 * period
            and (days % period).min() < (days % period).max()
        ]
        mean, scale, reach = fit_scaling(days, needs.robust)
        limit = needs.limit(reach)
        return cls(column.name, mean, scale, style.order, cycles, limit, *style[1:])

    def encode(self, table: Table, dtype: mx.Dtype) -> mx.array:
        """(rows, features)."""
        column = _input(table, self.name)
        habit = DateStyle(self.order, self.last_year, self.dotted)
        days = column.spread(read_dates(table, column, _CORRECT, habit).days, mx.float64)
        parts = [scaled(days, self.mean, self.scale, self.limit)]
        for cycle in self.cycles:
            angle = days * (2 * math.pi / _CYCLES[cycle])
            parts += [mx.sin(angle), mx.cos(angle)]
        return imputed(mx.stack(parts, axis=1)).astype(dtype)

    def features(self) -> list[Feature]:
        """What `encode` gives."""
        waves = [f"{wave} of the {cycle}" for cycle in self.cycles for wave in ("sine", "cosine")]
        days = Feature(f"{self.name} (days since 1970)", self.mean, self.scale)
        return [days, *(Feature(f"{self.name} ({wave})", 0.0, 1.0) for wave in waves)]

    def describe(self) -> str:
        """What is done, in words."""
        text = f"date, scaled from mean {show_date(self.mean)} and deviation {self.scale:.4g} days"
        return text + (f", with its place in the {', '.join(self.cycles)}" if self.cycles else "")


@dataclass(frozen=True)
class Category:
    """An indicator for each label, less its share of the rows. Any other label gives zeros.

    A missing cell is the label "". With `baseline`, the first label has no indicator. One that
    `pools` takes all other labels as one more, which has no indicator.
    """

    name: str
    labels: list[str]
    shares: list[float]
    baseline: bool
    pools: bool = False

    def __post_init__(self) -> None:
        if not 0 < len(self.labels) == len(self.shares):
            raise ValueError("There must be labels, each with a share.")

    @classmethod
    def fit(cls, name: str, counts: dict[str, int], others: int, baseline: bool) -> Self:
        """From the number of rows that each label has, and that of the `others` to pool."""
        total = sum(counts.values()) + others
        shares = [count / total for count in counts.values()]
        return cls(name, list(counts), shares, baseline and not others, others > 0)

    def encode(self, table: Table, dtype: mx.Dtype) -> mx.array:
        """(rows, features)."""
        column, first = _input(table, self.name), int(self.baseline)
        places = column.spread(find_labels(column.texts, self.labels, True), mx.int32)[:, None]
        shares = mx.array(self.shares[first:], mx.float64)
        hit, miss = (1 - shares).astype(dtype), (0 - shares).astype(dtype)
        indicators = mx.where(places == mx.arange(first, len(self.labels)), hit, miss)
        average = places < 0
        if self.pools:
            average &= column.spread(list(map(is_missing, column.texts)), mx.bool_)[:, None]
        return mx.where(average, 0, indicators)

    def unknown(self, table: Table) -> list[str]:
        """The table's labels that it has no indicator for."""
        texts = [text for text in _input(table, self.name).texts if not is_missing(text)]
        places = find_labels(texts, self.labels, True)
        return [text for text, place in zip(texts, places, strict=True) if place < 0]

    def features(self) -> list[Feature]:
        """What `encode` gives."""
        return [
            Feature(f"{self.name}={label or _MISSING}", share, 1.0)
            for label, share in zip(self.labels, self.shares, strict=True)
        ][int(self.baseline) :]

    def describe(self) -> str:
        """What is done, in words."""
        labels = [label or _MISSING for label in self.labels]
        text = f"category, encoded as {listing(labels[int(self.baseline) :])}"
        return text + (f" against {listing(labels[:1])}" if self.baseline else "")


@dataclass(frozen=True)
class Values:
    """An array's rows, flattened, and scaled by one mean and deviation or by one for each place."""

    shape: list[int]
    mean: list[float]
    scale: list[float]
    name: str = "features"
    limit: float = 0.0

    def __post_init__(self) -> None:
        if len(self.shape) > MAX_RANK or min(self.shape, default=1) < 1:
            raise ValueError("No array has rows of this shape.")
        if {len(self.mean), len(self.scale)} - {1, math.prod(self.shape)}:
            raise ValueError("The means and the scales must fit the shape.")

    @classmethod
    def fit(cls, table: Table, rows: mx.array, needs: Needs) -> Self:
        """From `rows`. Pixels share one scale, or the blank corners would be magnified."""
        features = table.features
        assert features is not None
        flat = features.reshape(len(table), -1)
        _require_finite(table, flat)
        axis = None if features.ndim > 2 or features.dtype == mx.uint8 else 0

        def mean_of(measure: Callable[[mx.array], mx.array]) -> mx.array:
            total = count = mx.array(0, mx.float64)
            for block in _blocks(len(rows), flat.shape[1]):
                values = flat[rows[block]].astype(mx.float64)
                total = total + imputed(measure(values)).sum(axis)
                count = count + (~mx.isnan(values)).sum(axis)
                mx.eval(total, count)
            return (total / mx.maximum(count, 1)).reshape(-1)

        mean = mean_of(lambda values: values)
        scale = mx.sqrt(mean_of(lambda values: (values - mean) ** 2))
        # A constant's deviation is only the rounding of its mean.
        scale = mx.where(scale > 1e-13 * mx.abs(mean), scale, 1)
        means, scales, limit = floats(mean), floats(scale), 0.0
        if needs.robust and axis == 0:
            # An outlier leaves most values well within the deviation, so only those are sorted.
            spread = floats(mean_of(lambda values: mx.abs(values - mean)) / scale)
            reaches = [LEAST_REACH]
            for i in (i for i, share in enumerate(spread) if 0 < share < 0.65):
                found = fit_scaling(flat[:, i][rows].astype(mx.float64), robust=True)
                means[i], scales[i] = found.mean, found.scale or 1.0
                reaches.append(found.reach)
            limit = needs.limit(max(reaches))
        return cls(list(features.shape[1:]), means, scales, limit=limit)

    def encode(self, table: Table, dtype: mx.Dtype) -> mx.array:
        """(rows, features)."""
        features, width = table.features, math.prod(self.shape)
        if features is None or features.size != len(table) * width:
            found = "is a table" if features is None else f"has {features.shape[1:]}"
            raise ValueError(
                f"The model takes arrays whose rows have shape {tuple(self.shape)}, but "
                f"{table.origin} {found}. Give an npz file or IDX files like those it learnt from."
            )
        flat = features.reshape(len(table), -1)
        _require_finite(table, flat)
        mean, scale = mx.array(self.mean, mx.float64), mx.array(self.scale, mx.float64)
        encoded = mx.zeros(flat.shape, dtype)
        for block in _blocks(*flat.shape):
            values = flat[block].astype(mx.float64)
            encoded[block] = scaled(values, mean, scale, self.limit).astype(dtype)
            mx.eval(encoded)
        return encoded

    def features(self) -> list[Feature]:
        """What `encode` gives."""
        return [
            Feature(f"x{i}", self.mean[i % len(self.mean)], self.scale[i % len(self.scale)])
            for i in range(math.prod(self.shape))
        ]

    def describe(self) -> str:
        """What is done, in words."""
        values = counted(math.prod(self.shape), "value")
        if len(self.mean) > 1:
            return f"{values}, each scaled to mean 0 and deviation 1"
        return f"{values}, scaled from mean {self.mean[0]:.5g} and deviation {self.scale[0]:.4g}"


@dataclass(frozen=True)
class Classes:
    """A target whose labels are numbered in order."""

    name: str
    labels: list[str]

    def __post_init__(self) -> None:
        if len(self.labels) < 2:
            raise ValueError("There must be two classes or more.")

    def read(self, table: Table, column: Column) -> mx.array:
        """Each row's class, or -1 if its cell is missing."""
        places = find_labels(column.texts, self.labels)
        for code, text in enumerate(column.texts):
            if places[code] < 0 and not is_missing(text):
                problem = f"is not among the classes of the training data: {listing(self.labels)}."
                raise table.error(column, code, f"{problem} {_CORRECT}")
        return column.spread(places, mx.int32)

    def values(self) -> list[str] | list[int]:
        """The labels, as integers if they all are."""
        return as_integers(self.labels) or self.labels

    def describe(self) -> str:
        """What is done, in words."""
        return f"{len(self.labels):,} classes: {listing(self.labels)}"


Encoding: TypeAlias = Number | Date | Category | Values


def floats(values: mx.array) -> list[float]:
    """A vector as Python's numbers."""
    items = values.astype(mx.float64).tolist()
    assert isinstance(items, list)
    return items


def _input(table: Table, name: str) -> Column:
    return table.require(name, "which the model needs")


def _blocks(rows: int, width: int) -> list[slice]:
    """Runs of rows that are small enough to widen to float64."""
    step = _VALUES_AT_ONCE // width + 1
    return [slice(start, start + step) for start in range(0, rows, step)]


def _require_finite(table: Table, flat: mx.array) -> None:
    if flat.dtype.kind == "f" and (infinite := mx.isinf(flat)).any():
        row, place = divmod(int(infinite.argmax()), flat.shape[1])
        raise ValueError(
            f"{table.origin}, row {row + 1}, feature x{place} is infinite. "
            "Correct it, or make it NaN for a missing value."
        )
