import os
import random
from collections import OrderedDict, namedtuple

import pytest

import lazulite.core as mx
from lazulite import utils
from lazulite.core.transforms.functions import arrays_of
from lazulite.utils import (
    tree_flatten,
    tree_map,
    tree_map_with_path,
    tree_merge,
    tree_reduce,
    tree_unflatten,
)

Point = namedtuple("Point", "x y")


def random_tree(rng, depth=4):
    if depth == 0 or rng.random() < 0.2:
        return rng.randrange(100)
    children = [random_tree(rng, depth - 1) for _ in range(rng.randint(1, 3))]
    return children if rng.random() < 0.5 else dict(zip("cab", children, strict=False))


def test_map_keeps_the_containers():
    mapped = tree_map(lambda x: -x, {"a": [1, (2, 3)], "p": Point(4, 5), "empty": {}})
    assert mapped == {"a": [-1, (-2, -3)], "p": Point(-4, -5), "empty": {}}
    assert type(mapped["p"]) is Point


def test_map_keeps_subclasses_of_sequences_and_the_order_of_a_dict():
    class Pair(tuple):
        def __new__(cls, first, second):
            return super().__new__(cls, (first, second))

    class Row(list):
        pass

    for branch in (Pair(1, 2), Row([1, 2]), os.terminal_size((1, 2))):
        mapped = tree_map(lambda x: -x, branch)
        assert (type(mapped), list(mapped)) == (type(branch), [-1, -2])
    moved = OrderedDict(a=1, b=2)
    moved.move_to_end("a")
    assert list(tree_map(lambda x: -x, moved).items()) == [("b", -2), ("a", -1)]


def test_vmap_matches_axes_by_key_whatever_the_order_of_a_dict():
    moved = OrderedDict(a=mx.ones((2, 3)), b=mx.ones((4, 2)))
    moved.move_to_end("a")
    outer = mx.vmap(lambda d: d["a"][:, None] * d["b"], in_axes={"a": 0, "b": 1})
    assert outer(moved).shape == (2, 3, 4)


def test_every_walk_meets_the_leaves_in_one_order():
    rng = random.Random(1)
    for _ in range(50):
        tree = tree_map(mx.array, (random_tree(rng), Point(random_tree(rng), [])))
        mapped, with_paths = [], {}
        tree_map(mapped.append, tree)
        tree_map_with_path(with_paths.__setitem__, tree)
        flat = dict(tree_flatten(tree))
        assert list(with_paths) == list(flat)
        for found in (mapped, with_paths.values(), utils.leaves(tree), arrays_of(tree)):
            assert list(map(id, found)) == list(map(id, flat.values()))


def test_map_takes_from_trees_that_hold_more():
    assert tree_map(lambda x, y: (x, y), {"a": [1]}, {"a": [[2], 3], "b": 4}) == {"a": [(1, [2])]}
    with pytest.raises(KeyError):
        tree_map(max, {"a": 1}, {})


def test_is_leaf_stops_every_walk():
    tree = {"a": [1, 2], "b": {"c": [3]}}

    def is_list(node):
        return isinstance(node, list)

    assert tree_map(len, tree, is_leaf=is_list) == {"a": 2, "b": {"c": 1}}
    assert tree_map_with_path(lambda p, _: p, tree, is_leaf=is_list) == {
        "a": "a",
        "b": {"c": "b.c"},
    }
    assert tree_flatten(tree, is_leaf=is_list) == [("a", [1, 2]), ("b.c", [3])]
    assert tree_reduce(list.__add__, tree, is_leaf=is_list) == [1, 2, 3]


def test_paths():
    mapped = tree_map_with_path(lambda *args: args, [Point(1, 2)], [[3, 4]], path="top")
    assert mapped == [Point(("top.0.0", 1, 3), ("top.0.1", 2, 4))]
    assert tree_flatten({"a": [5]}, prefix=".top") == [("top.a.0", 5)]
    assert tree_flatten(5) == [("", 5)]


def test_flatten_into_a_destination():
    assert tree_flatten({"a": {"b": 1}}, destination={"z": 0}) == {"z": 0, "a.b": 1}
    assert tree_flatten([1], destination=[("z", 0)]) == [("z", 0), ("0", 1)]
    with pytest.raises(ValueError, match="list, a dict or None, not str"):
        tree_flatten([1], destination="")


@pytest.mark.parametrize(
    ("leaves", "tree"),
    [
        ({}, []),
        ({"2.a": 3, "0": 1}, [1, {}, {"a": 3}]),
        ({"0": 3, "a": 1}, {"0": 3, "a": 1}),
        ({"01": 1, "1": 2}, {"01": 1, "1": 2}),
        ({"-1": 1}, {"-1": 1}),
        ({"a.999999999999": 1}, {"a": {"999999999999": 1}}),
    ],
)
def test_unflatten_makes_lists_of_indices_only(leaves, tree):
    assert tree_unflatten(leaves) == tree


def test_reduce():
    assert tree_reduce(lambda total, x: total * 10 + x, {"a": [1, 2], "b": 3}) == 123
    assert tree_reduce(lambda total, x: total * 10 + x, [1, 2], 9) == 912
    assert tree_reduce(max, {"a": []}) is None


def test_merge():
    merged = tree_merge({"a": [1, {}], "b": 2, "c": {}}, {"a": [{}, 3, 4], "c": {}, "d": 5})
    assert merged == {"a": [1, 3, 4], "b": 2, "c": {}, "d": 5}
    assert tree_merge({"a": 7}, {"a": 2}, lambda a, b: a - b) == {"a": 5}
    with pytest.raises(ValueError, match="merge_fn"):
        tree_merge({"a": 0}, {"a": 2})


def test_random_trees_survive_being_taken_apart():
    rng = random.Random(0)
    for _ in range(200):
        tree = random_tree(rng)
        leaves = tree_flatten(tree)
        assert tree_unflatten(leaves) == tree
        assert tree_reduce(int.__add__, tree) == sum(leaf for _, leaf in leaves)
        rng.shuffle(leaves)
        assert tree_merge(tree_unflatten(leaves[::2]), tree_unflatten(leaves[1::2])) == tree


def test_random_trees_give_what_mlx_gives(reference):
    theirs = reference("mlx.utils")
    rng = random.Random(1)
    for _ in range(100):
        tree = [random_tree(rng)]
        ours, expected = (
            (
                u.tree_flatten(tree, ".top"),
                u.tree_unflatten(u.tree_flatten(tree)[::2]),
                u.tree_map_with_path(lambda *args: args, tree, tree),
                u.tree_merge(tree, tree, int.__mul__),
            )
            for u in (utils, theirs)
        )
        assert ours == expected
