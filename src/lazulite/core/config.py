"""Named integer settings. Lazulite itself reads none; they are here for programs that do."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from operator import index
from types import MappingProxyType

__all__ = ["get", "scoped_update", "update"]

_global: dict[str, int] = {}
_scoped: ContextVar[Mapping[str, int]] = ContextVar("config", default=MappingProxyType({}))


def get(name: str, default_value: int) -> int:
    """The setting from `scoped_update`, else `update`, else the environment, else the default."""
    for settings in (_scoped.get(), _global):
        if name in settings:
            return settings[name]
    text = os.environ.get(name)
    try:
        return default_value if text is None else int(text)
    except ValueError:
        raise ValueError(f"[config] Expected an integer in ${name}, but found {text!r}.") from None


def update(name: str, value: int) -> None:
    """Change a setting for the whole process."""
    _global[name] = index(value)


@contextlib.contextmanager
def scoped_update(**configs: int) -> Iterator[None]:
    """Change settings for this thread, inside a `with` block."""
    token = _scoped.set({**_scoped.get(), **{name: index(v) for name, v in configs.items()}})
    try:
        yield
    finally:
        _scoped.reset(token)
