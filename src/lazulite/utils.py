"""Trees: values nested in dicts, lists and tuples, such as a model's parameters.

A leaf's path joins its keys and indices with dots, as in `layers.0.weight`.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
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

# Paths come from files, so a single large number in one must not make a huge list.
_MAX_LIST_GAPS = 65_536


def _like(template: list[Any] | tuple[Any, ...], items: Iterable[Any]) -> Any:
    kind: Any = type(template)
    return kind(*items) if hasattr(kind, "_fields") else kind(items)


def tree_map(fn: Callable[..., Any], tree: Any, *rest: Any, is_leaf: _IsLeaf | None = None) -> Any:
    """A tree shaped like `tree`, with `fn(leaf, *others)` for each leaf.

    `others` are found at the same place in the trees of `rest`, which may hold more than `tree`.
    A subtree for which `is_leaf` is true goes to `fn` whole.
    """
    return _map(fn, tree, rest, is_leaf)


def _map(fn: Callable[..., Any], tree: Any, rest: Iterable[Any], is_leaf: _IsLeaf | None) -> Any:
    if not isinstance(tree, (dict, list, tuple)) or (is_leaf is not None and is_leaf(tree)):
        return fn(tree, *rest)
    if isinstance(tree, dict):
        return {k: _map(fn, v, [other[k] for other in rest], is_leaf) for k, v in tree.items()}
    items = [_map(fn, v, [other[i] for other in rest], is_leaf) for i, v in enumerate(tree)]
    return _like(tree, items)


def tree_map_with_path(
    fn: Callable[..., Any],
    tree: Any,
    *rest: Any,
    is_leaf: _IsLeaf | None = None,
    path: Any = None,
) -> Any:
    """Like `tree_map`, but calls `fn(path, leaf, *others)`. Every path starts with `path`."""
    if not isinstance(tree, (dict, list, tuple)) or (is_leaf is not None and is_leaf(tree)):
        return fn(path, tree, *rest)

    def child(key: Any) -> Any:
        others = [other[key] for other in rest]
        child_path = f"{path}.{key}" if path else str(key)
        return tree_map_with_path(fn, tree[key], *others, is_leaf=is_leaf, path=child_path)

    if isinstance(tree, dict):
        return {key: child(key) for key in tree}
    return _like(tree, map(child, range(len(tree))))


def _leaves(tree: Any, path: str, is_leaf: _IsLeaf | None) -> Iterator[tuple[str, Any]]:
    if not isinstance(tree, (dict, list, tuple)) or (is_leaf is not None and is_leaf(tree)):
        yield path[1:], tree
        return
    for key, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield from _leaves(child, f"{path}.{key}", is_leaf)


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
    leaves = _leaves(tree, prefix, is_leaf)
    if destination is None:
        return list(leaves)
    if isinstance(destination, list):
        destination.extend(leaves)
    elif isinstance(destination, dict):
        destination.update(leaves)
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
    leaves = dict(tree)
    if leaves.keys() == {""}:
        return leaves[""]

    branches: dict[str, dict[str, Any]] = {}
    for path, leaf in leaves.items():
        key, _, remainder = path.partition(".")
        branches.setdefault(key, {})[remainder] = leaf
    children = {key: tree_unflatten(branch) for key, branch in branches.items()}

    if all(key.isdecimal() and str(int(key)) == key for key in children):
        length = max(map(int, children), default=-1) + 1
        if length - len(children) <= _MAX_LIST_GAPS:
            return [children.get(str(index), {}) for index in range(length)]
    return children


def tree_reduce(
    fn: Callable[[Any, Any], Any],
    tree: Any,
    initializer: Any = None,
    is_leaf: _IsLeaf | None = None,
) -> Any:
    """Folds the leaves with `fn(total, leaf)`, starting from `initializer` or the first leaf."""
    leaves = (leaf for _, leaf in _leaves(tree, "", is_leaf))
    return functools.reduce(fn, leaves, next(leaves, None) if initializer is None else initializer)


def tree_merge(tree_a: Any, tree_b: Any, merge_fn: Callable[[Any, Any], Any] | None = None) -> Any:
    """One tree with the leaves of both, where `None` and empty containers count as absent.

    Where both have a leaf, the result has `merge_fn(a, b)`; without `merge_fn` that is an error.
    """
    for kept, other in ((tree_a, tree_b), (tree_b, tree_a)):
        is_empty = isinstance(other, (dict, list, tuple)) and not other
        if other is None or (is_empty and kept is not None):
            return kept

    if isinstance(tree_a, dict) and isinstance(tree_b, dict):
        return {k: tree_merge(tree_a.get(k), tree_b.get(k), merge_fn) for k in {**tree_a, **tree_b}}
    if isinstance(tree_a, (list, tuple)) and isinstance(tree_b, (list, tuple)):
        pairs = itertools.zip_longest(tree_a, tree_b)
        return _like(tree_a, [tree_merge(a, b, merge_fn) for a, b in pairs])
    if merge_fn is None:
        raise ValueError(
            "[tree_merge] Both trees have a value at the same place. Pass merge_fn to combine them."
        )
    return merge_fn(tree_a, tree_b)
