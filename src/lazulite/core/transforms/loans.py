"""Putting traced arrays into a caller's trees for a while, and the caller's own back after."""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from lazulite._native import array, rebind, value_id
from lazulite.core.transforms.building import fresh_handle
from lazulite.utils import children, sequence_like, subtrees

_Container: TypeAlias = list[Any] | dict[Any, Any]


def _contents(container: _Container) -> _Container:
    """A plain copy. It and `_set_contents` go past a subclass's methods, such as `update`."""
    return dict(dict.items(container)) if isinstance(container, dict) else list(container)


def _set_contents(container: Any, entries: _Container) -> None:
    if isinstance(container, dict):
        # Another thread may be reading it, and must not find it empty.
        if list(dict.keys(container)) != list(entries):
            dict.clear(container)
        dict.update(container, entries)
    else:
        container[:] = entries


def _hold_the_same(a: Any, b: Any) -> bool:
    if isinstance(a, dict):
        return list(a) == list(b) and all(map(operator.is_, a.values(), b.values()))
    return len(a) == len(b) and all(map(operator.is_, a, b))


class Snapshot:
    """What a tree's lists, dicts and array handles hold at one moment."""

    def __init__(self, tree: object) -> None:
        parts = subtrees(tree)
        self._contents = [(p, _contents(p)) for p in parts if isinstance(p, list | dict)]
        self._values = [(p, fresh_handle(p)) for p in parts if isinstance(p, array)]

    def restore_containers(self) -> None:
        for container, entries in self._contents:
            _set_contents(container, entries)

    def restore(self) -> None:
        self.restore_containers()
        for handle, value in self._values:
            rebind(handle, value)


def lent_in_place(tree: Any) -> list[_Container]:
    """The outermost parts of `tree` that a `Loan` does not copy."""
    if type(tree) is not dict and type(tree) is not list and not isinstance(tree, tuple):
        return [tree] if isinstance(tree, list | dict) else []
    return [part for _, c in children(tree) if type(c) is not array for part in lent_in_place(c)]


class Loan:
    """Lends trees to a function with other arrays in them, and takes back what it changed.

    Plain lists and dicts are lent as copies, so that threads may share them. A subclass, such as a
    module, has behaviour and attributes of its own, and so is filled in place.
    """

    def __init__(self, name: str, stand_in: Callable[[array], array]) -> None:
        self._name = name
        self._stand_in = stand_in
        self._originals: dict[int, tuple[Any, Any, int | None]] = {}
        self._lent: list[tuple[_Container, _Container, _Container]] = []

    def lend(self, tree: Any) -> Any:
        twin: Any
        value = None
        if isinstance(tree, array):
            twin = self._stand_in(tree)
            value = value_id(twin)
        elif isinstance(tree, tuple):
            twin = sequence_like(tree, list(map(self.lend, tree)))
        elif isinstance(tree, (list, dict)):
            before = _contents(tree)
            twin = before.copy()
            for key, child in children(before):
                twin[key] = self.lend(child)
            if type(twin) is not type(tree):
                _set_contents(tree, twin)
                twin = tree
            self._lent.append((tree, twin, before))
        else:
            raise ValueError(
                f"[{self._name}] An argument that is differentiated may hold only arrays, but one "
                f"holds {type(tree).__name__}. Convert it, or pass it as another argument."
            )
        if twin is not tree:
            self._originals[id(twin)] = (twin, tree, value)
        return twin

    def _original(self, entry: Any) -> Any:
        if id(entry) not in self._originals:
            return entry
        _, original, value = self._originals[id(entry)]
        return original if value is None or value == value_id(entry) else entry

    def settle(self) -> None:
        """Put the original arrays back, except where the function has replaced or updated one."""
        for tree, twin, before in reversed(self._lent):
            after = _contents(twin)
            for key, entry in children(after):
                after[key] = self._original(entry)
            if twin is tree or not _hold_the_same(after, before):
                _set_contents(tree, after)
