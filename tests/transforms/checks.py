"""Checks of a function's rules against finite differences, and against a loop."""

import itertools

import numpy as np

import lazulite.core as mx

rng = np.random.default_rng(0)


def normal(*shape, dtype=mx.float64):
    values = rng.normal(size=shape)
    if dtype is mx.complex64:
        values = values + 1j * rng.normal(size=shape)
    return mx.array(np.asarray(values), dtype)


def like(a):
    return normal(*a.shape, dtype=a.dtype)


def numpy(a):
    return np.array(a.astype(mx.float32) if a.dtype is mx.bfloat16 else a)


def assert_close(actual, expected, tolerance=1e-6):
    actual = numpy(actual)
    expected = numpy(expected) if isinstance(expected, mx.array) else np.asarray(expected)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=False)


def listed(result):
    return [result] if isinstance(result, mx.array) else list(result)


def inner(left, right):
    return sum(np.vdot(numpy(a), numpy(b)).real for a, b in zip(left, right, strict=True))


def check_derivatives(function, primals, order=2, step=1e-6, tolerance=2e-6):
    """The jvp matches a central difference and the vjp is its adjoint; so do theirs, in turn."""
    tangents = [like(a) for a in primals]
    outputs, pushed = mx.jvp(function, primals, tangents)
    ahead, behind = (
        listed(function(*[a + h * t for a, t in zip(primals, tangents, strict=True)]))
        for h in (step, -step)
    )
    for output, tangent, a, b in zip(outputs, pushed, ahead, behind, strict=True):
        assert tangent.dtype is output.dtype
        assert_close(tangent, (numpy(a) - numpy(b)) / (2 * step), tolerance)

    cotangents = [like(a) for a in outputs]
    pulled = mx.vjp(function, primals, cotangents)[1]
    assert [(a.shape, a.dtype) for a in pulled] == [(a.shape, a.dtype) for a in primals]
    np.testing.assert_allclose(
        inner(pulled, tangents), inner(cotangents, pushed), rtol=tolerance, atol=tolerance
    )

    if order > 1:
        count = len(primals)
        for transform, seeds in ((mx.jvp, tangents), (mx.vjp, cotangents)):

            def derivative(*values, transform=transform):
                return transform(function, values[:count], values[count:])[1]

            check_derivatives(derivative, [*primals, *seeds], order - 1, step, tolerance)


def check_each_input(function, primals):
    """Differentiating one input alone gives what differentiating all of them gives."""
    cotangents = [like(a) for a in listed(function(*primals))]
    pulled = mx.vjp(function, primals, cotangents)[1]
    for i, primal in enumerate(primals):

        def partial(a, i=i):
            return function(*primals[:i], a, *primals[i + 1 :])

        assert_close(mx.vjp(partial, [primal], cotangents)[1][0], pulled[i])
        check_derivatives(partial, [primal], order=1)


def check_vmap(function, examples, tolerance=1e-9):
    """`examples` holds a list of inputs for each member of the batch."""
    columns = list(zip(*examples, strict=True))
    for axes in itertools.product((-1, None), repeat=len(columns)):
        if -1 not in axes:
            continue
        pairs = list(zip(columns, axes, strict=True))
        batch = [column[0] if axis is None else mx.stack(column, axis) for column, axis in pairs]
        actual = listed(mx.vmap(function, in_axes=axes)(*batch))
        for i in range(len(examples)):
            expected = function(*[column[0 if axis is None else i] for column, axis in pairs])
            for a, b in zip(actual, listed(expected), strict=True):
                assert a.dtype is b.dtype
                assert_close(a[i], b, tolerance)


def check_rules(function, *primals, order=2):
    check_derivatives(function, primals, order)
    if len(primals) > 1:
        check_each_input(function, primals)
    nearby = [[a * scale for a in primals] for scale in (1, 0.97, 1.02)]
    check_vmap(function, nearby)
