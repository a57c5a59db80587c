"""The one file from which a run can go on: arrays, with JSON in the safetensors header."""

import json
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import lazulite.core as mx
from lazulite.files.text import parse_object
from lazulite.formats.runs import CHECKPOINT as CHECKPOINT

FORMAT_VERSION = 1

_BEST, _MODEL = "best.", "model."


@dataclass
class Progress:
    """How far a run has come."""

    step: int = 0
    position: int = 0  # Examples taken, which is a place in their order.
    seconds: float = 0.0
    train_loss: float | None = None  # That of the latest line of metrics.
    unlogged_loss: float = 0.0
    unlogged_steps: int = 0
    validation: dict[str, Any] | None = None
    best_validation: dict[str, Any] | None = None
    best_step: int = 0
    validations_since_best: int = 0

    def is_possible(self) -> bool:
        """Whether values from a file are such as a run writes."""
        counts = [self.step, self.position, self.unlogged_steps]
        counts += [self.best_step, self.validations_since_best]
        numbers: list[Any] = [self.seconds, self.unlogged_loss]
        numbers += [] if self.train_loss is None else [self.train_loss]
        for metrics in (self.validation, self.best_validation):
            if metrics is not None:
                numbers.append(metrics.get("loss") if isinstance(metrics, dict) else None)
        return all(type(n) is int and 0 <= n < 2**63 for n in counts) and all(
            type(n) in (int, float) and abs(n) <= sys.float_info.max for n in numbers
        )


@dataclass(frozen=True)
class TrainingCheckpoint:
    """All that a run needs to go on, given the same data and settings."""

    identity: dict[str, Any]
    progress: Progress
    arrays: dict[str, mx.array]
    best_weights: dict[str, mx.array]  # Empty if the best are the latest, or there are none.

    def write(self, path: Path) -> None:
        """Replace the file, so that at any moment it holds one whole checkpoint."""
        metadata = {
            "format_version": str(FORMAT_VERSION),
            "identity": json.dumps(self.identity),
            "progress": json.dumps(asdict(self.progress)),
        }
        best = {_BEST + name: array for name, array in self.best_weights.items()}
        mx.save_safetensors(path, self.arrays | best, metadata)

    @classmethod
    def read(cls, path: Path) -> Self:
        """The checkpoint in a file."""
        arrays, metadata = mx.load(path, return_metadata=True)
        version = str(metadata.get("format_version", ""))[:20]
        if version.isdecimal() and int(version) > FORMAT_VERSION:
            raise ValueError(
                f"{path} has format version {version}, and this Lazulite reads up to "
                f"{FORMAT_VERSION}. Upgrade Lazulite."
            )
        try:
            identity = parse_object(metadata["identity"], "identity")
            progress = Progress(**parse_object(metadata["progress"], "progress"))
            if not progress.is_possible():
                raise ValueError
        except (AttributeError, KeyError, TypeError, ValueError):
            raise ValueError(
                f"{path} is damaged, or is not a checkpoint of `lazulite train`. "
                "Train into another folder."
            ) from None
        best = {n.removeprefix(_BEST): arrays.pop(n) for n in list(arrays) if n.startswith(_BEST)}
        return cls(identity, progress, arrays, best)

    def require_identity(self, identity: Mapping[str, Any], path: Path) -> None:
        """Refuse to go on under other data or settings, and say which."""
        changed = [
            name
            for name in {**self.identity, **identity}
            if self.identity.get(name) != identity.get(name)
        ]
        if not changed:
            return
        remedy = "Repeat its command, or train into another folder."
        if "decay_steps" in changed:
            remedy += (
                " The rate decays over --steps or --epochs, so those can change only in a run "
                "with --decay-steps or --schedule constant."
            )
        differences = "; ".join(
            f"{name} was {_shown(self.identity.get(name))} and is now {_shown(identity.get(name))}"
            for name in changed
        )
        raise ValueError(f"The run in {path.parent} cannot be resumed: {differences}.\n{remedy}")

    def require_arrays(self, expected: Mapping[str, mx.array], path: Path) -> None:
        """Refuse arrays that do not fit the model and the optimizer."""
        held = self.arrays | {_BEST + name: a for name, a in self.best_weights.items()}
        if self.best_weights:
            weights = {n: a for n, a in expected.items() if n.startswith(_MODEL)}
            expected = {**expected, **{_BEST + n[len(_MODEL) :]: a for n, a in weights.items()}}
        for name in sorted(expected.keys() | held.keys()):
            found, wanted = (
                f"{arrays[name].dtype.name} {arrays[name].shape}" if name in arrays else "absent"
                for arrays in (held, expected)
            )
            if found != wanted:
                raise ValueError(
                    f"{path} does not fit this run: {name} is {found} there, and {wanted} here. "
                    "Train into another folder."
                )


def saved_identity(folder: Path) -> dict[str, Any] | None:
    """The identity of the run in `folder`, if it has a checkpoint."""
    path = folder / CHECKPOINT
    return TrainingCheckpoint.read(path).identity if path.exists() else None


def _shown(value: object) -> str:
    text = "unset" if value is None else value if isinstance(value, str) else json.dumps(value)
    return text if len(text) <= 80 else text[:77] + "..."
