"""Backward passes give what the transforms give, and work inside and around them."""

import numpy as np
import pytest
from ops.checks import Failures
from ops.rows import Sample
from ops.table import ROWS

import lazulite.core as mx
from lazulite import _native, autograd
from lazulite.autograd import leaf, no_grad


def check_against_vjp(sample):
    arrays = sample.arrays(mx)
    free = sample.free

    def function(*primals):
        results = sample.run(mx, sample.with_free(arrays, primals))
        mx.eval(results)
        return [y for y in results if _native.is_traced(y) and mx.issubdtype(y.dtype, mx.inexact)]

    leaves = [leaf(arrays[i]) for i in free]
    outputs = function(*leaves)
    if not outputs:
        return False
    seeds = [mx.random.normal(y.shape).astype(y.dtype) for y in outputs]
    try:
        expected = mx.vjp(function, [arrays[i] for i in free], seeds)[1]
    except ValueError as refusal:
        with pytest.raises(ValueError, match=str(refusal)[1:10]):
            autograd.backward(outputs, seeds)
        return False
    for retain_graph in (True, False):
        autograd.zero_grad(leaves)
        autograd.backward(outputs, seeds, retain_graph)
        for found, wanted in zip(autograd.gradients(leaves), expected, strict=True):
            np.testing.assert_array_equal(found, wanted, strict=True)
    return True


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_every_op_gives_the_bits_of_vjp():
    compared = 0
    with Failures() as failures:
        for row in ROWS:
            cases = [case for case in row.valid_cases if 1 < case.size <= 500]
            for case in [case for case in cases if "float32" in row.dtypes_of(case)][:6]:
                sample = Sample(row, case, "float32")
                with failures.of(sample, "backward"):
                    compared += check_against_vjp(sample)
    assert compared > len(ROWS)


def body(x, w):
    return mx.tanh(x @ w) * x.sum()


def with_own_rule(x, w):
    function = mx.custom_function(lambda x, w: mx.array(np.array(body(x, w))))
    function.vjp(lambda primals, cotangent, _: mx.vjp(body, primals, [cotangent])[1])
    return function(x, w)


def with_no_grad_inside(x, w):
    with no_grad():
        constant = mx.sin(w)
    return body(x, w + constant - mx.sin(mx.stop_gradient(w)))


WRAPPED = {
    "compile": mx.compile(body),
    "compile, capturing": lambda x, w: mx.compile(lambda x: body(x, w))(x),
    "vmap": lambda x, w: mx.vmap(lambda row: mx.tanh(row @ w) * x.sum())(x),
    "checkpoint": mx.checkpoint(mx.checkpoint(body)),
    "checkpoint, capturing": lambda x, w: mx.checkpoint(lambda x: body(x, w))(x),
    "custom_function": with_own_rule,
    "jvp": lambda x, w: mx.jvp(lambda s: s * body(x, w), [mx.array(1.0)], [mx.array(1.0)])[1][0],
    "grad": lambda x, w: mx.grad(lambda s: (s * body(x, w)).sum())(mx.ones((2, 3))),
    "no_grad": with_no_grad_inside,
    "no_grad in compile": mx.compile(with_no_grad_inside),
    "no_grad in checkpoint": mx.checkpoint(with_no_grad_inside),
}


@pytest.mark.parametrize("name", WRAPPED)
@pytest.mark.parametrize("look", [lambda a: None, mx.eval])
def test_gradients_pass_through_transforms(name, look):
    primals = [mx.random.normal((2, 3)), mx.random.normal((3, 3))]
    expected = mx.grad(lambda x, w: body(x, w).sum(), (0, 1))(*primals)
    leaves = [leaf(a) for a in primals]
    with no_grad():
        assert not WRAPPED[name](*leaves).requires_grad
    loss = WRAPPED[name](*leaves).sum()
    look(loss)
    loss.backward()
    for found, wanted in zip(leaves, expected, strict=True):
        np.testing.assert_allclose(found.grad, wanted, rtol=1e-5, atol=1e-6)


def test_a_penalty_on_a_gradient_is_differentiated():
    w = leaf(3.0)

    def printed(x):
        y = w * x**3
        repr(y)
        return y

    mx.grad(printed)(leaf(2.0)).square().backward()
    assert w.grad.item() == 2 * 3 * 12**2


def test_no_grad_binds_the_transforms_around_it_and_not_those_inside():
    def function(x):
        with no_grad():
            slope = mx.grad(lambda y: y**3)(x)
        return slope * x

    assert [a.item() for a in mx.value_and_grad(function)(mx.array(2.0))] == [24, 12]


def test_a_compiled_function_follows_a_leaf_that_it_captures():
    w, one = leaf(2.0), mx.array(1.0)
    mx.eval(w)
    function = mx.compile(lambda x: x * w + 3.0)
    with no_grad():
        assert function(one).item() == 5
        w += 1
        mx.eval(w)
        assert function(one).item() == 6
    function(one).backward()
    assert w.grad.item() == 1


def test_a_compiled_call_in_no_grad_replays_its_plan():
    function, w = mx.compile(body), leaf(mx.eye(3))
    with no_grad():
        assert _native.producer(function(w, w)).op == "compiled"


def test_a_pass_runs_inside_compile_and_vmap():
    calls = []

    def slope(x):
        calls.append(x)
        x = leaf(x)
        (x**3).sum().backward()
        return x.grad

    x, compiled = mx.array([1.0, 2.0]), mx.compile(slope)
    assert [compiled(x).tolist(), compiled(-2 * x).tolist()] == [[3, 12], [12, 48]]
    assert len(calls) == 1
    assert mx.vmap(slope)(x).tolist() == [3, 12]


@pytest.mark.parametrize("transform", [mx.compile, mx.vmap])
def test_a_pass_inside_a_transform_cannot_reach_a_leaf_outside(transform):
    w = leaf(1.0)
    with pytest.raises(RuntimeError, match="from outside"):
        transform(lambda x: (w * x).sum().backward())(mx.ones(2))
    assert w.grad is None


def test_no_gradient_is_sought_through_integers():
    x = leaf([1.5, 2.5])
    doubled = mx.compile(lambda n: n * 2.0)(x.astype(mx.int32))
    (x * doubled + x.view(mx.int32) * 0).sum().backward()
    assert x.grad.tolist() == [2, 4]
