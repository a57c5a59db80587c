import collections
import itertools
import queue
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from transforms.checks import assert_close, like, normal

import lazulite.core as mx
import lazulite.core.transforms.rules  # noqa: F401 (It fills RULES.)
from lazulite import _native as native
from lazulite.core.transforms.registry import RULES

Pair = collections.namedtuple("Pair", "left right")


def scalars(*values):
    return [mx.array(float(value)) for value in values]


def test_arguments_are_chosen_by_position_and_by_name():
    def product(x, y, z):
        return x * y * z

    x, y, z = scalars(2, 3, 5)
    assert mx.grad(product)(x, y, z) == 15
    assert mx.grad(product, [1])(x, y, z) == 10
    assert mx.grad(product, argnums=(2, 0))(x, y, z) == (15, 6)
    assert mx.grad(product, argnames="z")(x, y, z=z) == (None, {"z": 6})
    assert mx.grad(product, 0, ["z", "y"])(x, y=y, z=z) == (15, {"z": 6, "y": 10})
    assert mx.grad(product, (0, 1))(x, x, 7) == (14, 14)
    assert mx.grad(product).__name__ == "product"


def test_gradients_have_the_structure_of_the_argument():
    a, b, c = scalars(2, 3, 5)
    tree = {"pair": Pair(a, [b]), "unused": (mx.ones((2,), mx.float16),), "empty": {}}
    gradient = mx.grad(lambda t, c: t["pair"].left * t["pair"].right[0] * c)(tree, c)
    assert gradient["pair"] == Pair(15, [10])
    assert type(gradient["pair"]) is Pair
    assert gradient["empty"] == {}
    assert gradient["unused"][0].dtype is mx.float16
    assert gradient["unused"][0].tolist() == [0, 0]


def test_extra_outputs_pass_through():
    (loss, extra), gradient = mx.value_and_grad(lambda x: (x * x, {"x": x + 1, "n": 7}))(
        *scalars(3)
    )
    assert (loss, extra, gradient) == (9, {"x": 4, "n": 7}, 6)


def test_only_the_chosen_use_of_an_array_counts():
    (x,) = scalars(3)
    tree = {"x": x}
    assert mx.grad(lambda y: y * x)(x) == 3
    assert mx.grad(lambda t, same: t["x"] * same["x"] * tree["x"])(tree, tree) == {"x": 9}


def test_updates_in_place():
    def function(x):
        x[1:] *= x[0]
        x += 1
        return x.sum()

    x = mx.array([2.0, 3.0, 4.0])
    assert mx.grad(function)(x).tolist() == [8, 2, 2]
    assert x.tolist() == [2, 3, 4]
    first, second = mx.grad(lambda a, b: a + b, (0, 1))(*scalars(1, 2))
    first += 1
    assert (first, second) == (2, 1)


def test_the_caller_sees_what_the_function_stores():
    def function(state):
        state["seen"][0] = state["w"] * 2
        state["new"] = 1
        return state["w"]

    w, old = scalars(3, 0)
    state = {"w": w, "seen": [old]}
    assert mx.grad(function)(state) == {"w": 1, "seen": [0]}
    assert state == {"w": 3, "seen": [6], "new": 1}
    assert state["w"] is w


def test_a_dict_subclass_keeps_its_methods():
    class Model(dict):
        def loss(self):
            return self["layers"][0] ** 2

    layers = scalars(3)
    model = Model(layers=layers)
    assert mx.grad(Model.loss)(model) == {"layers": [6]}
    assert model["layers"] is layers
    assert mx.grad(lambda pair: pair[0].loss() + pair[1].loss())([model, model])[0] == {
        "layers": [12]
    }
    with pytest.raises(ZeroDivisionError):
        mx.grad(lambda model: 1 / 0)(model)
    assert model["layers"] is layers


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "shape", lambda x: mx.grad(lambda x: x[None])(x)),
        (ValueError, "float", lambda x: mx.grad(lambda x: 1.0)(x)),
        (ValueError, "tuple", lambda x: mx.grad(lambda x: (x, x))(x)),
        (ValueError, "list", lambda x: mx.value_and_grad(lambda x: [x, x])(x)),
        (ValueError, "only arrays", lambda x: mx.grad(mx.sin)(1.0)),
        (ValueError, "no arrays", lambda x: mx.grad(lambda _: x)([])),
        (ValueError, "argument 1", lambda x: mx.grad(mx.sin, 1)(x)),
        (ValueError, "'y'", lambda x: mx.grad(mx.sin, argnames="y")(x)),
        (ValueError, "distinct", lambda x: mx.grad(mx.add, (0, 0))),
        (ValueError, "negative", lambda x: mx.grad(mx.add, -1)),
        (ValueError, "no argument", lambda x: mx.grad(mx.add, ())),
        (TypeError, "argnums", lambda x: mx.grad(mx.add, "x")),
        (TypeError, "function", lambda x: mx.grad(x)),
        (TypeError, "primals", lambda x: mx.vjp(mx.sin, x, [x])),
        (TypeError, "tangents", lambda x: mx.jvp(mx.sin, [x], [1.0])),
        (ValueError, "cotangent", lambda x: mx.vjp(mx.sin, [x], [])),
        (ValueError, "shape", lambda x: mx.vjp(mx.sin, [x], [x[None]])),
        (ValueError, "shape", lambda x: mx.jvp(mx.sin, [x], [x[None]])),
        (ValueError, "return an array", lambda x: mx.jvp(lambda x: {"x": x}, [x], [x])),
    ],
)
def test_bad_calls(error, message, call):
    with pytest.raises(error, match=message):
        call(mx.array(1.0))


