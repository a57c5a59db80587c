"""The rules of each primitive, in forms that the public ops do not all reach."""

import itertools

import numpy as np
import pytest
from transforms.checks import (
    assert_close,
    check_derivatives,
    check_rules,
    check_vmap,
    like,
    normal,
    rng,
)

import lazulite.core as mx
import lazulite.core.transforms.rules  # noqa: F401 (It fills RULES.)
from lazulite import _native as native
from lazulite.core.transforms.registry import RULES


def elementwise(*typings):
    return {name for name, (_, typing) in native.elementwise_table().items() if typing in typings}


STEPPED = {"floor", "ceil", "trunc", "rint", "floor_divide", "stop_gradient"}
SOURCES = {"arange", "placeholder"}
DISCRETE = {
    *elementwise("Predicate", "Logical", "Bits", "Integer"),
    *("pack_bits", "unpack_bits", "expand_blocks", "fit_grids", "round_columns", "all", "any"),
    *("argmax", "argmin", "argsort", "argpartition", "random_bits"),
}
WITHOUT_COMPLEX_DERIVATIVE = elementwise("Real", "Floating") | {"maximum", "minimum"}
UNARY, BINARY = (
    sorted(
        name
        for name, (arity, _) in native.elementwise_table().items()
        if arity == wanted and name not in STEPPED | DISCRETE
    )
    for wanted in (1, 2)
)


def between(low, high, *shape):
    return mx.array(rng.uniform(low, high, shape), mx.float64)


def indices(size, *shape):
    return mx.array(rng.integers(-size, size, shape), mx.int32)


def test_every_primitive_has_its_rules():
    # A plan unfolds into its own nodes under a transform, which test_compile.py checks.
    assert set(RULES) == {name for name, _ in native.primitives()} - {"compiled"}
    for op, rules in RULES.items():
        flat = op in STEPPED | SOURCES | DISCRETE
        assert (callable(rules.vjp), callable(rules.jvp)) == (not flat, not flat), op
        assert callable(rules.vmap), op


def test_a_primitive_without_rules_is_an_error(monkeypatch):
    monkeypatch.delitem(RULES, "sin")
    x = mx.array(1.0)
    for call in (mx.grad(mx.sin), lambda x: mx.jvp(mx.sin, [x], [x])):
        with pytest.raises(ValueError, match=r"\[sin\].*no rules"):
            call(x)
    with pytest.raises(ValueError, match="no rules"):
        mx.vmap(mx.sin)(x[None])

    guarded = mx.custom_function(mx.sin)
    guarded.jvp(lambda x, t: t * mx.cos(x))
    guarded.vmap(lambda x, axis: (mx.sin(x), axis))
    assert_close(mx.jvp(guarded, [x], [x])[1][0], np.cos(1))
    assert_close(mx.vmap(guarded)(x[None]), np.sin([1]))


def test_unary_ops():
    for op in UNARY:
        x = between(1.2, 2, 4) if op == "arccosh" else between(0.2, 0.8, 4)
        check_rules(native.elementwise_ops[op], x)


def test_binary_ops_broadcast():
    for op in BINARY:
        check_rules(native.elementwise_ops[op], between(0.5, 2, 2, 1, 3), between(0.5, 2, 4, 1))
    check_rules(lambda a, b: mx.where(mx.array([True, False, True]), a, b), normal(2, 1), normal())
    for exponent in (0, 1, 2, 3, 4, -1, 0.5):
        check_rules(lambda x, exponent=exponent: x**exponent, between(0.5, 2, 3))


