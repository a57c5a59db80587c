"""`fast.metal_kernel`."""

import numpy as np
import pytest

import lazulite.core as mx
from metal import emulator

EXP = "uint i = thread_position_in_grid.x; out[i] = T(metal::exp(float(x[i])));"


def run_each(kernel, *inputs, like=None, **options):
    """A thread for each element of one output."""
    like = inputs[0] if like is None else like
    defaults = {"grid": (like.size, 1, 1), "threadgroup": (64, 1, 1)}
    return kernel(
        inputs=inputs, output_shapes=[like.shape], output_dtypes=[like.dtype], **defaults | options
    )[0]


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16, mx.bfloat16])
def test_a_template_takes_each_dtype(dtype, order):
    x = mx.random.normal((7, 30)).astype(dtype).T
    y = run_each(mx.fast.metal_kernel("exp", ["x"], ["out"], EXP), x, template=[("T", dtype)])
    assert y.dtype == dtype
    assert mx.allclose(y, mx.exp(x), rtol=2 * mx.finfo(dtype).eps)


def test_strides_scalars_and_a_header():
    kernel = mx.fast.metal_kernel(
        "scale",
        ["x", "factor"],
        ["out"],
        """uint i = thread_position_in_grid.x;
           int element = x[elem_to_loc(i, x_shape, x_strides, x_ndim)];
           out[i] = twice(element) * factor + (Adds ? N : 0);""",
        header="inline int twice(int x) { return 2 * x; }",
        ensure_row_contiguous=False,
    )
    x = mx.arange(60).reshape(3, 4, 5).swapaxes(0, 2)[::2]
    assert mx.array_equal(run_each(kernel, x, 3, template=[("N", 5), ("Adds", True)]), 6 * x + 5)


def test_a_grid_of_three_axes_with_several_outputs(order):
    source = """
        uint3 at = thread_position_in_grid;
        uint i = (at.z * threads_per_grid.y + at.y) * threads_per_grid.x + at.x;
        places[i] = int(i);
        groups[i] = short(threadgroup_position_in_grid.x);
    """
    places, groups = mx.fast.metal_kernel("where", [], ["places", "groups"], source)(
        inputs=[],
        output_shapes=[(2, 3, 5)] * 2,
        output_dtypes=[mx.int32, mx.int16],
        grid=(5, 3, 2),
        threadgroup=(2, 2, 1),
    )
    assert places.flatten().tolist() == list(range(30))
    assert groups[1, 2].tolist() == [0, 0, 1, 1, 2]


def test_atomic_outputs_start_from_their_initial_value(order):
    source = (
        "atomic_fetch_add_explicit(&out[x[thread_position_in_grid.x]], 1, memory_order_relaxed);"
    )
    kernel = mx.fast.metal_kernel("count", ["x"], ["out"], source, atomic_outputs=True)
    x = mx.random.randint(0, 9, (500,))
    counts = run_each(kernel, x, like=x[:9], grid=(500, 1, 1), init_value=10)
    assert counts.tolist() == (np.bincount(np.array(x)) + 10).tolist()


def test_it_takes_a_derivative_and_compiles():
    kernel = mx.fast.metal_kernel("exp", ["x"], ["out"], EXP)

    @mx.custom_function
    def exp(x):
        return run_each(kernel, x, template=[("T", x.dtype)])

    @exp.vjp
    def _(_x, cotangent, output):
        return cotangent * output

    x = mx.random.normal((9,))
    assert mx.allclose(mx.compile(mx.grad(lambda x: exp(2 * x).sum()))(x), 2 * mx.exp(2 * x))
    with pytest.raises(ValueError, match="metal_kernel"):
        mx.grad(lambda x: run_each(kernel, x, template=[("T", x.dtype)]).sum())(x)


def test_the_compilers_complaint_reaches_python():
    kernel = mx.fast.metal_kernel("broken", ["x"], ["out"], "out[0] = no_such_name;")
    with pytest.raises(RuntimeError, match=r"(?s)Cannot compile.*broken.*no_such_name"):
        mx.eval(run_each(kernel, mx.ones(3)))


@pytest.mark.emulated
def test_fast_math_must_be_asked_for():
    before = emulator.statistic("fast math libraries")
    for count, mode in enumerate(["safe", "relaxed", "fast"]):
        options = {"compile_options": {"math_mode": mode}}
        kernel = mx.fast.metal_kernel("moody", ["x"], ["out"], EXP, **options)
        mx.eval(run_each(kernel, mx.ones(3), template=[("T", mx.float32)]))
        assert emulator.statistic("fast math libraries") == before + count


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (np.ones(3, np.float32), {"threadgroup": (2048, 1, 1)}, "A threadgroup of this kernel has"),
        (np.ones(3, np.float32), {"grid": (3, 1)}, "three sizes"),
        (np.ones(3, np.float32), {"grid": (-1, 1, 1)}, "Each size of a grid"),
        (np.ones(3, np.float32), {"stream": mx.cpu}, "only on a stream of the GPU"),
        (np.ones(3, np.float32), {"template": [("T", 1.5)]}, "a bool, an int or a Dtype"),
        (np.ones(3, np.complex64), {}, "Metal has no complex64"),
    ],
)
def test_bad_calls_name_their_fault(x, options, message):
    kernel = mx.fast.metal_kernel("exp", ["x"], ["out"], EXP)
    with pytest.raises(ValueError, match=message):
        mx.eval(run_each(kernel, mx.array(x), **{"template": [("T", mx.float32)]} | options))