def test_vjp_and_jvp_with_several_outputs():
    def function(x, y):
        return x * y, x, x, mx.array(1.0), x > y

    x, y = scalars(2, 3)
    outputs, cotangents = mx.vjp(function, [x, y], scalars(1, 10, 100, 7, 7))
    assert (outputs, cotangents) == ([6, 2, 2, 1, False], [113, 2])
    assert mx.jvp(function, (x, y), scalars(1, 10))[1] == [23, 1, 1, 0, False]


def test_stop_gradient():
    x, seed = scalars(3, 5)
    assert mx.grad(lambda x: x * mx.stop_gradient(x))(x) == 3
    assert mx.jvp(lambda x: x * mx.stop_gradient(x), [x], [seed])[1] == [15]
    for seeds in ([seed], [x, seed]):
        assert mx.vjp(lambda x: (mx.stop_gradient(x), 2 * x), [x], seeds)[1] == [10]


def test_integer_arguments_have_integer_gradients():
    gradient = mx.grad(lambda x: (x * x)[1:].sum())(mx.array([1, 2, 3], mx.int8))
    assert (gradient.dtype, gradient.tolist()) == (mx.int8, [0, 4, 6])


def test_only_needed_cotangents_are_built(monkeypatch):
    monkeypatch.delitem(RULES, "cos")
    x, w = normal(2, 3), normal(3, 3)
    gradient = mx.grad(lambda w: (mx.cos(x) @ w * (mx.cos(w[0]) > 0)).sum())(w)
    assert [node.op for node in native.tape([gradient])].count("matmul") == 1


def test_many_slices_of_one_array_share_one_cotangent():
    x = normal(200, 64)
    gradient = mx.grad(lambda x: sum((row * row).sum() for row in x))(x)
    before = mx.get_copied_bytes()
    assert_close(gradient, 2 * x)
    assert mx.get_copied_bytes() - before <= x.nbytes
    corners = mx.grad(lambda x: x[0, 0] + x[1, 1])(x)
    assert [node.op for node in native.tape([corners]) if node.outputs[0].shape == x.shape] == [
        *("broadcast", "copy", "slice_update", "slice_update")
    ]


def test_derivatives_to_any_order():
    function = mx.sin
    for expected in (np.cos(1), -np.sin(1), -np.cos(1), np.sin(1), np.cos(1)):
        function = mx.grad(function)
        assert_close(function(mx.array(1.0)), expected)


def test_nested_derivatives_are_not_confused():
    one = mx.array(1.0)
    assert mx.grad(lambda x: x * mx.grad(lambda y: x + y)(x))(one) == 1
    assert mx.jvp(lambda x: x * mx.jvp(lambda y: x * y, [x], [one])[1][0], [one], [one])[1] == [2]


def test_transforms_compose_in_every_order():
    """Each transform maps an elementwise function to one, and two of them differentiate it."""
    transforms = {
        "grad": lambda f: mx.grad(lambda x: f(x).sum()),
        "jvp": lambda f: lambda x: mx.jvp(f, [x], [mx.ones_like(x)])[1][0],
        "vmap": mx.vmap,
        "compile": mx.compile,
        "checkpoint": mx.checkpoint,
    }
    x = normal(2, 2, 3)
    values = np.array(x)
    derivatives = [
        (values + n) * np.exp(values) + 2**n * np.exp(2 * values) for n in range(len(transforms))
    ]
    orders = [*itertools.permutations(transforms), *itertools.product(transforms, repeat=3)]
    for order in orders:

        def function(x):
            return x * mx.exp(x) + mx.exp(x[None] * 2)[0]

        for name in order:
            function = transforms[name](function)
        for _ in range(2):
            assert_close(function(x), derivatives[order.count("grad") + order.count("jvp")])


