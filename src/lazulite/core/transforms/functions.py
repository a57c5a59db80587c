"""What a transform needs of the function that it is given, and of its arguments and results.

Those are trees, as `lazulite.utils` defines them. Their arrays are taken out and put back natively,
because a compiled call does so every time.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from lazulite._native import array, flatten_tree, rebuild_tree, value_id
from lazulite.utils import BRANCHES, children

_Function = TypeVar("_Function", bound=Callable[..., Any])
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


def arrays_of(tree: object) -> list[array]:
    """The arrays of a tree, in the order in which `rebuild_tree` takes them."""
    return flatten_tree(tree, False)[0]


def value_ids(tree: object) -> tuple[int, ...]:
    """Numbers that differ once any array of the tree has been replaced or updated."""
    return tuple(map(value_id, arrays_of(tree)))


def skeleton(tree: Any) -> Any:
    """A template for `rebuild_tree` that keeps none of the tree's arrays alive."""
    return rebuild_tree(tree, [_HOLE] * len(arrays_of(tree)))


def entries_at_arrays(template: Any, companion: Any, spread: bool) -> list[Any] | None:
    """What `companion` holds where `template` holds an array, or None if their structures differ.

    `template` comes from `rebuild_tree`, so its dicts are plain and in the order of `arrays_of`.
    A None in `companion` covers a whole branch; with `spread`, so does any other leaf.
    """
    if not isinstance(companion, BRANCHES):
        whole = spread or companion is None or not isinstance(template, BRANCHES)
        return [companion] * len(arrays_of(template)) if whole else None
    if isinstance(template, dict):
        alike = isinstance(companion, dict) and template.keys() == dict.keys(companion)
    else:
        alike = isinstance(template, BRANCHES) and not isinstance(companion, dict)
    if not alike or len(template) != len(companion):
        return None
    found = []
    for key, child in children(template):
        part = entries_at_arrays(child, companion[key], spread)
        if part is None:
            return None
        found += part
    return found
