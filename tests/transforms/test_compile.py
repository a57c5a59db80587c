import copy
import gc
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from transforms.checks import assert_close, normal

import lazulite.core as mx
from lazulite import _native as native
from lazulite import nn


def counted(function, **options):
    """The compiled function, whose `traces` says how often its Python code has run."""

    def counting(*args, **kwargs):
        compiled.traces += 1
        return function(*args, **kwargs)

    compiled = mx.compile(counting, **options)
    compiled.traces = 0
    return compiled


def steps(function, *args):
    compiled = mx.compile(function)
    assert_close(compiled(*args), function(*args), 0)
    (recording,) = compiled._recordings.values()
    return recording.plan.ops


def test_plans_fold_merge_and_fuse():
    x, w = normal(3, 3), normal(3, 3)
    assert steps(lambda x: x @ mx.exp(w @ w), x) == ["matmul"]
    assert steps(lambda x: mx.tanh(x * 2 + 1), x) == ["multiply+add+tanh"]
    assert steps(lambda x: (x @ w) + (x @ w), x) == ["matmul", "add"]
    assert steps(lambda x: (x @ w, mx.sin(x))[1], x) == ["sin"]


def test_a_call_is_one_lazy_node_unless_it_is_transformed():
    function, x = mx.compile(lambda x: mx.sin(x) @ x), normal(2, 2)
    assert [node.op for node in native.tape([function(x)])] == ["compiled"]
    inside = []
    mx.vjp(lambda x: inside.extend(native.tape([function(x)], [x])) or x, [x], [x])
    assert [node.op for node in inside] == ["sin", "matmul"]


def test_only_a_new_signature_is_traced():
    function = counted(lambda tree, scale=1: {"y": [tree["x"] * scale], "scale": scale})
    x = mx.array([1.0, 2.0])
    calls = [
        (x, 2),
        (x, 3),
        (x, 2.0),
        (x, np.int64(2)),
        (x, np.int64(3)),
        (x, True),
        (x, 0.0),
        (x, -0.0),
        (x[:1], 2),
        (x.astype(mx.int32), 2),
        (x, mx.array(2)),
    ]
    for offset in (0, 1):
        for a, scale in calls:
            result = function({"x": a + offset}, scale=scale)
            assert repr(result) == repr({"y": [(a + offset) * scale], "scale": scale})
            result["y"].clear()
        assert function.traces == len(calls)
    with mx.stream(mx.new_stream(mx.cpu)):
        function({"x": x}, scale=2)
    assert function.traces == len(calls) + 1


def test_odd_outputs_and_updates_in_place():
    constant = mx.array(7.0)

    @mx.compile
    def function(x, y):
        x += y
        return x, x, y, constant, None

    x = mx.array(1.0)
    for _ in range(2):
        result = function(x, x)
        assert result == (2, 2, 1, 7, None)
        for value in result[:4]:
            value += 1
        assert (result[:2], x, constant) == ((3, 3), 1, 7)
    assert mx.compile(lambda: None)() is None


def test_captured_arrays_are_constants_unless_they_are_inputs():
    state, x = {"w": [mx.array(2.0)], "name": "a"}, mx.array(10.0)
    frozen = counted(lambda x: x * state["w"][0])
    live = counted(lambda x: x * state["w"][0], inputs=state)
    assert (frozen(x), live(x)) == (20, 20)
    state["w"] = [w := mx.array(3.0)]
    assert (frozen(x), live(x)) == (20, 30)
    assert live.traces == 1
    assert state["w"][0] is w


def test_state_that_grows_on_the_first_call():
    weights, moments = [mx.array(1.0)], {}

    def update(x):
        moments["m"] = (moments.get("m", [0])[0] + x,)
        weights[0] -= moments["m"][0]
        return weights[0]

    step = counted(update, inputs=(weights, moments), outputs=[weights, moments])
    assert [step(mx.array(1.0)).item() for _ in range(4)] == [0, -2, -5, -9]
    assert (weights, moments, step.traces) == ([-9], {"m": (4,)}, 2)
    moments.clear()
    assert (step(mx.array(1.0)), moments) == (-10, {"m": (1,)})