def test_evaluation_inside_a_transform():
    def function(x):
        y = mx.sin(x)
        mx.eval(y)
        return y * x if (y * 2).item() > 0 else x

    x = mx.array(1.0)
    assert_close(mx.grad(function)(x), np.cos(1) + np.sin(1))
    assert_close(mx.jvp(function, [x], [x])[1][0], np.cos(1) + np.sin(1))
    assert_close(mx.grad(mx.grad(function))(x), 2 * np.cos(1) - np.sin(1))
    assert_close(mx.grad(mx.checkpoint(function))(x), np.cos(1) + np.sin(1))


def test_escaped_tracers_are_ordinary_arrays():
    escaped = []

    def function(x, fail):
        escaped.append(x * 2)
        mx.eval(escaped)
        if fail:
            raise KeyError("inside")
        return x

    x = mx.array(3.0)
    mx.grad(function)(x, False)
    with pytest.raises(KeyError, match="inside"):
        mx.grad(function)(x, True)
    for value in escaped:
        assert not native.is_traced(value)
        assert native.tape([value]) == []
        assert mx.grad(lambda x, value=value: x * value)(x) == 6


def test_threads_may_differentiate_one_tree_at_once():
    parameters = {"w": [mx.array(3.0)]}
    everyone = threading.Barrier(4, timeout=30)

    def loss(parameters, scale):
        everyone.wait()
        result = parameters["w"][0] ** 2 * scale
        mx.eval(result)
        everyone.wait()
        return result

    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda scale: mx.grad(loss)(parameters, scale)["w"][0].item(), range(4))
    assert list(found) == [0, 6, 12, 18]


def test_rules_run_on_the_stream_of_their_node():
    other, x = mx.new_stream(mx.cpu), normal(3)

    def function(x):
        return mx.sin(x, stream=other)

    for result in (
        mx.vjp(function, [x], [like(x)])[1],
        mx.jvp(function, [x], [like(x)])[1],
        [mx.vmap(function)(x)],
    ):
        assert all(node.stream == other for node in native.tape(result) if node.op != "identity")


def test_a_very_deep_graph():
    def chain(x, depth):
        for _ in range(depth):
            x = -x
        return x

    x = mx.array(2.0)
    assert mx.grad(chain)(x, 100_001) == -1
    assert mx.jvp(lambda x: chain(x, 20_001), [x], [x])[1] == [-2]
    assert mx.vmap(lambda x: chain(x, 20_001))(x[None]).tolist() == [-2]
    assert mx.compile(chain)(x, 20_001) == -2


def test_subclasses_of_tuple_are_kept_whatever_their_constructor():
    class Pair(tuple):
        def __new__(cls, first, second):
            return super().__new__(cls, (first, second))

    pair = Pair(mx.ones(2), mx.ones(2))
    assert type(mx.grad(lambda p: p[0].sum())(pair)) is Pair
    assert type(mx.compile(lambda p: p)(pair)) is Pair
    assert mx.compile(lambda x, version: x * version[0])(mx.array(1), sys.version_info) == 3


def test_another_threads_transform_may_end_while_this_one_uses_its_values():
    lent, is_used = queue.Queue(), threading.Event()

    def other(w):
        lent.put(w)
        is_used.wait(30)
        return w

    def loss(x):
        y = x * lent.get(timeout=30)
        is_used.set()
        thread.join()
        mx.eval(y)
        return y

    thread = threading.Thread(target=mx.grad(other), args=(mx.array(3.0),))
    thread.start()
    while lent.empty():
        time.sleep(0.001)
    assert mx.grad(loss)(mx.array(1.0)) == 3


def test_a_transform_may_run_another_on_a_worker_thread():
    def loss(w):
        with ThreadPoolExecutor(1) as pool:
            slope = pool.submit(mx.grad(lambda x: (w * x) ** 2), mx.array(1.0)).result()
        mx.eval(slope)
        return slope

    assert mx.grad(loss)(mx.array(3.0)) == 12
