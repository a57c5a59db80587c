"""A model's settings, such as those of config.json, checked as they are asked for."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from lazulite.files.text import parse_object, read_text, regular

# Settings are often divisors, and the quotients must be finite.
_SMALLEST = 1e-30


@dataclass(frozen=True)
class Settings:
    """Named values from a file, with getters that check them and blame that file.

    A null counts as absent. A getter with no `default` requires its value. The file spells each
    name with `prefix` before it. `asked` gathers the names that were looked up.
    """

    origin: str
    values: Mapping[str, Any] = field(default_factory=dict)
    prefix: str = ""
    asked: set[str] = field(default_factory=set, repr=False, compare=False)

    def __contains__(self, name: str) -> bool:
        self.asked.add(name)
        return self.values.get(name) is not None

    def get(self, name: str, default: Any = None) -> Any:
        """The value as it was stored."""
        return self.values[name] if name in self else default

    def integer(self, name: str, default: int | None = None, *, most: int = 2**31 - 1) -> int:
        """A whole number from 1 to `most`."""
        value = self._require(name, default)
        if type(value) not in (int, float) or not 1 <= value <= most or value != int(value):
            raise self.error(name, f"it must be a whole number from 1 to {most:,}")
        return int(value)

    def number(
        self, name: str, default: float | None = None, *, zero: bool = False, most: float = 1e15
    ) -> float:
        """A number above 0, or from 0 if `zero`, up to `most`."""
        value = self._require(name, default)
        if type(value) not in (int, float) or not 0 <= value <= most or not (value or zero):
            least = "from 0" if zero else "above 0, up"
            raise self.error(name, f"it must be a number {least} to {most:g}")
        if value < _SMALLEST and not zero:
            raise self.error(name, f"it must be at least {_SMALLEST:g}")
        return float(value)

    def flag(self, name: str, default: bool) -> bool:
        """True or false."""
        value = self.get(name, default)
        if value not in (True, False):
            raise self.error(name, "it must be true or false")
        return bool(value)

    def text(self, name: str, default: str | None = None) -> str:
        """A string."""
        value = self._require(name, default)
        if not isinstance(value, str):
            raise self.error(name, "it must be a string")
        return value

    def section(self, name: str) -> "Settings":
        """The settings nested under `name`, which may be absent."""
        values = self.get(name, {})
        if not isinstance(values, dict):
            raise self.error(name, "it must be an object")
        return Settings(f"{self.origin} ({name})", values)

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Settings":
        """These settings, and `defaults` for those that are absent. The two share `asked`."""
        absent = {name: value for name, value in defaults.items() if self.values.get(name) is None}
        return Settings(self.origin, {**self.values, **absent}, self.prefix, self.asked)

    def refuse_unknown(
        self,
        known: Collection[str],
        off: Mapping[str, object],
        reason: str = "that setting is not supported. If it changes nothing, remove it",
    ) -> None:
        """Raise for any setting that is not `known`, unless it is empty or has its value in `off`.

        A `*` in a known name stands for any text.
        """
        for name, value in self.values.items():
            if name in known or value in (None, [], {}, off.get(name)):
                continue
            # Compiling every pattern would delay the first token.
            likely = (p for p in known if "*" in p and all(part in name for part in p.split("*")))
            if any(fnmatchcase(name, pattern) for pattern in likely):
                continue
            if name in off:
                reason = f"only {json.dumps(off[name])} is supported"
            raise self.error(name, reason)

    def error(self, name: str, reason: str) -> ValueError:
        """An error that reads "FILE sets NAME to VALUE, but `reason`."."""
        value = json.dumps(self.get(name), ensure_ascii=False)
        if len(value) > 60:
            value = value[:57] + "..."
        return ValueError(f"{self.origin} sets {self.prefix}{name} to {value}, but {reason}.")

    def _require(self, name: str, default: object) -> Any:
        if name not in self and default is None:
            raise ValueError(f"{self.origin} lacks the setting {self.prefix}{name}.")
        return self.get(name, default)


def names(text: str) -> frozenset[str]:
    """The names of settings in a text that lists them."""
    return frozenset(text.split())


def read_settings(path: Path) -> Settings:
    """The object in a JSON file. One that is absent has no settings."""
    text = read_text(regular(path)) if path.exists() else "{}"
    return Settings(str(path), parse_object(text, str(path)))
