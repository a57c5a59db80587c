"""Python settings, such as a module's mode, on which a compiled function's recording depends."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Self

_Read = Callable[[Any], object]


class Assumptions:
    """The settings that were read inside its `with` block, with their values at the end of it."""

    def __init__(self) -> None:
        self._sources: dict[tuple[_Read, int], tuple[_Read, object]] = {}
        self._values: list[tuple[_Read, object, object]] = []

    def __enter__(self) -> Self:
        self._token = _recording.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _recording.reset(self._token)
        self._values = [(read, owner, read(owner)) for read, owner in self._sources.values()]

    def hold(self) -> bool:
        return all(read(owner) == value for read, owner, value in self._values)

    def pass_on(self) -> None:
        """A function that is being recorded depends on the settings of those that it calls."""
        if (outer := _recording.get()) is not None:
            outer._sources.update(self._sources)


_recording: ContextVar[Assumptions | None] = ContextVar("assumptions", default=None)


def assume(read: _Read, owner: object) -> None:
    """A function that is being compiled is recorded again when `read(owner)` changes."""
    if (assumptions := _recording.get()) is not None:
        assumptions._sources[read, id(owner)] = read, owner