def test_complex_derivatives():
    z = mx.array([0.4 + 0.3j, -0.5 + 0.6j, -0.3 - 0.7j])
    w = mx.array([[0.9 - 0.2j], [0.6 + 0.5j]])
    m = normal(3, 3, dtype=mx.complex64) / 4 + mx.eye(3)
    cases = [
        (native.elementwise_ops[op], *operands)
        for ops, operands in ((UNARY, [z]), (BINARY, [z, w]))
        for op in ops
        if op not in WITHOUT_COMPLEX_DERIVATIVE
    ]
    cases += [
        (mx.prod, z),
        (mx.cumprod, z),
        (mx.logcumsumexp, z),
        (mx.matmul, m, z),
        (lambda x: x * 1j + x, z.real),
        (lambda z: z.view(mx.float32) ** 2, z),
        (lambda a, u: a.at[mx.array([0, 0])].multiply(u), z, w[:, 0]),
        (lambda a: native.lu_factor(a)[0], m),
        (lambda a, b: native.solve_triangular(a, b, True, False), m, m),
    ]
    for function, *primals in cases:
        check_derivatives(function, primals, order=1, step=2e-3, tolerance=2e-3)


@pytest.mark.parametrize(
    "function",
    [
        native.identity,
        native.contiguous,
        native.copy,
        lambda x: native.reshape(x, (-1, 3)),
        lambda x: native.flatten(x, 1, 3),
        lambda x: native.unflatten(x, 3, (2, -1)),
        lambda x: native.expand_dims(x, (0, 3)),
        lambda x: native.squeeze(x, [1]),
        lambda x: native.transpose(x, (2, 0, 3, 1)),
        lambda x: native.broadcast(x, (2, 2, 5, 3, 4)),
        lambda x: native.as_strided(x.T, (3, 4), (2, -1), 7),
        lambda x: native.concatenate([x, mx.ones_like(x), x[:, :, :1]], -2),
        lambda x: x[::-1, 0, 1:, ::3],
        lambda x: x[0] * x[1] + x[:1, :, ::-1] + x.sum() + x[mx.array([1, 1])],
        lambda x: x[:, :, 3:],
    ],
)
def test_views(function):
    check_rules(function, normal(2, 1, 3, 4))


def test_bytes_have_no_derivative():
    x = mx.array([1.0, 2.0])
    with pytest.raises(ValueError, match="no derivative"):
        mx.grad(lambda x: x.view(mx.int32).view(mx.float32).sum())(x)
    exponents = mx.grad(lambda x: (x * (x.view(mx.int32) >> 23)).sum())(x)
    assert exponents.tolist() == [127, 128]
    assert mx.jvp(lambda x: x * (x.view(mx.int32) >> 23), [x], [x])[1][0].tolist() == [127, 256]
    check_vmap(lambda x: x.view(mx.int16), [[x], [x * 3]])


def test_slice_updates():
    for shape in [(2, 2), (2, 1), (2,), ()]:
        check_rules(
            lambda a, u: native.slice_update(a, u, (1, 3), (3, 0), (1, -2)),
            normal(3, 4),
            normal(*shape),
        )


def test_dynamic_slices():
    def read(a, starts):
        return native.dynamic_slice(a, starts, (2, 0), (2, 2, 3))

    def write(a, update, starts):
        return native.dynamic_slice_update(a, update, starts, (2, 0))

    a, update = normal(4, 3, 5), normal(2, 2, 3)
    starts = [mx.array(pair) for pair in ([1, 2], [0, 0], [2, 1])]
    check_rules(lambda a: read(a, starts[0]) * read(a, starts[2]), a)
    check_rules(lambda a, u: write(a, u, starts[0]), a, update)
    check_vmap(read, [[like(a), s] for s in starts])
    check_vmap(write, [[like(a), like(update), s] for s in starts])
    for outside in ([3, 0], [-1, 0]):
        with pytest.raises(IndexError):
            mx.eval(mx.vmap(read, in_axes=(None, 0))(a, mx.array([outside])))


@pytest.mark.parametrize("position", [0, 1, 2])
def test_gathers_and_scatters(position):
    a = normal(3, 2, 4, 2)
    picks = [[indices(4, 2, 1), indices(3, 5)] for _ in range(3)]

    def gather(a, *picked):
        return native.gather(a, picked, (2, 0), position)

    shape = gather(a, *picks[0]).shape
    check_rules(lambda a: gather(a, *picks[0]), a)
    check_vmap(gather, [[like(a), *picked] for picked in picks])
    for op in ("scatter", "scatter_add", "scatter_prod", "scatter_max", "scatter_min"):

        def scatter(a, updates, *picked, op=op):
            return native.scatter(op, a, updates, picked, (2, 0), position)

        check_rules(lambda a, u: scatter(a, u, *picks[0]), a, normal(*shape))
        check_vmap(scatter, [[like(a), normal(*shape[1:]), *picked] for picked in picks])
        check_derivatives(lambda a, u: scatter(a, u, *picks[0]), [a, normal(shape[-1])])


