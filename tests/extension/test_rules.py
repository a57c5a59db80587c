"""`register_rules`, on a built-in primitive that is robbed of its own rules."""

import pytest

import lazulite.core as mx
from lazulite.core.transforms.registry import RULES
from lazulite.extension import broadcasting, register_rules, unbroadcast


@pytest.fixture(autouse=True)
def subtract_has_no_rules():
    former = RULES.pop("subtract")
    yield
    RULES["subtract"] = former


def inputs():
    return mx.ones((2, 3)), mx.ones(3)


TRANSFORMS = {
    "vjp": lambda: mx.grad(lambda x, y: (x - y).sum(), 1)(*inputs()),
    "jvp": lambda: mx.jvp(lambda y: inputs()[0] - y, [mx.ones(3)], [mx.arange(3.0)])[1][0],
    "vmap": lambda: mx.vmap(mx.subtract, (None, 0))(*inputs()),
}


def test_the_transforms_use_the_rules():
    def vjp(node, cotangents, needed):
        assert needed == [False, True]
        return [None, unbroadcast(-5 * cotangents[0], node.inputs[1])]

    def jvp(node, tangents):
        return node.with_inputs([7 * tangent for tangent in tangents])

    register_rules("subtract", vjp=vjp, jvp=jvp, vmap=broadcasting)
    assert TRANSFORMS["vjp"]().tolist() == [-10] * 3
    assert TRANSFORMS["jvp"]().tolist() == [[0, -7, -14]] * 2
    assert TRANSFORMS["vmap"]().shape == (3, 2, 3)


@pytest.mark.parametrize("kind", TRANSFORMS)
def test_a_missing_rule_is_named(kind):
    register_rules("subtract")
    with pytest.raises(ValueError, match=rf"\[subtract\] This primitive has no {kind} rule"):
        TRANSFORMS[kind]()


@pytest.mark.parametrize(
    ("kind", "results", "message"),
    [
        ("vjp", lambda: mx.ones(2), "must return a list of 2, not array"),
        ("vjp", lambda: [None], "must return a list of 2, not 1"),
        ("vjp", lambda: [None, mx.ones((2, 3))], r"Result 1 .* \(3,\), not .* \(2, 3\)"),
        ("jvp", lambda: [mx.ones((2, 3), mx.float16)], "float32 .* not .*float16"),
        ("jvp", lambda: [1.0], "not 1.0"),
        ("vmap", lambda: [mx.ones((2, 3))], r"\(3, 2, 3\), not .* \(2, 3\)"),
        ("vmap", lambda: [None], "not None"),
    ],
)
def test_a_wrong_result_is_refused(kind, results, message):
    register_rules("subtract", **{kind: lambda *_: results()})
    with pytest.raises(ValueError, match=message):
        TRANSFORMS[kind]()


def test_the_primitive_must_exist_and_lack_rules():
    with pytest.raises(ValueError, match="no primitive 'subtracts'"):
        register_rules("subtracts")
    with pytest.raises(ValueError, match="already has its rules"):
        register_rules("add")