def columns_of(expressions, x, header="", dtype=None):
    """Each expression of `a`, `b` and `c`, which are a row of `x`, is stored with no cast."""
    source = "uint i = thread_position_in_grid.x; T a = x[3*i], b = x[3*i + 1], c = x[3*i + 2];"
    for place, expression in enumerate(expressions):
        source += f"\nout[{place} * {len(x)} + i] = {expression};"
    like = mx.zeros((len(expressions), len(x)), dtype or x.dtype)
    kernel = mx.fast.metal_kernel("columns", ["x"], ["out"], source, header)
    return run_each(kernel, x, like=like, template=[("T", x.dtype)], grid=(len(x), 1, 1))


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16, mx.bfloat16])
def test_math_functions_take_and_give_each_float_type(dtype):
    x = mx.random.uniform(0.05, 0.45, (32, 3), key=mx.random.key(0)).astype(dtype)
    a, b, c = np.array(x.astype(mx.float32), np.float64).T
    same_names = "exp exp2 log log2 log10 log1p sqrt sin cos tan sinh cosh tanh"
    wanted = {f"{name}(a)": getattr(np, name)(a) for name in same_names.split()}
    wanted |= {
        f"a{name}(a)": getattr(np, f"arc{name}")(a) for name in ("sin", "cos", "tan", "tanh")
    }
    wanted |= {
        "metal::exp(a)": np.exp(a),
        "precise::log(a)": np.log(a),
        "metal::fast::rsqrt(a)": a**-0.5,
        "exp(a) + log1p(b) * c": np.exp(a) + np.log1p(b) * c,
        "abs(-a)": a,
        "ceil(a)": np.ceil(a),
        "sinpi(a)": np.sin(np.pi * a),
        "pow(a, b)": a**b,
        "atan2(a, b)": np.arctan2(a, b),
        "max(a, b)": np.maximum(a, b),
        "fmin(a, b)": np.minimum(a, b),
        "fma(a, b, c)": a * b + c,
        "median3(a, b, c)": np.median([a, b, c], axis=0),
        "simd_sum(a)": np.full(32, a.sum()),
        "simd_max(a)": np.full(32, a.max()),
        "simd_min(a)": np.full(32, a.min()),
        "simd_prefix_inclusive_sum(a)": np.cumsum(a),
        "simd_shuffle_xor(a, 1)": a[np.arange(32) ^ 1],
        "simd_shuffle_down(a, 1)": np.append(a[1:], a[-1]),
    }
    found = np.array(columns_of(wanted, x).astype(mx.float32))
    for (expression, values), column in zip(wanted.items(), found, strict=True):
        np.testing.assert_allclose(column, values, 8 * mx.finfo(dtype).eps, err_msg=expression)


def test_log1p_keeps_small_numbers_and_special_values():
    a = np.array([1e-30, -1e-10, 3e-8, 1e-3, 1e30, np.inf, -1, -2, np.nan], np.float32)
    found = columns_of(["log1p(a)"], mx.array(np.stack([a] * 3, axis=1)))[0]
    np.testing.assert_allclose(found, np.log1p(a), rtol=3e-7)


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16, mx.bfloat16, mx.int8, mx.uint64])
def test_limits(dtype):
    names = ["min", "max", "finite_min", "finite_max"]
    expressions = [f"i == 0 ? Limits<T>::{name} : a" for name in names]
    found = columns_of(expressions, mx.zeros((1, 3), dtype)).flatten().tolist()
    if mx.issubdtype(dtype, mx.floating):
        assert found == [-np.inf, np.inf, mx.finfo(dtype).min, mx.finfo(dtype).max]
    else:
        assert found == [mx.iinfo(dtype).min, mx.iinfo(dtype).max] * 2


def test_a_header_may_define_these_functions_itself():
    header = """inline float log1p(float x) { return 7.0f; }
                inline bfloat exp(bfloat x) { return bfloat(8.0f); }"""
    x = mx.ones((1, 3), mx.bfloat16)
    assert columns_of(["T(log1p(float(a)))", "exp(a)"], x, header).tolist() == [[7], [8]]