def test_reductions():
    x = normal(2, 3, 4)
    for op, axes, keepdims in itertools.product(
        ("sum", "prod", "max", "min"), (None, [1], [0, 2], []), (False, True)
    ):
        check_rules(lambda x, given=(op, axes, keepdims): native.reduce(given[0], x, *given[1:]), x)
    check_rules(native.softmax, x)
    check_rules(native.logsumexp, x)


@pytest.mark.parametrize("op", ["cumsum", "cumprod", "cummax", "cummin", "logcumsumexp"])
def test_scans(op):
    for reverse, inclusive, shape in itertools.product((0, 1), (0, 1), ((5, 2), (1, 2))):

        def scan(x, options=(bool(reverse), bool(inclusive))):
            y = native.scan(op, x, 0, *options)
            return mx.where(mx.abs(y) < 1e30, y, 0)

        check_rules(scan, normal(*shape))


def test_products_are_right_at_zeros():
    rows = [[2, 0, 3, 5, 1.5], [0, 2, 0, 3, 1.5], [0, 0, 4, 0, 2]]
    x = mx.array(rows, mx.float64)
    check_derivatives(lambda x: mx.prod(x, axis=1), [x], order=3)
    check_derivatives(lambda x: mx.cumprod(x, axis=1), [x], order=3)
    owners = mx.broadcast_to(mx.arange(3)[:, None], x.shape)
    check_derivatives(lambda a, x: a.at[owners].multiply(x), [x[:, 0] + x[:, 1], x])


def test_sorts():
    check_rules(lambda x: native.sort("sort", x, 0), normal(5, 2))
    check_rules(lambda x: native.partition("partition", x, 2, 0), normal(5, 2))


def test_discrete_ops_vectorise():
    batch = [[normal(3, 4)] for _ in range(2)]
    for function in (
        lambda x: native.sort("argsort", x, 0),
        lambda x: native.partition("argpartition", x, 1, -1),
        lambda x: native.arg_reduce("argmax", x, 0, False),
        lambda x: native.arg_reduce("argmin", x, 1, True),
        lambda x: native.reduce("any", x > 1, [0], False),
        lambda x: native.reduce("all", x > -1, None, True),
    ):
        check_vmap(function, batch)
    check_vmap(lambda key: native.random_bits(key, (3, 2), 2), [[mx.random.key(i)] for i in (1, 2)])


@pytest.mark.parametrize(
    "shapes",
    [
        ((3, 4), (4, 2)),
        ((4,), (4,)),
        ((2, 3, 4), (4,)),
        ((2, 5, 3, 4), (4, 2)),
        ((3, 4), (2, 4, 5)),
        ((2, 1, 3, 4), (5, 4, 2)),
        ((2, 3, 2, 4), (2, 1, 4, 2)),
        ((1, 3, 4), (1, 1, 4, 2)),
        ((0, 3, 4), (4, 2)),
    ],
)
def test_matmul(shapes):
    a, b = (normal(*shape) for shape in shapes)
    check_rules(mx.matmul, a, b)
    if b.ndim > 1:
        check_rules(lambda a, w: a @ w.swapaxes(-1, -2), a, b.swapaxes(-1, -2))


def test_a_weights_gradient_is_one_product_in_its_own_layout():
    x = normal(4, 5, 6)
    for layer, w in ((lambda w: x @ w.T, normal(3, 6)), (lambda w: x @ w, normal(6, 3))):
        (gradient,) = mx.vjp(layer, [w], [normal(4, 5, 3)])[1]
        ops = [node.op for node in native.tape([gradient])]
        assert ops.count("matmul") == 1
        assert "sum" not in ops
        assert np.asarray(gradient).flags.c_contiguous


