"""Nested lists, tuples and dicts of arrays, as the transforms need them."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

from lazulite._native import array, flatten_tree, rebuild_tree, value_id

Container: TypeAlias = list[Any] | dict[Any, Any]

_Function = TypeVar("_Function", bound=Callable[..., Any])
_BRANCHES = (list, tuple, dict)
_HOLE = array(0)


def wraps(name: str, function: object) -> Callable[[_Function], _Function]:
    """Check the function given to the transform `name`, and lend its name to the result."""
    if not callable(function):
        raise TypeError(f"[{name}] Expected a function, but received {type(function).__name__}.")

    # Native functions and callable objects lack some of these.
    attributes = ("__module__", "__name__", "__qualname__", "__doc__")
    known = [a for a in attributes if isinstance(getattr(function, a, None), str)]

    def decorate(wrapper: _Function) -> _Function:
        functools.update_wrapper(wrapper, function, assigned=known, updated=())
        return wrapper

    return decorate


def children(tree: Any) -> list[tuple[Any, Any]]:
    """The keys or positions of a list, tuple or dict, each with its entry."""
    return list(dict.items(tree) if isinstance(tree, dict) else enumerate(tree))


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, _BRANCHES):
        for _, child in children(tree):
            yield from leaves(child)
    else:
        yield tree


def containers(tree: Any) -> Iterator[Container]:
    """The parts of `tree` that can change."""
    if isinstance(tree, list | dict):
        yield tree
    if isinstance(tree, _BRANCHES):
        for _, child in children(tree):
            yield from containers(child)


def contents(container: Container) -> Container:
    return dict(dict.items(container)) if isinstance(container, dict) else list(container)


def set_contents(container: Any, entries: Container) -> None:
    if isinstance(container, dict):
        # Another thread may be reading it, and must not find it empty.
        if list(dict.keys(container)) != list(entries):
            dict.clear(container)
        dict.update(container, entries)
    else:
        container[:] = entries


def arrays_of(tree: object) -> list[array]:
    return flatten_tree(tree, False)[0]


def skeleton(tree: Any) -> Any:
    """A template for `rebuild_tree` that keeps none of the tree's arrays alive."""
    return rebuild_tree(tree, [_HOLE] * len(arrays_of(tree)))


def map_arrays(function: Callable[[array], Any], tree: Any) -> Any:
    """A copy of `tree` in which `function` replaces each array, and None each other leaf."""
    if isinstance(tree, dict):
        return {key: map_arrays(function, child) for key, child in children(tree)}
    if isinstance(tree, list):
        return [map_arrays(function, child) for child in tree]
    if isinstance(tree, tuple):
        return _tuple_like(tree, [map_arrays(function, child) for child in tree])
    return function(tree) if isinstance(tree, array) else None


def _tuple_like(template: Any, entries: Sequence[Any]) -> tuple[Any, ...]:
    """A subclass is kept, past its own constructor, unless it is built in and forbids that."""
    kind: type[tuple[Any, ...]] = type(template)
    try:
        return tuple.__new__(kind, entries)
    except TypeError:
        return tuple(entries)


def entries_at_arrays(tree: Any, companion: Any, spread: bool) -> list[Any] | None:
    """What `companion` holds where `tree` holds an array, or None if their structures differ.

    A None in `companion` covers a whole branch of `tree`; with `spread`, so does any other leaf.
    """
    if not isinstance(companion, _BRANCHES):
        whole = spread or companion is None or not isinstance(tree, _BRANCHES)
        return [companion] * len(arrays_of(tree)) if whole else None
    if isinstance(tree, dict):
        alike = isinstance(companion, dict) and dict.keys(tree) == dict.keys(companion)
    else:
        alike = isinstance(tree, list | tuple) and not isinstance(companion, dict)
    if not alike or len(tree) != len(companion):
        return None
    found = []
    for key, child in children(tree):
        part = entries_at_arrays(child, companion[key], spread)
        if part is None:
            return None
        found += part
    return found


def lent_in_place(tree: Any) -> list[Container]:
    """The outermost parts of `tree` that a `Loan` does not copy."""
    if type(tree) is not dict and type(tree) is not list and not isinstance(tree, tuple):
        return [tree] if isinstance(tree, list | dict) else []
    branches = tree.values() if type(tree) is dict else tree
    return [part for b in branches if type(b) is not array for part in lent_in_place(b)]


class Loan:
    """Lends trees to a function with other arrays in them, and takes back what it changed.

    Plain lists and dicts are lent as copies, so that threads may share them. A subclass, such as a
    module, has behaviour and attributes of its own, and so is filled in place.
    """

    def __init__(self, name: str, stand_in: Callable[[array], array]) -> None:
        self._name = name
        self._stand_in = stand_in
        self._originals: dict[int, tuple[Any, Any, int | None]] = {}
        self._lent: list[tuple[Container, Container, list[tuple[Any, Any]]]] = []

    def lend(self, tree: Any) -> Any:
        twin: Any
        value = None
        if isinstance(tree, array):
            twin = self._stand_in(tree)
            value = value_id(twin)
        elif isinstance(tree, tuple):
            twin = _tuple_like(tree, [self.lend(child) for child in tree])
        elif isinstance(tree, list | dict):
            before = children(tree)
            if isinstance(tree, list):
                twin = [self.lend(child) for child in tree]
            else:
                twin = {key: self.lend(child) for key, child in before}
            if type(twin) is not type(tree):
                set_contents(tree, twin)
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
            after = [(key, self._original(entry)) for key, entry in children(twin)]
            unchanged = len(after) == len(before) and all(
                a[0] == b[0] and a[1] is b[1] for a, b in zip(after, before, strict=True)
            )
            if twin is tree or not unchanged:
                set_contents(tree, dict(after) if isinstance(tree, dict) else [a[1] for a in after])
