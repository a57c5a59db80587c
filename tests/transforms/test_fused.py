"""The fused ops against their composite definitions."""

import pytest
from transforms.checks import assert_close, check_rules, check_vmap, like, normal, rng

import lazulite.core as mx
from lazulite import _native as native
from lazulite.core.transforms.rules import composites

TOLERANCES = {mx.float64: 1e-10, mx.float32: 3e-5, mx.float16: 8e-3, mx.bfloat16: 6e-2}


def norm_cases(width):
    x, w, b = normal(2, 3, width), normal(width), normal(width)
    yield lambda x: native.rms_norm(x, None, 0.1), lambda x: rms(x, None), [x]
    yield lambda x, w: native.rms_norm(x, w, 0.1), rms, [x, w]
    yield lambda x, w, b: native.layer_norm(x, w, b, 0.1), layer, [x, w, b]
    yield lambda x, b: native.layer_norm(x, None, b, 0.1), lambda x, b: layer(x, None, b), [x, b]


def rms(x, weight):
    return composites.norm(x, weight, None, 0.1, centered=False)


def layer(x, weight, bias):
    return composites.norm(x, weight, bias, 0.1, centered=True)


def both(op, call, primals):
    fused, composite = getattr(native, op), getattr(composites, op)
    return lambda *xs: call(fused, *xs), lambda *xs: call(composite, *xs), primals


def rope_cases(width):
    dims = width // 4 * 2
    for traditional, positions in ((False, mx.array(3)), (True, mx.array([1, 4]))):
        yield both(
            "rope",
            lambda f, x, rates, p=positions, t=traditional: f(x, p, rates, dims, t, 0.5),
            [normal(2, 2, 3, width), normal(dims // 2)],
        )


def attention_cases(width):
    keys = width + 1
    qkv = [normal(2, 4, 3, width), normal(2, 2, keys, width), normal(2, 2, keys, width - 1)]
    visible = mx.array(rng.random((2, 1, 3, keys)) < 0.7)
    visible[0, 0, 1] = False
    for mask, length, causal, window, softcap in (
        (None, None, False, 0, 0),
        (None, None, True, 2, 0),
        (visible, None, False, 0, 0),
        (visible, None, True, 0, 0.6),
        (None, mx.array([2, 4]), True, 0, 0),
        (None, mx.array(4), False, 2, 0),
    ):
        options = (mask, None, length, 0.3, causal, window, softcap)
        yield both("attention", lambda f, *xs, options=options: f(*xs, *options), qkv)
    extras = [normal(3, keys), normal(4)]
    yield both("attention", lambda f, *xs: f(*xs, None, 0.3, True, 0, 0), qkv + extras)


def cross_entropy_cases(width):
    targets = mx.array(rng.integers(0, width, (2, 3)), mx.int32)
    yield both("cross_entropy", lambda f, x: f(x, targets), [normal(2, 3, width)])


FAMILIES = [norm_cases, rope_cases, attention_cases, cross_entropy_cases]


@pytest.mark.parametrize("cases", FAMILIES)
def test_values_and_gradients_match_the_composite(cases, instruction_set):
    for width in (5, 37):
        for fused, composite, primals in cases(width):
            for dtype, tolerance in TOLERANCES.items():
                narrow = [a.astype(dtype) for a in primals]
                seed = like(fused(*narrow))
                values, gradients = mx.vjp(fused, narrow, [seed])
                exact = mx.vjp(composite, [a.astype(mx.float64) for a in narrow], [seed])
                assert all(gradient.dtype is dtype for gradient in gradients)
                for actual, expected in zip(values + gradients, exact[0] + exact[1], strict=True):
                    size = max(1, mx.abs(expected).max().item())
                    assert_close(actual.astype(mx.float64) / size, expected / size, tolerance)


@pytest.mark.parametrize("cases", FAMILIES)
def test_other_transforms_and_second_derivatives(cases):
    for fused, _, primals in cases(4):
        check_rules(fused, *primals)
        gradient = mx.grad(lambda *xs, f=fused: mx.sin(f(*xs)).sum(), range(len(primals)))
        check_vmap(gradient, [primals, [like(a) for a in primals]])


def test_gradients_use_the_backward_kernels():
    for cases, op in zip(
        FAMILIES,
        ("norm_backward", "rope", "attention_backward", "cross_entropy_backward"),
        strict=True,
    ):
        fused, _, (first, *rest) = next(cases(4))
        gradients = mx.vjp(
            lambda x, f=fused, r=rest: f(x, *r), [first], [like(fused(first, *rest))]
        )
        assert {node.op for node in native.tape(gradients[1])} - {"identity"} == {op}


def test_integer_inputs_vectorise():
    x, rates = normal(2, 2, 3, 4), normal(2)
    for offsets in ([1, 5], [[1, 2], [7, 3]]):
        check_vmap(
            lambda x, p: native.rope(x, p, rates, 4, False, 1.0),
            [[like(x), mx.array(offset)] for offset in offsets],
        )
    check_vmap(
        lambda x, n: native.attention(x, x, x, None, None, n, 1.0, True, 0),
        [[like(x), mx.array(length)] for length in (3, 2)],
    )
    check_vmap(native.cross_entropy, [[normal(2, 4), mx.array(t)] for t in ([0, 3], [2, 2])])
