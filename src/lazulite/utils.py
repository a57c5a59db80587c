"""Trees: values nested in dicts, lists and tuples, such as a model's parameters.

A leaf's path joins its keys and indices with dots, as in `layers.0.weight`.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, overload

__all__ = [
    "tree_flatten",
    "tree_map",
    "tree_map_with_path",
    "tree_merge",
    "tree_reduce",
    "tree_unflatten",
]

_IsLeaf = Callable[[Any], bool]

BRANCHES = (dict, list, tuple)
_NO_PATH = object()

# Paths come from files, so a single large number in one must not make a huge list.
_MAX_LIST_GAPS = 65_536


def children(branch: Any) -> Iterable[tuple[Any, Any]]:
    """The keys or indices of a dict, list or tuple, each with its entry."""
    return branch.items() if isinstance(branch, dict) else enumerate(branch)


def sequence_like(model: list[Any] | tuple[Any, ...], entries: list[Any]) -> Any:
    """A list or tuple of `model`'s own type that holds `entries`."""
    if isinstance(model, tuple):
        try:  # Past its constructor, which may take anything, as those of named tuples do.
            return tuple.__new__(type(model), entries)
        except TypeError:  # Subclasses that are written in C forbid that.
            pass
    return type(model)(entries)


def subtrees(tree: Any) -> list[Any]:
    """`tree` and every branch and leaf in it, each before its own children."""
    found = [tree]
    if isinstance(tree, BRANCHES):
        for _, child in children(tree):
            found += subtrees(child)
    return found


def leaves(tree: Any) -> list[Any]:
    """The leaves of `tree`, in the order of `tree_flatten`."""
    return [part for part in subtrees(tree) if not isinstance(part, BRANCHES)]


def tree_map(fn: Callable[..., Any], tree: Any, *rest: Any, is_leaf: _IsLeaf | None = None) -> Any:
    """A tree shaped like `tree`, with `fn(leaf, *others)` for each leaf.

    `others` are found at the same place in the trees of `rest`, which may hold more than `tree`.
    A subtree for which `is_leaf` is true goes to `fn` whole.
    """
    return _map(fn, tree, rest, is_leaf, _NO_PATH)


def _map(
    fn: Callable[..., Any], tree: Any, rest: Sequence[Any], is_leaf: _IsLeaf | None, path: Any
) -> Any:
    if not isinstance(tree, BRANCHES) or (is_leaf is not None and is_leaf(tree)):
        return fn(tree, *rest) if path is _NO_PATH else fn(path, tree, *rest)
    mapped = {}
    for key, child in children(tree):
        others = []
        for other in rest:  # A comprehension would cost a call for each leaf.
            others.append(other[key])
        inner = path if path is _NO_PATH else f"{path}.{key}" if path else str(key)
        mapped[key] = _map(fn, child, others, is_leaf, inner)
    return mapped if isinstance(tree, dict) else sequence_like(tree, list(mapped.values()))


def tree_map_with_path(
    fn: Callable[..., Any],
    tree: Any,
    *rest: Any,
    is_leaf: _IsLeaf | None = None,
    path: Any = None,
) -> Any:
    """Like `tree_map`, but calls `fn(path, leaf, *others)`. Every path starts with `path`."""
    return _map(fn, tree, rest, is_leaf, path)


def _flatten(tree: Any, path: str, is_leaf: _IsLeaf | None) -> list[tuple[str, Any]]:
    if not isinstance(tree, BRANCHES) or (is_leaf is not None and is_leaf(tree)):
        return [(path[1:], tree)]
    pairs = []
    for key, child in children(tree):
        pairs += _flatten(child, f"{path}.{key}", is_leaf)
    return pairs


@overload
def tree_flatten(
    tree: Any,
    prefix: str = "",
    is_leaf: _IsLeaf | None = None,
    destination: list[tuple[str, Any]] | None = None,
) -> list[tuple[str, Any]]: ...
@overload
def tree_flatten(
    tree: Any, prefix: str = "", is_leaf: _IsLeaf | None = None, *, destination: dict[str, Any]
) -> dict[str, Any]: ...
def tree_flatten(
    tree: Any,
    prefix: str = "",
    is_leaf: _IsLeaf | None = None,
    destination: list[tuple[str, Any]] | dict[str, Any] | None = None,
) -> list[tuple[str, Any]] | dict[str, Any]:
    """The `(path, leaf)` pairs of `tree`, in a new list or added to `destination`.

    `prefix` starts each path, without its first character: pass ".model" to get "model.weight".
    """
    pairs = _flatten(tree, prefix, is_leaf)
    if destination is None:
        return pairs
    if isinstance(destination, list):
        destination.extend(pairs)
    elif isinstance(destination, dict):
        destination.update(pairs)
    else:
        raise ValueError(
            "[tree_flatten] The destination must be a list, a dict or None, "
            f"not {type(destination).__name__}."
        )
    return destination


def tree_unflatten(tree: Iterable[tuple[str, Any]] | Mapping[str, Any]) -> Any:
    """The tree that has these `(path, leaf)` pairs.

    Keys that are all indices make a list, with `{}` at each index that no path names.
    """
    by_path = dict(tree)
    if by_path.keys() == {""}:
        return by_path[""]

    branches: dict[str, dict[str, Any]] = {}
    for path, leaf in by_path.items():
        key, _, remainder = path.partition(".")
        branches.setdefault(key, {})[remainder] = leaf
    entries = {key: tree_unflatten(branch) for key, branch in branches.items()}

    if all(key.isdecimal() and str(int(key)) == key for key in entries):
        length = max(map(int, entries), default=-1) + 1
        if length - len(entries) <= _MAX_LIST_GAPS:
            return [entries.get(str(index), {}) for index in range(length)]
    return entries


def tree_reduce(
    fn: Callable[[Any, Any], Any],
    tree: Any,
    initializer: Any = None,
    is_leaf: _IsLeaf | None = None,
) -> Any:
    """Folds the leaves with `fn(total, leaf)`, starting from `initializer` or the first leaf."""
    values = (leaf for _, leaf in _flatten(tree, "", is_leaf))
    return functools.reduce(fn, values, next(values, None) if initializer is None else initializer)


def tree_merge(tree_a: Any, tree_b: Any, merge_fn: Callable[[Any, Any], Any] | None = None) -> Any:
    """One tree with the leaves of both, where `None` and empty containers count as absent.

    Where both have a leaf, the result has `merge_fn(a, b)`; without `merge_fn` that is an error.
    """
    for kept, other in ((tree_a, tree_b), (tree_b, tree_a)):
        is_empty = isinstance(other, BRANCHES) and not other
        if other is None or (is_empty and kept is not None):
            return kept

    if isinstance(tree_a, dict) and isinstance(tree_b, dict):
        return {k: tree_merge(tree_a.get(k), tree_b.get(k), merge_fn) for k in {**tree_a, **tree_b}}
    if isinstance(tree_a, (list, tuple)) and isinstance(tree_b, (list, tuple)):
        pairs = itertools.zip_longest(tree_a, tree_b)
        return sequence_like(tree_a, [tree_merge(a, b, merge_fn) for a, b in pairs])
    if merge_fn is None:
        raise ValueError(
            "[tree_merge] Both trees have a value at the same place. Pass merge_fn to combine them."
        )
    return merge_fn(tree_a, tree_b)