def test_outputs_alone():
    log = {}
    function = counted(lambda x: log.update(last=x * 2), outputs=log)
    for value in (1, 2, 3):
        function(mx.array(value))
        assert log == {"last": 2 * value}
    assert function.traces == 1


def test_writes_to_inputs_alone_are_dropped():
    state = [mx.array(1.0)]
    function = mx.compile(lambda: state.append(state[0] + 1) or state[1], inputs=state)
    assert (function(), function(), state) == (2, 2, [1])


def test_random_state_advances_in_each_thread():
    state = [{}, mx.random.state]
    draw = counted(lambda: mx.random.uniform(), inputs=state, outputs=state)

    def sequence(function):
        mx.random.seed(5)
        return [function().item() for _ in range(3)] + [mx.random.uniform().item()]

    expected = sequence(mx.random.uniform)
    assert sequence(draw) == expected
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(sequence, [draw] * 4)) == [expected] * 4
    alone = mx.compile(mx.random.uniform, inputs=mx.random.state, outputs=mx.random.state)
    assert sequence(alone) == expected


def test_an_exception_leaves_the_state_as_it_was():
    w, total = mx.array(1.0), mx.array(5.0)
    inputs, outputs = {"w": [w]}, [total]

    def function(x, fail):
        inputs["w"][0] = inputs["new"] = x
        outputs[0] += x
        return x.item() if fail else x

    compiled = mx.compile(function, inputs, outputs)
    with pytest.raises(ValueError, match="compile"):
        compiled(w, True)
    assert (inputs, outputs) == ({"w": [1]}, [5])
    assert inputs["w"][0] is w
    compiled(w, False)
    assert outputs == [6]


def test_bad_calls():
    x = mx.array(1.0)
    with pytest.raises(ValueError, match="holds object"):
        mx.compile(lambda x, y: x)(x, object())
    with pytest.raises(ValueError, match="holds set"):
        mx.compile(lambda x, y: x)(x, {1})
    with pytest.raises(ValueError, match="list or dict"):
        mx.compile(mx.sin, inputs=(x,))
    with pytest.raises(ValueError, match="variable of its own"):
        mx.compile(lambda y: x + y, inputs=[x])(x)


def test_tracers_of_an_outer_transform_are_not_cached():
    held = []
    function = mx.compile(lambda x: x * held[-1])

    def outer(w):
        held.append(w)
        return function(mx.array(2.0))

    for value in (3.0, 4.0):
        assert mx.value_and_grad(outer)(mx.array(value)) == (2 * value, 2)
    assert mx.vmap(outer)(mx.array([1.0, 2.0])).tolist() == [2, 4]
    assert mx.compile(outer)(mx.array(5.0)) == 10


def test_gradients_reach_captured_state():
    state = [mx.array(1.0)]
    function = counted(lambda x: x * state[0], inputs=state)

    def loss(w):
        state[0] = w
        return function(mx.array(2.0))

    assert (function(mx.array(2.0)), mx.grad(loss)(mx.array(3.0)), function.traces) == (2, 2, 1)


def test_shapeless():
    def function(x, w):
        return mx.softmax(x @ w, axis=-1)[1:].reshape(-1) + x.mean()

    compiled, w = counted(function, shapeless=True), normal(3, 2)
    for shape, traces in (((2, 3), 1), ((5, 3), 1), ((1, 3), 1), ((2, 2, 3), 2)):
        x = normal(*shape)
        assert_close(compiled(x, w), function(x, w))
        assert compiled.traces == traces
    x = normal(7, 3)
    expected = mx.grad(lambda x: (function(x, w) ** 2).sum())(x)
    assert_close(mx.grad(lambda x: (compiled(x, w) ** 2).sum())(x), expected)


def test_shapeless_is_right_around_what_fixes_shapes():
    mean = mx.compile(mx.mean)
    mean(normal(2))
    for function in (mx.grad(mx.mean), mx.vmap(lambda x: x[None]), mean):
        compiled = counted(function, shapeless=True)
        for size in (2, 3, 2, 3):
            x = normal(size)
            assert_close(compiled(x), function(x))
        assert compiled.traces == 2