def test_convolutions():
    for _ in range(25):
        rank, groups = int(rng.integers(1, 4)), int(rng.integers(1, 3))
        stride, kernel_dilation, input_dilation = rng.integers(1, 4, (3, rank)).tolist()
        low, high = rng.integers(-1, 4, (2, rank)).tolist()
        options = (stride, low, high, kernel_dilation, input_dilation, groups, rng.random() < 0.5)
        kernel = rng.integers(1, 3, rank)
        x = normal(2, *((kernel - 1) * kernel_dilation + 3).tolist(), 2 * groups)
        w = normal(3 * groups, *kernel.tolist(), 2)
        check_rules(
            lambda x, w, o=options: native.convolution(x, w, *o), x, w, order=3 - min(rank, 2)
        )


def test_lu_and_triangular_solves():
    for shape in [(3, 3), (2, 4, 2), (2, 2, 4)]:
        check_rules(lambda a: native.lu_factor(a)[0], normal(*shape))
    for options in itertools.product((False, True), repeat=2):
        a = normal(2, 3, 3) + 4 * mx.eye(3)
        check_rules(lambda a, b, o=options: native.solve_triangular(a, b, *o), a, normal(2, 3, 2))


def test_host_routines_bring_their_own_rules():
    check_rules(mx.linalg.inv, normal(3, 3) + 4 * mx.eye(3))


def test_half_precision_keeps_its_dtype():
    def function(x):
        y = mx.softmax(x) + mx.cumprod(x) + mx.logcumsumexp(x) + mx.cummax(x) + x**2 / 3
        return y * x.max() + x.prod()

    x = between(0.5, 1.5, 6)
    for dtype, tolerance in ((mx.float16, 1e-2), (mx.bfloat16, 8e-2)):
        half = x.astype(dtype)
        for transform in (mx.jvp, mx.vjp):
            (actual,) = transform(function, [half], [half])[1]
            assert actual.dtype is dtype
            wide = half.astype(mx.float64)
            assert_close(actual, transform(function, [wide], [wide])[1][0], tolerance)


INF, NAN = float("inf"), float("nan")


@pytest.mark.parametrize(
    ("function", "at", "expected"),
    [
        (lambda v: v[mx.argmax(v)], [1, 3, 2], [0, 1, 0]),
        (mx.prod, [2, 0, 3], [0, 6, 0]),
        (mx.max, [1, 1, 0], [0.5, 0.5, 0]),
        (mx.max, [1, NAN, 0], [0, 1, 0]),
        (lambda v: v[:1].at[mx.array([0, 0])].maximum(v[1:]), [2, 2, 1], [1, 1, 0]),
        (lambda v: v[:1].at[mx.array([0, 0])].maximum(v[1:]), [1, 2, 2], [0, 0.5, 0.5]),
        (mx.cummax, [1, 1, 0, 1], [1, 2, 0, 1]),
        (lambda v: v[0] ** v[1], [0, 0], [0, 0]),
        (lambda v: v[0] ** v[1], [0, 1], [1, 0]),
        (lambda v: v[0] ** v[1], [0, 2], [0, 0]),
        (lambda v: v**0, [0], [0]),
        (mx.abs, [0, -2], [0, -1]),
        (lambda v: mx.maximum(v, 0), [-1, 0, 1], [0, 0, 1]),
        (lambda v: mx.where(v > 0, v, INF) * INF, [-1], [0]),
        (lambda v: mx.where(v > 0, mx.log(mx.where(v > 0, v, 1)), 0), [0, 2], [0, 0.5]),
        (lambda v: mx.logaddexp(v[0], v[1]), [-INF, -INF], [0.5, 0.5]),
        (mx.logcumsumexp, [-INF, 1], [0, 1]),
        (lambda v: mx.arctan2(v[0], v[1]), [0, 0], [0, 0]),
        (lambda v: v.astype(mx.int32) * v, [1.5, 2.5], [1, 2]),
        (lambda v: mx.floor(v) + v // 2, [1.5], [0]),
    ],
)
def test_awkward_points(function, at, expected):
    x = mx.array(at, mx.float32)
    assert mx.grad(lambda x: function(x).sum())(x).tolist() == expected
