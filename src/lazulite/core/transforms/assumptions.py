"""Python attributes, such as a module's mode, on which a compiled function's recording depends."""

import copy
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Self


class Assumptions:
    """The attributes that were assumed inside its `with` block, with their values at its end."""

    def __init__(self) -> None:
        self._owners: dict[tuple[int, str], object] = {}

    def __enter__(self) -> Self:
        self._token = _recording.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _recording.reset(self._token)
        self._names = [name for _, name in self._owners]
        self._values = list(map(copy.copy, map(getattr, self._owners.values(), self._names)))

    def __len__(self) -> int:
        return len(self._owners)

    def hold(self) -> bool:
        return list(map(getattr, self._owners.values(), self._names)) == self._values

    def pass_on(self) -> None:
        """A function that is being recorded makes the assumptions of those that it calls."""
        if (outer := _recording.get()) is not None:
            outer._owners.update(self._owners)


_recording: ContextVar[Assumptions | None] = ContextVar("assumptions", default=None)


def assume(owner: object, names: Iterable[str]) -> None:
    """A function that is being compiled is recorded again when one of these attributes changes."""
    if (assumptions := _recording.get()) is not None:
        assumptions._owners.update({(id(owner), name): owner for name in names})