def test_disabling():
    function = counted(lambda x: x * x.item())
    mx.disable_compile()
    try:
        assert [function(mx.array(value)) for value in (2, 3)] == [4, 9]
    finally:
        mx.enable_compile()
    with pytest.raises(ValueError, match="compile"):
        function(mx.array(2))
    code = "import lazulite.core as mx; print(mx.compile(lambda x: x.item())(mx.array(4)))"
    environment = os.environ | {"LAZULITE_DISABLE_COMPILE": "1"}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment).strip() == b"4"


def test_plans_are_freed_with_their_function():
    gc.collect()
    before = mx.get_active_memory()

    def use():
        held = {"table": mx.array(np.ones(100_000, np.float32))}
        held["function"] = mx.compile(lambda x: x + held["table"])
        mx.eval(held["function"](mx.array(1.0)))
        assert mx.get_active_memory() >= before + 400_000

    use()
    gc.collect()
    assert mx.get_active_memory() < before + 1000


def test_it_is_held_like_a_function():
    class Layer:
        activation = mx.compile(mx.abs)

    assert Layer().activation(mx.array(-1)) == 1
    assert Layer.activation.__name__ == "abs"
    assert copy.deepcopy([Layer.activation])[0] is Layer.activation
    assert pickle.loads(pickle.dumps(mx.compile(abs)))(mx.array(-1)) == 1


@pytest.mark.parametrize("shapeless", [False, True])
def test_a_value_of_another_transform_may_be_both_captured_and_passed(shapeless):
    def function(x):
        doubled = 2 * x
        return mx.compile(lambda y: (x * y + doubled).sum(), shapeless=shapeless)(x)

    rows = normal(3, 2)
    assert_close(mx.vmap(function)(rows), (rows**2 + 2 * rows).sum(1))
    assert_close(mx.vmap(mx.grad(function))(rows), 2 * rows + 2)
    outer = mx.compile(function)
    for row in rows:
        assert_close(outer(row), (row**2 + 2 * row).sum())


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x.shape[1],
        lambda x: x / (x + 1).size,
        lambda x: x + x.nbytes,
        lambda x: x - len(x[0]),
        lambda x: x if np.shape(x)[1] == 2 else -x,
        mx.compile(lambda x: x * x.shape[1], shapeless=True),
        nn.Upsample(1.5, "linear"),
        nn.ALiBi(),
        nn.MaxPool2d(2),
        nn.GroupNorm(2, 4),
    ],
)
def test_a_shapeless_function_that_read_a_shape_is_recorded_for_each(function):
    compiled = counted(function, shapeless=True)
    for shape in [(1, 2, 2, 4), (2, 4, 6, 4)] * 2:
        x = normal(*shape)
        assert_close(compiled(x), function(x))
    assert compiled.traces == 2


def test_the_shapes_of_constants_and_the_rank_do_not_fix_a_recording():
    w = normal(3)
    compiled = counted(lambda x: x * w.size + x.ndim, shapeless=True)
    assert [compiled(mx.ones(size)).tolist() for size in (1, 2)] == [[4], [4, 4]]
    assert compiled.traces == 1


@pytest.mark.parametrize("export", [np.asarray, np.from_dlpack])
@pytest.mark.parametrize("shapeless", [False, True])
def test_writing_to_a_result_changes_no_other_result(export, shapeless):
    captured = mx.ones((2, 2))

    def function(x):
        table = mx.arange(4.0).reshape(2, 2)
        start = x[0].astype(mx.int32)
        row = mx.slice(table, start, [0], [1, 2])
        return table, table.T, row, mx.array(1.0), captured, x + table.sum(), x + 1, x + 1

    compiled = mx.compile(function, shapeless=shapeless)
    for size in (1, 1, 2, 2):
        x = mx.zeros(size)
        wanted = [a.tolist() for a in function(x)]
        for result, values in zip(compiled(x), wanted, strict=True):
            assert result.tolist() == values
            export(result)[...] = 9
            assert result.min() == 9
        assert [a.tolist() for a in compiled(x)] == wanted
